//! A table by rank. The job's own ranks are few and are looked up all the time; attached ones come and go.

use std::collections::BTreeMap;

use tensorlane_base::Rank;

pub struct ByRank<T> {
    members: Vec<T>,
    pub attached: BTreeMap<Rank, T>,
}

impl<T: Default> ByRank<T> {
    pub fn new(size: usize) -> Self {
        Self { members: (0..size).map(|_| T::default()).collect(), attached: BTreeMap::new() }
    }

    /// The number of the job's own ranks.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    #[inline(always)]
    pub fn get(&self, rank: Rank) -> Option<&T> {
        self.members.get(rank).or_else(|| self.find(rank))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, rank: Rank) -> Option<&mut T> {
        if rank < self.members.len() { self.members.get_mut(rank) } else { self.find_mut(rank) }
    }

    #[inline(always)]
    pub fn get_or_default(&mut self, rank: Rank) -> &mut T {
        if rank < self.members.len() { &mut self.members[rank] } else { self.add(rank) }
    }

    #[inline(never)]
    fn find(&self, rank: Rank) -> Option<&T> {
        self.attached.get(&rank)
    }

    #[inline(never)]
    fn find_mut(&mut self, rank: Rank) -> Option<&mut T> {
        self.attached.get_mut(&rank)
    }

    #[inline(never)]
    fn add(&mut self, rank: Rank) -> &mut T {
        self.attached.entry(rank).or_default()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.members.iter().chain(self.attached.values())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.members.iter_mut().chain(self.attached.values_mut())
    }
}

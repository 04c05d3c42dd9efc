//! Deadlock detection: finding the ranks that wait on each other in a circle, from their reports of
//! long waits.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_base::Rank;

use super::rpc::{Blockers, Stall};

/// The most waits that are kept of one rank, and that one warning names.
const MOST_KEPT: usize = 256;
const MOST_NAMED: usize = 8;

struct Entry {
    stall: Stall,
    is_told: bool,
}

/// The reported waits, by rank and then by call.
#[derive(Default)]
pub struct WaitGraph(BTreeMap<Rank, BTreeMap<u64, Entry>>);

impl WaitGraph {
    /// Adds a report. If that closes a circle, gives a list of the circle's waits for each of its
    /// ranks that has not had one, with the report that it answers.
    pub fn add(
        &mut self,
        (rank, call): (Rank, u64),
        stall: Stall,
        is_at_barrier: impl Fn(Rank) -> bool,
    ) -> Vec<((Rank, u64), String)> {
        let entries = self.0.entry(rank).or_default();
        if entries.len() < MOST_KEPT {
            entries.insert(call, Entry { stall, is_told: false });
        }
        let circle = self.circle_through(rank, &is_at_barrier);
        let describe = |(&rank, call): (&Rank, &u64)| {
            format!("rank {rank} is {:.200}", self.0[&rank][call].stall.what)
        };
        let mut told = Vec::new();
        for (member, call) in &circle {
            if self.0[member].values().any(|it| it.is_told) {
                continue;
            }
            let others = circle.iter().filter(|it| it.0 != member).take(MOST_NAMED - 1);
            let mut waits =
                Vec::from_iter([(member, call)].into_iter().chain(others).map(describe));
            if circle.len() > MOST_NAMED {
                waits.push(format!("and {} more", circle.len() - MOST_NAMED));
            }
            told.push(((*member, *call), waits.join("; ")));
        }
        for ((member, call), _) in &told {
            let entry = self.0.get_mut(member).and_then(|entries| entries.get_mut(call));
            entry.into_iter().for_each(|it| it.is_told = true);
        }
        told
    }

    pub fn remove(&mut self, (rank, call): (Rank, u64)) {
        let Some(entries) = self.0.get_mut(&rank) else { return };
        entries.remove(&call);
        if entries.is_empty() {
            self.0.remove(&rank);
        }
    }

    pub fn remove_rank(&mut self, rank: Rank) {
        self.0.remove(&rank);
    }

    /// The ranks that `start` waits for and that wait for it, by way of any others. Each comes with
    /// the report of its wait.
    fn circle_through(
        &self,
        start: Rank,
        is_at_barrier: &impl Fn(Rank) -> bool,
    ) -> BTreeMap<Rank, u64> {
        let is_stalled = |rank: &Rank| self.0.contains_key(rank);
        let absent = Vec::from_iter(self.0.keys().copied().filter(|&it| !is_at_barrier(it)));
        // By rank, the reports that wait for it.
        let mut waiters = BTreeMap::<Rank, Vec<(Rank, u64)>>::new();
        let mut seen = BTreeSet::from([start]);
        let mut due = vec![start];
        while let Some(rank) = due.pop() {
            for (&call, entry) in &self.0[&rank] {
                let blockers = match &entry.stall.blockers {
                    Blockers::All(ranks) => ranks,
                    Blockers::Any(ranks) if ranks.iter().all(is_stalled) => ranks,
                    Blockers::Any(_) => continue,
                    Blockers::Barrier => &absent,
                };
                for &blocker in blockers.iter().filter(|&it| *it != rank && is_stalled(it)) {
                    waiters.entry(blocker).or_default().push((rank, call));
                    due.extend(seen.insert(blocker).then_some(blocker));
                }
            }
        }
        let mut circle = BTreeMap::new();
        let mut due = vec![start];
        while let Some(rank) = due.pop() {
            for (waiter, call) in waiters.remove(&rank).unwrap_or_default() {
                circle.entry(waiter).or_insert(call);
                due.push(waiter);
            }
        }
        circle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks that are told, when rank 4 is at the barrier.
    fn add(waits: &mut WaitGraph, rank: Rank, blockers: Blockers) -> Vec<Rank> {
        let told = waits.add((rank, 1), Stall::new("waiting", blockers), |rank| rank == 4);
        told.into_iter().map(|((rank, _), _)| rank).collect()
    }

    #[test]
    fn only_the_members_of_a_circle_are_told_and_only_once() {
        let waits = &mut WaitGraph::default();
        assert!(add(waits, 0, Blockers::All(vec![1])).is_empty());
        assert!(add(waits, 3, Blockers::All(vec![0])).is_empty());
        assert!(add(waits, 1, Blockers::All(vec![2, 9])).is_empty());
        assert_eq!(add(waits, 2, Blockers::All(vec![0, 4])), [0, 1, 2]);
        assert_eq!(add(waits, 4, Blockers::Barrier), [3, 4]);
    }

    #[test]
    fn a_wait_that_has_ended_or_that_a_running_rank_can_end_makes_no_circle() {
        let waits = &mut WaitGraph::default();
        add(waits, 0, Blockers::Any(vec![1, 2]));
        assert!(add(waits, 1, Blockers::All(vec![0])).is_empty());
        waits.remove((1, 1));
        assert!(add(waits, 2, Blockers::All(vec![0])).is_empty());
        assert_eq!(add(waits, 1, Blockers::All(vec![0])), [0, 1, 2]);
    }
}

//! A table for each step, and what is remembered of steps that have ended.
//!
//! An item may come before its step starts here or after it has ended. To tell which without
//! remembering every step, each issuer says from time to time that all below some step are over,
//! but for a few.

use std::collections::BTreeMap;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, error};

use super::table::Table;
use crate::key::{Key, StepId};

pub struct Steps {
    next: StepId,
    tables: BTreeMap<StepId, Table>,
    aborted: BTreeMap<StepId, Error>,
    /// By series, the step below which all are over, and in order those that are not.
    floors: HashMap<StepId, (StepId, Vec<StepId>)>,
    /// How to speak of each step that is a group of the user's, and its ranks.
    groups: HashMap<StepId, (String, Box<[Rank]>)>,
}

pub fn ended() -> Error {
    error!(Aborted, "the step has ended")
}

impl Steps {
    pub fn new(rank: Rank) -> Self {
        Self {
            next: StepId::first(rank),
            tables: BTreeMap::new(),
            aborted: BTreeMap::new(),
            floors: HashMap::default(),
            groups: HashMap::default(),
        }
    }

    /// The id of a new step issued by this rank.
    pub fn issue(&mut self) -> StepId {
        let next = self.next.next();
        std::mem::replace(&mut self.next, next)
    }

    pub fn name_group(&mut self, step: StepId, title: String, ranks: &[Rank]) {
        if !self.aborted.contains_key(&step) {
            self.groups.entry(step).or_insert_with(|| (title, ranks.into()));
        }
    }

    /// The groups that `rank` is in and that have not failed.
    pub(super) fn groups_with(&self, rank: Rank) -> Vec<StepId> {
        let groups = self.groups.iter().filter(|(_, (_, ranks))| ranks.contains(&rank));
        groups.map(|(&step, _)| step).collect()
    }

    /// How to speak of a step, if it is one of the user's groups.
    pub fn group_title(&self, step: StepId) -> Option<&str> {
        self.groups.get(&step).map(|(title, _)| title.as_str())
    }

    /// The title and the table of each of the user's groups.
    pub fn groups(&self) -> impl Iterator<Item = (&str, &Table)> {
        self.groups.iter().filter_map(|(step, (title, _))| Some((&**title, self.tables.get(step)?)))
    }

    /// Fails with the first cause if the step has ended.
    #[inline]
    pub fn check(&self, step: StepId) -> Result<()> {
        let is_over =
            |(floor, spared): &(_, Vec<_>)| step < *floor && spared.binary_search(&step).is_err();
        if self.floors.get(&step.series()).is_some_and(is_over) {
            return Err(ended());
        }
        self.aborted.get(&step).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn table(&mut self, step: StepId) -> &mut Table {
        self.tables.entry(step).or_default()
    }

    /// Whether the step goes on, and nothing waits in it under `key`.
    #[inline]
    pub(super) fn is_clear(&self, step: StepId, key: Key<'_>) -> bool {
        self.check(step).is_ok() && self.tables.get(&step).is_none_or(|table| !table.knows(key))
    }

    pub(super) fn tables(&mut self) -> impl Iterator<Item = &mut Table> {
        self.tables.values_mut()
    }

    pub(super) fn take_tables(&mut self) -> impl Iterator<Item = Table> + use<> {
        std::mem::take(&mut self.tables).into_values()
    }

    /// Ends a step with `error`, unless it has ended, and gives its table.
    pub(super) fn abort(&mut self, step: StepId, error: &Error) -> Option<Table> {
        self.check(step).ok()?;
        self.aborted.insert(step, error.clone());
        self.groups.remove(&step);
        self.tables.remove(&step)
    }

    /// Forgets every step before `floor` in its series but those in `spared`, which is in order, and
    /// gives the tables that still held something. Older news than it has had is ignored.
    pub(super) fn retire(&mut self, floor: StepId, spared: &[StepId]) -> Vec<Table> {
        let known = self.floors.entry(floor.series()).or_insert((floor, Vec::new()));
        if floor < known.0 {
            return Vec::new();
        }
        known.0 = floor;
        spared.clone_into(&mut known.1);
        over(&self.aborted, floor, spared).iter().for_each(|step| drop(self.aborted.remove(step)));
        let steps = over(&self.tables, floor, spared).into_iter();
        steps.filter_map(|step| self.tables.remove(&step).filter(|it| !it.is_empty())).collect()
    }
}

fn over<T>(steps: &BTreeMap<StepId, T>, floor: StepId, spared: &[StepId]) -> SmallVec<[StepId; 4]> {
    let below = steps.range(floor.series()..floor).map(|(&step, _)| step);
    below.filter(|step| spared.binary_search(step).is_err()).collect()
}

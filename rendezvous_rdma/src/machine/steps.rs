//! A table for each step, and what is remembered of steps that have ended.
//!
//! An item may come before its step starts here or after it has ended. To tell which without
//! remembering every step, each issuer says from time to time that all below some step are over,
//! but for a few.

use std::collections::BTreeMap;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, error};

use super::Machine;
use super::table::Table;
use crate::key::{Channel, Key, StepId};
use crate::wire::Outgoing;

pub struct Steps {
    next: StepId,
    tables: BTreeMap<StepId, Table>,
    aborted: BTreeMap<StepId, Error>,
    /// By series, the step below which all are over, and in order those that are not.
    floors: HashMap<StepId, (StepId, Vec<StepId>)>,
}

impl Steps {
    pub fn new(rank: Rank) -> Self {
        let tables = BTreeMap::new();
        let aborted = BTreeMap::new();
        Self { next: StepId::first(rank), tables, aborted, floors: HashMap::default() }
    }

    pub fn table(&mut self, step: StepId) -> &mut Table {
        self.tables.entry(step).or_default()
    }

    pub fn existing_table(&self, step: StepId) -> Option<&Table> {
        self.tables.get(&step)
    }

    #[inline]
    pub fn table_if_any(&mut self, step: StepId) -> Option<&mut Table> {
        self.tables.get_mut(&step).filter(|table| !table.is_empty())
    }

    /// Whether the step goes on, and nothing waits in it under `key`.
    #[inline]
    pub fn is_clear(&self, step: StepId, key: Key<'_>) -> bool {
        self.check(step).is_ok() && self.tables.get(&step).is_none_or(|table| !table.knows(key))
    }

    pub fn tables(&mut self) -> impl Iterator<Item = &mut Table> {
        self.tables.values_mut()
    }

    pub fn take_tables(&mut self) -> impl Iterator<Item = Table> + use<> {
        std::mem::take(&mut self.tables).into_values()
    }

    fn check(&self, step: StepId) -> Result<()> {
        let is_over =
            |(floor, spared): &(_, Vec<_>)| step < *floor && spared.binary_search(&step).is_err();
        if self.floors.get(&step.series()).is_some_and(is_over) {
            return Err(ended());
        }
        self.aborted.get(&step).cloned().map_or(Ok(()), Err)
    }
}

fn ended() -> Error {
    error!(Aborted, "the step has ended")
}

impl Machine {
    /// The id of a new step issued by this rank.
    pub fn new_step(&mut self) -> StepId {
        let next = self.steps.next.next();
        std::mem::replace(&mut self.steps.next, next)
    }

    /// Fails with the first cause if `channel` is a step that has ended.
    #[inline]
    pub fn check_step(&self, channel: Channel) -> Result<()> {
        if let Channel::Step(step) = channel { self.steps.check(step) } else { Ok(()) }
    }

    /// Fails the step's present and future calls with `error`, here and on the ranks in `tell`.
    /// Memory that it has on offer stays so until the receiver declines it.
    pub fn abort_step(&mut self, step: StepId, error: Error, tell: &[Rank]) {
        for &rank in tell {
            if rank != self.config.rank && self.check_rank(rank).is_ok() {
                self.connect(rank);
                self.post(rank, Outgoing::Abort(step, &error));
            }
        }
        if self.steps.check(step).is_ok() {
            self.steps.tables.remove(&step).into_iter().for_each(|table| self.clear(table, &error));
            self.steps.aborted.insert(step, error);
        }
    }

    /// Forgets every step before `floor` in its series, but those in `spared`, which
    /// is in order. Older news than it has had is ignored.
    pub fn retire_steps(&mut self, floor: StepId, spared: &[StepId]) {
        let Steps { tables, aborted, floors, .. } = &mut self.steps;
        let known = floors.entry(floor.series()).or_insert((floor, Vec::new()));
        if floor < known.0 {
            return;
        }
        known.0 = floor;
        spared.clone_into(&mut known.1);
        fn over<T>(
            steps: &BTreeMap<StepId, T>,
            floor: StepId,
            spared: &[StepId],
        ) -> SmallVec<[StepId; 4]> {
            let below = steps.range(floor.series()..floor).map(|(&step, _)| step);
            below.filter(|step| spared.binary_search(step).is_err()).collect()
        }
        over(aborted, floor, spared).iter().for_each(|step| drop(aborted.remove(step)));
        for step in over(tables, floor, spared) {
            let left_over = self.steps.tables.remove(&step).filter(|table| !table.is_empty());
            left_over.into_iter().for_each(|table| self.clear(table, &ended()));
        }
    }
}

//! One rank's record of the processes that have come since the job formed, for its program to ask of.

use std::collections::{BTreeMap, VecDeque};

use tensorlane_base::{Error, Rank, error};

/// The most arrivals, and the most departures, that are kept for a program that does not ask for them.
const MAX_UNREAD: usize = 1 << 16;

/// A process that has taken a rank, and that the program has yet to accept.
struct Replacement {
    /// Why the process that was last accepted has gone.
    cause: Error,
    /// How often the rank has been replaced. `None` if this process has gone too.
    restarts: Option<u32>,
    is_announced: bool,
}

/// Who has attached or gone, and which ranks have been replaced.
#[derive(Default)]
pub struct Turnover {
    /// Each with whether it has been announced.
    attached: BTreeMap<Rank, bool>,
    arrivals: VecDeque<Rank>,
    departures: VecDeque<Rank>,
    /// By rank, how many restarts came before the process that was last accepted, if any did.
    restarts: BTreeMap<Rank, u32>,
    unaccepted: BTreeMap<Rank, Replacement>,
}

/// The error for what depends on an attached process that has gone, once the cause is forgotten.
pub fn not_attached(rank: Rank) -> Error {
    error!(Unavailable, "rank {rank} is not attached to the job").caused_by(rank)
}

fn push_bounded(queue: &mut VecDeque<Rank>, rank: Rank) {
    if queue.len() == MAX_UNREAD {
        queue.pop_front();
    }
    queue.push_back(rank);
}

impl Turnover {
    pub(super) fn new(restarts: BTreeMap<Rank, u32>) -> Self {
        Self { restarts, ..Self::default() }
    }

    /// The other processes that are attached, in order.
    pub fn attached(&self) -> impl Iterator<Item = Rank> {
        self.attached.iter().filter(|(_, is_announced)| **is_announced).map(|(&rank, _)| rank)
    }

    /// Those, and any that are about to be.
    pub fn listed(&self) -> impl Iterator<Item = Rank> {
        self.attached.keys().copied()
    }

    /// Whether `rank` is one of those.
    pub fn is_listed(&self, rank: Rank) -> bool {
        self.attached.contains_key(&rank)
    }

    /// The next process that has attached. It may have gone since.
    pub fn pop_arrival(&mut self) -> Option<Rank> {
        self.arrivals.pop_front()
    }

    /// The next attached process that has gone.
    pub fn pop_departure(&mut self) -> Option<Rank> {
        self.departures.pop_front()
    }

    /// The ranks whose replacements wait to be accepted, in order.
    pub fn restarted(&self) -> impl Iterator<Item = Rank> {
        self.unaccepted.iter().filter(|(_, it)| it.is_announced).map(|(&rank, _)| rank)
    }

    /// How many restarts of `rank` came before the process that this rank deals with.
    pub fn restarts_of(&self, rank: Rank) -> u32 {
        self.restarts.get(&rank).copied().unwrap_or(0)
    }

    /// How many restarts there have been of all ranks, as far as this one has accepted them.
    pub fn total_restarts(&self) -> u64 {
        self.restarts.values().copied().map(u64::from).sum()
    }

    /// The error for calls that name `rank`, if it has been replaced and the program has not accepted that.
    pub fn why_unaccepted(&self, rank: Rank) -> Option<&Error> {
        self.unaccepted.get(&rank).map(|it| &it.cause)
    }

    pub(super) fn first_unaccepted(&self) -> Option<&Error> {
        self.unaccepted.values().next().map(|it| &it.cause)
    }

    pub(super) fn handle_attached(&mut self, rank: Rank) {
        self.attached.insert(rank, false);
    }

    /// `cause` is why the last process has gone.
    pub(super) fn handle_replaced(&mut self, rank: Rank, restarts: u32, cause: &Error) {
        let noted = || {
            cause.clone().with_note(format_args!(
                "rank {rank} has restarted since; to go on with it, call accept"
            ))
        };
        let cause = self.why_unaccepted(rank).cloned().unwrap_or_else(noted);
        self.unaccepted
            .insert(rank, Replacement { cause, restarts: Some(restarts), is_announced: false });
    }

    pub(super) fn handle_announced(&mut self, rank: Rank) {
        if let Some(is_announced @ false) = self.attached.get_mut(&rank) {
            *is_announced = true;
            push_bounded(&mut self.arrivals, rank);
        }
        self.unaccepted.entry(rank).and_modify(|it| it.is_announced = it.restarts.is_some());
    }

    pub(super) fn handle_down(&mut self, rank: Rank) {
        if self.attached.remove(&rank) == Some(true) {
            push_bounded(&mut self.departures, rank);
        }
        self.unaccepted.entry(rank).and_modify(|it| {
            it.restarts = None;
            it.is_announced = false;
        });
    }

    /// Says false unless a replacement of `rank` waits to be accepted.
    pub(super) fn accept(&mut self, rank: Rank) -> bool {
        let waiting = self.unaccepted.get(&rank).filter(|it| it.is_announced);
        let Some(restarts) = waiting.and_then(|it| it.restarts) else { return false };
        self.unaccepted.remove(&rank);
        self.restarts.insert(rank, restarts);
        true
    }
}

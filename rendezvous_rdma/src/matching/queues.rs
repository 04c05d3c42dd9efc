//! The queues of every channel.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_base::{Rank, Result, list_first, list_names};

use super::mailboxes::Mailboxes;
use super::rounds::Rounds;
use super::steps::Steps;
use super::table::Table;
use super::wildcards::Wildcards;
use crate::key::{Channel, Key, OwnedKey};
use crate::parcel::{Body, Item};
use crate::request::{Arrival, NO_ARRIVAL, Outcome, Receipt, RequestId, Requests, Stage};
use crate::sources::Sources;

/// The most names that an error looks through, since a program may poll with timeouts.
const MOST_SEARCHED: usize = 4096;

pub struct Queues {
    /// For the user's, the control and the lookups' channels.
    pub(super) table: Table,
    /// For the answers to staging requests, which a peer still gives while it is closing.
    pub(super) answers: Table,
    /// What the replacements of ranks have sent before they were accepted, in order.
    pub(super) withheld: BTreeMap<Rank, Vec<(OwnedKey, Arrival, Item<'static>)>>,
    /// By rank, when it was last replaced. What arrived before that is of an earlier process.
    pub(super) replaced: BTreeMap<Rank, Arrival>,
    /// At least as many as the items that wait from attached processes that have gone.
    pub(super) left_behind: usize,
    pub(super) wildcards: Wildcards,
    pub(super) rounds: Rounds,
    pub steps: Steps,
    pub mailboxes: Mailboxes,
    /// Counts arrivals, posted receives and tokens together.
    clock: u64,
}

impl Queues {
    pub fn new(rank: Rank) -> Self {
        Self {
            table: Table::default(),
            answers: Table::default(),
            withheld: BTreeMap::new(),
            replaced: BTreeMap::new(),
            left_behind: 0,
            wildcards: Wildcards::default(),
            rounds: Rounds::default(),
            steps: Steps::new(rank),
            mailboxes: Mailboxes::default(),
            clock: 1,
        }
    }

    /// A number that is larger than any before it.
    #[inline]
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// No tensor of the process that has `rank` now has arrived before this.
    pub(super) fn earliest_arrival(&self, rank: Rank) -> Arrival {
        self.replaced.get(&rank).copied().unwrap_or(NO_ARRIVAL + 1)
    }

    /// The receipt for a tensor that has just been taken from `source` with no receive posted.
    #[inline]
    pub fn direct_receipt(&self, source: Rank) -> Receipt {
        Receipt { source, arrival: self.clock }
    }

    /// Fails with the first cause if `channel` is a step that has ended.
    #[inline(always)]
    pub fn check_channel(&self, channel: Channel) -> Result<()> {
        if let Channel::Step(step) = channel { self.steps.check(step) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn table_of(&mut self, channel: Channel) -> &mut Table {
        match channel {
            Channel::Step(step) => self.steps.table(step),
            Channel::Staging(_) => &mut self.answers,
            _ => &mut self.table,
        }
    }

    /// Whether the next tensor to arrive under `key` would go to a receive posted now.
    #[inline(always)]
    pub fn is_clear(&self, key: Key<'_>) -> bool {
        match key.channel {
            Channel::User | Channel::Control => {
                !self.table.knows(key) && !self.wildcards.knows(key.name)
            }
            Channel::Step(step) => self.steps.is_clear(step, key),
            Channel::Publish(_) | Channel::Staging(_) => false,
        }
    }

    /// Whether anything of the user's, or of the runtime's own, waits for a receive.
    #[inline]
    pub fn has_unexpected(&self) -> bool {
        self.table.has_items()
    }

    /// The receive that the user's next tensor under `key` will go to, unless a wildcard may take that.
    pub fn next_receive(&self, key: Key<'_>) -> Option<RequestId> {
        self.table.next_receive(key).filter(|_| !self.wildcards.knows(key.name))
    }

    /// Removes the earliest posted receive that matches `key`, wildcard or not.
    #[inline(always)]
    pub(super) fn pop_receive(&mut self, key: Key<'_>, requests: &Requests) -> Option<RequestId> {
        let may_be_wildcard = !self.wildcards.is_empty() && key.channel == Channel::User;
        let wildcard = if may_be_wildcard { self.pop_wildcard(key, requests) } else { None };
        wildcard.or_else(|| self.table_of(key.channel).pop_receive(key))
    }

    #[cold]
    fn pop_wildcard(&mut self, key: Key<'_>, requests: &Requests) -> Option<RequestId> {
        let id = self.wildcards.first_match(key)?;
        let is_earlier = |exact: RequestId| requests[exact].posted < requests[id].posted;
        if self.table.next_receive(key).is_some_and(is_earlier) {
            return None;
        }
        self.wildcards.remove(key.name, id);
        Some(id)
    }

    /// Every posted wildcard receive, with its name and its sources.
    pub fn wildcards(&self) -> impl Iterator<Item = (RequestId, &str, Sources<'_>)> {
        self.wildcards.iter()
    }

    /// The key of a posted receive that is of no step.
    pub fn find_receive(&self, id: RequestId) -> Option<Key<'_>> {
        self.table.receives().find(|it| it.1 == id).map(|(key, _)| key)
    }

    /// The keys of the user's tensors that were given back.
    #[cfg(test)]
    pub fn given_back(&self) -> impl Iterator<Item = Key<'_>> {
        self.table.items().filter(|it| matches!(it.1, Item::GivenBack(_))).map(|(key, _)| key)
    }

    /// Says what of the user's `key.peer` has sent under other names, and no receive has taken.
    pub fn list_unreceived(&self, key: Key<'_>) -> Option<String> {
        let is_listed = |other: &Key<'_>| {
            let is_sender = key.peer == other.peer || key.peer == Key::ANY_PEER;
            is_sender && other.channel == Channel::User && other.name != key.name
        };
        let keys = self.table.item_keys().take(MOST_SEARCHED).filter(is_listed);
        let names = Vec::from_iter(keys.map(|it| it.name));
        (!names.is_empty()).then(|| list_names(names.into_iter()))
    }

    /// The user's tensors that have come to `rank` and that no receive has taken. Their senders count
    /// them as delivered, so only this rank can say that they were not.
    pub fn list_stranded(&self, rank: Rank, requests: &Requests) -> Option<String> {
        let is_here = |item: &Item<'_>| match *item {
            Item::Tensor(_, Body::Here(_)) => true,
            Item::GivenBack(id) => matches!(
                requests[id].stage,
                Stage::Done(Outcome::Received(_) | Outcome::Filled(_) | Outcome::Viewed(..))
            ),
            _ => false,
        };
        let items = self.table.items();
        let stranded = items.filter(|(key, item)| {
            key.channel == Channel::User && key.peer != rank && is_here(item)
        });
        let keys = BTreeSet::from_iter(stranded.map(|(key, _)| (key.peer, key.name)));
        let shown = keys.iter().map(|(rank, name)| format!("'{name:.80}' from rank {rank}"));
        (!keys.is_empty()).then(|| list_first(shown, 8))
    }
}

//! A world's table from ranks to connections. A peer is added on first use, with a new generation,
//! and removed once it has gone and can no longer read our memory.

use std::collections::{BTreeMap, VecDeque};

use tensorlane_base::{Error, Rank, Result, contain, error};
use tensorlane_cluster::coordination::{left, not_attached};

use super::context::Context;
use super::peer::{Connection, Stranded};
use super::signal::Signal;
use crate::by_rank::ByRank;
use crate::held::Held;
use crate::parcel::PeerId;

/// Why an attached process has gone is remembered for so many.
const MOST_DEPARTED: usize = 256;

#[derive(Default)]
enum Slot {
    #[default]
    Unused,
    Connected(Box<Connection>),
    /// Calls that name the rank fail with this.
    Departed(Error),
}

pub struct Peers {
    slots: ByRank<Slot>,
    /// Every rank that there has been is below this.
    limit: Rank,
    /// The attached processes that have been removed and still have a slot, oldest first.
    departed: VecDeque<Rank>,
    /// What stands for the cause of those that have none.
    forgotten: Error,
    /// The ranks that have been replaced, with the error of sends and receives until that is accepted.
    unaccepted: BTreeMap<Rank, Error>,
    last_generation: u32,
}

impl Peers {
    /// Those of `rank`, in a job of `size`.
    pub fn new(rank: Rank, size: usize) -> Self {
        let mut slots = ByRank::new(size);
        slots.get_or_default(rank);
        Self {
            slots,
            limit: size.max(rank + 1),
            departed: VecDeque::new(),
            forgotten: error!(Unavailable, "it is no longer attached to the job"),
            unaccepted: BTreeMap::new(),
            last_generation: 0,
        }
    }

    /// Every rank that there has been, attached ones included, is below this.
    #[inline(always)]
    pub fn limit(&self) -> Rank {
        self.limit
    }

    pub fn add_attached(&mut self, rank: Rank) {
        self.slots.get_or_default(rank);
        self.limit = self.limit.max(rank + 1);
    }

    /// The attached processes that may yet send something.
    pub fn attached(&self) -> impl Iterator<Item = Rank> {
        self.slots.attached.keys().copied().filter(|&rank| !self.has_ended(rank))
    }

    /// The connection that `rank` now names, which may be down.
    #[inline(always)]
    pub fn of_rank(&self, rank: Rank) -> Option<&Connection> {
        if let Slot::Connected(connection) = self.slots.get(rank)? {
            Some(connection)
        } else {
            None
        }
    }

    #[inline(always)]
    pub fn of_rank_mut(&mut self, rank: Rank) -> Option<&mut Connection> {
        match self.slots.get_mut(rank)? {
            Slot::Connected(connection) => Some(connection),
            _ => None,
        }
    }

    /// The connection to this very peer, unless that has ended.
    #[inline]
    pub fn get(&mut self, peer: PeerId) -> Option<&mut Connection> {
        self.of_rank_mut(peer.rank).filter(|it| it.id() == peer && !it.is_down())
    }

    /// The connection to a rank of the job, which is opened if this is the first use of it.
    #[inline(always)]
    pub fn connect(&mut self, context: &mut Context, rank: Rank) -> Result<&mut Connection> {
        if let Some(Slot::Unused) = self.slots.get(rank) {
            self.add(context, rank);
        }
        match self.slots.get_mut(rank) {
            Some(Slot::Connected(connection)) => Ok(connection),
            Some(Slot::Departed(cause)) => Err(cause.clone()),
            Some(Slot::Unused) => unreachable!("it has just been added"),
            None => Err(not_attached(rank)),
        }
    }

    #[cold]
    fn add(&mut self, context: &mut Context, rank: Rank) {
        self.last_generation = self.last_generation.wrapping_add(1);
        let id = PeerId { rank, generation: self.last_generation };
        match Connection::open(id, !self.unaccepted.contains_key(&rank), context) {
            Ok(connection) => {
                *self.slots.get_or_default(rank) = Slot::Connected(Box::new(connection))
            }
            Err(error) => {
                context.signals.push_back((rank, Signal::Dropped((&error).into())));
                self.remove(rank, context.first_cause(error).caused_by(rank));
            }
        }
    }

    fn remove(&mut self, rank: Rank, cause: Error) {
        *self.slots.get_or_default(rank) = Slot::Departed(cause);
        if rank >= self.slots.size() {
            self.departed.push_back(rank);
        }
        if self.departed.len() > MOST_DEPARTED {
            self.departed.pop_front().map(|oldest| self.slots.attached.remove(&oldest));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slots.values().filter_map(|slot| match slot {
            Slot::Connected(connection) => Some(&**connection),
            _ => None,
        })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.values_mut().filter_map(|slot| match slot {
            Slot::Connected(connection) => Some(&mut **connection),
            _ => None,
        })
    }

    /// Why `rank` has gone or is going, if it is.
    #[inline]
    pub fn cause(&self, rank: Rank) -> Option<&Error> {
        match self.slots.get(rank) {
            Some(Slot::Unused) => None,
            Some(Slot::Connected(connection)) => connection.cause(),
            Some(Slot::Departed(cause)) => Some(cause),
            None => (rank < self.limit).then_some(&self.forgotten),
        }
    }

    /// Why sends and receives with `rank` fail although another process has taken its place.
    #[inline(always)]
    pub fn why_unaccepted(&self, rank: Rank) -> Option<&Error> {
        if self.unaccepted.is_empty() { None } else { self.unaccepted.get(&rank) }
    }

    /// Has sends and receives with `rank` fail with `refusal` until [`accept`](Self::accept).
    pub fn await_acceptance(&mut self, context: &mut Context, rank: Rank, refusal: Error) {
        self.unaccepted.insert(rank, refusal);
        self.of_rank_mut(rank).into_iter().for_each(|old| old.wires().disconnect(context, true));
    }

    pub fn accept(&mut self, rank: Rank) {
        self.unaccepted.remove(&rank);
        self.of_rank_mut(rank).into_iter().for_each(Connection::accept);
    }

    /// The error for what depends on a peer that has gone.
    #[cold]
    pub fn loss(&self, context: &Context, rank: Rank) -> Error {
        let cause = self.cause(rank).or_else(|| self.why_unaccepted(rank));
        cause.cloned().unwrap_or_else(|| context.first_cause(left(rank))).caused_by(rank)
    }

    /// Whether every item that `rank` will ever send has arrived, leaving aside a replacement that has not
    /// been accepted.
    #[inline]
    pub fn has_ended(&self, rank: Rank) -> bool {
        self.why_unaccepted(rank).is_some()
            || self.of_rank(rank).map_or_else(|| self.cause(rank).is_some(), Connection::has_ended)
    }

    /// Whether `rank` was attached, and its connection has ended.
    pub fn has_departed(&self, rank: Rank) -> bool {
        rank >= self.slots.size() && self.is_down(rank)
    }

    /// Whether the connection to `rank` has ended.
    #[inline]
    pub fn is_down(&self, rank: Rank) -> bool {
        self.of_rank(rank).map_or_else(|| self.cause(rank).is_some(), Connection::is_down)
    }

    /// Ends the connection to `rank`, or marks the rank as gone if there is none. `None` if that has
    /// been done already.
    pub fn close(&mut self, context: &mut Context, rank: Rank, error: Error) -> Option<Stranded> {
        if self.is_down(rank) {
            return None;
        }
        let cause = self.cause(rank).cloned();
        let cause = cause.unwrap_or_else(|| context.first_cause(error).caused_by(rank));
        contain(|| tracing::info!(peer = rank, %cause, "disconnected"));
        context.needs_poll = true;
        context.totals.releases += 1;
        // No other process gets the number of an attached one, so a late revocation could mislead nobody.
        let is_reused = rank < self.slots.size();
        let connection = self.of_rank_mut(rank);
        let awaits_revocation = connection
            .as_ref()
            .is_some_and(|it| it.may_be_read() && (is_reused || it.offers().len() > 0));
        let stranded = connection.map(|it| it.close(context, cause.clone()));
        if !awaits_revocation {
            self.remove(rank, cause);
        }
        Some(stranded.unwrap_or_default())
    }

    /// Removes a peer that can no longer read our memory, which frees all that it was offered.
    pub fn handle_revoked(&mut self, context: &mut Context, rank: Rank) {
        let Some(connection) = self.of_rank_mut(rank) else { return };
        connection.wires().handle_revoked();
        if connection.is_down() && !connection.may_be_read() {
            self.remove(rank, self.loss(context, rank));
            context.totals.releases += 1;
        }
    }

    /// Lets another process take a rank whose peer has been removed, and says whether it has been.
    pub fn readmit(&mut self, rank: Rank) -> bool {
        let slot = self.slots.get_mut(rank).filter(|it| matches!(it, Slot::Departed(_)));
        slot.map(|it| *it = Slot::Unused).is_some()
    }

    /// Sends all the notices and backlog that will go, and says whether any did. An error is for the
    /// connection to that rank, which the caller must end.
    pub fn flush(&mut self, context: &mut Context) -> Result<bool, (Rank, Error)> {
        let mut has_sent = false;
        for index in (0..context.unflushed.len()).rev() {
            let rank = context.unflushed[index];
            if let Some(connection) = self.of_rank_mut(rank) {
                has_sent |= connection.flush(context).map_err(|error| (rank, error))?;
                if connection.has_backlog() {
                    continue;
                }
            }
            context.unflushed.swap_remove(index);
        }
        Ok(has_sent)
    }

    /// Has the providers forget the regions that the arena has given up.
    pub fn deregister_retired(&mut self, context: &mut Context) {
        for region in context.providers.deregister_retired(&mut context.jobs) {
            self.iter_mut().for_each(|connection| connection.forget_region(region));
        }
    }

    /// Takes what is still on offer to peers whose access has not been revoked.
    pub fn take_offers(&mut self) -> Vec<Held> {
        self.iter_mut().flat_map(Connection::take_offers).collect()
    }
}

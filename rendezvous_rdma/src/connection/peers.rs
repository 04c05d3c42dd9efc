//! A world's table from ranks to connections. A peer is added on first use, with a new generation,
//! and removed once it has gone and can no longer read our memory.

use tensorlane_base::{Error, Rank, Result, contain};
use tensorlane_cluster::coordination::left;

use super::context::Context;
use super::peer::{Connection, Stranded};
use super::signal::Signal;
use crate::held::Held;
use crate::parcel::PeerId;

enum Slot {
    Unused,
    Connected(Box<Connection>),
    /// Calls that name the rank fail with this.
    Departed(Error),
}

pub struct Peers {
    slots: Vec<Slot>,
    last_generation: u32,
}

impl Peers {
    pub fn new(size: usize) -> Self {
        Self { slots: (0..size).map(|_| Slot::Unused).collect(), last_generation: 0 }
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
        if let Slot::Unused = self.slots[rank] {
            self.add(context, rank);
        }
        match &mut self.slots[rank] {
            Slot::Connected(connection) => Ok(connection),
            Slot::Departed(cause) => Err(cause.clone()),
            Slot::Unused => unreachable!("it has just been added"),
        }
    }

    #[cold]
    fn add(&mut self, context: &mut Context, rank: Rank) {
        self.last_generation = self.last_generation.wrapping_add(1);
        let id = PeerId { rank, generation: self.last_generation };
        self.slots[rank] = match Connection::open(id, context) {
            Ok(connection) => Slot::Connected(Box::new(connection)),
            Err(error) => {
                context.signals.push_back((rank, Signal::Dropped((&error).into())));
                Slot::Departed(context.first_cause(error).caused_by(rank))
            }
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        (0..self.slots.len()).filter_map(|rank| self.of_rank(rank))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().filter_map(|slot| match slot {
            Slot::Connected(connection) => Some(&mut **connection),
            _ => None,
        })
    }

    /// Why `rank` has gone or is going, if it is.
    #[inline]
    pub fn cause(&self, rank: Rank) -> Option<&Error> {
        match self.slots.get(rank)? {
            Slot::Unused => None,
            Slot::Connected(connection) => connection.cause(),
            Slot::Departed(cause) => Some(cause),
        }
    }

    /// The error for what depends on a peer that has gone.
    #[cold]
    pub fn loss(&self, context: &Context, rank: Rank) -> Error {
        self.cause(rank).cloned().unwrap_or_else(|| context.first_cause(left(rank)))
    }

    /// Whether every item that `rank` will ever send has arrived.
    #[inline]
    pub fn has_ended(&self, rank: Rank) -> bool {
        self.of_rank(rank).map_or_else(|| self.cause(rank).is_some(), Connection::has_ended)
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
        let connection = self.of_rank_mut(rank);
        let awaits_revocation = connection.as_ref().is_some_and(|it| it.may_be_read());
        let stranded = connection.map(|it| it.close(context, cause.clone()));
        if !awaits_revocation {
            self.slots[rank] = Slot::Departed(cause);
        }
        Some(stranded.unwrap_or_default())
    }

    /// Removes a peer that can no longer read our memory, which frees all that it was offered.
    pub fn handle_revoked(&mut self, context: &mut Context, rank: Rank) {
        let Some(connection) = self.of_rank_mut(rank) else { return };
        connection.wires().handle_revoked();
        if connection.is_down() && !connection.may_be_read() {
            self.slots[rank] = Slot::Departed(self.loss(context, rank));
            context.totals.releases += 1;
        }
    }

    /// Lets another process take a rank whose peer has been removed, and says whether it has been.
    #[cfg(test)]
    pub fn readmit(&mut self, rank: Rank) -> bool {
        let is_removed = matches!(self.slots[rank], Slot::Departed(_));
        if is_removed {
            self.slots[rank] = Slot::Unused;
        }
        is_removed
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

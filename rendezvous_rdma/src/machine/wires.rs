//! What the machine does when a peer's wires come and go, and when the peer does.

use tensorlane_base::{Error, Rank, Result};
use tensorlane_transport::{Event, Read};

use super::state::Machine;
use crate::connection::{Connection, Context, Signal};
use crate::job::Job;
use crate::protocol::{Transfers, read};
use crate::request::Outcome;

impl Machine {
    #[cold]
    pub(super) fn handle_wire_event(&mut self, provider: usize, event: Event) {
        let Transfers { peers, context, .. } = &mut self.transfers;
        match event {
            Event::Connected { peer } => {
                peers.of_rank_mut(peer).into_iter().for_each(|it| it.wires().handle_connected());
                self.on_wire(peer, |connection, context| {
                    connection.repair(context, |it, context| it.handle_connected(context, provider))
                });
            }
            Event::Broken { peer, remains, .. } if peers.is_down(peer) => {
                self.fail_reads(remains.reads)
            }
            Event::Broken { peer, error, remains } => self.on_wire(peer, |connection, context| {
                connection.handle_ended(context, provider, error, Some(*remains))
            }),
            Event::Failed { peer, error } => self.on_wire(peer, |connection, context| {
                connection.handle_ended(context, provider, error, None)
            }),
            Event::Signal { peer, bytes } => {
                if let Some(connection) = peers.of_rank_mut(peer) {
                    connection.wires().send_signal(context, provider, bytes);
                }
            }
            Event::Changed { peer, how } if peers.cause(peer).is_none() => {
                context.announce(peer, &how)
            }
            Event::Task(task) => context.jobs.push_back(Job::Provider(task)),
            _ => {}
        }
    }

    /// Applies `action` to a connection that has not ended, and ends it on an error.
    pub(super) fn on_wire(
        &mut self,
        rank: Rank,
        action: impl FnOnce(&mut Connection, &mut Context) -> Result<()>,
    ) {
        let Transfers { peers, context, .. } = &mut self.transfers;
        let Some(connection) = peers.of_rank_mut(rank).filter(|it| !it.is_down()) else { return };
        if let Err(error) = action(connection, context) {
            // The peer may notice nothing, or go on trying to connect.
            context.signals.push_back((rank, Signal::Dropped((&error).into())));
            return self.lose(rank, error);
        }
        let owner = connection.id();
        let reads = connection.take_postponed_reads();
        if !reads.is_empty() {
            for read in reads {
                let token = read.token;
                self.receiver().after_read(token, |it| read::post_again(it, owner, read));
            }
            self.receiver().handle_chunk_reads();
        }
    }

    /// Whether [`handle_tick`](Self::handle_tick) has anything to do.
    pub fn needs_ticks(&self) -> bool {
        !self.transfers.context.ticking.is_empty() || self.has_successions()
    }

    /// Says that a [`TICK`](crate::connection::TICK) has passed.
    pub fn handle_tick(&mut self) {
        self.transfers.context.needs_poll = true;
        self.tick_successions();
        for rank in self.transfers.context.ticking.clone() {
            let mut needs_more = false;
            self.on_wire(rank, |it, context| it.handle_tick(context).map(|it| needs_more = it));
            if !needs_more {
                self.transfers.context.ticking.remove(&rank);
            }
        }
    }

    /// Ends a connection that cannot go on, and tells the peer why.
    #[cold]
    pub fn drop_peer(&mut self, rank: Rank, error: Error) {
        if !self.transfers.peers.is_down(rank) {
            let error = error.context(format_args!("the connection to rank {rank} failed"));
            self.transfers.context.signals.push_back((rank, Signal::Dropped((&error).into())));
            self.lose(rank, error);
        }
    }

    /// As `lose`, once what has arrived from `rank` is delivered.
    pub(super) fn hang_up(&mut self, rank: Rank, error: Error) {
        let Transfers { peers, context, .. } = &mut self.transfers;
        let error = context.first_cause(error);
        if !peers.of_rank_mut(rank).is_some_and(|it| it.hang_up(context, &error)) {
            self.lose(rank, error);
        }
    }

    /// Fails all that depends on `rank`. What it was offered stays untouched until its access is revoked.
    pub(super) fn lose(&mut self, rank: Rank, error: Error) {
        let transfers = &mut self.transfers;
        let waiting = transfers.peers.of_rank_mut(rank).map_or(0, |it| it.credits().unexpected());
        let Some(stranded) = transfers.peers.close(&mut transfers.context, rank, error) else {
            return;
        };
        let loss = transfers.loss(rank);
        stranded
            .sends
            .into_iter()
            .for_each(|id| transfers.finish(id, Outcome::Failed(loss.clone(), None)));
        transfers.payloads.remove_all(rank);
        self.receiver().end_receives(rank);
        self.publisher.forget_watchers(rank);
        self.fail_reads(stranded.reads);
        if self.transfers.peers.has_departed(rank) {
            self.receiver().note_left_behind(waiting);
        }
    }

    fn fail_reads(&mut self, reads: Vec<Read>) {
        for Read { token, into, .. } in reads {
            self.receiver().after_read(token, |it| read::fail(it, token, into));
        }
        self.receiver().handle_chunk_reads();
    }
}

//! What happens when a peer goes, or its connection does.

use tensorlane_base::{Error, Rank, contain};

use super::peer::{Queued, Stage, left};
use super::request::Outcome;
use super::{Machine, Signal};

impl Machine {
    pub(super) fn handle_failed(&mut self, rank: Rank, lane: usize, error: Error) {
        match self.peers[rank].stage {
            _ if self.peers[rank].lane != lane => {}
            Stage::Trying { ours: false, .. } => self.refuse(rank, &error),
            Stage::Down => {}
            _ => {
                // The far end of a queue pair that has failed here may notice nothing.
                self.signals.push_back((rank, Signal::Dropped((&error).into())));
                let error = self.own_if_limit(error);
                self.lose(rank, error.context(format_args!("lost rank {rank}")));
            }
        }
    }

    /// The cluster says that `rank` has gone. What it sent before that is still delivered.
    pub fn handle_down(&mut self, rank: Rank, error: Error) {
        self.stirred = true;
        // The rank that warned of an abort may be the one that has gone.
        self.handle_abort();
        self.with_board(|board| board.handle_down(rank, &error));
        self.hang_up(rank, error);
    }

    pub(super) fn hang_up(&mut self, rank: Rank, error: Error) {
        let error = self.first_cause(error);
        let peer = &mut self.peers[rank];
        match peer.stage {
            Stage::Ready | Stage::Trying { ours: true, .. } => {
                peer.cause.get_or_insert(error.caused_by(rank));
                self.lanes[peer.lane].provider.hang_up(rank);
            }
            _ => self.lose(rank, error),
        }
    }

    pub(super) fn handle_closing(&mut self, rank: Rank) {
        let cause = self.first_cause(left(rank));
        self.peers[rank].cause.get_or_insert(cause);
        self.end_receives(rank);
    }

    /// Ends a connection that cannot go on, and tells the peer why.
    #[cold]
    pub fn drop_peer(&mut self, rank: Rank, error: Error) {
        if self.peers[rank].stage != Stage::Down {
            let error = error.context(format_args!("the connection to rank {rank} failed"));
            self.signals.push_back((rank, Signal::Dropped((&error).into())));
            self.lose(rank, error);
        }
    }

    /// Why `rank` has gone.
    pub(super) fn cause(&self, rank: Rank) -> Error {
        self.peers[rank].cause.clone().unwrap_or_else(|| self.first_cause(left(rank)))
    }

    /// Fails all that depends on `rank`. What it was offered stays untouched until the fence.
    pub(super) fn lose(&mut self, rank: Rank, error: Error) {
        let error = self.first_cause(error);
        let peer = &mut self.peers[rank];
        let was = std::mem::replace(&mut peer.stage, Stage::Down);
        match was {
            Stage::Down => return,
            Stage::Unknown => {}
            Stage::Ready | Stage::Trying { .. } => self.lanes[peer.lane].provider.disconnect(rank),
        }
        self.stirred = true;
        let cause = peer.cause.get_or_insert(error.caused_by(rank)).clone();
        contain(|| tracing::info!(peer = rank, %cause, "disconnected"));
        self.releases += 1;
        peer.notices.clear();
        peer.owed = 0;
        for queued in std::mem::take(&mut peer.backlog) {
            if let Queued::Message(_, Some(name)) = queued {
                self.undelivered.add(&name, rank, &cause);
            }
        }
        let mut sends = Vec::new();
        for (_, offer) in &mut peer.offers {
            if let (true, Some(name)) = (std::mem::take(&mut offer.owed), &offer.name) {
                self.undelivered.add(name, rank, &cause);
            }
            sends.extend(offer.request.take());
        }
        // Until the connection is ready, no offer leaves the backlog.
        if was != Stage::Ready {
            peer.offers.clear();
        }
        sends.into_iter().for_each(|id| self.finish(id, Outcome::Failed(cause.clone(), None)));
        self.end_receives(rank);
        self.gpu
            .answers
            .take_receives(Some(rank))
            .into_iter()
            .for_each(|id| self.fail(id, cause.clone()));
        self.enclosures.remove_all(rank);
        self.watchers.retain(|(peer, _), _| *peer != rank);
        for read in std::mem::take(&mut self.peers[rank].waiting_reads) {
            self.handle_read(read.token, read.into, Err(cause.clone()));
        }
    }

    fn end_receives(&mut self, rank: Rank) {
        self.peers[rank].ended = true;
        let tables = std::iter::once(&mut self.table).chain(self.steps.tables());
        let mut receives = Vec::from_iter(tables.flat_map(|table| table.take_receives(Some(rank))));
        receives.extend(self.wildcards.take_hopeless(|source| self.peers[source].ended));
        receives.into_iter().for_each(|id| self.fail(id, self.cause(rank)));
    }

    pub(super) fn handle_fenced(&mut self, rank: Rank, lane: usize) {
        let peer = &mut self.peers[rank];
        if peer.stage == Stage::Down && peer.lane == lane {
            peer.offers = Default::default();
            peer.exposed = Default::default();
            self.releases += 1;
        }
    }
}

//! Leaving: decline what is offered to us, serve what we have offered, and report the rest.

use tensorlane_base::{Error, Rank, Result};
use tensorlane_memory_registry::Home;

use super::peer::Stage;
use super::request::{self, Outcome};
use super::{Machine, Question, Signal, closed};
use crate::wire::Outgoing;

impl Machine {
    /// Refuses new work from now on, and tells whoever waits for this rank that it will not come.
    pub fn begin_close(&mut self) {
        if std::mem::replace(&mut self.closing, true) {
            return;
        }
        self.signal(0, Signal::Question(0, Question::Leaving));
        self.wildcards.take_hopeless(|_| true).into_iter().for_each(|id| self.fail(id, closed()));
        self.published.clear();
        self.watchers.clear();
        let others = [&mut self.table, &mut self.gpu.answers].map(std::mem::take);
        for table in self.steps.take_tables().chain(others) {
            self.clear(table, &closed());
        }
        for rank in self.peers.ranks().collect::<Vec<_>>() {
            self.tell_of_closing(rank);
        }
        self.stirred = true;
        self.lanes.iter_mut().for_each(|lane| lane.provider.begin_close());
    }

    /// Tells `rank` that this one is closing, if it is and they are connected. Call it after anything
    /// that may have connected them. If they never are, that rank hears from the cluster.
    pub fn tell_of_closing(&mut self, rank: Rank) {
        let peer = &mut self.peers[rank];
        let is_due = self.closing && (peer.stage == Stage::Ready || !peer.backlog.is_empty());
        if is_due && !std::mem::replace(&mut peer.knows_of_closing, true) {
            self.post(rank, Outgoing::Closing);
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.peers.ranks().all(|rank| {
            let peer = &self.peers[rank];
            let idle = peer.owed + peer.reading + peer.backlog.len() + peer.notices.len() == 0;
            match peer.stage {
                Stage::Ready => idle && self.lanes[peer.lane].provider.is_flushed(rank),
                Stage::Trying { .. } => idle,
                Stage::Unknown | Stage::Down => true,
            }
        })
    }

    /// Ends every connection, and reports the tensors that were not delivered. `why` is the reason
    /// to give for those that still might have been.
    pub fn finish_close(&mut self, why: Option<Error>) -> Result<()> {
        let why =
            why.map_or_else(closed, |why| why.context("it had not been received when closing"));
        self.peers
            .ranks()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.lose(it, why.clone()));
        // Collect the reads that have just failed, and any fence that is already there.
        self.handle_control();
        while self.poll() {}
        (self.lanes, self.tried) = (Vec::new(), 0);
        let reading = |(id, it): (_, &request::Request)| {
            matches!(it.stage, request::Stage::Reading { .. }).then_some(id)
        };
        for id in self.requests.all.iter().filter_map(reading).collect::<Vec<_>>() {
            self.finish(id, Outcome::Failed(closed(), None));
        }
        self.undelivered.report()
    }
}

impl Drop for Machine {
    /// A peer that has not been fenced off may still read what it was offered. Nothing allocates from
    /// the arena any more, and unmapping a chunk here leaves its pages as they are, so only other
    /// memory has to be kept for good.
    fn drop(&mut self) {
        for offer in self.peers.iter_mut().flat_map(|peer| peer.offers.drain()) {
            offer.buffer.freeze_for_good();
            if offer.gpu.is_some() || self.arena.home(offer.buffer.place()) != Some(Home::Chunk) {
                std::mem::forget((offer.buffer, offer.gpu));
            }
        }
    }
}

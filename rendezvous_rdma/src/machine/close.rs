//! Leaving: decline what is offered to us, serve what we have offered, and report the rest.

use std::collections::BTreeSet;

use tensorlane_base::{Error, Rank, Result, list_first};
use tensorlane_memory_registry::Home;
use tensorlane_tensor::raw;

use super::peer::{Offered, Stage};
use super::request::{self, Outcome};
use super::{Machine, Question, Signal, closed};
use crate::key::Channel;
use crate::parcel::{Body, Item};
use crate::wire::Outgoing;

impl Machine {
    /// The user's tensors that are here and that no receive has taken. Their senders count them as
    /// delivered, so only this rank can say that they were not.
    pub fn list_stranded(&self) -> Option<String> {
        let is_here = |item: &Item<'_>| match *item {
            Item::Tensor(_, Body::Here(_)) => true,
            Item::GivenBack(id) => matches!(
                self.requests.all[id].stage,
                request::Stage::Done(
                    Outcome::Received(_) | Outcome::Filled(_) | Outcome::Viewed(..)
                )
            ),
            _ => false,
        };
        let keys = self.table.items().filter(|(key, item)| {
            key.channel == Channel::User && key.peer != self.config.rank && is_here(item)
        });
        let keys = BTreeSet::from_iter(keys.map(|(key, _)| (key.peer, key.name)));
        let shown = keys.iter().map(|(rank, name)| format!("'{name:.80}' from rank {rank}"));
        (!keys.is_empty() && self.questions.doom.is_none()).then(|| list_first(shown, 8))
    }

    /// Refuses new work from now on, and tells whoever waits for this rank that it will not come.
    pub fn begin_close(&mut self) {
        if std::mem::replace(&mut self.closing, true) {
            return;
        }
        self.questions.end_all(&closed());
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

    /// Tells `rank` that this one is closing, if it is and they are connected. If they never are,
    /// that rank hears from the cluster.
    pub(super) fn tell_of_closing(&mut self, rank: Rank) {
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
        self.lanes = Vec::new();
        self.tried = 0;
        let reading = |(id, it): (_, &request::Request)| {
            matches!(it.stage, request::Stage::Reading { .. }).then_some(id)
        };
        for id in self.requests.all.iter().filter_map(reading).collect::<Vec<_>>() {
            self.finish(id, Outcome::Failed(closed(), None));
        }
        self.undelivered.report()
    }

    /// Lets go of what is still on offer. Call it once the arena will reuse nothing, and drop the
    /// result with no lock held.
    ///
    /// A peer that has not been fenced off may still read what it was offered. Unmapping a chunk here
    /// leaves its pages as they are, so only other memory has to be kept for good.
    pub fn take_offers(&mut self) -> Vec<Offered> {
        let offers = Vec::from_iter(self.peers.iter_mut().flat_map(|peer| peer.offers.drain()));
        for offer in &offers {
            let in_set = offer.set.iter().flat_map(|set| &set.tensors).map(raw::buffer);
            for buffer in in_set.chain([&offer.buffer]) {
                buffer.freeze_for_good();
                if self.arena.home(buffer.place()) != Some(Home::Chunk) {
                    std::mem::forget(buffer.clone());
                }
            }
            std::mem::forget(offer.gpu.clone());
        }
        offers
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.take_offers();
    }
}

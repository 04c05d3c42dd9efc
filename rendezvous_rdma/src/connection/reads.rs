//! Our reads of one peer's memory, and our leases on it.

use std::collections::VecDeque;

use foldhash::HashMap;
use tensorlane_base::Rank;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::{Provider, Read};

use crate::parcel::OfferId;

#[derive(Default)]
pub struct Reads {
    unfinished: usize,
    /// Those that a full provider gave back.
    waiting: VecDeque<Read>,
    /// Those that wait for a new wire, whose provider may not have their destinations registered.
    postponed: Vec<Read>,
    /// By offer, the number of holders: the lease itself, and each read of it.
    leases: HashMap<OfferId, usize>,
}

impl Reads {
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    #[inline]
    pub fn begin(&mut self) {
        self.unfinished += 1;
    }

    #[inline]
    pub fn end(&mut self) {
        self.unfinished -= 1;
    }

    #[inline]
    pub(super) fn post(&mut self, provider: &mut dyn Provider, rank: Rank, read: Read) {
        if let Err(read) = provider.read(rank, read) {
            self.waiting.push_back(read);
        }
    }

    /// Posts the reads that were waiting. A provider that refuses again has others in flight to this
    /// peer, and each completion brings us back here.
    #[inline]
    pub(super) fn resume(&mut self, provider: &mut dyn Provider, rank: Rank) {
        while let Some(read) = self.waiting.pop_front() {
            if let Err(read) = provider.read(rank, read) {
                return self.waiting.push_front(read);
            }
        }
    }

    pub(super) fn waiting_destination(&mut self, token: usize) -> Option<&mut BufferMut> {
        let mut all = self.waiting.iter_mut().chain(&mut self.postponed);
        all.find(|read| read.token == token).map(|read| &mut read.into)
    }

    /// Keeps `reads`, and those that were waiting, for the next wire.
    #[cold]
    pub(super) fn postpone(&mut self, reads: impl IntoIterator<Item = Read>) {
        self.postponed.extend(reads.into_iter().chain(self.waiting.drain(..)));
    }

    pub(super) fn take_postponed(&mut self) -> Vec<Read> {
        std::mem::take(&mut self.postponed)
    }

    #[inline]
    pub fn hold(&mut self, offer: OfferId) {
        *self.leases.entry(offer).or_default() += 1;
    }

    /// Says whether that was the last holder.
    #[inline]
    pub(super) fn unhold(&mut self, offer: OfferId) -> bool {
        if let Some(holders @ 2..) = self.leases.get_mut(&offer) {
            *holders -= 1;
            return false;
        }
        self.leases.remove(&offer);
        true
    }
}

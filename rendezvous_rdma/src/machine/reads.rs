//! Reading an offer or a lease: where the bytes go, and what follows when they have landed.

use smallvec::SmallVec;
use tensorlane_base::{Rank, Result};
use tensorlane_tensor::{Allocator, BufferMut};
use tensorlane_verbs::{Read, Segment, Span};

use super::Machine;
use super::drafts::copied_of;
use super::gpu::{Errand, is_on_gpu};
use super::receive::check_fit;
use super::request::{Outcome, RequestId, Source, Stage, Want};
use crate::parcel::{Destination, Header, Parcel};

impl Machine {
    /// Starts the read for a posted receive, or fails and leaves it posted.
    #[inline]
    pub(super) fn read(
        &mut self,
        id: RequestId,
        from: Rank,
        header: &Header,
        source: Source,
        span: Span,
    ) -> Result<()> {
        let Stage::Posted(want) = &mut self.requests.all[id].stage else { unreachable!() };
        let mut callers = None;
        if let Want::Into(into) = want {
            check_fit(&into.header, header)?;
            callers = Some(into.buffer.place());
        }
        // A caller's tensor outside the arena gets a new buffer, which is cheaper than a copy.
        let fresh = match callers {
            Some(place) if self.arena.home(place).is_some() => None,
            _ => Some(self.arena.allocate(span.len)?),
        };
        let place = fresh.as_ref().map_or(callers.flatten(), BufferMut::place);
        let lane = self.peers[from].lane;
        place.map_or(Ok(()), |place| self.register(lane, place.region))?;
        let copied =
            if fresh.is_some() { 0 } else { copied_of(self.requests.all[id].drafted, span) };
        let mut into = match (fresh, self.requests.take_want(id)) {
            (None, Want::Into(into)) => into.buffer,
            (fresh, _) => fresh.unwrap_or_default(),
        };
        let callers = callers.is_some();
        self.requests.all[id].stage = Stage::Reading { header: header.clone(), source, callers };
        self.peers[from].reading += 1;
        if matches!(source, Source::Offer(offer) if self.take_enclosure(from, offer, &mut into)) {
            self.handle_read(id, into, Ok(()));
            return Ok(());
        }
        match source {
            Source::Offer(offer) if is_on_gpu(span) => {
                self.gpu.errands.push_back(Errand { id, from, offer, into });
            }
            _ => {
                let (offset, len) = (span.offset.wrapping_add(copied), span.len - copied);
                let rest = Segment { from: Span { offset, len, ..span }, at: copied };
                self.post_segments(id, from, [rest].into(), into);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn post_segments(
        &mut self,
        id: RequestId,
        from: Rank,
        segments: SmallVec<[Segment; 1]>,
        into: BufferMut,
    ) {
        self.stirred = true;
        self.totals.reads += segments.len() as u64;
        let read = Read { token: id, into, segments };
        let peer = &mut self.peers[from];
        if let Err(read) = self.lanes[peer.lane].provider.read(from, read) {
            peer.waiting_reads.push_back(read);
        }
    }

    #[inline]
    pub(super) fn handle_read(&mut self, id: RequestId, buffer: BufferMut, result: Result<()>) {
        let request = &mut self.requests.all[id];
        let from = request.peer;
        let Stage::Reading { header, source, callers } =
            std::mem::replace(&mut request.stage, Stage::Offered)
        else {
            unreachable!("only a reading request has a read")
        };
        self.peers[from].reading -= 1;
        let outcome = match result {
            Ok(()) => {
                match source {
                    Source::Offer(offer) => self.release(from, offer, buffer.len()),
                    Source::Lease(offer) => self.end_lease(from, offer),
                }
                if callers {
                    Outcome::Filled(Destination { header, buffer })
                } else {
                    Outcome::Received(Parcel { header, buffer: buffer.freeze() })
                }
            }
            Err(error) => {
                self.drop_peer(from, error.context("a read failed"));
                Outcome::Failed(self.cause(from), callers.then_some(Destination { header, buffer }))
            }
        };
        self.finish(id, outcome);
        // A provider that refuses has reads in flight to this peer, and will bring us here again.
        let peer = &mut self.peers[from];
        while let Some(read) = peer.waiting_reads.pop_front() {
            if let Err(read) = self.lanes[peer.lane].provider.read(from, read) {
                return peer.waiting_reads.push_front(read);
            }
        }
    }
}

//! Reading an offer or a lease: where the bytes go, and what follows when they have landed.

use smallvec::SmallVec;
use tensorlane_base::{ErrorKind, Rank, Result};
use tensorlane_tensor::{Allocator, BufferMut};
use tensorlane_transport::{Read, Segment, Span};

use super::Machine;
use super::drafts::copied_of;
use super::gpu::{Errand, is_on_gpu};
use super::peer::Stage as PeerStage;
use super::receive::check_fit;
use super::request::{NO_ARRIVAL, Outcome, Owner, RequestId, Source, Stage, Want};
use crate::parcel::{Destination, Header, Parcel};
use crate::wire::Notice;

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
            _ => Some(self.allocate(span.len)?),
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
        if matches!(source, Source::Offer { offer, .. } if self.take_enclosure(from, offer, &mut into))
        {
            self.handle_read(id, into, Ok(()));
            return Ok(());
        }
        match source {
            Source::Offer { offer, .. } if is_on_gpu(span) => {
                self.gpu.errands.push_back(Errand { id, from, offer, into });
            }
            _ => {
                let offset = span.offset.wrapping_add(copied);
                let len = span.len - copied;
                let rest = Segment { from: Span { offset, len, ..span }, at: copied };
                self.post_segments(id, from, [rest].into(), into);
            }
        }
        Ok(())
    }

    /// A chunk that the arena has just given up counts against the process's limits until the
    /// providers have let go of it too.
    #[inline]
    fn allocate(&mut self, len: usize) -> Result<BufferMut> {
        self.arena.allocate(len).or_else(|_| {
            self.deregister_retired();
            self.arena.allocate(len)
        })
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
        match result {
            Ok(()) => {
                self.end_read_of(id, source);
                let outcome = match callers {
                    true => Outcome::Filled(Destination { header, buffer }),
                    false => Outcome::Received(Parcel { header, buffer: buffer.freeze() }),
                };
                self.finish(id, outcome);
            }
            // One of this process's limits, which is no fault of the peer's.
            Err(error)
                if error.kind() == ErrorKind::ResourceExhausted
                    && self.peers[from].stage != PeerStage::Down =>
            {
                self.leave_unread(id, source, error, Destination { header, buffer }, callers);
            }
            Err(error) => {
                self.drop_peer(from, error.context("a read failed"));
                // A failure that waits in the table has nobody to give the destination to.
                let is_in_table = matches!(self.requests.all[id].owner, Owner::Table);
                let into = (callers && !is_in_table).then_some(Destination { header, buffer });
                self.finish(id, Outcome::Failed(self.cause(from), into));
            }
        }
        // A provider that refuses has reads in flight to this peer, and will bring us here again.
        let peer = &mut self.peers[from];
        while let Some(read) = peer.waiting_reads.pop_front() {
            if let Err(read) = self.lanes[peer.lane].provider.read(from, read) {
                return peer.waiting_reads.push_front(read);
            }
        }
    }

    /// Tells the owner that a request has finished with what it was reading.
    #[inline]
    pub(super) fn end_read_of(&mut self, id: RequestId, source: Source) {
        let request = &self.requests.all[id];
        let from = request.peer;
        // It was given back, and this rank has begun to close since.
        let is_unwanted = matches!(request.owner, Owner::Nobody) && request.arrival != NO_ARRIVAL;
        match source {
            Source::Lease(offer) | Source::Offer { offer, is_leased: true, .. } => {
                self.end_lease(from, offer);
            }
            Source::Offer { offer, .. } if is_unwanted => {
                self.notify(from, Notice::Declined(offer))
            }
            Source::Offer { offer, span, .. } => self.release(from, offer, span.len),
        }
    }
}

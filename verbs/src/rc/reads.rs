//! The reads in flight to one peer: cutting each batch into READs, striping those over the queue
//! pairs, and posting again any that a failed rail had.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use slab::Slab;
use tensorlane_base::{Error, Result, error};
use tensorlane_tensor::Place;
use tensorlane_transport::{Read, Segment, Span};

use super::device::{ReadRequest, RemoteKey};
use super::devices::Devices;
use super::lane::Work;
use super::rail::Rail;
use super::regions::RemoteRegions;
use super::shared::Shared;

/// The most batches in flight to one peer.
const MAX_BATCHES: usize = 1024;
/// The bounds on the length of the stripes into which a long segment is cut.
const MIN_STRIPE: usize = 64 << 10;
const MAX_STRIPE: usize = 1 << 20;

#[derive(Default)]
pub struct Reads {
    batches: Slab<Batch>,
    /// The batches that still have READs to post, oldest first.
    unposted: VecDeque<usize>,
    /// Batches that came once the connection was ending. No device has seen them.
    late: Vec<Read>,
    /// The READs for one queue pair, which are posted with one ring of its doorbell.
    chain: Vec<ReadRequest>,
    /// How many rails have failed with READs on them since a READ last completed.
    pub fruitless_rails: usize,
}

/// A [`Read`], and how far it has got.
struct Batch {
    read: Read,
    place: Place,
    /// The first segment that is not wholly posted, and how many of its bytes are. The READs that a
    /// rail has lost are added as further segments.
    segment: usize,
    posted: usize,
    /// Bytes that have not landed yet.
    missing: usize,
}

/// A queue pair, by its rail's place and its own.
type LaneIndex = (usize, usize);

/// Why posting has stopped.
pub enum Stop {
    /// The connection cannot go on.
    Connection(Error),
    /// The rail at this index has refused.
    Rail(usize, Error),
}

impl Reads {
    pub fn has_room(&self) -> bool {
        self.batches.len() + self.late.len() < MAX_BATCHES
    }

    #[inline]
    pub fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Queues a batch, or completes it at once if it is invalid or empty.
    #[inline]
    pub fn add(&mut self, shared: &mut Shared, regions: &RemoteRegions, mut read: Read) {
        if read.segments.iter().any(|segment| segment.from.len == 0) {
            read.segments.retain(|segment| segment.from.len > 0);
        }
        match check(&shared.devices, regions, &read) {
            Ok(Some((place, missing))) => {
                let batch = Batch { read, place, segment: 0, posted: 0, missing };
                self.unposted.push_back(self.batches.insert(batch));
            }
            ended => shared.complete(read, ended.map(drop)),
        }
    }

    /// Keeps a batch, without posting it, until [`take_rest`](Self::take_rest).
    pub fn add_late(&mut self, read: Read) {
        self.late.push(read);
    }

    /// Posts as many READs as the queue pairs take. Each goes to the one with the fewest bytes in
    /// flight, so that a faster rail gets more, but small ones stay together in a chain.
    #[inline]
    pub fn post(
        &mut self,
        shared: &mut Shared,
        rails: &mut [Rail],
        regions: &RemoteRegions,
    ) -> Result<(), Stop> {
        let lanes = rails.iter().filter(|it| it.is_working()).map(|it| it.queue_pairs).sum();
        while let Some(&slot) = self.unposted.front() {
            let batch = &self.batches[slot];
            // The peer may have retired or replaced the region since the batch was checked.
            let region = regions.containing(batch.read.segments[batch.segment].from);
            let keys = &region.map_err(Stop::Connection)?.keys;
            let Some(chosen) = choose_lane(shared, rails, keys) else { break };
            self.post_chain(shared, &mut rails[chosen.0], chosen.1, lanes, regions)
                .map_err(|error| Stop::Rail(chosen.0, error))?;
        }
        Ok(())
    }

    /// Posts READs to one queue pair, until they come to a stripe or it has no more room.
    #[inline]
    fn post_chain(
        &mut self,
        shared: &mut Shared,
        rail: &mut Rail,
        lane_index: usize,
        lanes: usize,
        regions: &RemoteRegions,
    ) -> Result<()> {
        let remote_port = rail.remote_port;
        let Some((qps, limits)) = rail.working() else { return Ok(()) };
        let lane = &mut qps.lanes[lane_index];
        let spare = &mut shared.devices.spare_reads[qps.device];
        let mut total = 0;
        self.chain.clear();
        while let Some(&slot) = self.unposted.front()
            && lane.can_read(*spare)
            && (total < MIN_STRIPE || lanes == 1)
        {
            let batch = &mut self.batches[slot];
            let Segment { from, at } = batch.read.segments[batch.segment];
            let key = regions.containing(from).ok().and_then(|it| it.keys[remote_port]);
            let Some(key) = key else { break };
            let stripe = from.len.div_ceil(lanes).clamp(MIN_STRIPE, MAX_STRIPE);
            let len = stripe.min(from.len - batch.posted).min(limits.max_message);
            let from = Span { offset: from.offset + batch.posted, len, ..from };
            let part = Segment { from, at: at + batch.posted };
            self.chain.push(ReadRequest {
                wr_id: lane.record_read(Work::Read { batch: slot, part }, len >= MIN_STRIPE, spare),
                from: RemoteKey { address: key.address + from.offset as u64, ..key },
                region: batch.place.region,
                offset: batch.place.offset + part.at,
                len,
            });
            total += len;
            if batch.advance(len) {
                self.unposted.pop_front();
            }
        }
        let Some(last) = self.chain.last_mut() else { return Ok(()) };
        last.wr_id.signalled = true;
        lane.note_signal();
        shared.counters.reads += self.chain.len() as u64;
        // SAFETY: each READ lands in its batch's destination, which `self.batches` holds until all
        // its READs are done or their rails have been destroyed. `check` has compared the lengths
        // or, on a GPU, whoever made the destination has.
        unsafe { shared.devices.get(qps.device).read(qps.id, lane_index, &self.chain) }
    }

    /// Records that a READ of `len` bytes has completed, and completes its batch if that was the
    /// last.
    #[inline]
    pub fn handle_completion(&mut self, shared: &mut Shared, batch: usize, len: usize) {
        self.fruitless_rails = 0;
        self.batches[batch].missing -= len;
        if self.batches[batch].missing == 0 {
            shared.complete(self.batches.remove(batch).read, Ok(()));
        }
    }

    /// Has a READ posted again, now that its queue pair has been destroyed.
    pub fn handle_loss(&mut self, slot: usize, part: Segment) {
        let batch = &mut self.batches[slot];
        if batch.segment == batch.read.segments.len() {
            batch.read.segments.clear();
            batch.segment = 0;
            self.unposted.push_front(slot);
        }
        batch.read.segments.push(part);
    }

    /// Gives up every batch, less what has landed, once every rail has been destroyed and its losses
    /// handled. If one could not be, a READ `may_still_land`, so the destinations are leaked.
    pub fn take_rest(&mut self, may_still_land: bool) -> Vec<Read> {
        self.unposted.clear();
        let rest = |Batch { mut read, missing, .. }| {
            if may_still_land {
                std::mem::forget(std::mem::take(&mut read.into));
            }
            read.keep_last(missing);
            read
        };
        self.batches.drain().map(rest).chain(self.late.drain(..)).collect()
    }
}

impl Batch {
    /// Counts `len` more bytes as posted, and says whether all are.
    #[inline]
    fn advance(&mut self, len: usize) -> bool {
        self.posted += len;
        if self.posted == self.read.segments[self.segment].from.len {
            self.segment += 1;
            self.posted = 0;
        }
        self.segment == self.read.segments.len()
    }
}

/// The queue pair with the least to do, of those that have room and one of `keys`.
#[inline]
fn choose_lane(shared: &Shared, rails: &[Rail], keys: &[Option<RemoteKey>]) -> Option<LaneIndex> {
    let mut best: Option<(usize, LaneIndex)> = None;
    for rail in rails.iter().filter(|it| it.is_working() && keys[it.remote_port].is_some()) {
        let spare = shared.devices.spare_reads[rail.device];
        for (index, lane) in rail.qps.iter().flat_map(|it| &it.lanes).enumerate() {
            if lane.can_read(spare) && best.is_none_or(|it| lane.read_bytes() < it.0) {
                best = Some((lane.read_bytes(), (rail.index, index)));
            }
        }
    }
    best.map(|it| it.1)
}

/// Checks a batch's ranges. Gives where it lands and its number of bytes, or `None` if it is empty.
#[inline]
fn check(
    devices: &Devices,
    regions: &RemoteRegions,
    read: &Read,
) -> Result<Option<(Place, usize)>> {
    let target = read.into.place().and_then(|at| Some((at, devices.region(at.region)?)));
    let on_gpu = target.filter(|(_, region)| region.is_on_gpu);
    let room = on_gpu.map_or(read.into.len(), |(at, it)| it.len.saturating_sub(at.offset));
    let mut total = 0;
    for segment in &read.segments {
        regions.containing(segment.from)?;
        total += segment.within(room)?.len();
    }
    match target {
        _ if total == 0 => Ok(None),
        Some((place, _)) => Ok(Some((place, total))),
        None => Err(error!(Internal, "a read's destination is not registered")),
    }
}

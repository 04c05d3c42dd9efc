//! The reads in flight to one peer: cutting each batch into READs, and striping those over the
//! rails.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use slab::Slab;
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, error};
use tensorlane_tensor::Place;
use tensorlane_transport::{Read, Segment};

use super::device::{ReadRequest, RemoteKey};
use super::rail::{Rail, RailState, Work};
use super::regions::RemoteRegions;
use super::shared::{Devices, Shared};

/// The most batches in flight to one peer.
const MAX_BATCHES: usize = 256;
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
}

/// A [`Read`], and how far it has got.
struct Batch {
    read: Read,
    place: Place,
    /// The segment being posted, and how many of its bytes have been.
    segment: usize,
    posted: usize,
    /// Bytes that have not landed yet.
    missing: usize,
}

impl Reads {
    pub fn has_room(&self) -> bool {
        self.batches.len() + self.late.len() < MAX_BATCHES
    }

    /// Queues a batch, or completes it at once if it is invalid or empty.
    #[inline]
    pub fn add(&mut self, shared: &mut Shared, regions: &RemoteRegions, mut read: Read) {
        read.segments.retain(|segment| segment.from.len > 0);
        match check(&shared.devices, regions, &read) {
            Ok(Some((place, missing))) => {
                let batch = Batch { read, place, segment: 0, posted: 0, missing };
                self.unposted.push_back(self.batches.insert(batch));
            }
            ended => shared.complete(read, ended.map(drop)),
        }
    }

    /// Keeps a batch, without posting it, until [`fail`](Self::fail).
    pub fn add_late(&mut self, read: Read) {
        self.late.push(read);
    }

    /// Posts as many READs as the rails take. Each goes to the rail with the fewest bytes in
    /// flight, so that a faster rail gets more.
    #[inline]
    pub fn post(
        &mut self,
        shared: &mut Shared,
        peer: Rank,
        rails: &mut [Rail],
        regions: &RemoteRegions,
    ) -> Result<()> {
        if self.unposted.is_empty() {
            return Ok(());
        }
        let is_working = |rail: &Rail| rail.state == RailState::Working;
        let working = rails.iter().filter(|rail| is_working(rail)).count();
        let mut requests = SmallVec::<[(usize, ReadRequest); 4]>::new();
        while let Some(&slot) = self.unposted.front() {
            let free =
                rails.iter_mut().enumerate().filter(|(_, it)| is_working(it) && it.can_read());
            let Some((index, rail)) = free.min_by_key(|(_, rail)| rail.read_bytes()) else { break };
            let batch = &mut self.batches[slot];
            let Segment { from, at } = batch.read.segments[batch.segment];
            // The peer may have retired or replaced the region since the batch was checked.
            let key = regions.containing(from)?.keys[index];
            let stripe = from.len.div_ceil(working).clamp(MIN_STRIPE, MAX_STRIPE);
            let len = stripe.min(from.len - batch.posted).min(rail.remote.limits.max_message);
            let address = key.address + (from.offset + batch.posted) as u64;
            let request = ReadRequest {
                wr_id: rail.record(Work::Read { batch: slot, len }, len >= MIN_STRIPE),
                from: RemoteKey { address, ..key },
                region: batch.place.region,
                offset: batch.place.offset + at + batch.posted,
                len,
            };
            requests.push((index, request));
            batch.posted += len;
            if batch.posted == from.len {
                batch.segment += 1;
                batch.posted = 0;
                if batch.segment == batch.read.segments.len() {
                    self.unposted.pop_front();
                }
            }
        }
        shared.counters.reads += requests.len() as u64;
        for (index, rail) in rails.iter_mut().enumerate() {
            let own = requests.iter().filter(|(rail, _)| *rail == index).map(|(_, it)| *it);
            let mut chain: SmallVec<[ReadRequest; 4]> = own.collect();
            let Some(last) = chain.last_mut() else { continue };
            last.wr_id.signalled = true;
            rail.note_signal();
            // SAFETY: each READ lands in its batch's destination, which `self.batches` holds until
            // all its READs are done or every rail has been destroyed. `check` has compared the
            // lengths or, on a GPU, whoever made the destination has.
            unsafe { shared.devices.get(rail.device).read(peer, &chain)? };
        }
        Ok(())
    }

    /// Records that a READ of `len` bytes has completed, and completes its batch if that was the
    /// last.
    #[inline]
    pub fn handle_completion(&mut self, shared: &mut Shared, batch: usize, len: usize) {
        self.batches[batch].missing -= len;
        if self.batches[batch].missing == 0 {
            shared.complete(self.batches.remove(batch).read, Ok(()));
        }
    }

    /// Fails every batch, after an attempt to destroy every rail. If one could not be destroyed, a
    /// READ `may_still_land`, so the destinations are leaked.
    pub fn fail(&mut self, shared: &mut Shared, error: &Error, may_still_land: bool) {
        self.unposted.clear();
        for Batch { mut read, .. } in self.batches.drain() {
            if may_still_land {
                std::mem::forget(std::mem::take(&mut read.into));
            }
            shared.complete(read, Err(error.clone()));
        }
        for read in self.late.drain(..) {
            shared.complete(read, Err(error.clone()));
        }
    }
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

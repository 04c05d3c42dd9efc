//! READs: cutting a batch into pieces, and dealing those out to the rails.
#![allow(unsafe_code)]

use smallvec::SmallVec;
use tensorlane_base::{Error, Result, error};
use tensorlane_tensor::Place;

use super::Hardware;
use super::connection::{Connection, Stage};
use super::device::{Piece, RemoteKey};
use super::rail::{Health, Work};
use crate::{Read, Segment};
use tensorlane_transport::ended;

/// The most batches in flight to one peer.
const BATCHES: usize = 256;
/// A read is shared among rails in pieces no shorter than this, and none is longer than that.
const PIECES: (usize, usize) = (64 << 10, 1 << 20);
/// The bytes of a doormat that a probe may read. It lands just after those of our own.
pub const PROBE: usize = 4096;

/// A batch, and how far it has got.
pub struct Reading {
    read: Read,
    place: Place,
    /// The segment being posted, and how much of it has been.
    segment: usize,
    posted: usize,
    /// Bytes that have not landed yet.
    missing: usize,
}

impl Connection {
    pub fn has_room_to_read(&self) -> bool {
        self.reads.len() + self.late_reads.len() < BATCHES
    }

    /// Queues a batch, or completes it at once if it is wrong or empty. On a connection that is
    /// ending it waits with the others, so that it fails after the last messages and with the cause.
    #[inline]
    pub fn queue_read(&mut self, hardware: &mut Hardware, mut read: Read) {
        if let Stage::Ending { .. } = self.stage {
            return self.late_reads.push(read);
        }
        read.segments.retain(|segment| segment.from.len > 0);
        match self.check(hardware, &read) {
            Ok(Some((place, missing))) => {
                let reading = Reading { read, place, segment: 0, posted: 0, missing };
                self.unposted.push_back(self.reads.insert(reading));
            }
            ended => hardware.complete(read, ended.map(drop)),
        }
    }

    /// Where the batch lands and its number of bytes, unless it has none.
    #[inline]
    fn check(&self, hardware: &Hardware, read: &Read) -> Result<Option<(Place, usize)>> {
        if !matches!(self.stage, Stage::Ready { .. }) {
            return Err(ended());
        }
        let home = read.into.place().and_then(|at| Some((at, hardware.regions.get(&at.region)?)));
        let on_device = home.filter(|(_, region)| region.is_on_device);
        let room = on_device.map_or(read.into.len(), |(at, it)| it.len.saturating_sub(at.offset));
        let mut total = 0;
        for segment in &read.segments {
            let window = self.windows.get(&segment.from.region);
            let window = window.ok_or_else(|| segment.from.not_exposed())?;
            segment.from.within(window.len)?;
            total += segment.within(room)?.len();
        }
        match home {
            _ if total == 0 => Ok(None),
            Some((place, _)) => Ok(Some((place, total))),
            None => Err(error!(Internal, "a read's destination is not registered")),
        }
    }

    /// Posts as many pieces as the rails take, each to the rail with the least to do, so that a
    /// faster rail gets more.
    #[inline]
    pub fn post_reads(&mut self, hardware: &mut Hardware) -> Result<()> {
        if self.unposted.is_empty() {
            return Ok(());
        }
        let working = self.rails.iter().filter(|rail| rail.health == Health::Working).count();
        let mut pieces = SmallVec::<[(usize, Piece); 4]>::new();
        while let Some(&slot) = self.unposted.front() {
            let rails = self.rails.iter_mut().enumerate();
            let free = rails.filter(|(_, rail)| rail.health == Health::Working && rail.can_read());
            let Some((index, rail)) = free.min_by_key(|(_, rail)| rail.read_bytes()) else { break };
            let reading = &mut self.reads[slot];
            let Segment { from, at } = reading.read.segments[reading.segment];
            // The peer may have retired or replaced the window since the batch was checked.
            let window = self.windows.get(&from.region).ok_or_else(|| from.not_exposed())?;
            from.within(window.len)?;
            let share = from.len.div_ceil(working).clamp(PIECES.0, PIECES.1);
            let len = share.min(from.len - reading.posted).min(rail.far.limits.max_message);
            let key = window.keys[index];
            let address = key.address + (from.offset + reading.posted) as u64;
            let piece = Piece {
                ticket: rail.enter(Work::Piece { read: slot, len }, len >= PIECES.0),
                from: RemoteKey { address, ..key },
                region: reading.place.region,
                offset: reading.place.offset + at + reading.posted,
                len,
            };
            pieces.push((index, piece));
            reading.posted += len;
            if reading.posted == from.len {
                reading.segment += 1;
                reading.posted = 0;
                if reading.segment == reading.read.segments.len() {
                    self.unposted.pop_front();
                }
            }
        }
        hardware.counters.reads += pieces.len() as u64;
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let own = pieces.iter().filter(|(rail, _)| *rail == index).map(|(_, piece)| *piece);
            let mut chain: SmallVec<[Piece; 4]> = own.collect();
            let Some(last) = chain.last_mut() else { continue };
            last.ticket.signalled = true;
            rail.note_signal();
            // SAFETY: each piece lies in its batch's destination, which `self.reads` holds until
            // every piece is done or every rail has been destroyed. `check` has compared the lengths
            // or, on a device, whoever made the destination has.
            unsafe { hardware.devices[rail.device].read(self.peer, &chain)? };
        }
        Ok(())
    }

    /// Reads the peer's doormat. Success shows that the rail works, and that every earlier work
    /// request on it has arrived.
    pub fn probe(&mut self, hardware: &mut Hardware, index: usize, len: usize) -> Result<()> {
        let rail = &mut self.rails[index];
        let piece = Piece {
            ticket: rail.enter(Work::Probe, true),
            from: rail.far.doormat,
            region: hardware.doormat,
            offset: PROBE,
            len: len.min(PROBE).min(rail.far.limits.max_message),
        };
        hardware.counters.reads += 1;
        // SAFETY: only probes write to the doormat, nothing here reads it, and it stays registered
        // for as long as the device is open.
        unsafe { hardware.devices[rail.device].read(self.peer, &[piece]) }
    }

    #[inline]
    pub fn landed(&mut self, hardware: &mut Hardware, slot: usize, len: usize) {
        self.reads[slot].missing -= len;
        if self.reads[slot].missing == 0 {
            hardware.complete(self.reads.remove(slot).read, Ok(()));
        }
    }

    /// Fails every batch, once every rail has been destroyed or has refused to be. In that case a
    /// READ may still land, and the destinations are never given back.
    pub fn fail_reads(&mut self, hardware: &mut Hardware, error: &Error) {
        self.unposted.clear();
        for Reading { mut read, .. } in self.reads.drain() {
            if self.undead {
                std::mem::forget(std::mem::take(&mut read.into));
            }
            hardware.complete(read, Err(error.clone()));
        }
        for read in self.late_reads.drain(..) {
            hardware.complete(read, Err(error.clone()));
        }
    }
}

impl Hardware {
    #[inline]
    pub fn complete(&mut self, read: Read, result: Result<()>) {
        self.events.push_back(read.end(result));
    }
}

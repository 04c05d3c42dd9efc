//! Where each block of an arena is when no tensor has it, and the other regions that the arena knows.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

use tensorlane_base::settings::{ARENA_LIMIT, show_bytes};
use tensorlane_base::{Error, Result, error};
use tensorlane_os::{Forks, HUGE_PAGE};
use tensorlane_tensor::Place;
use tensorlane_transport::Region;

use crate::chunks::Chunks;
use crate::classes::Classes;
use crate::limit::Limit;
use crate::quarantine::{LARGEST_QUARANTINED, Quarantine};
use crate::usage::MemoryUsage;

/// An arena with this many of the smallest chunks adds no other for the sake of the quarantine.
pub const CHUNKS_FOR_QUARANTINE: usize = 3;
/// An arena keeps this much beyond its recent needs, however long it is idle.
const SLACK: usize = 16 << 20;

/// A region that providers must deregister.
pub struct Retired {
    /// Its id.
    pub region: u64,
    /// The region, if it was a chunk. Freeing its pages is slow, and is left to whoever drops this.
    pub chunk: Option<Arc<Region>>,
}

#[derive(Default)]
pub struct Adoptions {
    pub live: BTreeMap<u64, Arc<Region>>,
    /// Those whose buffers have gone. Dropping one runs the caller's code, so until the world is
    /// `closed` that is left to a thread that holds no lock.
    pub disowned: Vec<Arc<Region>>,
    pub closed: bool,
}

pub struct Pool {
    pub chunks: Chunks,
    pub adoptions: Adoptions,
    /// The regions of other arenas, which this one makes known to providers.
    pub annexes: BTreeMap<u64, Arc<Region>>,
    retired: Vec<Retired>,
    /// `None` once the arena is closed.
    on_change: Option<Waker>,
    classes: Classes<Extent>,
    quarantine: Quarantine<Extent>,
    /// Freed blocks, by the forks at which they were live. They still count as in use.
    inherited: BTreeMap<Forks, Vec<Extent>>,
    in_use: usize,
    /// The most in use since the last `trim`, and before that.
    recent_peak: usize,
    earlier_peak: usize,
}

/// A range of a chunk that is not in the free space.
#[derive(Clone, Copy)]
pub struct Extent {
    pub place: Place,
    pub start: NonNull<u8>,
    size: usize,
}

// SAFETY: an extent only names memory; a `Block` decides who may touch it.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Extent {}

impl Pool {
    pub fn new(limit: Limit, node: Option<usize>, on_change: Waker) -> Self {
        Self {
            chunks: Chunks::new(limit, node),
            adoptions: Adoptions::default(),
            annexes: BTreeMap::new(),
            retired: Vec::new(),
            on_change: Some(on_change),
            classes: Classes::new(),
            quarantine: Quarantine::new(),
            inherited: BTreeMap::new(),
            in_use: 0,
            recent_peak: 0,
            earlier_peak: 0,
        }
    }

    pub fn usage(&mut self) -> MemoryUsage {
        self.free_inherited();
        MemoryUsage {
            in_use: self.in_use,
            peak: self.earlier_peak.max(self.recent_peak),
            reserved: self.chunks.bytes(),
            huge: self.chunks.huge_bytes(),
            limit: self.chunks.limit().bytes,
            chunks: self.chunks.count(),
            chunks_made: self.chunks.ever_made(),
        }
    }

    /// How much more the limit lets tensors hold.
    #[inline]
    pub fn available(&mut self) -> usize {
        if !self.inherited.is_empty() {
            self.free_inherited();
        }
        self.chunks.limit().bytes.saturating_sub(self.in_use)
    }

    #[inline]
    fn is_closed(&self) -> bool {
        self.on_change.is_none()
    }

    /// A block that was freed recently, if there is one of this size.
    #[inline]
    pub fn reuse(&mut self, size: usize) -> Option<Extent> {
        self.classes.pop(size).inspect(|_| self.count_in_use(size))
    }

    /// A block from the free space or a new chunk, and the pages of that chunk to commit for it.
    pub fn carve(&mut self, size: usize) -> Result<(Extent, Range<usize>)> {
        let place = match self.is_closed() {
            true => self.grow(size)?,
            false => self.find_or_grow(size)?,
        };
        let pages = self.chunks.begin_commit(place, size);
        let pages = pages.inspect_err(|_| self.chunks.give(place, size))?;
        let region = self.chunks.region(place.region).expect("free space lies in a chunk");
        // SAFETY: free space lies within its chunk.
        let start = unsafe { region.bytes().cast().add(place.offset) };
        self.count_in_use(size);
        Ok((Extent { place, start, size }, pages))
    }

    #[inline]
    fn count_in_use(&mut self, size: usize) {
        self.in_use += size;
        self.recent_peak = self.recent_peak.max(self.in_use);
    }

    /// Frees a block. One that `is_shared` has been read by another core.
    #[inline]
    pub fn give(&mut self, extent: Extent, is_shared: bool) {
        self.in_use -= extent.size;
        if self.is_closed() {
            return self.give_after_close(extent);
        }
        if !is_shared || extent.size > LARGEST_QUARANTINED {
            return self.recycle(extent);
        }
        self.quarantine.push(extent.size, extent);
        while let Some(extent) = self.quarantine.pop_expired() {
            self.recycle(extent);
        }
    }

    #[cold]
    fn give_after_close(&mut self, extent: Extent) {
        self.chunks.give(extent.place, extent.size);
        self.chunks.remove_if_empty(extent.place.region);
    }

    /// Frees a block once `forks` have no survivors.
    #[cold]
    pub fn keep_for_children(&mut self, extent: Extent, forks: Forks) {
        if self.is_closed() {
            return self.give(extent, false);
        }
        self.inherited.entry(forks).or_default().push(extent);
    }

    /// Tells the providers to forget a region.
    pub fn retire(&mut self, region: u64, chunk: Option<Arc<Region>>) {
        if let Some(waker) = &self.on_change {
            self.retired.push(Retired { region, chunk });
            waker.wake_by_ref();
        }
    }

    pub fn take_retired(&mut self) -> Vec<Retired> {
        std::mem::take(&mut self.retired)
    }

    /// Whether a `trim` could ever give anything back.
    pub fn is_trimmable(&self) -> bool {
        self.chunks.bytes() > SLACK
    }

    /// Gives up what has not been needed since the last call.
    pub fn trim(&mut self) {
        self.free_inherited();
        let keep = self.recent_peak + self.recent_peak / 4 + SLACK;
        if self.chunks.bytes() > keep {
            self.free_cached();
        }
        let idle = self.chunks.shed(keep);
        self.retire_chunks(idle);
        self.earlier_peak = self.earlier_peak.max(self.recent_peak);
        self.recent_peak = self.in_use;
    }

    pub fn close(&mut self) {
        self.on_change = None;
        self.retired.clear();
        self.free_inherited();
        self.free_cached();
        self.chunks.remove_empty(usize::MAX);
    }

    fn find_or_grow(&mut self, size: usize) -> Result<Place> {
        let found = match size <= LARGEST_QUARANTINED && !self.quarantine.is_empty() {
            true => self.take_beside_quarantine(size),
            false => self.chunks.take_within(size, usize::MAX),
        };
        if let Some(place) = found {
            return Ok(place);
        }
        self.free_inherited();
        self.free_cached();
        match self.chunks.take_within(size, usize::MAX) {
            Some(place) => Ok(place),
            None => self.grow(size).or_else(|error| self.chunks.take_reserved(size).ok_or(error)),
        }
    }

    /// The quarantine is worth a few small chunks. It is not worth a large range, where one small
    /// tensor that lives long would keep the whole chunk from being given up.
    fn take_beside_quarantine(&mut self, size: usize) -> Option<Place> {
        if let Some(place) = self.chunks.take_within(size, HUGE_PAGE) {
            return Some(place);
        }
        self.free_classes();
        if let Some(place) = self.chunks.take_within(size, HUGE_PAGE) {
            return Some(place);
        }
        let may_grow =
            self.chunks.count_of_len(HUGE_PAGE) < CHUNKS_FOR_QUARANTINE && self.chunks.room() > 0;
        may_grow.then(|| self.chunks.add(HUGE_PAGE, size).ok())?
    }

    fn free_classes(&mut self) {
        self.classes.drain().for_each(|it| self.chunks.give(it.place, it.size));
    }

    fn free_cached(&mut self) {
        self.free_classes();
        while let Some(extent) = self.quarantine.pop() {
            self.chunks.give(extent.place, extent.size);
        }
    }

    /// Nothing tells us when a child has gone, so we ask before growing and before giving figures.
    fn free_inherited(&mut self) {
        let is_open = !self.is_closed();
        self.inherited.retain(|forks, extents| {
            if is_open && forks.have_survivors() {
                return true;
            }
            for extent in extents {
                self.in_use -= extent.size;
                self.chunks.give(extent.place, extent.size);
            }
            false
        });
    }

    #[inline(always)]
    fn recycle(&mut self, extent: Extent) {
        // A block that was cached would be handed out again, and keep its chunk for ever.
        let is_cached = !self.chunks.is_draining(extent.place.region)
            && self.classes.push(extent.size, extent).is_ok();
        if !is_cached {
            self.chunks.give(extent.place, extent.size);
        }
    }

    /// Adds a chunk with `size` bytes taken at its start. Empty chunks that are too small for that
    /// are given up first.
    fn grow(&mut self, size: usize) -> Result<Place> {
        let needed = size.checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
        if needed <= self.chunks.limit().bytes {
            let outgrown = self.chunks.remove_empty(needed);
            self.retire_chunks(outgrown);
        }
        if needed > self.chunks.room() {
            return Err(self.no_room(size));
        }
        // Its owner must start to call `trim`.
        self.on_change.iter().for_each(Waker::wake_by_ref);
        let usual = self.chunks.usual_growth(size);
        // A limit of the process may refuse the usual growth and still allow what is needed.
        if usual > needed
            && !self.is_closed()
            && let Ok(place) = self.chunks.add(usual, size)
        {
            return Ok(place);
        }
        self.chunks.add(needed, size)
    }

    fn retire_chunks(&mut self, chunks: Vec<Arc<Region>>) {
        chunks.into_iter().for_each(|chunk| self.retire(chunk.id(), Some(chunk)));
    }

    #[cold]
    fn no_room(&self, size: usize) -> Error {
        let inherited = match self.inherited.values().flatten().map(|it| it.size).sum() {
            0 => String::new(),
            bytes => format!(", and {} is kept until forked children exit", show_bytes(bytes)),
        };
        let limit = self.chunks.limit();
        error!(
            ResourceExhausted,
            "no room for {} of registered memory: {} is in use and the limit is {} ({}){inherited}; \
             drop tensors, receive those that were sent, or raise {ARENA_LIMIT}",
            show_bytes(size),
            show_bytes(self.in_use),
            show_bytes(limit.bytes),
            limit.source
        )
    }
}

//! An arena of host memory that a GPU has pinned.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Context, Result, Wait};
use tensorlane_gpu::{CudaEvent, Gpu, GpuBuffer, Pin};
use tensorlane_tensor::{Allocator, Buffer, BufferMut};
use tensorlane_transport::{Region, copy_piece};

use crate::annex::Annex;
use crate::arena::Arena;

/// An upload of other memory goes through so many pinned fragments, of so many bytes.
const FRAGMENTS: usize = 3;
const FRAGMENT: usize = 4 << 20;

/// Host memory that a GPU copies at full speed, and that peers can read as the main arena's.
///
/// It is not trimmed when idle, since unpinning waits for the GPU.
pub struct PinnedArena {
    gpu: Arc<Gpu>,
    main: Arena,
    own: Arena,
    /// By chunk, and `None` once it is closed. Freeing a block does not take this lock, so pinning
    /// holds up only other allocations.
    pins: Mutex<Option<BTreeMap<u64, (Pin, Annex)>>>,
}

impl PinnedArena {
    /// An empty arena with the limit and the NUMA node of `main`.
    pub fn new(gpu: Arc<Gpu>, main: Arena) -> Self {
        let pool = main.0.pool.lock();
        let own =
            Arena::new(pool.chunks.limit().clone(), pool.chunks.node(), Waker::noop().clone());
        drop(pool);
        Self { gpu, main, own, pins: Mutex::new(Some(BTreeMap::new())) }
    }

    /// As [`Arena::close`]. Buffers that are still alive are no longer pinned.
    pub fn close(&self) {
        self.own.close();
        drop(self.pins.lock().take());
    }

    /// Copies any host memory to the GPU, and waits for that. While the GPU reads one pinned fragment, the
    /// copy threads fill the next.
    pub fn upload(&self, into: &GpuBuffer, from: &Buffer) -> Result<()> {
        let is_pinned = from.place().is_some_and(|place| self.own.region(place.region).is_some());
        let needs_fragments = !is_pinned && from.len() > FRAGMENTS * FRAGMENT;
        // The driver copies without them too, only more slowly.
        let pinned = needs_fragments.then(|| self.allocate(FRAGMENTS * FRAGMENT).ok()).flatten();
        let Some(mut pinned) = pinned else { return into.write(from) };
        let mut fragments = Vec::from_iter(pinned.chunks_mut(FRAGMENT).map(|it| (it, None)));
        self.gpu.run_apart(|stream| {
            for (index, bytes) in from.chunks(FRAGMENT).enumerate() {
                let (fragment, read): &mut (_, Option<CudaEvent>) =
                    &mut fragments[index % FRAGMENTS];
                read.take().map_or(Ok(()), |event| event.wait(Wait::FOREVER))?;
                let fragment = &mut fragment[..bytes.len()];
                copy_piece(fragment, bytes, from.len());
                let start = index * FRAGMENT;
                // SAFETY: the fragment is next written after the event, and freed after the stream has ended.
                unsafe { stream.write(&into.slice(start..start + bytes.len())?, fragment)? };
                *read = stream.record()?;
            }
            Ok(())
        })
    }

    fn pin(&self, region: &Arc<Region>) -> Result<(Pin, Annex)> {
        let bytes = region.bytes();
        // Pinned pages can no longer be merged.
        region.make_all_huge();
        // SAFETY: a region keeps its bytes mapped and writable.
        let pin = unsafe { Pin::new(&self.gpu, bytes, true, region.clone()) };
        let pin = pin.context(|| format!("cannot pin {}", show_bytes(bytes.len())))?;
        Ok((pin, Annex::new(&self.main, region)))
    }
}

impl Allocator for PinnedArena {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        // This fails in a forked child, where `pins` may be locked for ever.
        let buffer = self.own.allocate(len);
        if self.own.0.origin.is_inherited() {
            return buffer;
        }
        let Some(pins) = &mut *self.pins.lock() else { return buffer };
        self.own.take_retired().iter().for_each(|it| drop(pins.remove(&it.region)));
        let buffer = buffer?;
        if let Some(region) = buffer.place().and_then(|place| self.own.region(place.region))
            && let Entry::Vacant(entry) = pins.entry(region.id())
        {
            entry.insert(self.pin(&region)?);
        }
        Ok(buffer)
    }
}

//! An arena's chunks and their free ranges: growing, and giving idle memory back.
//!
//! A chunk is sealed, and a NIC may have pinned it, so it can only go back to the system whole. One
//! small tensor would keep a large chunk for as long as it lives, so some chunks are *reserved* for
//! large blocks: those made for one, and those that are being drained.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::Result;
use tensorlane_os::HUGE_PAGE;
use tensorlane_tensor::Place;
use tensorlane_transport::Region;

use crate::limit::Limit;
use crate::space::FreeSpace;

/// A reserved chunk serves blocks of at least one part in this many of itself.
const RESERVED_PARTS: usize = 8;
/// Only larger chunks are reserved: those made for a block larger than this, and those being drained.
const RESERVE_FROM: usize = RESERVED_PARTS * HUGE_PAGE;
/// An arena of up to this reserves only what it drains, since sharing its chunks saves it more.
const SMALL_ARENA: usize = 128 << 20;

struct Chunk {
    region: Arc<Region>,
    /// Blocks are carved from the front, and the pages before this have been asked for.
    committed: usize,
    huge: usize,
    /// The bytes that are not in the free space, and the most that were since the last `shed`.
    taken: usize,
    recently_taken: usize,
    /// The smallest block that it serves while the arena can grow instead. It is 0 unless reserved.
    least_block: usize,
    /// The size of the block that it was made for.
    made_for: usize,
}

impl Chunk {
    fn len(&self) -> usize {
        self.region.bytes().len()
    }
}

pub struct Chunks {
    limit: Limit,
    node: Option<usize>,
    all: BTreeMap<u64, Chunk>,
    common: FreeSpace,
    reserved: FreeSpace,
    /// The chunks that are being drained.
    draining: Vec<u64>,
    bytes: usize,
    made: usize,
    /// Pages that have been granted and are not yet touched, which a cgroup does not count yet.
    committing: usize,
}

impl Chunks {
    pub fn new(limit: Limit, node: Option<usize>) -> Self {
        Self {
            limit,
            node,
            all: BTreeMap::new(),
            common: FreeSpace::default(),
            reserved: FreeSpace::default(),
            draining: Vec::new(),
            bytes: 0,
            made: 0,
            committing: 0,
        }
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn node(&self) -> Option<usize> {
        self.node
    }

    pub fn region(&self, id: u64) -> Option<&Arc<Region>> {
        self.all.get(&id).map(|chunk| &chunk.region)
    }

    #[inline]
    pub fn is_draining(&self, id: u64) -> bool {
        !self.draining.is_empty() && self.draining.contains(&id)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn huge_bytes(&self) -> usize {
        self.all.values().map(|chunk| chunk.huge).sum()
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn count_of_len(&self, len: usize) -> usize {
        self.all.values().filter(|chunk| chunk.len() == len).count()
    }

    pub fn ever_made(&self) -> usize {
        self.made
    }

    /// How much the limit lets it grow, in whole huge pages.
    pub fn room(&self) -> usize {
        (self.limit.bytes - self.bytes) / HUGE_PAGE * HUGE_PAGE
    }

    /// What to grow by. A fraction keeps the number of chunks, and so of descriptors, logarithmic.
    pub fn usual_growth(&self, size: usize) -> usize {
        let peers = self.all.values().filter(|chunk| chunk.least_block <= size);
        (peers.map(Chunk::len).sum::<usize>() / 8).next_multiple_of(HUGE_PAGE).min(self.room())
    }

    /// Carves a block from a free range of at most `most` bytes.
    pub fn take_within(&mut self, size: usize, most: usize) -> Option<Place> {
        let serves = |region| self.all[&region].least_block <= size;
        let mut place = self.common.take_if(size, most, |_| true);
        if place.is_none() && size > HUGE_PAGE / 2 {
            place = self.reserved.take_if(size, most, serves);
        }
        place.inspect(|place| self.count_taken(place.region, size))
    }

    /// The last resort: carves a block of any size from a reserved chunk.
    pub fn take_reserved(&mut self, size: usize) -> Option<Place> {
        self.reserved.take(size).inspect(|place| self.count_taken(place.region, size))
    }

    fn count_taken(&mut self, region: u64, size: usize) {
        let chunk = self.all.get_mut(&region).expect("free space lies in a chunk");
        chunk.taken += size;
        chunk.recently_taken = chunk.recently_taken.max(chunk.taken);
    }

    pub fn give(&mut self, place: Place, size: usize) {
        let chunk = self.all.get_mut(&place.region).expect("a block keeps its chunk");
        chunk.taken -= size;
        let space = if chunk.least_block == 0 { &mut self.common } else { &mut self.reserved };
        space.give(place, size);
    }

    /// Adds a chunk of `len` bytes, with a block of `size` taken at its start.
    pub fn add(&mut self, len: usize, size: usize) -> Result<Place> {
        // Registering a chunk with a device allocates all its pages.
        self.limit.check_cgroups(len.saturating_add(self.committing))?;
        let region = Arc::new(Region::new(len)?);
        if let Some((memory, node)) = region.shared().zip(self.node) {
            // Containers often forbid this. Pages then follow the thread that first touches them.
            let _ = memory.prefer_node(node);
        }
        let place = Place { region: region.id(), offset: 0 };
        let chunk = Chunk {
            region,
            committed: 0,
            huge: 0,
            taken: len,
            recently_taken: size,
            least_block: 0,
            made_for: size,
        };
        self.all.insert(place.region, chunk);
        if len > size {
            self.give(Place { offset: size, ..place }, len - size);
        }
        self.bytes += len;
        self.made += 1;
        if self.bytes > SMALL_ARENA {
            self.reserve_large();
        }
        Ok(place)
    }

    fn reserve_large(&mut self) {
        for (&id, chunk) in &mut self.all {
            if chunk.least_block == 0 && chunk.made_for > RESERVE_FROM {
                chunk.least_block = chunk.made_for.min(chunk.len() / RESERVED_PARTS);
                self.common.move_region(id, &mut self.reserved);
            }
        }
    }

    /// The pages of a new block that were never asked for. The caller must `end_commit` them.
    pub fn begin_commit(&mut self, place: Place, size: usize) -> Result<Range<usize>> {
        let chunk = self.all.get_mut(&place.region).expect("a block keeps its chunk");
        let end = (place.offset + size).next_multiple_of(HUGE_PAGE).max(chunk.committed);
        let pages = chunk.committed..end;
        if !pages.is_empty() {
            self.limit.check_cgroups(pages.len() + self.committing)?;
        }
        chunk.committed = end;
        self.committing += pages.len();
        Ok(pages)
    }

    pub fn end_commit(&mut self, region: u64, len: usize, is_huge: bool) {
        self.committing -= len;
        if let Some(chunk) = self.all.get_mut(&region).filter(|_| is_huge) {
            chunk.huge += len;
        }
    }

    /// Removes a chunk if all of it is free.
    pub fn remove_if_empty(&mut self, id: u64) -> Option<Arc<Region>> {
        let len = self.all[&id].len();
        if !self.common.take_whole(id, len) && !self.reserved.take_whole(id, len) {
            return None;
        }
        self.bytes -= len;
        self.draining.retain(|&it| it != id);
        self.all.remove(&id).map(|chunk| chunk.region)
    }

    /// Removes the empty chunks that are shorter than `len`.
    pub fn remove_empty(&mut self, len: usize) -> Vec<Arc<Region>> {
        let shorter = self.all.iter().filter(|(_, chunk)| chunk.len() < len);
        let ids = Vec::from_iter(shorter.map(|(&id, _)| id));
        ids.into_iter().filter_map(|id| self.remove_if_empty(id)).collect()
    }

    /// Removes chunks that were little used since the last call, largest first, until at most `keep`
    /// bytes are left. One that still holds a few blocks is drained, for a later call to remove.
    pub fn shed(&mut self, keep: usize) -> Vec<Arc<Region>> {
        let idle = self.all.iter().filter(|(_, chunk)| chunk.recently_taken <= chunk.len() / 4);
        let mut idle = Vec::from_iter(idle.map(|(&id, chunk)| (Reverse(chunk.len()), id)));
        idle.sort_unstable();
        let mut removed = Vec::new();
        for (Reverse(len), id) in idle {
            if self.bytes <= keep {
                break;
            }
            removed.extend(self.remove_if_empty(id));
            if let Some(chunk) = self.all.get_mut(&id).filter(|_| len > RESERVE_FROM) {
                chunk.least_block = len / RESERVED_PARTS;
                self.common.move_region(id, &mut self.reserved);
                if !self.draining.contains(&id) {
                    self.draining.push(id);
                }
            }
        }
        self.all.values_mut().for_each(|chunk| chunk.recently_taken = chunk.taken);
        removed
    }
}

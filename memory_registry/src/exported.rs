//! Blocks of an arena that another language holds as its own arrays, and lending those to transfers.
//!
//! Such a language cannot freeze an array, so a rule of its binding stands in for the borrow checker:
//! a program does not touch what it has lent. If it does, only the elements' values are at stake.
//! Between transfers the rule is enforced: bytes that one may write are lent to no other.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tensorlane_os::Origin;
use tensorlane_tensor::{Buffer, BufferMut, Memory, Place};

use crate::arena::Arena;
use crate::loan::{Borrower, Loan};

/// Copying this many bytes costs less than lending them.
const COPIED: usize = 1024;

/// By address, the blocks that are worth lending. Each leaves before its memory is freed, so an array
/// that lies in one is a view of it, however it was made.
static BLOCKS: Mutex<BTreeMap<usize, Weak<Exported>>> = Mutex::new(BTreeMap::new());

/// A buffer whose bytes a binding has given out by address.
pub struct Exported {
    bytes: NonNull<[u8]>,
    /// If it is in `BLOCKS`.
    listed: Option<(Place, Origin)>,
    owner: NonNull<BufferMut>,
    borrows: Mutex<Borrows>,
}

/// The ranges of a block that transfers have.
#[derive(Default)]
struct Borrows {
    /// By start and end, how many may be read.
    offered: BTreeMap<(usize, usize), usize>,
    /// By start, the end of each that may be written. They overlap nothing.
    lent: BTreeMap<usize, usize>,
}

impl Borrows {
    fn is_lent(&self, range: &Range<usize>) -> bool {
        self.lent.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }

    fn is_offered(&self, range: &Range<usize>) -> bool {
        self.offered.range(..(range.end, 0)).any(|(&(_, end), _)| end > range.start)
    }
}

// SAFETY: the owner is `Send + Sync`, and is not touched until it is dropped.
unsafe impl Send for Exported {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exported {}

impl Exported {
    /// Takes the buffer over. A [`HostArray`](crate::HostArray) that lies in it is then known to be in
    /// registered memory.
    pub fn new(buffer: BufferMut) -> Arc<Self> {
        let listed =
            buffer.place().filter(|_| buffer.len() > COPIED).map(|it| (it, Origin::here()));
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box is new, and this is the only use of it until it drops.
        let bytes = NonNull::from(&mut **unsafe { owner.as_mut() });
        let block = Arc::new(Self { bytes, listed, owner, borrows: Mutex::default() });
        if listed.is_some() {
            BLOCKS.lock().insert(bytes.addr().get(), Arc::downgrade(&block));
        }
        block
    }

    /// Its bytes, which are valid while it lives.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        // In a forked child, a thread that is not there may hold the lock.
        if self.listed.is_some_and(|it| !it.1.is_inherited()) {
            BLOCKS.lock().remove(&self.bytes.addr().get());
        }
        // SAFETY: the pointer came from a box, and whatever points into that has kept the block.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// Some of a block, as registered memory.
pub struct Share {
    block: Arc<Exported>,
    range: Range<usize>,
    place: Place,
    access: Access,
}

enum Access {
    None,
    Read,
    Write(#[expect(dead_code, reason = "it is kept to be dropped")] Borrower),
}

// SAFETY: the range lies in the block, which keeps it valid, at `place`. The program leaves it alone
// by the rule above, `Borrows` keeps other shares from a range that is written, and any bytes are valid.
unsafe impl Memory for Share {
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: `find` has checked the range.
        let start = unsafe { self.block.bytes.cast::<u8>().add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.range.len())
    }

    fn is_writable(&self) -> bool {
        matches!(self.access, Access::Write(_))
    }

    fn place(&self) -> Option<Place> {
        Some(self.place)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.block.listed.is_some_and(|it| it.1.is_inherited()) {
            return;
        }
        let Range { start, end } = self.range;
        match &self.access {
            Access::None => {}
            Access::Read => match self.block.borrows.lock().offered.entry((start, end)) {
                Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
                Entry::Occupied(last) => drop(last.remove()),
                Entry::Vacant(_) => {}
            },
            Access::Write(_) => drop(self.block.borrows.lock().lent.remove(&start)),
        }
    }
}

impl Share {
    /// `None` unless the bytes at `address` are `arena`'s, and too many to be worth a copy.
    pub fn find(arena: &Arena, address: usize, len: usize) -> Option<Self> {
        if len <= COPIED || arena.0.origin.is_inherited() {
            return None;
        }
        let block = BLOCKS.lock().range(..=address).next_back()?.1.upgrade()?;
        let start = address - block.bytes.addr().get();
        let Place { region, offset } = block.listed?.0;
        let range = start..start.checked_add(len)?;
        let place = Place { region, offset: offset + start };
        let fits = range.end <= block.bytes.len() && arena.home(Some(place)).is_some();
        fits.then(|| Self { block, range, place, access: Access::None })
    }

    /// For others to read, unless a receive has some of it. Nothing here takes the buffer over.
    pub fn offer(mut self) -> Option<Buffer> {
        let mut borrows = self.block.borrows.lock();
        if borrows.is_lent(&self.range) {
            return None;
        }
        *borrows.offered.entry((self.range.start, self.range.end)).or_default() += 1;
        drop(borrows);
        self.access = Access::Read;
        Some(Buffer::new(self))
    }

    /// For reads to land in, unless another transfer has some of it. Drop the buffer, or whatever
    /// has it, before the loan.
    pub fn lend(mut self) -> Option<(BufferMut, Loan)> {
        let mut borrows = self.block.borrows.lock();
        if borrows.is_lent(&self.range) || borrows.is_offered(&self.range) {
            return None;
        }
        borrows.lent.insert(self.range.start, self.range.end);
        drop(borrows);
        let (loan, borrower) = Loan::new();
        self.access = Access::Write(borrower);
        Some((BufferMut::owning(self), loan))
    }
}

//! Registered memory that another language holds as its own arrays, and lending that to transfers.
//!
//! Such a language cannot freeze an array, so a rule of its binding stands in for the borrow checker:
//! a program does not touch what it has lent. If it does, only the elements' values are at stake.
//! Between transfers the rule is enforced: bytes that one may write are lent to no other.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};
use tensorlane_os::Origin;
use tensorlane_tensor::{Buffer, BufferMut, Memory, Place};

use crate::arena::{Arena, Home};
use crate::loan::{Borrower, Loan};
use crate::ranges::{RangeId, Ranges};

/// Copying this many bytes costs less than lending them.
pub const COPIED: usize = 1024;

static INDEX: Mutex<Index> = Mutex::new(Index::new(None));

/// One index serves the whole process, since the same bytes may be registered more than once, and with
/// more than one world.
struct Index {
    origin: Option<Origin>,
    /// The blocks that are worth lending. Each leaves before its memory is freed, so an array that lies
    /// in one is a view of it, however it was made.
    blocks: Ranges<Listing>,
    /// What transfers may read.
    offered: Ranges<()>,
    /// What transfers may write.
    lent: Ranges<()>,
}

struct Listing {
    block: Weak<Exported>,
    place: Place,
    is_writable: bool,
}

impl Index {
    const fn new(origin: Option<Origin>) -> Self {
        Self { origin, blocks: Ranges::new(), offered: Ranges::new(), lent: Ranges::new() }
    }

    /// A forked child starts afresh, since it has none of its parent's transfers.
    fn lock() -> MutexGuard<'static, Self> {
        let mut index = INDEX.lock();
        if index.origin.is_none_or(Origin::is_inherited) {
            *index = Self::new(Some(Origin::here()));
        }
        index
    }
}

/// A buffer whose bytes a binding has given out by address.
pub struct Exported {
    bytes: NonNull<[u8]>,
    /// If it was put in the index.
    listed: Option<(RangeId, Origin)>,
    owner: NonNull<BufferMut>,
}

// SAFETY: the owner is `Send + Sync`, and is not touched until it is dropped.
unsafe impl Send for Exported {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exported {}

impl Exported {
    /// Takes the buffer over. A [`HostArray`](crate::HostArray) that lies in it is then known to be in
    /// registered memory.
    pub fn new(buffer: BufferMut) -> Arc<Self> {
        Self::with_access(buffer, true)
    }

    /// As `new`. Unless it `is_writable`, no read lands in it.
    pub(crate) fn with_access(buffer: BufferMut, is_writable: bool) -> Arc<Self> {
        let place = buffer.place().filter(|_| buffer.len() > COPIED);
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box is new, and this is the only use of it until it drops.
        let bytes = NonNull::from(&mut **unsafe { owner.as_mut() });
        let addresses = bytes.addr().get()..bytes.addr().get() + bytes.len();
        Arc::new_cyclic(|block| {
            let list = |place| {
                let listing = Listing { block: block.clone(), place, is_writable };
                (Index::lock().blocks.insert(addresses, listing), Origin::here())
            };
            Self { bytes, listed: place.map(list), owner }
        })
    }

    /// Its bytes, which are valid while it lives.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// Keeps later transfers from finding it.
    pub(crate) fn unlist(&self) {
        // In a forked child, a thread that is not there may hold the lock.
        if let Some((id, _)) = self.listed.filter(|it| !it.1.is_inherited()) {
            Index::lock().blocks.remove(id);
        }
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        self.unlist();
        // SAFETY: the pointer came from a box, and whatever points into that has kept the block.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// Some of a block, as registered memory.
pub struct Share {
    block: Arc<Exported>,
    addresses: Range<usize>,
    place: Place,
    home: Home,
    may_write: bool,
    access: Access,
}

enum Access {
    None,
    Read(RangeId),
    Write(RangeId, #[expect(dead_code, reason = "it is kept to be dropped")] Borrower),
}

// SAFETY: the bytes lie in the block, which keeps them valid, at `place`. The program leaves them alone
// by the rule above, the index keeps other shares from bytes that are written, and any bytes are valid.
unsafe impl Memory for Share {
    fn bytes(&self) -> NonNull<[u8]> {
        let block = self.block.bytes.cast::<u8>();
        // SAFETY: `find` has checked that the addresses are the block's.
        let start = unsafe { block.add(self.addresses.start - block.addr().get()) };
        NonNull::slice_from_raw_parts(start, self.addresses.len())
    }

    fn is_writable(&self) -> bool {
        matches!(self.access, Access::Write(..))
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
        match self.access {
            Access::None => {}
            Access::Read(id) => Index::lock().offered.remove(id),
            Access::Write(id, _) => Index::lock().lent.remove(id),
        }
    }
}

impl Share {
    /// `None` unless the bytes at `address` are in one block of `arena`'s, and too many to be worth a
    /// copy. Of several such blocks, it prefers one that may be written.
    pub fn find(arena: &Arena, address: usize, len: usize) -> Option<Self> {
        if len <= COPIED || arena.0.origin.is_inherited() {
            return None;
        }
        let addresses = address..address.checked_add(len)?;
        let index = Index::lock();
        let (start, listing, home) = (index.blocks.overlapping(address..address + 1))
            .filter(|(block, _)| addresses.end <= block.end)
            .filter_map(|(block, it)| Some((block.start, it, arena.home(Some(it.place))?)))
            .max_by_key(|(_, listing, _)| listing.is_writable)?;
        let Place { region, offset } = listing.place;
        Some(Self {
            block: listing.block.upgrade()?,
            addresses,
            place: Place { region, offset: offset + (address - start) },
            home,
            may_write: listing.is_writable,
            access: Access::None,
        })
    }

    /// Which kind of the arena's regions it is in.
    pub fn home(&self) -> Home {
        self.home
    }

    /// For others to read, unless a receive has some of it. Nothing here takes the buffer over.
    pub fn offer(mut self) -> Option<Buffer> {
        let mut index = Index::lock();
        if index.lent.overlaps(self.addresses.clone()) {
            return None;
        }
        self.access = Access::Read(index.offered.insert(self.addresses.clone(), ()));
        drop(index);
        Some(Buffer::new(self))
    }

    /// For reads to land in, unless another transfer has some of it. Drop the buffer, or whatever
    /// has it, before the loan.
    pub fn lend(mut self) -> Option<(BufferMut, Loan)> {
        let mut index = Index::lock();
        let is_taken = |by: &Ranges<()>| by.overlaps(self.addresses.clone());
        if !self.may_write || is_taken(&index.lent) || is_taken(&index.offered) {
            return None;
        }
        let id = index.lent.insert(self.addresses.clone(), ());
        drop(index);
        let (loan, borrower) = Loan::new();
        self.access = Access::Write(id, borrower);
        Some((BufferMut::owning(self), loan))
    }
}

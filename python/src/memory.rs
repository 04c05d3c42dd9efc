//! Our memory while Python has it, and lending that to transfers.
//!
//! Python cannot freeze an array, so here the package's rule stands in for the borrow checker: a
//! program does not touch what it has lent. If it does, only the elements' values are at stake.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tensorlane_base::{Promise, Wait};
use tensorlane_os::Origin;
use tensorlane_rendezvous_rdma::{Endpoint, INLINE_LIMIT};
use tensorlane_tensor::{Buffer, BufferMut, Memory, Place};

/// By address, the blocks that are worth lending. Each leaves before its memory is freed, so an array
/// that lies in one is a view of it, however it was made.
static BLOCKS: Mutex<BTreeMap<usize, Weak<Block>>> = Mutex::new(BTreeMap::new());

pub struct Block {
    bytes: NonNull<[u8]>,
    /// If it is in `BLOCKS`.
    listed: Option<(Place, Origin)>,
    owner: NonNull<BufferMut>,
}

// SAFETY: the owner is `Send + Sync`, and is not touched until it is dropped.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(buffer: BufferMut) -> Arc<Self> {
        let listed =
            buffer.place().filter(|_| buffer.len() > INLINE_LIMIT).map(|it| (it, Origin::here()));
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box is new, and this is the only use of it until it drops.
        let bytes = NonNull::from(&mut **unsafe { owner.as_mut() });
        let block = Arc::new(Self { bytes, listed, owner });
        if listed.is_some() {
            BLOCKS.lock().insert(bytes.addr().get(), Arc::downgrade(&block));
        }
        block
    }

    /// They are valid while it lives.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for Block {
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
    block: Arc<Block>,
    range: std::ops::Range<usize>,
    place: Place,
    returned: Option<Arc<Promise<()>>>,
}

// SAFETY: the range lies in the block, which keeps it valid, at `place`. Python leaves it alone by
// the rule above, and any bytes are valid.
unsafe impl Memory for Share {
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: `find` has checked the range.
        let start = unsafe { self.block.bytes.cast::<u8>().add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.range.len())
    }

    fn is_writable(&self) -> bool {
        self.returned.is_some()
    }

    fn place(&self) -> Option<Place> {
        Some(self.place)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.returned.iter().for_each(|it| _ = it.keep(|| ()));
    }
}

impl Share {
    /// `None` unless the bytes at `address` are `endpoint`'s, and too many to be worth a copy.
    pub fn find(endpoint: &Endpoint, address: usize, len: usize) -> Option<Self> {
        if len <= INLINE_LIMIT || endpoint.is_inherited() {
            return None;
        }
        let block = BLOCKS.lock().range(..=address).next_back()?.1.upgrade()?;
        let (start, Place { region, offset }) =
            (address - block.bytes.addr().get(), block.listed?.0);
        let (range, place) =
            (start..start.checked_add(len)?, Place { region, offset: offset + start });
        let fits = range.end <= block.bytes.len() && endpoint.is_registered(place);
        fits.then(|| Self { block, range, place, returned: None })
    }

    /// For others to read. It counts as lent, so nothing here takes it over.
    pub fn offer(self) -> Buffer {
        Buffer::new(self)
    }

    /// For reads to land in. Drop the buffer, or whatever has it, before the loan.
    pub fn lend(mut self, endpoint: &Endpoint) -> (BufferMut, Loan) {
        let returned = self.returned.insert(Arc::default()).clone();
        let patience = endpoint.settings().peer_timeout.saturating_mul(2);
        (BufferMut::owning(self), Loan { returned, patience, origin: Origin::here() })
    }
}

/// Dropping it waits until no read can land in the bytes, since Python would go on to use them. A
/// read ends when it has arrived or its peer is given up.
pub struct Loan {
    returned: Arc<Promise<()>>,
    patience: Duration,
    origin: Origin,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let _ = self.returned.wait(Wait::within(self.patience));
        }
    }
}

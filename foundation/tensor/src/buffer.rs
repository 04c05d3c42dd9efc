//! Reference-counted bytes: shared and read-only, or unique and writable.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tensorlane_base::Result;
use tensorlane_os::Snapshot;

use crate::SharedBytes;
use crate::heap::Block;

/// Where bytes lie in registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The region's id, which is never reused within its process.
    pub region: u64,
    /// The distance from the region's start.
    pub offset: usize,
}

/// The owner of a buffer's bytes. Dropping it releases them.
///
/// # Safety
///
/// `bytes` must always give the same initialised memory, valid until the owner drops, and nothing
/// but the buffer made from this owner may write to it. If `is_writable`, nothing else may read it.
/// A `place` must be where those bytes really are, since devices write there. A `mapping` must be
/// a peer's, and hold the bytes.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The bytes.
    fn bytes(&self) -> NonNull<[u8]>;

    /// False for borrowed bytes, such as a view of a peer's memory.
    fn is_writable(&self) -> bool;

    /// Where the first byte lies, if in registered memory.
    fn place(&self) -> Option<Place> {
        None
    }

    /// The whole of a peer's mapping, if the bytes are in one. It stays mapped until the owner drops.
    fn mapping(&self) -> Option<NonNull<[u8]>> {
        None
    }

    /// A hint that another core is about to read the bytes, and so will have them in its cache.
    fn note_shared(&self) {}

    /// The allocator to copy into before writing, if a forked child would see writes to these
    /// bytes.
    fn allocator_if_inherited(&self) -> Option<&dyn Allocator> {
        None
    }
}

/// A source of buffers.
pub trait Allocator: Send + Sync {
    /// Gives `len` bytes of unspecified value, aligned for every dtype.
    fn allocate(&self, len: usize) -> Result<BufferMut>;
}

/// Read-only bytes. Clones share them.
#[derive(Clone)]
pub struct Buffer(Repr);

#[derive(Clone)]
enum Repr {
    /// Scalars and shapes are the commonest tensors in a graph, and this way cost no allocation.
    Inline {
        len: usize,
        words: [u64; 3],
    },
    Owned {
        bytes: NonNull<[u8]>,
        owner: Arc<dyn Memory>,
    },
}

// SAFETY: the pointer is into memory kept by an owner that is `Send + Sync`, and it is written
// only through the `&mut` of a `BufferMut`, which is that owner's only holder.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The most bytes that a buffer can hold without an allocator.
    pub const INLINE: usize = 24;

    /// A buffer of all of `owner`'s bytes.
    #[inline]
    pub fn new(owner: impl Memory) -> Self {
        let owner = Arc::new(owner);
        Self(Repr::Owned { bytes: owner.bytes(), owner })
    }

    /// The same bytes, read-only, keeping `guard` alive until the last clone drops.
    pub fn guarded(self, guard: impl Send + Sync + 'static) -> Self {
        Self::new(Guarded { _guard: guard, buffer: self })
    }

    /// The same bytes. If they are a peer's, a child that is forked while they live gets a copy, since
    /// the peer will not wait for that child before it reuses them.
    pub fn copied_on_fork(self) -> Self {
        if self.mapping().is_none() {
            return self;
        }
        // SAFETY: the bytes are in a peer's mapping, which the buffer keeps until after its guard drops.
        let snapshot = unsafe { Snapshot::on_fork(NonNull::from(&*self)) };
        self.guarded(snapshot)
    }

    /// The number of bytes. This creates no reference to them, so it is safe to call while a device
    /// writes there.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Repr::Inline { len, .. } => *len,
            Repr::Owned { bytes, .. } => bytes.len(),
        }
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A part of the bytes, with no copy unless it is tiny. `None` if `range` does not fit.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let part = self.get(range)?;
        Some(match &self.0 {
            Repr::Inline { .. } => {
                let mut copy = BufferMut::inline(part.len())?;
                copy.copy_from_slice(part);
                copy.freeze()
            }
            Repr::Owned { bytes, owner } => {
                let skipped = part.as_ptr().addr() - bytes.addr().get();
                // SAFETY: `part` lies within `bytes`. The pointer is derived from `bytes`, not
                // from `part`, so that it keeps the right to write.
                let start = unsafe { bytes.cast::<u8>().add(skipped) };
                let bytes = NonNull::slice_from_raw_parts(start, part.len());
                Self(Repr::Owned { bytes, owner: owner.clone() })
            }
        })
    }

    /// Where the bytes lie, if in this process's registered memory.
    #[inline]
    pub fn place(&self) -> Option<Place> {
        let Repr::Owned { bytes, owner } = &self.0 else { return None };
        let Place { region, offset } = owner.place()?;
        Some(Place { region, offset: offset + (bytes.addr().get() - owner.bytes().addr().get()) })
    }

    /// See [`Memory::mapping`].
    pub fn mapping(&self) -> Option<NonNull<[u8]>> {
        if let Repr::Owned { owner, .. } = &self.0 { owner.mapping() } else { None }
    }

    /// See [`Memory::note_shared`].
    #[inline]
    pub fn note_shared(&self) {
        if let Repr::Owned { owner, .. } = &self.0 {
            owner.note_shared();
        }
    }

    /// Whether the bytes are borrowed, so that their owner is waiting for them to be released.
    #[inline]
    pub fn is_lent(&self) -> bool {
        matches!(&self.0, Repr::Owned { owner, .. } if !owner.is_writable())
    }

    /// Makes [`thaw`](Self::thaw) fail for every holder from now on. The bytes are still freed with
    /// the last holder.
    pub fn freeze_for_good(&self) {
        /// A weak reference keeps an owner from being unique.
        static FROZEN: Mutex<Vec<Weak<dyn Memory>>> = Mutex::new(Vec::new());

        let Repr::Owned { owner, .. } = &self.0 else { return };
        let mut frozen = FROZEN.lock().unwrap_or_else(PoisonError::into_inner);
        if frozen.len() == frozen.capacity() {
            frozen.retain(|it| it.strong_count() > 0);
            let live = frozen.len();
            frozen.reserve(live);
        }
        frozen.push(Arc::downgrade(owner));
    }

    /// Makes the bytes writable, if they are ours and nothing else holds them. Bytes that a forked child
    /// can read are [moved](BufferMut::leave_to_children) first.
    #[inline]
    pub fn thaw(mut self) -> Result<BufferMut, Self> {
        let unique = match &mut self.0 {
            Repr::Inline { .. } => true,
            Repr::Owned { owner, .. } => owner.is_writable() && Arc::get_mut(owner).is_some(),
        };
        if !unique {
            return Err(self);
        }
        let mut buffer = BufferMut(self);
        if buffer.leave_to_children() { Ok(buffer) } else { Err(buffer.freeze()) }
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self(Repr::Inline { len: 0, words: [0; 3] })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::Inline { len, words } => &bytemuck::bytes_of(words)[..*len],
            // SAFETY: the owner keeps the bytes valid, and only a `BufferMut`, mutably borrowed
            // and sharing them with no other buffer, can write to them.
            Repr::Owned { bytes, .. } => unsafe { bytes.as_ref() },
        }
    }
}

struct Guarded<G> {
    // The guard drops first.
    _guard: G,
    buffer: Buffer,
}

// SAFETY: the inner buffer is never written while it is shared with us. Inline bytes do not move,
// because `Buffer::new` takes their address only after the owner is inside its `Arc`.
unsafe impl<G: Send + Sync + 'static> Memory for Guarded<G> {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::from(&*self.buffer)
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn mapping(&self) -> Option<NonNull<[u8]>> {
        self.buffer.mapping()
    }
}

/// Writable bytes that nothing else can see.
#[derive(Default)]
pub struct BufferMut(Buffer);

impl BufferMut {
    /// `len` bytes of unspecified value: inline if they fit, otherwise from `allocator`.
    #[inline]
    pub fn new(allocator: &dyn Allocator, len: usize) -> Result<Self> {
        Self::inline(len).map_or_else(|| allocator.allocate(len), Ok)
    }

    /// A copy of `bytes`: inline if they fit, otherwise from `allocator`.
    #[inline]
    pub fn copy_of(allocator: &dyn Allocator, bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(allocator, bytes.len())?;
        crate::copy_bytes(&mut buffer, bytes);
        Ok(buffer)
    }

    /// As [`copy_of`](Self::copy_of), for bytes that may be written concurrently.
    #[inline]
    pub fn copy_of_shared(allocator: &dyn Allocator, bytes: SharedBytes<'_>) -> Result<Self> {
        let mut buffer = Self::new(allocator, bytes.len())?;
        bytes.copy_to(&mut buffer);
        Ok(buffer)
    }

    /// A buffer of all of `owner`'s bytes.
    ///
    /// # Panics
    ///
    /// If they are not writable.
    #[inline]
    pub fn owning(owner: impl Memory) -> Self {
        assert!(owner.is_writable());
        Self(Buffer::new(owner))
    }

    #[inline]
    fn inline(len: usize) -> Option<Self> {
        (len <= Buffer::INLINE).then(|| Self(Buffer(Repr::Inline { len, words: [0; 3] })))
    }

    /// Where the bytes lie, if in this process's registered memory.
    #[inline]
    pub fn place(&self) -> Option<Place> {
        self.0.place()
    }

    /// See [`Buffer::len`].
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps at most the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        match &mut self.0.0 {
            Repr::Inline { len: old, .. } => *old = len.min(*old),
            Repr::Owned { bytes, .. } => {
                *bytes = NonNull::slice_from_raw_parts(bytes.cast(), len.min(bytes.len()));
            }
        }
    }

    /// If a forked child can read this memory, switches to a copy so that the child does not see
    /// later writes. Returns false if the copy cannot be allocated.
    #[inline]
    pub(crate) fn leave_to_children(&mut self) -> bool {
        let Repr::Owned { owner, .. } = &self.0.0 else { return true };
        let Some(allocator) = owner.allocator_if_inherited() else { return true };
        self.copy_elsewhere(allocator).map(|copy| *self = copy).is_ok()
    }

    #[cold]
    fn copy_elsewhere(&self, allocator: &dyn Allocator) -> Result<Self> {
        let mut copy = OrHeap(allocator).allocate(self.len())?;
        crate::copy_bytes(&mut copy, self);
        Ok(copy)
    }

    /// Gives up writing, so that the bytes can be shared.
    #[inline]
    pub fn freeze(self) -> Buffer {
        self.0
    }
}

impl Deref for BufferMut {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for BufferMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0.0 {
            Repr::Inline { len, words } => &mut bytemuck::bytes_of_mut(words)[..*len],
            // SAFETY: every way to make a `BufferMut` checks that the owner is writable and has
            // no other holder, and the inner buffer cannot be cloned from outside.
            Repr::Owned { bytes, .. } => unsafe { bytes.as_mut() },
        }
    }
}

/// The global allocator. Running out of memory is an error, not an abort.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

/// Falls back to the heap when an allocator is full, for bytes that would otherwise be lost.
pub struct OrHeap<'a>(pub &'a dyn Allocator);

impl Allocator for OrHeap<'_> {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.0.allocate(len).or_else(|_| Heap.allocate(len))
    }
}

impl Allocator for Heap {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        Ok(Block::zeroed(len)?.map_or_else(BufferMut::default, BufferMut::owning))
    }
}

// SAFETY: the allocation was zeroed, never moves, and is known to nothing else.
unsafe impl Memory for Block {
    fn bytes(&self) -> NonNull<[u8]> {
        Block::bytes(self)
    }

    fn is_writable(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_holder_may_write() {
        let buffer = BufferMut::copy_of(&Heap, &[7; 100]).unwrap().freeze();
        let part = buffer.slice(10..90).unwrap();
        let buffer = buffer.thaw().err().expect("a slice still shares it");
        drop(buffer);
        assert_eq!(*part.thaw().ok().expect("nothing else holds it"), [7; 80]);
    }

    #[test]
    fn a_guarded_buffer_is_lent_until_its_last_clone_drops() {
        for len in [3, 300] {
            let guard = Arc::new(());
            let bytes = vec![9; len];
            let lent = BufferMut::copy_of(&Heap, &bytes).unwrap().freeze().guarded(guard.clone());
            let lent = lent.thaw().err().expect("lent bytes are never writable");
            assert!(lent.is_lent() && *lent == bytes && lent.slice(1..len + 1).is_none());
            assert_eq!(Arc::strong_count(&guard), 2);
            drop(lent);
            assert_eq!(Arc::strong_count(&guard), 1);
        }
    }
}

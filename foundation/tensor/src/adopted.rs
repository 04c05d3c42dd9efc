//! A caller's own memory as a buffer.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::{BufferMut, DType, Element, Memory};

struct Adopted {
    bytes: NonNull<[u8]>,
    holds_bools: bool,
    /// A `Box`, kept as a raw pointer because moving a `Box` would invalidate `bytes`.
    owner: NonNull<dyn Send>,
}

// SAFETY: the owner is `Send`, and is not touched until it is dropped.
unsafe impl Send for Adopted {}
// SAFETY: as for `Send`.
unsafe impl Sync for Adopted {}

// SAFETY: the bytes are borrowed mutably from the owner, which is neither moved nor used until it
// drops. Elements have no padding, so they are initialised.
unsafe impl Memory for Adopted {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        true
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        // SAFETY: every buffer of these bytes has been dropped, and the pointer came from a box.
        // Bools are normalised first, because the owner's destructor may read them and a failed
        // transfer may have left any bytes there.
        let owner = unsafe {
            if self.holds_bools {
                self.bytes.as_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Box::from_raw(self.owner.as_ptr())
        };
        // This may run on any of the runtime's threads, which must survive a panic in the
        // destructor.
        tensorlane_base::contain(|| drop(owner));
    }
}

impl BufferMut {
    /// Wraps the elements of `owner` without copying. `owner` is dropped with the last buffer that
    /// uses them.
    pub fn adopt<T: Element, O: AsMut<[T]> + Send + 'static>(owner: O) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is new, and this is the only use of it until it drops.
        let elements = AsMut::as_mut(unsafe { owner.as_mut() });
        let len = size_of_val(elements);
        let bytes = NonNull::slice_from_raw_parts(NonNull::from(elements).cast(), len);
        Self::owning(Adopted { bytes, holds_bools: T::DTYPE == DType::Bool, owner })
    }
}

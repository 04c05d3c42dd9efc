//! A caller's own memory as a buffer.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::{BufferMut, DType, Element, Memory};

struct Adopted {
    bytes: NonNull<[u8]>,
    holds_bools: bool,
    /// A box, kept as a pointer so that moving this does not claim the bytes again.
    owner: NonNull<dyn Send>,
}

// SAFETY: the owner is `Send`, and is not touched until it is dropped.
unsafe impl Send for Adopted {}
// SAFETY: as for `Send`.
unsafe impl Sync for Adopted {}

// SAFETY: the bytes are borrowed mutably from the owner, which then lies still until it drops.
// Elements have no padding, so they are initialised.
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
        // SAFETY: every buffer of these bytes has gone, and the pointer came from a box. The owner
        // may look at its elements as it drops, and a failed read may have left any bytes there.
        let owner = unsafe {
            if self.holds_bools {
                self.bytes.as_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Box::from_raw(self.owner.as_ptr())
        };
        // This may be any thread of the runtime's. A panic is printed, as any is, and goes no further.
        tensorlane_base::contain(|| drop(owner));
    }
}

impl BufferMut {
    /// The elements of `owner`, in place. It is dropped with the last buffer of them.
    pub fn adopt<T: Element, O: AsMut<[T]> + Send + 'static>(owner: O) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is new, and this is the only use of it until it drops.
        let elements = AsMut::as_mut(unsafe { owner.as_mut() });
        let len = size_of_val(elements);
        let bytes = NonNull::slice_from_raw_parts(NonNull::from(elements).cast(), len);
        Self::owning(Adopted { bytes, holds_bools: T::DTYPE == DType::Bool, owner })
    }
}

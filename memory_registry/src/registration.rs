//! Another language's own array, made registered memory where it is.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use tensorlane_base::{Result, bail};
use tensorlane_tensor::{BufferMut, Memory};

use crate::arena::{Arena, Home};
use crate::exported::{COPIED, Exported, Share};
use crate::host_array::HostArray;

/// While it lives, any [`HostArray`] that lies in the array is known to be in registered memory.
pub struct Registration {
    /// `None` if there was nothing to register.
    block: Option<Arc<Exported>>,
}

impl Registration {
    /// Has `adopt` make a region of `arena`'s out of the array, unless that is in a chunk already or is
    /// so small that it is always copied.
    ///
    /// `guard` is dropped once neither the result, a transfer nor a device has the array. That may be on
    /// any thread and under any lock, or never if a peer may still be reading when the world closes.
    ///
    /// # Safety
    ///
    /// The elements must stay where they are until `guard` drops, and writable if they are now.
    pub unsafe fn new(
        arena: &Arena,
        array: &HostArray<'_>,
        guard: impl Send + Sync + 'static,
        adopt: impl FnOnce(BufferMut) -> Result<BufferMut>,
    ) -> Result<Self> {
        let Some(bytes) = array.bytes() else {
            bail!(
                InvalidArgument,
                "only an array that is aligned and contiguous in row-major order can be registered, \
                 and this {array} is not; register a contiguous copy, or the array that it is a view of"
            );
        };
        let address = bytes.as_ptr().expose_provenance();
        let len = bytes.len();
        let is_in_chunk =
            Share::find(arena, address, len).is_some_and(|it| it.home() == Home::Chunk);
        let first = ptr::with_exposed_provenance_mut(address);
        let Some(first) = NonNull::new(first).filter(|_| len > COPIED && !is_in_chunk) else {
            return Ok(Self { block: None });
        };
        let foreign = Foreign { bytes: NonNull::slice_from_raw_parts(first, len), _guard: guard };
        let buffer = adopt(BufferMut::owning(foreign))?;
        Ok(Self { block: Some(Exported::with_access(buffer, array.check_destination().is_ok())) })
    }

    /// As dropping it. Says whether no transfer had the array, so that the guard is about to drop.
    pub fn end(mut self) -> bool {
        let block = self.block.take().inspect(|block| block.unlist());
        block.is_none_or(|block| Arc::into_inner(block).is_some())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.block.iter().for_each(|block| block.unlist());
    }
}

struct Foreign<G> {
    bytes: NonNull<[u8]>,
    _guard: G,
}

// SAFETY: the bytes are plain numbers, which any thread may use.
unsafe impl<G: Send> Send for Foreign<G> {}
// SAFETY: as for `Send`.
unsafe impl<G: Sync> Sync for Foreign<G> {}

// SAFETY: the bytes are valid until the guard drops. The only buffer goes into an `Exported`, whose
// rule governs their use, and which lets nothing write to them if the array is read-only.
unsafe impl<G: Send + Sync + 'static> Memory for Foreign<G> {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        true
    }
}

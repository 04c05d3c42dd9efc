//! The memory that an endpoint lends to its provider: buffers for frames, and a context for each
//! operation. It is one mapping that is reached only by raw pointers.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use tensorlane_base::Result;

use super::abi::{FI_MR_LOCAL, FI_RECV, FI_SEND};
use super::domain::{Domain, MemoryRegion};
use super::frame::{MAX_PAYLOAD, max_frame};
use super::select::Candidate;
use crate::{NIC_EAGER_LIMIT, Region};

/// The most receives that are posted.
pub const RECEIVES: usize = 128;
/// Sends and reads together.
pub const OPERATIONS: usize = 512;

/// The size of `struct fi_context2`.
const CONTEXT_LEN: usize = 64;
const CONTEXTS_LEN: usize = (RECEIVES + OPERATIONS) * CONTEXT_LEN;

/// The buffers, which all peers share. A provider holds back, or has sent again, what finds no receive
/// posted.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub eager_limit: usize,
    pub receives: usize,
    pub sends: usize,
}

impl Sizes {
    pub const NIC: Self = Self { eager_limit: NIC_EAGER_LIMIT, receives: RECEIVES, sends: 128 };
    /// A read's round trip costs far more on sockets. The buffers are few, to stay in the cache.
    const SOCKETS: Self = Self { eager_limit: MAX_PAYLOAD, receives: 8, sends: 32 };

    /// `tcp` under `ofi_rxm` is left out, since that layer cuts up and copies long messages.
    pub fn of(candidate: &Candidate) -> Self {
        if candidate.provider == "tcp" { Self::SOCKETS } else { Self::NIC }
    }

    #[inline]
    pub fn max_frame(self) -> usize {
        max_frame(self.eager_limit)
    }

    #[inline]
    fn stride(self) -> usize {
        self.max_frame().next_multiple_of(64)
    }
}

#[derive(Clone, Copy)]
pub enum Context {
    Receive(usize),
    Operation(usize),
}

pub struct Buffers {
    registration: Option<MemoryRegion>,
    memory: Region,
    sizes: Sizes,
}

impl Buffers {
    pub fn new(domain: &Arc<Domain>, sizes: Sizes) -> Result<Self> {
        let memory =
            Region::private(CONTEXTS_LEN + (sizes.receives + sizes.sends) * sizes.stride())?;
        // SAFETY: `registration` is dropped before `memory`.
        let register = || unsafe { MemoryRegion::register(domain, &memory, FI_SEND | FI_RECV) };
        let registration = domain.rules.has_mode(FI_MR_LOCAL).then(register).transpose()?;
        Ok(Self { registration, memory, sizes })
    }

    #[inline]
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub fn deregister(&mut self) {
        self.registration = None;
    }

    #[inline]
    pub fn descriptor(&self) -> *mut c_void {
        self.registration.as_ref().map_or(ptr::null_mut(), |it| it.keys.descriptor())
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.bytes().cast::<u8>().as_ptr().wrapping_add(offset)
    }

    /// Room for one frame.
    #[inline]
    pub fn for_receive(&self, index: usize) -> *mut u8 {
        self.at(CONTEXTS_LEN + index * self.sizes.stride())
    }

    #[inline]
    pub fn for_send(&self, index: usize) -> *mut u8 {
        self.for_receive(self.sizes.receives + index)
    }

    #[inline]
    pub fn pointer(&self, context: Context) -> *mut c_void {
        let index = match context {
            Context::Receive(index) => index,
            Context::Operation(index) => RECEIVES + index,
        };
        self.at(index * CONTEXT_LEN).cast()
    }

    /// The context that a completion names, if it is one of ours.
    #[inline]
    pub fn context_at(&self, address: usize) -> Option<Context> {
        let offset = address.checked_sub(self.at(0).addr()).filter(|&it| it < CONTEXTS_LEN)?;
        let index = offset / CONTEXT_LEN;
        Some(index.checked_sub(RECEIVES).map_or(Context::Receive(index), Context::Operation))
    }
}

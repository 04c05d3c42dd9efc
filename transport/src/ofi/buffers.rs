//! The memory that an endpoint lends to its provider: buffers for frames, and a context for each
//! operation. It is one mapping that is reached only by raw pointers.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use tensorlane_base::Result;

use super::abi::{FI_MR_LOCAL, FI_RECV, FI_SEND};
use super::domain::{Domain, MemoryRegion};
use super::frame::MAX_FRAME;
use crate::Region;

/// All peers share these. A provider holds back, or has sent again, what finds no receive posted.
pub const RECEIVES: usize = 128;
pub const SENDS: usize = 128;
/// Sends and reads together.
pub const OPERATIONS: usize = 512;

/// The size of `struct fi_context2`.
const CONTEXT_LEN: usize = 64;
const CONTEXTS_LEN: usize = (RECEIVES + OPERATIONS) * CONTEXT_LEN;
const BUFFER_LEN: usize = MAX_FRAME.next_multiple_of(64);

#[derive(Clone, Copy)]
pub enum Context {
    Receive(usize),
    Operation(usize),
}

pub struct Buffers {
    registration: Option<MemoryRegion>,
    memory: Region,
}

impl Buffers {
    pub fn new(domain: &Arc<Domain>) -> Result<Self> {
        let memory = Region::private(CONTEXTS_LEN + (RECEIVES + SENDS) * BUFFER_LEN)?;
        // SAFETY: `registration` is dropped before `memory`.
        let register = || unsafe { MemoryRegion::register(domain, &memory, FI_SEND | FI_RECV) };
        let registration = domain.rules.has_mode(FI_MR_LOCAL).then(register).transpose()?;
        Ok(Self { registration, memory })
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
        self.at(CONTEXTS_LEN + index * BUFFER_LEN)
    }

    #[inline]
    pub fn for_send(&self, index: usize) -> *mut u8 {
        self.for_receive(RECEIVES + index)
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

//! An event queue, for the errors of `efa` that belong to no operation of ours, such as a failed
//! handshake. With no queue to put one in, that provider aborts the process.
#![allow(unsafe_code)]

use std::ptr;

use tensorlane_base::Result;

use super::abi::{self, Fid};
use super::domain::Domain;
use super::library::Handle;

/// It must be dropped before its domain.
pub struct EventQueue(Handle<abi::Eq>);

impl EventQueue {
    pub fn open(domain: &Domain) -> Result<Self> {
        let mut attributes = abi::EqAttr::default();
        let fabric = domain.fabric.get();
        // SAFETY: the fabric is open, and outlives the queue. Zeroes ask for no wait object.
        unsafe {
            let open = (*(*fabric).ops).eq_open;
            Handle::open("fi_eq_open", |new| open(fabric, &mut attributes, new, ptr::null_mut()))
                .map(Self)
        }
    }

    pub fn fid(&self) -> *mut Fid {
        self.0.fid()
    }

    /// Discards its errors, and counts them. A wire that one has hurt will stall.
    pub fn discard_errors(&self) -> u64 {
        let queue = self.0.get();
        // SAFETY: the entry is large enough for any version, and offers no buffer for further data.
        let read = || unsafe { ((*(*queue).ops).readerr)(queue, &mut <_>::default(), 0) };
        std::iter::repeat_with(read).take_while(|&len| len > 0).count() as u64
    }
}

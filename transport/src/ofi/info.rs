//! Asking libfabric which of its domains can do what we need.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use tensorlane_base::{Result, error};

use super::abi::{
    self, FI_MR_ALLOCATED, FI_MR_ENDPOINT, FI_MR_LOCAL, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR,
};
use super::library::{Library, check, keeping_signals, text};
use super::select::Candidate;

/// One `fi_info`, which says how to open a domain and what rules it has.
pub struct Info {
    library: &'static Library,
    raw: NonNull<abi::Info>,
}

// SAFETY: it owns plain memory, which does not change once it has been made.
unsafe impl Send for Info {}
// SAFETY: as for `Send`.
unsafe impl Sync for Info {}

/// A domain's limits and modes.
#[derive(Clone, Copy)]
pub struct Rules {
    pub address_format: u32,
    pub max_inject: usize,
    pub max_transfer: usize,
    pub transmit_depth: usize,
    pub receive_depth: usize,
    pub key_len: usize,
    mr_mode: c_int,
}

impl Rules {
    pub fn has_mode(&self, mode: c_int) -> bool {
        self.mr_mode & mode != 0
    }
}

impl Info {
    /// Every domain that `FI_PROVIDER` allows and that has reliable datagrams with reads.
    ///
    /// Those that let us choose memory keys come first. `cxi` would otherwise cache its
    /// registrations, and leave a key valid after its region is closed.
    pub fn list() -> Result<Vec<Self>> {
        let library = Library::get()?;
        let modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT;
        let mut all = Self::matching(&Self::hints(library, modes)?)?;
        all.extend(Self::matching(&Self::hints(library, modes | FI_MR_PROV_KEY)?)?);
        Ok(all)
    }

    /// We ask for no order of any kind, and offer no prefix, so that no provider may demand one.
    fn hints(library: &'static Library, mr_mode: c_int) -> Result<Self> {
        // SAFETY: a copy of nothing is a zeroed `fi_info` with all its attributes, and is ours alone.
        unsafe {
            let hints = Self::copy(library, ptr::null())?;
            let raw = &mut *hints.raw();
            raw.caps = abi::FI_MSG | abi::FI_SEND | abi::FI_RECV;
            raw.caps |= abi::FI_RMA | abi::FI_READ | abi::FI_REMOTE_READ;
            raw.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2;
            (*raw.ep_attr).kind = abi::FI_EP_RDM;
            let domain = &mut *raw.domain_attr;
            domain.threading = abi::FI_THREAD_SAFE;
            domain.control_progress = abi::FI_PROGRESS_MANUAL;
            domain.data_progress = abi::FI_PROGRESS_MANUAL;
            domain.resource_mgmt = abi::FI_RM_ENABLED;
            domain.mr_mode = mr_mode;
            Ok(hints)
        }
    }

    fn matching(hints: &Self) -> Result<Vec<Self>> {
        let library = hints.library;
        let mut first = ptr::null_mut();
        // SAFETY: the hints are valid, and a node and a service are optional.
        let status = keeping_signals(|| unsafe {
            let none = ptr::null();
            (library.getinfo)(library.interface(), none, none, 0, hints.raw(), &mut first)
        });
        if status == -libc::ENODATA {
            return Ok(Vec::new());
        }
        check("fi_getinfo", status)?;
        // SAFETY: the list is ours until it is freed here, and each copy is of one entry.
        unsafe {
            let entries =
                std::iter::successors(NonNull::new(first), |it| NonNull::new(it.as_ref().next));
            let all = entries.map(|it| Self::copy(library, it.as_ptr())).collect();
            (library.freeinfo)(first);
            all
        }
    }

    /// # Safety
    ///
    /// `original` must be null or valid.
    unsafe fn copy(library: &'static Library, original: *const abi::Info) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = NonNull::new(unsafe { (library.dupinfo)(original) });
        Ok(Self { library, raw: raw.ok_or_else(|| error!(ResourceExhausted, "out of memory"))? })
    }

    /// A copy to open objects with, since some providers write to what they are given.
    pub fn duplicate(&self) -> Result<Self> {
        // SAFETY: it is valid while `self` lives.
        unsafe { Self::copy(self.library, self.raw()) }
    }

    pub fn library(&self) -> &'static Library {
        self.library
    }

    pub fn raw(&self) -> *mut abi::Info {
        self.raw.as_ptr()
    }

    pub fn rules(&self) -> Rules {
        // SAFETY: `fi_getinfo` fills in every group of attributes.
        unsafe {
            let raw = self.raw.as_ref();
            Rules {
                address_format: raw.addr_format,
                max_inject: (*raw.tx_attr).inject_size,
                max_transfer: (*raw.ep_attr).max_msg_size,
                transmit_depth: (*raw.tx_attr).size,
                receive_depth: (*raw.rx_attr).size,
                key_len: (*raw.domain_attr).mr_key_size,
                mr_mode: (*raw.domain_attr).mr_mode,
            }
        }
    }

    pub fn candidate(&self) -> Candidate {
        // SAFETY: as in `rules`. Names are C strings or null, and an address has the given length.
        unsafe {
            let raw = self.raw.as_ref();
            let has_ip = is_socket_address(raw.addr_format) && !raw.src_addr.is_null();
            let source = has_ip.then(|| std::slice::from_raw_parts(raw.src_addr, raw.src_addrlen));
            Candidate {
                provider: text((*raw.fabric_attr).prov_name),
                fabric: text((*raw.fabric_attr).name),
                domain: text((*raw.domain_attr).name),
                ip: source.and_then(socket_address).map(|it| it.ip()),
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it came from `fi_dupinfo`, and is not used again.
        unsafe { (self.library.freeinfo)(self.raw()) }
    }
}

pub fn is_socket_address(format: u32) -> bool {
    (abi::FI_SOCKADDR..=abi::FI_SOCKADDR_IN6).contains(&format)
}

/// Parses a `sockaddr_in` or a `sockaddr_in6`.
pub fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
        libc::AF_INET => Some((*bytes.get(4..)?.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => Some((*bytes.get(8..)?.first_chunk::<16>()?, port).into()),
        _ => None,
    }
}

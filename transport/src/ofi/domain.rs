//! An open domain, and the memory regions in it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{ErrorKind, Result, error};

use super::abi::{self, FI_MR_ENDPOINT, FI_MR_LOCAL, FI_MR_VIRT_ADDR, Fid};
use super::frame::RemoteRegion;
use super::info::{Info, Rules};
use super::library::Handle;
use crate::Region;

/// It has one endpoint, and they are closed together.
pub struct Domain {
    pub domain: Handle<abi::Domain>,
    pub fabric: Handle<abi::Fabric>,
    pub info: Info,
    pub rules: Rules,
    pub is_hardware: bool,
    /// What regions are bound to under `FI_MR_ENDPOINT`. It is closed after all of them.
    endpoint: AtomicPtr<Fid>,
}

impl Domain {
    pub fn open(info: &Info) -> Result<Self> {
        // A registration cache may patch the C library when the first domain opens, and again when the
        // last closes. That can crash any thread that is in the patched code, so one then stays open.
        static KEPT: OnceLock<Domain> = OnceLock::new();
        let unpatched = start_of_munmap();
        let domain = Self::open_one(info)?;
        if start_of_munmap() != unpatched {
            let spare = Self::open_one(info)?;
            KEPT.get_or_init(|| spare);
        }
        Ok(domain)
    }

    fn open_one(info: &Info) -> Result<Self> {
        let info = info.duplicate()?;
        let is_hardware = info.candidate().is_hardware();
        if is_hardware {
            let maximum = getrlimit(Resource::Memlock).maximum;
            // If a sandbox refuses, a later error gives the limit that holds.
            let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
        }
        let none = ptr::null_mut();
        // SAFETY: `info` came from `fi_getinfo`. The fields drop in the order that libfabric needs.
        unsafe {
            let attributes = (*info.raw()).fabric_attr;
            let fabric =
                Handle::open("fi_fabric", |new| (info.library().fabric)(attributes, new, none))?;
            let open = (*(*fabric.get()).ops).domain;
            let domain =
                Handle::open("fi_domain", |new| open(fabric.get(), info.raw(), new, none))?;
            let rules = info.rules();
            Ok(Self { domain, fabric, info, rules, is_hardware, endpoint: AtomicPtr::default() })
        }
    }

    /// # Safety
    ///
    /// `endpoint` must be enabled. Under `FI_MR_ENDPOINT` it must stay open until no more regions can
    /// be made and all have been closed.
    pub unsafe fn set_endpoint(&self, endpoint: *mut Fid) {
        self.endpoint.store(endpoint, Ordering::Release);
    }

    pub fn close(self) -> Result<()> {
        self.domain.close()?;
        self.fabric.close()
    }

    /// A key that nobody can guess, and that no earlier domain is likely to have had. Its top bit is
    /// set, since `cxi` keeps low keys for a scarce kind of region.
    fn random_key(&self) -> Result<u64> {
        let bits = 8 * self.rules.key_len.clamp(1, 8) as u32;
        let random = getrandom::u64().map_err(std::io::Error::from)?;
        Ok((random | 1 << 63) >> (64 - bits) & !1)
    }
}

fn start_of_munmap() -> [u8; 16] {
    // SAFETY: the C library's code is readable, and goes on for longer than this.
    unsafe { (libc::munmap as *const [u8; 16]).read_volatile() }
}

/// What it takes to use a memory region, here and from a peer.
#[derive(Clone, Copy)]
pub struct Keys {
    /// For local operations. It is null unless the domain needs it.
    descriptor: usize,
    pub remote: RemoteRegion,
}

impl Keys {
    /// For a region of no bytes, which NICs refuse to register.
    pub const EMPTY: Self =
        Self { descriptor: 0, remote: RemoteRegion { address: 0, key: 0, len: 0 } };

    #[inline]
    pub fn descriptor(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.descriptor)
    }
}

pub struct MemoryRegion {
    _handle: Handle<abi::Mr>,
    pub keys: Keys,
    _domain: Arc<Domain>,
}

impl MemoryRegion {
    /// # Safety
    ///
    /// `region` must outlive the result.
    pub unsafe fn register(domain: &Arc<Domain>, region: &Region, access: u64) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::try_register(domain, region, access) }.map_err(|error| {
            let is_short = error.kind() == ErrorKind::ResourceExhausted && domain.is_hardware;
            let len = show_bytes(region.bytes().len());
            match getrlimit(Resource::Memlock).current.filter(|_| is_short) {
                None => error.context(format_args!("cannot register {len}")),
                Some(limit) => error!(
                    ResourceExhausted,
                    "cannot register {len}: {error}; the locked-memory limit is {}, so try \
                     `ulimit -l unlimited`",
                    show_bytes(limit as usize)
                ),
            }
        })
    }

    /// # Safety
    ///
    /// As for `register`.
    unsafe fn try_register(domain: &Arc<Domain>, region: &Region, access: u64) -> Result<Self> {
        let rules = &domain.rules;
        let start = region.bytes().cast::<u8>().as_ptr();
        let len = region.bytes().len();
        let keys = [domain.random_key()?, domain.random_key()?, domain.random_key()?];
        // SAFETY: the bytes are mapped for as long as the caller has promised, and the result keeps
        // the domain open. `set_endpoint` vouches for the endpoint.
        unsafe {
            let register = (*(*domain.domain.get()).mr).reg;
            let handle = Handle::open("fi_mr_reg", |new| {
                let fid = domain.domain.fid();
                let attempt =
                    |key| register(fid, start, len, access, 0, key, 0, new, ptr::null_mut());
                let is_taken = |status: &i32| [abi::FI_ENOKEY, libc::ENOKEY].contains(&-status);
                keys.into_iter().map(attempt).find(|it| !is_taken(it)).unwrap_or(-abi::FI_ENOKEY)
            })?;
            if rules.has_mode(FI_MR_ENDPOINT) {
                handle.bind(domain.endpoint.load(Ordering::Acquire), 0)?;
                handle.enable()?;
            }
            let abi::Mr { descriptor, key, .. } = *handle.get();
            let descriptor = if rules.has_mode(FI_MR_LOCAL) { descriptor } else { ptr::null_mut() };
            let address = if rules.has_mode(FI_MR_VIRT_ADDR) { start.addr() as u64 } else { 0 };
            let remote = RemoteRegion { address, key, len };
            let keys = Keys { descriptor: descriptor.expose_provenance(), remote };
            Ok(Self { _handle: handle, keys, _domain: domain.clone() })
        }
    }
}

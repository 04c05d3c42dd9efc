//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rdma_mummy_sys::{self as sys, ibv_access_flags as Flags, ibv_rereg_mr_flags as Change};
use tensorlane_soft_roce::engine::{Access, MemoryRegion};

use crate::objects::{Context, Domain, Kind, Membership, Raw, Region, Users, object, publish};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, or_errno, or_null, require};

/// Flags that a device may ignore, such as relaxed ordering.
const OPTIONAL: u32 = 0x3ff << 20;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut sys::ibv_context) -> *mut Domain {
    static LAST: AtomicU32 = AtomicU32::new(0);
    or_null("ibv_alloc_pd", || {
        // SAFETY: the program's context.
        let member = Membership::new(&unsafe { Context::of(context) }?.owner, Kind::Domain)?;
        let id = LAST.fetch_add(1, Relaxed);
        // SAFETY: it is one of rdma-core's structs.
        let raw = unsafe { Raw::new(|raw| *raw = sys::ibv_pd { context, handle: id }) };
        Ok(publish(Domain { raw, context, member, id, users: Users::default() }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(domain: *mut Domain) -> c_int {
    // SAFETY: the program's domain, which it does not use again.
    or_errno("ibv_dealloc_pd", || unsafe {
        object::<Domain>(domain)?.users.check_none("protection domain")?;
        drop(Box::from_raw(domain));
        Ok(())
    })
}

/// Faults the pages in, as pinning them would, and so finds those that are missing or read-only.
fn populate(start: *mut c_void, len: usize, is_written: bool) -> bool {
    let offset = start.addr() % rustix::param::page_size();
    let first = start.wrapping_byte_sub(offset);
    let Some(len) = len.checked_add(offset) else { return false };
    let advice = if is_written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes any byte. Before Linux 5.14 the advice is unknown, which an
    // empty range shows, and then only the mapping can be checked.
    unsafe {
        match libc::madvise(first, 0, advice) {
            0 => libc::madvise(first, len, advice) == 0,
            _ => libc::syscall(libc::SYS_msync, first, len, libc::MS_ASYNC) == 0,
        }
    }
}

/// # Safety
///
/// The program must keep the bytes mapped until it deregisters them.
unsafe fn prepare(
    domain: u32,
    start: *mut c_void,
    len: usize,
    iova: u64,
    flags: u32,
) -> Outcome<MemoryRegion> {
    let has = |flag: Flags| flags & flag.0 != 0;
    let ignored = OPTIONAL | (Flags::IBV_ACCESS_MW_BIND | Flags::IBV_ACCESS_HUGETLB).0;
    let known = Access::all().bits() | Flags::IBV_ACCESS_ZERO_BASED.0 | ignored;
    require!(!has(Flags::IBV_ACCESS_ON_DEMAND), EOPNOTSUPP, "there is no on-demand paging");
    require!(flags & !known == 0, EINVAL, "the access flags {:#x} are unknown", flags & !known);
    let access = Access::from_bits_truncate(flags);
    let is_written = access.contains(Access::LOCAL_WRITE);
    require!(
        is_written || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
        EINVAL,
        "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too"
    );
    let longest = PROFILE.limits.max_mr_size;
    require!(
        (1..=longest).contains(&len),
        EINVAL,
        "{len} bytes are not from 1 to max_mr_size, {longest}"
    );
    let page = rustix::param::page_size() as u64;
    require!(
        iova % page == start.addr() as u64 % page && iova.checked_add(len as u64 - 1).is_some(),
        EINVAL,
        "the address {start:p} and the iova {iova:#x} must have one offset in their pages"
    );
    let rights = if is_written { "writable" } else { "readable" };
    require!(
        populate(start, len, is_written),
        EFAULT,
        "{len} bytes at {start:p} are not all {rights}"
    );
    let bytes = given(NonNull::new(ptr::slice_from_raw_parts_mut(start.cast(), len)))?;
    let address = if has(Flags::IBV_ACCESS_ZERO_BASED) { 0 } else { iova };
    // SAFETY: the bytes are mapped with the rights that `access` needs, and the caller promises
    // that they stay so. They are a C program's, so there are no references to them.
    Ok(unsafe { MemoryRegion::new(bytes, address, domain, access, None) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: Option<&Domain>,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut Region {
    or_null("ibv_reg_mr", || {
        let domain = given(domain)?;
        let member = Membership::new(&domain.member.owner, Kind::Region)?;
        // SAFETY: that is the contract of this call.
        let region = unsafe { prepare(domain.id, start, len, iova, access) }?;
        let mut state = member.lock()?;
        let key = state.adapter.machine.shared.memory.register(region)?;
        state.regions.insert(key, member.owner.clone());
        let fill = |raw: &mut sys::ibv_mr| {
            raw.context = domain.context;
            raw.pd = domain.raw.get();
            raw.addr = start;
            raw.length = len;
            raw.handle = key;
            raw.lkey = key;
            raw.rkey = key;
        };
        // SAFETY: it is one of rdma-core's structs.
        let raw = unsafe { Raw::new(fill) };
        Ok(publish(Region { raw, member, key, iova, access, domain: domain.users.clone() }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    domain: Option<&Domain>,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut Region {
    // SAFETY: the contracts are the same.
    unsafe { ibv_reg_mr_iova2(domain, start, len, iova, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    domain: Option<&Domain>,
    start: *mut c_void,
    len: usize,
    access: u32,
) -> *mut Region {
    // SAFETY: the contracts are the same.
    unsafe { ibv_reg_mr_iova2(domain, start, len, start.addr() as u64, access) }
}

/// If it fails, the old region is still valid, which is what `IBV_REREG_MR_ERR_INPUT` says.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    region: Option<&mut Region>,
    changes: u32,
    domain: Option<&Domain>,
    start: *mut c_void,
    len: usize,
    access: u32,
) -> c_int {
    let has = |change: Change| changes & change.0 != 0;
    let errno = or_errno("ibv_rereg_mr", || {
        let region = given(region)?;
        let is_known = changes & !Change::IBV_REREG_MR_FLAGS_SUPPORTED.0 == 0;
        require!(is_known && changes != 0, EINVAL, "the flags {changes:#x} name no change");
        // SAFETY: the program does not use a region during this call.
        let raw = unsafe { &mut *region.raw.get() };
        // SAFETY: a region's domain outlives it.
        let old_domain = unsafe { object::<Domain>(raw.pd) }?;
        let domain = if has(Change::IBV_REREG_MR_CHANGE_PD) { given(domain)? } else { old_domain };
        require!(domain.context == raw.context, EINVAL, "the domain is of another context");
        let access = if has(Change::IBV_REREG_MR_CHANGE_ACCESS) { access } else { region.access };
        let (start, len, iova) = match has(Change::IBV_REREG_MR_CHANGE_TRANSLATION) {
            true => (start, len, start.addr() as u64),
            false => (raw.addr, raw.length, region.iova),
        };
        // SAFETY: that is the contract of this call.
        let prepared = unsafe { prepare(domain.id, start, len, iova, access) }?;
        region.member.lock()?.adapter.machine.shared.memory.insert(region.key, prepared);
        raw.pd = domain.raw.get();
        raw.addr = start;
        raw.length = len;
        region.iova = iova;
        region.access = access;
        region.domain = domain.users.clone();
        Ok(())
    });
    if errno == 0 { 0 } else { sys::ibv_rereg_mr_err_code::IBV_REREG_MR_ERR_INPUT }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(pointer: *mut Region) -> c_int {
    or_errno("ibv_dereg_mr", || {
        // SAFETY: the program's region.
        let region = unsafe { object::<Region>(pointer) }?;
        if let Some(mut state) = region.member.lock_if_live()? {
            state.adapter.machine.shared.memory.deregister(region.key);
            state.regions.remove(&region.key);
        }
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    })
}

/// Regions are used through the process's own mappings, so a fork takes nothing from them.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> sys::ibv_fork_status {
    sys::IBV_FORK_UNNEEDED
}

//! Memory that this process writes and its peers may only read.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Private;
use crate::fork::Unshare;
use crate::limits::{check_address_space, check_file_size, explain_mapping};

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;
/// Linux 6.1 and later. Not every C library defines it.
const MADV_COLLAPSE: libc::c_int = 25;

/// The bytes in a core's own second-level cache, or 0 if the C library does not know.
pub fn core_cache_len() -> usize {
    // SAFETY: it takes no pointers.
    unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) }.try_into().unwrap_or(0)
}

/// A reserved range of addresses, which is unmapped on drop.
struct Reservation {
    start: *mut u8,
    len: usize,
}

// SAFETY: a reservation only holds addresses, and any thread may unmap them.
unsafe impl Send for Reservation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Reservation {}

impl Reservation {
    /// A `PROT_NONE` range counts only against the limit on address space.
    fn reserve(len: usize) -> io::Result<Self> {
        check_address_space(len)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses addresses that are not in use.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags) };
        let start = start.map_err(|cause| explain_mapping(len, cause.into()))?;
        Ok(Self { start: start.cast(), len })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its bytes were valid only while we lived.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// A whole memfd, mapped at an address that lets the kernel use huge pages.
pub struct Mapping {
    reservation: Reservation,
    skip: usize,
    len: usize,
}

impl Mapping {
    /// Maps a peer's memory read-only. A file that could shrink is refused: touching the lost part
    /// would raise SIGBUS.
    pub fn of_peer(fd: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared memory is not sealed against shrinking"));
        }
        let len = usize::try_from(fs::fstat(&fd)?.st_size).map_err(io::Error::other)?;
        Self::new(fd.as_fd(), len, ProtFlags::READ)
    }

    fn new(fd: BorrowedFd<'_>, len: usize, access: ProtFlags) -> io::Result<Self> {
        // The kernel aligns a memfd's mapping only where shared huge pages are switched on, so
        // reserve enough addresses to choose from.
        let slack = if len < HUGE_PAGE { 0 } else { HUGE_PAGE };
        let reservation = Reservation::reserve(len.saturating_add(slack))?;
        let skip = if slack == 0 { 0 } else { reservation.start.align_offset(HUGE_PAGE) };
        let start = reservation.start.wrapping_add(skip);
        // SAFETY: the range lies inside `reservation`, which we own and to which nothing refers yet.
        unsafe { mm::mmap(start.cast(), len, access, MapFlags::SHARED | MapFlags::FIXED, fd, 0) }
            .map_err(|cause| explain_mapping(len, cause.into()))?;
        Ok(Self { reservation, skip, len })
    }

    /// The mapped bytes, aligned to a page. They are valid while `self` lives, but another process
    /// may be reading or writing them.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the pointer is inside a live mapping, which is never at address zero.
        let start = unsafe { NonNull::new_unchecked(self.reservation.start.add(self.skip)) };
        NonNull::slice_from_raw_parts(start, self.len)
    }
}

/// A zeroed memfd and its only writable mapping. It has no name in any file system, so the kernel
/// frees it when the last process unmaps it.
pub struct SharedMemory {
    // The fields drop in this order, which is what `Unshare` requires.
    _unshare: Unshare,
    mapping: Mapping,
    fd: Private<OwnedFd>,
}

impl SharedMemory {
    /// Allocates `len` bytes. `label` shows in `/proc/PID/maps`.
    pub fn new(label: &str, len: usize) -> io::Result<Self> {
        check_file_size(len)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = Private::open(|| Ok(fs::memfd_create(label, flags)?))?;
        fs::ftruncate(&*fd, len as u64)?;
        let mapping = Mapping::new(fd.as_fd(), len, ProtFlags::READ | ProtFlags::WRITE)?;
        let fixed = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        // Before Linux 5.1 there is no FUTURE_WRITE, and only convention keeps peers from writing.
        fs::fcntl_add_seals(&*fd, fixed | SealFlags::FUTURE_WRITE)
            .or_else(|_| fs::fcntl_add_seals(&*fd, fixed))?;
        // SAFETY: the mapping and the descriptor are stored beside it, and drop after it.
        let unshare = unsafe { Unshare::on_fork(mapping.bytes(), fd.as_raw_fd()) };
        Ok(Self { _unshare: unshare, mapping, fd })
    }

    /// The writable bytes.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.mapping.bytes()
    }

    /// Prefers this NUMA node for the pages (`MPOL_PREFERRED`), whichever thread or process first
    /// touches them.
    pub fn prefer_node(&self, node: usize) -> io::Result<()> {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask: Vec<libc::c_ulong> = vec![0; node / BITS + 1];
        mask[node / BITS] = 1 << (node % BITS);
        // `mbind` reads one bit fewer than its `maxnode` argument.
        let start = self.bytes().cast::<u8>().as_ptr();
        let bits = mask.len() * BITS + 1;
        let len = self.mapping.len;
        let mode = libc::c_ulong::from(libc::MPOL_PREFERRED as u8);
        // SAFETY: the range is our mapping, whose bytes do not change, and `mask` has those bits.
        let status =
            unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), bits, 0) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Asks for huge pages behind `range`, whose ends are multiples of [`HUGE_PAGE`], and returns
    /// whether it got them. If not, small pages are faulted in as usual. The bytes do not change.
    pub fn make_huge(&self, range: Range<usize>) -> bool {
        assert!(range.start <= range.end && range.end <= self.mapping.len);
        let at = |offset| self.bytes().cast::<u8>().as_ptr().wrapping_add(offset).cast();
        // Collapsing works even where shared huge pages are set to `never`, but it needs one
        // small page to be present in each huge one.
        let present = range.clone().step_by(HUGE_PAGE).all(|offset| {
            // SAFETY: the address is in our mapping, and this advice changes no byte.
            unsafe { mm::madvise(at(offset), 1, Advice::LinuxPopulateWrite) }.is_ok()
        });
        // SAFETY: as above.
        present && unsafe { libc::madvise(at(range.start), range.len(), MADV_COLLAPSE) } == 0
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_sees_our_writes_and_can_neither_write_nor_shrink() {
        let memory = SharedMemory::new("test", 2 * HUGE_PAGE).unwrap();
        // SAFETY: nothing else refers to this fresh memory.
        unsafe { memory.bytes().as_mut()[HUGE_PAGE + 5] = 42 };
        memory.make_huge(0..2 * HUGE_PAGE);
        let peer = Mapping::of_peer(&memory).unwrap();
        assert_eq!(peer.bytes().addr().get() % HUGE_PAGE, 0);
        // SAFETY: nothing writes to the memory any more.
        assert_eq!(unsafe { peer.bytes().as_ref()[HUGE_PAGE + 5] }, 42);
        assert!(Mapping::new(memory.as_fd(), 4096, ProtFlags::READ | ProtFlags::WRITE).is_err());
        assert!(rustix::io::write(&memory, b"x").is_err());
        assert!(fs::ftruncate(&memory, 4096).is_err());
    }

    #[test]
    fn memory_that_could_shrink_is_not_mapped() {
        let fd = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&fd, 4096).unwrap();
        assert!(Mapping::of_peer(&fd).err().unwrap().to_string().contains("not sealed"));
    }
}

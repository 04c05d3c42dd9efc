//! What happens to our descriptors and mappings in a forked child.
//!
//! A child that kept our sockets would hide our death from our peers, and one that kept our shared
//! mappings could write into tensors that they are reading.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::children::Children;
use crate::limits::explain_open;
use crate::snapshot_pages::Snapshots;

pub(crate) struct Registry {
    descriptors: BTreeSet<RawFd>,
    /// Writable shared mappings by address: the length and the file.
    mappings: BTreeMap<usize, (usize, RawFd)>,
    pub children: Children,
    pub snapshots: Snapshots,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    descriptors: BTreeSet::new(),
    mappings: BTreeMap::new(),
    children: Children::new(),
    snapshots: Snapshots::new(),
});
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The registry's lock, held across `fork` so that the child sees a consistent registry.
    static HELD: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers are plain functions that live as long as this code is loaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

pub(crate) fn registry() -> MutexGuard<'static, Registry> {
    install_handlers();
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    let has_shared_memory = !registry.mappings.is_empty();
    registry.children.before_fork(has_shared_memory);
    registry.snapshots.before_fork();
    HELD.set(Some(registry));
}

extern "C" fn in_parent() {
    if let Some(mut registry) = HELD.take() {
        registry.children.in_parent();
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut registry) = HELD.take() else { return };
    registry.children.in_child();
    // The collections are forgotten, not freed: the allocator may not be usable yet.
    let mappings = ManuallyDrop::new(std::mem::take(&mut registry.mappings));
    let descriptors = ManuallyDrop::new(std::mem::take(&mut registry.descriptors));
    // SAFETY: this is the child's only thread, and what was registered is mapped and open.
    unsafe {
        registry.snapshots.in_child();
        mappings.iter().for_each(|(&address, &(len, fd))| make_private(address, len, fd));
        make_inert(&descriptors);
    }
}

/// Remaps a shared mapping as copy-on-write at the same address. A page that the child has not
/// written still shows the parent's writes, so the parent [checks](crate::Forks) for live children
/// before it reuses memory.
///
/// # Safety
///
/// The range must be a mapping of `fd` from offset 0, and this the only thread.
unsafe fn make_private(address: usize, len: usize, fd: RawFd) {
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let at = ptr::without_provenance_mut(address);
    // SAFETY: the caller's promise.
    let map = |access| unsafe { libc::mmap(at, len, access, flags, fd, 0) } != libc::MAP_FAILED;
    // Only a writable mapping counts against `ulimit -d` and strict overcommit.
    if !map(libc::PROT_READ | libc::PROT_WRITE) && !map(libc::PROT_READ) {
        // Going on would let the child write into its parent's tensors.
        std::process::abort();
    }
}

/// Replaces each descriptor with an idle eventfd. The numbers stay open, because their owners will
/// close them.
///
/// # Safety
///
/// Each descriptor must be open and owned by a `Private`, which expects this in a child.
unsafe fn make_inert(descriptors: &BTreeSet<RawFd>) {
    let Some(&first) = descriptors.first() else { return };
    // SAFETY: the caller's promise. Closing the first one makes room for the eventfd.
    unsafe {
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in descriptors {
            // `dup3` fails for a number above a lowered RLIMIT_NOFILE. Closing it is safe, since no
            // other file can get that number, and leaving it open would hide the parent's death
            // from its peers.
            if fd != inert && libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        if inert != first {
            libc::close(inert);
        }
    }
}

/// Records which process created an object, so that a forked child can tell it is inherited.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        install_handlers();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a forked child of the creating process. If so the object must not be used:
    /// its locks may be held for ever, and its threads are gone.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// An owned descriptor that a forked child does not inherit.
pub struct Private<T: AsRawFd>(ManuallyDrop<T>, RawFd);

impl<T: AsRawFd> Private<T> {
    /// Opens a descriptor atomically with respect to `fork`. Forks are blocked meanwhile, so `open`
    /// must not block, nor open or drop another `Private`. If no descriptor is free, the error
    /// [says what to do](crate::limits).
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut registry = registry();
        let owner = open().map_err(explain_open)?;
        let number = owner.as_raw_fd();
        registry.descriptors.insert(number);
        Ok(Self(ManuallyDrop::new(owner), number))
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.descriptors.remove(&self.1);
        // SAFETY: the value is not used again. It is dropped here to close it under the lock.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// While this lives, a forked child gets a private copy of a mapping in place of the shared one.
pub(crate) struct Unshare(usize);

impl Unshare {
    /// # Safety
    ///
    /// `bytes` must stay a mapping of `fd` from offset 0, and `fd` open, until the result drops.
    pub(crate) unsafe fn on_fork(bytes: NonNull<[u8]>, fd: RawFd) -> Self {
        registry().mappings.insert(bytes.addr().get(), (bytes.len(), fd));
        Self(bytes.addr().get())
    }
}

impl Drop for Unshare {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.mappings.remove(&self.0);
        if registry.mappings.is_empty() {
            registry.children.forget();
        }
    }
}

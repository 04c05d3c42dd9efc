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

struct Registry {
    descriptors: BTreeSet<RawFd>,
    /// Writable shared mappings by address: the length and the file.
    mappings: BTreeMap<usize, (usize, RawFd)>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { descriptors: BTreeSet::new(), mappings: BTreeMap::new() });
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Held across `fork`, so that the child finds the registry whole.
    static HELD: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers are plain functions that live as long as this code is loaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

fn registry() -> MutexGuard<'static, Registry> {
    install_handlers();
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)));
}

extern "C" fn in_parent() {
    HELD.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut registry) = HELD.take() else { return };
    // The collections are forgotten, not freed: the allocator may not be usable yet.
    let mappings = ManuallyDrop::new(std::mem::take(&mut registry.mappings));
    let descriptors = ManuallyDrop::new(std::mem::take(&mut registry.descriptors));
    for (&address, &(len, fd)) in mappings.iter() {
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        let (at, access) =
            (ptr::without_provenance_mut(address), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a registered range is a live mapping of `fd`, and this is the child's only
        // thread. The same pages reappear at the same address, now copied on write. Until then they
        // follow the parent's writes, so the child may read only what the parent leaves alone.
        if unsafe { libc::mmap(at, len, access, flags, fd, 0) } == libc::MAP_FAILED {
            // Going on would let the child write into its parent's tensors.
            std::process::abort();
        }
    }
    // Each number is pointed at something inert and not closed, because its owner will close it.
    let mut inert = None;
    for &fd in descriptors.iter() {
        // SAFETY: a registered descriptor is open and owned by a `Private`, which accepts that in
        // a child it refers to nothing. Closing the first one makes room for the eventfd.
        unsafe {
            let inert = *inert.get_or_insert_with(|| {
                libc::close(fd);
                libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)
            });
            if inert < 0 || (inert != fd && libc::dup3(inert, fd, libc::O_CLOEXEC) < 0) {
                // Going on would hide the parent's death from its peers.
                std::process::abort();
            }
        }
    }
    if let Some(spare) = inert.filter(|fd| !descriptors.contains(fd)) {
        // SAFETY: it was opened above and nothing owns it.
        unsafe { libc::close(spare) };
    }
}

/// Remembers which process made something, to tell when a forked child has inherited it.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        install_handlers();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a child of the process that made it. There its locks may be held for ever
    /// and its threads are gone, so it must not be touched.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// An owned descriptor that a forked child does not inherit.
pub struct Private<T: AsRawFd>(ManuallyDrop<T>, RawFd);

impl<T: AsRawFd> Private<T> {
    /// Opens a descriptor with no moment in which a fork could copy it. Forks wait meanwhile, so
    /// `open` must not block, nor open or drop another `Private`.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut registry = registry();
        let owner = open()?;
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
        registry().mappings.remove(&self.0);
    }
}

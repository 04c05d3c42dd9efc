//! Memory regions by their keys, and the checks on every access to one (10.6).
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_tensor::SharedBytes;

use crate::packet::Atomic;

bitflags::bitflags! {
    /// What may be done to a region besides reading it locally, numbered as in verbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Our own receives, READs and atomics may land in it.
        const LOCAL_WRITE = 1;
        /// A peer may write to it.
        const REMOTE_WRITE = 2;
        /// A peer may read it.
        const REMOTE_READ = 4;
        /// A peer may apply atomics to it.
        const REMOTE_ATOMIC = 8;
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter_names().try_for_each(|(name, _)| write!(f, "IBV_ACCESS_{name}"))
    }
}

/// A range of a region: a scatter/gather entry, or what a peer's request names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    /// Its first byte, counted as the region was registered.
    pub address: u64,
    /// Its length.
    pub len: usize,
    /// The region's key.
    pub key: u32,
}

/// Registered bytes.
pub struct MemoryRegion {
    bytes: NonNull<[u8]>,
    /// The address by which work requests name the first byte.
    address: u64,
    domain: u32,
    access: Access,
    _owner: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: by `new`'s contract any thread may use the bytes, and the owner is `Send + Sync`.
unsafe impl Send for MemoryRegion {}

impl MemoryRegion {
    /// A region of the protection domain `domain`, whose first byte is named `address`.
    ///
    /// # Safety
    ///
    /// `bytes` must be initialised, and valid on any thread until the region is dropped, which
    /// `owner` may ensure. They are written whenever `access` lets a work request or a peer do so,
    /// and there must be no reference to the bytes that are written meanwhile.
    pub unsafe fn new(
        bytes: NonNull<[u8]>,
        address: u64,
        domain: u32,
        access: Access,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self { bytes, address, domain, access, _owner: owner }
    }
}

/// Bytes of a region, to which an access has been allowed.
#[derive(Clone, Copy)]
pub struct Granted<'a> {
    bytes: SharedBytes<'a>,
    is_writable: bool,
}

impl<'a> Granted<'a> {
    #[inline]
    pub fn bytes(self) -> SharedBytes<'a> {
        self.bytes
    }

    /// Fills it with `from`. Programs poll on what a peer writes, so the end lands last, and no
    /// aligned word lands in pieces.
    #[inline]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() == self.bytes.len() && (self.is_writable || from.is_empty()));
        let start = self.bytes.as_ptr().cast::<u8>().as_ptr();
        let (head, rest) = from.split_at((start.addr().wrapping_neg() % 8).min(from.len()));
        let (words, tail) = rest.split_at(rest.len().saturating_sub(1) / 8 * 8);
        // SAFETY: the bytes lie in a region that may be written, to which no reference exists.
        unsafe {
            store_in_order(start, head);
            start.add(head.len()).copy_from_nonoverlapping(words.as_ptr(), words.len());
            store_in_order(start.add(head.len() + words.len()), tail);
        }
    }

    /// Applies `operation`, and gives the value before it. `None` if the bytes are not an aligned
    /// word.
    pub fn apply(self, operation: Atomic) -> Option<u64> {
        let word = self.bytes.as_ptr().cast::<u64>();
        if !self.is_writable || self.bytes.len() != 8 || !word.is_aligned() {
            return None;
        }
        // SAFETY: it is an aligned word of a region that may be written.
        let word = unsafe { AtomicU64::from_ptr(word.as_ptr()) };
        Some(match operation {
            Atomic::FetchAdd(addend) => word.fetch_add(addend, Ordering::SeqCst),
            Atomic::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })
    }
}

/// Copies a few bytes with the widest aligned stores, each of which lands after all earlier ones.
///
/// # Safety
///
/// As many bytes at `to` must be writable, with no reference to them.
#[inline]
unsafe fn store_in_order(mut to: *mut u8, mut from: &[u8]) {
    macro_rules! store_if_aligned {
        ($atomic:ty, $word:ty) => {
            if let Some((word, rest)) = from.split_first_chunk()
                && to.cast::<$atomic>().is_aligned()
            {
                // SAFETY: the caller's promise, and the place is aligned.
                unsafe { <$atomic>::from_ptr(to.cast()) }
                    .store(<$word>::from_ne_bytes(*word), Ordering::Release);
                to = to.wrapping_add(word.len());
                from = rest;
                continue;
            }
        };
    }
    loop {
        store_if_aligned!(AtomicU64, u64);
        store_if_aligned!(AtomicU32, u32);
        store_if_aligned!(AtomicU16, u16);
        store_if_aligned!(AtomicU8, u8);
        return;
    }
}

/// Why an access was refused, as a phrase.
pub type Denial = String;

/// The pieces of one packet's payload.
pub type Pieces<'a> = SmallVec<[SharedBytes<'a>; 2]>;

/// A device's regions. One key serves as a region's lkey and its rkey.
#[derive(Default)]
pub struct MemoryTable {
    regions: HashMap<u32, MemoryRegion>,
}

impl MemoryTable {
    /// Whether a region has this key.
    pub fn contains(&self, key: u32) -> bool {
        self.regions.contains_key(&key)
    }

    /// Gives `region` this key, in place of any region that had it.
    pub fn insert(&mut self, key: u32, region: MemoryRegion) {
        self.regions.insert(key, region);
    }

    /// Gives `region` a random key, so that a stranger cannot guess it.
    pub fn register(&mut self, region: MemoryRegion) -> std::io::Result<u32> {
        loop {
            let key = getrandom::u32()?;
            if key != 0 && !self.contains(key) {
                self.insert(key, region);
                return Ok(key);
            }
        }
    }

    /// From now on the region's bytes are neither read nor written.
    pub fn deregister(&mut self, key: u32) {
        self.regions.remove(&key);
    }

    /// The bytes of `range`, if a queue of `domain` may use them in the way `needed`. An empty
    /// range needs no key (9.7.4.1.5).
    #[inline]
    pub(super) fn find(
        &self,
        domain: u32,
        range: Sge,
        needed: Access,
    ) -> Result<Granted<'_>, Denial> {
        if range.len == 0 {
            return Ok(Granted { bytes: (&[][..]).into(), is_writable: false });
        }
        let found = self.regions.get(&range.key).and_then(|region| {
            let start = usize::try_from(range.address.checked_sub(region.address)?).ok()?;
            let end = start.checked_add(range.len).filter(|&end| end <= region.bytes.len())?;
            let is_allowed = region.domain == domain && region.access.contains(needed);
            // SAFETY: the bytes are initialised, and valid while the region is in this table.
            is_allowed.then(|| unsafe { SharedBytes::new(region.bytes) }.part(start..end))
        });
        let bytes = found.ok_or_else(|| self.explain(domain, range, needed))?;
        Ok(Granted { bytes, is_writable: !needed.difference(Access::REMOTE_READ).is_empty() })
    }

    #[cold]
    fn explain(&self, domain: u32, range: Sge, needed: Access) -> Denial {
        let Sge { address, len, key } = range;
        match self.regions.get(&key) {
            None => format!("no region has the key {key:#x}"),
            Some(region) if region.domain != domain => {
                format!("the region with the key {key:#x} is of another protection domain")
            }
            Some(region) if !region.access.contains(needed) => {
                format!("the region with the key {key:#x} was registered without {needed}")
            }
            Some(region) => format!(
                "{len} bytes at {address:#x} lie outside the region, which is {} bytes at {:#x}",
                region.bytes.len(),
                region.address
            ),
        }
    }

    /// Checks every entry of a list.
    #[inline]
    pub(super) fn check(&self, domain: u32, list: &[Sge], needed: Access) -> Result<(), Denial> {
        list.iter().try_for_each(|&entry| self.find(domain, entry, needed).map(drop))
    }

    /// The `len` bytes of a list from `offset`.
    #[inline]
    pub(super) fn gather(
        &self,
        domain: u32,
        list: &[Sge],
        offset: usize,
        len: usize,
    ) -> Result<Pieces<'_>, Denial> {
        let mut pieces = Pieces::new();
        for entry in slice(list, offset, len) {
            pieces.push(self.find(domain, entry, Access::empty())?.bytes());
        }
        Ok(pieces)
    }

    /// Writes `bytes` into a list from `offset`. The caller has checked that they fit.
    #[inline]
    pub(super) fn scatter(
        &self,
        domain: u32,
        list: &[Sge],
        offset: usize,
        mut bytes: &[u8],
    ) -> Result<(), Denial> {
        for entry in slice(list, offset, bytes.len()) {
            let (piece, rest) = bytes.split_at(entry.len);
            self.find(domain, entry, Access::LOCAL_WRITE)?.write(piece);
            bytes = rest;
        }
        Ok(())
    }
}

/// The parts of a list's entries that hold its `len` bytes from `offset`.
#[inline]
fn slice(list: &[Sge], mut offset: usize, mut len: usize) -> impl Iterator<Item = Sge> {
    list.iter().filter_map(move |entry| {
        let skipped = offset.min(entry.len);
        let taken = (entry.len - skipped).min(len);
        offset -= skipped;
        len -= taken;
        let address = entry.address.wrapping_add(skipped as u64);
        (taken > 0).then_some(Sge { address, len: taken, key: entry.key })
    })
}

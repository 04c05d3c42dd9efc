//! Bytes that may be written while we copy them.
//!
//! A `&[u8]` promises the compiler that its bytes do not change. That cannot be promised of a range
//! that a peer names: a late request can be for memory that has been reused, and a process on the
//! same host can write to memory that it has offered. So such bytes are read only by code that is
//! opaque to the compiler: the kernel, a device, assembly or the C library's `memcpy`. A copy may be torn,
//! but does not change afterwards.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::copy::{copy_in_blocks, copy_opaquely, hits_slow_movsb};

/// Borrowed bytes that another thread, process or device may be writing. They can only be copied.
#[derive(Clone, Copy)]
pub struct SharedBytes<'a> {
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a UnsafeCell<[u8]>>,
}

// SAFETY: the bytes stay readable for the borrow on any thread, and are only ever read.
unsafe impl Send for SharedBytes<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedBytes<'_> {}

impl<'a> SharedBytes<'a> {
    /// # Safety
    ///
    /// `bytes` must be initialised, and stay mapped and readable for `'a`.
    #[inline]
    pub unsafe fn new(bytes: NonNull<[u8]>) -> Self {
        Self { bytes, borrow: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.bytes.is_empty()
    }

    /// The bytes, for the kernel or a device to read.
    #[inline]
    pub fn as_ptr(self) -> NonNull<[u8]> {
        self.bytes
    }

    /// A subrange of the bytes.
    ///
    /// # Panics
    ///
    /// If `range` does not fit.
    #[inline]
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: the range lies within the bytes.
        let start = unsafe { self.bytes.cast::<u8>().add(range.start) };
        Self { bytes: NonNull::slice_from_raw_parts(start, range.len()), ..self }
    }

    /// As [`copy_bytes`](crate::copy_bytes).
    ///
    /// # Panics
    ///
    /// If `into` has another length.
    #[inline]
    pub fn copy_to(self, into: &mut [u8]) {
        assert_eq!(into.len(), self.len());
        let from = self.bytes.cast().as_ptr();
        // SAFETY: the bytes are readable, and `into` has the same length.
        unsafe {
            match hits_slow_movsb(into.as_ptr(), from, self.len()) {
                true => copy_in_blocks::<false>(into.as_mut_ptr(), from, self.len()),
                false => copy_opaquely(into.as_mut_ptr(), from, self.len()),
            }
        }
    }

    /// The same with non-temporal stores, where the processor has them.
    #[inline]
    pub fn copy_past_cache(self, into: &mut [u8]) {
        assert_eq!(into.len(), self.len());
        // SAFETY: the bytes are readable, and `into` has the same length.
        unsafe { copy_in_blocks::<true>(into.as_mut_ptr(), self.bytes.cast().as_ptr(), self.len()) }
    }

    /// Appends a copy to `out`.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        if self.is_empty() {
            return;
        }
        out.reserve(self.len());
        // SAFETY: there is room for the bytes, and they are written before the length counts them.
        unsafe {
            copy_opaquely(out.as_mut_ptr().add(out.len()), self.bytes.cast().as_ptr(), self.len());
            out.set_len(out.len() + self.len());
        }
    }

    /// The bytes in place.
    ///
    /// # Safety
    ///
    /// Nothing may write to them while the result is in use.
    #[inline]
    pub unsafe fn assume_unchanging(self) -> &'a [u8] {
        // SAFETY: they are valid for `'a`, and the caller promises the rest.
        unsafe { self.bytes.as_ref() }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for SharedBytes<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        Self { bytes: NonNull::from(bytes.as_ref()), borrow: PhantomData }
    }
}

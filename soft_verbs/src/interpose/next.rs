//! Finding the definition that one of ours hides.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The address of the function with this name in the libraries after ours, cached in `cache`.
#[inline]
pub fn find(cache: &AtomicPtr<c_void>, name: &'static str) -> *mut c_void {
    let mut address = cache.load(Relaxed);
    if address.is_null() {
        // SAFETY: `next!` ends the name with a zero.
        address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
        assert!(!address.is_null(), "a program has called {name}, which its C library lacks");
        cache.store(address, Relaxed);
    }
    address
}

/// The address of the hidden function with this name.
macro_rules! next {
    ($name:ident) => {{
        static CACHE: std::sync::atomic::AtomicPtr<std::ffi::c_void> =
            std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        $crate::interpose::next::find(&CACHE, concat!(stringify!($name), "\0"))
    }};
}

pub(crate) use next;

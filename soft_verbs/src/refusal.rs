//! A call that is refused, and the three ways in which C is told so.

use std::ffi::c_int;
use std::{io, ptr};

use nix::errno::Errno;

use crate::profile::explain;

pub struct Refusal {
    pub errno: c_int,
    /// The rule that the program broke. It is empty if nothing is wrong, as with EAGAIN.
    pub rule: String,
}

pub type Outcome<T = ()> = Result<T, Refusal>;

/// A [`Refusal`] with this errno and this formatted rule.
macro_rules! refusal {
    ($errno:ident, $($rule:tt)+) => {
        $crate::refusal::Refusal { errno: libc::$errno, rule: format!($($rule)+) }
    };
}

/// Returns a [`Refusal`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $errno:ident, $($rule:tt)+) => {
        if !$condition {
            return Err($crate::refusal::refusal!($errno, $($rule)+));
        }
    };
}

pub(crate) use {refusal, require};

impl Refusal {
    pub fn quiet(errno: c_int) -> Self {
        Self { errno, rule: String::new() }
    }

    /// The refusal of a call of ours that has just set errno, and has explained itself.
    pub fn last() -> Self {
        Self::quiet(Errno::last_raw())
    }

    #[cold]
    fn report(self, call: &str) -> c_int {
        if !self.rule.is_empty() {
            explain(format_args!("{call} gives {:?}: {}", Errno::from_raw(self.errno), self.rule));
        }
        Errno::set_raw(self.errno);
        self.errno
    }
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        let is_limit = cause.kind() == io::ErrorKind::QuotaExceeded;
        let errno = cause.raw_os_error().unwrap_or(if is_limit { libc::EMFILE } else { libc::EIO });
        Self { errno, rule: cause.to_string() }
    }
}

/// An argument that must not be null.
#[inline]
pub fn given<T>(argument: Option<T>) -> Outcome<T> {
    argument.ok_or_else(|| refusal!(EINVAL, "an argument is null"))
}

/// For a call that returns 0 or an errno.
#[inline]
pub fn or_errno(call: &str, body: impl FnOnce() -> Outcome) -> c_int {
    body().map_or_else(|refusal| refusal.report(call), |()| 0)
}

/// For a call that returns 0, or sets errno and returns -1.
#[inline]
pub fn or_minus_one(call: &str, body: impl FnOnce() -> Outcome) -> c_int {
    -c_int::from(or_errno(call, body) != 0)
}

/// For a call that returns a pointer, or sets errno and returns null.
pub fn or_null<T>(call: &str, body: impl FnOnce() -> Outcome<*mut T>) -> *mut T {
    body().unwrap_or_else(|refusal| {
        refusal.report(call);
        ptr::null_mut()
    })
}

/// The inverse of [`or_errno`] and [`or_minus_one`], for one call of ours that makes another.
pub fn succeeded(status: c_int) -> Outcome {
    if status == 0 { Ok(()) } else { Err(Refusal::last()) }
}

/// The inverse of [`or_null`].
pub fn made<T>(pointer: *mut T) -> Outcome<*mut T> {
    if pointer.is_null() { Err(Refusal::last()) } else { Ok(pointer) }
}

//! Pointers and numbers as C gives them. Each error names its argument.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;
use std::{ptr, slice};

use tensorlane::{Error, Result, World};
use tensorlane_base::{ensure, error};

/// A `const char *` from C.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    #[inline(always)]
    pub fn get<'a>(self, argument: &str) -> Result<&'a str> {
        let bytes = self.bytes(argument)?;
        if bytes.is_ascii() {
            // SAFETY: ASCII is UTF-8. For a short name, this check takes a third of the full one's time.
            return Ok(unsafe { str::from_utf8_unchecked(bytes) });
        }
        str::from_utf8(bytes).map_err(|_| error!(InvalidArgument, "{argument} is not UTF-8"))
    }

    /// NULL is none.
    pub fn optional<'a>(self, argument: &str) -> Result<Option<&'a str>> {
        (!self.0.is_null()).then(|| self.get(argument)).transpose()
    }

    /// For a message, in which any bytes will do.
    pub fn lossy(self, argument: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(argument)?).into())
    }

    #[inline(always)]
    fn bytes<'a>(self, argument: &str) -> Result<&'a [u8]> {
        if self.0.is_null() {
            return Err(is_null(argument));
        }
        // SAFETY: by C's contract it is a string, which lasts for the call.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }
}

#[cold]
pub fn is_null(argument: &str) -> Error {
    error!(InvalidArgument, "{argument} is NULL")
}

#[inline(always)]
pub fn required<T>(argument: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| is_null(argument))
}

/// Where a new handle is to go. That is NULL until the call has succeeded.
#[inline(always)]
pub fn place_for<'a, H>(argument: &str, place: Option<&'a mut *mut H>) -> Result<&'a mut *mut H> {
    let place = required(argument, place)?;
    *place = ptr::null_mut();
    Ok(place)
}

/// Fills a result that the caller may not want.
#[inline(always)]
pub fn give<T>(place: Option<&mut T>, value: impl FnOnce() -> T) {
    if let Some(place) = place {
        *place = value();
    }
}

/// # Safety
///
/// `first` must be NULL, or point to `count` values that last for `'a`.
pub unsafe fn list<'a, T>(argument: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    check_list(argument, first, count).map(|first| unsafe { slice::from_raw_parts(first, count) })
}

/// # Safety
///
/// As for [`list`], and the values must be writable.
pub unsafe fn list_mut<'a, T>(argument: &str, first: *mut T, count: usize) -> Result<&'a mut [T]> {
    let first = check_list(argument, first, count)?.cast_mut();
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts_mut(first, count) })
}

fn check_list<T>(argument: &str, first: *const T, count: usize) -> Result<*const T> {
    /// A negative `int` that has become a `size_t` is past this.
    const MOST: usize = 1 << 28;
    ensure!(count <= MOST, InvalidArgument, "{argument} has {count} elements; the most is {MOST}");
    match count {
        0 => Ok(ptr::dangling()),
        _ if first.is_null() => Err(is_null(argument)),
        _ => Ok(first),
    }
}

#[inline(always)]
pub fn natural(argument: &str, number: impl Into<i64>) -> Result<usize> {
    let number = number.into();
    usize::try_from(number).map_err(|_| error!(InvalidArgument, "{argument} cannot be {number}"))
}

pub fn naturals<T: Copy + Into<i64>>(argument: &str, numbers: &[T]) -> Result<Vec<usize>> {
    let convert = |(index, &number): (usize, &T)| {
        let number = number.into();
        let negative = |_| error!(InvalidArgument, "{argument}[{index}] cannot be {number}");
        usize::try_from(number).map_err(negative)
    };
    numbers.iter().enumerate().map(convert).collect()
}

#[inline(always)]
pub fn rank_in(world: &World, argument: &str, number: c_int) -> Result<usize> {
    world.check_rank(argument, number.into())
}

pub fn duration(seconds: f64) -> Result<Duration> {
    ensure!(seconds >= 0.0, InvalidArgument, "seconds cannot be {seconds}");
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

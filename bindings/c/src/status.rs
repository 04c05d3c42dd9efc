//! Statuses, and each thread's last error.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use tensorlane::{Error, Result};
use tensorlane_base::{catching, error};

use crate::arguments::Text;

/// How a call ended. The numbers are gRPC's.
pub type tl_status = c_int;

/// It succeeded.
pub const TL_OK: tl_status = 0;
/// The caller gave it up.
pub const TL_CANCELLED: tl_status = 1;
/// An argument or a setting is wrong.
pub const TL_INVALID_ARGUMENT: tl_status = 3;
/// The time allowed ran out.
pub const TL_DEADLINE_EXCEEDED: tl_status = 4;
/// Nothing has that name or version.
pub const TL_NOT_FOUND: tl_status = 5;
/// The name is taken.
pub const TL_ALREADY_EXISTS: tl_status = 6;
/// A secret or a permission was refused.
pub const TL_PERMISSION_DENIED: tl_status = 7;
/// A limit was reached.
pub const TL_RESOURCE_EXHAUSTED: tl_status = 8;
/// The call is not possible now, as after the world's close or in a forked child.
pub const TL_FAILED_PRECONDITION: tl_status = 9;
/// A rank called tl_abort, or gave the transfer up.
pub const TL_ABORTED: tl_status = 10;
/// There is nothing more to read.
pub const TL_OUT_OF_RANGE: tl_status = 11;
/// This build cannot do what was asked.
pub const TL_UNIMPLEMENTED: tl_status = 12;
/// The system, a peer or the library broke its contract.
pub const TL_INTERNAL: tl_status = 13;
/// A rank has died, gone silent or left.
pub const TL_UNAVAILABLE: tl_status = 14;
/// Data was lost or damaged.
pub const TL_DATA_LOSS: tl_status = 15;

const NAMES: [(tl_status, &CStr); 15] = [
    (TL_OK, c"TL_OK"),
    (TL_CANCELLED, c"TL_CANCELLED"),
    (TL_INVALID_ARGUMENT, c"TL_INVALID_ARGUMENT"),
    (TL_DEADLINE_EXCEEDED, c"TL_DEADLINE_EXCEEDED"),
    (TL_NOT_FOUND, c"TL_NOT_FOUND"),
    (TL_ALREADY_EXISTS, c"TL_ALREADY_EXISTS"),
    (TL_PERMISSION_DENIED, c"TL_PERMISSION_DENIED"),
    (TL_RESOURCE_EXHAUSTED, c"TL_RESOURCE_EXHAUSTED"),
    (TL_FAILED_PRECONDITION, c"TL_FAILED_PRECONDITION"),
    (TL_ABORTED, c"TL_ABORTED"),
    (TL_OUT_OF_RANGE, c"TL_OUT_OF_RANGE"),
    (TL_UNIMPLEMENTED, c"TL_UNIMPLEMENTED"),
    (TL_INTERNAL, c"TL_INTERNAL"),
    (TL_UNAVAILABLE, c"TL_UNAVAILABLE"),
    (TL_DATA_LOSS, c"TL_DATA_LOSS"),
];

/// The longest message, with its NUL.
const MESSAGE_LEN: usize = 2048;

// Neither has a destructor, so they still work in exit handlers and in the destructors of C++'s statics.
thread_local! {
    static MESSAGE: Cell<[u8; MESSAGE_LEN]> = const { Cell::new([0; MESSAGE_LEN]) };
    static RANK: Cell<c_int> = const { Cell::new(-1) };
}

/// Runs the body of the C function with this name.
#[inline(always)]
pub fn call(function: &str, body: impl FnOnce() -> Result<()>) -> tl_status {
    catching("the call", body).map_or_else(|error| fail(function, error), |()| TL_OK)
}

/// The same for a function that returns a value, or else `failed`.
#[inline(always)]
pub fn value<T>(function: &str, failed: T, body: impl FnOnce() -> Result<T>) -> T {
    let mut value = failed;
    call(function, || body().map(|it| value = it));
    value
}

#[cold]
#[inline(never)]
fn fail(function: &str, error: Error) -> tl_status {
    record(&error.context(function))
}

fn record(error: &Error) -> tl_status {
    let text = error.to_string();
    let len = (0..MESSAGE_LEN).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
    let mut message = [0; MESSAGE_LEN];
    message[..len].copy_from_slice(&text.as_bytes()[..len]);
    MESSAGE.set(message);
    RANK.set(error.rank().map_or(-1, |rank| rank as c_int));
    error.kind() as tl_status
}

/// One line on this thread's last failure. It is empty before the first, and changes at the next.
#[unsafe(no_mangle)]
pub extern "C" fn tl_error_message() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}

/// The rank whose death, silence or failure caused this thread's last failure, or -1 if none did.
#[unsafe(no_mangle)]
pub extern "C" fn tl_error_rank() -> c_int {
    RANK.get()
}

/// The name of a status, such as "TL_UNAVAILABLE".
#[unsafe(no_mangle)]
pub extern "C" fn tl_status_name(status: tl_status) -> *const c_char {
    NAMES.iter().find(|it| it.0 == status).map_or(c"an unknown status", |it| it.1).as_ptr()
}

/// Makes `message` this thread's last failure, and returns TL_INVALID_ARGUMENT. It is for wrappers of this API.
#[unsafe(no_mangle)]
pub extern "C" fn tl_refuse(message: Text) -> tl_status {
    record(&message.lossy("message").map_or_else(|it| it, |it| error!(InvalidArgument, "{it}")))
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tl_version() -> *const c_char {
    static VERSION: OnceLock<CString> = OnceLock::new();
    VERSION.get_or_init(|| CString::new(env!("CARGO_PKG_VERSION")).unwrap_or_default()).as_ptr()
}

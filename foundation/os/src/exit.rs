//! Exit handlers that can change the process's exit status.

use std::ffi::{c_int, c_void};

/// Takes the exit status, and returns the one to use.
type Handler = fn(i32) -> i32;

unsafe extern "C" {
    /// Unlike `atexit`, it passes the exit status to the handler.
    #[link_name = "on_exit"]
    fn glibc_on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Registers `handler` to run at `exit` or on return from `main`, before all earlier handlers.
pub fn on_exit(handler: Handler) {
    // SAFETY: `run` is a plain function, and casts the argument back to a `Handler`. The call fails
    // only if memory is exhausted, or if the exit handlers have already run.
    unsafe { glibc_on_exit(run, handler as *mut c_void) };
}

extern "C" fn run(status: c_int, handler: *mut c_void) {
    // SAFETY: `on_exit` made the argument from a `Handler`.
    let handler = unsafe { std::mem::transmute::<*mut c_void, Handler>(handler) };
    // The parent sees only the low byte.
    let status = status & 0xff;
    let wanted = handler(status);
    if wanted != status {
        // SAFETY: glibc lets a handler call `exit`. It goes on with the other handlers, flushes
        // the streams, and uses the later status.
        unsafe { libc::exit(wanted) };
    }
}

/// Whether this process was forked and has not called exec since. Such a process usually ends with
/// `_exit`, which runs no handlers.
pub fn is_forked_child() -> bool {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = crate::procfs::read("self", "stat");
    // The flags are the seventh field after the command name, which may contain any characters.
    let flags = stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(6));
    flags.and_then(|it| it.parse::<u32>().ok()).is_some_and(|it| it & PF_FORKNOEXEC != 0)
}

//! Ending a PMI-1 connection once this process has gone, unless MPI has taken it over.
//!
//! Hydra kills a job when a rank's connection closes before `finalize`, and MPI cannot start after it.
//! An exit handler would miss `_exit` and signals, so a shell outlives the process to send it.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc;
use rustix::io::{FdFlags, fcntl_setfd};
use tensorlane_os::Private;

/// Waits in the background. If its input ends with no line, it finalises on its output.
const SCRIPT: &str = "exec 3<&0; (read -r _ <&3 || { echo cmd=finalize && read -r _ <&1; }) &";

/// The shell's input. With a reader of our own, a write cannot raise SIGPIPE.
static LIFELINE: OnceLock<(Private<PipeWriter>, PipeReader)> = OnceLock::new();

/// This process's open descriptors.
pub fn descriptors() -> io::Result<Vec<RawFd>> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
}

/// Whether the program, or a library that it has loaded, has called `MPI_Init`.
fn has_mpi_started() -> bool {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| line.find('/').map(|at| &line[at..]));
    let paths = BTreeSet::from_iter(paths.filter(|path| path.contains("/libmpi")));
    // SAFETY: this flag gives only a library that is loaded already, so no code of its runs.
    let open = |path| unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    paths.into_iter().filter_map(open).chain([Library::this()]).any(|library| {
        let mut flag = 0;
        // SAFETY: the MPI standard gives it this type, and lets any thread call it at any time.
        unsafe {
            let ask = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"MPI_Initialized");
            ask.is_ok_and(|ask| ask(&mut flag) == 0) && flag != 0
        }
    })
}

/// An MPI program that exits without `MPI_Finalize` relies on its launcher to end the other ranks.
extern "C" fn leave_to_mpi() {
    if let Some((lifeline, _)) = LIFELINE.get().filter(|_| has_mpi_started()) {
        // In a forked child it fails, as it should.
        let _ = (&**lifeline).write(b"\n");
    }
}

/// Sees to it that `socket` is finalised. An MPI library that starts later uses that same socket if
/// it `is_inherited`, and otherwise makes its own.
pub fn start(socket: &File, is_inherited: bool) -> io::Result<()> {
    if has_mpi_started() {
        return Ok(());
    }
    let (input, lifeline) = io::pipe()?;
    let lifeline = Private::open(|| Ok(lifeline))?;
    let others: Vec<_> = descriptors()?.into_iter().filter(|&it| it > 2).collect();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", SCRIPT]).env_clear().current_dir("/");
    shell.stdin(input.try_clone()?).stdout(socket.try_clone()?).stderr(Stdio::null());
    let keep_from_shell = move || {
        // SAFETY: the child has one thread, and a number that is no longer open only gives an error.
        let borrow = |&descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) };
        others.iter().map(borrow).for_each(|it| _ = fcntl_setfd(it, FdFlags::CLOEXEC));
        Ok(())
    };
    // SAFETY: between fork and exec it only makes system calls.
    let mut shell = unsafe { shell.pre_exec(keep_from_shell) }.spawn()?;
    // A program that reaps every child may have taken its status.
    let _ = shell.wait();
    if LIFELINE.set((lifeline, input)).is_ok() && is_inherited {
        // SAFETY: the handler is a plain function that lives as long as this code is loaded.
        unsafe { libc::atexit(leave_to_mpi) };
    }
    Ok(())
}

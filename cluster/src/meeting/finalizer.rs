//! Sends PMI-1's `finalize` after this process exits, unless MPI has taken over the connection.
//!
//! Hydra kills a job if a rank's connection closes before `finalize`, but MPI cannot start after
//! `finalize`. An exit handler would miss `_exit` and signals, so a shell outlives the process and
//! sends it. An MPI program that exits without `MPI_Finalize` relies on Hydra killing the job, so
//! the shell must know whether MPI has started. To find out, it proxies the rank's PMI descriptor.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::errno::Errno;
use nix::libc;
use rustix::io::{FdFlags, fcntl_setfd};
use tensorlane_os::{Private, procfs};

/// Runs in the background, with this process on descriptor 3 and the launcher on 4. If this process
/// exits without writing, the script sends `finalize`. Otherwise MPI has started, and the script
/// relays its traffic until this process exits.
const SCRIPT: &str = r#"exec 3<&0 4>&1
if read -r first <&3; then
    cat <&4 >&3 &
    printf '%s\n' "$first"; cat <&3; kill $!
else
    echo cmd=finalize && read -r _ <&4
fi &"#;

/// This process's open descriptors.
pub fn descriptors() -> io::Result<Vec<RawFd>> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
}

/// Whether the program, or a library that it has loaded, has called `MPI_Init`.
fn has_mpi_started() -> bool {
    let maps = procfs::read("self", "maps");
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

/// Arranges for `socket` to be finalised. An MPI library that starts later uses the `inherited`
/// descriptor if there is one, and otherwise opens its own connection.
pub fn start(socket: &File, inherited: Option<RawFd>) -> io::Result<()> {
    if has_mpi_started() {
        return Ok(());
    }
    let (input, lifeline) = UnixStream::pair()?;
    let lifeline = Private::open(|| Ok(lifeline))?;
    let others: Vec<_> = descriptors()?.into_iter().filter(|&it| it > 2).collect();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", SCRIPT]).env_clear().current_dir("/");
    shell.stdin(OwnedFd::from(input)).stdout(socket.try_clone()?).stderr(Stdio::null());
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
    let Some(descriptor) = inherited else {
        std::mem::forget(lifeline);
        return Ok(());
    };
    // SAFETY: the descriptor stays open, and still leads to the launcher.
    Errno::result(unsafe { libc::dup2(lifeline.as_raw_fd(), descriptor) })?;
    Ok(())
}

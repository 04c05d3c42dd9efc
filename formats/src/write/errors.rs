//! Why a file cannot be written.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tensorlane_base::{Error, ErrorKind, Result, ensure, error};

/// Fails if this process may not write a file of `len` bytes. Trying would raise SIGXFSZ.
pub fn check_file_size(len: usize) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Fsize).current else { return Ok(()) };
    ensure!(
        len as u64 <= limit,
        ResourceExhausted,
        "the file needs {len} bytes, but this process's limit on file size (RLIMIT_FSIZE) is \
         {limit} bytes; raise it with `ulimit -f`"
    );
    Ok(())
}

/// The error of a failed call on a path, of the kind that TensorFlow gives it.
pub fn os_error(errno: Errno) -> Error {
    let kind = match errno {
        Errno::NOTDIR | Errno::ISDIR | Errno::LOOP => ErrorKind::FailedPrecondition,
        Errno::ROFS => ErrorKind::PermissionDenied,
        Errno::NAMETOOLONG => ErrorKind::InvalidArgument,
        Errno::NFILE => ErrorKind::ResourceExhausted,
        Errno::MFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            return error!(
                ResourceExhausted,
                "one more descriptor is needed, but this process has its limit of {limit} open \
                 files (RLIMIT_NOFILE); raise it with `ulimit -n`"
            );
        }
        _ => return io::Error::from(errno).into(),
    };
    Error::new(kind, errno)
}

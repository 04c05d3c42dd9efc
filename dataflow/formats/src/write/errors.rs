//! Converting `errno` to an [`Error`].

use std::io;

use rustix::io::Errno;
use tensorlane_base::{Error, ErrorKind};

/// The error of a failed call on a path, of the kind that TensorFlow gives it.
pub fn os_error(errno: Errno) -> Error {
    let kind = match errno {
        Errno::NOTDIR | Errno::ISDIR | Errno::LOOP => ErrorKind::FailedPrecondition,
        Errno::ROFS => ErrorKind::PermissionDenied,
        Errno::NAMETOOLONG => ErrorKind::InvalidArgument,
        _ => return io::Error::from(errno).into(),
    };
    Error::new(kind, errno)
}

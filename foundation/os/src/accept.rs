//! Accepting connections on a non-blocking socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Private;

/// Calls `accept` on `listener`, and returns `None` if no connection is pending. Linux allocates
/// the descriptor before it checks the queue, so a bare `accept` would report EMFILE even when
/// nobody is connecting.
pub fn accept_waiting<T: AsRawFd>(
    listener: impl AsFd,
    accept: impl Fn() -> io::Result<T>,
) -> io::Result<Option<Private<T>>> {
    loop {
        let cause = match Private::open(&accept) {
            Ok(connection) => return Ok(Some(connection)),
            Err(cause) => cause,
        };
        match cause.kind() {
            io::ErrorKind::WouldBlock => return Ok(None),
            io::ErrorKind::ConnectionAborted => {}
            _ => {
                let mut watched = [PollFd::new(&listener, PollFlags::IN)];
                let is_idle = poll(&mut watched, Some(&Timespec::default())) == Ok(0);
                return if is_idle { Ok(None) } else { Err(cause) };
            }
        }
    }
}

//! Taking a caller from a listening socket that does not block.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Private;

/// What `accept` takes from `listener`, or `None` if no caller waits. Linux finds a descriptor before
/// it looks for a caller, so a bare `accept` reports a lack of descriptors that has harmed nobody.
pub fn accept_waiting<T: AsRawFd>(
    listener: impl AsFd,
    accept: impl Fn() -> io::Result<T>,
) -> io::Result<Option<Private<T>>> {
    loop {
        let cause = match Private::open(&accept) {
            Ok(caller) => return Ok(Some(caller)),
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

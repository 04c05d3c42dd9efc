//! Finding the sockets of libfabric's `tcp` provider, which has no call that lists them. Closing an
//! endpoint has two faults there.
//!
//! Before version 1.18 it frees a read twice, and crashes, if part of the answer has come. It does cope
//! with a socket that ends there, so we end them first. And every version leaks a connection that it
//! has accepted and that has not yet said who it is, as an outage can leave one.
#![allow(unsafe_code)]

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::net::{self, Shutdown};

/// This process's descriptors. Their owners may close them at any time, so they are only to be asked about.
fn descriptors() -> impl Iterator<Item = BorrowedFd<'static>> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok());
    // SAFETY: the kernel checks the number, and asking about a descriptor does nothing to it.
    numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) })
}

fn is_stream_at(fd: BorrowedFd<'_>, ours: SocketAddr) -> bool {
    is_stream(fd) && net::getsockname(fd).is_ok_and(|it| is_same(it, ours))
}

fn is_stream_to(fd: BorrowedFd<'_>, theirs: SocketAddr) -> bool {
    is_stream(fd) && net::getpeername(fd).ok().flatten().is_some_and(|it| is_same(it, theirs))
}

fn is_stream(fd: BorrowedFd<'_>) -> bool {
    net::sockopt::socket_type(fd) == Ok(net::SocketType::STREAM)
        && net::sockopt::socket_acceptconn(fd) == Ok(false)
}

fn is_same(found: net::SocketAddrAny, wanted: SocketAddr) -> bool {
    SocketAddr::try_from(found).is_ok_and(|it| it.ip() == wanted.ip() && it.port() == wanted.port())
}

/// Ends the input of each connection that was accepted at `ours`, or was made to one of `theirs`.
pub fn end_input(ours: SocketAddr, theirs: &[SocketAddr]) {
    let is_wanted = |fd: BorrowedFd<'_>| {
        is_stream_at(fd, ours) || theirs.iter().any(|&it| is_stream_to(fd, it))
    };
    for fd in descriptors().filter(|&fd| is_wanted(fd)) {
        // Its owner could close it meanwhile, so the one that is changed is a copy that we have checked.
        if let Some(socket) = fd.try_clone_to_owned().ok().filter(|it| is_wanted(it.as_fd())) {
            // It fails only if the connection has ended already.
            let _ = net::shutdown(socket, Shutdown::Read);
        }
    }
}

/// The connections that an endpoint has accepted, each with the number that the kernel never reuses.
#[derive(Default)]
pub struct Accepted(Vec<(BorrowedFd<'static>, u64)>);

impl Accepted {
    /// The endpoint must still be listening at `ours`, so that no other can be.
    pub fn at(ours: SocketAddr) -> Self {
        let all = descriptors().filter_map(|fd| Some((fd, net::sockopt::socket_cookie(fd).ok()?)));
        Self(all.filter(|&(fd, _)| is_stream_at(fd, ours)).collect())
    }

    /// Closes those that are still open.
    ///
    /// # Safety
    ///
    /// The endpoint, its domain and its fabric must have been closed.
    pub unsafe fn close_leaked(self) {
        for (fd, cookie) in self.0 {
            if net::sockopt::socket_cookie(fd) == Ok(cookie) {
                // SAFETY: it is the same socket, and its owner has gone.
                drop(unsafe { OwnedFd::from_raw_fd(fd.as_raw_fd()) });
            }
        }
    }
}

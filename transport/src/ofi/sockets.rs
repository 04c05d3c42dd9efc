//! Finding the sockets of libfabric's `tcp` provider, which has no call that lists them.
//!
//! Before version 1.18 that provider frees a read twice, and crashes, if its endpoint is closed when
//! part of the answer has come. It does cope with a socket that ends there, so we end them first.
#![allow(unsafe_code)]

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

use rustix::net::{self, Shutdown};

/// Ends the input of each connection that was accepted at `ours`, or was made to one of `theirs`.
pub fn end_input(ours: SocketAddr, theirs: &[SocketAddr]) {
    let is_wanted = |fd: BorrowedFd<'_>| {
        let local = SocketAddr::try_from(net::getsockname(fd).ok()?).ok()?;
        let remote = SocketAddr::try_from(net::getpeername(fd).ok()??).ok()?;
        let is_same = |a: &SocketAddr, b: SocketAddr| a.ip() == b.ip() && a.port() == b.port();
        let is_match = is_same(&ours, local) || theirs.iter().any(|it| is_same(it, remote));
        (is_match && net::sockopt::socket_type(fd) == Ok(net::SocketType::STREAM)).then_some(())
    };
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for number in entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok()) {
        // SAFETY: the kernel checks the number, and asking about a descriptor does nothing to it.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        // Its owner could close it meanwhile, so the one that is changed is a copy that we have checked.
        let copy = is_wanted(fd).and_then(|()| fd.try_clone_to_owned().ok());
        if let Some(socket) = copy.filter(|it| is_wanted(it.as_fd()).is_some()) {
            // It fails only if the connection has ended already.
            let _ = net::shutdown(socket, Shutdown::Read);
        }
    }
}

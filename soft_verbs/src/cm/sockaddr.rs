//! Socket addresses, to and from C.

use std::net::SocketAddr;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use crate::refusal::{Outcome, refusal};

/// `None` for a null pointer, or for an address with no family.
///
/// # Safety
///
/// `address` must be null, or be as long as its family has it.
pub unsafe fn read(address: *const libc::sockaddr) -> Outcome<Option<SocketAddr>> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref().map(|it| it.sa_family.into()) {
            None | Some(libc::AF_UNSPEC) => Ok(None),
            Some(libc::AF_INET) => {
                let four = address.cast::<libc::sockaddr_in>().read_unaligned();
                Ok(Some(nix::sys::socket::SockaddrIn::from(four).into()))
            }
            Some(libc::AF_INET6) => {
                let six = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Ok(Some(nix::sys::socket::SockaddrIn6::from(six).into()))
            }
            Some(family) => Err(refusal!(EAFNOSUPPORT, "the address family {family} is not IP")),
        }
    }
}

/// Gives the length of what it wrote.
pub fn write(address: SocketAddr, to: &mut libc::sockaddr_storage) -> libc::socklen_t {
    let from = SockaddrStorage::from(address);
    // SAFETY: the storage holds any address, and is only integers.
    unsafe {
        let to = std::ptr::from_mut(to).cast::<u8>();
        to.copy_from_nonoverlapping(from.as_ptr().cast(), from.len() as usize);
    }
    from.len()
}

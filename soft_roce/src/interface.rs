//! The host's network interfaces: their addresses, MTUs and states.
#![allow(unsafe_code)]

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use nix::net::if_::InterfaceFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::icrc;
use crate::packet::{MAX_MTU, MAX_PACKET, MIN_MTU};
use crate::socket::to_socket_addr;

/// The MTU assumed for an address that no interface lists.
const ETHERNET_MTU: usize = 1500;

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// Whether it was up, with a carrier, when it was listed.
    pub is_running: bool,
}

impl Interface {
    /// Every address of every interface.
    pub fn list() -> io::Result<Vec<Self>> {
        let describe = |found: nix::ifaddrs::InterfaceAddress| {
            let address = to_socket_addr(found.address?)?.ip();
            let is_running = found.flags.contains(InterfaceFlags::IFF_RUNNING);
            Some(Self { name: found.interface_name, address, is_running })
        };
        Ok(nix::ifaddrs::getifaddrs()?.filter_map(describe).collect())
    }

    /// The interface of `all` that has `address`. The loopback interface has all of 127/8.
    pub fn with_address(all: &[Self], address: IpAddr) -> Option<Self> {
        let has =
            |it: &&Self| it.address == address || it.address.is_loopback() && address.is_loopback();
        all.iter().find(has).map(|found| Self { address, ..found.clone() })
    }

    /// The most payload in a packet from `address`: a power of two from 256 to 4096.
    pub fn path_mtu(all: &[Self], address: IpAddr) -> io::Result<usize> {
        let link = Self::with_address(all, address).map_or(Ok(ETHERNET_MTU), |it| it.link_mtu())?;
        let headers =
            if address.is_ipv4() { 20 } else { 40 } + 8 + MAX_PACKET - MAX_MTU + icrc::LEN;
        Ok(1 << link.saturating_sub(headers).clamp(MIN_MTU, MAX_MTU).ilog2())
    }

    fn link_mtu(&self) -> io::Result<usize> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let answer = self.ask(socket, libc::SIOCGIFMTU as _)?;
        // SAFETY: that request sets this member.
        Ok(unsafe { answer.ifr_ifru.ifru_mtu } as usize)
    }

    /// Whether it is up now, with a carrier. `socket` is any socket of its network namespace.
    pub(crate) fn is_running_now(&self, socket: impl AsFd) -> bool {
        // SAFETY: that request sets this member.
        let flags = |answer: libc::ifreq| unsafe { answer.ifr_ifru.ifru_flags };
        let answer = self.ask(socket, libc::SIOCGIFFLAGS as _);
        answer.is_ok_and(|it| libc::c_int::from(flags(it)) & libc::IFF_RUNNING != 0)
    }

    fn ask(&self, socket: impl AsFd, request: libc::Ioctl) -> io::Result<libc::ifreq> {
        // SAFETY: all zeros is a valid request, and its name stays terminated since the kernel's
        // names are shorter than the field. These ioctls write only the request.
        unsafe {
            let mut answer: libc::ifreq = std::mem::zeroed();
            answer
                .ifr_name
                .iter_mut()
                .zip(self.name.bytes())
                .for_each(|(to, byte)| *to = byte as _);
            match libc::ioctl(socket.as_fd().as_raw_fd(), request, &raw mut answer) {
                0 => Ok(answer),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

//! The UDP socket, set up so that its packets are those that the invariant CRC describes.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
};
use rustix::net::sockopt;
use tensorlane_base::settings::Ports;
use tensorlane_os::Private;

use crate::packet::PORT;

/// The kernel gives as much of this as `net.core.rmem_max` and `wmem_max` allow.
const BUFFER: usize = 4 << 20;

/// Whether the host has an RDMA device, even if libibverbs is missing or may not open it.
pub fn kernel_has_rdma_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some())
}

pub struct Socket {
    socket: Private<UdpSocket>,
    address: SocketAddr,
    control: Vec<u8>,
}

/// Datagrams from one sender, back to back in the buffer.
pub struct Arrival {
    pub from: SocketAddr,
    pub len: usize,
    /// The length of each but the last. It is not zero.
    pub segment: usize,
}

impl Socket {
    /// Binds RoCE's standard port if it is free and `ports` allow, since NICs send to no other. A
    /// host with an RDMA device gets another port, because that device would take the packets.
    pub fn bind_any(ip: IpAddr, ports: Ports, traffic_class: u8) -> io::Result<Self> {
        let bind = |port| Self::bind(SocketAddr::new(ip, port), traffic_class);
        let own = (!kernel_has_rdma_device() && ports.allow(PORT)).then(|| bind(PORT).ok());
        own.flatten().map_or_else(|| ports.without(PORT).bind(bind), Ok)
    }

    pub fn bind(address: SocketAddr, traffic_class: u8) -> io::Result<Self> {
        let socket = Private::open(|| UdpSocket::bind(address))?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_recv_buffer_size(&*socket, BUFFER)?;
        sockopt::set_socket_send_buffer_size(&*socket, BUFFER)?;
        let this = Self { address: socket.local_addr()?, socket, control: nix::cmsg_space!(i32) };
        if address.is_ipv4() {
            this.set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            this.set(libc::IPPROTO_IP, libc::IP_TOS, traffic_class.into())?;
        } else {
            this.set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            this.set(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, traffic_class.into())?;
            // NICs leave the UDP checksum zero.
            this.set(libc::IPPROTO_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        }
        Ok(this)
    }

    #[inline]
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Turns on receive offload, and says whether the kernel has it. Every kernel that does also
    /// has segmentation offload for sending.
    pub fn enable_gro(&self) -> bool {
        self.set(libc::IPPROTO_UDP, libc::UDP_GRO, 1).is_ok()
    }

    fn set(&self, level: libc::c_int, name: libc::c_int, value: libc::c_int) -> io::Result<()> {
        let pointer = (&raw const value).cast();
        let len = size_of_val(&value) as _;
        // SAFETY: the kernel reads `len` bytes, which is the whole of `value`.
        let status = unsafe { libc::setsockopt(self.as_raw_fd(), level, name, pointer, len) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    pub fn receive_buffer(&self) -> io::Result<usize> {
        Ok(sockopt::socket_recv_buffer_size(&*self.socket)?)
    }

    /// How many datagrams have found its buffer full.
    pub fn overflows(&self) -> u64 {
        let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
        let mut len = size_of_val(&figures) as libc::socklen_t;
        let pointer = figures.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes. If it fails, the figures stay 0.
        unsafe {
            libc::getsockopt(
                self.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_MEMINFO,
                pointer,
                &mut len,
            )
        };
        figures[libc::SK_MEMINFO_DROPS as usize].into()
    }

    /// Sends `bytes` as datagrams of `segment` bytes.
    #[inline]
    pub fn send(&self, to: SocketAddr, bytes: &[u8], segment: usize) -> io::Result<()> {
        if bytes.len() <= segment {
            return self.socket.send_to(bytes, to).map(drop);
        }
        let segment = segment as u16;
        let to = SockaddrStorage::from(to);
        let parts = [IoSlice::new(bytes)];
        let control = [ControlMessage::UdpGsoSegments(&segment)];
        sendmsg(self.as_raw_fd(), &parts, &control, MsgFlags::empty(), Some(&to))?;
        Ok(())
    }

    /// An unconnected socket is told of no errors, so a failure means that nothing has arrived.
    #[inline]
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival> {
        let fd = self.as_raw_fd();
        let parts = &mut [IoSliceMut::new(buffer)];
        let got = recvmsg(fd, parts, Some(&mut self.control), MsgFlags::empty()).ok()?;
        let segment = got.cmsgs().into_iter().flatten().find_map(|control| match control {
            ControlMessageOwned::UdpGroSegments(segment) => usize::try_from(segment).ok(),
            _ => None,
        });
        let from = to_socket_addr(got.address?)?;
        let len = got.bytes;
        Some(Arrival { from, len, segment: segment.unwrap_or(len).max(1) })
    }
}

#[inline]
pub fn to_socket_addr(address: SockaddrStorage) -> Option<SocketAddr> {
    let four = address.as_sockaddr_in().map(|&it| it.into());
    four.or_else(|| address.as_sockaddr_in6().map(|&it| it.into()))
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

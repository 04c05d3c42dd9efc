//! The network interface that has an address, and its rated speed.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use serde::{Deserialize, Serialize};

/// From `linux/ethtool.h`: the two commands, and where their answers have the fields that we read.
const GET_SETTINGS: u32 = 1;
const SPEED_LOW: usize = 12;
const SPEED_HIGH: usize = 28;
const GET_DRIVER: u32 = 3;
const BUS_ADDRESS: usize = 100;
/// Larger than either answer.
const ANSWER_LEN: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub mbit_per_s: Option<u32>,
    /// It is a device on a bus. The speed of a veth or a bridge is only nominal.
    pub is_physical: bool,
}

impl Interface {
    pub fn with_address(ip: IpAddr) -> Option<Self> {
        let has_it = |it: &nix::ifaddrs::InterfaceAddress| {
            it.address.is_some_and(|address| {
                address.as_sockaddr_in().is_some_and(|it| it.ip() == ip)
                    || address.as_sockaddr_in6().is_some_and(|it| it.ip() == ip)
            })
        };
        let name = nix::ifaddrs::getifaddrs().ok()?.find(has_it)?.interface_name;
        let speed = ask(&name, GET_SETTINGS).map(|answer| {
            let half = |at: usize| u32::from(u16::from_ne_bytes([answer[at], answer[at + 1]]));
            half(SPEED_HIGH) << 16 | half(SPEED_LOW)
        });
        let mbit_per_s = speed.filter(|&it| ![0, u16::MAX.into(), u32::MAX].contains(&it));
        let bus = ask(&name, GET_DRIVER).map(|answer| answer[BUS_ADDRESS..][..4].to_vec());
        let is_physical = bus.is_some_and(|it| it[0] != 0 && it != b"N/A\0");
        Some(Self { name, mbit_per_s, is_physical })
    }
}

/// Asks as `ethtool` does. Sysfs would not do: it shows the interfaces of whichever network namespace
/// mounted it.
#[allow(unsafe_code)]
fn ask(interface: &str, command: u32) -> Option<[u8; ANSWER_LEN]> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    let mut answer = [0; ANSWER_LEN];
    answer[..4].copy_from_slice(&command.to_ne_bytes());
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    room.iter_mut().zip(interface.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    // SAFETY: the name ends with a zero, and both commands write less than `answer` holds.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &mut request) };
    (status == 0).then_some(answer)
}

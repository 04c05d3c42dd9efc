//! The invariant CRC, which ends every packet (annex A17.3.3). It covers the IP and UDP headers
//! with the fields that routers change set to ones, so those headers are rebuilt here.
//!
//! It also covers the IPv4 identification, which a UDP socket can neither set nor see. A socket
//! that is not connected and forbids fragments sends 0, or a segment's place in its batch. A
//! receiver works out which identification would give the CRC that it sees.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::packet::{BASE_HEADER, MAX_PACKET};

pub const LEN: usize = 4;

const UDP: u8 = 17;
const UDP_HEADER: usize = 8;
const POLYNOMIAL: u32 = 0xedb8_8320;
/// The bytes from the identification to the end of the UDP header.
const FROM_IDENTIFICATION: usize = 16 + UDP_HEADER;

/// The two ends of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    /// The sender.
    pub from: SocketAddr,
    /// The receiver.
    pub to: SocketAddr,
}

impl Flow {
    /// Stands in until the ends are known.
    pub const NONE: Self = {
        let nowhere = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);
        Self { from: nowhere, to: nowhere }
    };
}

/// The GID of an address. An IPv4 address is mapped into IPv6.
#[inline]
pub fn gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The CRC of a `packet`, which has at least its base header.
#[inline]
pub fn compute(flow: Flow, identification: u16, packet: &[u8]) -> u32 {
    let udp_len = (UDP_HEADER + packet.len() + LEN) as u16;
    // It opens with eight bytes of ones in place of InfiniBand's local route header.
    let mut head = [0xff; 8 + 40 + UDP_HEADER + BASE_HEADER];
    let mut at = 8;
    let mut put = |bytes: &[u8]| {
        head[at..at + bytes.len()].copy_from_slice(bytes);
        at += bytes.len();
    };
    match (flow.from.ip(), flow.to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            put(&[0x45, 0xff]);
            put(&(20 + udp_len).to_be_bytes());
            put(&identification.to_be_bytes());
            put(&[0x40, 0, 0xff, UDP, 0xff, 0xff]);
            put(&from.octets());
            put(&to.octets());
        }
        (from, to) => {
            put(&[0x6f, 0xff, 0xff, 0xff]);
            put(&udp_len.to_be_bytes());
            put(&[UDP, 0xff]);
            put(&gid(from).octets());
            put(&gid(to).octets());
        }
    }
    for field in [flow.from.port(), flow.to.port(), udp_len, 0xffff] {
        put(&field.to_be_bytes());
    }
    put(&packet[..4]);
    put(&[0xff]);
    put(&packet[5..BASE_HEADER]);
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&head[..at]);
    hasher.update(&packet[BASE_HEADER..]);
    hasher.finalize()
}

/// The packet in `datagram` and the identification that it was sent with, if there is any for which
/// its CRC is right. Over IPv6 that is 0.
#[inline]
pub fn verify(flow: Flow, datagram: &[u8]) -> Option<(&[u8], u16)> {
    let (packet, crc) = datagram.split_last_chunk::<LEN>()?;
    if !(BASE_HEADER..=MAX_PACKET).contains(&packet.len()) || !packet.len().is_multiple_of(4) {
        return None;
    }
    let difference = compute(flow, 0, packet) ^ u32::from_le_bytes(*crc);
    if difference == 0 || !flow.from.is_ipv4() {
        return (difference == 0).then_some((packet, 0));
    }
    // A CRC is linear, so the difference is the identification times x to the power of the number
    // of bits from there to the end.
    let undone = multiply(difference, UNDO[(FROM_IDENTIFICATION + packet.len()) / 4]);
    u16::try_from(undone).ok().map(|bytes| (packet, bytes.swap_bytes()))
}

/// x to the power of -32k at index k. As in the CRC itself, the highest bit is the lowest power.
static UNDO: [u32; (FROM_IDENTIFICATION + MAX_PACKET) / 4 + 1] = {
    let mut table = [0; (FROM_IDENTIFICATION + MAX_PACKET) / 4 + 1];
    let mut power = 1 << 31;
    let mut step = 0;
    while step < 32 * table.len() {
        if step % 32 == 0 {
            table[step / 32] = power;
        }
        power = if power >> 31 == 1 { (power ^ POLYNOMIAL) << 1 | 1 } else { power << 1 };
        step += 1;
    }
    table
};

#[inline]
fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= right & (left >> bit & 1).wrapping_neg();
        right = right >> 1 ^ POLYNOMIAL & (right & 1).wrapping_neg();
    }
    product
}

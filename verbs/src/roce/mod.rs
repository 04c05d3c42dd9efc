//! RoCEv2 on a UDP socket: a device for [`Reliable`] that needs no driver and no privilege.
//!
//! `packet` and `icrc` are the wire format. `machine` is the protocol, made of a `requester` and a
//! `responder` for each peer. `device` gives it a socket and a clock, and on request passes its
//! packets through `faults` and `capture`.

mod batch;
mod capture;
mod device;
mod faults;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod icrc;
mod machine;
mod memory;
mod pace;
mod packet;
mod requester;
mod responder;
mod socket;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv6Addr};

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Result, Settings, Transport};

use self::device::SoftRoce;
use crate::Reliable;
use crate::rc::device::Device;

/// The UDP port that RoCE NICs send to.
pub(crate) const PORT: u16 = 4791;

/// The provider of `rank`, which its peers reach at `addresses`. It has a device for each.
pub fn provider(
    rank: Rank,
    addresses: impl Into<Addresses>,
    settings: &Settings,
) -> Result<Reliable> {
    let addresses = addresses.into();
    let settings = settings.clone();
    Reliable::new(Transport::SoftRoce, rank, settings.max_read, move || {
        let open = |ip| -> Result<Box<dyn Device>> {
            let mut settings = settings.clone();
            // Two devices cannot write one capture.
            if let Some(path) = settings.soft_roce.pcap.as_mut().filter(|_| ip != addresses.main) {
                path.set_extension("ipv6.pcap");
            }
            Ok(Box::new(SoftRoce::open(rank, ip, &settings)?))
        };
        Ok((addresses.iter().map(open).collect::<Result<_>>()?, Vec::new()))
    })
}

fn gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// Panics unless `bytes`, taken both as a datagram and as a packet, are refused or read soundly.
#[cfg(feature = "fuzz")]
pub fn check_packet(bytes: &[u8]) -> bool {
    let end = (std::net::Ipv4Addr::LOCALHOST, PORT).into();
    let flow = icrc::Flow { from: end, to: end };
    if let Some((packet, identification)) = icrc::verify(flow, bytes) {
        assert!(bytes.ends_with(&icrc::compute(flow, identification, packet).to_le_bytes()));
    }
    packet::check(bytes)
}

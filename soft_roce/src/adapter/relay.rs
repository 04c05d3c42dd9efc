//! Which process of this host a packet is for, and the wrapping in which one passes it to another.

use std::net::{Ipv6Addr, SocketAddr};

use crate::cm::mad::{Mad, Message};
use crate::icrc::{self, Flow, gid};
use crate::packet::{Body, PORT, Packet, dest_qpn};
use crate::slot::Slot;

/// No packet begins so: its first byte would be a manufacturer's own opcode.
const MARK: [u8; 4] = *b"\xfftlr";

pub enum Recipient {
    Slot(Slot),
    /// Whoever has bound this address and port of connection management.
    Service(SocketAddr),
    /// It names none, so it may be refused by any.
    Unknown,
}

#[inline]
pub fn recipient(datagram: &[u8]) -> Recipient {
    match dest_qpn(datagram) {
        Some(1) => management_recipient(datagram),
        qpn => qpn.and_then(Slot::of_qpn).map(Recipient::Slot),
    }
    .unwrap_or(Recipient::Unknown)
}

fn management_recipient(datagram: &[u8]) -> Option<Recipient> {
    let (bytes, _) = datagram.split_last_chunk::<{ icrc::LEN }>()?;
    let Body::Datagram { payload, .. } = Packet::parse(bytes)?.body else { return None };
    let mad = Mad::parse(payload)?;
    match mad.message {
        Message::Request(request) => Some(Recipient::Service(request.destination)),
        _ => Slot::of_connection(mad.receiver_id).map(Recipient::Slot),
    }
}

/// A datagram with its flow, which the next socket would hide.
pub fn wrap(flow: Flow, datagram: &[u8]) -> Vec<u8> {
    let from = gid(flow.from.ip()).octets();
    let to = gid(flow.to.ip()).octets();
    [&MARK[..], &from, &flow.from.port().to_be_bytes(), &to, datagram].concat()
}

/// The inverse of [`wrap`].
#[inline]
pub fn unwrap(bytes: &[u8]) -> Option<(Flow, &[u8])> {
    let (from, rest) = bytes.strip_prefix(&MARK)?.split_first_chunk::<16>()?;
    let (port, rest) = rest.split_first_chunk()?;
    let (to, datagram) = rest.split_first_chunk::<16>()?;
    let from = SocketAddr::new(Ipv6Addr::from(*from).to_canonical(), u16::from_be_bytes(*port));
    let to = SocketAddr::new(Ipv6Addr::from(*to).to_canonical(), PORT);
    Some((Flow { from, to }, datagram))
}

//! The unreliable datagram service: one packet a message, and no acknowledgement (9.8.3).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{IpNumber, Ipv4Header, Ipv6Header};

use super::send_queue::SendQueue;
use super::shared::{Config, Shared, Step, Stop};
use super::work::{Opcode, Operation, Sender, Status, Violation, WorkCompletion};
use crate::batch::Batch;
use crate::icrc::{Flow, gid};
use crate::packet::{Body, HOPS, Packet, Psn};

/// The bytes at the start of a receive that hold the global route header.
pub const GRH_LEN: usize = 40;

const UDP_HEADER: usize = 8;
/// A work request's key with this bit stands for the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

/// Adds to `batch` the oldest work requests, as long as they go to one queue pair.
pub fn transmit(
    qp: &Config,
    queue: &mut SendQueue,
    psn: &mut Psn,
    shared: &mut Shared,
    batch: &mut Batch,
) -> Step<Stop> {
    let mut receiver = None;
    while let Some(posted) = queue.get(queue.start()) {
        let blame = |violation: Violation| violation.blame(Some(queue.start()));
        let Operation::Datagram { ref to, immediate } = posted.request.operation else {
            let rule = "a datagram queue pair can only send";
            return Err(blame(Violation::new(Status::LocalOperation, rule)));
        };
        if *receiver.get_or_insert((to.flow, to.qpn)) != (to.flow, to.qpn) {
            return Ok(Stop::BatchFull);
        }
        posted.check(qp, &shared.memory, qp.attributes.mtu).map_err(blame)?;
        let payload = posted.gather(qp, &shared.memory, 0, posted.len).map_err(blame)?;
        let qkey = if to.qkey & OWN_QKEY == 0 { to.qkey } else { qp.attributes.qkey };
        let body = Body::Datagram { qkey, source_qpn: qp.qpn, immediate, payload: &[] };
        let packet =
            Packet { solicited: posted.request.solicited, ..Packet::new(to.qpn, *psn, body) };
        batch.flow = to.flow;
        if !batch.push_with(&packet, &payload) {
            return Ok(Stop::BatchFull);
        }
        drop(payload);
        *psn = *psn + 1;
        queue.complete(qp, shared, Status::Success);
    }
    Ok(Stop::Done)
}

/// Delivers a packet, which came in a UDP datagram of `udp_len` bytes.
pub fn receive(
    qp: &Config,
    shared: &mut Shared,
    flow: Flow,
    udp_len: usize,
    packet: &Packet,
) -> Step {
    let Body::Datagram { qkey, source_qpn, immediate, payload } = packet.body else {
        shared.drop_packet(qp.qpn, "it is a datagram queue pair, and the sender's is not");
        return Ok(());
    };
    if qkey != qp.attributes.qkey {
        shared.drop_packet(qp.qpn, "the datagram's Q_Key is not the queue pair's");
        return Ok(());
    }
    let Some(request) = shared.take_receive(qp) else {
        shared.counters.not_ready += 1;
        shared.drop_packet(qp.qpn, "no receive was posted for the datagram");
        return Ok(());
    };
    let filled = (shared.fill_receive(qp, &request, GRH_LEN, payload))
        .and_then(|()| shared.fill_receive(qp, &request, 0, &grh(flow, udp_len)));
    if let Err(mut violation) = filled {
        shared.fail_receive(qp, request.id, violation.status);
        violation.rule += "; a datagram's receive begins with 40 bytes for the route header";
        return Err(violation.blame(None));
    }
    let entry = WorkCompletion {
        len: GRH_LEN + payload.len(),
        immediate,
        sender: Some(Sender { qpn: source_qpn, is_ipv4: flow.from.is_ipv4() }),
        solicited: packet.solicited,
        ..WorkCompletion::new(request.id, qp.qpn, Opcode::Receive, Status::Success)
    };
    shared.complete_receive(qp, entry);
    Ok(())
}

/// What a receive holds in place of the route header: the IPv6 header, or the IPv4 one in its last
/// 20 bytes (A17.4.5.2). A socket shows neither, so it is rebuilt.
fn grh(flow: Flow, udp_len: usize) -> [u8; GRH_LEN] {
    let payload_length = (UDP_HEADER + udp_len) as u16;
    let (IpAddr::V4(from), IpAddr::V4(to)) = (flow.from.ip(), flow.to.ip()) else {
        let header = Ipv6Header {
            payload_length,
            next_header: IpNumber::UDP,
            hop_limit: HOPS,
            source: gid(flow.from.ip()).octets(),
            destination: gid(flow.to.ip()).octets(),
            ..Default::default()
        };
        return header.to_bytes();
    };
    let mut header = Ipv4Header {
        total_len: Ipv4Header::MIN_LEN_U16 + payload_length,
        dont_fragment: true,
        time_to_live: HOPS,
        protocol: IpNumber::UDP,
        source: from.octets(),
        destination: to.octets(),
        ..Default::default()
    };
    header.header_checksum = header.calc_header_checksum();
    let mut grh = [0; GRH_LEN];
    grh[GRH_LEN - Ipv4Header::MIN_LEN..].copy_from_slice(&header.to_bytes());
    grh
}

/// The source and the destination in a receive's route header, if it is one.
pub fn grh_addresses(grh: &[u8; GRH_LEN]) -> Option<(IpAddr, IpAddr)> {
    if let Ok((header, _)) = Ipv6Header::from_slice(grh) {
        return Some((
            Ipv6Addr::from(header.source).into(),
            Ipv6Addr::from(header.destination).into(),
        ));
    }
    let (header, _) = Ipv4Header::from_slice(&grh[GRH_LEN - Ipv4Header::MIN_LEN..]).ok()?;
    Some((Ipv4Addr::from(header.source).into(), Ipv4Addr::from(header.destination).into()))
}

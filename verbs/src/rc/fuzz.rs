//! Fuzz targets for a peer's address, its news of rails and its frames, and their seeds.

use std::sync::Arc;

use tensorlane_tensor::BufferMut;
use tensorlane_transport::{Event, Proofs, Provider, Read, Region, Segment, Span};

use super::address::{Address, RailNews, RailSignal};
use super::channel::{Channel, Kind};
use super::device::RemoteKey;
use super::path::Fabric;
use super::regions::{Control, RemoteRegion};
use super::simulator::{Destination, Network, Pair};

const PROOFS: Proofs = Proofs { ours: [0; 32], theirs: [0; 32] };
/// Each takes a file descriptor.
const MAX_READS: usize = 15;

/// A frame's immediate data, or `None` for news of a rail; its bytes; and a span to read next.
type Record<'a> = (Option<u32>, &'a [u8], (u64, usize, usize));

/// `bytes` are records. Says whether the connection took them all.
pub fn check_control(mut bytes: &[u8]) -> bool {
    let network = Network::new(0);
    let mut pair = Pair::connected(&network);
    for token in 0..MAX_READS {
        let Ok((record, rest)) = postcard::take_from_bytes::<Record<'_>>(bytes) else { break };
        let (immediate, body, (region, offset, len)) = record;
        match immediate {
            Some(immediate) => network.lock().forge(0, immediate, body),
            None => pair.ends[0].handle_signal(1, body),
        }
        pair.run_until_quiet();
        if pair.events[0].iter().any(|it| matches!(it.0, Event::Failed { .. })) {
            return false;
        }
        let destination = Arc::new(Region::new(4096).unwrap());
        pair.ends[0].register(&destination).unwrap();
        let segments = [Segment { from: Span { region, offset, len }, at: 0 }].into();
        let into = BufferMut::owning(Destination(destination));
        let _ = pair.ends[0].read(1, Read { token, into, segments });
        pair.run_until_quiet();
        bytes = rest;
    }
    bytes.is_empty()
}

/// Regions that are exposed, read and retired, between messages; and a rail that goes down.
pub fn control_seeds() -> Vec<Vec<u8>> {
    let mut channel = Channel::new(8, 24);
    channel.handle_move();
    let mut frame = |kind: Kind, body: &[u8], span| {
        let record: Record<'_> = (Some(channel.immediate(kind, body.len())), body, span);
        channel.note_posted(kind);
        postcard::to_stdvec(&record).unwrap()
    };
    let keys = vec![Some(RemoteKey { address: 1 << 40, rkey: 5 })];
    let expose = Control::Expose(3, RemoteRegion { len: 1 << 20, keys }).emit();
    let down = RailSignal { rail: 0, attempt: 1, news: RailNews::Down(Some("it failed".into())) };
    let records = [
        frame(Kind::Control, &expose, (3, 0, 0)),
        frame(Kind::Message, b"an offer", (3, 1 << 20, 100)),
        frame(Kind::Control, &Control::Retire(3).emit(), (3, 0, 8)),
        frame(Kind::Acknowledgement, &[], (3, 64, 1)),
        postcard::to_stdvec::<Record<'_>>(&(None, &down.emit(), (3, 0, 8))).unwrap(),
    ];
    (1..=records.len()).map(|count| records[..count].concat()).collect()
}

/// A provider's own address, with a port on each kind of fabric in turn, and then on all.
pub fn address_seeds() -> Vec<Vec<u8>> {
    let opened = Network::new(0).provider(1, &[true], 1).open(0, PROOFS);
    let Address { proof, receives, ports } = Address::parse(&opened.unwrap()).unwrap();
    let infiniband = Fabric::InfiniBand { lid: 7, needs_grh: true, name: 9 };
    let fabrics = [infiniband, Fabric::RoceV1, Fabric::RoceV2, Fabric::SoftRoce { port: 5000 }];
    let ports = fabrics.map(|fabric| {
        let mut port = ports[0].clone();
        port.paths[0].fabric = fabric;
        port
    });
    let lists = ports.chunks(1).chain([&ports[..]]);
    lists.map(|ports| Address { proof, receives, ports: ports.into() }.emit()).collect()
}

/// Reads `bytes` as a peer's address, and begins to connect to it. Says whether they parse.
pub fn check_address(bytes: &[u8]) -> bool {
    let mut provider = Network::new(0).provider(0, &[true, false], 2);
    provider.open(1, PROOFS).unwrap();
    let _ = provider.connect(1, bytes);
    assert!(provider.describe(1).iter().all(|line| !line.is_empty()));
    Address::parse(bytes).is_ok()
}

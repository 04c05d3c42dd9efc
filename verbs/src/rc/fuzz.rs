//! Fuzz targets for a peer's address and for the frames that it sends, and their seeds.

use std::sync::Arc;

use tensorlane_tensor::BufferMut;
use tensorlane_transport::{MAX_MESSAGE, Proofs, Provider, Read, Region, Segment, Span};

use super::address::Address;
use super::credits::Kind;
use super::device::RemoteKey;
use super::mock::{Destination, connected};
use super::path::{Fabric, pair};
use super::regions::{Control, RemoteRegion};

/// `bytes` are frames, each followed by a span to read. Says whether the connection took them all.
pub fn check_control(mut bytes: &[u8]) -> bool {
    let mut provider = connected(false);
    let mut regions = 0;
    while let Ok(((immediate, body, (region, offset, len)), rest)) =
        postcard::take_from_bytes(bytes)
    {
        let Some(Ok(_)) = provider.connections.get_mut(&1).map(|it| it.receive(immediate, body))
        else {
            return false;
        };
        let destination = Arc::new(Region::new(4096).unwrap());
        provider.register(&destination).unwrap();
        let segments = [Segment { from: Span { region, offset, len }, at: 0 }].into();
        let into = BufferMut::owning(Destination(destination));
        let _ = provider.read(1, Read { token: 0, into, segments });
        while provider.poll(&mut [0; MAX_MESSAGE]).is_some() {}
        // Each region takes a file descriptor, so their number is limited.
        regions += 1;
        bytes = if regions < 15 { rest } else { &[] };
    }
    bytes.is_empty()
}

/// Regions that are exposed, read and retired, between messages.
pub fn control_seeds() -> Vec<Vec<u8>> {
    let frame = |kind: Kind, body: &[u8], (region, offset, len): (u64, usize, usize)| {
        let immediate = (kind as u32) << 8;
        postcard::to_stdvec(&(immediate, body, (region, offset, len))).unwrap()
    };
    let control = |it: Control, span| frame(Kind::Control, &it.emit(), span);
    let region = RemoteRegion { len: 1 << 20, keys: vec![RemoteKey { address: 1 << 40, rkey: 5 }] };
    let frames = [
        control(Control::Expose(3, region), (3, 0, 4096)),
        frame(Kind::Message, b"an offer", (3, 64, 100)),
        frame(Kind::Credits, &[], (3, (1 << 20) - 1, 1)),
        control(Control::Retire(3), (3, 0, 8)),
    ];
    (1..=frames.len()).map(|count| frames[..count].concat()).collect()
}

/// A provider's own address, with a rail on each kind of fabric in turn, and then on all.
pub fn address_seeds() -> Vec<Vec<u8>> {
    let opened = connected(false).open(2, Proofs { ours: [1; 32], theirs: [2; 32] });
    let Address { proof, qps } = Address::parse(&opened.unwrap()).unwrap();
    let infiniband = Fabric::InfiniBand { lid: 7, needs_grh: true, name: 9 };
    let fabrics = [infiniband, Fabric::RoceV1, Fabric::RoceV2, Fabric::SoftRoce { port: 5000 }];
    let rails = fabrics.map(|fabric| {
        let mut address = qps[0];
        address.path.fabric = fabric;
        address
    });
    let lists = rails.chunks(1).chain([&rails[..]]);
    lists.map(|qps| Address { proof, qps: qps.into() }.emit()).collect()
}

/// Reads `bytes` as a peer's address, and pairs its ports with themselves. Says whether they parse.
pub fn check_address(bytes: &[u8]) -> bool {
    let Ok(Address { qps, .. }) = Address::parse(bytes) else { return false };
    let paths = Vec::from_iter(qps.iter().map(|it| it.path));
    assert!(
        paths.iter().all(|it| !it.to_string().is_empty())
            && pair(&paths, &paths).len() <= paths.len()
    );
    true
}

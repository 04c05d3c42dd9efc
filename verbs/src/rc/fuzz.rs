//! A connection whose peer sends any frames at all.

use std::sync::Arc;

use tensorlane_tensor::BufferMut;

use super::double::{Destination, connected};
use crate::{MAX_MESSAGE, Provider, Read, Region, Segment, Span};

/// `bytes` are frames, each followed by a span to read. Says whether the connection took them all.
pub fn check(mut bytes: &[u8]) -> bool {
    let mut provider = connected(false);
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
        // Each region takes a descriptor.
        bytes = if provider.hardware.regions.len() < 16 { rest } else { &[] };
    }
    true
}

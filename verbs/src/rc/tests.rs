//! What the protocol does when a device misbehaves in a way that rxe never does.

use tensorlane_tensor::BufferMut;
use tensorlane_transport::{Segment, Span};

use super::device::RemoteKey;
use super::mock::{Destination, connected};
use super::regions::{Control, RemoteRegion};
use super::*;

#[test]
fn a_queue_pair_that_cannot_be_stopped_keeps_its_destinations_and_revokes_nothing() {
    let mut provider = connected(true);
    let message = &mut [0; MAX_MESSAGE];
    let region = Arc::new(Region::new(4096).unwrap());
    provider.register(&region).unwrap();
    let expose = Control::Expose(9, RemoteRegion { len: 8, keys: vec![RemoteKey::default()] });
    let connection = provider.connections.get_mut(&1).unwrap();
    connection.receive((Kind::Control as u32) << 8, &expose.emit()).unwrap();
    let segments = [Segment { from: Span { region: 9, offset: 0, len: 8 }, at: 0 }].into();
    let into = BufferMut::owning(Destination(region.clone()));
    assert!(provider.read(1, Read { token: 0, into, segments }).is_ok());
    provider.disconnect(1);

    let events: Vec<_> = std::iter::from_fn(|| provider.poll(message)).collect();
    assert!(matches!(&events[..], [Event::Read { into, result: Err(_), .. }] if into.is_empty()));
    drop((events, provider));
    assert_eq!(Arc::strong_count(&region), 2, "the destination was freed");
}

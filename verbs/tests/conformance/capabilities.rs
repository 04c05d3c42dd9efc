//! Each provider does what its capabilities and its registrar say.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;

use tensorlane_tensor::BufferMut;
use tensorlane_transport::{DeviceMemory, Event, MAX_MESSAGE, Payload, Region};

use crate::ANY_SIZE;
use crate::harness::*;

/// Host memory that poses as a GPU's, which a NIC reaches by its address alone.
struct MockGpuMemory(Arc<Region>);

impl DeviceMemory for MockGpuMemory {
    fn extent(&self) -> (u64, usize) {
        self.0.extent()
    }

    fn dmabuf(&self) -> Option<OwnedFd> {
        None
    }
}

/// An address at which nothing is mapped, so no NIC can register it.
struct Unmapped;

impl DeviceMemory for Unmapped {
    fn extent(&self) -> (u64, usize) {
        (4096, 4096)
    }

    fn dmabuf(&self) -> Option<OwnedFd> {
        None
    }
}

pub fn reads_into_unregistered_memory_only_if_it_says_so(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let is_able = b.provider.capabilities().reads_into_unregistered;
    for len in [100, 3 << 20] {
        let (source, span) = offer(&mut a, &mut b, len);
        let into = BufferMut::adopt(vec![0u8; len]);
        assert!(into.place().is_none());
        assert!(b.provider.read(0, read_of(5, into, span)).is_ok());
        a.drain();
        // Only the reader's own `poll` may write there.
        let is_untouched = b.provider.destination(0, 5).map(|it| it.iter().all(|&byte| byte == 0));
        assert_eq!(is_untouched, is_able.then_some(true));
        until([&mut a, &mut b], |[_, b]| !b.reads.is_empty());
        let (_, into, result) = b.reads.pop_front().unwrap();
        assert_eq!((result.is_ok(), *into == *source), (is_able, is_able), "{result:?}");
    }
}

pub fn serves_private_memory_only_if_it_says_so(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let source = a.register(Region::adopt(BufferMut::adopt(random_bytes(1, 5001))));
    let region = source.place().unwrap().region;
    if !a.provider.capabilities().serves_private_memory {
        return assert!(a.provider.expose(1, region).is_err());
    }
    let span = expose(&mut a, &mut b, region, 5001);
    let read = read_of(0, b.buffer(5001), span);
    assert_eq!(*complete(&mut a, &mut b, read).0, *source);
}

pub fn maps_a_peers_memory_only_if_it_says_so(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let is_able = b.provider.capabilities().maps_peer_memory;
    let (source, span) = offer(&mut a, &mut b, 4096);
    assert_eq!(b.provider.peek(0, span).is_some(), is_able);
    // SAFETY: the source is not written again.
    let view = unsafe { b.provider.view(0, span) }.map(Result::unwrap);
    assert_eq!(view.as_deref(), is_able.then_some(&*source));
}

pub fn reaches_gpu_memory_if_it_says_so(make: Make) {
    const LEN: usize = 5001;
    let (mut a, mut b) = pair(make, ANY_SIZE);
    if !a.provider.capabilities().reaches_gpu {
        return;
    }
    let on_gpu = |node: &mut Node, bytes: Vec<u8>| {
        let backing = Arc::new(Region::adopt(BufferMut::adopt(bytes)));
        let region = Arc::new(Region::on_device(MockGpuMemory(backing.clone())));
        node.provider.register(&region).unwrap();
        (region, backing)
    };
    let (source, _) = on_gpu(&mut a, random_bytes(1, LEN));
    let (destination, backing) = on_gpu(&mut b, vec![0; LEN]);
    let span = expose(&mut a, &mut b, source.id(), LEN);
    let read = read_of(0, BufferMut::owning(WholeRegion(destination)), span);
    assert_eq!(complete(&mut a, &mut b, read).1, Ok(()));
    let mut landed = Vec::new();
    backing.asked_for(0..LEN).append_to(&mut landed);
    assert_eq!(landed, random_bytes(1, LEN));
}

pub fn eager_payloads_arrive_up_to_the_limit(make: Make) {
    for max_read in [ANY_SIZE, 100] {
        let (mut a, mut b) = pair(make, max_read);
        let limit = a.provider.capabilities().eager_limit;
        for len in [limit, limit + 1] {
            let payload = random_bytes(len, len);
            until([&mut a], |[a]| {
                a.provider.send_with_payload(
                    1,
                    b"offer",
                    Payload { bytes: &payload, is_needed: false },
                )
            });
            let mut message = [0; MAX_MESSAGE];
            until([&mut a], |_| {
                matches!(b.provider.poll(&mut message), Some(Event::Message { .. }))
            });
            assert_eq!(b.provider.eager_payload(), if len <= limit { &payload[..] } else { &[] });
        }
    }
}

/// Each memory region keeps its region alive, so the region's count of references shows when one is
/// made and when it is deregistered.
pub fn a_pinned_region_is_registered_once_and_until_its_last_pin(make: Make) {
    let mut a = Node::new(make, 0, ANY_SIZE);
    a.provider.open_devices();
    let registrar = a.provider.registrar();
    assert_eq!(registrar.is_some(), a.provider.has_rdma_device());
    let Some(registrar) = registrar else { return };
    let region = Arc::new(Region::adopt(BufferMut::adopt(random_bytes(1, 1 << 20))));
    let memory_regions = || Arc::strong_count(&region) - 1;
    let (first, second) = thread::scope(|scope| {
        let other = scope.spawn(|| registrar.pin(&region));
        (registrar.pin(&region), other.join().unwrap())
    });
    let pinned = memory_regions();
    assert!(pinned > 0);

    let mut b = Node::new(make, 1, ANY_SIZE);
    connect(&mut a, &mut b);
    a.provider.register(&region).unwrap();
    assert_eq!(memory_regions(), pinned);
    let span = expose(&mut a, &mut b, region.id(), 1 << 20);
    let read = read_of(0, b.buffer(span.len), span);
    assert!(*complete(&mut a, &mut b, read).0 == random_bytes(1, 1 << 20));
    a.provider.deregister(region.id());
    drop(first);
    assert_eq!(memory_regions(), pinned);
    thread::spawn(move || drop(second)).join().unwrap();
    assert_eq!(memory_regions(), 0);

    // Two pins made as many memory regions as one `register` does, and a later pin shares those.
    a.provider.register(&region).unwrap();
    assert_eq!(memory_regions(), pinned);
    let last = registrar.pin(&region);
    drop(a);
    assert_eq!(memory_regions(), pinned);
    drop(last);
    let _too_late = registrar.pin(&region);
    assert_eq!(memory_regions(), 0);
}

pub fn a_failed_pin_is_reported_by_register(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let Some(registrar) = a.provider.registrar() else { return };
    let region = Arc::new(Region::on_device(Unmapped));
    let without_pin = a.provider.register(&region).unwrap_err();
    assert!(without_pin.to_string().contains("cannot register"), "{without_pin}");
    let _pinned = registrar.pin(&region);
    assert_eq!(a.provider.register(&region), Err(without_pin));
    let (source, span) = offer(&mut a, &mut b, 4096);
    let read = read_of(0, b.buffer(4096), span);
    assert_eq!(*complete(&mut a, &mut b, read).0, *source);
}

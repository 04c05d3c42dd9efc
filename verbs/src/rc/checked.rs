//! Checks our use of a device against the rules of verbs. It is compiled only for our own tests,
//! whose dev-dependencies turn on the feature `check-usage`.
//!
//! Software devices forgive an overfull queue or a request in the wrong state, and hardware does
//! not. A broken rule is a bug of ours, so it panics.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;

use tensorlane_base::{Rank, Result};

use super::device::{
    Completion, Device, Port, QpAttributes, QpInfo, ReadRequest, RemoteKey, SEND_DEPTH,
    STAGED_DEPTH, WrId,
};
use tensorlane_transport::{MAX_MESSAGE, MessageBuffer, Region};

struct Checked {
    inner: Box<dyn Device>,
    queues: BTreeMap<Rank, Queue>,
    /// The length of each registered region.
    regions: BTreeMap<u64, usize>,
}

#[derive(Default)]
struct Queue {
    /// The agreed `max_rd_atomic`, once the queue pair is ready to send.
    reads: Option<usize>,
    carries_messages: bool,
    /// A work request holds its place until its own or a later completion has been polled.
    posted: VecDeque<(WrId, Work)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Inline,
    Staged,
    Read { region: u64 },
}

/// Puts the checks in front of each device.
pub fn wrap(devices: Vec<Box<dyn Device>>) -> Vec<Box<dyn Device>> {
    devices.into_iter().map(|device| Box::new(Checked::new(device)) as _).collect()
}

impl Checked {
    fn new(inner: Box<dyn Device>) -> Self {
        Self { inner, queues: BTreeMap::new(), regions: BTreeMap::new() }
    }

    fn queue(&mut self, peer: Rank) -> &mut Queue {
        self.queues.get_mut(&peer).expect("the queue pair does not exist")
    }
}

impl Queue {
    fn post(&mut self, wr_id: WrId, work: Work) {
        let max_reads = self.reads.expect("the queue pair is not ready to send");
        self.posted.push_back((wr_id, work));
        let within = |limit: usize, what: &str, counts: fn(Work) -> bool| {
            let mut held = self.posted.iter().skip_while(|(_, work)| !counts(*work));
            let count = held.clone().filter(|(_, work)| counts(*work)).count();
            assert!(count <= limit, "more than {limit} {what} are outstanding");
            count < limit || held.any(|(wr_id, _)| wr_id.signalled)
        };
        within(max_reads, "READs", |work| matches!(work, Work::Read { .. }));
        let drains = within(SEND_DEPTH, "SENDs", |work| !matches!(work, Work::Read { .. }))
            & within(STAGED_DEPTH, "staged SENDs", |work| work == Work::Staged);
        assert!(drains, "the send queue is full of unsignalled requests");
    }
}

impl Device for Checked {
    fn port(&self) -> &Port {
        self.inner.port()
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        assert!(!self.regions.contains_key(&region.id()), "the region is registered already");
        let key = self.inner.register(region)?;
        self.regions.insert(region.id(), region.extent().1);
        Ok(key)
    }

    fn deregister(&mut self, region: u64) {
        let mut posted = self.queues.values().flat_map(|queue| &queue.posted);
        assert!(posted.all(|it| it.1 != Work::Read { region }), "a READ may land in the region");
        self.regions.remove(&region).expect("the region is not registered");
        self.inner.deregister(region);
    }

    fn create(&mut self, peer: Rank) -> Result<QpInfo> {
        assert!(!self.queues.contains_key(&peer), "the queue pair exists already");
        self.inner.create(peer).inspect(|_| _ = self.queues.insert(peer, Queue::default()))
    }

    fn connect(&mut self, peer: Rank, attributes: &QpAttributes) -> Result<()> {
        let limits = self.port().limits;
        assert!(
            attributes.mtu <= limits.mtu && attributes.reads <= limits.reads,
            "the port cannot do that"
        );
        assert!(self.queue(peer).reads.is_none(), "the queue pair is connected already");
        self.inner
            .connect(peer, attributes)
            .inspect(|()| self.queue(peer).reads = Some(attributes.reads))
    }

    fn enable_messages(&mut self, peer: Rank) -> Result<()> {
        self.inner.enable_messages(peer).inspect(|()| self.queue(peer).carries_messages = true)
    }

    fn send(&mut self, peer: Rank, wr_id: WrId, immediate: u32, message: &[u8]) -> Result<()> {
        assert!(message.len() <= MAX_MESSAGE, "a SEND is longer than a receive");
        let work = if message.len() > self.port().inline { Work::Staged } else { Work::Inline };
        self.queue(peer).post(wr_id, work);
        assert!(self.queue(peer).carries_messages, "the queue pair is only for READs");
        self.inner.send(peer, wr_id, immediate, message)
    }

    unsafe fn read(&mut self, peer: Rank, chain: &[ReadRequest]) -> Result<()> {
        for &ReadRequest { wr_id, region, offset, len, .. } in chain {
            assert!(
                len <= self.port().limits.max_message,
                "a READ is longer than a message may be"
            );
            let fits = self.regions.get(&region).is_some_and(|&size| offset + len <= size);
            assert!(fits, "a READ lands outside registered memory");
            self.queue(peer).post(wr_id, Work::Read { region });
        }
        assert!(chain.last().is_some_and(|it| it.wr_id.signalled), "a chain ends unsignalled");
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.read(peer, chain) }
    }

    fn destroy(&mut self, peer: Rank) -> Result<()> {
        self.queues.remove(&peer).expect("the queue pair does not exist");
        self.inner.destroy(peer)
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        let (peer, completion) = self.inner.poll(message)?;
        if let (Completion::Done(id), Some(queue)) = (&completion, self.queues.get_mut(&peer)) {
            queue.posted.retain(|(wr_id, _)| wr_id.id > *id);
        }
        Some((peer, completion))
    }

    fn arm(&mut self) {
        self.inner.arm();
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.inner.wake_fds()
    }

    fn control_fd(&self) -> Option<RawFd> {
        self.inner.control_fd()
    }

    fn handle_control(&mut self) {
        self.inner.handle_control();
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.inner.counters()
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        let orderly = self.queues.is_empty() || std::thread::panicking();
        assert!(orderly, "the device is closed before its queue pairs");
    }
}

#[cfg(test)]
mod tests;

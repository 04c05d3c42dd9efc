//! Checks our use of a device against the rules of verbs. It is compiled only for our own tests,
//! whose dev-dependencies turn on the feature `check-usage`.
//!
//! Software devices forgive an overfull queue or a request in the wrong state, and hardware does
//! not. A broken rule is a bug of ours, so it panics.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv6Addr;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

use tensorlane_base::Result;
use tensorlane_transport::{Region, Registrar};

use super::device::{
    Completion, Device, MAX_FRAME, OWN_READS, Port, QpInfo, RailEnd, RailId, ReadRequest,
    RemoteKey, SEND_DEPTH, STAGING, SendRequest, Step, WrId,
};

struct Checked {
    inner: Box<dyn Device>,
    rails: BTreeMap<RailId, Rail>,
    /// The length of each registered region.
    regions: BTreeMap<u64, usize>,
}

#[derive(Default)]
struct Rail {
    /// The agreed limit on a READ, once it has been connected.
    max_message: Option<usize>,
    is_enabled: bool,
    has_staging: bool,
    /// By queue pair. A work request holds its place until its own or a later completion has been
    /// polled.
    posted: Vec<VecDeque<(WrId, Work)>>,
}

#[derive(Clone, PartialEq)]
enum Work {
    /// With its part of the staging ring, which is empty if it is inline.
    Send(Range<usize>),
    Read {
        region: u64,
    },
}

/// Puts the checks in front of each device.
pub fn wrap(devices: Vec<Box<dyn Device>>) -> Vec<Box<dyn Device>> {
    devices.into_iter().map(|device| Box::new(Checked::new(device)) as _).collect()
}

fn count_reads(posted: &VecDeque<(WrId, Work)>) -> usize {
    posted.iter().filter(|(_, work)| matches!(work, Work::Read { .. })).count()
}

impl Checked {
    fn new(inner: Box<dyn Device>) -> Self {
        Self { inner, rails: BTreeMap::new(), regions: BTreeMap::new() }
    }

    fn rail(&mut self, id: RailId) -> &mut Rail {
        self.rails.get_mut(&id).expect("the rail does not exist")
    }

    fn queue(&mut self, id: RailId, lane: usize) -> &mut VecDeque<(WrId, Work)> {
        assert!(self.rail(id).is_enabled, "the queue pair is not ready to send");
        &mut self.rail(id).posted[lane]
    }
}

impl Device for Checked {
    fn port(&self) -> &Port {
        self.inner.port()
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.inner.registrar()
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        assert!(!self.regions.contains_key(&region.id()), "the region is registered already");
        let key = self.inner.register(region)?;
        self.regions.insert(region.id(), region.extent().1);
        Ok(key)
    }

    fn deregister(&mut self, region: u64) {
        let mut posted = self.rails.values().flat_map(|rail| rail.posted.iter().flatten());
        assert!(posted.all(|it| it.1 != Work::Read { region }), "a READ may land in the region");
        self.regions.remove(&region).expect("the region is not registered");
        self.inner.deregister(region);
    }

    fn create(&mut self, id: RailId, count: usize, gid: Ipv6Addr) -> Step<RailEnd> {
        assert!(count <= self.port().queue_pairs, "the port cannot do that");
        let rail = Rail { posted: vec![VecDeque::new(); count], ..Rail::default() };
        assert!(self.rails.insert(id, rail).is_none(), "the rail exists already");
        self.inner.create(id, count, gid)
    }

    fn connect(&mut self, id: RailId, remote: &RailEnd) -> Step<Vec<QpInfo>> {
        let earlier = self.rail(id).max_message.replace(remote.limits.max_message);
        assert!(earlier.is_none(), "the rail is connected already");
        self.inner.connect(id, remote)
    }

    fn enable(&mut self, id: RailId) -> Result<()> {
        assert!(self.rail(id).max_message.is_some(), "the rail is not connected");
        self.inner.enable(id).inspect(|()| self.rail(id).is_enabled = true)
    }

    fn reserve_receives(&mut self, id: RailId) -> Result<()> {
        self.queue(id, 0);
        self.inner.reserve_receives(id)
    }

    fn reserve_staging(&mut self, id: RailId) -> Result<()> {
        assert!(!self.rail(id).has_staging, "a staging ring is replaced");
        self.inner.reserve_staging(id).inspect(|()| self.rail(id).has_staging = true)
    }

    fn send(&mut self, id: RailId, request: SendRequest<'_>) -> Result<()> {
        let len = request.parts[0].len() + request.parts[1].len();
        assert!(len <= MAX_FRAME, "a SEND is longer than a receive");
        assert!(
            request.staged_at.is_some() || len <= self.port().inline,
            "it is too long to inline"
        );
        assert!(self.rail(id).has_staging, "the rail is only for READs");
        let staged = request.staged_at.map_or(0..0, |start| start..start + len);
        let posted = self.queue(id, 0);
        let overlaps = |(_, work): &(WrId, Work)| matches!(work, Work::Send(it) if it.start < staged.end && staged.start < it.end);
        assert!(
            staged.end <= STAGING && !posted.iter().any(overlaps),
            "a staged SEND is overwritten"
        );
        posted.push_back((request.wr_id, Work::Send(staged)));
        let sends = posted.len() - count_reads(posted);
        assert!(sends <= SEND_DEPTH, "more than {SEND_DEPTH} SENDs are outstanding");
        let drains = sends < SEND_DEPTH || posted.iter().any(|(wr_id, _)| wr_id.signalled);
        assert!(drains, "the send queue is full of unsignalled requests");
        self.inner.send(id, request)
    }

    unsafe fn read(&mut self, id: RailId, lane: usize, chain: &[ReadRequest]) -> Result<()> {
        for &ReadRequest { wr_id, region, offset, len, .. } in chain {
            self.queue(id, lane).push_back((wr_id, Work::Read { region }));
            assert!(
                Some(len) <= self.rail(id).max_message,
                "a READ is longer than a message may be"
            );
            let fits = self.regions.get(&region).is_some_and(|&size| offset + len <= size);
            assert!(fits, "a READ lands outside registered memory");
        }
        assert!(chain.last().is_some_and(|it| it.wr_id.signalled), "a chain ends unsignalled");
        let Port { read_depth, shared_reads, .. } = *self.port();
        assert!(
            count_reads(self.queue(id, lane)) <= read_depth,
            "more than {read_depth} READs are posted"
        );
        let queues = self.rails.values().flat_map(|rail| &rail.posted);
        let shared: usize = queues.map(|it| count_reads(it).saturating_sub(OWN_READS)).sum();
        assert!(shared <= shared_reads, "the completion queue could overflow");
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.read(id, lane, chain) }
    }

    fn destroy(&mut self, id: RailId) -> Result<()> {
        self.rails.remove(&id).expect("the rail does not exist");
        self.inner.destroy(id)
    }

    fn poll(&mut self) -> Option<Completion> {
        let completion = self.inner.poll()?;
        if let Completion::Done { rail, lane, id } = completion
            && let Some(rail) = self.rails.get_mut(&rail)
        {
            rail.posted[lane].retain(|(wr_id, _)| wr_id.id > id);
        }
        Some(completion)
    }

    fn received(&self) -> &[u8] {
        self.inner.received()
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

    fn is_dead(&mut self) -> bool {
        self.inner.is_dead()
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
        let orderly = self.rails.is_empty() || std::thread::panicking();
        assert!(orderly, "the device is closed before its queue pairs");
    }
}

#[cfg(test)]
mod tests;

//! Devices on a fabric that exists only in memory, for tests and the fuzzer. Work requests are carried
//! out when they are polled for, late and a few at a time, and a failed READ leaves garbage.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use tensorlane_base::{Rank, Result, Settings, Transport, ensure, error};
use tensorlane_tensor::{Memory, Place};
use tensorlane_transport::{Capabilities, Region};

use crate::rc::device::{
    Completion, Device, Limits, Port, QpInfo, READ_DEPTH, RailEnd, RailId, ReadRequest, RemoteKey,
    SendRequest, Step, WrId,
};
use crate::rc::path::{Fabric, Path};
use crate::rc::{Opened, Profile, Reliable};

/// Rails that are not joined to each other. Port `n` of each rank is on rail `n`.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

pub struct State {
    rng: Rng,
    /// A bit for each rail that carries nothing.
    pub down: u32,
    /// The rank to which long packets do not get, on any rail.
    pub short_only: Option<Rank>,
    /// A bit for each rail that carries probes and messages, but no longer READ.
    pub sick: u32,
    /// The rails are joined, and this is the port of each rank that has no link.
    pub joined_but: Option<[usize; 2]>,
    /// Destroying a queue pair fails.
    pub is_stuck: bool,
    /// By QPN.
    qps: BTreeMap<u32, QueuePair>,
    last_qpn: u32,
    /// By rank and rail.
    ports: BTreeMap<(Rank, usize), PortState>,
}

#[derive(Default)]
struct PortState {
    is_dead: bool,
    regions: BTreeMap<u64, Arc<Region>>,
    /// Each with the bytes that it has received.
    completions: VecDeque<(Completion, Vec<u8>)>,
}

struct QueuePair {
    port: (Rank, usize),
    rail: RailId,
    lane: usize,
    remote: u32,
    has_failed: bool,
    posted: VecDeque<(WrId, Work)>,
}

enum Work {
    Send(u32, Vec<u8>),
    Read(ReadRequest),
}

struct Sim {
    network: Network,
    place: (Rank, usize),
    port: Port,
    rails: BTreeMap<RailId, Vec<QpInfo>>,
    received: Vec<u8>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        let state = State {
            rng,
            down: 0,
            short_only: None,
            sick: 0,
            joined_but: None,
            is_stuck: false,
            qps: BTreeMap::new(),
            last_qpn: 0,
            ports: BTreeMap::new(),
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// A rank's port on `rail`.
    pub fn device(
        &self,
        rank: Rank,
        rail: usize,
        is_near: bool,
        queue_pairs: usize,
    ) -> Box<dyn Device> {
        let gid = Ipv4Addr::new(10, rail as u8, 0, rank as u8).to_ipv6_mapped();
        let port = Port {
            name: format!("sim{rail}"),
            paths: vec![Path { fabric: Fabric::RoceV2, gid }],
            is_near,
            why_not_gpu: None,
            queue_pairs,
            receives: 8 + 16 * (rank % 2),
            inline: 64,
            read_depth: READ_DEPTH,
            shared_reads: 300,
        };
        let network = self.clone();
        let place = (rank, rail);
        Box::new(Sim { network, place, port, rails: BTreeMap::new(), received: Vec::new() })
    }

    /// A rank's provider, with a port for each of `nearness`.
    pub fn provider(&self, rank: Rank, nearness: &[bool], queue_pairs: usize) -> Reliable {
        let network = self.clone();
        let nearness = nearness.to_vec();
        let open = move || {
            let device = |(rail, &is_near)| network.device(rank, rail, is_near, queue_pairs);
            Ok(Opened {
                devices: nearness.iter().enumerate().map(device).collect(),
                ..Opened::default()
            })
        };
        let capabilities = Capabilities::NIC;
        let profile = Profile { transport: Transport::Verbs, capabilities, is_hardware: false };
        Reliable::new(profile, rank, &Settings::default(), open).expect("it needs few descriptors")
    }
}

impl State {
    #[cfg(test)]
    pub fn queue_pairs(&self) -> usize {
        self.qps.len()
    }

    /// Whether a port has any memory registered.
    #[cfg(test)]
    pub fn is_in_use(&mut self, rank: Rank, rail: usize) -> bool {
        !self.port((rank, rail)).regions.is_empty()
    }

    /// Puts some queue pair in the error state, as a reset of it does.
    #[cfg(test)]
    pub fn fail_any(&mut self) {
        let qpn = self.rng.choice(self.qps.keys()).copied();
        qpn.into_iter().for_each(|qpn| self.fail(qpn));
    }

    /// Tells a rank that its port on `rail` has lost its link.
    #[cfg(test)]
    pub fn report_down(&mut self, rank: Rank, rail: usize) {
        self.port((rank, rail)).completions.push_back((Completion::PortDown, Vec::new()));
    }

    /// Has a rank's device on `rail` fail for good.
    #[cfg(test)]
    pub fn kill(&mut self, rank: Rank, rail: usize) {
        self.port((rank, rail)).is_dead = true;
        let on_it = self.qps.iter().filter(|(_, qp)| qp.port == (rank, rail));
        Vec::from_iter(on_it.map(|(&qpn, _)| qpn)).into_iter().for_each(|qpn| self.fail(qpn));
    }

    /// Has a frame arrive at `rank` that its peer never sent.
    #[cfg(feature = "fuzz")]
    pub fn forge(&mut self, rank: Rank, immediate: u32, bytes: &[u8]) {
        if let Some(&QueuePair { port, rail, .. }) = self.qps.values().find(|it| it.port.0 == rank)
        {
            let arrival = Completion::Message { rail, immediate };
            self.port(port).completions.push_back((arrival, bytes.into()));
        }
    }

    fn port(&mut self, place: (Rank, usize)) -> &mut PortState {
        self.ports.entry(place).or_default()
    }

    fn fail(&mut self, qpn: u32) {
        let Some(qp) = self.qps.get_mut(&qpn).filter(|it| !it.has_failed) else { return };
        qp.has_failed = true;
        let error = error!(Unavailable, "retry counter exceeded");
        let failure = Completion::Failed { rail: qp.rail, error, is_fatal: false };
        let place = qp.port;
        for (_, work) in std::mem::take(&mut qp.posted) {
            if let Work::Read(read) = work {
                self.land(place, read, &vec![0xee; read.len]);
            }
        }
        self.port(place).completions.push_back((failure, Vec::new()));
    }

    fn land(&mut self, place: (Rank, usize), read: ReadRequest, bytes: &[u8]) {
        let into = self.port(place).regions[&read.region].bytes();
        assert!(read.offset + bytes.len() <= into.len());
        // SAFETY: the range is in the region, and whoever posted the READ has given it up.
        unsafe {
            into.cast().add(read.offset).copy_from(NonNull::from(bytes).cast::<u8>(), bytes.len())
        };
    }

    /// Whether the oldest work request of `qp` gets through to the port `far`.
    fn carries(&self, qp: &QueuePair, far: (Rank, usize)) -> bool {
        let (rank, rail) = qp.port;
        let is_joined = match self.joined_but {
            Some(lost) => lost[rank] != rail && lost[far.0] != far.1,
            None => rail == far.1,
        };
        let read_len = match qp.posted.front() {
            Some((_, Work::Read(read))) => read.len,
            _ => 0,
        };
        let is_too_long = (self.short_only == Some(rank) && read_len > 512)
            || (self.sick >> rail & 1 == 1 && read_len > 1024);
        is_joined && self.down >> rail & 1 == 0 && !is_too_long
    }

    /// Carries out the oldest work request of a queue pair, or retries it.
    fn advance(&mut self, qpn: u32) {
        let QueuePair { port: place, rail, lane, remote, .. } = self.qps[&qpn];
        let far = self.qps.get(&remote).filter(|it| it.remote == qpn && !it.has_failed);
        let far = far.filter(|it| self.carries(&self.qps[&qpn], it.port));
        let Some((far_place, far_rail)) = far.map(|it| (it.port, it.rail)) else {
            return if self.rng.u8(..40) == 0 {
                self.fail(qpn)
            };
        };
        let next = self.qps.get_mut(&qpn).and_then(|it| it.posted.pop_front());
        let Some((wr_id, work)) = next else { return };
        match work {
            Work::Send(immediate, bytes) => {
                let arrival = Completion::Message { rail: far_rail, immediate };
                self.port(far_place).completions.push_back((arrival, bytes));
            }
            Work::Read(read) => {
                let mut bytes = Vec::new();
                let start = read.from.address as usize;
                let region = self.port(far_place).regions.get(&read.from.rkey.into());
                let region =
                    region.filter(|it| it.bytes().len().checked_sub(read.len) >= Some(start));
                let Some(region) = region else { return self.fail(qpn) };
                region.asked_for(start..start + read.len).append_to(&mut bytes);
                self.land(place, read, &bytes);
            }
        }
        let done = (Completion::Done { rail, lane, id: wr_id.id }, Vec::new());
        self.port(place).completions.extend(wr_id.signalled.then_some(done));
    }
}

impl Sim {
    fn post(&self, rail: RailId, lane: usize, wr_id: WrId, work: Work) {
        let mut state = self.network.lock();
        if let Some(qp) =
            state.qps.get_mut(&self.rails[&rail][lane].qpn).filter(|it| !it.has_failed)
        {
            qp.posted.push_back((wr_id, work));
        }
    }
}

impl Device for Sim {
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        ensure!(!self.is_dead(), Unavailable, "the device has failed");
        self.network.lock().port(self.place).regions.insert(region.id(), region.clone());
        Ok(RemoteKey { address: 0, rkey: region.id() as u32 })
    }

    fn deregister(&mut self, region: u64) {
        self.network.lock().port(self.place).regions.remove(&region);
    }

    fn create(&mut self, rail: RailId, count: usize, _: Ipv6Addr) -> Step<RailEnd> {
        if self.is_dead() {
            return Step::Done(Err(error!(Unavailable, "the device has failed")));
        }
        let mut state = self.network.lock();
        let create = |lane| {
            state.last_qpn += 1;
            let qpn = state.last_qpn;
            let posted = VecDeque::new();
            let qp =
                QueuePair { port: self.place, rail, lane, remote: 0, has_failed: false, posted };
            state.qps.insert(qpn, qp);
            QpInfo { qpn, psn: 0, ece: None }
        };
        let qps = Vec::from_iter((0..count).map(create));
        self.rails.insert(rail, qps.clone());
        let limits = Limits { mtu: 1024, max_message: 1 << 20, reads: 16 };
        let end = RailEnd { path: self.port.paths[0], limits, qps };
        Step::Slow(Box::new(|| Ok(end)))
    }

    fn connect(&mut self, rail: RailId, remote: &RailEnd) -> Step<Vec<QpInfo>> {
        let mut state = self.network.lock();
        let qps = self.rails[&rail].clone();
        for (ours, theirs) in qps.iter().zip(&remote.qps) {
            state.qps.entry(ours.qpn).and_modify(|qp| qp.remote = theirs.qpn);
        }
        let is_resolved = state.down >> self.place.1 & 1 == 0 || state.rng.bool();
        Step::Slow(Box::new(move || {
            ensure!(is_resolved, Unavailable, "cannot find a route");
            Ok(qps)
        }))
    }

    fn enable(&mut self, _: RailId) -> Result<()> {
        Ok(())
    }

    fn reserve_receives(&mut self, _: RailId) -> Result<()> {
        Ok(())
    }

    fn reserve_staging(&mut self, _: RailId) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, rail: RailId, request: SendRequest<'_>) -> Result<()> {
        self.post(rail, 0, request.wr_id, Work::Send(request.immediate, request.parts.concat()));
        Ok(())
    }

    unsafe fn read(&mut self, rail: RailId, lane: usize, chain: &[ReadRequest]) -> Result<()> {
        chain.iter().for_each(|&read| self.post(rail, lane, read.wr_id, Work::Read(read)));
        Ok(())
    }

    fn destroy(&mut self, rail: RailId) -> Result<()> {
        let mut state = self.network.lock();
        for QpInfo { qpn, .. } in self.rails.remove(&rail).unwrap_or_default() {
            state.fail(qpn);
            state.qps.remove(&qpn);
        }
        state.port(self.place).completions.push_back((Completion::Destroyed(rail), Vec::new()));
        ensure!(!state.is_stuck, Unavailable, "the firmware is stuck");
        Ok(())
    }

    fn poll(&mut self) -> Option<Completion> {
        let mut state = self.network.lock();
        let qps = self.rails.values().flatten();
        let busy = Vec::from_iter(qps.filter(|it| !state.qps[&it.qpn].posted.is_empty()));
        let has_work = !busy.is_empty();
        if let Some(qp) = state.rng.choice(busy) {
            (0..state.rng.u8(..4)).for_each(|_| state.advance(qp.qpn));
        }
        let Some((completion, bytes)) = state.port(self.place).completions.pop_front() else {
            return has_work.then_some(Completion::Busy);
        };
        self.received = bytes;
        Some(completion)
    }

    fn received(&self) -> &[u8] {
        &self.received
    }

    fn arm(&mut self) {}

    fn is_dead(&mut self) -> bool {
        self.network.lock().port(self.place).is_dead
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

/// A whole region, as the destination of a read.
pub struct Destination(pub Arc<Region>);

// SAFETY: no other buffer is made from the region.
unsafe impl Memory for Destination {
    fn bytes(&self) -> NonNull<[u8]> {
        self.0.bytes()
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn place(&self) -> Option<Place> {
        Some(Place { region: self.0.id(), offset: 0 })
    }
}

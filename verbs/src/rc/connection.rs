//! A connection to one peer: connecting its queue pairs, probing them, using them and ending them.
//!
//! Each pair of ports that can reach each other is a rail, and each rail is probed with a READ. The
//! first working rail in order is the primary, which carries the messages. Reads are striped over
//! all working rails.

use foldhash::HashSet;
use tensorlane_base::{Error, Rank, Result, bail, error};
use tensorlane_transport::{Event, Proofs, Read, ended, not_registered};

use super::address::{Address, QpAddress};
use super::credits::{Credits, Kind};
use super::device::{Completion, Limits, QpAttributes, ReadRequest};
use super::path::{Path, pair};
use super::rail::{Rail, RailState, Work};
use super::reads::Reads;
use super::regions::{Control, RemoteRegion, RemoteRegions};
use super::shared::{PROBE_LEN, Shared};

enum Stage {
    /// Our queue pairs, each with the index of its device, wait for the peer's address.
    Opened(Vec<(usize, QpAddress)>),
    /// The queue pairs are connected, and no primary rail has been chosen yet.
    Probing,
    Ready {
        primary: usize,
    },
    /// The queue pairs are destroyed, and their last completions are being collected. With no
    /// error, the caller asked for this and wants no more messages.
    Ending {
        error: Option<Error>,
        was_ready: bool,
    },
}

pub struct Connection {
    peer: Rank,
    stage: Stage,
    proofs: Proofs,
    rails: Vec<Rail>,
    /// The error of each rail that failed before it had worked.
    failures: Vec<String>,
    /// A queue pair could not be destroyed, so it may still read and write memory.
    has_stuck_qp: bool,
    credits: Credits,
    /// Our regions whose keys the peer has, and deregistered ones that it has yet to be told of.
    exposed: HashSet<u64>,
    retired: Vec<u64>,
    remote_regions: RemoteRegions,
    reads: Reads,
}

impl Connection {
    /// Makes a queue pair on each device that can, and gives their address.
    pub fn open(shared: &mut Shared, peer: Rank, proofs: Proofs) -> Result<(Self, Vec<u8>)> {
        let mut qps = Vec::new();
        let mut first_error = None;
        for index in 0..shared.devices.all().len() {
            let probe_key = shared.devices.probe_key(index);
            let device = shared.devices.get(index);
            let path = device.port().path;
            let mut limits = device.port().limits;
            limits.max_message = limits.max_message.min(shared.max_read);
            match device.create(peer) {
                Ok(qp) => qps.push((index, QpAddress { path, limits, qp, probe_key })),
                Err(error) => _ = first_error.get_or_insert(error.context(&device.port().name)),
            }
        }
        if let Some(error) = first_error.filter(|_| qps.is_empty()) {
            return Err(error);
        }
        let address = Address { proof: proofs.ours, qps: qps.iter().map(|it| it.1).collect() };
        let connection = Self {
            peer,
            stage: Stage::Opened(qps),
            proofs,
            rails: Vec::new(),
            failures: Vec::new(),
            has_stuck_qp: false,
            credits: Credits::default(),
            exposed: HashSet::default(),
            retired: Vec::new(),
            remote_regions: RemoteRegions::default(),
            reads: Reads::default(),
        };
        Ok((connection, address.emit()))
    }

    /// Pairs our ports with those in the peer's `address`, and connects a queue pair for each rail.
    pub fn connect(&mut self, shared: &mut Shared, address: &[u8]) -> Result<()> {
        let Stage::Opened(ours) = &self.stage else { bail!(Internal, "it sent a second address") };
        let Address { proof, qps: theirs } = Address::parse(address)?;
        self.proofs.check(&proof)?;
        let local: Vec<_> = ours.iter().map(|(_, qp)| qp.path).collect();
        let remote: Vec<_> = theirs.iter().map(|qp| qp.path).collect();
        let pairs = match shared.rank < self.peer {
            true => pair(&local, &remote),
            false => pair(&remote, &local).into_iter().map(|(j, i)| (i, j)).collect(),
        };
        if pairs.is_empty() {
            let list =
                |paths: &[Path]| Vec::from_iter(paths.iter().map(Path::to_string)).join(", ");
            let local = list(&local);
            let remote = list(&remote);
            let rank = shared.rank;
            let peer = self.peer;
            bail!(
                Unavailable,
                "rank {rank} ({local}) and rank {peer} ({remote}) are on no common network; choose \
                 other ports or GIDs with the TENSORLANE_RDMA_ settings"
            );
        }
        for (i, &(device, _)) in ours.iter().enumerate() {
            if pairs.iter().all(|pair| pair.0 != i) {
                // This queue pair was never connected, so it is harmless if it cannot be destroyed.
                let _ = shared.devices.get(device).destroy(self.peer);
            }
        }
        let rail = |(i, j): (usize, usize)| {
            let (device, QpAddress { limits: local, .. }) = ours[i];
            let mut remote = theirs[j];
            remote.limits = Limits {
                mtu: local.mtu.min(remote.limits.mtu),
                max_message: local.max_message.min(remote.limits.max_message),
                reads: local.reads.min(remote.limits.reads),
                receives: remote.limits.receives,
            };
            Rail::new(device, remote)
        };
        self.rails = pairs.into_iter().map(rail).collect();
        self.stage = Stage::Probing;
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            let QpAddress { path, qp, limits, .. } = rail.remote;
            let attributes =
                QpAttributes { path, remote: qp, mtu: limits.mtu, reads: limits.reads };
            if let Err(error) = shared.devices.get(rail.device).connect(self.peer, &attributes) {
                self.handle_failure(shared, index, error)?;
            }
        }
        Ok(())
    }

    /// Probes every rail with a full-size packet, since a switch may drop only those. The peer must
    /// have connected its end, or the packet would be dropped and cost a timeout.
    pub fn probe_rails(&mut self, shared: &mut Shared) -> Result<()> {
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if rail.state == RailState::Untried
                && rail.can_read()
                && let Err(error) = self.probe(shared, index, rail.remote.limits.mtu)
            {
                self.handle_failure(shared, index, error)?;
            }
        }
        Ok(())
    }

    /// Reads the peer's probe buffer. Success shows that the rail works, and that every earlier
    /// work request on it has arrived.
    fn probe(&mut self, shared: &mut Shared, index: usize, len: usize) -> Result<()> {
        let rail = &mut self.rails[index];
        let request = ReadRequest {
            wr_id: rail.record(Work::Probe, true),
            from: rail.remote.probe_key,
            region: shared.devices.probe_buffer(),
            offset: PROBE_LEN,
            len: len.min(PROBE_LEN).min(rail.remote.limits.max_message),
        };
        shared.counters.reads += 1;
        // SAFETY: only probes write to the probe buffer, nothing here reads it, and it stays
        // registered for as long as the device is open.
        #[allow(unsafe_code)]
        unsafe {
            shared.devices.get(rail.device).read(self.peer, &[request])
        }
    }

    /// Makes the connection ready once the first rail that has not failed is known to work.
    fn choose_primary(&mut self, shared: &mut Shared) -> Result<()> {
        let Stage::Probing = &self.stage else { return Ok(()) };
        let primary = self.rails.iter().position(Rail::is_alive);
        let primary = primary.ok_or_else(|| error!(Unavailable, "{}", self.failures.join("; ")))?;
        let rail = &self.rails[primary];
        if rail.state == RailState::Working {
            let device = shared.devices.get(rail.device);
            device.enable_messages(self.peer)?;
            self.credits = Credits::new(device.port().limits.receives, rail.remote.limits.receives);
            self.stage = Stage::Ready { primary };
            shared.events.push_back(Event::Connected { peer: self.peer });
        }
        Ok(())
    }

    /// Posts a SEND. Says false, having sent nothing, if there is no credit or no room for it.
    #[inline]
    pub fn send(&mut self, shared: &mut Shared, kind: Kind, body: &[u8]) -> Result<bool> {
        let Stage::Ready { primary } = self.stage else { return Ok(false) };
        let rail = &mut self.rails[primary];
        let device = shared.devices.get(rail.device);
        let staged = body.len() > device.port().inline;
        if !self.credits.allow(kind) || !rail.can_send(staged) {
            return Ok(false);
        }
        let immediate = self.credits.spend(kind);
        let wr_id = rail.record(Work::Send { staged }, shared.closing);
        shared.counters.sends += 1;
        shared.counters.credit_sends += u64::from(kind == Kind::Credits);
        device.send(self.peer, wr_id, immediate, body).map(|()| true)
    }

    /// Handles a received SEND, and says whether its body is a message for the caller.
    #[inline]
    pub fn receive(&mut self, immediate: u32, body: &[u8]) -> Result<bool> {
        let kind = self.credits.receive(immediate)?;
        if kind == Kind::Control {
            self.remote_regions.handle_control(body, self.rails.len())?;
        }
        Ok(kind == Kind::Message)
    }

    /// Sends the peer the keys of a registered region. Says false if there is no room to send.
    pub fn expose(&mut self, shared: &mut Shared, id: u64) -> Result<bool> {
        let region = shared.devices.region(id).ok_or_else(|| not_registered(id))?;
        let keys = self.rails.iter().map(|rail| region.keys[rail.device]).collect();
        let control = Control::Expose(id, RemoteRegion { len: region.len, keys });
        let sent = self.send(shared, Kind::Control, &control.emit())?;
        self.exposed.extend(sent.then_some(id));
        Ok(sent)
    }

    /// Tells the peer to forget a deregistered region, if it knows it, as soon as there is room.
    pub fn retire(&mut self, shared: &mut Shared, region: u64) -> Result<()> {
        self.retired.extend(self.exposed.take(&region));
        self.advance(shared)
    }

    pub fn has_room_to_read(&self) -> bool {
        self.reads.has_room()
    }

    /// Queues a batch for [`advance`](Self::advance) to post. On a connection that is ending it
    /// waits with the others, so that it fails after the last messages and with the connection's
    /// error.
    #[inline]
    pub fn queue_read(&mut self, shared: &mut Shared, read: Read) {
        match self.stage {
            Stage::Ready { .. } => self.reads.add(shared, &self.remote_regions, read),
            Stage::Ending { .. } => self.reads.add_late(read),
            Stage::Opened(_) | Stage::Probing => shared.complete(read, Err(ended())),
        }
    }

    /// Posts whatever has been waiting for room: retirements, credits and READs.
    #[inline]
    pub fn advance(&mut self, shared: &mut Shared) -> Result<()> {
        let Stage::Ready { primary } = self.stage else { return Ok(()) };
        while let Some(&region) = self.retired.last()
            && self.send(shared, Kind::Control, &Control::Retire(region).emit())?
        {
            self.retired.pop();
        }
        if self.credits.must_be_returned() {
            self.send(shared, Kind::Credits, &[])?;
        }
        self.reads.post(shared, self.peer, &mut self.rails, &self.remote_regions)?;
        // Only a signalled request behind them can show that unsignalled SENDs have been flushed.
        let rail = &self.rails[primary];
        if shared.closing && rail.ends_unsignalled() && rail.can_read() {
            self.probe(shared, primary, 8)?;
        }
        Ok(())
    }

    /// Handles a completion from `device`, and says whether `body` holds a message for the caller.
    /// After an error the connection must be ended.
    #[inline]
    pub fn handle(
        &mut self,
        shared: &mut Shared,
        device: usize,
        completion: Completion,
        body: &[u8],
    ) -> Result<bool> {
        let Some(index) = self.rails.iter().position(|rail| rail.device == device) else {
            return Ok(false);
        };
        match completion {
            Completion::Message { immediate, len } => {
                let wanted = !matches!(self.stage, Stage::Ending { error: None, .. });
                return Ok(wanted && self.receive(immediate, &body[..len])?);
            }
            Completion::Done(id) => {
                while let Some(work) = self.rails[index].pop_completed(id) {
                    match work {
                        Work::Send { .. } => {}
                        Work::Read { batch, len } => {
                            self.reads.handle_completion(shared, batch, len)
                        }
                        Work::Probe if self.rails[index].state == RailState::Untried => {
                            self.rails[index].state = RailState::Working;
                            self.choose_primary(shared)?;
                        }
                        Work::Probe => {}
                    }
                }
            }
            Completion::Failed(error) => self.handle_failure(shared, index, error)?,
            Completion::Destroyed => self.rails[index].state = RailState::Gone,
            Completion::Busy => {}
        }
        Ok(false)
    }

    /// A rail that has never worked is left out. If an established rail fails, so does the
    /// connection.
    #[cold]
    fn handle_failure(&mut self, shared: &mut Shared, index: usize, error: Error) -> Result<()> {
        let rail = &self.rails[index];
        let port = shared.devices.name(rail.device);
        let error = error.context(format_args!("from {port} to {}", rail.remote.path));
        match rail.state {
            RailState::Draining | RailState::Gone => return Ok(()),
            RailState::Working => return Err(error),
            RailState::Untried => self.destroy_rail(shared, index),
        }
        self.failures.push(error.to_string());
        self.choose_primary(shared)
    }

    fn destroy_rail(&mut self, shared: &mut Shared, index: usize) {
        let rail = &mut self.rails[index];
        if rail.is_alive() {
            rail.state = RailState::Draining;
            self.has_stuck_qp |= shared.devices.get(rail.device).destroy(self.peer).is_err();
        }
    }

    /// Destroys every queue pair. `error` is what to report once their messages are delivered.
    #[cold]
    pub fn end(&mut self, shared: &mut Shared, error: Option<Error>) {
        let was_ready = match &mut self.stage {
            Stage::Ending { error: first, .. } => {
                // The first error stands, unless the caller now disconnects and so wants none.
                first.take_if(|_| error.is_none());
                return;
            }
            Stage::Opened(qps) => {
                qps.iter()
                    .for_each(|&(device, _)| _ = shared.devices.get(device).destroy(self.peer));
                false
            }
            Stage::Probing => false,
            Stage::Ready { .. } => true,
        };
        (0..self.rails.len()).for_each(|index| self.destroy_rail(shared, index));
        self.stage = Stage::Ending { error, was_ready };
    }

    /// If the connection has ended and every rail has drained, queues its last events and says
    /// true.
    #[inline]
    pub fn try_finish(&mut self, shared: &mut Shared) -> bool {
        let Stage::Ending { error, was_ready } = &mut self.stage else { return false };
        if self.rails.iter().any(|rail| rail.state != RailState::Gone) {
            return false;
        }
        let peer = self.peer;
        let error = error.take();
        let is_revoked = *was_ready && !self.has_stuck_qp;
        shared.events.extend(error.clone().map(|error| Event::Failed { peer, error }));
        self.reads.fail(shared, &error.unwrap_or_else(ended), self.has_stuck_qp);
        shared.events.extend(is_revoked.then_some(Event::Revoked { peer }));
        true
    }

    /// Ends the connection and fails its reads, without waiting for the rails to drain.
    pub fn abort(&mut self, shared: &mut Shared) {
        self.end(shared, None);
        self.reads.fail(shared, &ended(), self.has_stuck_qp);
    }

    pub fn is_flushed(&self) -> bool {
        !matches!(self.stage, Stage::Ready { primary } if self.rails[primary].has_sends())
    }

    /// A line for each rail, for reports.
    pub fn describe(&self, shared: &Shared) -> Vec<String> {
        let describe = |rail: &Rail| {
            let port = shared.devices.name(rail.device);
            let note = if rail.state == RailState::Untried { " (being tried)" } else { "" };
            format!("{port} to {}, MTU {}{note}", rail.remote.path, rail.remote.limits.mtu)
        };
        let failures = self.failures.iter().map(|why| format!("left out: {why}"));
        self.rails.iter().filter(|rail| rail.is_alive()).map(describe).chain(failures).collect()
    }

    /// The errors of the rails that are left out, or `None` while some are still being probed.
    pub fn rail_failures(&self) -> Option<Vec<String>> {
        self.rails
            .iter()
            .all(|rail| rail.state != RailState::Untried)
            .then(|| self.failures.clone())
    }
}

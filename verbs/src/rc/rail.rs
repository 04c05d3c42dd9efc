//! A pair of ports, and the attempts to keep queue pairs working between them.
//!
//! ```text
//! lower rank                          higher rank
//!   create      ── Offer ──────────▶    create, connect
//!   connect     ◀─ Answer ──────────
//!   probe       ── Ready ──────────▶    probe
//!               ◀─ Works ──────────
//! ```
//!
//! Creating and connecting are tasks, which run with no lock held. A probe is a READ of a full packet
//! on each queue pair, since a switch may drop only those, and in only one direction. Either end can
//! say `Down` at any time.
#![allow(unsafe_code)]

use std::net::Ipv6Addr;
use std::time::Duration;

use tensorlane_base::{Error, Rank, Result, bail, ensure};
use tensorlane_transport::Event;

use super::address::{RailNews, RailSignal, Remote};
use super::device::{Limits, RailEnd, RailId, ReadRequest, Step};
use super::devices::PROBE_LEN;
use super::lane::{Lane, Work};
use super::path::Path;
use super::shared::{Progress, Shared};

/// The queue pairs of one attempt.
pub struct QueuePairs {
    pub id: RailId,
    pub device: usize,
    /// One for each, once they are connected.
    pub lanes: Vec<Lane>,
    /// The device has heard of the id.
    pub is_created: bool,
    local: Option<RailEnd>,
    /// With limits that both ends can meet, once ours are known.
    remote: Option<Remote>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// A task is getting them ready for this address.
    Creating(Ipv6Addr),
    AwaitingAnswer,
    Connecting,
    AwaitingReady,
    /// So many probes have yet to complete.
    Probing(usize),
    AwaitingWorks,
    Working,
}

pub struct Rail {
    pub peer: Rank,
    /// Its place in the plan.
    pub index: usize,
    /// The index of our device, and of the peer's.
    pub device: usize,
    pub remote_port: usize,
    pub tier: usize,
    /// The local and the remote addresses to try, and which pair was tried last.
    pub paths: Vec<[Path; 2]>,
    pub path: usize,
    pub queue_pairs: usize,
    pub attempt: u32,
    pub qps: Option<QueuePairs>,
    pub history: History,
}

/// How a rail has fared, which decides when it is tried again and what is said of it.
#[derive(Default)]
pub struct History {
    /// The attempts that have failed since it last worked.
    pub failures: usize,
    /// Why it is not working, if it has failed.
    pub why: Option<String>,
    /// That was this limit of our process.
    pub limit: Option<Error>,
    pub has_worked: bool,
    /// How often in a row it has failed under load and then passed its first probe.
    pub relapses: usize,
    /// A probe has gone unanswered for long.
    pub was_slow: bool,
    /// The user has been told that it is not in use.
    pub is_reported: bool,
    /// The time until its next attempt, and the time that its probe has taken.
    pub pause: Duration,
    pub probing_for: Duration,
}

impl Rail {
    #[inline]
    pub fn is_working(&self) -> bool {
        self.qps.as_ref().is_some_and(|it| it.stage == Stage::Working)
    }

    /// Its queue pairs and their limits, if they work.
    #[inline]
    pub fn working(&mut self) -> Option<(&mut QueuePairs, Limits)> {
        let qps = self.qps.as_mut().filter(|it| it.stage == Stage::Working)?;
        let limits = qps.remote.as_ref()?.end.limits;
        Some((qps, limits))
    }

    pub fn is_probing(&self) -> bool {
        self.qps
            .as_ref()
            .is_some_and(|it| matches!(it.stage, Stage::Probing(_) | Stage::AwaitingWorks))
    }

    /// Our port and the peer's address, for errors and reports.
    pub fn name(&self, shared: &Shared) -> String {
        let remote = self.qps.as_ref().and_then(|it| it.remote.as_ref());
        let path = remote.map_or(self.paths[self.path][1], |it| it.end.path);
        format!("{} to {path}", shared.devices.name(self.device))
    }

    /// What has been agreed, for reports.
    pub fn terms(&self) -> Option<String> {
        let qps = self.qps.as_ref()?;
        let count = match self.queue_pairs {
            1 => String::new(),
            count => format!(", {count} queue pairs"),
        };
        Some(match (&qps.remote, qps.stage) {
            (Some(remote), Stage::Working) => format!(", MTU {}{count}", remote.end.limits.mtu),
            _ => " (being tried)".into(),
        })
    }

    pub fn signal(&self, shared: &mut Shared, news: RailNews) {
        let signal = RailSignal { rail: self.index, attempt: self.attempt, news };
        shared.events.push_back(Event::Signal { peer: self.peer, bytes: signal.emit() });
    }

    /// Begins an attempt at the address `gid`. The higher rank has the other's `offer` by now.
    pub fn begin(&mut self, shared: &mut Shared, gid: Ipv6Addr, offer: Option<Remote>) {
        let id = shared.new_rail_id(self.peer, self.index);
        self.history.probing_for = Duration::ZERO;
        self.qps = Some(QueuePairs {
            id,
            device: self.device,
            lanes: Vec::new(),
            is_created: false,
            local: None,
            remote: offer,
            stage: Stage::Creating(gid),
        });
        let step = match shared.devices.pin_all(self.device) {
            Some(pin) => Step::Slow(Box::new(|| Ok(Some(pin())))),
            None => Step::Done(Ok(None)),
        };
        shared.take_step(id, step, Progress::Pinned);
    }

    /// Goes on after a step. An error ends the attempt.
    pub fn handle_progress(&mut self, shared: &mut Shared, progress: Progress) -> Result<()> {
        let Some(qps) = &mut self.qps else { return Ok(()) };
        let probe_key = |shared: &Shared| shared.devices.probe_key(self.device);
        match (progress, qps.stage) {
            (Progress::Pinned(_pinned), Stage::Creating(gid)) => {
                shared.devices.activate(self.device)?;
                qps.is_created = true;
                let step = shared.devices.get(self.device).create(qps.id, self.queue_pairs, gid);
                shared.take_step(qps.id, step, Progress::Created);
            }
            (Progress::Created(mut end), _) => {
                end.limits.max_message = end.limits.max_message.min(shared.max_read);
                qps.local = Some(end.clone());
                if qps.remote.is_some() {
                    return qps.connect(shared);
                }
                qps.stage = Stage::AwaitingAnswer;
                let offer = Remote { end, probe_key: probe_key(shared) };
                self.signal(shared, RailNews::Offer(offer, self.paths[self.path][1].gid));
            }
            (Progress::Connected(infos), _) => {
                let device = shared.devices.get(self.device);
                device.enable(qps.id)?;
                qps.lanes = infos.iter().map(|_| Lane::new(device.port().read_depth)).collect();
                if shared.rank < self.peer {
                    qps.probe_all(shared)?;
                } else if let Some(local) = qps.local.take() {
                    qps.stage = Stage::AwaitingReady;
                    let end = RailEnd { qps: infos, ..local };
                    let answer = Remote { end, probe_key: probe_key(shared) };
                    self.signal(shared, RailNews::Answer(answer));
                }
            }
            (Progress::Pinned(_), _) => {}
        }
        Ok(())
    }

    /// Takes the peer's `Answer`, `Ready` or `Works`. An error ends the attempt.
    pub fn handle_news(&mut self, shared: &mut Shared, news: RailNews) -> Result<()> {
        let Some(qps) = &mut self.qps else { return Ok(()) };
        match (news, qps.stage) {
            (RailNews::Answer(remote), Stage::AwaitingAnswer) => {
                qps.remote = Some(remote);
                qps.connect(shared)
            }
            (RailNews::Ready, Stage::AwaitingReady) => qps.probe_all(shared),
            (RailNews::Works, Stage::AwaitingWorks) => {
                qps.stage = Stage::Working;
                Ok(())
            }
            _ => bail!(Internal, "it set up a rail out of turn"),
        }
    }

    /// Our probes have all passed.
    pub fn handle_probed(&mut self, shared: &mut Shared) {
        let Some(qps) = &mut self.qps else { return };
        let is_leader = shared.rank < self.peer;
        qps.stage = if is_leader { Stage::AwaitingWorks } else { Stage::Working };
        self.signal(shared, if is_leader { RailNews::Ready } else { RailNews::Works });
    }
}

impl QueuePairs {
    fn connect(&mut self, shared: &mut Shared) -> Result<()> {
        let (Some(local), Some(Remote { end, .. })) = (&self.local, &mut self.remote) else {
            return Ok(());
        };
        ensure!(end.qps.len() == local.qps.len(), Internal, "it miscounted a rail's queue pairs");
        let is_reachable = local.path.affinity(&end.path).is_some();
        ensure!(
            is_reachable,
            Unavailable,
            "its address is now {}, and ours {}",
            end.path,
            local.path
        );
        end.limits = Limits {
            mtu: local.limits.mtu.min(end.limits.mtu),
            max_message: local.limits.max_message.min(end.limits.max_message),
            reads: local.limits.reads.min(end.limits.reads),
        };
        self.stage = Stage::Connecting;
        let step = shared.devices.get(self.device).connect(self.id, end);
        shared.take_step(self.id, step, Progress::Connected);
        Ok(())
    }

    /// The peer must have connected its end, or the packets would be dropped and cost a timeout.
    fn probe_all(&mut self, shared: &mut Shared) -> Result<()> {
        self.stage = Stage::Probing(self.lanes.len());
        (0..self.lanes.len()).try_for_each(|lane| self.probe(shared, lane, PROBE_LEN))
    }

    /// Reads up to a packet of the peer's probe buffer. Success shows that the queue pair works, and
    /// that every earlier work request on it has arrived.
    pub fn probe(&mut self, shared: &mut Shared, lane: usize, len: usize) -> Result<()> {
        let Some(Remote { end, probe_key }) = &self.remote else { return Ok(()) };
        let spare = &mut shared.devices.spare_reads[self.device];
        let request = ReadRequest {
            wr_id: self.lanes[lane].record_read(Work::Probe, true, spare),
            from: *probe_key,
            region: shared.devices.probe_buffer(),
            offset: PROBE_LEN,
            len: len.min(end.limits.mtu).min(end.limits.max_message),
        };
        shared.counters.reads += 1;
        // SAFETY: only probes write to the probe buffer, nothing here reads it, and it stays
        // registered for as long as the device is open.
        unsafe { shared.devices.get(self.device).read(self.id, lane, &[request]) }
    }

    /// A probe has completed. Says whether it was the last of those that test a new rail.
    pub fn count_probe(&mut self) -> bool {
        let Stage::Probing(left @ 1..) = &mut self.stage else { return false };
        *left -= 1;
        *left == 0
    }
}

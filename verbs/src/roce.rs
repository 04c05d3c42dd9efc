//! The `soft-roce` provider: [`Reliable`] over the user-space device of `tensorlane_soft_roce`.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_base::settings::{Addresses, MAX_QUEUE_PAIRS};
use tensorlane_base::{Rank, Result, Settings, Transport, error};
use tensorlane_soft_roce::{self as soft, Outcome, Polled};
use tensorlane_transport::{Capabilities, Region, not_registered};

use crate::rc::device::{
    Completion, Device, Limits, MAX_FRAME, MAX_READS_IN_FLIGHT, Port, QpInfo, READ_DEPTH, RECEIVES,
    RailEnd, RailId, ReadRequest, RemoteKey, SendRequest, Step, WrId,
};
use crate::rc::path::{Fabric, Path};
use crate::rc::{Opened, Profile, Reliable};

const PROFILE: Profile = Profile {
    transport: Transport::SoftRoce,
    capabilities: Capabilities {
        reaches_gpu: false,
        polls_by_system_call: true,
        ..Capabilities::NIC
    },
    is_hardware: false,
};

/// The provider of `rank`, which its peers reach at `addresses`. It has a device for each.
pub fn provider(
    rank: Rank,
    addresses: impl Into<Addresses>,
    settings: &Settings,
) -> Result<Reliable> {
    let addresses = addresses.into();
    let kept = settings.clone();
    Reliable::new(PROFILE, rank, settings, move || {
        let open = |ip| -> Result<Box<dyn Device>> {
            let mut settings = kept.clone();
            // Each device needs a capture file of its own.
            if let Some(path) = settings.soft_roce.pcap.as_mut().filter(|_| ip != addresses.main) {
                path.set_extension("ipv6.pcap");
            }
            Ok(Box::new(SoftRoce::open(rank, ip, &settings)?))
        };
        let devices = addresses.iter().map(open).collect::<Result<_>>()?;
        Ok(Opened { devices, ..Opened::default() })
    })
}

/// Translates rails to QPNs and region ids to keys. A queue pair's context is its rail and its lane.
struct SoftRoce {
    device: soft::Device,
    port: Port,
    rails: HashMap<RailId, Vec<QpInfo>>,
    /// For each destroyed rail, how many of its queue pairs have yet to say so.
    draining: HashMap<RailId, usize>,
    keys: HashMap<u64, u32>,
    /// The last SEND that has arrived, and its length.
    inbox: Box<[u8]>,
    received: usize,
    /// Rails that were destroyed before they had a queue pair.
    empty: Vec<RailId>,
}

impl SoftRoce {
    fn open(rank: Rank, ip: IpAddr, settings: &Settings) -> Result<Self> {
        let device = soft::Device::open(rank, ip, MAX_FRAME, settings)?;
        let address = device.address();
        let path = Path { fabric: Fabric::SoftRoce { port: address.port() }, gid: soft::gid(ip) };
        let port = Port {
            name: format!("UDP {address}"),
            paths: vec![path],
            is_near: true,
            why_not_gpu: None,
            queue_pairs: settings.rdma.queue_pairs.unwrap_or(1),
            receives: soft::RECEIVES.min(*RECEIVES.end()),
            inline: MAX_FRAME,
            read_depth: READ_DEPTH,
            shared_reads: usize::MAX,
        };
        Ok(Self {
            device,
            port,
            rails: HashMap::default(),
            draining: HashMap::default(),
            keys: HashMap::default(),
            inbox: vec![0; MAX_FRAME].into(),
            received: 0,
            empty: Vec::new(),
        })
    }

    #[inline]
    fn qpn(&self, rail: RailId, lane: usize) -> Result<u32> {
        let qp = self.rails.get(&rail).and_then(|qps| qps.get(lane));
        qp.map(|it| it.qpn).ok_or_else(|| error!(Internal, "there is no queue pair"))
    }

    fn create_all(&mut self, rail: RailId, count: usize) -> Result<RailEnd> {
        let qps = self.rails.entry(rail).or_default();
        for lane in 0..count {
            let soft::NewQp { qpn, psn } = self.device.create_qp(rail * MAX_QUEUE_PAIRS + lane)?;
            qps.push(QpInfo { qpn, psn, ece: None });
        }
        let limits = Limits {
            mtu: self.device.mtu(),
            max_message: soft::MAX_READ,
            reads: MAX_READS_IN_FLIGHT.min(soft::MAX_READS_IN_FLIGHT),
        };
        Ok(RailEnd { path: self.port.paths[0], limits, qps: qps.clone() })
    }

    fn connect_all(&mut self, rail: RailId, remote: &RailEnd) -> Result<Vec<QpInfo>> {
        let Path { fabric, gid } = remote.path;
        for (lane, qp) in remote.qps.iter().enumerate() {
            let translated = soft::Peer {
                gid,
                udp_port: if let Fabric::SoftRoce { port } = fabric { Some(port) } else { None },
                dest_qpn: qp.qpn,
                rq_psn: qp.psn,
                mtu: remote.limits.mtu,
                max_reads: remote.limits.reads,
            };
            self.device.connect_qp(self.qpn(rail, lane)?, &translated)?;
        }
        Ok(self.rails.get(&rail).cloned().unwrap_or_default())
    }

    /// Says whether that was the last of the rail's queue pairs.
    #[cold]
    fn note_destroyed(&mut self, rail: RailId) -> bool {
        let left = self.draining.remove(&rail).unwrap_or(1) - 1;
        self.draining.extend((left > 0).then_some((rail, left)));
        left == 0
    }
}

#[inline]
fn soft_wr_id(WrId { id, signalled }: WrId) -> soft::WrId {
    soft::WrId { id, signalled }
}

impl Device for SoftRoce {
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        // SAFETY: a region's bytes are initialised, and valid on any thread while it lives.
        let key = unsafe { self.device.register(region.bytes(), region.clone())? };
        self.keys.insert(region.id(), key);
        Ok(RemoteKey { address: 0, rkey: key })
    }

    fn deregister(&mut self, region: u64) {
        if let Some(key) = self.keys.remove(&region) {
            self.device.deregister(key);
        }
    }

    fn create(&mut self, rail: RailId, count: usize, _gid: Ipv6Addr) -> Step<RailEnd> {
        Step::Done(self.create_all(rail, count))
    }

    fn connect(&mut self, rail: RailId, remote: &RailEnd) -> Step<Vec<QpInfo>> {
        Step::Done(self.connect_all(rail, remote))
    }

    // The device posts its own receives, and copies every SEND.
    fn enable(&mut self, _rail: RailId) -> Result<()> {
        Ok(())
    }

    fn reserve_receives(&mut self, _rail: RailId) -> Result<()> {
        Ok(())
    }

    fn reserve_staging(&mut self, _rail: RailId) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, rail: RailId, request: SendRequest<'_>) -> Result<()> {
        let SendRequest { wr_id, immediate, parts, .. } = request;
        self.device.post_send(self.qpn(rail, 0)?, soft_wr_id(wr_id), immediate, parts.concat());
        Ok(())
    }

    unsafe fn read(&mut self, rail: RailId, lane: usize, chain: &[ReadRequest]) -> Result<()> {
        let mut requests = SmallVec::<[_; MAX_READS_IN_FLIGHT]>::new();
        for &ReadRequest { wr_id, from, region, offset, len } in chain {
            requests.push(soft::ReadRequest {
                wr_id: soft_wr_id(wr_id),
                remote_address: from.address,
                rkey: from.rkey,
                lkey: *self.keys.get(&region).ok_or_else(|| not_registered(region))?,
                offset,
                len,
            });
        }
        // SAFETY: a region's bytes are writable, and the caller's promise is passed on.
        unsafe { self.device.post_reads(self.qpn(rail, lane)?, &requests) };
        Ok(())
    }

    fn destroy(&mut self, rail: RailId) -> Result<()> {
        let qps = self.rails.remove(&rail).unwrap_or_default();
        qps.iter().for_each(|qp| self.device.destroy_qp(qp.qpn));
        match qps.len() {
            0 => self.empty.push(rail),
            count => _ = self.draining.insert(rail, count),
        }
        Ok(())
    }

    fn poll(&mut self) -> Option<Completion> {
        let soft::Completion { context, outcome, .. } = match self.device.poll(&mut self.inbox) {
            Polled::Completion(completion) => completion,
            Polled::Busy => return Some(Completion::Busy),
            Polled::Idle => return self.empty.pop().map(Completion::Destroyed),
        };
        let rail = context / MAX_QUEUE_PAIRS;
        Some(match outcome {
            Outcome::Received { immediate, len } => {
                self.received = len;
                Completion::Message { rail, immediate }
            }
            Outcome::Done(id) => Completion::Done { rail, lane: context % MAX_QUEUE_PAIRS, id },
            Outcome::Failed { error, is_fatal } => Completion::Failed { rail, error, is_fatal },
            Outcome::Destroyed if self.note_destroyed(rail) => Completion::Destroyed(rail),
            Outcome::Destroyed => Completion::Busy,
        })
    }

    fn received(&self) -> &[u8] {
        &self.inbox[..self.received]
    }

    fn arm(&mut self) {
        self.device.arm();
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.device.wake_fds().into()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.device.counters().named().into()
    }
}

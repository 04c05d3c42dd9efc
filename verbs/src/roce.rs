//! The `soft-roce` provider: [`Reliable`] over the user-space device of `tensorlane_soft_roce`.
#![allow(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Result, Settings, Transport, error};
use tensorlane_soft_roce::{self as soft, Outcome, Polled};
use tensorlane_transport::{Capabilities, MAX_MESSAGE, MessageBuffer, Region, not_registered};

use crate::rc::device::{
    Completion, Device, Limits, Port, QpAttributes, QpInfo, READ_DEPTH, ReadRequest, RemoteKey,
    WrId,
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
    let settings = settings.clone();
    Reliable::new(PROFILE, rank, settings.max_read, move || {
        let open = |ip| -> Result<Box<dyn Device>> {
            let mut settings = settings.clone();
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

/// Translates ranks to QPNs and region ids to keys. A queue pair's context is its peer's rank.
struct SoftRoce {
    device: soft::Device,
    rank: Rank,
    port: Port,
    qpns: HashMap<Rank, u32>,
    keys: HashMap<u64, u32>,
}

impl SoftRoce {
    fn open(rank: Rank, ip: IpAddr, settings: &Settings) -> Result<Self> {
        let device = soft::Device::open(rank, ip, MAX_MESSAGE, settings)?;
        let address = device.address();
        let port = Port {
            name: format!("UDP {address}"),
            path: Path { fabric: Fabric::SoftRoce { port: address.port() }, gid: soft::gid(ip) },
            limits: Limits {
                mtu: device.mtu(),
                max_message: soft::MAX_READ,
                reads: READ_DEPTH.min(soft::MAX_READS_IN_FLIGHT),
                receives: soft::RECEIVES,
            },
            inline: MAX_MESSAGE,
        };
        Ok(Self { device, rank, port, qpns: HashMap::default(), keys: HashMap::default() })
    }

    #[inline]
    fn qpn(&self, peer: Rank) -> Result<u32> {
        self.qpns.get(&peer).copied().ok_or_else(|| error!(Internal, "no queue pair"))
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

    fn create(&mut self, peer: Rank) -> Result<QpInfo> {
        let soft::NewQp { qpn, psn } = self.device.create_qp(peer)?;
        self.qpns.insert(peer, qpn);
        Ok(QpInfo { qpn, psn })
    }

    fn connect(&mut self, peer: Rank, attributes: &QpAttributes) -> Result<()> {
        let Path { fabric, gid } = attributes.path;
        let translated = soft::Peer {
            gid,
            udp_port: if let Fabric::SoftRoce { port } = fabric { Some(port) } else { None },
            dest_qpn: attributes.remote.qpn,
            rq_psn: attributes.remote.psn,
            mtu: attributes.mtu,
            max_reads: attributes.reads,
        };
        self.device.connect_qp(self.qpn(peer)?, &translated)
    }

    fn enable_messages(&mut self, _peer: Rank) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, peer: Rank, wr_id: WrId, immediate: u32, message: &[u8]) -> Result<()> {
        self.device.post_send(self.qpn(peer)?, soft_wr_id(wr_id), immediate, message);
        Ok(())
    }

    unsafe fn read(&mut self, peer: Rank, chain: &[ReadRequest]) -> Result<()> {
        let mut requests = SmallVec::<[_; READ_DEPTH]>::new();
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
        unsafe { self.device.post_reads(self.qpn(peer)?, &requests) };
        Ok(())
    }

    fn destroy(&mut self, peer: Rank) -> Result<()> {
        if let Some(qpn) = self.qpns.remove(&peer) {
            self.device.destroy_qp(qpn);
        }
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        let soft::Completion { context: peer, outcome, .. } = match self.device.poll(message) {
            Polled::Completion(completion) => completion,
            Polled::Busy => return Some((self.rank, Completion::Busy)),
            Polled::Idle => return None,
        };
        let completion = match outcome {
            Outcome::Received { immediate, len } => Completion::Message { immediate, len },
            Outcome::Done(id) => Completion::Done(id),
            Outcome::Failed(error) => Completion::Failed(error),
            Outcome::Destroyed => Completion::Destroyed,
        };
        Some((peer, completion))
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

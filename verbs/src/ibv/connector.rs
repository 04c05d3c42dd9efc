//! Making and connecting a rail's queue pairs, on any thread.

use std::net::Ipv6Addr;
use std::path::Path as FilePath;
use std::sync::Arc;

use tensorlane_base::settings::Rdma;
use tensorlane_base::{Result, error};

use super::info::{DeviceInfo, PortInfo};
use super::queue::{Capacity, LocalPort, Parents, QueuePair};
use super::select::{Choice, choose_on};
use super::tuning;
use crate::rc::device::{Limits, MAX_READS_IN_FLIGHT, QpInfo, RailEnd};

pub struct Connector {
    pub parents: Arc<Parents>,
    /// As it was opened. Its port is queried again for each rail.
    pub device: DeviceInfo,
    pub port: u8,
    pub rdma: Rdma,
    pub ack_timeout: u8,
    /// That of a rail's first queue pair. The others carry no frames.
    pub capacity: Capacity,
}

/// The queue pairs of one rail, and the address that they were made for.
pub struct Made {
    pub local: LocalPort,
    pub qps: Vec<QueuePair>,
}

impl Connector {
    /// The port as it is now, at the address `gid` if it still has that.
    pub fn locate(&self, gid: Ipv6Addr) -> Result<(PortInfo, LocalPort)> {
        let port = self.parents.domain.parents.port(self.port)?;
        let mut choice = choose_on(&port, &self.rdma).map_err(|it| error!(Unavailable, "{it}"))?;
        if let Some(wanted) = choice.alternatives.iter().find(|it| it.address == gid) {
            choice.gid = wanted.clone();
        }
        let local = self.local_port(&port, &choice);
        Ok((port, local))
    }

    pub fn local_port(&self, port: &PortInfo, choice: &Choice) -> LocalPort {
        let name = &self.device.name;
        let of_host = || tuning::traffic_class(FilePath::new("/sys"), name, self.port, &choice.gid);
        LocalPort {
            port: self.port,
            path: port.path(name, &choice.gid),
            gid_index: choice.gid.index,
            pkey_index: choice.pkey_index,
            service_level: self.rdma.service_level,
            traffic_class: self.rdma.traffic_class.unwrap_or_else(of_host),
            ack_timeout: self.ack_timeout,
        }
    }

    pub fn create(&self, count: usize, gid: Ipv6Addr) -> Result<(Made, RailEnd)> {
        let (port, local) = self.locate(gid)?;
        let only_reads = Capacity { receives: 1, inline: 0, ..self.capacity };
        let capacities = (0..count).map(|lane| if lane == 0 { self.capacity } else { only_reads });
        let qps = capacities.map(|capacity| QueuePair::new(&self.parents, &local, capacity));
        let qps = qps.collect::<Result<Vec<_>>>()?;
        let limits = Limits {
            mtu: port.mtu.min(self.rdma.mtu),
            max_message: port.max_message,
            // Drivers round this up to a power of two.
            reads: 1 << self.device.max_reads.min(MAX_READS_IN_FLIGHT).ilog2(),
        };
        let end = RailEnd { path: local.path, limits, qps: qps.iter().map(|it| it.info).collect() };
        Ok((Made { local, qps }, end))
    }
}

impl Made {
    pub fn connect(&self, remote: &RailEnd) -> Result<Vec<QpInfo>> {
        let connect = |(qp, &theirs): (&QueuePair, _)| {
            qp.connect(&self.local, remote.path, theirs, remote.limits)
        };
        self.qps.iter().zip(&remote.qps).map(connect).collect()
    }
}

//! What the device of `tensorlane soft-roce` is like, and how it misbehaves. The command writes
//! this into a variable, and each process under it reads that.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::Faults;
use tensorlane_base::{Result, ensure, error};

use crate::engine::MAX_READS_IN_FLIGHT;
use crate::packet::{MAX_MTU, is_mtu};
use crate::slot::MAX_QUEUE_PAIRS;

/// The most ports of all devices together.
pub const MAX_PORTS: usize = 32;

/// The devices of one command. Their ports are counted together, from 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    /// How many devices there are.
    pub devices: usize,
    /// How many ports each has.
    pub ports: usize,
    /// The address or the interface of each of the first ports.
    pub addresses: Vec<String>,
    /// The largest path MTU.
    pub mtu: usize,
    /// What it has room for.
    pub limits: Limits,
    /// What happens to the packets that it sends.
    pub faults: Option<Faults>,
    /// Seeds every random fault.
    pub seed: u64,
    /// Where its packets are captured.
    pub pcap: Option<PathBuf>,
    /// The moment from which the times below count.
    pub start: SystemTime,
    /// When ports are down.
    pub outages: Vec<Outage>,
    /// When ports get other addresses.
    pub gid_changes: Vec<GidChange>,
    /// How long a transition to RTR takes.
    pub rtr_delay: Duration,
    /// Which of those transitions fail.
    pub rtr_failures: Failures,
    /// How long `ibv_poll_cq` waits for a completion, if it does.
    pub poll_wait: Option<Duration>,
    /// Whether to say which rule a program broke.
    pub explains: bool,
    /// Whether to print the counters at exit.
    pub prints_counters: bool,
}

/// A time for which a port is down.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outage {
    /// The port.
    pub port: usize,
    /// When it goes down.
    pub at: Duration,
    /// When it comes back, if it does.
    pub until: Option<Duration>,
}

impl Outage {
    /// Whether it has `port` down at `now`.
    pub fn covers(&self, port: usize, now: Duration) -> bool {
        self.port == port && self.at <= now && self.until.is_none_or(|end| now < end)
    }
}

/// A change of a port's address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GidChange {
    /// The port.
    pub port: usize,
    /// When it changes.
    pub at: Duration,
    /// The new address. By default it is one on the loopback interface.
    pub address: Option<IpAddr>,
}

/// Which of a process's attempts at something fail.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Failures {
    /// The first so many.
    First(u64),
    /// Each with this chance.
    Chance(f64),
}

/// The most that a process may have or ask for, named as in `ibv_device_attr`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Limits {
    pub max_qp: usize,
    pub max_qp_wr: usize,
    pub max_sge: usize,
    pub max_inline_data: usize,
    pub max_qp_rd_atom: usize,
    pub max_cq: usize,
    pub max_cqe: usize,
    pub max_mr: usize,
    pub max_mr_size: usize,
    pub max_msg_sz: usize,
    pub max_pd: usize,
    pub max_ah: usize,
    pub max_srq: usize,
    pub max_srq_wr: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_qp: MAX_QUEUE_PAIRS,
            max_qp_wr: 32_768,
            max_sge: 32,
            max_inline_data: 1024,
            max_qp_rd_atom: MAX_READS_IN_FLIGHT,
            max_cq: 1 << 16,
            max_cqe: (1 << 22) - 1,
            max_mr: 1 << 20,
            max_mr_size: usize::MAX,
            max_msg_sz: 1 << 31,
            max_pd: 1 << 16,
            max_ah: 1 << 20,
            max_srq: 1 << 16,
            max_srq_wr: 32_767,
        }
    }
}

impl Limits {
    fn named(&mut self) -> [(&'static str, &mut usize); 14] {
        [
            ("max_qp", &mut self.max_qp),
            ("max_qp_wr", &mut self.max_qp_wr),
            ("max_sge", &mut self.max_sge),
            ("max_inline_data", &mut self.max_inline_data),
            ("max_qp_rd_atom", &mut self.max_qp_rd_atom),
            ("max_cq", &mut self.max_cq),
            ("max_cqe", &mut self.max_cqe),
            ("max_mr", &mut self.max_mr),
            ("max_mr_size", &mut self.max_mr_size),
            ("max_msg_sz", &mut self.max_msg_sz),
            ("max_pd", &mut self.max_pd),
            ("max_ah", &mut self.max_ah),
            ("max_srq", &mut self.max_srq),
            ("max_srq_wr", &mut self.max_srq_wr),
        ]
    }

    /// Lowers the limit with this name.
    pub fn lower(&mut self, name: &str, value: usize) -> Result<()> {
        let names = self.named().map(|(name, _)| name).join(", ");
        let found = self.named().into_iter().find(|(known, _)| *known == name);
        let (_, limit) = found.ok_or_else(|| error!(InvalidArgument, "expected one of {names}"))?;
        ensure!(value <= *limit, InvalidArgument, "{name} can be at most {limit}");
        *limit = value;
        Ok(())
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            devices: 1,
            ports: 1,
            addresses: Vec::new(),
            mtu: MAX_MTU,
            limits: Limits::default(),
            faults: None,
            seed: 0,
            pcap: None,
            start: SystemTime::now(),
            outages: Vec::new(),
            gid_changes: Vec::new(),
            rtr_delay: Duration::ZERO,
            poll_wait: None,
            rtr_failures: Failures::First(0),
            explains: false,
            prints_counters: false,
        }
    }
}

impl Profile {
    /// The name of the device with this index.
    pub fn device_name(device: usize) -> String {
        format!("softroce{device}")
    }

    /// The index of the device that has this port.
    pub fn device_of(&self, port: usize) -> usize {
        port / self.ports
    }

    /// The number that its device gives this port, from 1.
    pub fn port_number(&self, port: usize) -> u8 {
        (port % self.ports + 1) as u8
    }

    /// Checks what must hold of it on any host.
    pub fn check(&self) -> Result<()> {
        ensure!(is_mtu(self.mtu), InvalidArgument, "{} is not a path MTU", self.mtu);
        let mut limits = self.limits;
        limits
            .named()
            .into_iter()
            .try_for_each(|(name, value)| Limits::default().lower(name, *value))?;
        let count = self.devices.saturating_mul(self.ports);
        let is_counted = (1..=MAX_PORTS).contains(&count);
        ensure!(is_counted, InvalidArgument, "there can be from 1 to {MAX_PORTS} ports in all");
        ensure!(
            self.gid_changes.len() <= 255,
            InvalidArgument,
            "a GID can change at most 255 times"
        );
        let named = self.outages.iter().map(|it| it.port + 1);
        let named = named.chain(self.gid_changes.iter().map(|it| it.port + 1));
        let highest = named.fold(self.addresses.len(), usize::max);
        ensure!(highest <= count, InvalidArgument, "there is no port {highest}; raise --ports");
        Ok(())
    }
}

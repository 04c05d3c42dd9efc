//! What the device of `tensorlane soft-roce` is like, and how it misbehaves. The command writes
//! this into a variable, and each process under it reads that.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::Faults;
use tensorlane_base::{Context, Result, bail, ensure, error};

use crate::engine::MAX_READS_IN_FLIGHT;
use crate::interface::Interface;
use crate::packet::{MAX_MTU, MIN_MTU};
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
            rtr_failures: Failures::First(0),
            explains: false,
            prints_counters: false,
        }
    }
}

/// The addresses that a profile's ports have on this host.
pub struct Layout {
    /// Each port's first address.
    pub ports: Vec<Interface>,
    /// The address that each of the profile's `gid_changes` gives.
    pub changed: Vec<Interface>,
}

impl Profile {
    /// The name of the device with this index.
    pub fn device_name(device: usize) -> String {
        format!("softroce{device}")
    }

    /// Checks what must hold of it on any host.
    pub fn check(&self) -> Result<()> {
        let is_mtu = self.mtu.is_power_of_two() && (MIN_MTU..=MAX_MTU).contains(&self.mtu);
        ensure!(is_mtu, InvalidArgument, "{} is not a path MTU", self.mtu);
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

    /// Checks it, and finds each port an address among `all`, which are this host's.
    pub fn lay_out(&self, all: &[Interface]) -> Result<Layout> {
        self.check()?;
        let count = self.devices * self.ports;
        let candidates = by_preference(all);
        let mut ports = Vec::new();
        for text in &self.addresses {
            ports.push(find(all, &candidates, text).context(|| format!("--address {text:?}"))?);
        }
        let loopback = |third, last| {
            let address = Ipv4Addr::new(127, 0, third, last as u8).into();
            Interface::with_address(all, address).filter(|it| it.is_running)
        };
        let unnamed =
            candidates.into_iter().filter(|it| it.is_running && !it.address.is_loopback());
        for spare in unnamed.chain((1..=MAX_PORTS).map_while(|last| loopback(0, last))) {
            if ports.len() < count && ports.iter().all(|taken| taken.address != spare.address) {
                ports.push(spare);
            }
        }
        let no_loopback =
            || error!(FailedPrecondition, "a port has no address; bring up the interface lo");
        if ports.len() < count {
            return Err(no_loopback());
        }
        let mut changed = Vec::new();
        for (last, change) in (1..=u8::MAX.into()).zip(&self.gid_changes) {
            changed.push(match change.address {
                Some(address) => find(all, &[], &address.to_string())
                    .context(|| format!("--change-gid to {address}"))?,
                None => loopback(1, last).ok_or_else(no_loopback)?,
            });
        }
        let mut addresses = Vec::from_iter(ports.iter().chain(&changed).map(|it| it.address));
        addresses.sort_unstable();
        if let Some(pair) = addresses.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!(
                InvalidArgument,
                "each port needs addresses of its own, and two have {}",
                pair[0]
            );
        }
        Ok(Layout { ports, changed })
    }
}

/// One address of each interface, IPv4 if it has one. That of the default route is first.
fn by_preference(all: &[Interface]) -> Vec<Interface> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default = routes.lines().find_map(|line| {
        let (name, rest) = line.split_once('\t')?;
        rest.starts_with("00000000").then_some(name)
    });
    let mut sorted = Vec::from_iter(all.iter().filter(|it| !is_link_local(it.address)));
    sorted.sort_by_key(|it| (Some(&*it.name) != default, it.address.is_ipv6()));
    let mut chosen = Vec::<Interface>::new();
    for interface in sorted {
        if chosen.iter().all(|other| other.name != interface.name) {
            chosen.push(interface.clone());
        }
    }
    chosen
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The address that `text` is, or that of the interface of `candidates` that it names.
fn find(all: &[Interface], candidates: &[Interface], text: &str) -> Result<Interface> {
    let found = match text.parse::<IpAddr>() {
        Ok(address) if is_link_local(address) => None,
        Ok(address) => Interface::with_address(all, address.to_canonical()),
        Err(_) => candidates.iter().find(|it| it.name == text).cloned(),
    };
    found.ok_or_else(|| {
        let usable = all.iter().filter(|it| !is_link_local(it.address));
        let known = Vec::from_iter(usable.map(|it| format!("{} on {}", it.address, it.name)));
        error!(InvalidArgument, "this host's addresses are {}", known.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(profile: &Profile, host: &[(&str, &str, bool)]) -> Result<String> {
        let interface = |&(name, address, is_running): &(&str, &str, bool)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            is_running,
        };
        let layout = profile.lay_out(&Vec::from_iter(host.iter().map(interface)))?;
        let all = layout.ports.iter().chain(&layout.changed);
        Ok(Vec::from_iter(all.map(|it| it.address.to_string())).join(" "))
    }

    #[test]
    fn ports_take_the_named_addresses_then_each_running_interface_then_loopback() {
        let host = [
            ("lo", "127.0.0.1", true),
            ("idle", "10.0.0.1", false),
            ("a", "fe80::1", true),
            ("a", "2001:db8::1", true),
            ("b", "2001:db8:1::1", true),
            ("b", "192.0.2.1", true),
        ];
        let mut profile = Profile { devices: 2, ports: 2, ..Profile::default() };
        assert_eq!(
            addresses(&profile, &host).unwrap(),
            "192.0.2.1 2001:db8::1 127.0.0.1 127.0.0.2"
        );
        assert_eq!(addresses(&Profile::default(), &host[..2]).unwrap(), "127.0.0.1");
        profile.addresses = vec!["a".into(), "127.0.0.9".into()];
        profile.gid_changes.push(GidChange { port: 3, at: Duration::ZERO, address: None });
        let all = "2001:db8::1 127.0.0.9 192.0.2.1 127.0.0.1 127.0.1.1";
        assert_eq!(addresses(&profile, &host).unwrap(), all);
        for (named, words) in
            [("c", "192.0.2.1 on b"), ("fe80::1", "addresses are"), ("a", "two have")]
        {
            profile.addresses[1] = named.into();
            let error = addresses(&profile, &host).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}

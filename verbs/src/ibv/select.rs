//! Choosing devices, ports and GIDs: a pure function of their tables and the settings.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::{BIND, RDMA_DEVICE, RDMA_GID_INDEX, RDMA_PKEY, RDMA_PORT, Rdma};

use super::info::{DeviceInfo, Gid, GidKind, Link, PortInfo, PortState, Problem};
use crate::rc::path::{Fabric, MAX_RAILS, Path};

/// The bit of a partition key that marks a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;

/// How a device is to be used.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    /// The port's number.
    pub port: u8,
    /// The source address.
    pub gid: Gid,
    /// The partition key's place in the port's table.
    pub pkey_index: u16,
}

/// Whether a device is used, and if not, why.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It is used in this way.
    Used(Choice),
    /// Nothing is known to be wrong with it, but it is left out for this reason.
    Spare(String),
    /// It cannot be used.
    Unusable(Problem),
}

impl Choice {
    pub(super) fn port_of<'a>(&self, device: &'a DeviceInfo) -> &'a PortInfo {
        device.ports.iter().find(|it| it.number == self.port).expect("a chosen port exists")
    }

    pub(super) fn path(&self, device: &DeviceInfo) -> Path {
        let &PortInfo { lid, needs_grh, .. } = self.port_of(device);
        let fabric = match self.gid.kind {
            GidKind::InfiniBand => {
                Fabric::InfiniBand { lid, needs_grh, name: crc32fast::hash(device.name.as_bytes()) }
            }
            GidKind::RoceV1 => Fabric::RoceV1,
            GidKind::RoceV2 => Fabric::RoceV2,
        };
        Path { fabric, gid: self.gid.address }
    }
}

/// Gives a verdict on each device. `open` is called, nearest and fastest first, for each that is to
/// be used, and may still find that it cannot be.
pub fn select(
    devices: &[DeviceInfo],
    rdma: &Rdma,
    mut open: impl FnMut(usize, &Choice) -> Result<(), Problem>,
) -> Vec<Verdict> {
    let judge = |device: &DeviceInfo| {
        if !rdma.devices.is_empty() && !rdma.devices.contains(&device.name) {
            return Verdict::Spare(format!("it is not in {RDMA_DEVICE}"));
        }
        choose(device, rdma).map_or_else(Verdict::Unusable, Verdict::Used)
    };
    let mut verdicts: Vec<_> = devices.iter().map(judge).collect();
    let mut candidates = Vec::new();
    for (index, verdict) in verdicts.iter().enumerate() {
        if let Verdict::Used(choice) = verdict {
            candidates.push((choice.port_of(&devices[index]).mbit_per_s, index, choice.clone()));
        }
    }
    let is_near =
        |index: usize| rdma.devices.is_empty() && rdma.nearest.contains(&devices[index].name);
    candidates.sort_by_key(|&(speed, index, _)| (!is_near(index), Reverse(speed), index));
    let mut speeds = Vec::new();
    let mut has_near = false;
    for (speed, index, choice) in candidates {
        // Striping over a much slower port, such as one for management, would only delay each read.
        let is_too_slow = speeds.first().is_some_and(|&fastest| speed * 2 < fastest);
        verdicts[index] = if is_too_slow && rdma.devices.is_empty() {
            Verdict::Spare("it is less than half as fast as the fastest".into())
        } else if has_near && !is_near(index) {
            Verdict::Spare(format!("it is not in this rank's share of the host ({BIND})"))
        } else if speeds.len() == MAX_RAILS {
            Verdict::Spare(format!("a rank uses at most {MAX_RAILS} devices"))
        } else {
            let opened = open(index, &choice).inspect(|()| speeds.push(speed));
            has_near |= opened.is_ok() && is_near(index);
            opened.map_or_else(Verdict::Unusable, |()| Verdict::Used(choice))
        };
    }
    verdicts
}

/// Why the transport cannot be used: no device is usable, or one that the settings name is not.
pub fn obstacle(devices: &[DeviceInfo], verdicts: &[Verdict], rdma: &Rdma) -> Option<Problem> {
    if let Some(name) = rdma.devices.iter().find(|name| devices.iter().all(|it| it.name != **name))
    {
        let known = list(devices.iter().map(|it| &it.name));
        let remedy = format_args!("set {RDMA_DEVICE} to some of: {known}");
        return Some(Problem::new(format_args!("there is no device {name}"), remedy));
    }
    let any = verdicts.iter().any(|verdict| matches!(verdict, Verdict::Used(_)));
    let mut whats = Vec::new();
    let mut remedies = Vec::new();
    for (device, verdict) in devices.iter().zip(verdicts) {
        if let Verdict::Unusable(Problem { what, remedy }) = verdict {
            whats.push(format!("{}: {what}", device.name));
            remedies.extend((!remedies.contains(&&**remedy)).then_some(&**remedy));
        }
    }
    let enough = any && (rdma.devices.is_empty() || whats.is_empty());
    (!enough).then(|| Problem::new(whats.join("; "), remedies.join("; ")))
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// Chooses one port of a device. On a card with two, either one saturates the PCIe link.
fn choose(device: &DeviceInfo, rdma: &Rdma) -> Result<Choice, Problem> {
    let lack = match device {
        DeviceInfo { iwarp: true, .. } => Some("it speaks iWARP, not InfiniBand or RoCE"),
        DeviceInfo { max_reads: 0, .. } => Some("it has no reliable connections"),
        DeviceInfo { max_receives: 0, .. } => Some("it has no shared receive queues"),
        _ => None,
    };
    if let Some(lack) = lack {
        return Err(Problem::new(lack, "use another device or another transport"));
    }
    let mut ports: Vec<_> = device.ports.iter().collect();
    ports.retain(|port| rdma.port.is_none_or(|number| number == port.number));
    ports.sort_by_key(|port| (port.state != PortState::Active, Reverse(port.mbit_per_s)));
    let mut outcomes = ports.into_iter().map(|port| choose_on(port, rdma));
    let first = outcomes.next().ok_or_else(|| {
        let known = list(device.ports.iter().map(|port| port.number));
        Problem::new("it has no such port", format_args!("set {RDMA_PORT} to one of: {known}"))
    })?;
    first.or_else(|problem| outcomes.find(Result::is_ok).unwrap_or(Err(problem)))
}

fn choose_on(port: &PortInfo, rdma: &Rdma) -> Result<Choice, Problem> {
    let problem = |what: &str, remedy: &str| {
        Problem::new(format_args!("port {} {what}", port.number), remedy)
    };
    match (port.state, port.link) {
        (PortState::Down, _) => {
            return Err(problem("is down", "check its cable, and that its interface is up"));
        }
        (PortState::Initializing, _) => {
            return Err(problem("is not active yet", "run a subnet manager, such as opensm"));
        }
        (PortState::Active, Link::InfiniBand) if port.lid == 0 => {
            return Err(problem("has no LID", "run a subnet manager, such as opensm"));
        }
        (PortState::Active, _) => {}
    }
    let gid = match rdma.gid_index {
        None => {
            port.gids.iter().min_by_key(|gid| (preference(gid), gid.index)).ok_or_else(|| {
                problem("has no GID", "give its interface an IP address, in this network namespace")
            })?
        }
        Some(index) => port.gids.iter().find(|gid| gid.index == index).ok_or_else(|| {
            let remedy = format!("set {RDMA_GID_INDEX} to one of: {}", list(port.gids.iter()));
            problem(&format!("has no GID at index {index}"), &remedy)
        })?,
    };
    let members = || (0..).zip(&port.pkeys).filter(|(_, key)| *key & !FULL_MEMBER != 0);
    let pkey = match rdma.pkey {
        // Index 0 is the default partition, unless this port is no full member there.
        None => members().min_by_key(|(_, key)| *key & FULL_MEMBER == 0),
        Some(wanted) => (members().filter(|(_, key)| (*key ^ wanted) & !FULL_MEMBER == 0))
            .min_by_key(|(_, key)| *key & FULL_MEMBER == 0),
    };
    let (pkey_index, _) = pkey.ok_or_else(|| {
        let known = list(members().map(|(_, key)| format!("{key:#06x}")));
        problem("is not in that partition", &format!("set {RDMA_PKEY} to one of: {known}"))
    })?;
    Ok(Choice { port: port.number, gid: gid.clone(), pkey_index })
}

/// The GID with the lowest value is used. IPv4 comes before IPv6 because more clusters route it.
fn preference(gid: &Gid) -> u8 {
    match (gid.kind, gid.address.to_canonical()) {
        (GidKind::InfiniBand, _) => 0,
        (GidKind::RoceV2, IpAddr::V4(it)) if !it.is_link_local() => 1,
        (GidKind::RoceV2, IpAddr::V6(it)) if !it.is_unicast_link_local() => 2,
        (GidKind::RoceV2, IpAddr::V4(_)) => 3,
        (GidKind::RoceV2, IpAddr::V6(_)) => 4,
        (GidKind::RoceV1, _) => 5,
    }
}

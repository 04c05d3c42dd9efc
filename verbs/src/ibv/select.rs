//! Choosing devices, ports and GIDs: a pure function of their tables and the settings.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::{
    BIND, RDMA_DEVICE, RDMA_GID_INDEX, RDMA_PKEY, RDMA_PORT, RDMA_SUBNET, Rdma,
};

use super::info::{DeviceInfo, Gid, GidKind, Link, PortInfo, PortState, Problem};
use crate::rc::path::{MAX_PATHS, MAX_PORTS};

/// The bit of a partition key that marks a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;
const ADDRESS_REMEDY: &str = "give its interface an IP address, in this network namespace";

/// How a device is to be used.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    /// The port's number.
    pub port: u8,
    /// The source address.
    pub gid: Gid,
    /// That, and any others that are as good, such as those of other VLANs.
    pub alternatives: Vec<Gid>,
    /// The partition key's place in the port's table.
    pub pkey_index: u16,
}

/// Whether a device is used, and if not, why.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It is used in this way.
    Used(Choice),
    /// Nothing is known to be wrong with it, but it is left out, or kept in reserve, for this reason.
    Spare(String),
    /// It cannot be used.
    Unusable(Problem),
}

impl Choice {
    pub(super) fn port_of<'a>(&self, device: &'a DeviceInfo) -> &'a PortInfo {
        device.ports.iter().find(|it| it.number == self.port).expect("a chosen port exists")
    }
}

/// Gives a verdict on each device. `open` is called, nearest and fastest first, for each that may be
/// used, with whether it is near. It may still find that the device cannot be used.
pub fn select(
    devices: &[DeviceInfo],
    rdma: &Rdma,
    mut open: impl FnMut(usize, &Choice, bool) -> Result<(), Problem>,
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
    let is_chosen_here = rdma.devices.is_empty();
    let is_near = |index: usize| is_chosen_here && rdma.nearest.contains(&devices[index].name);
    candidates.sort_by_key(|(speed, index, choice)| {
        (!choice.gid.is_assigned(), !is_near(*index), Reverse(*speed), *index)
    });
    let mut speeds = Vec::new();
    let mut has_near = false;
    let mut has_assigned = false;
    for (speed, index, choice) in candidates {
        // Striping over a much slower port, such as one for management, would only delay each read.
        let is_too_slow = speeds.first().is_some_and(|&fastest| speed * 2 < fastest);
        let is_bare = has_assigned && !choice.gid.is_assigned() && rdma.gid_index.is_none();
        let is_reserve = has_near && !is_near(index);
        verdicts[index] = if is_bare && is_chosen_here {
            let what = format_args!("port {} has only a link-local address", choice.port);
            Verdict::Unusable(Problem::new(what, ADDRESS_REMEDY))
        } else if is_too_slow && is_chosen_here {
            Verdict::Spare(format!(
                "it is less than half as fast as the fastest; name it in {RDMA_DEVICE} to use it"
            ))
        } else if speeds.len() == MAX_PORTS {
            Verdict::Spare(format!("a rank uses at most {MAX_PORTS} devices"))
        } else if let Err(problem) = open(index, &choice, !is_reserve) {
            Verdict::Unusable(problem)
        } else {
            speeds.push(speed);
            has_near |= is_near(index);
            has_assigned |= choice.gid.is_assigned();
            match is_reserve {
                true => Verdict::Spare(format!(
                    "it is not in this rank's share of the host ({BIND}), so it serves only peers \
                     that the others do not reach"
                )),
                false => Verdict::Used(choice),
            }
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
        _ => None,
    };
    if let Some(lack) = lack {
        return Err(Problem::new(lack, "use another device or another transport"));
    }
    let mut ports: Vec<_> = device.ports.iter().collect();
    ports.retain(|port| rdma.port.is_none_or(|number| number == port.number));
    ports.sort_by_key(|port| {
        let is_assigned = port.gids.iter().any(Gid::is_assigned);
        (port.state != PortState::Active, !is_assigned, Reverse(port.mbit_per_s))
    });
    let mut outcomes = ports.into_iter().map(|port| choose_on(port, rdma));
    let first = outcomes.next().ok_or_else(|| {
        let known = list(device.ports.iter().map(|port| port.number));
        Problem::new("it has no such port", format_args!("set {RDMA_PORT} to one of: {known}"))
    })?;
    first.or_else(|problem| outcomes.find(Result::is_ok).unwrap_or(Err(problem)))
}

pub(super) fn choose_on(port: &PortInfo, rdma: &Rdma) -> Result<Choice, Problem> {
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
    let mut gids = Vec::from_iter(port.gids.iter().cloned());
    if let Some(index) = rdma.gid_index {
        gids.retain(|gid| gid.index == index);
        if gids.is_empty() {
            let remedy = format!("set {RDMA_GID_INDEX} to one of: {}", list(port.gids.iter()));
            return Err(problem(&format!("has no GID at index {index}"), &remedy));
        }
    }
    if port.link == Link::Ethernet && !rdma.subnets.is_empty() {
        let is_wanted =
            |gid: &Gid| rdma.subnets.iter().any(|it| it.contains(&gid.address.to_canonical()));
        if !gids.iter().any(is_wanted) {
            let remedy = format!("set {RDMA_SUBNET} to include one of: {}", list(gids.iter()));
            return Err(problem("has no address in those subnets", &remedy));
        }
        gids.retain(is_wanted);
    }
    gids.sort_by_key(|gid| (preference(gid), gid.address.to_ipv4_mapped().is_none(), gid.index));
    let gid = gids.first().cloned().ok_or_else(|| problem("has no GID", ADDRESS_REMEDY))?;
    // Further InfiniBand GIDs are other names for the same path.
    let most = if gid.kind == GidKind::InfiniBand { 1 } else { MAX_PATHS };
    gids.retain(|it| preference(it) == preference(&gid));
    gids.truncate(most);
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
    Ok(Choice { port: port.number, gid, alternatives: gids, pkey_index })
}

/// The GIDs with the lowest value are used, IPv4 first because more clusters route it.
fn preference(gid: &Gid) -> (bool, bool, bool) {
    (gid.kind == GidKind::RoceV1, !gid.is_assigned(), !gid.is_ours)
}

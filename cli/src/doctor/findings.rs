//! The doctor's findings, as text or JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Rank, Result};
use tensorlane_topology::show_ranges;
use tensorlane_verbs::ibv::{Link, PortInfo, PortState};

use super::host::{Device, Host};
use super::pair::Pair;
use crate::links::{LinkRow, summary};
use crate::output::{self, plain};

const PAIR_REMEDY: &str = "the error gives each transport's reason; give every rank the same \
    settings, and check the problems of both ranks and the network between them";
const RAIL_REMEDY: &str = "the ranks go on with their other rails; repair this one's ports, cable or \
    route, give both hosts a port on it, or leave its device out of TENSORLANE_RDMA_DEVICE";
const FALLBACK_REMEDY: &str =
    "repair what the reason names, or set TENSORLANE_TRANSPORT=tcp if that is what you want";
const LINK_REMEDY: &str = "check what is named, its cable and its switch port, and that nothing else is \
    using them; `tensorlane bench links` measures every link for longer";

/// What is wrong and its remedy, and the ranks that it concerns.
type Problem = ((String, String), Vec<Rank>);

pub struct Findings {
    pub(super) hosts: Vec<Host>,
    pub(super) pairs: Vec<Pair>,
    pub(super) links: Vec<LinkRow>,
}

impl Findings {
    /// How many reads have failed, if any have.
    pub fn failure(&self) -> Option<String> {
        let failed = self.pairs.iter().filter(|pair| pair.error.is_some()).count();
        (failed > 0).then(|| format!("{failed} of {} reads between ranks failed", self.pairs.len()))
    }

    pub fn ranks_with_gpus(&self) -> Vec<Rank> {
        (0..self.hosts.len()).filter(|&rank| self.hosts[rank].gpu.is_some()).collect()
    }

    pub(super) fn print(&self, as_json: bool) -> Result<()> {
        if as_json {
            return output::print(self.json());
        }
        output::print(Vec::from_iter(self.lines().iter().map(|line| plain(line))).join("\n"))
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = grouped(self.hosts.iter().enumerate().flat_map(|(rank, host)| {
            host.problems.iter().map(move |it| ((it.what.clone(), it.remedy.clone()), rank))
        }));
        problems.extend(self.pairs.iter().filter_map(|pair| {
            Some(((pair.error.clone()?, PAIR_REMEDY.into()), vec![pair.reader]))
        }));
        problems.extend(grouped(self.pairs.iter().flat_map(|pair| {
            let what = |why| format!("a rail to rank {} is left out: {why}", pair.owner);
            pair.broken_rails.iter().map(move |why| ((what(why), RAIL_REMEDY.into()), pair.reader))
        })));
        problems.extend(grouped(self.pairs.iter().filter_map(|pair| {
            let what = format!("rank {} is reached {}", pair.owner, pair.fallback.as_ref()?);
            Some(((what, FALLBACK_REMEDY.into()), pair.reader))
        })));
        problems.extend(
            summary::causes(&self.links)
                .into_iter()
                .map(|it| ((it.text, LINK_REMEDY.into()), it.ranks)),
        );
        problems
    }

    fn json(&self) -> Value {
        let rank = |(rank, it): (Rank, &Host)| {
            let devices = Vec::from_iter(it.devices.iter().map(device_json));
            json!({
                "rank": rank, "host": it.host, "locked_memory_limit": it.locked_memory_limit,
                "transports": it.transports, "devices": devices, "gpu": it.gpu,
            })
        };
        let problem =
            |((what, remedy), ranks)| json!({ "ranks": ranks, "what": what, "remedy": remedy });
        json!({
            "ranks": self.hosts.iter().enumerate().map(rank).collect::<Vec<_>>(),
            "pairs": self.pairs,
            "links": self.links,
            "problems": self.problems().into_iter().map(problem).collect::<Vec<_>>(),
        })
    }

    /// All the findings, as text.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (description, ranks) in grouped(self.hosts.iter().map(describe).zip(0..)) {
            lines.push(format!("{} {}", name(&ranks), description[0]));
            lines.extend(description.into_iter().skip(1).chain([String::new()]));
        }
        lines.extend(describe_pairs(&self.pairs));
        lines.extend(summary::by_network(&self.links).map(summary::overview));
        lines.push(String::new());
        lines.extend(self.conclusion());
        lines.dedup_by(|one, other| one.is_empty() && other.is_empty());
        lines.pop_if(|it| it.is_empty());
        lines
    }

    /// The problems with their remedies, and whether the ranks can talk.
    pub fn conclusion(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for ((what, remedy), ranks) in self.problems() {
            lines.extend([
                format!("{}: {what}", name(&ranks)),
                format!("  remedy: {remedy}"),
                String::new(),
            ]);
        }
        let reads = self.pairs.len();
        if self.links.iter().any(|it| it.slow) {
            lines.push(format!(
                "All {reads} reads were verified, but {}.",
                summary::verdict(&self.links)
            ));
        } else if reads > 0 && self.failure().is_none() {
            lines.push(format!("The ranks can talk: all {reads} reads were verified."));
        }
        lines
    }
}

/// Writes only the documented fields, so that the provider's types can change without changing the
/// output.
fn device_json(device: &Device) -> Value {
    let port = |it: &PortInfo| {
        let link = match it.link {
            Link::InfiniBand => "infiniband",
            Link::Ethernet => "ethernet",
        };
        json!({
            "number": it.number, "state": state_name(it.state), "link": link,
            "mbit_per_s": it.mbit_per_s, "mtu": it.mtu,
        })
    };
    json!({
        "name": device.name, "note": device.note, "port": device.port,
        "gid_index": device.gid_index, "ports": Vec::from_iter(device.ports.iter().map(port)),
    })
}

fn state_name(state: PortState) -> &'static str {
    match state {
        PortState::Down => "down",
        PortState::Initializing => "initializing",
        PortState::Active => "active",
    }
}

/// Groups the ranks by value, in order of first appearance.
fn grouped<T: Ord>(all: impl Iterator<Item = (T, Rank)>) -> Vec<(T, Vec<Rank>)> {
    let mut groups = BTreeMap::<T, (usize, Vec<Rank>)>::new();
    for (position, (thing, rank)) in all.enumerate() {
        groups.entry(thing).or_insert((position, Vec::new())).1.push(rank);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, (position, _))| *position);
    groups.into_iter().map(|(thing, (_, ranks))| (thing, ranks)).collect()
}

/// Such as `ranks 0-3,8`.
fn name(ranks: &[Rank]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, show_ranges(ranks))
}

fn describe(host: &Host) -> Vec<String> {
    let limit = host.locked_memory_limit.map_or("none".into(), show_bytes);
    let mut lines = vec![format!("on {}", host.host), format!("  locked-memory limit: {limit}")];
    for transport in &host.transports {
        let state = if transport.usable { "usable" } else { "not usable" };
        lines.push(format!("  {}: {state}", transport.name));
    }
    lines.push(format!("  GPU: {}", host.gpu.as_deref().unwrap_or("none")));
    lines.extend(host.fabric.iter().map(|line| format!("  libfabric: {line}")));
    for device in &host.devices {
        let used = if device.port.is_some() { "used" } else { "not used" };
        lines.push(format!("  device {}, {used}: {}", device.name, device.note));
        for port in &device.ports {
            lines.push(format!("    {}", describe_port(port)));
            lines.extend(port.gids.iter().map(|gid| format!("      GID {gid}")));
        }
    }
    lines
}

fn describe_port(port: &PortInfo) -> String {
    let state = state_name(port.state);
    let link = match port.link {
        Link::InfiniBand => format!("InfiniBand, LID {}", port.lid),
        Link::Ethernet => "Ethernet".into(),
    };
    let speed = f64::from(port.mbit_per_s) / 1000.0;
    format!("port {}: {state}, {link}, {speed} Gb/s, MTU {}", port.number, port.mtu)
}

fn describe_pairs(pairs: &[Pair]) -> Vec<String> {
    let outcome = |pair: &Pair| match (&pair.error, &pair.transport, &pair.reason) {
        (None, Some(transport), Some(reason)) => format!("verified, by {transport} ({reason})"),
        (None, ..) => "verified".into(),
        (Some(_), Some(transport), Some(reason)) => format!("FAILED, by {transport} ({reason})"),
        (Some(_), ..) => "FAILED".into(),
    };
    let on_gpus = |pair: &Pair| {
        let (path, why) = pair.gpu_path.as_ref().zip(pair.gpu_reason.as_ref())?;
        Some(format!("GPU to GPU verified, by {path} ({why})"))
    };
    let groups = grouped(pairs.iter().flat_map(|pair| {
        [outcome(pair)].into_iter().chain(on_gpus(pair)).map(|it| ((pair.reader, it), pair.owner))
    }));
    let line = |((reader, outcome), mut owners): ((Rank, String), Vec<Rank>)| {
        owners.sort_unstable();
        format!("rank {reader} reading {}: {outcome}", name(&owners))
    };
    groups.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_has_just_the_documented_fields() {
        let port = PortInfo {
            number: 1,
            state: PortState::Active,
            link: Link::InfiniBand,
            mbit_per_s: 100_000,
            mtu: 4096,
            max_message: 1 << 30,
            lid: 7,
            needs_grh: false,
            gids: Vec::new(),
            pkeys: vec![0xffff],
        };
        let name = "mlx5_0".into();
        let note = "used".into();
        let device = Device { name, note, port: Some(1), gid_index: None, ports: vec![port] };
        let port = json!({
            "number": 1, "state": "active", "link": "infiniband", "mbit_per_s": 100_000, "mtu": 4096,
        });
        let expected = json!({
            "name": "mlx5_0", "note": "used", "port": 1, "gid_index": null, "ports": [port],
        });
        assert_eq!(device_json(&device), expected);
    }
}

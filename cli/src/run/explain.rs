//! `run --explain`: where nodes went, and the bytes on each link.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use tensorlane_base::Rank;
use tensorlane_master::{Assignment, Crossing};
use tensorlane_rendezvous_rdma::Device;
use tensorlane_topology::show_ranges;

use crate::output::{plain, table};

/// The most nodes of one rank that are named in text.
const SHOWN: usize = 40;

/// All that one rank sends another in a step.
#[derive(Serialize)]
struct Link {
    from: Rank,
    to: Rank,
    within: &'static str,
    transport: String,
    edges: usize,
    bytes: usize,
}

pub struct Explanation {
    assignments: Vec<Assignment>,
    links: Vec<Link>,
}

impl Explanation {
    pub fn new(assignments: Vec<Assignment>, crossings: &[Crossing]) -> Self {
        let places: BTreeMap<_, _> =
            assignments.iter().map(|it| (it.device.rank, &it.device.locality)).collect();
        let mut links = BTreeMap::new();
        for Crossing { edge, bytes, transport } in crossings {
            let from = edge.from;
            let to = edge.to;
            let transport = transport.clone();
            let within = match (places[&from], places[&to]) {
                (one, other) if one.host_id != other.host_id => "network",
                (one, other) if one.numa != other.numa => "host",
                _ => "numa",
            };
            let link = links.entry((from, to)).or_insert(Link {
                from,
                to,
                within,
                transport,
                edges: 0,
                bytes: 0,
            });
            link.edges += 1;
            link.bytes += bytes;
        }
        Self { links: links.into_values().collect(), assignments }
    }

    pub fn add_to(&self, report: &mut Value) {
        let row = |Assignment { device, nodes }: &Assignment| {
            let rank = device.rank;
            let it = &device.locality;
            let name = Device::name_of(rank).to_string();
            json!({"rank": rank, "device": name, "host": it.host, "numa": it.numa, "cpus": it.cpus, "nodes": nodes})
        };
        report["placement"] = self.assignments.iter().map(row).collect();
        report["links"] = json!(self.links);
    }

    pub fn to_text(&self) -> String {
        let mut text = String::new();
        for Assignment { device: Device { rank, locality: it, .. }, nodes } in &self.assignments {
            let host = plain(&it.host);
            let cpus = show_ranges(&it.cpus);
            let count = nodes.len();
            text += &format!(
                "\nrank {rank} (host {host}, NUMA node {}, cpus {cpus}), nodes: {count}\n",
                it.numa
            );
            let more =
                (count > SHOWN).then(|| format!("and {} more, which --json lists", count - SHOWN));
            let names = nodes.iter().take(SHOWN).map(|name| plain(name)).chain(more);
            text.extend(names.map(|name| format!("  {name}\n")));
        }
        let row = |it: &Link| {
            let ranks = format!("{} -> {}", it.from, it.to);
            [
                ranks,
                it.within.into(),
                it.transport.clone(),
                it.edges.to_string(),
                it.bytes.to_string(),
            ]
        };
        if !self.links.is_empty() {
            let headings = ["link", "within", "transport", ">edges", ">bytes"];
            text += &format!("\n{}", table(headings, self.links.iter().map(row)));
        }
        text.trim_end().into()
    }
}

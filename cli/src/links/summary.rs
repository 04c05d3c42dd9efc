//! The links' results in words and tables.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_base::Rank;

use super::row::{End, LinkRow};
use crate::output::{self, plain};
use crate::stats::{self, show};

/// A network with more links is shown by host.
const MOST_ROWS: usize = 60;
const MOST_CAUSES: usize = 20;

/// The links of each network, in order.
pub fn by_network(rows: &[LinkRow]) -> impl Iterator<Item = &[LinkRow]> {
    rows.chunk_by(|a, b| a.rail == b.rail)
}

/// Such as `links on verbs, rail 1`.
pub fn title(network: &[LinkRow]) -> String {
    let measured = network.iter().filter(|it| it.error.is_none());
    let transports = Vec::from_iter(BTreeSet::from_iter(measured.map(|it| &*it.transport)));
    let on = if transports.is_empty() { "" } else { " on " };
    let rail = network[0].rail.map_or(String::new(), |it| format!(", rail {it}"));
    format!("links{on}{}{rail}", transports.join("+"))
}

/// The lowest, the median and the highest of a figure, among the links that were measured.
fn range<'a>(
    links: impl IntoIterator<Item = &'a LinkRow>,
    pick: fn(&LinkRow) -> f64,
) -> [String; 3] {
    let mut values = Vec::from_iter(links.into_iter().filter(|it| it.error.is_none()).map(pick));
    values.sort_by(f64::total_cmp);
    let places = [0, values.len() / 2, values.len().saturating_sub(1)];
    places.map(|place| values.get(place).map_or("-".into(), |&it| show(it)))
}

/// One line with the range of a network's figures.
pub fn overview(network: &[LinkRow]) -> String {
    let [slowest, speed, fastest] = range(network, |it| it.gb_per_s);
    let [quickest, latency, longest] = range(network, |it| it.latency_us);
    format!(
        "{}: {speed} GB/s ({slowest} to {fastest}); a round trip in {latency} µs ({quickest} to {longest})",
        title(network)
    )
}

pub struct Cause {
    /// What it is, and its worst link.
    pub text: String,
    /// Those that read over its links.
    pub ranks: Vec<Rank>,
}

/// Those with the most links come first.
pub fn causes(rows: &[LinkRow]) -> Vec<Cause> {
    let mut groups = BTreeMap::<_, Vec<&LinkRow>>::new();
    for row in rows.iter().filter(|it| it.slow) {
        groups.entry(row.cause.as_deref().unwrap_or("a link")).or_default().push(row);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, links)| std::cmp::Reverse(links.len()));
    let describe = |(cause, links): &(&str, Vec<&LinkRow>)| {
        let worst = links.iter().min_by(|a, b| a.gb_per_s.total_cmp(&b.gb_per_s))?;
        let state = if worst.error.is_some() { "failed" } else { "slow" };
        let text = match links.len() {
            1 => format!("{state}: {cause}: {}", worst.complaint()),
            count => format!("{state}: {cause}: the worst of {count} links: {}", worst.complaint()),
        };
        Some(Cause { text, ranks: readers(links.iter()) })
    };
    let mut causes = Vec::from_iter(groups.iter().take(MOST_CAUSES).filter_map(describe));
    if let Some(rest @ [_, ..]) = groups.get(MOST_CAUSES..) {
        let text = format!("slow links have {} more causes, which --json lists", rest.len());
        causes.push(Cause { text, ranks: readers(rest.iter().flat_map(|it| &it.1)) });
    }
    causes
}

fn readers<'a>(links: impl Iterator<Item = &'a &'a LinkRow>) -> Vec<Rank> {
    BTreeSet::from_iter(links.map(|it| it.reader)).into_iter().collect()
}

pub fn verdict(rows: &[LinkRow]) -> String {
    let all = rows.len();
    let has_failures = rows.iter().any(|it| it.error.is_some());
    match (rows.iter().filter(|it| it.slow).count(), has_failures) {
        (0, _) => format!("all {all} links are sound"),
        (1, false) => format!("1 of {all} links is slow"),
        (1, true) => format!("1 of {all} links has failed"),
        (slow, false) => format!("{slow} of {all} links are slow"),
        (slow, true) => format!("{slow} of {all} links are slow or have failed"),
    }
}

/// A table for each network.
pub fn tables(rows: &[LinkRow]) -> String {
    let table = |network: &[LinkRow]| {
        let table = if network.len() <= MOST_ROWS { by_link(network) } else { by_host(network) };
        format!("{}\n{table}\n", plain(&overview(network)))
    };
    Vec::from_iter(by_network(rows).map(table)).join("\n")
}

fn by_link(network: &[LinkRow]) -> String {
    let cells = |row: &LinkRow| {
        let [owner, reader] = row.ends().map(|it| it.to_string());
        let figure = |value| if row.error.is_some() { "-".into() } else { stats::show(value) };
        let state = match (&row.error, row.slow) {
            (Some(_), _) => "FAILED",
            (None, true) => "SLOW",
            (None, false) => "",
        };
        let rated = row.rated_gb_per_s.map_or("-".into(), show);
        [owner, reader, figure(row.latency_us), figure(row.gb_per_s), rated, state.into()]
    };
    let headings = ["from (owner)", "to (reader)", ">round trip µs", ">GB/s", ">rated GB/s", ""];
    output::table(headings, network.iter().map(cells))
}

fn by_host(network: &[LinkRow]) -> String {
    let mut hosts = BTreeMap::<End<'_>, [Vec<&LinkRow>; 2]>::new();
    for row in network {
        for (side, end) in row.ends().into_iter().enumerate() {
            hosts.entry(end).or_default()[side].push(row);
        }
    }
    let cells = |(end, [sent, received]): (End<'_>, [Vec<&LinkRow>; 2])| {
        let slow = sent.iter().chain(&received).filter(|it| it.slow).count();
        let [_, latency, _] = range(received.iter().copied(), |it| it.latency_us);
        let [least_sent, sends, _] = range(sent, |it| it.gb_per_s);
        let [least_received, receives, _] = range(received, |it| it.gb_per_s);
        [end.to_string(), latency, sends, least_sent, receives, least_received, slow.to_string()]
    };
    let headings = [
        "host",
        ">round trip µs",
        ">sends GB/s",
        ">least",
        ">receives GB/s",
        ">least",
        ">slow links",
    ];
    output::table(headings, hosts.into_iter().map(cells))
}

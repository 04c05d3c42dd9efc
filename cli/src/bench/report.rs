//! The page of `--report`. It has no script and loads nothing, and every text in it is escaped.

use std::collections::HashMap;
use std::time::SystemTime;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tensorlane_base::{Rank, Result, list_first};
use tensorlane_topology::show_ranges;

use super::figures;
use super::results::{Record, Results, Run, table};
use super::sizes;
use crate::invocation;
use crate::links::{LinkRow, summary};
use crate::output::plain;
use crate::roster::{Member, Roster};
use crate::stats::show;

/// Longer lists of slow links are cut.
const MOST_SLOW_LINKS: usize = 200;

pub struct Report<'a> {
    pub results: &'a Results,
    /// The results' own, and those that are drawn beside it.
    pub runs: &'a [&'a Run],
    /// Stored results have none.
    pub roster: Option<&'a Roster>,
    /// What `doctor` says, if it was asked.
    pub diagnosis: &'a [String],
    pub is_finished: bool,
}

impl Report<'_> {
    pub fn page(&self) -> Result<String> {
        let arguments = invocation::arguments().iter().map(|it| it.to_string_lossy());
        let command = format!("tensorlane {}", Vec::from_iter(arguments).join(" "));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "tensorlane report" }
                    style { (PreEscaped(include_str!("report.css"))) }
                }
                body {
                    h1 { "tensorlane report" }
                    p.aside {
                        "Version " (env!("CARGO_PKG_VERSION")) ", "
                        (humantime::format_rfc3339_seconds(SystemTime::now())) ": " code { (plain(&command)) }
                    }
                    (self.verdict())
                    (self.links())
                    (self.beside_perftest())
                    (self.benchmarks()?)
                    @if let Some(roster) = self.roster { (machines(roster)) }
                    @if !self.diagnosis.is_empty() {
                        h2 { "What doctor found" }
                        pre { @for line in self.diagnosis { (plain(line)) "\n" } }
                    }
                }
            }
        };
        Ok(page.into_string())
    }

    fn verdict(&self) -> Markup {
        let (class, word, line) = match self.results.verdict() {
            Err(line) => ("failed", "Failed", line),
            Ok(line) if !self.is_finished => ("", "Unfinished", line),
            Ok(line) if line.is_empty() => {
                ("", "Measured", "there were no links to judge, and no baseline".into())
            }
            Ok(line) => ("passed", "Passed", line),
        };
        html! {
            div.verdict.(class) {
                p { strong { (word) } @if !line.is_empty() { ": " (plain(&line)) } "." }
                @if !self.is_finished { p { "The run was still going on when this page was written." } }
                ul {
                    @for finding in self.results.findings() { li { (plain(&finding)) } }
                    @for note in &self.results.notes { li.aside { (plain(note)) } }
                }
            }
        }
    }

    fn links(&self) -> Markup {
        let links = self.results.run.links();
        let slow = Vec::from_iter(links.iter().filter(|it| it.slow));
        let cells = |link: &LinkRow| {
            let [owner, reader] = link.ends().map(|it| it.to_string());
            [owner, reader, link.attempts.to_string(), link.complaint().into()]
        };
        html! {
            @if !links.is_empty() {
                h2 { "Links" }
                @for network in summary::by_network(&links) { p { (plain(&summary::overview(network))) } }
                @for figure in figures::heat_maps(&self.results.run) { (PreEscaped(figure.svg)) }
                details { summary { "The figures" } pre { (summary::tables(&links)) } }
            }
            @if !slow.is_empty() {
                details {
                    summary { "The slow links" @if slow.len() > MOST_SLOW_LINKS { " (the first " (MOST_SLOW_LINKS) ")" } }
                    (text_table(["From", "To", "Times measured", "Why"], slow.into_iter().take(MOST_SLOW_LINKS).map(cells)))
                }
            }
        }
    }

    /// Each of perftest's rows follows ours of the same operation.
    fn beside_perftest(&self) -> Markup {
        let cells = |pair: &[Record]| {
            let (ours, theirs) = pair[0].timing().zip(pair[1].timing())?;
            let program = theirs.program.clone().filter(|_| ours.program.is_none())?;
            let [our_us, their_us] = [ours, theirs].map(|it| it.summary.median_us);
            let ratio = format!("{:.2}", our_us / their_us);
            Some([
                program,
                ours.title(),
                sizes::label(ours.bytes),
                show(their_us),
                show(our_us),
                ratio,
            ])
        };
        let rows = Vec::from_iter(self.results.run.records.windows(2).filter_map(cells));
        html! {
            @if !rows.is_empty() {
                h2 { "Beside perftest" }
                p.aside { "Both ran between the same two ports, one after the other. A ratio under 1 is in our favour." }
                (text_table(["Theirs", "Ours", "Size", "Their µs", "Our µs", "Ours / theirs"], rows))
            }
        }
    }

    fn benchmarks(&self) -> Result<Markup> {
        let curves = figures::curves(self.runs)?;
        let timings = Vec::from_iter(
            self.results.run.records.iter().filter_map(|it| Some((it.timing()?, it.comparison))),
        );
        let tables = Vec::from_iter(timings.chunk_by(|a, b| table::belong_together(a.0, b.0)));
        let mut benches = Vec::new();
        for (row, _) in &timings {
            benches.extend((!benches.contains(&&row.bench)).then_some(&row.bench));
        }
        let has_baseline = self.results.baseline.is_some();
        Ok(html! {
            @for bench in benches {
                @let own = Vec::from_iter(tables.iter().filter(|it| it[0].0.bench == *bench));
                @let has_curve = own.iter().any(|it| it.len() > 1) || self.runs.len() > 1;
                @let has_regressed = own.iter().flat_map(|it| it.iter()).any(|it| it.1.is_some_and(|it| it.regressed));
                h2 { (plain(bench)) }
                @for (_, figure) in curves.iter().filter(|it| it.0 == *bench && has_curve) { (PreEscaped(&figure.svg)) }
                details open[own.iter().all(|it| it.len() <= 2) || has_regressed] {
                    summary { "The figures" }
                    @for rows in own {
                        h4 { (plain(&rows[0].0.title())) }
                        p.aside { (plain(&rows[0].0.setting())) }
                        div.figures { table {
                            tr { @for cell in table::cells(rows[0].0, None, has_baseline) { th { (cell.heading) } } }
                            @for &(row, comparison) in *rows {
                                tr.worse[comparison.is_some_and(|it| it.regressed)] {
                                    @for cell in table::cells(row, comparison, has_baseline) { td { (plain(&cell.text)) } }
                                }
                            }
                        } }
                    }
                }
            }
        })
    }
}

/// Ranks whose hosts and settings are alike are described once, so that one that differs stands out.
fn machines(roster: &Roster) -> Markup {
    let mut alike = HashMap::<_, Vec<Rank>>::new();
    for (rank, member) in roster.members.iter().enumerate() {
        alike.entry(&member.machine).or_default().push(rank);
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|it| it.1[0]);
    let hosts = |ranks: &[Rank]| {
        let mut labels =
            Vec::from_iter(ranks.iter().map(|&rank| (roster.host_of(rank), roster.label(rank))));
        labels.sort();
        labels.dedup();
        list_first(labels.into_iter().map(|it| it.1), 8)
    };
    let share = |(rank, member): (Rank, &Member)| {
        let interface = member.interface.as_ref().map_or(String::new(), |it| match it.mbit_per_s {
            Some(speed) => format!("{}, {speed} Mb/s", it.name),
            None => it.name.clone(),
        });
        let locality = &member.locality;
        [
            rank.to_string(),
            locality.host.clone(),
            member.address.to_string(),
            interface,
            show_ranges(&locality.cpus),
            locality.numa.to_string(),
            locality.nics.join(" "),
            locality.gpu.clone().unwrap_or_default(),
        ]
    };
    html! {
        h2 { "The machine" }
        @for (machine, ranks) in alike {
            h3 { "Ranks " (show_ranges(&ranks)) ", on " (plain(&hosts(&ranks))) }
            table { @for (name, value) in &machine.0 { tr { th { (plain(name)) } td { (plain(value)) } } } }
        }
        details open[roster.members.len() <= 16] {
            summary { "Each rank's share" }
            (text_table(
                ["Rank", "Host", "Address", "Interface", "CPUs", "NUMA node", "NICs", "GPU"],
                roster.members.iter().enumerate().map(share),
            ))
        }
    }
}

fn text_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Markup {
    html! {
        table {
            tr { @for heading in headings { th { (heading) } } }
            @for row in rows { tr { @for cell in row { td { (plain(&cell)) } } } }
        }
    }
}

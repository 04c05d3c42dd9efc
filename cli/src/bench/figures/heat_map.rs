//! The links of each network, with a row for each owner and a column for each reader.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::figure::{Figure, WIDTH, label};
use crate::bench::results::Run;
use crate::links::{End, LinkRow, show_speed, summary};
use crate::output::plain;
use crate::stats::show;

/// With more hosts, a cell stands for a block of them and shows its worst link.
const MOST_CELLS: usize = 64;
const LEFT: f64 = 190.0;
const TOP: f64 = 64.0;
const LARGEST_CELL: f64 = 50.0;
const SLOW: &str = "#c4271b";

#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Bandwidth,
    Latency,
}

impl Measure {
    fn of(self, link: &LinkRow) -> f64 {
        if self == Self::Bandwidth { link.gb_per_s } else { link.latency_us }
    }

    /// Higher is better, and 0 is a failure.
    fn merit(self, link: &LinkRow) -> f64 {
        match self {
            _ if link.error.is_some() => 0.0,
            Self::Bandwidth => link.gb_per_s,
            Self::Latency => 1.0 / link.latency_us,
        }
    }
}

pub fn heat_maps(run: &Run) -> Vec<Figure> {
    let links = run.links();
    let both =
        |network| [Measure::Bandwidth, Measure::Latency].map(|it| heat_map(&run.name, network, it));
    summary::by_network(&links).flat_map(both).collect()
}

fn heat_map(run: &str, links: &[LinkRow], measure: Measure) -> Figure {
    let ends = Vec::from_iter(BTreeSet::from_iter(links.iter().flat_map(LinkRow::ends)));
    let block = ends.len().div_ceil(MOST_CELLS);
    let count = ends.len().div_ceil(block);
    let side = ((f64::from(WIDTH) - LEFT - 16.0) / count as f64).min(LARGEST_CELL).floor();
    let mut cells = BTreeMap::<[usize; 2], &LinkRow>::new();
    for link in links {
        let place = link.ends().map(|end| ends.binary_search(&end).unwrap_or(0) / block);
        let worst = cells.entry(place).or_insert(link);
        if (!link.slow, measure.merit(link)) < (!worst.slow, measure.merit(worst)) {
            *worst = link;
        }
    }
    let best = links.iter().map(|it| measure.merit(it)).fold(0.0, f64::max);
    let bottom = TOP + side * count as f64;
    let height = bottom as u32 + 44;
    let unit = if measure == Measure::Bandwidth { "GB/s" } else { "round trip in µs" };
    let of_run = if run.is_empty() { String::new() } else { format!("{}: ", label(run, 30)) };
    let blocks = if block > 1 {
        format!(" A cell is the worst link of {block} by {block} hosts.")
    } else {
        String::new()
    };
    let labelled =
        |room: f64| ends.iter().step_by(block).enumerate().step_by((room / side).ceil() as usize);
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height)
            viewBox={ "0 0 " (WIDTH) " " (height) } font-family="sans-serif" font-size="12" {
            rect width=(WIDTH) height=(height) fill="white" {}
            text x="16" y="24" font-size="17" { (of_run) (label(&summary::title(links), 40)) ": " (unit) }
            text x=(LEFT - 8.0) y=(TOP - 8.0) text-anchor="end" fill="#666" { "from host, to rank" }
            @for (place, end) in labelled(30.0) {
                text x=(LEFT + side * (place as f64 + 0.5)) y=(TOP - 8.0) text-anchor="middle" { (end.rank) }
            }
            @for (place, end) in labelled(13.0) {
                text x=(LEFT - 8.0) y=(TOP + side * (place as f64 + 0.5) + 4.0) text-anchor="end" {
                    (label(end.host, 20)) " (" (end.rank) ")"
                    title { (plain(&End::to_string(end))) }
                }
            }
            @for (&[row, column], link) in &cells {
                (cell(link, measure, measure.merit(link) / best, [LEFT + side * column as f64, TOP + side * row as f64], side))
            }
            text x="16" y=(bottom + 26.0) fill="#666" { "Darker blue is better, and red is slow or has failed." (blocks) }
        }
    };
    Figure { svg: svg.into_string(), height }
}

/// `share` is the link's merit over the best one's.
fn cell(link: &LinkRow, measure: Measure, share: f64, [x, y]: [f64; 2], side: f64) -> Markup {
    let share = if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) };
    let mix = |light: f64, dark: f64| (light + (dark - light) * share) as u8;
    let blue =
        format!("#{:02x}{:02x}{:02x}", mix(232.0, 12.0), mix(241.0, 84.0), mix(250.0, 150.0));
    // A link whose bandwidth is low may well have a good round trip.
    let is_red = link.slow && (measure == Measure::Bandwidth || share < 1.0 / 3.0);
    let [owner, reader] = link.ends();
    let figures = match link.error {
        Some(_) => String::new(),
        None => format!("{}, {} µs. ", show_speed(link.gb_per_s), show(link.latency_us)),
    };
    let value = if link.error.is_some() { "failed".into() } else { show(measure.of(link)) };
    html! {
        g {
            title { (plain(&format!("From {owner} to {reader}: {figures}{}", link.complaint()))) }
            rect x=(x) y=(y) width=(side - 1.0) height=(side - 1.0) fill=(if is_red { SLOW } else { &blue }) {}
            @if side >= 48.0 {
                text x=(x + side / 2.0) y=(y + side / 2.0 + 4.0) text-anchor="middle"
                    fill=(if is_red || share > 0.55 { "white" } else { "black" }) { (value) }
            }
        }
    }
}

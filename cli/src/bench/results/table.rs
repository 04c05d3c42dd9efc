//! Rows as the cells of a table, for the terminal and for the report.

use super::record::Comparison;
use super::row::Row;
use crate::bench::sizes;
use crate::stats::show;

pub struct Cell {
    pub heading: &'static str,
    /// On a terminal. It is fixed, since each row is printed as soon as it is measured.
    pub width: usize,
    pub text: String,
}

/// Whether two rows go in one table.
pub fn belong_together(one: &Row, other: &Row) -> bool {
    one.title() == other.title() && one.setting() == other.setting()
}

pub fn cells(row: &Row, comparison: Option<Comparison>, has_baseline: bool) -> Vec<Cell> {
    let summary = row.summary;
    let has_bytes = row.kind().is_none_or(|it| it.has_size());
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    // Other programs, and files of the first release, do not give every figure.
    let known = |value: f64| Some(if value > 0.0 { show(value) } else { "-".into() });
    let count = |value: usize| Some(if value > 0 { value.to_string() } else { "-".into() });
    let verdict = comparison.map_or("-".into(), |it| {
        format!("{:.2}{}", it.baseline_ratio, if it.regressed { " WORSE" } else { "" })
    });
    let cells = [
        ("size", 9, has_bytes.then(|| sizes::label(row.bytes))),
        ("samples", 7, count(summary.samples)),
        ("mean of", 7, count(row.mean_of)),
        ("min µs", 8, known(summary.min_us)),
        ("median µs", 9, known(summary.median_us)),
        ("p99 µs", 8, known(summary.p99_us)),
        ("p99.9 µs", 8, known(summary.p999_us)),
        ("max µs", 8, known(summary.max_us)),
        ("spread", 6, Some(summary.spread.map_or("-".into(), percent))),
        ("GB/s", 8, has_bytes.then(|| show(row.gb_per_s))),
        ("bus GB/s", 8, row.bus_gb_per_s.map(show)),
        (
            "messages/s",
            10,
            row.messages_per_s.map(|it| if it < 100.0 { show(it) } else { format!("{it:.0}") }),
        ),
        ("fastest µs", 10, row.has_many_pairs().then(|| show(row.fastest_rank_us))),
        ("slowest rank", 12, row.has_many_pairs().then(|| row.slowest_rank.to_string())),
        ("alone µs", 8, row.alone_us.map(show)),
        ("overlap", 7, row.overlap.map(percent)),
        ("path", 6, (row.device == "gpu").then(|| row.gpu_path.clone().unwrap_or_default())),
        ("/ baseline", 10, has_baseline.then_some(verdict)),
    ];
    let cell =
        |(heading, width, text): (_, _, Option<_>)| Some(Cell { heading, width, text: text? });
    cells.into_iter().filter_map(cell).collect()
}

/// One line of a terminal's table.
pub fn line(cells: &[Cell], pick: impl Fn(&Cell) -> &str) -> String {
    Vec::from_iter(cells.iter().map(|it| format!("{:>1$}", pick(it), it.width))).join("  ")
}

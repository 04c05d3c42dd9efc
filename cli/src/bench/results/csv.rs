//! Rows as CSV, with the names that they have in JSON.

use serde_json::Value;
use tensorlane_base::{Result, error};

use crate::output::plain;

const SHARED: &str =
    "bench transport bytes samples min_us median_us mean_us p99_us p999_us max_us spread gb_per_s";
const OF_TIMINGS: &str = "mean_of bus_gb_per_s messages_per_s fastest_rank_us slowest_rank_us slowest_rank overlap alone_us \
    compute_us device gpu_path mode touch huge_pages dtype op root in_place window bidirectional ranks pairs \
    hosts devices binding program";
const OF_LINKS: &str = "reader owner slow rail reader_host owner_host reader_device owner_device reader_cpus \
    owner_cpus latency_us latency_min_us latency_p99_us rated_gb_per_s typical_gb_per_s attempts why \
    cause";
const LAST: &str = "baseline_ratio allowed_ratio regressed error version";

pub fn columns(has_timings: bool, has_links: bool) -> Vec<&'static str> {
    let groups = [
        Some(SHARED),
        has_timings.then_some(OF_TIMINGS),
        has_links.then_some(OF_LINKS),
        Some(LAST),
    ];
    groups.into_iter().flatten().flat_map(str::split_whitespace).collect()
}

/// One line, without its end.
pub fn line(columns: &[&str], row: &Value) -> Result<String> {
    let mut line = Vec::new();
    let mut writer = ::csv::Writer::from_writer(&mut line);
    let written = writer.write_record(columns.iter().map(|&it| cell(&row[it])));
    written.map_err(|cause| error!(Internal, "cannot write CSV: {cause}"))?;
    drop(writer);
    Ok(String::from_utf8_lossy(&line).trim_end_matches('\n').into())
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => inert(&plain(text)),
        Value::Array(all) if all.iter().all(Value::is_string) => {
            Vec::from_iter(all.iter().map(cell)).join(" ")
        }
        Value::Array(_) | Value::Object(_) => inert(&plain(&value.to_string())),
        other => other.to_string(),
    }
}

/// Puts an apostrophe before whatever a spreadsheet would run as a formula. One that is set to split at
/// semicolons starts a cell after each of those too.
fn inert(text: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    text.split_inclusive(';').map(guard).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;
    use crate::bench::results::record::{Comparison, Figures, Record};

    #[test]
    fn every_field_has_a_column() {
        let comparison =
            Some(Comparison { baseline_ratio: 1.0, allowed_ratio: 1.0, regressed: false });
        for figures in [Figures::Timing(Default::default()), Figures::Link(Default::default())] {
            let is_link = matches!(figures, Figures::Link(_));
            let row = json!(Record { figures, comparison });
            let fields = BTreeSet::from_iter(
                row.as_object().unwrap().keys().map(String::as_str).chain(["error"]),
            );
            assert_eq!(fields, BTreeSet::from_iter(columns(!is_link, is_link)));
        }
    }

    #[test]
    fn text_stays_text() {
        let row =
            json!({ "a": "=1+1", "b": ["@x", "y"], "c": "x,\"y\"\n;-z", "d": -1.5, "e": " +1" });
        let line = line(&["a", "b", "c", "d", "e", "f"], &row).unwrap();
        assert_eq!(line, r#"'=1+1,'@x y,"x,""y""\n;'-z",-1.5,' +1,"#);
    }
}

//! `tensorlane dumps`: lists and prints what the debugger has dumped.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};
use tensorlane_base::{Result, complain, ensure};
use tensorlane_debugger::Selector;
use tensorlane_debugger::dumps::{self, Dump, Label};
use tensorlane_kernels::debug::NonFinite;
use tensorlane_tensor::Tensor;

use crate::output::{self, plain, table};
use crate::values;

const SUMMARY: [&str; 12] = [
    "initialized",
    "elements",
    "NaN",
    "-inf",
    "negative",
    "zero",
    "positive",
    "+inf",
    "min",
    "max",
    "mean",
    "variance",
];

#[derive(clap::Args)]
pub struct Args {
    /// The folder that was given to --dump, or in a file:// debug URL
    dir: PathBuf,
    /// Print the tensors whose NODE or NODE:SLOT is this name, or matches this regular expression
    /// whole. With none, all are listed
    pattern: Vec<String>,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mut all = dumps::list(&args.dir)?;
    ensure!(!all.is_empty(), NotFound, "there are no dumps in {}", args.dir.display());
    let first = all[0].label.micros;
    let selectors = Vec::from_iter(args.pattern.iter().map(|it| Selector::pattern(it)));
    let picks =
        |selector: &Selector, dump: &Dump| selector.picks(&dump.label.node, dump.label.slot);
    if let Some(idle) = selectors.iter().find(|it| !all.iter().any(|dump| picks(it, dump))) {
        return Err(idle.no_match_error("dump"));
    }
    let is_listing = selectors.is_empty();
    all.retain(|dump| is_listing || selectors.iter().any(|it| picks(it, dump)));

    // A damaged file is reported, and hides none of the others.
    let mut status = ExitCode::SUCCESS;
    let read = all.iter().filter_map(|dump| {
        let tensor = dump.read().inspect_err(|error| {
            complain(error);
            status = ExitCode::FAILURE;
        });
        Some((dump, tensor.ok()?))
    });
    if args.json {
        output::print(Value::from_iter(read.map(|(dump, it)| to_json(dump, it, !is_listing))))?;
    } else if is_listing {
        let headings = [">ms", "tensor", "debug op", "device", "value", ">NaN", ">inf"];
        output::print(table(headings, read.map(|(dump, it)| to_row(&dump.label, first, it))))?;
    } else {
        read.map(|(dump, it)| to_text(&dump.label, first, it)).try_for_each(output::print)?;
    }
    Ok(status)
}

/// Counts the NaNs and infinities in the watched tensor. A count is `None` if the dump does not
/// show it.
fn count_bad(label: &Label, tensor: Option<&Tensor>) -> [Option<u64>; 2] {
    let Some(tensor) = tensor else { return [None; 2] };
    match (&*label.op, tensor.as_slice::<i64>(), tensor.as_slice::<f64>()) {
        ("DebugNanCount", Ok(&[count]), _) => [Some(count as u64), None],
        ("DebugNumericSummary", _, Ok(&[_, _, nans, low, _, _, _, high, ..])) => {
            [nans, low + high].map(|it| Some(it as u64))
        }
        _ => {
            let NonFinite { nans, infinities, .. } = NonFinite::of(tensor).unwrap_or_default();
            [nans, infinities].map(|it| Some(it as u64))
        }
    }
}

fn to_json(Dump { label, path }: &Dump, tensor: Option<Tensor>, has_values: bool) -> Value {
    let tensor = tensor.as_ref();
    let [nans, infinities] = count_bad(label, tensor);
    let mut row = json!({
        "node": label.node, "slot": label.slot, "debug_op": label.op, "device": label.device,
        "time_us": label.micros, "file": path.to_string_lossy(), "nans": nans, "infinities": infinities,
        "dtype": tensor.map(|it| it.dtype().name()), "shape": tensor.map(Tensor::shape),
    });
    if has_values {
        row["values"] = tensor.and_then(values::to_json).into();
    }
    row
}

fn to_row(label: &Label, first: u64, tensor: Option<Tensor>) -> [String; 7] {
    let Label { micros, device, node, slot, op } = label;
    let [nans, infinities] =
        count_bad(label, tensor.as_ref()).map(|it| it.map_or(String::new(), |it| it.to_string()));
    let time = (micros - first) as f64 / 1e3;
    let value = tensor.map_or("none".into(), |it| format!("{it:?}"));
    [
        format!("{time:.3}"),
        format!("{node}:{slot}"),
        op.clone(),
        device.clone(),
        value,
        nans,
        infinities,
    ]
}

fn to_text(label: &Label, first: u64, tensor: Option<Tensor>) -> String {
    let figures = tensor.as_ref().and_then(|it| it.as_slice::<f64>().ok());
    let body = match figures.filter(|_| label.op == "DebugNumericSummary") {
        Some(all) => SUMMARY
            .iter()
            .zip(all)
            .skip(1)
            .map(|(name, it)| format!("  {name:<9} {it}\n"))
            .collect(),
        None => tensor.as_ref().map(values::to_text).unwrap_or_default(),
    };
    let [time, name, op, device, value, ..] = to_row(label, first, tensor);
    format!("{}\n{body}", plain(&format!("{name} {op} on {device} at {time} ms: {value}")))
}

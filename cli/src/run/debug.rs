//! The flags for tracing and debugging a run's steps.

use std::path::PathBuf;

use tensorlane_debugger::{DebugOp, Selector, Watch};
use tensorlane_master::{Inspect, Master};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Write the last step's timings on all ranks as a Chrome trace
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Dump the tensors whose NODE or NODE:SLOT is this name, or matches this regular expression whole
    #[arg(long, value_name = "PATTERN", requires = "dump")]
    watch: Vec<String>,
    /// The folder for dumps, which `tensorlane dumps` reads. With no --watch, every tensor is dumped
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// What to dump of each
    #[arg(
        long,
        value_name = "OP,...",
        value_enum,
        value_delimiter = ',',
        default_value = "identity",
        requires = "dump"
    )]
    debug_op: Vec<Op>,
    /// Stop at the first NaN or infinity, and name the node that gave it
    #[arg(long)]
    check_numerics: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Op {
    /// The tensor
    Identity,
    /// How many NaNs it has
    NanCount,
    /// Its counts of each class of number, its range, mean and variance
    NumericSummary,
}

impl Args {
    pub fn is_used(&self) -> bool {
        self.trace.is_some() || self.dump.is_some() || self.check_numerics
    }

    /// Builds the inspection options that apply to every step.
    pub fn inspect(&self, master: &Master) -> Inspect {
        let mut inspect = Inspect { check_numerics: self.check_numerics, ..Inspect::default() };
        let Some(folder) = &self.dump else { return inspect };
        let sink = master.dump_folder(folder, master.dump_allowance());
        let all = self.watch.is_empty().then_some(Selector::Exact(None, None));
        for selector in self.watch.iter().map(|it| Selector::pattern(it)).chain(all) {
            inspect.watches.extend(self.debug_op.iter().map(|op| {
                let op = match op {
                    Op::Identity => DebugOp::Identity,
                    Op::NanCount => DebugOp::NanCount,
                    Op::NumericSummary => DebugOp::NumericSummary,
                };
                Watch { is_required: true, ..Watch::new(selector.clone(), op, sink.clone()) }
            }));
        }
        inspect
    }
}

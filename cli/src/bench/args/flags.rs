//! The flags, as they are typed.

use std::path::PathBuf;

use tensorlane_base::Rank;

use crate::bench::kinds::{Bench, Mode};
use crate::job::{self, Device};
use crate::output;

const MOST_SAMPLES: i64 = 100_000_000;
const MOST_WINDOW: i64 = 65_536;

#[derive(clap::Args)]
pub struct Args {
    pub bench: Bench,
    /// For show: files that --json wrote
    #[arg(value_name = "FILE.json")]
    pub files: Vec<PathBuf>,
    /// Sizes and ranges, such as 8,4K or 8:64M (doubling), 8:64M:4 or 1K:8K:+1K. K, M and G are binary
    /// [default: 8,4K,64K,1M,64M]
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true)]
    pub(super) sizes: Vec<String>,
    /// The most time for each size or link [default: 2s, or no limit with --samples; for links, 200ms]
    #[arg(long, value_name = "TIME")]
    pub(super) time: Option<String>,
    /// Timed samples for each size [default: from thousands for small sizes down to 10]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..=MOST_SAMPLES))]
    pub(super) samples: Option<u32>,
    /// How many operations each sample is the mean of; 1 shows the true tail [default: 16 up to 4K, or else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_WINDOW))]
    pub(super) mean_of: Option<u32>,
    /// Samples to throw away first [default: a tenth of the samples]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(..=MOST_SAMPLES))]
    pub(super) warmup: Option<u32>,

    /// The two ranks; repeat it for several pairs at once [default: on two hosts, if the job has several]
    #[arg(long, value_name = "A,B", allow_hyphen_values = true, help_heading = "Ranks")]
    pub(super) pair: Vec<String>,
    /// How many pairs run at once, across hosts: a number, or all
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    pub(super) pairs: Option<String>,
    /// The root of a collective or of incast [default: each rank in turn; for incast, 0]
    #[arg(long, value_name = "RANK", help_heading = "Ranks")]
    pub(super) root: Option<Rank>,

    /// Where the bytes start and end [default: copy; a step's edges are views]
    #[arg(long, help_heading = "Transfers")]
    pub(super) mode: Option<Mode>,
    /// Whose memory the tensors are in
    #[arg(long, value_enum, default_value_t = Device::Cpu, help_heading = "Transfers")]
    pub(super) device: Device,
    /// Also time the sender writing and the receiver reading every byte
    #[arg(long, help_heading = "Transfers")]
    pub(super) touch: bool,
    /// With --mode foreign or register, ask for huge pages, as NumPy does for large arrays
    #[arg(long, help_heading = "Transfers")]
    pub(super) huge_pages: bool,
    /// Both ranks of a pair send, or read, at once
    #[arg(long, help_heading = "Transfers")]
    pub(super) bidirectional: bool,
    /// Tensors sent for each acknowledgement, or reads under way at once [default: 64 sends up to 1M, or else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_WINDOW), help_heading = "Transfers")]
    pub(super) window: Option<u32>,
    /// Compute between starting each operation and waiting for it, and report how much that hides
    #[arg(long, help_heading = "Transfers")]
    pub(super) overlap: bool,

    /// Dtypes, or all: float16, bfloat16, float32, float64, int8 to int64, uint8 to uint64 [default: float32]
    #[arg(long, value_delimiter = ',', help_heading = "Collectives")]
    pub(super) dtype: Vec<String>,
    /// Reductions, or all: sum, product, min, max, mean, band, bor, bxor [default: sum]
    #[arg(long, value_delimiter = ',', help_heading = "Collectives")]
    pub(super) op: Vec<String>,
    /// The result of allreduce replaces its input, as it always does with --mode foreign
    #[arg(long, help_heading = "Collectives")]
    pub(super) in_place: bool,

    /// How many partners each host is measured with [default: all; for accept, as many as fit a minute]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Links")]
    pub(super) rounds: Option<u32>,
    /// The least Gb/s that is not slow [default: by the ports' rated speed]
    #[arg(long, value_name = "GBIT", help_heading = "Links")]
    pub(super) min_gbit: Option<f64>,

    /// Print one JSON array of rows
    #[arg(long, help_heading = "Results")]
    pub json: bool,
    /// Print the rows as CSV
    #[arg(long, conflicts_with = "json", help_heading = "Results")]
    pub csv: bool,
    /// Compare with what an earlier run's --json printed, and fail if this one is slower
    #[arg(long, value_name = "FILE.json", help_heading = "Results")]
    pub baseline: Option<PathBuf>,
    /// How much longer than in the baseline a row may take, besides the two runs' spread [default: 20%]
    #[arg(long, value_name = "PERCENT", requires = "baseline", help_heading = "Results")]
    pub(super) tolerance: Option<String>,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = output::file_in("svg"), help_heading = "Results")]
    pub plot: Option<PathBuf>,
    /// Also draw an earlier run's --json, in the plot and the report; may be repeated
    #[arg(long, value_name = "FILE.json", help_heading = "Results")]
    pub overlay: Vec<PathBuf>,
    /// Also write one page with the machine, curves, heat maps and verdicts [default for accept: tensorlane-report.html]
    #[arg(long, value_name = "FILE.html", value_parser = output::file_in("html"), help_heading = "Results")]
    pub report: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Job")]
    pub job: job::Args,
}

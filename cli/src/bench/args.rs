//! The flags of `tensorlane bench`, and the plans that they ask for.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use tensorlane_base::settings::parse_duration;
use tensorlane_base::{Context, Rank, Result, bail, ensure, error};

use super::kinds::{Bench, Mode, Number, Op, name};
use super::plan::{Limits, Plan, Who};
use super::sizes;
use crate::job::{self, Device};
use crate::{links, output};

const DEFAULT_BUDGET: Duration = Duration::from_secs(2);
const LONGEST_BUDGET: Duration = Duration::from_secs(24 * 3600);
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
    sizes: Vec<String>,
    /// The most time for each size or link [default: 2s, or no limit with --samples; for links, 200ms]
    #[arg(long, value_name = "TIME")]
    time: Option<String>,
    /// Timed samples for each size [default: from thousands for small sizes down to 10]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..=MOST_SAMPLES))]
    samples: Option<u32>,
    /// How many operations each sample is the mean of; 1 shows the true tail [default: 16 up to 4K, or else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_WINDOW))]
    mean_of: Option<u32>,
    /// Samples to throw away first [default: a tenth of the samples]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(..=MOST_SAMPLES))]
    warmup: Option<u32>,

    /// The two ranks; repeat it for several pairs at once [default: on two hosts, if the job has several]
    #[arg(long, value_name = "A,B", allow_hyphen_values = true, help_heading = "Ranks")]
    pair: Vec<String>,
    /// How many pairs run at once, across hosts: a number, or all
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    pairs: Option<String>,
    /// The root of a collective or of incast [default: each rank in turn; for incast, 0]
    #[arg(long, value_name = "RANK", help_heading = "Ranks")]
    root: Option<Rank>,

    /// Where the bytes start and end [default: copy; a step's edges are views]
    #[arg(long, help_heading = "Transfers")]
    mode: Option<Mode>,
    /// Whose memory the tensors are in
    #[arg(long, value_enum, default_value_t = Device::Cpu, help_heading = "Transfers")]
    device: Device,
    /// Also time the sender writing and the receiver reading every byte
    #[arg(long, help_heading = "Transfers")]
    touch: bool,
    /// With --mode foreign or register, ask for huge pages, as NumPy does for large arrays
    #[arg(long, help_heading = "Transfers")]
    huge_pages: bool,
    /// Both ranks of a pair send, or read, at once
    #[arg(long, help_heading = "Transfers")]
    bidirectional: bool,
    /// Tensors sent for each acknowledgement, or reads under way at once [default: 64 sends up to 1M, or else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_WINDOW), help_heading = "Transfers")]
    window: Option<u32>,
    /// Compute between starting each operation and waiting for it, and report how much that hides
    #[arg(long, help_heading = "Transfers")]
    overlap: bool,

    /// Dtypes, or all: float16, bfloat16, float32, float64, int8 to int64, uint8 to uint64 [default: float32]
    #[arg(long, value_delimiter = ',', help_heading = "Collectives")]
    dtype: Vec<String>,
    /// Reductions, or all: sum, product, min, max, mean, band, bor, bxor [default: sum]
    #[arg(long, value_delimiter = ',', help_heading = "Collectives")]
    op: Vec<String>,
    /// The result of allreduce replaces its input, as it always does with --mode foreign
    #[arg(long, help_heading = "Collectives")]
    in_place: bool,

    /// How many partners each host is measured with [default: all; for accept, as many as fit a minute]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Links")]
    rounds: Option<u32>,
    /// The least Gb/s that is not slow [default: by the ports' rated speed]
    #[arg(long, value_name = "GBIT", help_heading = "Links")]
    min_gbit: Option<f64>,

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
    tolerance: Option<String>,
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

impl Args {
    /// Refuses a flag that would have no effect.
    pub fn check_flags(&self) -> Result<()> {
        let bench = self.bench;
        let is_host_copy =
            self.device == Device::Cpu && self.mode.is_none_or(|it| it == Mode::Copy);
        let is_streamed_pair = matches!(bench, Bench::Bandwidth | Bench::Rate | Bench::Get);
        let measures_links = matches!(bench, Bench::Links | Bench::Accept);
        let has_tensors = bench.moves_tensors() || bench.runs_graphs();
        let is_call = matches!(bench, Bench::Latency | Bench::Get) || bench.collective().is_some();
        let is_windowed =
            bench == Bench::Get && (self.window.is_some() || self.device == Device::Gpu);
        let flags = [
            ("--sizes", !self.sizes.is_empty(), bench.has_size() && bench != Bench::Accept),
            ("--time", self.time.is_some(), bench != Bench::Show),
            ("--samples", self.samples.is_some(), bench.is_sweep()),
            ("--warmup", self.warmup.is_some(), bench.is_sweep()),
            ("--mean-of", self.mean_of.is_some(), is_call && !is_windowed && !self.overlap),
            ("--pair", !self.pair.is_empty(), bench.has_pair() || bench == Bench::Accept),
            ("a second --pair", self.pair.len() > 1, bench.has_many_pairs()),
            ("--pairs", self.pairs.is_some(), bench.has_many_pairs()),
            ("--root", self.root.is_some(), bench.has_root() || bench == Bench::Incast),
            ("--mode", self.mode.is_some(), has_tensors),
            (
                "--device gpu",
                self.device == Device::Gpu,
                bench.moves_tensors() && bench != Bench::Incast,
            ),
            ("--touch", self.touch, has_tensors),
            ("--bidirectional", self.bidirectional, is_streamed_pair),
            ("--window", self.window.is_some(), bench.is_stream() || bench == Bench::Get),
            ("--overlap", self.overlap, bench.is_stream() || bench.collective().is_some()),
            ("--dtype", !self.dtype.is_empty(), bench.has_dtype()),
            ("--op", !self.op.is_empty(), bench.reduces()),
            ("--in-place", self.in_place, bench == Bench::Allreduce),
            ("--rounds", self.rounds.is_some(), measures_links),
            ("--min-gbit", self.min_gbit.is_some(), measures_links),
        ];
        if let Some((flag, ..)) = flags.iter().find(|(_, is_given, applies)| *is_given && !applies)
        {
            bail!(InvalidArgument, "bench {} does not take {flag}", name(bench));
        }
        let conflicts = [
            (
                bench == Bench::Show && self.files.is_empty(),
                "bench show needs a file that --json wrote",
            ),
            (
                bench != Bench::Show && !self.files.is_empty(),
                "only bench show takes files; give results to --baseline or --overlay, and list values with commas",
            ),
            (self.pairs.is_some() && !self.pair.is_empty(), "give either --pair or --pairs"),
            (
                bench.runs_graphs() && self.mode.is_some_and(|it| it != Mode::View),
                "this benchmark always uses views; leave out --mode",
            ),
            (
                self.mode == Some(Mode::View) && (bench == Bench::Get || bench.has_dtype()),
                "this benchmark ends in a copy; use --mode copy or foreign",
            ),
            (
                self.huge_pages && self.mode != Some(Mode::Foreign) && bench != Bench::Register,
                "--huge-pages is for the heap memory of --mode foreign",
            ),
            (
                self.device == Device::Gpu
                    && (self.touch || self.mode.is_some_and(|it| it != Mode::Copy)),
                "--device gpu takes no --mode or --touch",
            ),
            (
                bench == Bench::Incast && !is_host_copy,
                "incast is of registered memory; leave out --mode",
            ),
            (
                self.overlap && (!is_host_copy || self.touch),
                "--overlap is of registered host memory, with no --mode, --device or --touch",
            ),
            (
                !self.overlay.is_empty()
                    && self.plot.is_none()
                    && self.report.is_none()
                    && bench != Bench::Accept,
                "--overlay is for --plot or --report",
            ),
        ];
        let conflict = conflicts.iter().find(|it| it.0);
        conflict.map_or(Ok(()), |(_, message)| Err(error!(InvalidArgument, "{message}")))
    }

    pub fn budget(&self) -> Result<Option<Duration>> {
        let parse = |text: &String| {
            let time = parse_duration(text).context(|| format!("--time {text:?}"))?;
            ensure!(
                !time.is_zero() && time <= LONGEST_BUDGET,
                InvalidArgument,
                "--time must be above 0, and at most a day"
            );
            Ok(time)
        };
        self.time.as_ref().map(parse).transpose()
    }

    pub fn tolerance(&self) -> Result<f64> {
        let Some(text) = &self.tolerance else { return Ok(0.2) };
        let percent = text.strip_suffix('%').and_then(|it| it.trim().parse::<f64>().ok());
        let percent = percent.filter(|it| it.is_finite() && *it >= 0.0);
        percent.map(|it| it / 100.0).ok_or_else(|| {
            error!(InvalidArgument, "--tolerance {text:?}: expected a share such as 10%")
        })
    }

    pub fn link_options(&self) -> Result<links::Options> {
        let full = links::Options::FULL;
        let most_bytes = match sizes::parse(&self.sizes, 1)?[..] {
            [] => None,
            [bytes] if bytes > 0 => Some(bytes),
            _ => bail!(
                InvalidArgument,
                "bench links takes one size above 0, that of its largest reads"
            ),
        };
        let is_speed = self.min_gbit.is_none_or(|it| it.is_finite() && it >= 0.0);
        ensure!(is_speed, InvalidArgument, "--min-gbit must be a number from 0");
        Ok(links::Options {
            budget: self.budget()?.unwrap_or(full.budget),
            most_bytes,
            most_rounds: self.rounds.map_or(full.most_rounds, |it| it as usize),
            floor: self.min_gbit.map(|it| it / 8.0),
        })
    }

    /// The pairs that were named, in a job of `size` ranks.
    pub fn named_pairs(&self, size: usize) -> Result<Vec<[Rank; 2]>> {
        let mut used = BTreeSet::new();
        let mut parse = |text: &str| {
            let ranks = Vec::from_iter(text.split([',', ':']).map(|it| it.trim().parse::<Rank>()));
            let [Ok(one), Ok(other)] = ranks[..] else {
                bail!(InvalidArgument, "expected two ranks, such as 0,4")
            };
            ensure!(one != other, InvalidArgument, "the two ranks must differ");
            ensure!(
                one.max(other) < size,
                InvalidArgument,
                "the job has only ranks 0 to {}",
                size - 1
            );
            ensure!(
                used.insert(one) && used.insert(other),
                InvalidArgument,
                "a rank can be in only one pair"
            );
            ensure!(
                one == 0 || !self.bench.runs_graphs(),
                InvalidArgument,
                "graphs are run from rank 0, so it must be first"
            );
            Ok([one, other])
        };
        self.pair.iter().map(|text| parse(text).context(|| format!("--pair {text:?}"))).collect()
    }

    fn who(&self, size: usize) -> Result<Option<Who>> {
        let named = self.named_pairs(size)?;
        Ok(match self.pairs.as_deref() {
            None => (!named.is_empty()).then_some(Who::Pairs(named)),
            Some("all") => Some(Who::Across(usize::MAX)),
            Some(text) => match text.parse() {
                Ok(count @ 1..) if count <= size / 2 => Some(Who::Across(count)),
                _ => bail!(
                    InvalidArgument,
                    "--pairs {text:?}: expected all, or a number from 1 to {}",
                    size / 2
                ),
            },
        })
    }

    /// One plan for each dtype and reduction, in a job of `size` ranks.
    pub fn plans(&self, size: usize) -> Result<Vec<Plan>> {
        let bench = self.bench;
        let is_rank = self.root.is_none_or(|root| root < size);
        ensure!(is_rank, InvalidArgument, "--root: the job has only ranks 0 to {}", size - 1);
        let limits = Limits {
            samples: self.samples.map(|it| it as usize),
            warmup: self.warmup.map(|it| it as usize),
            budget: self.budget()?.or(self.samples.is_none().then_some(DEFAULT_BUDGET)),
        };
        let usual = Plan::new(bench, Vec::new(), limits);
        let mode = if bench.runs_graphs() { Mode::View } else { self.mode.unwrap_or(Mode::Copy) };
        let common = Plan {
            who: self.who(size)?.unwrap_or(usual.who),
            mode,
            device: self.device,
            touch: self.touch || mode == Mode::View,
            huge_pages: self.huge_pages,
            bidirectional: self.bidirectional,
            overlap: self.overlap,
            in_place: self.in_place || (bench == Bench::Allreduce && mode == Mode::Foreign),
            window: self.window.map(|it| it as usize),
            mean_of: self.mean_of.map(|it| it as usize),
            root: self.root,
            ..usual
        };
        let dtypes = choices("--dtype", &self.dtype, bench.default_dtype())?;
        let ops = choices("--op", &self.op, bench.default_op())?;
        let asks_for_all = self.dtype.iter().chain(&self.op).any(|it| it == "all");
        let mut plans = Vec::new();
        for &dtype in &dtypes {
            for &op in &ops {
                if op.suits(bench, dtype) {
                    plans.push(Plan { sizes: self.sizes_of(dtype)?, dtype, op, ..common.clone() });
                } else if !asks_for_all {
                    return Err(unsuited(bench, op, dtype));
                }
            }
        }
        if plans.is_empty() { Err(unsuited(bench, ops[0], dtypes[0])) } else { Ok(plans) }
    }

    fn sizes_of(&self, dtype: Number) -> Result<Vec<usize>> {
        let bench = self.bench;
        let usual = [8, 4 << 10, 64 << 10, 1 << 20, 64 << 20];
        if self.sizes.is_empty() {
            return Ok(match bench {
                _ if !bench.has_size() => vec![0],
                _ if bench.runs_graphs() => vec![4],
                Bench::Rate => vec![8, 64, 1 << 10],
                // The root has a destination for every other rank, and a reader one for every read.
                Bench::Incast => usual[..4].into(),
                Bench::Get if self.window.is_some() => usual[..4].into(),
                _ => usual.into(),
            });
        }
        let has_elements = bench.has_dtype() || bench.runs_graphs();
        let sizes = sizes::parse(&self.sizes, if has_elements { dtype.width() } else { 1 })?;
        ensure!(
            !bench.runs_graphs() || !sizes.contains(&0),
            InvalidArgument,
            "--sizes: a step's tensors cannot be empty"
        );
        Ok(sizes)
    }
}

fn unsuited(bench: Bench, op: Op, dtype: Number) -> tensorlane_base::Error {
    error!(InvalidArgument, "bench {} cannot do --op {} on {}", name(bench), name(op), name(dtype))
}

/// The values of a flag that takes a list, or `all`.
fn choices<T: ValueEnum>(flag: &str, given: &[String], default: T) -> Result<Vec<T>> {
    let parse = |text: &String| {
        T::from_str(text, true).map_err(|_| {
            let known = Vec::from_iter(T::value_variants().iter().cloned().map(name)).join(", ");
            error!(InvalidArgument, "{flag} {text:?}: expected all, or some of {known}")
        })
    };
    match given {
        [] => Ok(vec![default]),
        [all] if all == "all" => Ok(T::value_variants().into()),
        _ => given.iter().map(parse).collect(),
    }
}

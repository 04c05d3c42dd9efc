//! From the flags' values to what is to be measured.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::ValueEnum;
use tensorlane_base::settings::parse_duration;
use tensorlane_base::{Context, Rank, Result, bail, ensure, error};

use super::flags::Args;
use crate::bench::kinds::{Bench, Mode, Number, Op, name};
use crate::bench::plan::{Limits, Plan, Who};
use crate::bench::sizes;
use crate::links;

const DEFAULT_BUDGET: Duration = Duration::from_secs(2);
const LONGEST_BUDGET: Duration = Duration::from_secs(24 * 3600);
/// Smaller reads would time the round trip, and make every link seem slow.
const LEAST_LINK_BYTES: usize = 256 << 10;

impl Args {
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
        let most_bytes = match sizes::parse(&self.sizes, 1, 1)?[..] {
            [] => None,
            [bytes] if bytes >= LEAST_LINK_BYTES => Some(bytes),
            _ => bail!(
                InvalidArgument,
                "bench links takes one size of at least 256K, that of its largest reads"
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
                    plans.push(Plan {
                        sizes: self.sizes_of(dtype, size)?,
                        dtype,
                        op,
                        ..common.clone()
                    });
                } else if !asks_for_all {
                    return Err(unsuited(bench, op, dtype));
                }
            }
        }
        if plans.is_empty() { Err(unsuited(bench, ops[0], dtypes[0])) } else { Ok(plans) }
    }

    fn sizes_of(&self, dtype: Number, ranks: usize) -> Result<Vec<usize>> {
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
        let sizes = sizes::parse(&self.sizes, bench.grain(dtype, 1), bench.grain(dtype, ranks))?;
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

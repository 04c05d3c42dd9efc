//! Which flags go with which benchmark, and with each other.

use tensorlane_base::{Result, bail, error};

use super::flags::Args;
use crate::bench::kinds::{Bench, Mode, name};
use crate::job::Device;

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
}

//! `tensorlane bench`: times transfers between ranks 0 and 1, and collectives among all, through
//! the public API.

mod case;
mod collectives;
mod eager;
mod gpu;
mod heap;
mod payload;
mod report;
mod step;
mod transfers;

use std::path::PathBuf;
use std::process::ExitCode;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tensorlane::World;
use tensorlane_base::Result;
use tensorlane_base::settings::parse_bytes;

use self::case::{Bench, Case, Mode};
use self::report::Row;
use crate::invocation::usage_error;
use crate::job::Device;
use crate::{job, output};

#[derive(clap::Args)]
pub struct Args {
    bench: Bench,
    /// Tensor sizes [default: 8,4KiB,64KiB,1MiB,64MiB; for step, eager and function, 4]
    #[arg(long, value_delimiter = ',', value_parser = parse_bytes)]
    sizes: Vec<usize>,
    /// Where the bytes start and end [default: copy; a step's edges are views]
    #[arg(long)]
    mode: Option<Mode>,
    /// Whose memory the tensors are in
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// Also time the sender writing and the receiver reading every byte
    #[arg(long)]
    touch: bool,
    /// With --mode foreign, ask for huge pages, as NumPy does for large arrays
    #[arg(long)]
    huge_pages: bool,
    /// Timed samples for each size [default: from thousands for small sizes down to 10]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    samples: Option<u32>,
    /// Print one JSON array of rows
    #[arg(long)]
    json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = output::file_in("svg"))]
    plot: Option<PathBuf>,
    #[command(flatten)]
    job: job::Args,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mode = match (args.bench, args.mode) {
        (bench, None | Some(Mode::View)) if bench.runs_graphs() => Mode::View,
        (bench, Some(_)) if bench.runs_graphs() => {
            usage_error("this benchmark always uses views; leave out --mode")
        }
        (bench, Some(Mode::View)) if bench == Bench::Get || bench.is_collective() => {
            usage_error("this benchmark ends in a copy; use --mode copy or foreign")
        }
        (_, mode) => mode.unwrap_or(Mode::Copy),
    };
    if args.huge_pages && mode != Mode::Foreign {
        usage_error("--huge-pages is for the heap memory of --mode foreign");
    }
    let is_gpu = args.device == Device::Gpu;
    if is_gpu
        && (mode != Mode::Copy
            || args.touch
            || args.bench == Bench::Get
            || args.bench.has_parts()
            || args.bench.runs_graphs())
    {
        usage_error(
            "--device gpu is for latency, bandwidth, allreduce and broadcast, with no --mode or --touch",
        );
    }
    if args.job.size()? < 2 {
        usage_error("a benchmark needs at least two ranks");
    }
    let sizes = match (&args.sizes[..], args.bench) {
        ([], bench) if bench.runs_graphs() => &[4][..],
        ([], _) => &[8, 4 << 10, 64 << 10, 1 << 20, 64 << 20],
        (sizes, _) => sizes,
    };
    if args.bench.runs_graphs() && sizes.iter().any(|&bytes| bytes == 0 || bytes % 4 != 0) {
        usage_error("a step's tensors are float32, so sizes must be multiples of 4");
    }
    if args.bench == Bench::Allreduce && sizes.iter().any(|&bytes| bytes % 4 != 0) {
        usage_error("the sum is of float32, so sizes must be multiples of 4");
    }
    if args.bench.has_parts() && sizes.iter().any(|&bytes| bytes % 4 != 0) {
        usage_error("the parts are of float32, so sizes must be multiples of 4");
    }
    let is_collective = args.bench.is_collective();
    let huge_pages = args.huge_pages;
    let touch = args.touch || mode == Mode::View;
    let samples = args.samples.map(|it| it as usize);
    let cases: Vec<_> =
        sizes.iter().map(|&bytes| Case { bytes, mode, touch, huge_pages, samples }).collect();
    args.job.run(|world, endpoint| {
        if world.rank() > 1 && !is_collective {
            return if args.bench.runs_graphs() {
                tensorlane_worker::serve(endpoint, Default::default())
            } else {
                Ok(())
            };
        }
        let transport = world.route(usize::from(world.rank() == 0))?.transport;
        if is_gpu {
            gpu::check(world, if is_collective { world.size() } else { 2 })?;
        } else {
            pin(world);
        }
        let mut paths = vec![None; cases.len()];
        let mut each = |time: fn(&World, Case) -> Result<Vec<f64>>| -> Result<Vec<_>> {
            let mut all = Vec::new();
            for (&case, path) in cases.iter().zip(&mut paths) {
                all.push(time(world, case)?);
                *path = is_gpu.then(|| world.gpu().ok()?.path_from(1)).flatten().map(|it| it.path);
            }
            Ok(all)
        };
        let times = match args.bench {
            Bench::Latency if is_gpu => each(gpu::latency)?,
            Bench::Bandwidth if is_gpu => each(gpu::bandwidth)?,
            Bench::Allreduce if is_gpu => each(gpu::all_reduce)?,
            Bench::Broadcast if is_gpu => each(gpu::broadcast)?,
            Bench::Latency => each(transfers::latency)?,
            Bench::Bandwidth => each(transfers::bandwidth)?,
            Bench::Get => each(transfers::get)?,
            Bench::Allreduce => each(collectives::all_reduce)?,
            Bench::Broadcast => each(collectives::broadcast)?,
            Bench::Allgather => each(collectives::all_gather)?,
            Bench::Reducescatter => each(collectives::reduce_scatter)?,
            Bench::Alltoall => each(collectives::all_to_all)?,
            Bench::Eager => eager::run(world, &cases, false)?,
            Bench::Function => eager::run(world, &cases, true)?,
            Bench::Step => step::run(endpoint, &cases)?,
        };
        if world.rank() != 0 {
            return world.send(0, "verified", tensorlane::Tensor::scalar(true));
        }
        let busy = if is_collective { world.size() } else { 2 };
        (1..busy).try_for_each(|rank| world.recv(rank, "verified").map(drop))?;
        let row = |((&case, times), path)| {
            Row::new(args.bench, transport, args.device, path, world.size(), case, times)
        };
        let rows: Vec<_> = cases.iter().zip(times).zip(paths).map(row).collect();
        report::print(&rows, args.json)?;
        args.plot.as_ref().map_or(Ok(()), |path| report::plot(&rows, path))
    })
}

/// Pins this thread to one of the rank's CPUs, chosen by rank so that unbound ranks do not share
/// one. A failure only makes the results noisier.
fn pin(world: &World) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    if let Some(core) = cores.cycle().nth(world.rank()) {
        let mut only = CpuSet::new();
        only.set(core);
        let _ = sched_setaffinity(None, &only);
    }
}

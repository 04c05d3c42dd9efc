//! Times transfers between two ranks' GPUs beside the bare copies that limit them, and prints the
//! ratios. Run it as two ranks on one host, once as it is and once with `TENSORLANE_GPU_PATH=staged`.

use std::time::Instant;

use tensorlane::{GpuPath, GpuTensor, Result, Tensor, World};
use tensorlane_base::settings::GpuPolicy;
use tensorlane_base::{Settings, Wait, ensure, error};
use tensorlane_gpu::{Allocation, GpuAllocator, GpuBuffer};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::Allocator;

const LARGE: usize = 256 << 20;
const ROUNDS: usize = 7;

fn pattern(world: &World, len: usize) -> Result<Tensor> {
    let mut bytes = world.empty::<u8>([len])?;
    bytes.as_mut_slice().iter_mut().zip(0u32..).for_each(|(byte, at)| *byte = (at % 251) as u8);
    Ok(bytes.freeze())
}

fn micros(times: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let start = Instant::now();
    (0..times).try_for_each(|_| work())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(times))
}

/// The medians of our half round trip; of `limit` on rank 0 alone; of the rounds' ratios of those; and
/// of `limit` on both ranks in turn, which includes the GPU's switch between their contexts.
fn contest(
    world: &World,
    (len, times): (usize, u32),
    mut limit: impl FnMut() -> Result<()>,
) -> Result<[f64; 4]> {
    let gpu = world.gpu()?;
    let rank = world.rank();
    let want = pattern(world, len)?;
    let source = gpu.upload(&want)?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut into: GpuTensor = gpu.zeros::<u8>([len])?;
        let trip = micros(times, || {
            (0..2).try_for_each(|sender| match sender == rank {
                true => gpu.send(1 - rank, "x", &source),
                false => gpu.recv_into(1 - rank, "x", &mut into),
            })
        })?;
        ensure!(gpu.download(&into)? == want, Internal, "{len} bytes arrived wrong");
        let in_turn = micros(times, || {
            (0..2).try_for_each(|copier| {
                if copier == rank {
                    limit()?;
                }
                world.barrier()
            })
        })?;
        let limit = if rank == 0 { micros(times, &mut limit)? } else { 1.0 };
        world.barrier()?;
        rounds.push([trip / 2.0, limit, trip / 2.0 / limit, in_turn / 2.0]);
    }
    Ok(medians(rounds))
}

/// The medians of `ours`, of `other`, and of the rounds' ratios.
fn beside(
    times: u32,
    mut ours: impl FnMut() -> Result<()>,
    mut other: impl FnMut() -> Result<()>,
) -> Result<[f64; 3]> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let ours = micros(times, &mut ours)?;
        let other = micros(times, &mut other)?;
        rounds.push([ours, other, ours / other]);
    }
    Ok(medians(rounds))
}

fn medians<const N: usize>(mut rounds: Vec<[f64; N]>) -> [f64; N] {
    std::array::from_fn(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[ROUNDS / 2][column]
    })
}

fn print(world: &World, what: &str, [ours, other, ratio]: [f64; 3]) {
    if world.rank() == 0 {
        println!("{what}: {ours:.1} µs against {other:.1} µs, {ratio:.2} of its time");
    }
}

/// A round trip of 8 bytes, each sent while a kernel runs, beside one that waits for each kernel first.
fn behind_a_kernel(world: &World) -> Result<[f64; 3]> {
    let gpu = world.gpu()?;
    let device = &world.endpoint().gpu()?.device;
    let rank = world.rank();
    let want = pattern(world, 8)?;
    let source = gpu.upload(&want)?;
    let trip = |waits: bool| {
        (0..2).try_for_each(|sender| {
            if sender != rank {
                let got = gpu.download(&gpu.recv(sender, "x")?)?;
                ensure!(got == want, Internal, "8 bytes arrived wrong");
                return Ok(());
            }
            drop(gpu.zeros::<u8>([LARGE])?);
            if waits {
                device.finish(Wait::FOREVER)?;
            }
            gpu.send(1 - rank, "x", &source)
        })
    };
    beside(20, || trip(false), || trip(true))
}

/// An upload of memory that is not pinned, beside the driver's own copy of that.
fn upload(world: &World, to: &GpuBuffer) -> Result<[f64; 3]> {
    let gpu = world.gpu()?;
    let source = pattern(world, LARGE)?;
    ensure!(gpu.download(&gpu.upload(&source)?)? == source, Internal, "an upload is wrong");
    beside(2, || gpu.upload(&source).map(drop), || to.write(source.as_bytes()?))
}

fn main() -> Result<()> {
    let endpoint = Endpoint::join(Settings::from_env()?.0, Wait::FOREVER)?;
    let world = World::of_endpoint(endpoint.clone());
    let local = endpoint.gpu()?;
    ensure!(world.size() == 2, InvalidArgument, "it takes two ranks");
    let report = |what: &str, [ours, limit, ratio, in_turn]: [f64; 4], path: GpuPath| {
        let (taken, why) =
            local.path_from(1 - world.rank()).ok_or_else(|| error!(Internal, "nothing came"))?;
        ensure!(taken == path, FailedPrecondition, "the path is {}: {why}", taken.name());
        print(&world, what, [ours, limit, ratio]);
        if world.rank() == 0 {
            println!("  The bare copy takes {in_turn:.1} µs when the ranks make it in turn.");
        }
        Ok(())
    };
    let from = local.arena.allocate_idle(LARGE)?;
    let to = local.arena.allocate_idle(LARGE)?;
    if endpoint.settings().gpu_path == GpuPolicy::Staged {
        let pinned = local.pinned.allocate(LARGE)?;
        let times = contest(&world, (LARGE, 5), || to.write(&pinned))?;
        report("256 MiB staged, beside a pinned copy", times, GpuPath::Staged)?;
        if world.rank() == 0 {
            print(&world, "256 MiB uploaded, beside the driver's copy", upload(&world, &to)?);
        }
        world.barrier()?;
        return world.close();
    }
    let times = contest(&world, (LARGE, 20), || to.copy_from(&from))?;
    report("256 MiB, beside a device-to-device copy", times, GpuPath::Ipc)?;

    print(&world, "8 B sent behind kernels, beside waiting first", behind_a_kernel(&world)?);

    world.set_value("handle", from.allocation().export()?)?;
    let handle = world.get_value(1 - world.rank(), "handle")?.try_into();
    let theirs =
        Allocation::import(&local.device, handle.map_err(|_| error!(Internal, "a bad handle"))?)?;
    let theirs = theirs.part(tensorlane_tensor::Place { region: 0, offset: 0 }, 8, ())?;
    let to = to.slice(0..8)?;
    let times = contest(&world, (8, 1000), || to.copy_from(&theirs))?;
    report("8 B, beside a bare IPC copy and wait", times, GpuPath::Ipc)?;
    world.close()
}

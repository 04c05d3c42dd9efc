//! Times transfers between two ranks' GPUs beside the bare copies that limit them, and prints the
//! ratios. Run it as two ranks on one host, once as it is and once with `TENSORLANE_GPU_PATH=staged`.

use std::time::Instant;

use tensorlane::{GpuPath, GpuTensor, Result, Tensor, World};
use tensorlane_base::settings::GpuPolicy;
use tensorlane_base::{Settings, Wait, ensure, error};
use tensorlane_gpu::{Allocation, GpuAllocator};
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
    Ok([0, 1, 2, 3].map(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[ROUNDS / 2][column]
    }))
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
        if world.rank() == 0 {
            println!("{what}: {ours:.1} µs against {limit:.1} µs, {ratio:.2} of its time");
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
        return world.close();
    }
    let times = contest(&world, (LARGE, 20), || to.copy_from(&from))?;
    report("256 MiB, beside a device-to-device copy", times, GpuPath::Ipc)?;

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

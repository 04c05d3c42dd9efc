//! Checks each rank's GPU, and verifies a GPU-to-GPU transfer for each tested pair of ranks.

use tensorlane::{GpuRoute, World};
use tensorlane_base::{Rank, Result, ensure};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_verbs::ibv::Problem;

use super::pattern::{LEN, owners, pattern};

const NAME: &str = "gpu";

/// Returns the name of this rank's GPU if it is usable, and records in the store whether it is.
pub fn examine(
    world: &World,
    endpoint: &Endpoint,
    problems: &mut Vec<Problem>,
) -> Result<Option<String>> {
    let gpu = endpoint.gpu();
    match &gpu {
        Ok(gpu) => problems.extend(gpu.device.check_toolkit().err().map(|error| {
            Problem::new(
                error,
                "transfers work without it, but graphs and all-reduce on a GPU do not",
            )
        })),
        Err(error) if world.locality(world.rank())?.gpu.is_some() => {
            problems.push(Problem::new(error, "check the driver with nvidia-smi"));
        }
        Err(_) => {}
    }
    world.set_value(NAME, [gpu.is_ok().into()])?;
    Ok(gpu.ok().map(|gpu| gpu.device.name().into()))
}

fn both_have_one(world: &World, peer: Rank) -> Result<bool> {
    Ok(world.gpu().is_ok() && world.get_value(peer, NAME)? == [1])
}

/// Sends to each rank that will [`read`] from this one.
pub fn offer(world: &World) -> Result<()> {
    let Ok(gpu) = world.gpu() else { return Ok(()) };
    let rank = world.rank();
    let size = world.size();
    let tensor = gpu.upload(&world.tensor([LEN], &pattern(rank))?)?;
    for reader in owners(0, size).map(|distance| (rank + size - distance) % size) {
        if both_have_one(world, reader)? {
            // If this fails, so does the reader's receive, which is the one that is reported.
            let _ = gpu.send(reader, NAME, &tensor);
        }
    }
    Ok(())
}

pub fn read(world: &World, owner: Rank) -> Result<Option<GpuRoute>> {
    if !both_have_one(world, owner)? {
        return Ok(None);
    }
    let gpu = world.gpu()?;
    let is_right = gpu.download(&gpu.recv(owner, NAME)?)?.as_slice::<u8>()? == pattern(owner);
    ensure!(is_right, Internal, "the bytes that arrived from its GPU are wrong");
    Ok(gpu.path_from(owner))
}

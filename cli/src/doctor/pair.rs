//! A verified read between one pair of ranks.

use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorlane::World;
use tensorlane_base::{Rank, Result, ensure};
use tensorlane_rendezvous_rdma::Endpoint;

use super::gpu;
use super::pattern::{LEN, pattern};

const NAME: &str = "doctor";

/// The result of one rank's read from another.
#[derive(Serialize, Deserialize)]
pub struct Pair {
    pub reader: Rank,
    pub owner: Rank,
    pub transport: Option<String>,
    pub reason: Option<String>,
    pub error: Option<String>,
    /// The reason for each rail that failed.
    pub broken_rails: Vec<String>,
    /// Why the pair fell back to a slower transport than both ends have, if it did.
    pub fallback: Option<String>,
    /// If both ranks have a GPU, the path between the GPUs and the reason for choosing it.
    pub gpu_path: Option<String>,
    pub gpu_reason: Option<String>,
}

/// Publishes this rank's test pattern for the others to read.
pub fn publish(world: &World) -> Result<()> {
    world.publish(NAME, world.tensor([LEN], &pattern(world.rank()))?).map(drop)
}

/// Reads and verifies the pattern of `owner`, in host memory and then in GPU memory.
pub fn try_pair(world: &World, endpoint: &Endpoint, owner: Rank) -> Pair {
    let read = world.fetch(owner, NAME).and_then(|tensor| {
        let right = tensor.as_slice::<u8>()? == pattern(owner);
        ensure!(right, Internal, "the bytes that arrived are wrong");
        gpu::read(world, owner)
    });
    let (gpu_path, gpu_reason) =
        read.clone().ok().flatten().map(|it| (it.path.to_string(), it.reason)).unzip();
    // A rail's state is not known until its retries have ended.
    let broken_rails = loop {
        match endpoint.troubles(owner) {
            Ok(None) => thread::sleep(Duration::from_millis(10)),
            settled => break settled.ok().flatten().unwrap_or_default(),
        }
    };
    let route = world.route(owner).ok();
    Pair {
        reader: world.rank(),
        owner,
        transport: route.as_ref().map(|route| route.transport.to_string()),
        fallback: route.as_ref().and_then(|route| route.fallback.clone()),
        reason: route.map(|route| route.reason),
        error: read.err().map(|error| error.to_string()),
        broken_rails,
        gpu_path,
        gpu_reason,
    }
}

//! `tensorlane doctor`: what each rank has, and whether the ranks can read each other.

mod gpu;
mod host;
mod report;

use std::panic::resume_unwind;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensorlane::World;
use tensorlane_base::{Rank, Result, ensure, error};
use tensorlane_rendezvous_rdma::Endpoint;

use self::host::Host;
use crate::job;

/// Up to this many ranks, every rank reads from every other.
const ALL_PAIRS: usize = 16;
/// Enough to be shared among the most rails, and not a round number.
const LEN: usize = (1 << 20) + 1;
/// The most that one value in the store holds.
const PIECE: usize = 64 << 10;
const NAME: &str = "doctor";

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: job::Args,
}

/// How one rank's read from another went.
#[derive(Serialize, Deserialize)]
struct Pair {
    reader: Rank,
    owner: Rank,
    transport: Option<String>,
    reason: Option<String>,
    error: Option<String>,
    /// Why each rail that does not work does not.
    broken_rails: Vec<String>,
    /// Why the transport is slower than what both ends have, if it is.
    fallback: Option<String>,
    /// If both have a GPU, the path between those, and why it is that one.
    gpu_path: Option<String>,
    gpu_reason: Option<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.job.run_unchecked(|world, endpoint| {
        let mut host = Host::examine(endpoint.settings());
        host.gpu = gpu::examine(world, endpoint, &mut host.problems)?;
        world.publish(NAME, world.tensor([LEN], &pattern(world.rank()))?)?;
        let hosts = gather(world, "host", &host)?;
        // A transport that gives up says why, so it is given the time to.
        let patient = world.with_timeout(3 * endpoint.settings().patience());
        gpu::offer(&patient)?;
        let pairs: Vec<_> = thread::scope(|scope| {
            let start = |owner| {
                scope.spawn({
                    let world = &patient;
                    move || try_pair(world, endpoint, owner)
                })
            };
            let reads: Vec<_> = owners(world.rank(), world.size()).map(start).collect();
            reads
                .into_iter()
                .map(|read| read.join().unwrap_or_else(|it| resume_unwind(it)))
                .collect()
        });
        let pairs: Vec<Pair> = gather(world, "pairs", &pairs)?.into_iter().flatten().collect();
        if world.rank() == 0 {
            report::print(&hosts, &pairs, args.json)?;
        }
        let failed = pairs.iter().filter(|pair| pair.error.is_some()).count();
        let all = pairs.len();
        // Rank 0 fails last, so that no launcher ends it before it has printed.
        world.barrier()?;
        ensure!(failed == 0, Unavailable, "{failed} of {all} reads between ranks failed");
        // With one rank there is no read to show this.
        if world.size() == 1 { Endpoint::check(endpoint.settings()) } else { Ok(()) }
    })
}

/// Gives rank 0 every rank's value, and the others nothing. It goes by the store, which needs no
/// transport, in pieces of which the last is empty.
fn gather<T: Serialize + DeserializeOwned>(world: &World, key: &str, value: &T) -> Result<Vec<T>> {
    let wrong = |cause| error!(Internal, "a rank's report is malformed: {cause}");
    let text = serde_json::to_vec(value).map_err(wrong)?;
    for (index, piece) in text.chunks(PIECE).chain([&[][..]]).enumerate() {
        world.set_value(&format!("{key} {index}"), piece)?;
    }
    world.barrier()?;
    let hear = |rank| {
        let pieces = (0..).map(|index| world.get_value(rank, &format!("{key} {index}")));
        let pieces = pieces.take_while(|piece| !piece.as_ref().is_ok_and(Vec::is_empty));
        serde_json::from_slice(&pieces.collect::<Result<Vec<_>>>()?.concat()).map_err(wrong)
    };
    (0..if world.rank() == 0 { world.size() } else { 0 }).map(hear).collect()
}

/// Whom `rank` reads from. In a large job those are 1, 2, 4 and so on ranks ahead, which covers
/// every rank, near and far, however ranks are dealt to hosts.
fn owners(rank: Rank, size: usize) -> impl Iterator<Item = Rank> {
    let distances = (1..size).filter(move |it| size <= ALL_PAIRS || it.is_power_of_two());
    distances.map(move |distance| (rank + distance) % size)
}

fn pattern(owner: Rank) -> Vec<u8> {
    let mix = |index: usize| ((owner << 32 | index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..LEN).map(|index| (mix(index) >> 56) as u8).collect()
}

fn try_pair(world: &World, endpoint: &Endpoint, owner: Rank) -> Pair {
    let read = world.fetch(owner, NAME).and_then(|tensor| {
        let right = tensor.as_slice::<u8>()? == pattern(owner);
        ensure!(right, Internal, "the bytes that arrived are wrong");
        gpu::read(world, owner)
    });
    let (gpu_path, gpu_reason) =
        read.clone().ok().flatten().map(|it| (it.path.to_string(), it.reason)).unzip();
    // A rail's trial ends when its retries do.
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

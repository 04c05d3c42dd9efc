//! `tensorlane doctor`: what each rank has, and whether the ranks can read each other.

mod gpu;
mod host;
mod pair;
mod pattern;
mod report;

use std::panic::resume_unwind;
use std::process::ExitCode;
use std::thread;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorlane::World;
use tensorlane_base::{Result, ensure, error};
use tensorlane_rendezvous_rdma::Endpoint;

use self::host::Host;
use self::pair::{Pair, try_pair};
use self::pattern::owners;
use crate::job;

/// The size limit of one value in the store.
const CHUNK: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: job::Args,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.job.run_unchecked(|world, endpoint| {
        let mut host = Host::examine(endpoint.settings());
        host.gpu = gpu::examine(world, endpoint, &mut host.problems)?;
        pair::publish(world)?;
        let hosts = gather(world, "host", &host)?;
        // Outlast the transport's own timeout, since its error gives the cause.
        let bounded = world.with_timeout(3 * endpoint.settings().transport_timeout());
        gpu::offer(&bounded)?;
        let pairs: Vec<_> = thread::scope(|scope| {
            let start = |owner| {
                scope.spawn({
                    let world = &bounded;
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
        // A single rank does no reads, so check the transport directly.
        if world.size() == 1 { Endpoint::check(endpoint.settings()) } else { Ok(()) }
    })
}

/// Gathers every rank's value on rank 0; other ranks get an empty list. It uses the store, which
/// works without a transport. A value is split into chunks, and an empty chunk ends it.
fn gather<T: Serialize + DeserializeOwned>(world: &World, key: &str, value: &T) -> Result<Vec<T>> {
    let wrong = |cause| error!(Internal, "a rank's report is malformed: {cause}");
    let text = serde_json::to_vec(value).map_err(wrong)?;
    for (index, chunk) in text.chunks(CHUNK).chain([&[][..]]).enumerate() {
        world.set_value(&format!("{key} {index}"), chunk)?;
    }
    world.barrier()?;
    let read_rank = |rank| {
        let chunks = (0..).map(|index| world.get_value(rank, &format!("{key} {index}")));
        let chunks = chunks.take_while(|chunk| !chunk.as_ref().is_ok_and(Vec::is_empty));
        serde_json::from_slice(&chunks.collect::<Result<Vec<_>>>()?.concat()).map_err(wrong)
    };
    (0..if world.rank() == 0 { world.size() } else { 0 }).map(read_rank).collect()
}

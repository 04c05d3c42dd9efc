//! `tensorlane doctor`: what each rank has, whether the ranks can read each other, and how fast.

mod findings;
mod gpu;
mod host;
mod pair;
mod pattern;

use std::panic::resume_unwind;
use std::process::ExitCode;
use std::thread;

use tensorlane_base::{Result, error};
use tensorlane_rendezvous_rdma::Endpoint;

pub use self::findings::Findings;
use self::host::Host;
use self::pair::try_pair;
use self::pattern::owners;
use crate::exchange::Exchange;
use crate::job;
use crate::links::{self, LinkRow};
use crate::roster::Roster;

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
        let exchange = Exchange::new(world);
        let mut findings = examine(&exchange)?;
        let measured = measure_links(&exchange, &findings).map(|links| findings.links = links);
        if exchange.is_root() {
            findings.print(args.json)?;
        }
        measured?;
        // Rank 0 fails last, so that no launcher ends it before it has printed.
        world.barrier()?;
        if let Some(failure) = findings.failure() {
            return Err(error!(Unavailable, "{failure}"));
        }
        // A single rank does no reads, so check the transport directly.
        if world.size() == 1 { Endpoint::check(endpoint.settings()) } else { Ok(()) }
    })
}

/// A quick form of `bench links`, if the job has several hosts and its reads have worked.
fn measure_links(exchange: &Exchange<'_>, findings: &Findings) -> Result<Vec<LinkRow>> {
    let roster = Roster::gather(exchange)?;
    if !exchange.decide(|| Ok(roster.hosts.len() > 1 && findings.failure().is_none()))? {
        return Ok(Vec::new());
    }
    let networks = links::networks(exchange, &roster)?;
    links::measure(exchange, &roster, &networks, links::Options::QUICK, &|_| false)
}

/// Examines each rank's host, and has the ranks read from each other. Only rank 0 gets any findings.
pub fn examine(exchange: &Exchange<'_>) -> Result<Findings> {
    let world = exchange.world();
    let endpoint = world.endpoint();
    let mut host = Host::examine(endpoint.settings());
    host.gpu = gpu::examine(world, endpoint, &mut host.problems)?;
    pair::publish(world)?;
    let hosts = exchange.gather(host)?;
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
        reads.into_iter().map(|read| read.join().unwrap_or_else(|it| resume_unwind(it))).collect()
    });
    let pairs = exchange.gather(pairs)?.into_iter().flatten().collect();
    Ok(Findings { hosts, pairs, links: Vec::new() })
}

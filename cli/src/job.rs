//! Shared by the subcommands that need ranks. Under a launcher they join its job; otherwise they
//! launch copies of themselves.

use std::process::ExitCode;

use tensorlane::World;
use tensorlane_base::settings::parse_transport;
use tensorlane_base::{ErrorKind, Result, Settings, Transport, Wait, complain};
use tensorlane_cluster::Cluster;
use tensorlane_rendezvous_rdma::Endpoint;

use crate::launch::{self, Plan, Program};
use crate::{invocation, output};

/// The values of `--device`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Gpu,
}

/// `None` is `auto`.
#[derive(Clone, Copy)]
struct Choice(Option<Transport>);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many local ranks to start, when not under a launcher
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2, value_parser = launch::parse_ranks)]
    ranks: usize,
    /// auto, shm, verbs, ofi, tcp or soft-roce [default: TENSORLANE_TRANSPORT, or else auto]
    #[arg(long, value_parser = |text: &str| parse_transport(text).map(Choice))]
    transport: Option<Choice>,
}

impl Args {
    /// How many ranks `run` will have.
    pub fn size(&self) -> Result<usize> {
        let settings = Settings::from_env()?.0;
        match settings.job {
            Some(_) => Cluster::size_of(&settings, Wait::FOREVER),
            None => Ok(self.ranks),
        }
    }

    /// Whether this process prints the results: it is rank 0, or not in a job.
    pub fn is_first() -> Result<bool> {
        Ok(Settings::from_env()?.0.job.is_none_or(|job| job.rank == 0))
    }

    fn settings(&self) -> Result<(Settings, Vec<String>)> {
        let (mut settings, warnings) = Settings::from_env()?;
        settings.transport = self.transport.map_or(settings.transport, |Choice(choice)| choice);
        Ok((settings, warnings))
    }

    /// Fails if the transport that was asked for cannot work.
    pub fn check(&self) -> Result<()> {
        Endpoint::check(&self.settings()?.0)
    }

    /// Runs `rank` on every rank of the job.
    pub fn run(&self, rank: impl FnOnce(&World, &Endpoint) -> Result<()>) -> Result<ExitCode> {
        self.check()?;
        self.run_unchecked(rank)
    }

    /// As `run`, even if the transport that was asked for cannot work.
    pub fn run_unchecked(
        &self,
        rank: impl FnOnce(&World, &Endpoint) -> Result<()>,
    ) -> Result<ExitCode> {
        let (settings, warnings) = self.settings()?;
        if settings.job.is_none() && self.ranks > 1 {
            return relaunch(self.ranks, false, 0, &settings);
        }
        if Self::is_first()? {
            warnings.iter().for_each(|warning| complain(format_args!("warning: {warning}")));
        }
        output::start_log(&settings);
        let started_by_us = settings.job.as_ref().is_some_and(|job| job.launcher.is_some());
        let endpoint = Endpoint::join(settings, Wait::FOREVER)?;
        let world = World::of_endpoint(endpoint.clone());
        match rank(&world, &endpoint) {
            Ok(()) => world.close().map(|()| ExitCode::SUCCESS),
            Err(error) => {
                // If rank 0 caused the failure, leave the message to rank 0 or to our launcher.
                if !(started_by_us && world.rank() != 0 && error.rank() == Some(0)) {
                    complain(&error);
                }
                // Other launchers do not pass on why a rank exited, so abort the job with the
                // cause.
                if !started_by_us && error.kind() != ErrorKind::Unavailable {
                    world.abort(error);
                }
                let _ = world.with_timeout(std::time::Duration::ZERO).close();
                Ok(ExitCode::FAILURE)
            }
        }
    }
}

/// Runs this same command in each of `ranks` local ranks.
pub fn relaunch(
    ranks: usize,
    keep_going: bool,
    restarts: u32,
    settings: &Settings,
) -> Result<ExitCode> {
    let command = [&invocation::program()?, invocation::arguments()].concat();
    let linger = Some(settings.peer_timeout);
    let plan = Plan {
        ranks,
        command: &command,
        keep_going,
        restarts,
        program: Program::Tensorlane,
        linger,
    };
    Ok(if launch::run(&plan)? == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

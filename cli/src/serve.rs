//! `tensorlane serve`: runs graphs for TensorFlow clients until it is told to end.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Duration;

use clap::ArgMatches;
use clap::parser::ValueSource;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;
use tensorlane::{
    Cancel, ErrorKind, Files, ListenOptions, Placement, Server, ServerOptions, World,
};
use tensorlane_base::{Context, Result, Settings, ensure, error};
use tensorlane_master::Jobs;

use crate::invocation::usage_error;
use crate::output::print;
use crate::run::interrupt::Writes;
use crate::{job, launch};

/// A signal usually reaches all ranks, so a worker waits this long for rank 0 to stop it cleanly.
const WORKER_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Where clients connect. With port 0 the system picks one
    #[arg(long, value_name = "HOST:PORT", default_value_t = ListenOptions::default().address, value_parser = parse_address)]
    listen: SocketAddr,
    /// Names for the ranks, in order, such as ps=1,worker=2. It also sets -n
    #[arg(long, value_name = "JOB=TASKS,...", value_parser = parse_jobs)]
    jobs: Option<(String, usize)>,
    /// Where nodes that name no device go: where TensorFlow would put them, or spread over the workers
    #[arg(long, default_value = "follow", value_parser = ["follow", "auto"])]
    place: String,
    /// Serve anyone who can reach the address, with no authentication
    #[arg(long)]
    allow_remote: bool,
    /// Let ops read and write files only here [default: anywhere, or with --allow-remote nowhere]
    #[arg(long, value_name = "DIR")]
    files_under: Option<PathBuf>,
    /// Close a session that has had no call for this long
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_timeout)]
    idle_timeout: Duration,
    /// Start a rank that fails again, up to N times each, when not under a launcher
    #[arg(long, value_name = "N", default_value_t = 0)]
    restart: u32,
    #[command(flatten)]
    job: job::Args,
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let found = text.to_socket_addrs().context(|| "expected HOST:PORT")?.min();
    found.ok_or_else(|| error!(InvalidArgument, "the host has no address"))
}

/// Validates `--jobs`. Returns the text and the total number of tasks.
fn parse_jobs(text: &str) -> Result<(String, usize)> {
    let ranks = text.parse::<Jobs>()?.ranks().unwrap_or(0).to_string();
    Ok((text.into(), launch::parse_ranks(&ranks).context(|| "the tasks in all")?))
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    timeout.ok_or_else(|| error!(InvalidArgument, "expected a time above zero, such as 90s or 2h"))
}

pub fn main(args: &Args, matches: &ArgMatches) -> Result<ExitCode> {
    if !args.allow_remote && !args.listen.ip().to_canonical().is_loopback() {
        usage_error(&format!(
            "{} is not a loopback address. Anyone who can reach it could run graphs here; if that \
             is meant, add --allow-remote",
            args.listen
        ));
    }
    let settings = Settings::from_env()?.0;
    let size = args.job.size()?;
    let source = matches.subcommand().and_then(|(_, flags)| flags.value_source("ranks"));
    let is_fixed = settings.job.is_some() || source == Some(ValueSource::CommandLine);
    let ranks = args.jobs.as_ref().map_or(size, |jobs| jobs.1);
    if is_fixed && ranks != size {
        usage_error(&format!("--jobs names {ranks} tasks, but the job has {size} ranks"));
    }
    let files = match &args.files_under {
        Some(folder) => {
            let found = folder.canonicalize().context(|| folder.display())?;
            ensure!(found.is_dir(), InvalidArgument, "{} is not a folder", folder.display());
            Files::Under(found)
        }
        None if args.allow_remote => Files::Nowhere,
        None => Files::Anywhere,
    };
    if settings.job.is_some() {
        let _writes = Writes::until(&[SIGHUP])?;
        return args.job.run(|world, _| serve(args, world, files));
    }
    args.job.check()?;
    // Keep going after a worker dies, since steps that do not need it can still run.
    job::relaunch(ranks, true, args.restart, &settings)
}

fn serve(args: &Args, world: &World, files: Files) -> Result<()> {
    let ending = on_signal(if world.rank() == 0 { Duration::ZERO } else { WORKER_GRACE })?;
    let mut options = ServerOptions::default();
    options.jobs = args.jobs.clone().map(|jobs| jobs.0);
    options.files = files;
    let server = Server::start(&world.with_cancel(&ending), &options)?;
    // From here on, a signal to any rank ends it cleanly. A replacement has missed this barrier.
    if world.restarts() == 0 {
        world.barrier()?;
    }
    if world.rank() == 0 {
        let mut listen = ListenOptions::default();
        listen.address = args.listen;
        listen.allow_remote = args.allow_remote;
        listen.idle_timeout = args.idle_timeout;
        listen.place = if args.place == "auto" { Placement::Auto } else { Placement::Follow };
        let address = server.listen(&listen)?;
        if address.ip().is_unspecified() {
            print(format_args!("grpc://{}:{}", world.locality(0)?.host, address.port()))?;
        } else {
            print(format_args!("grpc://{address}"))?;
        }
    }
    match server.join() {
        Err(error) if error.kind() == ErrorKind::Cancelled && ending.is_cancelled() => Ok(()),
        outcome => outcome,
    }
}

/// Returns a token that is cancelled `delay` after SIGINT or SIGTERM. A second SIGINT kills the
/// process.
fn on_signal(delay: Duration) -> Result<Cancel> {
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    flag::register(SIGINT, interrupted)?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let cancel = Cancel::new();
    let switch = cancel.clone();
    thread::Builder::new().spawn(move || {
        signals.forever().next();
        thread::sleep(delay);
        switch.cancel();
    })?;
    Ok(cancel)
}

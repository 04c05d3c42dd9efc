//! `tensorlane launch`: starts local ranks, and supervises them until they exit.

mod failures;
mod group;
mod labels;
mod plan;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use signal_hook::consts::signal::*;
use signal_hook_mio::v1_0::Signals;
use tensorlane_base::settings::{MAX_RANKS, Ports};
use tensorlane_base::{Context, Result, complain, error};

use self::group::is_ignored;
use self::labels::Labeller;
pub use self::plan::{Plan, Program};
use self::supervisor::Supervisor;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: usize,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a rank that fails again, up to N times each. If it is rank 0, the whole job starts again
    #[arg(long, value_name = "N", default_value_t = 0)]
    restart: u32,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn parse_ranks(text: &str) -> Result<usize> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| error!(InvalidArgument, "expected a number from 1 to {MAX_RANKS}"))
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let Args { ranks, keep_going, restart: restarts, ref command } = *args;
    run(&Plan { ranks, command, keep_going, restarts, program: Program::User, linger: None })
        .map(ExitCode::from)
}

/// Runs a job. Gives 0, or the status of the rank that failed first.
pub fn run(plan: &Plan<'_>) -> Result<u8> {
    // Under `nohup`, leave SIGHUP ignored so that the ranks inherit that.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let ending = [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hang_up);
    let signals =
        Signals::new(ending.clone().chain([SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD]))?;
    let (_port, address) = reserve_port(Ports::from_env()?)
        .context(|| "cannot find a port on the loopback interface")?;
    let labeller = Labeller::start()?;
    let failures = Supervisor::new(plan, address, &labeller, signals).and_then(Supervisor::run);
    // Only output is left, and a stalled reader can block that, so restore the signals' default
    // actions.
    for signal in ending {
        signal_hook::flag::register_conditional_default(signal, Arc::new(AtomicBool::new(true)))?;
    }
    labeller.finish();
    let failures = failures?.in_order_of_cause();
    let shown = if plan.keep_going { failures.len() } else { 1 };
    for (at, failure) in failures.iter().enumerate().take(shown) {
        if plan.program == Program::User || !failure.is_explained(&failures[..at]) {
            complain(failure);
        }
    }
    Ok(failures.first().map_or(0, |failure| failure.status()))
}

/// Reserves a loopback port. While the socket is open the kernel assigns the port to nobody else,
/// but rank 0 can still listen on it.
fn reserve_port(ports: Ports) -> io::Result<(OwnedFd, SocketAddr)> {
    let bind = |port, shares| {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::sockopt::set_socket_reuseaddr(&socket, shares)?;
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        let address = net::getsockname(&socket)?.try_into()?;
        Ok((socket, address))
    };
    // Binding without `SO_REUSEADDR` skips other launchers' ports, but also ports in `TIME_WAIT`,
    // so fall back to binding with it.
    ports.bind(|port| bind(port, false)).or_else(|_| ports.bind(|port| bind(port, true)))
}

//! `tensorlane launch`: starts local ranks, and supervises them until they exit.

mod failures;
mod group;
mod labels;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::Signal;
use signal_hook::consts::signal::*;
use signal_hook_mio::v1_0::Signals;
use tensorlane_base::settings::{self, MAX_RANKS, Ports};
use tensorlane_base::{Context, Result, complain, error};
use tensorlane_cluster::launcher::{Exits, LauncherSocket};

use self::failures::Failures;
use self::group::{Group, is_ignored};
use self::labels::Labeller;

/// How long a rank that others have blamed may take to finish exiting.
const BLAME_GRACE: Duration = Duration::from_secs(1);
/// How long ranks have between SIGTERM and SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: usize,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn parse_ranks(text: &str) -> Result<usize> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| error!(InvalidArgument, "expected a number from 1 to {MAX_RANKS}"))
}

/// Whose program the ranks run.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// The user's program. Its output is labelled, and every failure is reported.
    User,
    /// A tensorlane subcommand, which prints its own error before it exits with a status.
    Tensorlane,
}

pub struct Plan<'a> {
    pub ranks: usize,
    pub command: &'a [OsString],
    pub keep_going: bool,
    pub program: Program,
    /// How long other ranks may keep running after rank 0 exits. `None` means no limit.
    pub linger: Option<Duration>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let Args { ranks, keep_going, ref command } = *args;
    run(&Plan { ranks, command, keep_going, program: Program::User, linger: None })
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
    let launcher = LauncherSocket::open()?;
    let mut group = Group::new()?;
    let secret = tensorlane_cluster::new_secret()?;

    let mut pipes = Vec::new();
    for rank in 0..plan.ranks {
        let mut command = Command::new(&plan.command[0]);
        command.args(&plan.command[1..]);
        command.env(settings::RANK, rank.to_string()).env(settings::SIZE, plan.ranks.to_string());
        command.env(settings::ADDR, address.to_string()).env(settings::SECRET, &secret);
        command.env(settings::LAUNCHER, launcher.name());
        // Ranks are not in the terminal's foreground group, so reading it would stop them.
        if rank != 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if plan.program == Program::User {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let what = || format!("cannot start {} as rank {rank}", plan.command[0].display());
        let child = group.spawn(&mut command).context(what)?;
        pipes.extend(child.stdout.take().zip(child.stderr.take()));
    }

    group.update_watchdog();
    let labeller = Labeller::start(pipes)?;
    let failures = supervise(plan, &mut group, signals, &launcher);
    drop(group);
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

enum Phase {
    Running,
    /// A rank has failed. Until this time, wait for the one that it blames.
    Blaming(Instant),
    /// The ranks have been told to end, and are killed at this time.
    Ending(Instant),
    Killed,
}

fn supervise(
    plan: &Plan<'_>,
    group: &mut Group,
    mut signals: Signals,
    launcher: &LauncherSocket,
) -> Result<Failures> {
    let mut poll = Poll::new()?;
    let mut events = Events::with_capacity(4);
    poll.registry().register(&mut signals, Token(0), Interest::READABLE)?;
    poll.registry().register(
        &mut SourceFd(&launcher.socket().as_raw_fd()),
        Token(0),
        Interest::READABLE,
    )?;
    let mut exits = Exits::default();
    let mut overdue = None;
    let mut failures = Failures::default();
    let mut phase = Phase::Running;
    let mut interrupted = false;
    loop {
        for number in signals.pending().filter(|&number| number != SIGCHLD) {
            let again = number == SIGINT && std::mem::replace(&mut interrupted, true);
            let signal = if again { Some(Signal::KILL) } else { Signal::from_named_raw(number) };
            signal.inspect(|&signal| group.signal(signal));
            if number == SIGTSTP {
                signal_hook::low_level::raise(SIGSTOP)?;
            }
        }
        for (rank, status) in group.reap()? {
            if matches!(phase, Phase::Running | Phase::Blaming(_)) {
                failures.note_exit(rank, Some(status));
            }
            // Report this at once, because a server may run for weeks before the final summary.
            if plan.keep_going
                && plan.program == Program::Tensorlane
                && status.code().is_none()
                && rank != 0
            {
                complain(format_args!("rank {rank} has gone; steps that need it will fail"));
            }
            exits = Exits { first: exits.first.or(Some(rank)), root: exits.root || rank == 0 };
        }
        while let Some((rank, error)) = launcher.serve(exits) {
            failures.note_loss(rank, error);
        }
        if group.is_empty() {
            return Ok(failures);
        }
        let now = Instant::now();
        if let (Phase::Running, true, Some(linger)) = (&phase, exits.root, plan.linger)
            && now >= *overdue.get_or_insert(now + linger)
        {
            group.running().for_each(|rank| failures.note_exit(rank, None));
        }
        let goes_on = plan.keep_going && overdue.is_none_or(|end| now < end);
        if matches!(phase, Phase::Running) && !failures.is_empty() && !goes_on {
            phase = Phase::Blaming(now + BLAME_GRACE);
        }
        match phase {
            Phase::Blaming(end)
                if now >= end
                    || !failures.suspects().any(|it| group.running().any(|rank| rank == it)) =>
            {
                group.signal(Signal::TERM);
                phase = Phase::Ending(now + TERM_GRACE);
            }
            Phase::Ending(end) if now >= end => {
                group.signal(Signal::KILL);
                phase = Phase::Killed;
            }
            _ => {}
        }
        let timeout = match phase {
            Phase::Blaming(end) | Phase::Ending(end) => Some(end - now),
            Phase::Running => overdue.map(|end| end - now),
            Phase::Killed => None,
        };
        // A valid epoll can fail only with `EINTR`.
        let _ = poll.poll(&mut events, timeout);
    }
}

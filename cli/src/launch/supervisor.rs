//! Starts the ranks, passes signals on to them, and decides what a failure means for the others.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::process::Signal;
use signal_hook::consts::signal::*;
use signal_hook_mio::v1_0::Signals;
use tensorlane_base::{Context, Rank, Result, complain, settings};
use tensorlane_cluster::launcher::{Exits, LauncherSocket};

use super::failures::Failures;
use super::group::Group;
use super::labels::Labeller;
use super::plan::{Plan, Program};

/// How long a rank that others have blamed may take to finish exiting.
const BLAME_GRACE: Duration = Duration::from_secs(1);
/// How long ranks have between SIGTERM and SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(3);

enum Phase {
    Running,
    /// A rank has failed. Until this time, wait for the one that it blames.
    Blaming(Instant),
    /// The ranks have been told to end, and are killed at this time.
    Ending(Instant),
    Killed,
}

/// One run of the job, from the start of its rank 0 until every rank has exited.
struct Run {
    group: Group,
    launcher: LauncherSocket,
    secret: String,
    exits: Exits,
    /// The ranks that have exited and were not started again.
    finished: BTreeSet<Rank>,
    failures: Failures,
    phase: Phase,
    /// When ranks that outlast rank 0 count as failed.
    overdue: Option<Instant>,
}

pub struct Supervisor<'a> {
    plan: &'a Plan<'a>,
    address: SocketAddr,
    labeller: &'a Labeller,
    signals: Signals,
    poll: Poll,
    /// By rank, how often it has been started again.
    restarts: Vec<u32>,
    is_interrupted: bool,
    /// Whether a signal has asked for the job to end.
    is_told_to_end: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        plan: &'a Plan<'a>,
        address: SocketAddr,
        labeller: &'a Labeller,
        mut signals: Signals,
    ) -> Result<Self> {
        let poll = Poll::new()?;
        poll.registry().register(&mut signals, Token(0), Interest::READABLE)?;
        let restarts = vec![0; plan.ranks];
        Ok(Self {
            plan,
            address,
            labeller,
            signals,
            poll,
            restarts,
            is_interrupted: false,
            is_told_to_end: false,
        })
    }

    /// Gives the failures of the job's last run.
    pub fn run(mut self) -> Result<Failures> {
        loop {
            let failures = self.run_once()?;
            if !self.must_start_over(&failures) {
                return Ok(failures);
            }
            self.restarts[0] += 1;
            let cause = &failures.in_order_of_cause()[0];
            complain(format_args!("{cause}; starting the whole job again {}", self.count(0)));
        }
    }

    fn may_restart(&self, rank: Rank) -> bool {
        !self.is_told_to_end && self.restarts[rank] < self.plan.restarts
    }

    /// Rank 0 cannot be replaced in a running job.
    fn must_start_over(&self, failures: &Failures) -> bool {
        self.may_restart(0) && failures.has_failed(0)
    }

    fn count(&self, rank: Rank) -> String {
        format!("({} of {})", self.restarts[rank], self.plan.restarts)
    }

    fn run_once(&mut self) -> Result<Failures> {
        let mut run = Run {
            group: Group::new()?,
            launcher: LauncherSocket::open()?,
            secret: tensorlane_cluster::new_secret()?,
            exits: Exits::default(),
            finished: BTreeSet::new(),
            failures: Failures::default(),
            phase: Phase::Running,
            overdue: None,
        };
        let socket = run.launcher.socket().as_raw_fd();
        self.poll.registry().register(&mut SourceFd(&socket), Token(0), Interest::READABLE)?;
        (0..self.plan.ranks).try_for_each(|rank| self.start(rank, &mut run))?;
        run.group.update_watchdog();
        let mut events = Events::with_capacity(4);
        loop {
            self.pass_on_signals(&run.group)?;
            let exits = run.group.reap()?;
            // With no restarts of ours, something else may be making them.
            let is_finished = |rank| self.plan.restarts > 0 && run.finished.contains(&rank);
            // A rank reports a loss before it exits.
            while let Some((rank, error)) = run.launcher.serve(run.exits, is_finished) {
                run.failures.note_loss(rank, error);
            }
            exits
                .into_iter()
                .try_for_each(|(rank, status)| self.handle_exit(rank, status, &mut run))?;
            if run.group.is_empty() {
                return Ok(run.failures);
            }
            let timeout = self.advance(&mut run);
            // A valid epoll can fail only with `EINTR`.
            let _ = self.poll.poll(&mut events, timeout);
        }
    }

    fn start(&self, rank: Rank, run: &mut Run) -> Result<()> {
        let plan = self.plan;
        let mut command = Command::new(&plan.command[0]);
        command.args(&plan.command[1..]);
        command.env(settings::RANK, rank.to_string()).env(settings::SIZE, plan.ranks.to_string());
        command.env(settings::ADDR, self.address.to_string()).env(settings::SECRET, &run.secret);
        command.env(settings::LAUNCHER, run.launcher.name());
        // Ranks are not in the terminal's foreground group, so reading it would stop them.
        if rank != 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if plan.program == Program::User {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let what = || format!("cannot start {} as rank {rank}", plan.command[0].display());
        let child = run.group.spawn(rank, &mut command).context(what)?;
        if let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) {
            self.labeller.add(rank, stdout, stderr)?;
        }
        Ok(())
    }

    fn pass_on_signals(&mut self, group: &Group) -> Result<()> {
        for number in self.signals.pending().filter(|&number| number != SIGCHLD) {
            let again = number == SIGINT && std::mem::replace(&mut self.is_interrupted, true);
            self.is_told_to_end |= [SIGINT, SIGTERM, SIGQUIT, SIGHUP].contains(&number);
            let signal = if again { Some(Signal::KILL) } else { Signal::from_named_raw(number) };
            signal.inspect(|&signal| group.signal(signal));
            if number == SIGTSTP {
                signal_hook::low_level::raise(SIGSTOP)?;
            }
        }
        Ok(())
    }

    fn handle_exit(&mut self, rank: Rank, status: ExitStatus, run: &mut Run) -> Result<()> {
        let has_root = rank != 0 && !run.exits.root && !run.failures.has_lost_root(rank);
        if !status.success()
            && has_root
            && matches!(run.phase, Phase::Running)
            && self.may_restart(rank)
        {
            self.restarts[rank] += 1;
            run.exits.has_restarted = true;
            let failure = run.failures.excuse(rank, status);
            complain(format_args!("{failure}; starting it again {}", self.count(rank)));
            return self.start(rank, run).map(|()| run.group.update_watchdog());
        }
        if matches!(run.phase, Phase::Running | Phase::Blaming(_)) {
            run.failures.note_exit(rank, Some(status));
        }
        // Report this at once, because a server may run for weeks before the final summary.
        let is_server = self.plan.keep_going && self.plan.program == Program::Tensorlane;
        if is_server && status.code().is_none() && rank != 0 {
            complain(format_args!("rank {rank} has gone; steps that need it will fail"));
        }
        run.finished.insert(rank);
        run.exits.first.get_or_insert(rank);
        run.exits.root |= rank == 0;
        Ok(())
    }

    /// Ends the job by steps, once it has failed. Gives the time until the next step.
    fn advance(&self, run: &mut Run) -> Option<Duration> {
        let Run { group, failures, phase, overdue, exits, .. } = run;
        let now = Instant::now();
        if let (Phase::Running, true, Some(linger)) = (&phase, exits.root, self.plan.linger)
            && now >= *overdue.get_or_insert(now + linger)
        {
            group.running().for_each(|rank| failures.note_exit(rank, None));
        }
        let goes_on = self.plan.keep_going
            && overdue.is_none_or(|end| now < end)
            && !self.must_start_over(failures);
        if matches!(phase, Phase::Running) && !failures.is_empty() && !goes_on {
            *phase = Phase::Blaming(now + BLAME_GRACE);
        }
        let awaits_suspect =
            || failures.suspects().any(|it| group.running().any(|rank| rank == it));
        match *phase {
            Phase::Blaming(end) if now >= end || !awaits_suspect() => {
                group.signal(Signal::TERM);
                *phase = Phase::Ending(now + TERM_GRACE);
            }
            Phase::Ending(end) if now >= end => {
                group.signal(Signal::KILL);
                *phase = Phase::Killed;
            }
            _ => {}
        }
        match *phase {
            Phase::Blaming(end) | Phase::Ending(end) => Some(end - now),
            Phase::Running => overdue.map(|end| end - now),
            Phase::Killed => None,
        }
    }
}

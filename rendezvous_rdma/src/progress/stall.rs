//! Timing a wait, so that ranks which wait on each other in a circle say so.

use std::time::{Duration, Instant};

use tensorlane_base::{Error, error};
use tensorlane_cluster::coordination::StallReport;

use crate::machine::{Goal, Machine};

/// A wait is reported when it has gone on for this long, and then looked at this often.
pub const LONG_WAIT: Duration = Duration::from_secs(10);
pub const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How far one wait has got.
pub enum StallTimer {
    /// It has not looked at the clock yet.
    Fresh,
    /// It will be long at this time.
    Timed(Instant),
    Reported(Box<Reported>),
    /// It does not depend on another rank's program.
    Unwatched,
}

pub struct Reported {
    report: StallReport,
    next_look: Instant,
    has_warned: bool,
}

impl StallTimer {
    /// How long the wait may sleep before it must [`look`](Self::look) again.
    #[inline]
    pub fn next_look(&self, now: Instant) -> Option<Duration> {
        match self {
            Self::Timed(due) => Some(due.saturating_duration_since(now)),
            Self::Reported(reported) => Some(reported.next_look.saturating_duration_since(now)),
            Self::Fresh | Self::Unwatched => None,
        }
    }

    /// Does what is due of a wait for `goal`. Gives a warning to print, the first time that the wait is
    /// found to be part of a deadlock.
    #[inline]
    pub fn look(&mut self, machine: &mut Machine, goal: Goal, now: Instant) -> Option<Error> {
        if let Self::Fresh = self {
            *self = Self::Timed(now + LONG_WAIT);
        }
        self.next_look(now).filter(Duration::is_zero).and_then(|_| self.report(machine, goal, now))
    }

    #[cold]
    fn report(&mut self, machine: &mut Machine, goal: Goal, now: Instant) -> Option<Error> {
        let (old, had_warned) = match std::mem::replace(self, Self::Unwatched) {
            Self::Reported(reported) => (Some(reported.report), reported.has_warned),
            _ => (None, false),
        };
        let stall = goal.stall(machine);
        let report = machine.coordinate(|it| it.report_stall(stall, old))?;
        let waits = machine.coordinate(|it| it.take_deadlock(&report)).filter(|_| !had_warned);
        let has_warned = had_warned || waits.is_some();
        *self =
            Self::Reported(Box::new(Reported { report, next_look: now + LOOK_EVERY, has_warned }));
        // An error is one line, whatever the names in it hold.
        let seconds = LONG_WAIT.as_secs();
        Some(error!(
            DeadlineExceeded,
            "warning: ranks have waited on each other for {seconds} s: {}", waits?
        ))
    }

    /// Withdraws any report.
    #[inline]
    pub fn end(self, machine: &mut Machine) {
        if let Self::Reported(reported) = self {
            machine.coordinate(|it| it.withdraw_stall(reported.report));
        }
    }
}

//! Timing a wait, so that ranks which wait on each other in a circle say so.

use std::time::{Duration, Instant};

use tensorlane_base::{complain, error};

use super::Locked;
use crate::machine::{Goal, Reported};

/// A wait is reported when it has gone on for this long, and then looked at this often.
const LONG: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How far one wait has got.
pub enum Stall {
    /// It has not looked at the clock yet.
    Fresh,
    /// It will be long at this time.
    Timed(Instant),
    Reported(Box<Report>),
    /// It does not depend on another rank's program.
    Unwatched,
}

pub struct Report {
    reported: Reported,
    next_look: Instant,
    has_warned: bool,
}

impl Locked<'_> {
    /// Does what is due of a wait for `goal`, and gives how long it may sleep before more is.
    #[inline]
    pub(super) fn watch_stall(
        &mut self,
        goal: Goal,
        stall: &mut Stall,
        now: Instant,
    ) -> Option<Duration> {
        let due = match stall {
            Stall::Fresh => {
                *stall = Stall::Timed(now + LONG);
                return Some(LONG);
            }
            Stall::Timed(due) => *due,
            Stall::Reported(report) => report.next_look,
            Stall::Unwatched => return None,
        };
        if now < due {
            return Some(due - now);
        }
        *stall = self.look_at_stall(goal, std::mem::replace(stall, Stall::Unwatched), now);
        Some(LOOK_EVERY)
    }

    #[cold]
    fn look_at_stall(&mut self, goal: Goal, stall: Stall, now: Instant) -> Stall {
        let (old, mut has_warned) = match stall {
            Stall::Reported(report) => (Some(report.reported), report.has_warned),
            _ => (None, false),
        };
        let Some(reported) = self.machine.report_stall(goal, old) else { return Stall::Unwatched };
        if let Some(waits) = self.machine.take_circle(&reported).filter(|_| !has_warned) {
            has_warned = true;
            // An error is one line, whatever the names in it hold.
            let line = error!(
                DeadlineExceeded,
                "warning: ranks have waited on each other for {} s: {waits}",
                LONG.as_secs()
            );
            self.unlocked(|| complain(line));
        }
        Stall::Reported(Box::new(Report { reported, next_look: now + LOOK_EVERY, has_warned }))
    }

    #[cold]
    pub(super) fn end_stall(&mut self, stall: Stall) {
        if let Stall::Reported(report) = stall {
            self.machine.withdraw_stall(report.reported);
        }
    }
}

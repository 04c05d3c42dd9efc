//! The deadlines of futures, which have no runtime's timer to count on. The service thread keeps them.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::connection::Context;
use crate::job::Job;

/// A deadline, and a number that tells it from others at the same time.
pub type AlarmId = (Instant, u64);

#[derive(Default)]
pub struct Alarms {
    wakers: BTreeMap<AlarmId, Waker>,
    last: u64,
}

impl Alarms {
    pub fn set(&mut self, context: &mut Context, deadline: Instant, waker: Waker) -> AlarmId {
        context.needs_timer |= self.wakers.keys().next().is_none_or(|first| deadline < first.0);
        self.last += 1;
        self.wakers.insert((deadline, self.last), waker);
        (deadline, self.last)
    }

    /// Drop the result with no lock held.
    #[must_use]
    pub fn clear(&mut self, id: AlarmId) -> Option<Waker> {
        self.wakers.remove(&id)
    }

    /// Wakes those that are due, and says how long until the next is.
    pub fn ring(&mut self, context: &mut Context) -> Option<Duration> {
        loop {
            let first = self.wakers.first_entry()?;
            match first.key().0.checked_duration_since(Instant::now()) {
                Some(left) => return Some(left),
                None => context.jobs.push_back(Job::Wake(first.remove())),
            }
        }
    }
}

//! Holding back a program that sends faster than its receivers take.

use std::time::Duration;

use tensorlane_base::settings::{ARENA_LIMIT, show_bytes};
use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait, error};
use tensorlane_tensor::{Allocator, BufferMut};

use super::handle::Endpoint;
use crate::connection::Connection;
use crate::key::{Channel, Key};
use crate::machine::Goal;
use crate::progress::Locked;

/// How long receivers may take nothing before a call with no timeout fails, unless the peer timeout is less.
const STUCK_TIMEOUT: Duration = Duration::from_secs(30);
/// The same for a call that may not need the room, and then goes on. Its peers may be waiting for it.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);

/// Registered memory. While the arena is full of what the user has sent, it waits for the receivers.
pub struct Backpressure<'a> {
    endpoint: &'a Endpoint,
    wait: Wait<'a>,
}

impl Allocator for Backpressure<'_> {
    #[inline]
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        let Self { endpoint, wait } = *self;
        endpoint.0.arena.allocate(len).or_else(|error| match len > endpoint.memory_usage().limit {
            true => Err(error),
            false => endpoint.retry_with_room(error, wait, || endpoint.allocate(len)),
        })
    }
}

impl Endpoint {
    /// An allocator that waits for receivers until the deadline of `wait`, or else while they keep taking.
    #[inline]
    pub fn with_backpressure<'a>(&'a self, wait: Wait<'a>) -> Backpressure<'a> {
        Backpressure { endpoint: self, wait }
    }

    /// If `error` is for want of memory, makes `attempt` again whenever a receiver has freed some.
    #[cold]
    pub(super) fn retry_with_room<T>(
        &self,
        error: Error,
        wait: Wait<'_>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let is_own_limit =
            |it: &Error| it.kind() == ErrorKind::ResourceExhausted && it.rank().is_none();
        if !is_own_limit(&error) {
            return Err(error);
        }
        let mut bounded = self.while_receivers_take(wait);
        loop {
            // It is taken first, so that a release during the attempt is not missed.
            let release = Goal::next_release(&self.lock()?.machine);
            let error = match attempt() {
                Err(error) if is_own_limit(&error) => error,
                outcome => return outcome,
            };
            let Some(release) = release else { return Err(error) };
            bounded.check().map_err(|ended| nothing_taken(ended, error))?;
            // Memory that has come free otherwise, as by a child's exit, is found by the last attempt.
            if self.lock()?.wait(release, bounded).is_ok() {
                bounded = self.while_receivers_take(wait);
            }
        }
    }

    /// Lets receivers free `len` bytes if they are about to, for a call that cannot be made again.
    pub fn make_room(&self, len: usize, wait: Wait<'_>) {
        let is_short = || self.0.arena.available() < len;
        // There is nearly always room. If not, it is checked again under the lock, so that no
        // release is missed.
        while is_short()
            && let Ok(mut state) = self.lock()
            && is_short()
            && let Some(release) = Goal::next_release(&state.machine)
            && state.wait(release, wait.at_most(BRIEF_TIMEOUT)).is_ok()
        {}
    }

    /// Waits until the wire and the receiver can take one more of the user's tensors.
    #[inline(always)]
    pub(super) fn await_room(
        &self,
        state: &mut Locked<'_>,
        key: Key<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let transfers = &state.machine.transfers;
        let is_full = |it: &Connection| !it.has_room() || it.is_far_ahead(&transfers.context);
        if key.channel == Channel::User && transfers.peers.of_rank(key.peer).is_some_and(is_full) {
            self.await_receiver(state, key.peer, wait)?;
        }
        Ok(())
    }

    #[cold]
    fn await_receiver(&self, state: &mut Locked<'_>, peer: Rank, wait: Wait<'_>) -> Result<()> {
        state.wait(Goal::CaughtUp(peer), self.while_receivers_take(wait)).map_err(|ended| {
            let limit = show_bytes(self.memory_usage().limit);
            let full = error!(
                ResourceExhausted,
                "rank {peer} has yet to receive about {} tensors from this rank, and more might not \
                 fit the {limit} that the cgroup leaves to it; let it catch up, give the job more \
                 memory, or overrule this with {ARENA_LIMIT}",
                state.machine.transfers.context.config.send_window
            );
            nothing_taken(ended, full)
        })?;
        state.wait(Goal::Room(peer), wait)
    }

    fn while_receivers_take<'a>(&self, wait: Wait<'a>) -> Wait<'a> {
        wait.or_within(STUCK_TIMEOUT.min(self.settings().peer_timeout))
    }
}

/// The limit's error, unless the wait was cancelled.
fn nothing_taken(ended: Error, limit: Error) -> Error {
    match ended.kind() {
        ErrorKind::DeadlineExceeded => {
            limit.context(format_args!("the wait for receivers to free memory {ended}"))
        }
        _ => ended,
    }
}

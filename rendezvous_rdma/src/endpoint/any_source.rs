//! Blocking receives from any of several ranks, and probes.

use tensorlane_base::{ErrorKind, Rank, Result, Wait};
use tensorlane_memory_registry::{DescriptorMut, HostArrayMut};
use tensorlane_tensor::{SharedBytes, Tensor};

use super::conclude::{Reclaim, conclude, failure, into_tensor};
use super::handle::Endpoint;
use super::receive::Take;
use crate::key::Key;
use crate::machine::{DIRECT_LIMIT, Machine};
use crate::progress::Locked;
use crate::request::{Outcome, Receipt, Want};
use crate::sources::{Envelope, Ranks, Sources};
use crate::wire::Message;

/// A call that finds a tensor waiting does not poll. One in this many does first, so that other senders'
/// tensors come off the wire and get their turn.
const CALLS_PER_POLL: u64 = 64;

impl Endpoint {
    /// As [`recv_with_receipt`](Self::recv_with_receipt), of the user's next tensor from any of `sources`.
    #[inline]
    pub fn recv_from(
        &self,
        sources: Sources<'_>,
        name: &str,
        wait: Wait<'_>,
    ) -> Result<(Tensor, Receipt)> {
        if let Ranks::One(rank) = sources.ranks {
            return self.recv_with_receipt(Key::user(rank, name), Take::Copy, wait);
        }
        let key = sources.key(name);
        let attempt = || {
            let mut state = self.lock_for_wildcard()?;
            wait.check_cancel().map_err(|error| self.receive_error(key, error))?;
            let mut tensor = None;
            let source = take_directly(&mut state, sources, name, |message, bytes| {
                tensor = self.copy_of_message(message, bytes);
                tensor.is_some()
            });
            if let Some((tensor, source)) = tensor.zip(source) {
                return Ok((tensor, state.machine.queues.direct_receipt(source)));
            }
            let id = state.machine.receiver().post_from(sources, name, Want::Copy);
            let (outcome, receipt) = conclude(state, key, id, wait, Reclaim::Nothing);
            let tensor = into_tensor(self, outcome).map_err(|error| self.receive_error(key, error));
            Ok((tensor?, receipt))
        };
        self.among_survivors(sources, name, wait, attempt)
    }

    /// The same for [`recv_into`](Self::recv_into).
    #[inline(always)]
    pub fn recv_into_from(
        &self,
        sources: Sources<'_>,
        name: &str,
        array: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        match sources.ranks {
            Ranks::One(rank) => self.recv_into(Key::user(rank, name), array, wait),
            _ => self.recv_into_from_several(sources, name, array, wait),
        }
    }

    #[inline(never)]
    fn recv_into_from_several(
        &self,
        sources: Sources<'_>,
        name: &str,
        mut array: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        let key = sources.key(name);
        let attempt = || {
            let mut state = self.lock_for_wildcard()?;
            wait.check_cancel().map_err(|error| self.receive_error(key, error))?;
            let mut into = DescriptorMut::from(array.reborrow());
            let source = take_directly(&mut state, sources, name, |message, bytes| {
                message.is(into.dtype(), into.dims()) && into.overwrite(bytes)
            });
            if let Some(source) = source {
                return Ok(state.machine.queues.direct_receipt(source));
            }
            let post =
                |machine: &mut Machine, want| machine.receiver().post_from(sources, name, want);
            self.fill(state, key, into, wait, post)
        };
        self.among_survivors(sources, name, wait, attempt)
    }

    /// Makes a wildcard receive, and another whenever the sender is lost while its tensor is being read.
    #[inline(always)]
    pub(super) fn among_survivors<T>(
        &self,
        sources: Sources<'_>,
        name: &str,
        wait: Wait<'_>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            let received =
                attempt().or_else(|error| self.retry_with_room(error, wait, &mut attempt));
            let Err(error) = &received else { return received };
            let pass_over = |rank| {
                self.lock().is_ok_and(|mut it| it.machine.receiver().pass_over(sources, name, rank))
            };
            if !error
                .rank()
                .filter(|_| error.kind() == ErrorKind::Unavailable)
                .is_some_and(pass_over)
            {
                return received;
            }
        }
    }

    /// What a receive from `sources` would now get. With no `wait`, that may be nothing.
    pub fn probe(
        &self,
        sources: Sources<'_>,
        name: &str,
        wait: Option<Wait<'_>>,
    ) -> Result<Option<Envelope>> {
        let key = sources.key(name);
        let mut state = self.lock_for_wildcard()?;
        let id = state.machine.receiver().post_from(sources, name, Want::Probe);
        if wait.is_none() && !state.machine.transfers.requests.is_done(id) {
            state.catch_up();
            if !state.machine.transfers.requests.is_done(id) {
                state.machine.receiver().abandon(key, id);
                return Ok(None);
            }
        }
        match conclude(state, key, id, wait.unwrap_or_default(), Reclaim::Nothing) {
            (Outcome::Probed(header), receipt) => {
                Ok(Some(Envelope { source: receipt.source, header }))
            }
            (outcome, _) => Err(self.receive_error(key, failure(outcome))),
        }
    }

    #[inline]
    pub(super) fn lock_for_wildcard(&self) -> Result<Locked<'_>> {
        let mut state = self.lock()?;
        let calls = &mut state.machine.transfers.context.totals.wildcard_calls;
        *calls += 1;
        if calls.is_multiple_of(CALLS_PER_POLL) {
            state.catch_up_on_wire();
        }
        Ok(state)
    }
}

/// The short cut of a blocking receive, unless something is waiting. Gives the source.
#[inline(always)]
fn take_directly(
    state: &mut Locked<'_>,
    sources: Sources<'_>,
    name: &str,
    take: impl FnMut(&Message<'_>, SharedBytes<'_>) -> bool,
) -> Option<Rank> {
    let receiver = state.machine.receiver();
    let may_take =
        !receiver.queues.has_unexpected() && receiver.check_sources(sources, name).is_ok();
    may_take.then(|| state.take_any_directly((sources.ranks, name), DIRECT_LIMIT, take))?
}

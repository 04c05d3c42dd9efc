//! Waiting for a request, and giving it up if the wait ends first.

use tensorlane_base::{Error, Wait};

use super::progress::Locked;
use crate::key::Key;
use crate::machine::request::{Outcome, RequestId};
use crate::machine::{Goal, Receipt};

/// What a caller who gives up needs to have in place of its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// Nothing. The destination may stay with the read.
    Given,
    /// Any buffer of the same size.
    Replaceable,
    /// That very memory, with nothing more to land in it.
    Borrowed,
}

#[inline]
pub fn conclude(state: Locked<'_>, key: Key<'_>, id: RequestId, wait: Wait<'_>) -> Outcome {
    conclude_with(state, key, id, wait, Tenure::Given).0
}

#[inline(always)]
pub fn conclude_with(
    mut state: Locked<'_>,
    key: Key<'_>,
    id: RequestId,
    wait: Wait<'_>,
    tenure: Tenure,
) -> (Outcome, Receipt) {
    match state.wait(Goal::Request(id), wait) {
        Ok(()) => state.machine.collect(key, id),
        Err(error) => give_up(state, key, id, tenure, error),
    }
}

/// Ends a request with `error`. If the caller could then not have its destination, the read is
/// waited for instead. That ends by itself, or when its peer is given up.
#[cold]
pub fn give_up(
    mut state: Locked<'_>,
    key: Key<'_>,
    id: RequestId,
    tenure: Tenure,
    error: Error,
) -> (Outcome, Receipt) {
    let mut destination = None;
    if tenure != Tenure::Given && state.machine.is_landing(id) {
        destination = match state.machine.spare_destination(id) {
            Some(spare) => match state.machine.redirect(id, spare) {
                Ok(own) => Some(own),
                Err(spare) => (tenure == Tenure::Replaceable).then_some(spare),
            },
            None => None,
        };
        if destination.is_none() {
            // With no deadline and no switch, it cannot fail.
            let _ = state.wait(Goal::Request(id), Wait::FOREVER);
        }
    }
    if tenure != Tenure::Given && state.machine.is_filled(id) {
        return state.machine.collect(key, id);
    }
    let destination = state.machine.abandon(key, id).or(destination);
    (Outcome::Failed(error, destination), state.machine.direct_receipt(key.peer))
}

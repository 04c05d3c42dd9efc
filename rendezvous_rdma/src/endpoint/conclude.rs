//! Waiting for a request, giving it up if the wait ends first, and turning its outcome into a tensor.

use tensorlane_base::{Error, Result, Wait, error};
use tensorlane_tensor::{Tensor, raw};

use super::handle::Endpoint;
use crate::key::{Channel, Key};
use crate::machine::Goal;
use crate::parcel::{Parcel, Release};
use crate::progress::Locked;
use crate::protocol::read;
use crate::request::{Outcome, Receipt, RequestId, Stage};

/// What a caller who gives up must get in place of its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reclaim {
    /// The destination may stay with the read.
    Nothing,
    /// Any buffer of the same size.
    AnyBuffer,
    /// That very memory, with nothing more to land in it.
    SameMemory,
}

/// Waits for a request and removes it. If the wait ends first, the request is given up.
#[inline(always)]
pub fn conclude(
    mut state: Locked<'_>,
    key: Key<'_>,
    id: RequestId,
    wait: Wait<'_>,
    reclaim: Reclaim,
) -> (Outcome, Receipt) {
    match state.wait(Goal::Request(id), wait) {
        Ok(()) => state.machine.receiver().collect(key, id),
        Err(error) => give_up(state, key, id, reclaim, error),
    }
}

/// Ends a request with `error`. If the caller could then not have its destination, the read is
/// waited for instead. That ends by itself, or when its peer is given up.
#[cold]
pub fn give_up(
    mut state: Locked<'_>,
    key: Key<'_>,
    id: RequestId,
    reclaim: Reclaim,
    error: Error,
) -> (Outcome, Receipt) {
    let mut destination = None;
    let transfers = &mut state.machine.transfers;
    if reclaim != Reclaim::Nothing && read::is_landing(transfers, id) {
        destination = match read::spare_destination(transfers, id)
            .map(|it| read::redirect(transfers, id, it))
        {
            Some(Ok(own)) => Some(own),
            Some(Err(spare)) if reclaim == Reclaim::AnyBuffer => Some(spare),
            _ => None,
        };
        if destination.is_none() {
            // With no deadline and no switch, it cannot fail.
            let _ = state.wait(Goal::Request(id), Wait::FOREVER);
        }
    }
    let mut receiver = state.machine.receiver();
    let is_filled =
        matches!(receiver.transfers.requests[id].stage, Stage::Done(Outcome::Filled(_)));
    if reclaim != Reclaim::Nothing && is_filled {
        return receiver.collect(key, id);
    }
    let destination = receiver.abandon(key, id).or(destination);
    (Outcome::Failed(error, destination), receiver.queues.direct_receipt(key.peer))
}

/// Releases a view's offer when the view drops, which therefore never happens under the lock.
struct ViewGuard {
    endpoint: Endpoint,
    release: Release,
}

impl Drop for ViewGuard {
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.transfers.release(self.release);
        }
    }
}

/// Checks what has arrived. This reads every byte of a bool or string tensor, so it is done outside
/// the lock.
#[inline]
pub fn into_tensor(endpoint: &Endpoint, outcome: Outcome) -> Result<Tensor> {
    match outcome {
        Outcome::Received(parcel) => parcel.into_tensor(),
        Outcome::Viewed(Parcel { header, buffer }, release) => {
            let guard = ViewGuard { endpoint: endpoint.clone(), release };
            Parcel { header, buffer: buffer.guarded(guard) }.into_tensor()
        }
        outcome => Err(failure(outcome)),
    }
}

/// As [`into_tensor`]. A view that the user holds is one that a forked child may read.
#[inline]
pub fn into_tensor_under(endpoint: &Endpoint, key: Key<'_>, outcome: Outcome) -> Result<Tensor> {
    let is_users_view = matches!((&outcome, key.channel), (Outcome::Viewed(..), Channel::User));
    let tensor = into_tensor(endpoint, outcome)?;
    Ok(if is_users_view { raw::copied_on_fork(tensor) } else { tensor })
}

/// The error in an outcome that is not the kind asked for.
#[cold]
pub fn failure(outcome: Outcome) -> Error {
    match outcome {
        Outcome::Failed(error, _) => error,
        _ => error!(Internal, "the answer is of the wrong kind"),
    }
}

//! Whether a caller that has proved the secret is a rank of this very job.

use tensorlane_base::settings::SIZE;
use tensorlane_base::{Error, error};

use super::context::Context;
use crate::frame::Hello;

pub enum Refusal {
    /// Only the caller is affected.
    Stranger(Error),
    /// The ranks disagree about the job, which therefore cannot form.
    Conflict(Error),
    /// This rank cannot tell yet, and the caller is to dial again.
    Early,
}

/// `known` is the incarnation that the caller's rank is known to have.
pub fn check(
    hello: &Hello,
    known: Option<u64>,
    has_formed: bool,
    context: &Context,
) -> Result<(), Refusal> {
    let Hello { rank, size, .. } = *hello;
    let our_size = context.size;
    let is_in_range = size == our_size && (rank < size || known.is_some());
    let is_that_rank = rank != context.rank && known.is_none_or(|it| it == hello.incarnation);
    let is_joining = hello.your_incarnation.is_none() && context.rank == 0;
    let knows_us = hello.your_incarnation == Some(context.me.incarnation);
    if is_in_range && is_that_rank && (is_joining || knows_us) {
        return Ok(());
    }
    if !is_joining {
        // The caller belongs to an earlier or a later job.
        let error = error!(FailedPrecondition, "that address belongs to another incarnation");
        return Err(Refusal::Stranger(error));
    }
    Err(match (has_formed, is_in_range) {
        (false, true) => {
            Refusal::Conflict(error!(InvalidArgument, "two processes claim to be rank {rank}"))
        }
        (false, false) => Refusal::Conflict(error!(
            InvalidArgument,
            "{SIZE} is {our_size} on rank 0 and {size} on rank {rank}"
        )),
        (true, true) => Refusal::Stranger(error!(
            InvalidArgument,
            "the job has formed already, and its rank {rank} is alive; two processes claim to be it"
        )),
        (true, false) => Refusal::Stranger(error!(
            InvalidArgument,
            "the job has formed already, with {our_size} ranks, but {SIZE} is {size} on rank {rank}"
        )),
    })
}

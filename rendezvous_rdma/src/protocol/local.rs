//! Receiving a tensor that is on this host already: one that this rank sent itself, one that waited in
//! a table, or one that an earlier receive gave back.

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, copy_bytes};

use super::read;
use super::transfers::Transfers;
use crate::job::{Job, MemoryJob, Purpose};
use crate::parcel::{Header, Parcel, Release};
use crate::request::{Outcome, Reading, RequestId, Source, Stage, Want};

/// Moves on a receive that fits the tensor, or fails and leaves it posted. If the bytes are a `view`,
/// the receive takes over the duty to release that.
#[inline]
pub fn receive(
    transfers: &mut Transfers,
    id: RequestId,
    header: &Header,
    bytes: &Buffer,
    view: Option<Release>,
) -> Result<()> {
    let is_callers = matches!(transfers.requests.want(id), Want::Into(_));
    let (mut into, commit) = match (transfers.requests.want(id), view) {
        (Want::Into(into), _) => (std::mem::take(&mut into.buffer), None),
        (Want::Copy, Some(_)) => transfers.allocate(bytes.len())?,
        (_, view) => {
            let parcel = Parcel { header: header.clone(), buffer: bytes.clone() };
            let outcome = match view {
                Some(release) => Outcome::Viewed(parcel, release),
                None => Outcome::Received(parcel),
            };
            transfers.finish(id, outcome);
            return Ok(());
        }
    };
    let reading = Reading::new(header.clone(), Source::Local(view), is_callers);
    if bytes.len() <= transfers.context.config.slow_from {
        copy_bytes(&mut into, bytes);
        read::succeed(transfers, id, reading, into);
    } else {
        transfers.requests[id].stage = Stage::Reading(reading);
        let purpose = Purpose::Copy { id, from: bytes.clone(), into };
        transfers
            .context
            .jobs
            .push_back(Job::Memory(MemoryJob { commit, ..MemoryJob::of(purpose) }));
    }
    Ok(())
}

//! The eager protocol: a small tensor rides inside its message, and its sender is done at once.

use tensorlane_base::Result;
use tensorlane_tensor::{BufferMut, DType, Shape, copy_bytes};

use super::transfers::Transfers;
use crate::connection::{Connection, Context};
use crate::key::Key;
use crate::parcel::{Header, Parcel};
use crate::request::{Outcome, RequestId};
use crate::wire::Outgoing;

/// Sends at most `INLINE_LIMIT` bytes, for which a credit has been spent.
#[inline(always)]
pub fn send(
    connection: &mut Connection,
    context: &mut Context,
    key: &Key<'_>,
    dtype: DType,
    shape: &Shape,
    bytes: &[u8],
) {
    context.totals.bytes_sent += bytes.len() as u64;
    connection.post(context, Outgoing::Inline(key, dtype, shape, bytes));
}

/// Ends a receive that fits the tensor, or fails and leaves it posted.
#[inline]
pub fn receive(
    transfers: &mut Transfers,
    id: RequestId,
    header: &Header,
    bytes: &[u8],
) -> Result<()> {
    let outcome = match transfers.requests.take_destination(id) {
        Some(mut into) => {
            copy_bytes(&mut into.buffer, bytes);
            Outcome::Filled(into)
        }
        None => {
            let buffer = BufferMut::copy_of(&transfers.arena, bytes)?.freeze();
            Outcome::Received(Parcel { header: header.clone(), buffer })
        }
    };
    transfers.finish(id, outcome);
    Ok(())
}

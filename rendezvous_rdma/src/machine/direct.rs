//! The short cut to a blocking receive.
//!
//! Posting a receive and collecting its outcome take longer than a cache line takes to cross between
//! cores. So a caller who holds the machine, and will use the bytes at once, may first poll for its
//! tensor without posting anything. As soon as something else happens it must post after all, and
//! it then finds in the table whatever it has missed.

use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;

use super::state::{Machine, Polled};
use crate::key::Key;
use crate::parcel::Body;
use crate::protocol::Transfers;
use crate::wire::Message;

/// A longer copy is left to the provider, which does it in slices.
pub const DIRECT_LIMIT: usize = 256 << 10;

/// Whether the next tensor to arrive under `key` would go to a receive posted now.
#[inline(always)]
pub fn may_take_directly(machine: &Machine, key: Key<'_>) -> bool {
    machine.transfers.peers.of_rank(key.peer).is_some_and(|it| it.is_healthy())
        && !machine.transfers.context.is_closing
        && machine.queues.is_clear(key)
}

/// Polls once. A tensor under the channel and the name of `key`, from a rank that is `wanted`, is shown
/// to `take` if it is inline, or at hand and at most `limit` bytes. That says whether it has copied it.
///
/// [`may_take_directly`] must have held before the first call, and every call since must have been idle.
#[inline(always)]
pub fn poll_directly(
    machine: &mut Machine,
    wanted: impl Fn(Rank) -> bool,
    key: Key<'_>,
    limit: usize,
    mut take: impl FnMut(Rank, &Message<'_>, SharedBytes<'_>) -> bool,
) -> Polled {
    machine.poll_with(
        #[inline(always)]
        |machine, peer, message| {
            if !wanted(peer) || message.channel != key.channel || message.name != key.name {
                return false;
            }
            let Transfers { peers, context, .. } = &mut machine.transfers;
            let Some(connection) = peers.of_rank_mut(peer) else { return false };
            let len = match message.body() {
                Some(Body::Inline(bytes)) if take(peer, message, bytes.into()) => bytes.len(),
                Some(Body::Offered(offer)) if offer.span.len <= limit && !offer.is_on_gpu() => {
                    let provider = &mut context.providers[connection.provider()];
                    let bytes = match provider.eager_payload().len() == offer.span.len {
                        true => Some(provider.eager_payload().into()),
                        false => provider.peek(peer, offer.span),
                    };
                    if !bytes.is_some_and(|bytes| take(peer, message, bytes)) {
                        return false;
                    }
                    connection.release(context, offer.id, offer.span.len);
                    offer.span.len
                }
                _ => return false,
            };
            context.totals.bytes_received = context.totals.bytes_received.wrapping_add(len as u64);
            connection.count_consumed(context);
            if let Err(error) =
                message.notices().try_for_each(|it| machine.transfers.handle_notice(peer, it))
            {
                machine.drop_peer(peer, error);
            }
            true
        },
    )
}

//! The short cut to a blocking receive.
//!
//! Posting a receive and collecting its outcome take longer than a cache line takes to cross between
//! cores. So a caller who holds the machine, and will use the bytes at once, may first poll for its
//! tensor without posting anything. As soon as something else happens it must post after all, and
//! it then finds in the table whatever it has missed.

use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;

use super::state::{Machine, Polled};
use crate::key::{Channel, Key};
use crate::parcel::Body;
use crate::piece::{CallKey, Label, PieceBody};
use crate::protocol::Transfers;
use crate::sources::Ranks;
use crate::wire::{Message, Notice};

/// A longer copy is left to the provider, which does it in slices.
pub const DIRECT_LIMIT: usize = 256 << 10;

/// Whether the next tensor to arrive under `key` would go to a receive posted now.
#[inline(always)]
pub fn may_take_directly(machine: &Machine, key: Key<'_>) -> bool {
    machine.transfers.peers.of_rank(key.peer).is_some_and(|it| it.is_usable())
        && !machine.transfers.context.is_closing
        && machine.queues.is_clear(key)
}

/// The same for the next piece of `call` from `peer`.
#[inline(always)]
pub fn may_take_piece(machine: &Machine, peer: Rank, call: CallKey) -> bool {
    machine.transfers.peers.of_rank(peer).is_some_and(|it| it.is_usable())
        && machine.queues.mailboxes.is_clear(call)
}

/// Polls once. A tensor under `key` is shown to `take` if it is inline, or at hand and at most `limit`
/// bytes. That says whether it has copied it.
///
/// [`may_take_directly`] must have held before the first call, and every call since must have been idle.
#[inline(always)]
pub fn poll_directly(
    machine: &mut Machine,
    key: Key<'_>,
    limit: usize,
    mut take: impl FnMut(&Message<'_>, SharedBytes<'_>) -> bool,
) -> Polled {
    machine.poll_with(
        #[inline(always)]
        |machine, peer, message| {
            if peer != key.peer || message.channel != key.channel || message.name != key.name {
                return false;
            }
            consume_tensor(machine, peer, message, limit, &mut take)
        },
    )
}

/// The same for a tensor of the user's from any of `ranks`, none of which has one waiting. `take` is also
/// told its source.
#[inline(always)]
pub fn poll_any_directly(
    machine: &mut Machine,
    (ranks, name): (Ranks<'_>, &str),
    limit: usize,
    mut take: impl FnMut(Rank, &Message<'_>, SharedBytes<'_>) -> bool,
) -> Polled {
    machine.poll_with(|machine, peer, message| {
        message.channel == Channel::User
            && message.name == name
            && ranks.contains(peer)
            && may_take_directly(machine, Key::user(peer, name))
            && consume_tensor(machine, peer, message, limit, |message, bytes| {
                take(peer, message, bytes)
            })
    })
}

#[inline(always)]
fn consume_tensor(
    machine: &mut Machine,
    peer: Rank,
    message: &Message<'_>,
    limit: usize,
    take: impl FnOnce(&Message<'_>, SharedBytes<'_>) -> bool,
) -> bool {
    let body = match message.body() {
        Some(Body::Inline(bytes)) => PieceBody::Inline(bytes),
        Some(Body::Offered(offer)) if offer.span.len <= limit && !offer.is_on_gpu() => {
            PieceBody::Offered { offer, is_waiting: false }
        }
        _ => return false,
    };
    consume(machine, peer, message.notices(), body, |bytes| take(message, bytes))
}

/// The same for any piece of a call.
#[inline(always)]
pub fn poll_for_piece(
    machine: &mut Machine,
    call: CallKey,
    mut take: impl FnMut(Rank, &Label, SharedBytes<'_>) -> bool,
) -> Polled {
    machine.poll_with(
        #[inline(always)]
        |machine, peer, message| match message.piece() {
            Some((label, body)) if label.call == call && may_take_piece(machine, peer, call) => {
                consume(machine, peer, message.notices(), body, |bytes| take(peer, &label, bytes))
            }
            _ => false,
        },
    )
}

/// Shows `take` a message's bytes if they are at hand. If it takes them, the message is dealt with.
#[inline(always)]
pub(super) fn consume(
    machine: &mut Machine,
    peer: Rank,
    mut notices: impl Iterator<Item = Notice>,
    body: PieceBody<'_>,
    take: impl FnOnce(SharedBytes<'_>) -> bool,
) -> bool {
    let Transfers { peers, context, .. } = &mut machine.transfers;
    let Some(connection) = peers.of_rank_mut(peer) else { return false };
    let provider = &mut context.providers[connection.provider()];
    let bytes = match body {
        PieceBody::Inline(bytes) => Some(bytes.into()),
        PieceBody::Offered { offer, .. } if provider.eager_payload().len() != offer.span.len => {
            provider.peek(peer, offer.span)
        }
        PieceBody::Offered { .. } | PieceBody::Pushed => Some(provider.eager_payload().into()),
    };
    let Some(len) = bytes.and_then(|bytes| take(bytes).then_some(bytes.len())) else {
        return false;
    };
    if let PieceBody::Offered { offer, is_waiting } = body {
        connection.release(context, offer.id, len);
        if is_waiting {
            connection.send_notices(context);
        }
    }
    context.totals.bytes_received = context.totals.bytes_received.wrapping_add(len as u64);
    connection.count_consumed(context);
    if let Err(error) = notices.try_for_each(|it| machine.transfers.handle_notice(peer, it)) {
        machine.drop_peer(peer, error);
    }
    true
}

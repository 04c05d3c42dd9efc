//! The path of a message that fits one cache line: a few numbers, or the offer of a vector.
//!
//! Its time is that of the line's crossing, and of whatever runs between one line's arrival and the next
//! one's departure. So a receiver does all that it can before it waits, and then watches that one line. A
//! sender writes the line first, and does its accounts while that is on its way. Each call here may say false,
//! having done nothing, and the caller then takes the ordinary path, which knows why.

use tensorlane_base::Rank;
use tensorlane_tensor::{DType, SharedBytes, Tensor, raw};
use tensorlane_transport::{Line, Span};

use super::direct::{DIRECT_LIMIT, consume, may_take_directly, may_take_piece};
use super::state::Machine;
use crate::held::Held;
use crate::key::{Channel, Key};
use crate::parcel::{Location, Offer};
use crate::piece::{Label, PieceBody};
use crate::protocol::Transfers;
use crate::wire::line::{self, Prefix};

/// A receiver looks at one line so many times, which takes a microsecond or two.
const POLLS: u32 = 4096;
/// After so many receives that looked at nothing else, one gives the other peers their turn.
const MOST_IN_A_ROW: u32 = 64;

/// Sends another rank a tensor's bytes.
#[inline(always)]
pub fn send_bytes(
    machine: &mut Machine,
    key: Key<'_>,
    dtype: DType,
    dims: &[usize],
    bytes: &[u8],
) -> bool {
    let Transfers { peers, context, .. } = &mut machine.transfers;
    let is_sent = key.channel == Channel::User
        && peers.of_rank_mut(key.peer).is_some_and(
            #[inline(always)]
            |connection| {
                connection.send_line(
                    context,
                    #[inline(always)]
                    |to, names, notices| {
                        line::tensor(names, key.name, dtype, dims)?.write_inline(to, notices, bytes)
                    },
                )
            },
        );
    context.totals.bytes_sent += if is_sent { bytes.len() as u64 } else { 0 };
    is_sent
}

/// Offers a neighbour a tensor in a region that it can read already.
#[inline(always)]
pub fn send_offer(machine: &mut Machine, key: Key<'_>, tensor: &Tensor) -> bool {
    let Transfers { peers, context, .. } = &mut machine.transfers;
    let buffer = raw::buffer(tensor);
    let Some((connection, place)) = peers.of_rank_mut(key.peer).zip(buffer.place()) else {
        return false;
    };
    let span = Span { region: place.region, offset: place.offset, len: buffer.len() };
    let offer = Offer { id: connection.offers().next_id(), span, location: Location::Host };
    let is_sent = key.channel == Channel::User
        && connection.capabilities().is_some_and(|it| it.maps_peer_memory)
        && connection.is_exposed(place.region)
        && connection.send_line(
            context,
            #[inline(always)]
            |to, names, notices| {
                let prefix = line::tensor(names, key.name, tensor.dtype(), tensor.shape())?;
                prefix.write_offer(to, notices, offer)
            },
        );
    if is_sent {
        connection.hold(&key, Held::Host(buffer.clone()), None);
        buffer.note_shared();
        context.totals.bytes_sent += span.len as u64;
    }
    is_sent
}

/// Sends another rank a piece of a step that goes on.
#[inline(always)]
pub fn send_piece(machine: &mut Machine, to: Rank, label: &Label, bytes: &[u8]) -> bool {
    let Transfers { peers, context, .. } = &mut machine.transfers;
    let Some(connection) = peers.of_rank_mut(to) else { return false };
    let is_sent = connection.send_line(
        context,
        #[inline(always)]
        |to, _, notices| line::piece(label).write_inline(to, notices, bytes),
    );
    context.totals.bytes_sent += if is_sent { bytes.len() as u64 } else { 0 };
    is_sent
}

/// Waits for a moment for the next tensor under `key`. If it has this dtype and shape, its bytes are shown to
/// `take`, which says whether it has copied them.
#[inline(always)]
pub fn take_tensor(
    machine: &mut Machine,
    key: Key<'_>,
    (dtype, dims): (DType, &[usize]),
    take: impl FnOnce(SharedBytes<'_>) -> bool,
) -> bool {
    let names = machine.names_from(key.peer).filter(|_| key.channel == Channel::User);
    let Some(prefix) = names.and_then(|it| line::tensor(it, key.name, dtype, dims)) else {
        return false;
    };
    may_take_directly(machine, key) && take_line(machine, key.peer, prefix, take)
}

/// The same for a piece with this label, whose bytes are inline.
#[inline(always)]
pub fn take_piece(
    machine: &mut Machine,
    from: Rank,
    label: &Label,
    take: impl FnOnce(SharedBytes<'_>) -> bool,
) -> bool {
    may_take_piece(machine, from, label.call) && take_line(machine, from, line::piece(label), take)
}

#[inline(always)]
fn take_line(
    machine: &mut Machine,
    from: Rank,
    prefix: Prefix<impl ExactSizeIterator<Item = u64> + Clone>,
    take: impl FnOnce(SharedBytes<'_>) -> bool,
) -> bool {
    let context = &mut machine.transfers.context;
    context.lines_in_a_row = (context.lines_in_a_row + 1) % MOST_IN_A_ROW;
    let Some(connection) = machine.transfers.peers.of_rank(from) else { return false };
    let provider = connection.provider();
    if context.lines_in_a_row == 0
        || !connection.capabilities().is_some_and(|it| it.maps_peer_memory)
    {
        return false;
    }
    let mut line = Line::default();
    let mut len = None;
    // Notices wait for a moment with nothing to do, in case a message comes to carry them.
    if context.has_unflushed() {
        len = context.providers[provider].peek_line(from, 1, &mut line);
        if len.is_none() && machine.flush() {
            return false;
        }
    }
    let providers = &mut machine.transfers.context.providers;
    let len = len.or_else(|| providers[provider].peek_line(from, POLLS, &mut line));
    let Some((notices, body)) = len.and_then(|len| prefix.recognise(&line, len)) else {
        return false;
    };
    if matches!(body, PieceBody::Offered { offer, .. } if offer.span.len > DIRECT_LIMIT) {
        return false;
    }
    let is_taken = consume(machine, from, notices, body, take);
    if is_taken {
        machine.transfers.context.providers[provider].take_line(from);
    }
    is_taken
}

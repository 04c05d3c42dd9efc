//! The pipelined protocol, which overlaps the two copies of a tensor that goes to a rank on this host
//! from memory that it cannot map.
//!
//! While the sender copies the tensor into its arena, it says after each fragment how far it has got.
//! A receive that waits with a destination copies that much, and when the offer comes reads only the
//! rest. Fragments are only a short cut: they match nothing and are never answered.

use tensorlane_base::{Rank, Result};
use tensorlane_tensor::{Buffer, BufferMut, Place};
use tensorlane_transport::{Span, copy_shared_piece};

use super::read::{self, Offering, copied_of};
use super::transfers::Transfers;
use crate::held::Held;
use crate::key::Key;
use crate::parcel::{Header, PeerId};
use crate::request::{Request, RequestId, Stage, Want};
use crate::wire::Outgoing;

/// The most that is copied for one fragment, so that other messages and threads get their turn.
const LARGEST_FRAGMENT: usize = 1 << 20;

/// A send that has its credit, and whose bytes are being written. It must be finished.
pub struct Pipeline<'a> {
    peer: PeerId,
    key: Key<'a>,
    header: Header,
    span: Span,
}

impl<'a> Pipeline<'a> {
    /// Starts to send the bytes that will be written to `bounce`, which is in the arena.
    pub fn begin(
        transfers: &mut Transfers,
        key: Key<'a>,
        header: Header,
        bounce: &BufferMut,
    ) -> Result<Self> {
        transfers.check_key(key)?;
        let Place { region, offset } = bounce.place().expect("the arena's buffers have places");
        let (connection, context) = transfers.reserve(key.peer)?;
        connection.expose(context, region).inspect_err(|_| connection.credits().refund(1))?;
        let span = Span { region, offset, len: bounce.len() };
        let pipeline = Self { peer: connection.id(), key, header, span };
        // This wakes the receiver, or has it post the receive that it is polling for.
        pipeline.announce(transfers, 0);
        Ok(pipeline)
    }

    /// How many bytes to write between two calls of [`announce`](Self::announce).
    pub fn fragment_len(&self) -> usize {
        let most = (self.span.len / 32).clamp(64 << 10, LARGEST_FRAGMENT);
        (self.span.len / 4).min(most).next_multiple_of(8 << 10)
    }

    /// Says that the first `written` bytes are final, unless the wire has a backlog.
    pub fn announce(&self, transfers: &mut Transfers, written: usize) {
        let Ok((connection, context)) = transfers.connection(self.peer) else { return };
        if connection.is_healthy() && !connection.has_backlog() && !context.is_closing {
            let span = Span { len: written, ..self.span };
            connection.post(context, Outgoing::Fragment(&self.key, &self.header, span));
        }
    }

    /// Offers the whole of the bounce buffer.
    pub fn finish(
        self,
        transfers: &mut Transfers,
        bounce: Buffer,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let Self { peer, key, header, .. } = self;
        if let Err(error) = transfers.check_staying(peer) {
            // The peer may be copying what it was shown, until its access is revoked.
            if let Some(connection) =
                transfers.peers.of_rank_mut(peer.rank).filter(|it| it.id() == peer)
            {
                connection.hold_unoffered(Held::Host(bounce));
            }
            return Err(error);
        }
        let offering = Offering::new(header.dtype, &header.shape, &bounce);
        read::send_reserved(transfers, peer, &key, offering, is_tracked)
    }
}

/// Copies some of what is `written` for the posted receive `id`, which the tensor would now go to.
pub fn receive_fragment(
    transfers: &mut Transfers,
    id: RequestId,
    from: Rank,
    header: &Header,
    written: Span,
) {
    let Request { stage: Stage::Posted(Want::Into(into)), prefix, .. } =
        &mut transfers.requests[id]
    else {
        return;
    };
    let start = copied_of(*prefix, written);
    let total = into.buffer.len();
    let len = (written.len - start).min(LARGEST_FRAGMENT);
    let fragment = Span { offset: written.offset.wrapping_add(start), len, ..written };
    if into.header == *header
        && let Some(connection) = transfers.peers.of_rank(from)
        && let Some(to) = into.buffer.get_mut(start..start + len)
        && let Some(bytes) = transfers.context.providers[connection.provider()].peek(from, fragment)
    {
        copy_shared_piece(to, bytes, total);
        *prefix = Some(Span { len: start + len, ..written });
    }
}

//! Overlapping the two copies of a tensor that goes to a neighbour from memory that it cannot map.
//!
//! While the sender copies the tensor into its arena, it says in drafts how far it has got. A receive
//! that waits with a destination copies that much, and when the offer comes reads only the rest.
//! Drafts are only ever a short cut: they match nothing and are never answered.

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, Place};
use tensorlane_transport::{Span, copy_shared_piece};

use super::Machine;
use super::connect::Protocol;
use super::peer::Offered;
use super::request::{Request, RequestId, Stage, Want};
use crate::key::{Channel, Key};
use crate::parcel::Header;
use crate::wire::Outgoing;

/// Below this, the messages cost more than they save.
const DRAFT_FROM: usize = 32 << 10;
/// The most that is copied for one draft, so that other messages and threads get their turn.
const LARGEST_PIECE: usize = 1 << 20;

/// A send that has been admitted, and whose bytes are being written. It must be finished.
pub struct Draft<'a> {
    key: Key<'a>,
    header: Header,
    span: Span,
}

impl Draft<'_> {
    /// How many bytes to write between two calls of [`Machine::show_draft`].
    pub fn piece(&self) -> usize {
        (self.span.len / 8).next_multiple_of(8 << 10).min(LARGEST_PIECE)
    }
}

impl Machine {
    /// Whether a copy of `len` bytes that is to be sent under `key` is worth drafting.
    pub fn should_draft(&self, key: Key<'_>, len: usize) -> bool {
        (key.channel == Channel::User && len >= DRAFT_FROM && self.is_readable(key.peer))
            && self.lanes[self.peers[key.peer].lane].protocol == Protocol::Shm
    }

    /// Starts to send the `len` bytes that will be written at `place`.
    pub fn begin_draft<'a>(
        &mut self,
        key: Key<'a>,
        header: Header,
        Place { region, offset }: Place,
        len: usize,
    ) -> Result<Draft<'a>> {
        self.check(key)?;
        if !self.peers[key.peer].exposed.contains(&region) {
            self.peers[key.peer].check()?;
            self.expose(key.peer, region)?;
            self.list(key.peer);
        }
        self.reserve(key.peer)?;
        let draft = Draft { key, header, span: Span { region, offset, len } };
        // This wakes the receiver, or has it post the receive that it is polling for.
        self.show_draft(&draft, 0);
        Ok(draft)
    }

    /// Says that the first `written` bytes are final, unless the wire has better things to do.
    pub fn show_draft(&mut self, Draft { key, header, span }: &Draft<'_>, written: usize) {
        if self.is_readable(key.peer) && self.peers[key.peer].backlog.is_empty() {
            self.post(key.peer, Outgoing::Draft(key, header, Span { len: written, ..*span }));
        }
    }

    /// Offers the draft's `buffer`, as [`send`](Self::send) does.
    pub fn finish_draft(
        &mut self,
        Draft { key, header, span }: Draft<'_>,
        buffer: Buffer,
        track: bool,
    ) -> Result<Option<RequestId>> {
        if let Err(error) = self.check(key).and_then(|()| self.peers[key.peer].check()) {
            // The peer may be copying what it was shown, until the fence forgets what it has seen.
            let peer = &mut self.peers[key.peer];
            if peer.exposed.contains(&span.region) {
                let (gpu, name, request) = Default::default();
                peer.offers.insert(Offered { buffer, gpu, set: None, owed: false, name, request });
            }
            return Err(error);
        }
        self.offer_reserved(key, header.dtype, &header.shape, &buffer, track)
    }

    /// Copies some of what is `written` for the receive that the tensor would now go to.
    pub(super) fn handle_draft(&mut self, key: Key<'_>, header: &Header, written: Span) {
        let Some(id) = self.table.next_receive(key) else { return };
        if self.wildcards.knows(key.name) {
            return;
        }
        let Request { stage: Stage::Posted(Want::Into(into)), drafted, .. } =
            &mut self.requests.all[id]
        else {
            return;
        };
        let start = copied_of(*drafted, written);
        let total = into.buffer.len();
        let len = (written.len - start).min(LARGEST_PIECE);
        let piece = Span { offset: written.offset.wrapping_add(start), len, ..written };
        if into.header == *header
            && let Some(to) = into.buffer.get_mut(start..start + len)
            && let Some(from) = self.lanes[self.peers[key.peer].lane].provider.peek(key.peer, piece)
        {
            copy_shared_piece(to, from, total);
            *drafted = Some(Span { len: start + len, ..written });
        }
    }
}

/// How much of `span` is in a destination that has the bytes of `drafted`.
///
/// The same place means the same tensor: its memory is not reused before its offer has been
/// answered, and that offer goes to the receive that its drafts went to, unless that has ended.
#[inline]
pub fn copied_of(drafted: Option<Span>, span: Span) -> usize {
    let is_same = |it: &Span| (it.region, it.offset) == (span.region, span.offset);
    drafted.filter(is_same).map_or(0, |it| it.len.min(span.len))
}

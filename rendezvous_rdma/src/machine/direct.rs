//! The short way to a blocking receive.
//!
//! Posting a receive and collecting its outcome take longer than a cache line takes to cross between
//! cores. So a caller who holds the machine, and will use the bytes at once, may first poll for its
//! tensor without posting anything. As soon as something else happens it must post after all, and
//! it then finds in the table whatever it has missed.

use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;
use tensorlane_transport::Span;

use super::Machine;
use super::gpu::is_on_gpu;
use super::peer::Stage;
use crate::key::{Channel, Key};
use crate::parcel::Body;
use crate::wire::Message;

/// A longer copy is left to the provider, which does it in slices.
pub const DIRECT_LIMIT: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    Idle,
    /// The caller has its tensor.
    Taken,
    /// Something else happened.
    Other,
}

impl Machine {
    /// Whether the next tensor to arrive under `key` would go to a receive posted now.
    #[inline]
    pub fn may_take_directly(&self, key: Key<'_>) -> bool {
        self.is_readable(key.peer)
            && match key.channel {
                Channel::User | Channel::Control => {
                    !self.table.knows(key) && !self.wildcards.knows(key.name)
                }
                Channel::Step(step) => self.steps.is_clear(step, key),
                Channel::Publish(_) | Channel::Errand(_) => false,
            }
    }

    #[inline]
    pub(super) fn is_readable(&self, rank: Rank) -> bool {
        let peer = &self.peers[rank];
        peer.stage == Stage::Ready && peer.cause.is_none() && !self.closing
    }

    /// Polls once. A tensor under `key` that is inline, or at hand and at most `limit` bytes, is
    /// shown to `take`, which says whether it has copied it. `may_take_directly` must have held
    /// before the first call, and every call since must have been idle.
    #[inline(always)]
    pub fn poll_for(
        &mut self,
        key: Key<'_>,
        limit: usize,
        take: &mut impl FnMut(&Message<'_>, SharedBytes<'_>) -> bool,
    ) -> Polled {
        self.poll_from(
            |peer| peer == key.peer,
            key,
            limit,
            |_, message, bytes| take(message, bytes),
        )
    }

    /// As `poll_for`, with any peer that is `wanted` in place of the key's.
    #[inline(always)]
    pub fn poll_from(
        &mut self,
        wanted: impl Fn(Rank) -> bool,
        key: Key<'_>,
        limit: usize,
        mut take: impl FnMut(Rank, &Message<'_>, SharedBytes<'_>) -> bool,
    ) -> Polled {
        self.poll_with(
            #[inline(always)]
            |machine, peer, message| {
                if !wanted(peer) || message.channel != key.channel || message.name != key.name {
                    return false;
                }
                let len = match message.body() {
                    Some(Body::Inline(bytes)) if take(peer, message, bytes.into()) => bytes.len(),
                    Some(Body::Offered(offer, span)) if span.len <= limit && !is_on_gpu(span) => {
                        if !machine
                            .at_hand(peer, span)
                            .is_some_and(|bytes| take(peer, message, bytes))
                        {
                            return false;
                        }
                        machine.release(peer, offer, span.len);
                        span.len
                    }
                    _ => return false,
                };
                machine.totals.bytes_received =
                    machine.totals.bytes_received.wrapping_add(len as u64);
                machine.count_consumed(peer);
                if let Err(error) =
                    message.notices().try_for_each(|it| machine.handle_notice(peer, it))
                {
                    machine.drop_peer(peer, error);
                }
                true
            },
        )
    }

    /// The bytes of the offer that has just come, if they came with it or are mapped here.
    #[inline]
    fn at_hand(&mut self, owner: Rank, span: Span) -> Option<SharedBytes<'_>> {
        let lane = self.peers[owner].lane;
        if self.lanes[lane].provider.eager_payload().len() == span.len {
            return Some(self.lanes[lane].provider.eager_payload().into());
        }
        self.peek(owner, span)
    }

    /// Bytes that `owner` has on offer to us, if they are mapped here.
    #[inline]
    pub fn peek(&mut self, owner: Rank, span: Span) -> Option<SharedBytes<'_>> {
        let lane = self.is_readable(owner).then(|| self.peers[owner].lane)?;
        self.lanes[lane].provider.peek(owner, span)
    }
}

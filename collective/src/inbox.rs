//! The pieces that have come for one call, and the check that their senders have made the same call.

use smallvec::SmallVec;
use tensorlane_base::{Rank, Result, ensure};
use tensorlane_rendezvous_rdma::{Awaited, News, Piece};

use crate::algorithms::OPENING;
use crate::call::Signature;
use crate::layout::Layout;

/// The strand of a message that only says which call its sender has made.
pub const GREETING: u8 = u8::MAX;

/// Far more than the members can have sent before they must wait for this one.
const MOST_WAITING: usize = 1 << 20;

pub struct Inbox<'a> {
    layout: &'a Layout,
    me: usize,
    ours: Signature,
    pub news: News,
    /// So many of the pieces have been looked at.
    seen: usize,
    /// In a clique, a bit for each member whose first message has yet to come.
    unheard: u32,
    /// Each strand that waits for a piece, and for whose.
    blocked: SmallVec<[(u8, Rank); 4]>,
}

/// A bit for each other member of a clique, or none in a larger group.
#[inline]
pub fn others(layout: &Layout, me: usize) -> u32 {
    if layout.is_clique() { ((1 << layout.size()) - 1) & !(1 << me) } else { 0 }
}

/// The members that have bits in `mask`. They start after `me`, so that not all greet the same one first.
#[inline]
pub fn in_greeting_order(
    layout: &Layout,
    me: usize,
    mask: u32,
) -> impl Iterator<Item = usize> + use<> {
    let size = if mask == 0 { 0 } else { layout.size() };
    (me + 1..size).chain(0..me.min(size)).filter(move |member| mask >> member & 1 == 1)
}

impl<'a> Inbox<'a> {
    #[inline]
    pub fn new(layout: &'a Layout, me: usize, ours: Signature) -> Self {
        let unheard = others(layout, me);
        let blocked = SmallVec::new();
        Self { layout, me, ours, news: News::default(), seen: 0, unheard, blocked }
    }

    /// Looks at the pieces that have just come, and gives a bit for each strand that they may wake.
    ///
    /// Only a member's first is known to be of this call, since the next call may have the same key.
    #[inline]
    pub fn sort(&mut self) -> Result<u64> {
        let mut woken = 0;
        while let Some(piece) = self.news.pieces.get(self.seen) {
            woken |= 1u64.checked_shl(piece.strand.into()).unwrap_or(0);
            let member = self.unheard_members().find(|&it| self.layout.ranks[it] == piece.from);
            if let Some(member) = member {
                self.check(piece)?;
                self.unheard &= !(1 << member);
                woken |= u64::from(self.unheard == 0) << OPENING;
                if piece.strand == GREETING {
                    let greeting = self.news.pieces.remove(self.seen);
                    let is_empty = greeting.contents.byte_len() == 0;
                    ensure!(is_empty, Internal, "rank {}'s greeting has bytes", greeting.from);
                    continue;
                }
            }
            self.seen += 1;
        }
        ensure!(self.seen < MOST_WAITING, ResourceExhausted, "too many pieces are waiting");
        Ok(woken)
    }

    #[inline]
    fn unheard_members(&self) -> impl Iterator<Item = usize> + use<> {
        let unheard = self.unheard;
        (0..(u32::BITS - unheard.leading_zeros()) as usize).filter(move |it| unheard >> it & 1 == 1)
    }

    #[inline]
    pub fn has_heard_all(&self) -> bool {
        self.unheard == 0
    }

    /// The next piece for a strand from a member, if it has come.
    #[inline]
    pub fn take(&mut self, strand: u8, member: usize) -> Result<Option<Piece>> {
        let from = self.layout.ranks[member];
        let pieces = &self.news.pieces[..self.seen];
        let found = pieces.iter().position(|it| it.strand == strand && it.from == from);
        self.blocked.retain(|it| it.0 != strand);
        let Some(index) = found else {
            self.blocked.push((strand, from));
            return Ok(None);
        };
        self.check(&pieces[index])?;
        self.seen -= 1;
        Ok(Some(self.news.pieces.remove(index)))
    }

    #[inline]
    fn check(&self, piece: &Piece) -> Result<()> {
        match Signature(piece.signature) {
            theirs if theirs == self.ours => Ok(()),
            theirs => Err(self.ours.mismatch(self.layout.ranks[self.me], piece.from, theirs)),
        }
    }

    /// The ranks that it waits for, and how many of the first are to blame: those that have not made
    /// the call, if it knows of any.
    #[inline]
    pub fn awaited(&self) -> (Awaited, usize) {
        let mut ranks = Awaited::from_iter(self.unheard_members().map(|it| self.layout.ranks[it]));
        let unheard = ranks.len();
        for &(_, rank) in &self.blocked {
            if !ranks.contains(&rank) {
                ranks.push(rank);
            }
        }
        let late = if unheard > 0 { unheard } else { ranks.len() };
        (ranks, late)
    }
}

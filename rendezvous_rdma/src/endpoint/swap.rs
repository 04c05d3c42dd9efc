//! The short cut for a call in which each member sends each other one piece. It needs no schedule.
#![allow(unsafe_code)]

use tensorlane_base::{Rank, Result};
use tensorlane_tensor::SharedBytes;

use super::handle::Endpoint;
use super::schedule::{check_step, close_mailbox};
use crate::machine::lines;
use crate::piece::{CallKey, Label, Piece};
use crate::progress::Locked;
use crate::protocol::piece::{self, Outbound, Sent};

/// A piece of up to so many bytes may be a message of one line.
const PIECE_IN_A_LINE: usize = 16;

/// One member's part in such a call. It holds the lock. The pieces that it does not take will be in the call's
/// mailbox, for a schedule.
pub struct Swap<'a> {
    state: Locked<'a>,
    call: CallKey,
}

impl Endpoint {
    /// Fails if the call's step has ended.
    #[inline(always)]
    pub fn begin_swap(&self, call: CallKey) -> Result<Swap<'_>> {
        let state = self.lock()?;
        check_step(&state.machine, call.step)?;
        Ok(Swap { state, call })
    }
}

impl Swap<'_> {
    /// Sends a piece that is not tracked. Says false if the peer cannot read its bytes where they are.
    #[inline(always)]
    pub fn send(&mut self, to: Rank, label: &Label, ours: &Outbound<'_>) -> Result<bool> {
        let machine = &mut self.state.machine;
        Ok(lines::send_piece(machine, to, label, ours.bytes)
            || !matches!(
                piece::send(&mut machine.transfers, None, to, label, ours)?,
                Sent::NeedsCopy
            ))
    }

    /// Polls for a moment for the only piece. If that has this label and length, its bytes are shown to `take`
    /// with any alignment. Says whether that took them.
    #[inline(always)]
    pub fn take_one(
        mut self,
        from: Rank,
        label: &Label,
        len: usize,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let mut take = |bytes: SharedBytes<'_>| {
            // SAFETY: the bytes are this rank's own, or are on offer until `take` returns.
            bytes.len() == len && take(unsafe { bytes.assume_unchanging() })
        };
        let may_be_line = len <= PIECE_IN_A_LINE && self.state.may_watch_line();
        (may_be_line && lines::take_piece(&mut self.state.machine, from, label, &mut take))
            || self.take_each(1, &mut |peer, theirs, bytes| {
                peer == from && theirs == label && take(bytes)
            })
    }

    /// Polls for a moment, and shows `take` the call's pieces as they come. Says whether it took `count`.
    #[inline(never)]
    pub fn take_each(
        &mut self,
        count: usize,
        take: &mut dyn FnMut(Rank, &Label, SharedBytes<'_>) -> bool,
    ) -> bool {
        self.state.take_pieces(self.call, count, take)
    }

    /// Leaves copies of the pieces that were taken in the mailbox, ahead of any that have come since.
    #[cold]
    pub fn put_back(mut self, taken: Vec<Piece>) {
        close_mailbox(&mut self.state.machine, self.call, taken);
    }
}

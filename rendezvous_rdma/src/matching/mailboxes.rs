//! The pieces that have come for each call, until its schedule takes them. A call's first pieces may
//! come before it has started here.

use foldhash::HashMap;
use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Rank, Result, ensure};

use crate::key::StepId;
use crate::piece::{CallKey, Label, Piece, PieceBody};
use crate::protocol::{Transfers, piece};
use crate::request::ScheduleId;

#[derive(Default)]
pub struct Mailboxes(HashMap<CallKey, Mailbox>);

#[derive(Default)]
struct Mailbox {
    pieces: Vec<Piece>,
    /// So many of the first were taken before and put back, and no longer count against their senders.
    returned: usize,
    schedule: Option<ScheduleId>,
}

impl Mailboxes {
    /// Whether nothing has come for a call, and no schedule is making it.
    #[inline]
    pub fn is_clear(&self, call: CallKey) -> bool {
        self.0.is_empty() || !self.0.contains_key(&call)
    }

    /// Keeps a piece whose step goes on. It fails only if the sender has broken the protocol.
    #[inline]
    pub fn deliver(
        &mut self,
        transfers: &mut Transfers,
        from: Rank,
        label: Label,
        body: PieceBody<'_>,
    ) -> Result<()> {
        let limit = transfers.context.config.offer_limit;
        let Some(connection) = transfers.peers.of_rank_mut(from) else { return Ok(()) };
        let has_room = connection.credits().unexpected() < limit;
        ensure!(has_room, ResourceExhausted, "{limit} of its tensors are waiting ({OFFER_LIMIT})");
        connection.credits().add_unexpected();
        let Some(contents) = piece::take(transfers, from, body) else { return Ok(()) };
        let received = &mut transfers.context.totals.bytes_received;
        *received = received.wrapping_add(contents.byte_len() as u64);
        let mailbox = self.0.entry(label.call).or_default();
        let Label { strand, signature, .. } = label;
        mailbox.pieces.push(Piece { from, strand, signature, contents });
        if let Some(schedule) = mailbox.schedule {
            transfers.wake(schedule);
        }
        Ok(())
    }

    /// Moves a call's pieces to the end of `taken`, and has `schedule` woken by any more.
    #[inline]
    pub fn take(
        &mut self,
        transfers: &mut Transfers,
        call: CallKey,
        schedule: ScheduleId,
        taken: &mut Vec<Piece>,
    ) {
        let mailbox = self.0.entry(call).or_default();
        mailbox.schedule = Some(schedule);
        mailbox.count_consumed(transfers);
        if taken.is_empty() {
            std::mem::swap(taken, &mut mailbox.pieces);
        } else {
            taken.append(&mut mailbox.pieces);
        }
    }

    /// Ends a call. A step may make another under the same key, which gets what is `left`.
    #[inline]
    pub fn close(&mut self, call: CallKey, mut left: Vec<Piece>) {
        let mut mailbox = self.0.remove(&call).unwrap_or_default();
        if !left.is_empty() || !mailbox.pieces.is_empty() {
            let returned = left.len() + mailbox.returned;
            left.append(&mut mailbox.pieces);
            self.0.insert(call, Mailbox { pieces: left, returned, schedule: None });
        }
    }

    /// Declines the pieces of the steps that are over, and wakes their schedules.
    pub fn clear(&mut self, transfers: &mut Transfers, is_over: impl Fn(StepId) -> bool) {
        for (_, mut mailbox) in self.0.extract_if(|call, _| is_over(call.step)) {
            mailbox.count_consumed(transfers);
            mailbox.pieces.into_iter().for_each(|it| piece::decline(transfers, it.contents));
            mailbox.schedule.into_iter().for_each(|it| transfers.wake(it));
        }
    }
}

impl Mailbox {
    #[inline]
    fn count_consumed(&mut self, transfers: &mut Transfers) {
        for piece in &self.pieces[std::mem::take(&mut self.returned)..] {
            if let Some(connection) = transfers.peers.of_rank_mut(piece.from) {
                connection.credits().remove_unexpected();
                connection.count_consumed(&mut transfers.context);
            }
        }
    }
}

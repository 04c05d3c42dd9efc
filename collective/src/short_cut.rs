//! The short cut for a small exchange that a caller waits for. Its messages are those of that schedule, so other
//! members need not take it, and this one can go on by the schedule if they are slow to come.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;
use tensorlane_base::{Result, ensure};
use tensorlane_rendezvous_rdma::{
    CallKey, Contents, Endpoint, INLINE_LIMIT, Label, Memory, Outbound, Piece, Swap, Tenure,
};
use tensorlane_tensor::{Buffer, BufferMut, Heap, copy_bytes};
use tensorlane_transport::stage_piece;

use crate::algorithms::Traffic;
use crate::arithmetic::Arithmetic;
use crate::call::{Kind, Signature};
use crate::inbox::{GREETING, in_greeting_order, others};
use crate::layout::Layout;

/// One member's call.
pub struct SmallCall<'a> {
    pub endpoint: &'a Endpoint,
    pub layout: &'a Layout,
    pub me: usize,
    pub call: CallKey,
    pub signature: Signature,
    pub traffic: Traffic<'a>,
}

/// A contiguous input that is not in the output.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub bytes: &'a [u8],
    /// The same bytes, if they may be kept past the call.
    pub frozen: Option<&'a Buffer>,
}

impl<'a> SmallCall<'a> {
    /// Whether the short cut is for such calls.
    #[inline(always)]
    pub fn takes(kind: Kind) -> bool {
        use Kind::*;
        matches!(
            kind,
            AllReduce
                | Reduce
                | ReduceScatter
                | Broadcast
                | AllGather
                | Gather
                | Scatter
                | AllToAll
        )
    }

    /// Says whether the call is done. If not, our messages have gone and nothing has been written. With no
    /// `input`, that is what `output` holds.
    #[inline(always)]
    pub fn run(
        &self,
        input: Option<Input<'_>>,
        output: &mut [u8],
        arithmetic: impl FnOnce() -> Result<Option<Arithmetic>>,
    ) -> Result<bool> {
        match self.layout.size() {
            2 => self.in_a_pair(input, output, arithmetic),
            _ => self.in_a_clique(input, output, arithmetic()?),
        }
    }

    /// The other's piece is used where it arrives.
    #[inline(always)]
    fn in_a_pair(
        &self,
        input: Option<Input<'_>>,
        output: &mut [u8],
        arithmetic: impl FnOnce() -> Result<Option<Arithmetic>>,
    ) -> Result<bool> {
        let me = self.me;
        let other = 1 - me;
        let sent = self.sent(other);
        let bytes = &input.map_or(&*output, |it| it.bytes)[sent.clone()];
        let swap = match bytes.len() <= INLINE_LIMIT {
            true => {
                let mut swap = self.endpoint.begin_swap(self.call)?;
                self.send(&mut swap, other, bytes, None)?;
                swap
            }
            false => self.send_large(bytes, input.and_then(|it| it.frozen?.slice(sent)))?,
        };

        // All that can be is worked out while the pieces cross.
        let arithmetic = arithmetic()?;
        let received = self.received(other);
        let kept = self.received(me);
        let own = input.map(|it| &it.bytes[self.sent(me)]);
        Ok(swap.take_one(
            self.layout.ranks[other],
            &self.label(received.len()),
            received.len(),
            #[inline(always)]
            |theirs| {
                match arithmetic {
                    Some(_) if theirs.is_empty() => {}
                    Some(_) if !theirs.as_ptr().cast::<u64>().is_aligned() => return false,
                    Some(arithmetic) => {
                        let operands =
                            if me == 0 { [own, Some(theirs)] } else { [Some(theirs), own] };
                        arithmetic.fold(output, &operands, Some(2));
                    }
                    None => {
                        copy_bytes(&mut output[received.clone()], theirs);
                        own.inspect(|own| copy_bytes(&mut output[kept.clone()], own));
                    }
                }
                true
            },
        ))
    }

    #[inline(never)]
    fn send_large(&self, bytes: &[u8], frozen: Option<Buffer>) -> Result<Swap<'a>> {
        let other = 1 - self.me;
        let frozen = frozen.filter(|it| self.is_in_arena(it));
        // A neighbour can only read the arena, so there is no need to ask.
        if frozen.is_some() || self.layout.has_network {
            let mut swap = self.endpoint.begin_swap(self.call)?;
            if self.try_send(&mut swap, other, bytes, frozen.as_ref())? {
                return Ok(swap);
            }
        }
        let copy = self.stage(bytes)?;
        let mut swap = self.endpoint.begin_swap(self.call)?;
        self.send(&mut swap, other, &copy, Some(&copy)).map(|()| swap)
    }

    /// The pieces come in any order, so each is copied to its sender's slot until all are there.
    #[inline(never)]
    fn in_a_clique(
        &self,
        input: Option<Input<'_>>,
        output: &mut [u8],
        arithmetic: Option<Arithmetic>,
    ) -> Result<bool> {
        let Self { layout, me, .. } = *self;
        let size = layout.size();
        let ours = input.map_or(&*output, |it| it.bytes);
        let mut swap = self.send_to_all(ours, input.and_then(|it| it.frozen))?;

        let places = SmallVec::<[_; 16]>::from_iter((0..size).map(|from| self.received(from)));
        let stride = places.iter().map(Range::len).max().unwrap_or(0).next_multiple_of(8);
        let slot = |member: usize| member * stride..member * stride + places[member].len();
        let mut words = SmallVec::<[u64; 32]>::from_elem(0, size * stride / 8);
        let slots: &mut [u8] = cast_slice_mut(&mut words);
        let mut unheard = others(layout, me);
        let has_all = swap.take_each(size - 1, &mut |from, label, bytes| {
            let member = layout.ranks.iter().position(|&it| it == from);
            let Some(member) = member.filter(|it| unheard >> it & 1 == 1) else { return false };
            let is_expected =
                bytes.len() == places[member].len() && *label == self.label(bytes.len());
            if is_expected {
                bytes.copy_to(&mut slots[slot(member)]);
                unheard &= !(1 << member);
            }
            is_expected
        });
        if !has_all {
            let heard = in_greeting_order(layout, me, others(layout, me) & !unheard);
            swap.put_back(heard.map(|it| self.piece(it, &slots[slot(it)])).collect());
            return Ok(false);
        }
        drop(swap);

        slots[slot(me)].copy_from_slice(&ours[self.sent(me)]);
        let pieces = (0..size).map(|member| &slots[slot(member)]);
        match arithmetic {
            Some(_) if stride == 0 => {}
            Some(arithmetic) => {
                let operands = SmallVec::<[_; 16]>::from_iter(pieces.map(Some));
                arithmetic.fold(output, &operands, Some(size));
            }
            None => {
                pieces.zip(&places).for_each(|(it, to)| copy_bytes(&mut output[to.clone()], it))
            }
        }
        Ok(true)
    }

    fn send_to_all(&self, ours: &[u8], frozen: Option<&Buffer>) -> Result<Swap<'a>> {
        let readers = || in_greeting_order(self.layout, self.me, others(self.layout, self.me));
        let whole = match frozen {
            _ if readers().all(|to| self.sent(to).len() <= INLINE_LIMIT) => None,
            Some(frozen) if self.is_in_arena(frozen) => Some(frozen.clone()),
            _ => Some(self.stage(ours)?),
        };
        let mut swap = self.endpoint.begin_swap(self.call)?;
        for to in readers() {
            let sent = self.sent(to);
            let part = whole.as_ref().and_then(|it| it.slice(sent.clone()));
            self.send(&mut swap, to, &ours[sent], part.as_ref())?;
        }
        Ok(swap)
    }

    /// The bytes of our input that a member needs.
    #[inline(always)]
    fn sent(&self, to: usize) -> Range<usize> {
        self.in_bytes(self.traffic.sent(self.me, to))
    }

    /// The bytes of our output that a member's piece is for.
    #[inline(always)]
    fn received(&self, from: usize) -> Range<usize> {
        self.in_bytes(self.traffic.received(from, self.me))
    }

    #[inline(always)]
    fn in_bytes(&self, elements: Range<usize>) -> Range<usize> {
        elements.start * self.traffic.width..elements.end * self.traffic.width
    }

    /// That of a piece of `len` bytes, either way.
    #[inline(always)]
    fn label(&self, len: usize) -> Label {
        Label {
            call: self.call,
            strand: if len == 0 { GREETING } else { 0 },
            signature: self.signature.0,
        }
    }

    /// A piece as the mailbox would have had it.
    #[cold]
    fn piece(&self, from: usize, bytes: &[u8]) -> Piece {
        let Label { strand, signature, .. } = self.label(bytes.len());
        let copy = BufferMut::copy_of(&Heap, bytes);
        let contents = copy.map_or_else(Contents::Lost, |it| Contents::Here(it.freeze()));
        Piece { from: self.layout.ranks[from], strand, signature, contents }
    }

    fn is_in_arena(&self, bytes: &Buffer) -> bool {
        Memory::of_home(self.endpoint.arena().home(bytes.place())) == Memory::Arena
    }

    fn stage(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut copy = BufferMut::new(self.endpoint, bytes.len())?;
        stage_piece(&mut copy, bytes);
        Ok(copy.freeze())
    }

    /// Sends bytes that are few enough to go inline, or are also `in_arena`.
    #[inline(always)]
    fn send(
        &self,
        swap: &mut Swap<'_>,
        to: usize,
        bytes: &[u8],
        in_arena: Option<&Buffer>,
    ) -> Result<()> {
        let is_sent = self.try_send(swap, to, bytes, in_arena)?;
        ensure!(is_sent, Internal, "a piece could not be sent from the arena");
        Ok(())
    }

    #[inline(always)]
    fn try_send(
        &self,
        swap: &mut Swap<'_>,
        to: usize,
        bytes: &[u8],
        in_arena: Option<&Buffer>,
    ) -> Result<bool> {
        let (memory, tenure) = match in_arena {
            Some(_) => (Memory::Arena, Tenure::Counted),
            None => (Memory::Unregistered, Tenure::Send),
        };
        let share = &|| in_arena.cloned().unwrap_or_default();
        let piece = Outbound { bytes, memory, tenure, share, may_push: true, is_tracked: false };
        swap.send(self.layout.ranks[to], &self.label(bytes.len()), &piece)
    }
}

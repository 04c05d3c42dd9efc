//! The short cut for a small call of two members that a caller waits for. It is one message each way, as
//! in the small exchange, and ends where the other's arrives.

use tensorlane_base::Result;
use tensorlane_rendezvous_rdma::{
    CallKey, Endpoint, INLINE_LIMIT, Label, Memory, Outbound, Swap, Tenure,
};
use tensorlane_tensor::{Buffer, BufferMut, copy_bytes};
use tensorlane_transport::stage_piece;

use crate::algorithms::Traffic;
use crate::arithmetic::Arithmetic;
use crate::call::{Kind, Signature};
use crate::inbox::GREETING;
use crate::layout::Layout;

/// One member's call.
pub struct Pair<'a> {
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

impl<'a> Pair<'a> {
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

    /// Says whether the call is done. If not, our message has gone and nothing has been written. With no
    /// `input`, that is what `output` holds.
    #[inline(always)]
    pub fn swap(
        &self,
        input: Option<Input<'_>>,
        output: &mut [u8],
        arithmetic: impl FnOnce() -> Result<Option<Arithmetic>>,
    ) -> Result<bool> {
        let Self { me, ref traffic, .. } = *self;
        let other = 1 - me;
        let in_bytes =
            |range: std::ops::Range<usize>| range.start * traffic.width..range.end * traffic.width;
        let sent = in_bytes(traffic.sent(me, other));
        let bytes = &input.map_or(&*output, |it| it.bytes)[sent.clone()];
        let swap = match bytes.len() <= INLINE_LIMIT {
            true => self.try_send(bytes, None)?.expect("it is inline"),
            false => self.send(bytes, input.and_then(|it| it.frozen?.slice(sent)))?,
        };

        // All that can be is worked out while the pieces cross.
        let arithmetic = arithmetic()?;
        let received = in_bytes(traffic.received(other, me));
        let kept = in_bytes(traffic.received(me, me));
        let own = input.map(|it| &it.bytes[in_bytes(traffic.sent(me, me))]);
        Ok(swap.take(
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

    /// That of a piece of `len` bytes, either way.
    #[inline(always)]
    fn label(&self, len: usize) -> Label {
        Label {
            call: self.call,
            strand: if len == 0 { GREETING } else { 0 },
            signature: self.signature.0,
        }
    }

    #[inline(never)]
    fn send(&self, bytes: &[u8], frozen: Option<Buffer>) -> Result<Swap<'a>> {
        let home = frozen.as_ref().and_then(|it| self.endpoint.arena().home(it.place()));
        let frozen = frozen.filter(|_| Memory::of_home(home) == Memory::Arena);
        // A neighbour can only read the arena, so there is no need to ask.
        let may_go = frozen.is_some() || self.layout.has_network;
        if may_go && let Some(swap) = self.try_send(bytes, frozen.as_ref())? {
            return Ok(swap);
        }
        let mut copy = BufferMut::new(self.endpoint, bytes.len())?;
        stage_piece(&mut copy, bytes);
        let copy = copy.freeze();
        Ok(self.try_send(&copy, Some(&copy))?.expect("any peer can read the arena"))
    }

    #[inline(always)]
    fn try_send(&self, bytes: &[u8], in_arena: Option<&Buffer>) -> Result<Option<Swap<'a>>> {
        let label = self.label(bytes.len());
        let (memory, tenure) = match in_arena {
            Some(_) => (Memory::Arena, Tenure::Counted),
            None => (Memory::Unregistered, Tenure::Send),
        };
        let share = &|| in_arena.cloned().unwrap_or_default();
        let piece = Outbound { bytes, memory, tenure, share, may_push: true, is_tracked: false };
        self.endpoint.begin_swap(self.layout.ranks[1 - self.me], &label, &piece)
    }
}

//! Opening a call, and finishing one whose tensors are small enough to ride in that.

use smallvec::SmallVec;
use tensorlane_base::Result;
use tensorlane_tensor::copy_bytes;

use crate::arithmetic::Arithmetic;
use crate::call::{Call, Kind, Signature};
use crate::opening::{INLINE, Openings, RADIX, bruck, exchange, fill, is_joined};
use crate::pipeline::CHUNK;
use crate::session::Session;

/// The most that a member takes from all the others in the opening, through memory and over a
/// network.
const EAGER_IN_MEMORY: usize = CHUNK;
const EAGER_ON_NETWORK: usize = 64 << 10;

/// About the most memory that a call takes, besides its result.
const SCRATCH: usize = 24 << 20;

type Parts<'a> = SmallVec<[&'a [u8]; RADIX]>;

impl Session<'_> {
    #[inline]
    pub fn run(mut self, openings: &mut Openings) -> Result<()> {
        let call = self.call;
        let layout = self.wire.layout;
        let arithmetic = self.arithmetic;
        let me = layout.me;
        let size = layout.size();
        let bytes = call.bytes();
        let ours = self.wire.sign(call);
        let is_one_host = layout.hosts.len() == 1;
        let most = if is_one_host { EAGER_IN_MEMORY } else { EAGER_ON_NETWORK };
        let is_eager = bytes.saturating_mul((size - 1).max(1)) <= most;
        let gives = |member| call.kind != Kind::Broadcast || member == call.root;
        let len = |member| if is_eager && gives(member) { bytes } else { 0 };
        if size <= RADIX && is_joined(&self.wire, bytes) && is_eager {
            let own = &self.input.unwrap_or(self.output)[..len(me)];
            if size == 2 && bytes <= INLINE {
                let message = openings.open(layout, bytes, ours, own);
                if self.swap_in_pair(ours, message, len(1 - me))? {
                    return Ok(());
                }
                fill(&self.wire, ours, openings, (bytes, gives))?;
            } else {
                exchange(&mut self.wire, ours, (openings, own), (bytes, gives), |_| Ok(()))?;
            }
            let mut parts = Parts::new();
            (0..size).for_each(|member| parts.push(openings.payload(member, len(member))));
            conclude((call, arithmetic, me), self.output, &parts);
            return Ok(());
        }
        self.wire.endpoint.make_room(bytes.saturating_mul(size + 1).min(SCRATCH), self.wire.wait);
        // Two members do least by each summing it all.
        if size == 2 && call.kind == Kind::AllReduce && (is_eager || is_one_host) {
            return self.sum_in_pair(openings);
        }
        let own = self.lend(0..len(me))?;
        let payloads = if size <= RADIX {
            let others = || (1..size).map(|ahead| (me + ahead) % size);
            exchange(&mut self.wire, ours, (openings, &[]), (0, gives), |wire| {
                others().filter(|_| !own.is_empty()).try_for_each(|member| wire.send(member, &own))
            })?;
            let take = |member| match len(member) {
                _ if member == me => Ok(own.clone()),
                0 => Ok(Default::default()),
                len => self.wire.receive(member, len),
            };
            (0..size).map(take).collect::<Result<_>>()?
        } else {
            bruck(&mut self.wire, ours, own, len)?
        };
        if !is_eager {
            return self.run_in_chunks();
        }
        conclude(
            (call, arithmetic, me),
            self.output,
            &Parts::from_iter(payloads.iter().map(|it| &**it)),
        );
        Ok(())
    }

    /// Sends the only other member our opening. If its own, with `len` bytes, comes at once and
    /// agrees, this ends the call from where that lies and says true.
    #[inline(always)]
    fn swap_in_pair(&mut self, ours: Signature, message: &[u8], len: usize) -> Result<bool> {
        let me = self.wire.layout.me;
        let own = &message[Signature::LEN..];
        self.wire.wait.check_cancel()?;
        self.wire.endpoint.swap(self.wire.key(1 - me), message, |theirs| {
            let theirs = theirs.strip_prefix(&ours.0).filter(|it| it.len() == len);
            let parts = theirs.map(|theirs| if me == 0 { [own, theirs] } else { [theirs, own] });
            parts.map(|it| conclude((self.call, self.arithmetic, me), self.output, &it)).is_some()
        })
    }

    fn sum_in_pair(&mut self, openings: &mut Openings) -> Result<()> {
        let call = self.call;
        let me = self.wire.layout.me;
        let bytes = self.call.bytes();
        for start in (0..bytes).step_by(CHUNK) {
            let own = self.lend(start..bytes.min(start + CHUNK))?;
            if start == 0 {
                let ours = self.wire.sign(call);
                exchange(&mut self.wire, ours, (openings, &[]), (0, |_| false), |wire| {
                    wire.send(1 - me, &own)
                })?;
            } else {
                self.wire.send(1 - me, &own)?;
            }
            let output = &mut self.output[start..][..own.len()];
            let arithmetic = self.arithmetic;
            self.wire.receive_with(1 - me, own.len(), |theirs| {
                conclude(
                    (call, arithmetic, me),
                    output,
                    &if me == 0 { [&own, theirs] } else { [theirs, &own] },
                );
            })?;
        }
        Ok(())
    }
}

/// Works out a member's result from every member's input.
#[inline]
fn conclude(
    (call, arithmetic, me): (Call, Option<Arithmetic>, usize),
    output: &mut [u8],
    inputs: &[&[u8]],
) {
    let size = inputs.len();
    let cut;
    let parts = match call.kind {
        Kind::Reduce if me != call.root => return,
        Kind::Broadcast if me == call.root => return,
        Kind::Broadcast => return copy_bytes(output, inputs[call.root]),
        Kind::ReduceScatter | Kind::AllToAll => {
            cut = Parts::from_iter(inputs.iter().map(|input| &input[call.part(me, size)]));
            &cut
        }
        _ => inputs,
    };
    match arithmetic {
        Some(it) => it.fold(output, None, parts, Some(size)),
        None => output
            .chunks_mut(parts[0].len().max(1))
            .zip(parts)
            .for_each(|(to, part)| copy_bytes(to, part)),
    }
}

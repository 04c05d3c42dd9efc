//! Sending a large tensor that its receiver cannot read where it is, so that the two ends work at once.
//! However that goes, the call returns without the receiver, at worst after about two copies' time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tensorlane_base::{Result, Wait, bail};
use tensorlane_memory_registry::{Descriptor, Loan};
use tensorlane_tensor::{Allocator, Buffer, BufferMut, OrHeap, copy_threads, raw};
use tensorlane_transport::{copy_piece, stage_piece};

use super::handle::Endpoint;
use super::send::{copy_of, copy_time};
use crate::key::Key;
use crate::machine::Goal;
use crate::parcel::Header;
use crate::progress::Locked;
use crate::protocol::loan;
use crate::protocol::pipelined::Pipeline;
use crate::protocol::select::STREAM_FROM;
use crate::protocol::stream::{LARGEST_CHUNK, Outflow};
use crate::request::{Outcome, RequestId};

/// A chunk of a stream on one host. Until one has been answered, chunks are this small on any transport.
const SMALL_CHUNK: usize = 64 << 10;
/// The chunks on offer at once, before and after the first answer.
const FIRST_WINDOW: usize = 2;
const WINDOW: usize = 8;
/// How long a receiver that has begun to take a tensor may take no more, before it is left a copy.
const STALLED: Duration = Duration::from_millis(50);
/// While a loan has not been asked for, so much of it is copied between looks at the wire.
const COPIED_PER_LOOK: usize = 128 << 10;

/// Why a stream has stopped.
enum Stop {
    Delivered,
    /// It cannot deliver its tensor.
    Refused,
    /// These chunks have had no answer.
    Unanswered(VecDeque<RequestId>),
}

impl Endpoint {
    /// Offers a copy, which the receiver may start on while it is being made.
    pub(super) fn offer_pipelined(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let len = source.byte_len();
        check_elements(source)?;
        let mut bounce = self.allocator(key, wait).allocate(len)?;
        let engine = &self.0.engine;
        let mut state = engine.lock();
        self.await_room(&mut state, key, wait)?;
        let pipeline =
            Pipeline::begin(&mut state.machine.transfers, key, header_of(source), &bounce)?;
        drop(state);
        let step = pipeline.fragment_len();
        for (start, to) in (0..).step_by(step).zip(bounce.chunks_mut(step)) {
            if start > 0 {
                pipeline.announce(&mut engine.lock().machine.transfers, start);
            }
            copy_part(source, start, to, |into, from| match len < STREAM_FROM {
                true => stage_piece(into, from),
                false => copy_piece(into, from, len),
            });
        }
        pipeline.finish(&mut engine.lock().machine.transfers, bounce.freeze(), is_tracked)
    }

    /// Streams to a receive that is waiting, and otherwise offers a copy.
    pub(super) fn offer_streamed(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        check_elements(source)?;
        let is_mapped = self.capabilities(key.peer)?.is_some_and(|it| it.maps_peer_memory);
        let offer_copy = || match is_mapped {
            true => self.offer_pipelined(key, source, wait, is_tracked),
            false => self.offer_bounced(key, source, wait, is_tracked),
        };
        let mut state = self.lock()?;
        self.await_room(&mut state, key, wait)?;
        let outflow = Outflow::begin(&mut state.machine.transfers, key, header_of(source))?;
        drop(state);
        let Some(mut outflow) = outflow else { return offer_copy() };
        // Several threads can share the copy of a larger chunk.
        let chunk = if is_mapped && copy_threads() == 1 { SMALL_CHUNK } else { LARGEST_CHUNK / 2 };
        let mut stop = self.stream(&mut outflow, source, chunk, wait);
        if let Stop::Unanswered(mut chunks) = stop {
            let copy = copy_of(source, self, wait);
            let mut state = self.0.engine.lock();
            let transfers = &mut state.machine.transfers;
            if let Ok(copy) = copy
                && !chunks.iter().all(|&id| transfers.requests.is_done(id))
            {
                chunks.into_iter().for_each(|id| transfers.disown(id));
                let id = outflow.repeat(transfers, raw::into_parts(copy).2)?;
                if !is_tracked {
                    transfers.disown(id);
                }
                return Ok(is_tracked.then_some(id));
            }
            // With no room for a copy, only the answers can tell whether it has been sent.
            let mut is_taken = true;
            while let Some(&id) = chunks.front() {
                if let Err(error) = state.wait(Goal::Request(id), wait) {
                    let transfers = &mut state.machine.transfers;
                    chunks.into_iter().for_each(|id| transfers.disown(id));
                    outflow.succeed(transfers);
                    bail!(
                        Aborted,
                        "{error} while its end was being received, with no room in the arena for a \
                         copy, so it may or may not be delivered"
                    );
                }
                is_taken &= answer(&mut state, id, wait) == Some(true);
                chunks.pop_front();
            }
            stop = if is_taken { Stop::Delivered } else { Stop::Refused };
        }
        let mut state = self.0.engine.lock();
        if let Stop::Delivered = stop {
            outflow.succeed(&mut state.machine.transfers);
            return Ok(None);
        }
        outflow.abandon(&mut state.machine.transfers);
        drop(state);
        offer_copy()
    }

    /// Sends chunks for as long as they are taken. Whatever goes wrong is met again by the offer of a copy.
    fn stream(
        &self,
        outflow: &mut Outflow<'_>,
        source: Descriptor<'_>,
        chunk: usize,
        wait: Wait<'_>,
    ) -> Stop {
        let len = source.byte_len();
        let mut unanswered = VecDeque::with_capacity(WINDOW);
        let mut is_wanted = false;
        let mut last_poll = Instant::now();
        let least_patience = self.patience(len, Duration::ZERO);
        let stop = loop {
            let window = if is_wanted { WINDOW } else { FIRST_WINDOW };
            if outflow.sent < len && unanswered.len() < window {
                let size = (len - outflow.sent).min(if is_wanted { chunk } else { SMALL_CHUNK });
                let sent = self.allocate(size).and_then(|mut bytes| {
                    copy_part(source, outflow.sent, &mut bytes, stage_piece);
                    outflow.send(&mut self.0.engine.lock().machine.transfers, bytes.freeze())
                });
                let Ok(id) = sent else { break Stop::Refused };
                unanswered.push_back(id);
                continue;
            }
            let Some(&oldest) = unanswered.front() else { return Stop::Delivered };
            if wait.is_polled() && last_poll.elapsed() >= Wait::POLL_EVERY {
                wait.poll();
                last_poll = Instant::now();
            }
            let patience = if is_wanted { STALLED } else { copy_time(len) / 2 };
            match answer(
                &mut self.0.engine.lock(),
                oldest,
                wait.at_most(patience.max(least_patience)),
            ) {
                None if outflow.sent == len => return Stop::Unanswered(unanswered),
                None => break Stop::Refused,
                Some(is_taken) => {
                    unanswered.pop_front();
                    if !is_taken {
                        break Stop::Refused;
                    }
                    is_wanted = true;
                }
            }
        };
        let transfers = &mut self.0.engine.lock().machine.transfers;
        unanswered.into_iter().for_each(|id| transfers.disown(id));
        stop
    }

    /// Has the provider serve the caller's own bytes, for as long as the receiver keeps reading them.
    pub(super) fn offer_lent(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let bytes = source.bytes().expect("only contiguous host memory is lent");
        // Once it is on offer the send cannot be taken back, so it cannot wait for room then.
        if self.0.arena.available() < bytes.len() {
            return self.offer_streamed(key, source, wait, false).map(drop);
        }
        check_elements(source)?;
        Loan::scoped_to_read(bytes, |lent| {
            let mut state = self.lock()?;
            self.await_room(&mut state, key, wait)?;
            let (loan, id) =
                loan::offer(&mut state.machine.transfers, key, &header_of(source), lent)?;
            let (mut state, copy) = self.serve_loan(state, (loan, id), bytes, wait);
            let transfers = &mut state.machine.transfers;
            if let Some(copy) = copy.filter(|_| !transfers.requests.is_done(id)) {
                loan::recall(transfers, loan, copy);
            }
            // As with any offer, closing reports one that is never received.
            transfers.disown(id);
            Ok(())
        })
    }

    /// Waits while the bytes are being read, and copies them while they are not. Gives the copy, unless the
    /// request has ended first.
    fn serve_loan<'a>(
        &'a self,
        mut state: Locked<'a>,
        (loan, id): (loan::Loan, RequestId),
        bytes: &[u8],
        wait: Wait<'_>,
    ) -> (Locked<'a>, Option<Buffer>) {
        let len = bytes.len();
        if len >= STREAM_FROM {
            let _ = state.wait(Goal::Request(id), wait.at_most(copy_time(len) / 2));
        }
        let mut served = None;
        let mut copy: Option<BufferMut> = None;
        let mut copied = 0;
        while copied < len {
            if state.machine.transfers.requests.is_done(id) {
                return (state, None);
            }
            let now = loan::served(&mut state.machine.transfers, loan);
            if std::mem::replace(&mut served, now) != now && wait.check().is_ok() {
                let _ = state.wait(Goal::Request(id), wait.at_most(STALLED));
                continue;
            }
            drop(state);
            copy = copy.or_else(|| OrHeap(self).allocate(len).ok());
            let end = len.min(copied + COPIED_PER_LOOK);
            if let Some(copy) = &mut copy {
                copy_piece(&mut copy[copied..end], &bytes[copied..end], len);
                copied = end;
            }
            state = self.0.engine.lock();
            match copy {
                Some(_) => drop(state.catch_up_on_wire()),
                // With no deadline and no switch, it cannot fail.
                None => drop(state.wait(Goal::Request(id), Wait::FOREVER)),
            }
        }
        (state, copy.map(BufferMut::freeze))
    }
}

/// Waits for the answer to a chunk, and says whether it was taken.
fn answer(state: &mut Locked<'_>, id: RequestId, wait: Wait<'_>) -> Option<bool> {
    state.wait(Goal::Request(id), wait).ok()?;
    Some(matches!(state.machine.transfers.requests.take(id), Outcome::Released))
}

fn header_of(source: Descriptor<'_>) -> Header {
    Header { dtype: source.dtype(), shape: source.shape().clone() }
}

/// A tensor's elements are valid already, and a caller's array may hold anything.
fn check_elements(source: Descriptor<'_>) -> Result<()> {
    if let Descriptor::Borrowed(array) = source { array.check_elements() } else { Ok(()) }
}

/// Fills `into` from byte `start` of host memory, by `copy` if that is contiguous.
#[inline]
fn copy_part(
    source: Descriptor<'_>,
    start: usize,
    into: &mut [u8],
    copy: impl Fn(&mut [u8], &[u8]),
) {
    match (source.bytes(), source) {
        (Some(bytes), _) => copy(into, &bytes[start..][..into.len()]),
        (None, Descriptor::Borrowed(array)) => array.pack_part(start, into),
        (None, _) => unreachable!("it is on the host"),
    }
}

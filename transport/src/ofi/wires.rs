//! All the wires of a provider, and how each ends under the two rules of memory.
//!
//! A destination is handed back once its pieces have ended or their endpoint has been closed. A peer
//! is revoked once every endpoint whose keys it was given has been closed.

use foldhash::HashMap;
use slab::Slab;
use tensorlane_base::{Error, ErrorKind, Rank, Result};

use super::frame::WireId;
use super::port::Outcome;
use super::shared::Shared;
use super::watchdog::{TICKS, Timeouts};
use super::wire::Wire;
use crate::{Event, Proofs};

/// How long peers have to drain before our endpoint is closed regardless.
const TICKS_TO_DRAIN: u32 = TICKS / 4;

/// How a wire ends. A later one of these overrides an earlier.
pub enum End {
    Broken(Error),
    Failed(Error),
    /// No event tells of it, and its reads fail with this.
    Disconnected(Error),
    /// The caller has heard all. Its sends may still hold buffers, and have for this many ticks.
    Over(u32),
}

impl End {
    fn weight(&self) -> u8 {
        match self {
            Self::Broken(_) => 0,
            Self::Failed(_) => 1,
            Self::Disconnected(_) => 2,
            Self::Over(_) => 3,
        }
    }
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        if error.kind() == ErrorKind::Unavailable {
            Self::Broken(error)
        } else {
            Self::Failed(error)
        }
    }
}

struct Slot {
    wire: Wire,
    end: Option<End>,
    /// No more of its frames are taken.
    is_sealed: bool,
}

#[derive(Default)]
pub struct Wires {
    slots: Slab<Slot>,
    /// Each peer's present wire. Earlier ones stay in `slots` while they have operations in flight.
    present: HashMap<Rank, usize>,
    /// The peers of wires that are over, each with the generation that it can still read through.
    unrevoked: Vec<(Rank, Option<u64>)>,
    /// A wire has ended or changed since `settle` last ran.
    is_unsettled: bool,
    /// For how many ticks the endpoint has been draining, if the wires have been paused for that.
    draining: Option<u32>,
}

impl Wires {
    pub fn len(&self) -> usize {
        self.present.len()
    }

    #[inline]
    pub fn index_of(&self, peer: Rank) -> Option<usize> {
        self.present.get(&peer).copied()
    }

    pub fn present(&self, peer: Rank) -> Option<&Wire> {
        self.index_of(peer).map(|index| &self.slots[index].wire)
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut Wire {
        &mut self.slots[index].wire
    }

    /// The wire that takes frames addressed to `id`.
    #[inline]
    pub fn addressed(&mut self, id: WireId) -> Option<&mut Wire> {
        let slot = self.slots.get_mut(id.index as usize)?;
        (slot.wire.id() == id && !slot.is_sealed).then_some(&mut slot.wire)
    }

    /// Gives the new wire's address.
    pub fn open(&mut self, shared: &Shared, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        let nonce = getrandom::u64().map_err(std::io::Error::from)?;
        let id = WireId { nonce, index: self.slots.vacant_key() as u32 };
        let (wire, address) = Wire::open(shared, peer, id, proofs);
        self.present.insert(peer, self.slots.insert(Slot { wire, end: None, is_sealed: false }));
        Ok(address)
    }

    /// Applies `action` to a wire, and ends the wire if that fails.
    #[inline]
    pub fn with<T: Default>(
        &mut self,
        index: usize,
        shared: &mut Shared,
        action: impl FnOnce(&mut Wire, &mut Shared) -> Result<T>,
    ) -> T {
        let Some(slot) = self.slots.get_mut(index) else { return T::default() };
        self.is_unsettled |= slot.end.is_some();
        action(&mut slot.wire, shared).unwrap_or_else(|error| {
            self.end(index, shared, error.into());
            T::default()
        })
    }

    pub fn with_each(
        &mut self,
        shared: &mut Shared,
        mut action: impl FnMut(&mut Wire, &mut Shared) -> Result<()>,
    ) {
        for index in 0..self.slots.capacity() {
            self.with(index, shared, &mut action);
        }
    }

    /// Stops a wire. The caller hears of it from `settle`, after the frames that have arrived.
    #[cold]
    pub fn end(&mut self, index: usize, shared: &mut Shared, end: End) {
        let slot = &mut self.slots[index];
        slot.wire.stop();
        if matches!(end, End::Disconnected(_)) {
            slot.is_sealed = true;
            self.present.remove(&slot.wire.peer());
        }
        if slot.end.as_ref().is_none_or(|it| it.weight() < end.weight()) {
            slot.end = Some(end);
        }
        self.is_unsettled = true;
        shared.alarms.wake_now();
    }

    /// Ends a wire whose peer has broken a rule, and takes none of its later frames.
    #[cold]
    pub fn end_at_once(&mut self, index: usize, shared: &mut Shared, error: Error) {
        self.slots[index].is_sealed = true;
        self.end(index, shared, End::Failed(error));
    }

    /// Has the endpoint replaced if `peer` can read through it by a wire that has ended.
    pub fn revoke(&mut self, shared: &mut Shared, peer: Rank) {
        let ending = self.slots.iter().filter(|(_, it)| it.end.is_some());
        let ending = ending.map(|(_, it)| (it.wire.peer(), it.wire.keyed()));
        let wanted = (peer, Some(shared.port.generation()));
        if ending.chain(self.unrevoked.iter().copied()).any(|it| it == wanted) {
            shared.port.drain();
            shared.alarms.wake_now();
        }
    }

    #[inline]
    pub fn has_chores(&self, shared: &Shared) -> bool {
        self.is_unsettled || shared.port.is_draining() || !shared.refused.is_empty()
    }

    /// Does what had to wait until the completion queue was empty.
    #[cold]
    pub fn do_chores(&mut self, shared: &mut Shared) {
        for index in std::mem::take(&mut shared.refused) {
            self.with(index, shared, Wire::retry);
        }
        if std::mem::take(&mut self.is_unsettled) {
            self.settle(shared);
        }
        if !shared.port.is_draining() {
            return;
        }
        if self.draining.is_none() {
            shared.alarms.keep_ticking();
            self.with_each(shared, |wire, shared| {
                wire.pause();
                wire.advance(shared)
            });
        }
        let is_overdue = *self.draining.get_or_insert(0) > TICKS_TO_DRAIN;
        if is_overdue || self.slots.iter().all(|(_, it)| it.wire.is_ready_to_move()) {
            self.draining = None;
            shared.counters.replacements += 1;
            let task = shared.port.replace(shared.alarms.control_bell());
            shared.events.extend(task.map(Event::Task));
        }
    }

    /// Tells the caller what it can of the wires that have ended.
    fn settle(&mut self, shared: &mut Shared) {
        self.slots.retain(|index, slot| {
            let Some(end) = slot.end.take() else { return true };
            let peer = slot.wire.peer();
            let was_over = matches!(end, End::Over(_));
            let end = report(end, &mut slot.wire, shared);
            let is_over = matches!(end, End::Over(_));
            if !matches!(end, End::Broken(_)) && self.present.get(&peer) == Some(&index) {
                self.present.remove(&peer);
            }
            if is_over && !was_over && slot.wire.is_connected() {
                self.unrevoked.push((peer, slot.wire.keyed()));
            }
            slot.is_sealed = true;
            slot.end = Some(end);
            let is_kept = !is_over || !(slot.wire.is_drained() || shared.port.is_lost());
            if is_kept {
                shared.alarms.keep_ticking();
            }
            is_kept
        });
        let open = Some(shared.port.generation());
        let revoked = self.unrevoked.extract_if(.., |(_, keyed)| *keyed != open);
        shared.events.extend(revoked.map(|(peer, _)| Event::Revoked { peer }));
    }

    /// The task that was to replace the endpoint has ended.
    pub fn handle_replacement(&mut self, shared: &mut Shared, outcome: Outcome) {
        self.is_unsettled = true;
        shared.alarms.wake_now();
        self.with_each(shared, |wire, shared| match &outcome {
            Outcome::Replaced => {
                wire.handle_closed();
                wire.advance(shared)
            }
            Outcome::Closed(error) => {
                wire.handle_closed();
                Err(error.clone())
            }
            Outcome::Lost(error) => Err(Error::new(ErrorKind::Internal, error)),
        });
    }

    pub fn tick(&mut self, shared: &mut Shared, timeouts: Timeouts) {
        self.with_each(shared, |wire, shared| wire.tick(shared, timeouts));
        if let Some(ticks) = &mut self.draining {
            *ticks += 1;
            shared.alarms.keep_ticking();
        }
        for (_, slot) in &mut self.slots {
            if let Some(End::Over(ticks)) = &mut slot.end {
                *ticks += 1;
                if *ticks > TICKS {
                    shared.port.drain();
                }
            }
        }
    }

    /// Leaks each destination in which a read may still land.
    pub fn abandon(&mut self) {
        self.slots.iter_mut().for_each(|(_, it)| drop(it.wire.take_remains()));
    }
}

/// Gives the events that a stopped wire is ready for, and says how far it has got.
fn report(mut end: End, wire: &mut Wire, shared: &mut Shared) -> End {
    let peer = wire.peer();
    if let End::Failed(error) = end {
        shared.events.push_back(Event::Failed { peer, error: error.clone() });
        end = End::Disconnected(error);
    }
    let may_land = wire.has_reads_in_flight() && !shared.port.is_lost();
    // A provider may keep the state that has broken the wire, such as a socket that is backing off.
    let is_tainted = matches!(end, End::Broken(_)) && wire.has_used(shared.port.generation());
    if may_land || is_tainted {
        shared.port.drain();
    }
    match end {
        End::Broken(error) if !may_land => {
            let remains = Box::new(wire.take_remains());
            shared.events.push_back(Event::Broken { peer, error, remains });
            End::Over(0)
        }
        End::Disconnected(error) if !may_land => {
            let reads = wire.take_remains().reads.into_iter();
            shared.events.extend(reads.map(|read| read.end(Err(error.clone()))));
            End::Over(0)
        }
        end => end,
    }
}

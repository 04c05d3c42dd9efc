//! A connection to one peer: its frames and reads, over whichever of its rails work.
//!
//! One rail, the primary, carries our frames, and reads are striped over all. The connection breaks
//! only when [`Rails`] finds that none is going to work.

use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Rank, Result, bail, ensure, error};
use tensorlane_transport::{
    Event, JournalEntry, MessageBuffer, Payload, Proofs, Read, ended, not_registered,
};

use super::address::Address;
use super::channel::{Channel, Kind};
use super::device::{RailId, SendRequest};
use super::lane::Work;
use super::pairing;
use super::rail::Rail;
use super::rails::Rails;
use super::reads::{Reads, Stop};
use super::regions::{Control, Exposed, RemoteRegions};
use super::shared::Shared;

/// How many rails may fail on the same READ, besides one for each that there is.
const MAX_FRUITLESS_RAILS: usize = 6;

/// Why a connection's queue pairs have been destroyed.
pub enum Ending {
    /// The caller asked for this, and wants no more messages.
    Disconnected,
    Broken(Error),
    Failed(Error),
}

pub struct Connection {
    peer: Rank,
    proofs: Proofs,
    /// It has none until the peer's address has come.
    pub rails: Rails,
    /// The place and the id of the rail that carries our frames, if any works.
    primary: Option<(usize, RailId)>,
    /// The rail by which the peer's last frame came.
    incoming: Option<RailId>,
    is_connected: bool,
    /// Once it has one, it only collects its queue pairs' last completions.
    ending: Option<Ending>,
    channel: Channel,
    exposed: Exposed,
    remote_regions: RemoteRegions,
    reads: Reads,
}

impl Connection {
    pub fn new(peer: Rank, proofs: Proofs) -> Self {
        Self {
            peer,
            proofs,
            rails: Rails::default(),
            primary: None,
            incoming: None,
            is_connected: false,
            ending: None,
            channel: Channel::default(),
            exposed: Exposed::default(),
            remote_regions: RemoteRegions::default(),
            reads: Reads::default(),
        }
    }

    /// Pairs our ports with those in the peer's `address`. [`review`](Self::review) tries the rails.
    pub fn connect(&mut self, shared: &Shared, address: &[u8]) -> Result<()> {
        ensure!(self.rails.all.is_empty(), Internal, "it sent a second address");
        let theirs = Address::parse(address)?;
        self.proofs.check(&theirs.proof)?;
        let ours = pairing::local_address(shared, &self.proofs);
        self.rails = pairing::rails(shared.rank, &ours.ports, self.peer, &theirs.ports)?;
        self.channel = Channel::new(ours.receives, theirs.receives);
        self.remote_regions = RemoteRegions::new(theirs.ports.len());
        Ok(())
    }

    #[inline]
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn tick(&self, shared: &Shared) -> Option<Duration> {
        self.rails.tick(shared).filter(|_| !self.is_ending())
    }

    /// Acts on any change in the rails. Here and below, an error means that the connection has failed.
    #[cold]
    pub fn review(&mut self, shared: &mut Shared) -> Result<()> {
        while !self.is_ending() && !self.rails.all.is_empty() {
            if self.rails.has_stuck_qp {
                bail!(Unavailable, "a queue pair cannot be stopped");
            }
            match self.rails.review(shared) {
                Err(limit)
                    if limit.kind() == ErrorKind::ResourceExhausted && !self.is_connected =>
                {
                    return Err(limit);
                }
                Err(error) => self.end(shared, Ending::Broken(error)),
                Ok(()) if self.is_fruitless() => {
                    let error = error!(Unavailable, "its rails fail before they carry anything");
                    self.end(shared, Ending::Broken(error));
                }
                Ok(()) => match self.choose_primary(shared) {
                    Ok(()) => return self.advance(shared),
                    Err((index, error)) => self.rails.fail(shared, index, error),
                },
            }
        }
        Ok(())
    }

    /// Whether rail after rail passes its probe, and then fails on the same frame or READ.
    fn is_fruitless(&self) -> bool {
        !self.channel.can_move()
            || self.reads.fruitless_rails >= self.rails.all.len() + MAX_FRUITLESS_RAILS
    }

    /// Moves our frames to the first working rail, unless theirs still works.
    fn choose_primary(&mut self, shared: &mut Shared) -> Result<(), (usize, Error)> {
        self.exposed.refresh(&shared.devices);
        self.primary.take_if(|(index, id)| !self.rails.is_present(*index, *id));
        let mut working =
            self.rails.all.iter_mut().filter_map(|it| Some((it.index, it.working()?.0)));
        let (None, Some((index, qps))) = (self.primary, working.next()) else { return Ok(()) };
        let device = shared.devices.get(qps.device);
        // The peer will probably choose the same rail, and a limit is best met before it has begun.
        let reserved =
            device.reserve_staging(qps.id).and_then(|()| device.reserve_receives(qps.id));
        reserved.map_err(|error| (index, error))?;
        self.primary = Some((index, qps.id));
        self.channel.handle_move();
        if !std::mem::replace(&mut self.is_connected, true) {
            shared.events.push_back(Event::Connected { peer: self.peer });
        }
        Ok(())
    }

    /// Posts a new frame. Says false, having sent nothing, if there is no credit or no room for it.
    #[inline]
    pub fn send(
        &mut self,
        shared: &mut Shared,
        kind: Kind,
        body: &[u8],
        payload: Payload<'_>,
    ) -> Result<bool> {
        let Some((index, _)) = self.primary.filter(|_| self.channel.has_credit()) else {
            return Ok(false);
        };
        let immediate = self.channel.immediate(kind, body.len());
        let rail = &mut self.rails.all[index];
        let Some(posted) = post_frame(shared, rail, immediate, [body, payload.bytes]) else {
            return Ok(false);
        };
        let is_message = kind == Kind::Message;
        self.channel.keep(JournalEntry { is_message, body, payload: payload.kept() });
        self.note_posted(shared, index, kind, posted).map(|()| true)
    }

    #[inline]
    fn note_posted(
        &mut self,
        shared: &mut Shared,
        index: usize,
        kind: Kind,
        posted: Result<()>,
    ) -> Result<()> {
        self.channel.note_posted(kind);
        posted.or_else(|error| self.fail_rail(shared, index, error))
    }

    #[cold]
    pub fn fail_rail(&mut self, shared: &mut Shared, index: usize, error: Error) -> Result<()> {
        self.rails.fail(shared, index, error);
        self.review(shared)
    }

    /// Sends the peer the keys of a registered region. Says false if there is no room to send.
    pub fn expose(&mut self, shared: &mut Shared, id: u64) -> Result<bool> {
        shared.devices.region(id).ok_or_else(|| not_registered(id))?;
        let is_sent = self.tell_of_region(shared, id)?;
        if is_sent {
            self.exposed.insert(id);
        }
        Ok(is_sent)
    }

    fn tell_of_region(&mut self, shared: &mut Shared, id: u64) -> Result<bool> {
        let control = Control::of_region(&shared.devices, id).emit();
        self.send(shared, Kind::Control, &control, Payload::default())
    }

    /// Tells the peer to forget a deregistered region, if it knows it, as soon as there is room.
    pub fn retire(&mut self, shared: &mut Shared, region: u64) -> Result<()> {
        self.exposed.retire(region);
        self.advance(shared)
    }

    pub fn has_room_to_read(&self) -> bool {
        self.is_connected && self.reads.has_room()
    }

    /// Posts a batch. On a connection that is ending it waits with the others, so that it ends after
    /// the last messages and as they do.
    #[inline]
    pub fn read(&mut self, shared: &mut Shared, read: Read) -> Result<()> {
        if self.is_ending() {
            self.reads.add_late(read);
            return Ok(());
        }
        self.reads.add(shared, &self.remote_regions, read);
        self.post_reads(shared)
    }

    #[inline]
    fn post_reads(&mut self, shared: &mut Shared) -> Result<()> {
        match self.reads.post(shared, &mut self.rails.all, &self.remote_regions) {
            Ok(()) => Ok(()),
            Err(Stop::Connection(error)) => Err(error),
            Err(Stop::Rail(index, error)) => self.fail_rail(shared, index, error),
        }
    }

    /// Posts whatever has been waiting for room.
    #[inline]
    pub fn advance(&mut self, shared: &mut Shared) -> Result<()> {
        let has_frames = !self.channel.is_all_posted()
            || !self.exposed.stale.is_empty()
            || self.channel.must_acknowledge();
        if has_frames {
            self.post_own_frames(shared)?;
        }
        if self.reads.has_unposted() {
            self.post_reads(shared)?;
        }
        if shared.closing { self.confirm_sends(shared) } else { Ok(()) }
    }

    /// Posts what a failed rail had, news of regions, and any acknowledgement that is due.
    fn post_own_frames(&mut self, shared: &mut Shared) -> Result<()> {
        while let Some((index, _)) = self.primary
            && let Some(JournalEntry { is_message, body, payload }) = self.channel.next_repeat()
        {
            let kind = if is_message { Kind::Message } else { Kind::Control };
            let immediate = self.channel.immediate(kind, body.len());
            let rail = &mut self.rails.all[index];
            let Some(posted) = post_frame(shared, rail, immediate, [body, payload]) else { break };
            self.note_posted(shared, index, kind, posted)?;
        }
        while let Some(region) = self.exposed.stale.pop() {
            if !self.tell_of_region(shared, region)? {
                self.exposed.stale.push(region);
                break;
            }
        }
        let Some((index, _)) = self.primary.filter(|_| self.channel.must_acknowledge()) else {
            return Ok(());
        };
        let immediate = self.channel.immediate(Kind::Acknowledgement, 0);
        let Some(posted) = post_frame(shared, &mut self.rails.all[index], immediate, [&[]; 2])
        else {
            return Ok(());
        };
        shared.counters.credit_sends += 1;
        self.note_posted(shared, index, Kind::Acknowledgement, posted)
    }

    /// Only a signalled request behind them can show that unsignalled SENDs have been flushed.
    #[cold]
    fn confirm_sends(&mut self, shared: &mut Shared) -> Result<()> {
        let Some((index, _)) = self.primary else { return Ok(()) };
        let Some((qps, _)) = self.rails.all[index].working() else { return Ok(()) };
        if qps.lanes[0].ends_unsignalled() && qps.lanes[0].can_read(0) {
            return qps.probe(shared, 0, 8).or_else(|error| self.fail_rail(shared, index, error));
        }
        Ok(())
    }

    /// Takes the frame that `device` has just received. Gives its length if it is a new message for
    /// the caller, which is then in `message`.
    #[inline]
    pub fn handle_frame(
        &mut self,
        shared: &mut Shared,
        device: usize,
        (index, id): (usize, RailId),
        immediate: u32,
        message: &mut MessageBuffer,
    ) -> Result<Option<usize>> {
        if matches!(self.ending, Some(Ending::Disconnected)) {
            return Ok(None);
        }
        let device = shared.devices.get(device);
        if self.incoming != Some(id) && self.rails.is_present(index, id) {
            device.reserve_receives(id)?;
            self.incoming = Some(id);
        }
        let frame = device.received();
        let Some(arrival) = self.channel.receive(immediate, frame.len())? else { return Ok(None) };
        ensure!(self.is_connected, Internal, "it sent a frame out of turn");
        let body = &frame[..arrival.len];
        if arrival.kind == Kind::Control {
            return self.remote_regions.handle_control(body).map(|()| None);
        }
        message[..body.len()].copy_from_slice(body);
        Ok(Some(body.len()))
    }

    /// The work requests up to `wr_id` have completed on one of a rail's queue pairs. Says whether the
    /// rail has thereby passed its probes.
    #[inline]
    pub fn handle_done(
        &mut self,
        shared: &mut Shared,
        (index, id): (usize, RailId),
        lane: usize,
        wr_id: u64,
    ) -> bool {
        let Some(qps) = self.rails.queue_pairs(index, id) else { return false };
        let mut has_passed = false;
        while let Some(work) =
            qps.lanes[lane].pop_completed(wr_id, &mut shared.devices.spare_reads[qps.device])
        {
            match work {
                Work::Send { .. } if self.primary == Some((index, id)) => {
                    self.channel.confirm_move()
                }
                Work::Send { .. } => {}
                Work::Probe => has_passed |= qps.count_probe(),
                Work::Read { batch, part } => {
                    self.reads.handle_completion(shared, batch, part.from.len)
                }
            }
        }
        if self.reads.has_unposted() {
            shared.counters.refills += 1;
            shared.counters.low_refills += u64::from(qps.lanes[lane].is_low());
        }
        has_passed = has_passed && self.rails.is_present(index, id);
        if has_passed {
            self.rails.handle_probed(shared, index);
        }
        has_passed
    }

    /// A rail's last completion has come, so the READs that it still has are lost.
    #[cold]
    pub fn handle_destroyed(&mut self, shared: &mut Shared, id: RailId) {
        self.incoming.take_if(|it| *it == id);
        let mut has_lost = false;
        for mut qps in self.rails.draining.extract_if(.., |it| it.id == id) {
            let spare = &mut shared.devices.spare_reads[qps.device];
            for lane in &mut qps.lanes {
                while let Some(work) = lane.pop_completed(u64::MAX, spare) {
                    if let Work::Read { batch, part } = work {
                        self.reads.handle_loss(batch, part);
                        has_lost = true;
                    }
                }
            }
        }
        self.reads.fruitless_rails += usize::from(has_lost);
    }

    /// Destroys every queue pair. What has arrived is still delivered.
    #[cold]
    pub fn end(&mut self, shared: &mut Shared, ending: Ending) {
        self.primary = None;
        (0..self.rails.all.len()).for_each(|index| self.rails.destroy(shared, index));
        self.ending = Some(match (self.ending.take(), ending) {
            // The first error stands, unless it was only a break or the caller now wants none.
            (None | Some(Ending::Broken(_)), ending @ Ending::Failed(_)) => ending,
            (_, Ending::Disconnected) => Ending::Disconnected,
            (first, ending) => first.unwrap_or(ending),
        });
    }

    /// Whether it has ended, and every rail has drained.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.is_ending() && self.rails.draining.is_empty()
    }

    /// Queues its last events, or drops what it holds if the provider is going.
    #[cold]
    pub fn finish(mut self, shared: &mut Shared) {
        let peer = self.peer;
        let is_stuck = self.rails.has_stuck_qp;
        let reads = self.reads.take_rest(is_stuck);
        let failure = match self.ending {
            Some(Ending::Broken(error)) if !is_stuck => {
                let remains = Box::new(self.channel.into_remains(reads));
                shared.events.push_back(Event::Broken { peer, error, remains });
                shared.events.extend(self.is_connected.then_some(Event::Revoked { peer }));
                return;
            }
            Some(Ending::Broken(error) | Ending::Failed(error)) => Some(error),
            Some(Ending::Disconnected) | None => None,
        };
        shared.events.extend(failure.clone().map(|error| Event::Failed { peer, error }));
        let error = failure.unwrap_or_else(ended);
        reads.into_iter().for_each(|read| shared.complete(read, Err(error.clone())));
        shared.events.extend((self.is_connected && !is_stuck).then_some(Event::Revoked { peer }));
    }

    pub fn is_flushed(&self) -> bool {
        let primary = self.primary.and_then(|(index, _)| self.rails.all[index].qps.as_ref());
        let has_arrived =
            self.channel.is_all_posted() && primary.is_some_and(|it| !it.lanes[0].has_sends());
        !self.is_ending() && (self.channel.is_settled() || has_arrived)
    }

    /// Why a GPU's memory should not be read over its rails, if it should not.
    pub fn why_not_gpu(&self, shared: &Shared) -> Option<String> {
        let mut working = self.rails.all.iter().filter(|rail| rail.is_working());
        working.find_map(|rail| shared.devices.all()[rail.device].port().why_not_gpu.clone())
    }
}

/// Posts a SEND to a rail's first queue pair. `None` if it has no room.
#[inline]
fn post_frame(
    shared: &mut Shared,
    rail: &mut Rail,
    immediate: u32,
    parts: [&[u8]; 2],
) -> Option<Result<()>> {
    let qps = rail.qps.as_mut()?;
    let device = shared.devices.get(qps.device);
    let len = parts[0].len() + parts[1].len();
    let staged = if len > device.port().inline { len } else { 0 };
    let (wr_id, start) = qps.lanes[0].record_send(staged, shared.closing)?;
    shared.counters.sends += 1;
    let staged_at = (staged > 0).then_some(start);
    Some(device.send(qps.id, SendRequest { wr_id, immediate, parts, staged_at }))
}

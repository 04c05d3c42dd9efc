//! One wire while it works: its handshake, its frames and its reads.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use foldhash::HashSet;
use tensorlane_base::{Error, ErrorKind, Rank, Result, ensure, error};

use super::endpoint::Posted;
use super::frame::{self, Address, Control, Frame, Kind, Signal, WireId, malformed};
use super::port::unregistered;
use super::reads::{MAX_PIECE, Reads};
use super::route::{Destination, Route};
use super::shared::{BUSY_NAP, Shared};
use super::stream::Stream;
use super::watchdog::{Awaited, Timeouts, Watchdog};
use crate::{Event, Payload, Proofs, Read, Remains};

/// A control frame that is waiting for room.
#[derive(Clone, Copy)]
enum Notice {
    Hello,
    /// The keys that this region has when the frame goes, or that it has been deregistered.
    Region(u64),
}

/// A method that gives an error has ended the wire: for good, unless the error is `Unavailable`.
pub struct Wire {
    peer: Rank,
    id: WireId,
    proofs: Proofs,
    route: Route,
    /// The peer has joined its end to ours, and so will take frames and signals.
    is_greeted: bool,
    is_connected: bool,
    is_stopped: bool,
    stream: Stream,
    notices: VecDeque<Notice>,
    exposed: HashSet<u64>,
    reads: Reads,
    sends_in_flight: usize,
    /// The last frame that we tried to post was refused.
    is_refused: bool,
    /// It is in `Shared::refused`.
    is_listed: bool,
    watchdog: Watchdog,
    /// The latest generations of our endpoint that it has used, and of which the peer has had keys.
    used: Option<u64>,
    keyed: Option<u64>,
}

impl Wire {
    /// Makes our end, and gives its address.
    pub fn open(shared: &Shared, peer: Rank, id: WireId, proofs: Proofs) -> (Self, Vec<u8>) {
        let location = shared.port.location();
        let wire = Self {
            peer,
            id,
            proofs,
            route: Route::new(location.as_ref()),
            is_greeted: false,
            is_connected: false,
            is_stopped: false,
            stream: Stream::default(),
            notices: [Notice::Hello].into(),
            exposed: HashSet::default(),
            reads: Reads::default(),
            sends_in_flight: 0,
            is_refused: false,
            is_listed: false,
            watchdog: Watchdog::default(),
            used: None,
            keyed: None,
        };
        let address =
            Address { proof: proofs.ours, provider: provider(shared), wire: id, location };
        (wire, frame::emit(&address))
    }

    pub fn connect(&mut self, shared: &mut Shared, address: &[u8]) -> Result<()> {
        let Address { proof, provider: theirs, wire, location } = frame::parse(address, "address")?;
        self.proofs.check(&proof)?;
        let ours = provider(shared);
        ensure!(
            ours == theirs,
            FailedPrecondition,
            "it has libfabric's provider {theirs} and this rank has {ours}; set FI_PROVIDER alike"
        );
        // A name that cannot be used is better reported now than by a wire that fails.
        if let Some((endpoint, theirs)) = shared.port.endpoint_mut().zip(location.as_ref()) {
            endpoint.target(&theirs.name)?;
        }
        self.route.connect(wire, location);
        Ok(())
    }

    pub fn greet(&mut self) {
        self.is_greeted = self.route.has_remote();
    }

    #[inline]
    pub fn peer(&self) -> Rank {
        self.peer
    }

    #[inline]
    pub fn id(&self) -> WireId {
        self.id
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    pub fn is_flushed(&self) -> bool {
        self.stream.is_flushed() && !self.is_stopped
    }

    pub fn has_used(&self, generation: u64) -> bool {
        self.used == Some(generation)
    }

    /// The generation that must be closed before the peer can no longer read our memory.
    pub fn keyed(&self) -> Option<u64> {
        self.keyed
    }

    pub fn has_reads_in_flight(&self) -> bool {
        self.reads.is_any_in_flight()
    }

    pub fn is_drained(&self) -> bool {
        self.sends_in_flight == 0 && !self.has_reads_in_flight()
    }

    /// Whether closing our endpoint now would cost neither end an operation.
    pub fn is_ready_to_move(&self) -> bool {
        self.is_stopped || (self.is_drained() && !self.route.awaits_drained())
    }

    /// Posts nothing until `advance` finds both endpoints open.
    pub fn pause(&mut self) {
        self.route.pause();
    }

    /// Posts nothing ever again. Frames are still received.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.pause();
    }

    /// Our endpoint has been closed, and all that was in flight has gone with it.
    pub fn handle_closed(&mut self) {
        self.sends_in_flight = 0;
        self.reads.put_all_back();
        self.watchdog = Watchdog::default();
    }

    /// What is left of a wire that has stopped.
    pub fn take_remains(&mut self) -> Remains {
        Remains { reads: self.reads.take_all(), ..self.stream.take_remains() }
    }

    pub fn handle_signal(&mut self, bytes: &[u8]) -> Result<()> {
        let (to, signal) = frame::parse::<(WireId, Signal)>(bytes, "signal")?;
        if to == self.id {
            self.greet();
            if self.route.handle_signal(signal) {
                self.watchdog = Watchdog::default();
            }
        }
        Ok(())
    }

    /// Takes a frame that is addressed to it, and gives it back if it is the caller's next message.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        events: &mut VecDeque<Event>,
        bytes: &'a [u8],
    ) -> Result<Option<Frame<'a>>> {
        let frame = Frame::parse(bytes).ok_or_else(|| malformed("frame"))?;
        let is_early = !self.is_connected && frame.kind == Kind::Message;
        ensure!(!is_early, Internal, "it sent a message before the connection was made");
        let arrival = self.stream.receive(&frame, bytes)?;
        self.greet();
        if arrival.has_made_room {
            self.watchdog.note_ack();
            if !self.is_connected && !self.is_stopped {
                self.is_connected = true;
                events.push_back(Event::Connected { peer: self.peer });
            }
        }
        match frame.kind {
            Kind::Message if arrival.is_next => return Ok(Some(frame)),
            Kind::Control if arrival.is_next => match frame::parse(frame.body, "frame")? {
                Control::Hello => {}
                Control::Expose { id, generation, region } => {
                    self.reads.expose(id, generation, region)?;
                }
                Control::Retire { id } => self.reads.retire(id),
            },
            _ => {}
        }
        Ok(None)
    }

    #[inline]
    pub fn take_early(&mut self) -> Option<Vec<u8>> {
        self.stream.take_early()
    }

    /// A send has ended, or else the read of `piece` has.
    #[inline]
    pub fn handle_completion(
        &mut self,
        shared: &mut Shared,
        piece: Option<usize>,
        end: Result<()>,
    ) {
        match piece {
            None => self.sends_in_flight -= 1,
            Some(piece) if end.is_err() => self.reads.put_back(piece),
            Some(piece) => {
                self.watchdog.note_read();
                shared.events.extend(self.reads.land(piece).map(|read| read.end(Ok(()))));
            }
        }
        // What fails during a pause is posted again after it.
        if let (Err(error), Some(_)) = (end, self.route.destination()) {
            self.note_fault(shared, error);
        }
    }

    #[cold]
    fn note_fault(&mut self, shared: &mut Shared, error: Error) {
        self.pause();
        self.watchdog.note_fault(error);
        shared.alarms.keep_ticking();
    }

    /// Passes on an error that no other wire would cure.
    #[cold]
    fn handle_error(&mut self, shared: &mut Shared, error: Error) -> Result<bool> {
        if error.kind() != ErrorKind::Unavailable {
            return Err(error);
        }
        self.note_fault(shared, error);
        Ok(false)
    }

    #[cold]
    fn note_refusal(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.is_listed, true) {
            shared.refused.push_back(self.id.index as usize);
            shared.alarms.wake_soon(BUSY_NAP);
        }
    }

    /// For a wire that has been taken from `Shared::refused`.
    pub fn retry(&mut self, shared: &mut Shared) -> Result<()> {
        self.is_listed = false;
        self.advance(shared)
    }

    /// Accounts for an attempt to post a frame, and says whether it has gone.
    #[inline]
    fn account(&mut self, shared: &mut Shared, posted: Result<Posted>) -> Result<bool> {
        self.is_refused = matches!(posted, Ok(Posted::Refused));
        match posted {
            Err(error) => return self.handle_error(shared, error),
            Ok(Posted::Refused) => self.note_refusal(shared),
            Ok(Posted::Injected) => {}
            Ok(Posted::InFlight) => self.sends_in_flight += 1,
        }
        shared.counters.sends += u64::from(!self.is_refused);
        if self.is_refused || self.sends_in_flight > 0 {
            shared.alarms.keep_ticking();
        }
        Ok(!self.is_refused)
    }

    /// Posts a new frame, or says false.
    #[inline]
    fn post_new(
        &mut self,
        shared: &mut Shared,
        kind: Kind,
        body: &[u8],
        payload: Payload<'_>,
    ) -> Result<bool> {
        let Some(to) = self.route.destination().filter(|_| self.stream.has_room()) else {
            return Ok(false);
        };
        let frame = self.stream.next_frame(to.wire, kind, body);
        let frame = Frame { payload: payload.bytes, wants_ack: !self.is_connected, ..frame };
        let posted = transmit(shared, self.id, to, frame);
        let has_gone = self.account(shared, posted)?;
        if has_gone {
            self.stream.push(kind, body, payload.kept());
            shared.alarms.keep_ticking();
        }
        Ok(has_gone)
    }

    #[inline]
    pub fn send(
        &mut self,
        shared: &mut Shared,
        message: &[u8],
        payload: Payload<'_>,
    ) -> Result<bool> {
        let is_next = self.is_connected && self.notices.is_empty();
        Ok(is_next && self.post_new(shared, Kind::Message, message, payload)?)
    }

    pub fn expose(&mut self, shared: &mut Shared, region: u64) -> Result<bool> {
        let is_next = self.is_connected && self.notices.is_empty();
        let has_gone = is_next && self.post_notice(shared, Notice::Region(region))?;
        self.exposed.extend(has_gone.then_some(region));
        Ok(has_gone)
    }

    /// For a region that has been deregistered.
    pub fn retire(&mut self, region: u64) {
        if self.exposed.remove(&region) {
            self.notices.push_back(Notice::Region(region));
        }
    }

    fn post_notice(&mut self, shared: &mut Shared, notice: Notice) -> Result<bool> {
        let generation = shared.port.generation();
        let control = match notice {
            Notice::Hello => Control::Hello,
            Notice::Region(id) => match shared.port.keys(id) {
                Some(keys) => Control::Expose { id, generation, region: keys.remote },
                None => Control::Retire { id },
            },
        };
        let has_gone =
            self.post_new(shared, Kind::Control, &frame::emit(&control), <_>::default())?;
        if has_gone && matches!(control, Control::Expose { .. }) {
            self.keyed = Some(generation);
        }
        Ok(has_gone)
    }

    /// Posts an acknowledgement, which may ask for one in return.
    fn post_ack(&mut self, shared: &mut Shared, wants_ack: bool) -> Result<()> {
        let Some(to) = self.route.destination() else { return Ok(()) };
        let frame = Frame { wants_ack, ..self.stream.next_frame(to.wire, Kind::Ack, &[]) };
        let posted = transmit(shared, self.id, to, frame);
        if self.account(shared, posted)? {
            self.stream.note_posted(Kind::Ack);
            shared.counters.credit_sends += 1;
        }
        Ok(())
    }

    /// Gives and asks for whatever acknowledgements are outstanding, without waiting for a tick.
    pub fn exchange_acks(&mut self, shared: &mut Shared) -> Result<()> {
        let wants_ack = !self.is_flushed();
        if wants_ack || self.stream.owes_ack() { self.post_ack(shared, wants_ack) } else { Ok(()) }
    }

    #[inline]
    pub fn has_room_to_read(&self) -> bool {
        self.reads.has_room()
    }

    /// Queues a batch, or completes it at once if it is invalid or empty.
    #[inline]
    pub fn queue_read(&mut self, shared: &mut Shared, mut read: Read) {
        if self.is_stopped {
            return self.reads.add_late(read);
        }
        let place = self.reads.check(&mut read).and_then(|()| match read.into.place() {
            _ if read.segments.is_empty() => Ok(None),
            Some(place) => shared.port.locate(place, read.into.len()).map(|_| Some(place)),
            None => Err(unregistered()),
        });
        match place {
            Ok(Some(place)) => self.reads.add(read, place),
            ended => shared.events.push_back(read.end(ended.map(drop))),
        }
        shared.alarms.keep_ticking();
    }

    /// Posts all that is due and has room.
    #[inline]
    pub fn advance(&mut self, shared: &mut Shared) -> Result<()> {
        if self.route.destination().is_none() && !self.resume(shared)? {
            return Ok(());
        }
        while let Some(to) = self.route.destination()
            && let Some(frame) = self.stream.frame_to_repeat(to.wire)
        {
            let kind = frame.kind;
            let posted =
                transmit(shared, self.id, to, Frame { wants_ack: !self.is_connected, ..frame });
            if !self.account(shared, posted)? {
                break;
            }
            self.stream.note_posted(kind);
        }
        while let Some(&notice) = self.notices.front()
            && self.post_notice(shared, notice)?
        {
            self.notices.pop_front();
        }
        if self.stream.is_ack_due() {
            self.post_ack(shared, false)?;
        }
        if self.reads.is_idle() { Ok(()) } else { self.post_reads(shared) }
    }

    #[inline]
    fn post_reads(&mut self, shared: &mut Shared) -> Result<()> {
        let most = shared.port.endpoint().map_or(0, |it| it.domain().rules.max_transfer);
        let most = most.min(shared.max_read).min(MAX_PIECE);
        while let Some(to) = self.route.destination()
            && let Some(piece) = self.reads.next_piece(to.generation, most)?
        {
            let posted = shared.port.locate(piece.into, piece.from.len).and_then(|(into, keys)| {
                let endpoint = shared.port.endpoint_mut().ok_or_else(no_endpoint)?;
                let ids = (self.id.index as usize, piece.index);
                // SAFETY: the piece lies in its batch's destination, which `self.reads` keeps or leaks
                // until the piece has ended or the endpoint has been closed.
                unsafe { endpoint.read(ids, (into, &keys), (to.target, piece.from)) }
            });
            if posted != Ok(true) {
                self.reads.put_back(piece.index);
                self.note_refusal(shared);
                return posted.or_else(|error| self.handle_error(shared, error)).map(drop);
            }
            shared.counters.reads += 1;
        }
        Ok(())
    }

    /// Says whether the pause is over.
    #[cold]
    fn resume(&mut self, shared: &mut Shared) -> Result<bool> {
        if self.is_stopped || !self.is_greeted {
            return Ok(false);
        }
        shared.alarms.keep_ticking();
        let is_drained = self.is_drained();
        if self.route.inform(shared, self.peer, is_drained) {
            // Every key is new.
            let exposed = &self.exposed;
            self.notices.retain(|it| !matches!(it, Notice::Region(id) if exposed.contains(id)));
            self.notices.extend(exposed.iter().map(|&id| Notice::Region(id)));
        }
        if !is_drained || self.watchdog.has_fault() || !self.route.resume(shared)? {
            return Ok(false);
        }
        self.used = Some(shared.port.generation());
        self.stream.rewind();
        // A caller that was refused during the pause may be asleep.
        shared.alarms.wake_now();
        Ok(true)
    }

    pub fn tick(&mut self, shared: &mut Shared, timeouts: Timeouts) -> Result<()> {
        let awaited = match self.route.destination() {
            _ if self.is_stopped || !self.is_greeted => return Ok(()),
            Some(_) => Awaited {
                ack: self.is_refused || !self.is_flushed(),
                read: !self.reads.is_idle(),
                endpoint: false,
            },
            None => {
                let read = shared.port.is_open() && !self.is_drained();
                Awaited { ack: false, read, endpoint: true }
            }
        };
        self.watchdog.tick(awaited, timeouts)?;
        if awaited != Awaited::default() {
            shared.alarms.keep_ticking();
        }
        if awaited.ack { self.post_ack(shared, true) } else { Ok(()) }
    }
}

#[inline]
fn transmit(
    shared: &mut Shared,
    from: WireId,
    to: Destination,
    frame: Frame<'_>,
) -> Result<Posted> {
    let wants_ack = frame.wants_ack || (shared.is_closing && frame.kind != Kind::Ack);
    let endpoint = shared.port.endpoint_mut().ok_or_else(no_endpoint)?;
    endpoint.send(from.index as usize, to.target, &Frame { wants_ack, ..frame })
}

#[cold]
fn no_endpoint() -> Error {
    error!(Unavailable, "this rank has no endpoint")
}

fn provider(shared: &Shared) -> String {
    shared.port.choice().map(|it| it.candidate.provider.clone()).unwrap_or_default()
}

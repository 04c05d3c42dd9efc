//! The [`Provider`] itself, which hands each call and each completion to its wire.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::{Rank, Result, Settings, Transport, error};
use tensorlane_os::Origin;

use super::alarms::Alarms;
use super::buffers::Sizes;
use super::endpoint::{Completion, LAST_CLOSE};
use super::frame::{Frame, MAX_WITH_PAYLOAD};
use super::port::{Choice, Outcome, Port};
use super::select::Wishes;
use super::shared::{BUSY_NAP, Counters, Shared};
use super::watchdog::Timeouts;
use super::wire::Wire;
use super::wires::{End, Wires};
use crate::{
    Capabilities, Event, Family, MAX_MESSAGE, MessageBuffer, Payload, Proofs, Provider, Read,
    Region, Registrar, ended, not_registered,
};

/// The longest nap on a NIC that has a wait object. `cxi` warns that it can miss an event, and `efa`
/// has timers that only a poll looks at.
const IDLE_NAP: Duration = Duration::from_millis(10);
/// Chores wait for an empty completion queue, or for this many completions.
const MAX_COMPLETIONS_BEFORE_CHORES: usize = 4096;

pub struct Rdm {
    capabilities: Capabilities,
    is_hardware: bool,
    timeouts: Timeouts,
    origin: Origin,
    shared: Shared,
    wires: Wires,
    /// A frame that came early, and is to be taken before any other.
    overtaker: Option<Vec<u8>>,
    /// The frame that the last poll delivered, and the length of the payload that ends it.
    delivered: Option<(Source, usize)>,
    completions_since_chores: usize,
}

/// Where a frame is.
enum Source {
    Buffer { buffer: usize, len: usize },
    Copy(Vec<u8>),
}

impl Source {
    #[inline]
    fn bytes<'a>(&'a self, port: &'a Port) -> Option<&'a [u8]> {
        match self {
            Self::Buffer { buffer, len } => Some(port.endpoint()?.received(*buffer, *len)),
            Self::Copy(bytes) => Some(bytes),
        }
    }
}

impl Rdm {
    /// With no `choice`, it makes one among NICs when it first needs to.
    pub fn new(wishes: Wishes, choice: Option<Choice>, settings: &Settings) -> Result<Self> {
        let is_hardware = choice.as_ref().is_none_or(|it| it.candidate.is_hardware());
        let sizes = choice.as_ref().map_or(Sizes::NIC, |it| Sizes::of(&it.candidate));
        let timeouts = Timeouts::of(settings);
        let peers = settings.job.as_ref().and_then(|job| job.size).unwrap_or(2);
        Ok(Self {
            capabilities: Capabilities {
                family: Family::Ofi,
                reaches_gpu: false,
                eager_limit: sizes.eager_limit.min(settings.max_read),
                polls_by_system_call: !is_hardware,
                ..Capabilities::NIC
            },
            is_hardware,
            timeouts,
            origin: Origin::here(),
            shared: Shared::new(
                Port::new(wishes, peers, settings.transport_timeout().max(LAST_CLOSE), choice),
                Alarms::new(timeouts.tick())?,
                settings.max_read,
            ),
            wires: Wires::default(),
            overtaker: None,
            delivered: None,
            completions_since_chores: 0,
        })
    }

    fn start(&mut self) -> Result<()> {
        if self.shared.port.start()? {
            self.watch_endpoint();
        }
        Ok(())
    }

    /// If the kernel refuses, naps have to do.
    fn watch_endpoint(&mut self) {
        let Some(endpoint) = self.shared.port.endpoint_mut() else { return };
        if endpoint.wait_fd().is_some_and(|fd| self.shared.alarms.watch(fd).is_err()) {
            endpoint.forget_wait_fd();
        }
    }

    #[inline]
    fn with<T: Default>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Wire, &mut Shared) -> Result<T>,
    ) -> T {
        let index = self.wires.index_of(peer);
        index.map_or_else(T::default, |index| self.wires.with(index, &mut self.shared, action))
    }

    fn end(&mut self, peer: Rank, end: End) {
        if let Some(index) = self.wires.index_of(peer) {
            self.wires.end(index, &mut self.shared, end);
        }
    }

    /// Gives a frame to its wire, and delivers it if it is the caller's next message.
    #[inline]
    fn receive(&mut self, source: Source, message: &mut MessageBuffer) -> Option<Event> {
        let Shared { port, events, counters, .. } = &mut self.shared;
        let bytes = source.bytes(port)?;
        let Some(wire) = Frame::addressee(bytes).and_then(|id| self.wires.addressed(id)) else {
            counters.refused += 1;
            return None;
        };
        let peer = wire.peer();
        let index = wire.id().index as usize;
        let deliver = |Frame { body, payload, .. }: Frame<'_>| {
            message[..body.len()].copy_from_slice(body);
            (Event::Message { peer, len: body.len() }, payload.len())
        };
        match wire.receive(events, bytes).map(|it| it.map(deliver)) {
            Ok(delivery) => {
                self.overtaker = wire.take_early();
                self.wires.with(index, &mut self.shared, Wire::advance);
                let (event, payload_len) = delivery?;
                self.delivered = Some((source, payload_len));
                Some(event)
            }
            Err(error) => {
                self.wires.end_at_once(index, &mut self.shared, error);
                None
            }
        }
    }

    #[inline]
    fn next_completion(&mut self) -> Option<Completion> {
        match self.shared.port.endpoint_mut()?.poll() {
            Ok(completion) => completion,
            Err(error) => {
                self.wires.with_each(&mut self.shared, |_, _| Err(error.clone()));
                self.shared.port.drain();
                None
            }
        }
    }
}

impl Provider for Rdm {
    fn transport(&self) -> Transport {
        Transport::Ofi
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn open_devices(&mut self) {
        // The next call that needs the endpoint tries again, and reports the error.
        let _ = self.start();
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.is_hardware.then(|| self.shared.port.registrar())
    }

    fn has_rdma_device(&self) -> bool {
        self.is_hardware
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        self.start()?;
        self.disconnect(peer);
        // Each time that a peer moves it leaves an address here, which only a new endpoint is rid of.
        let port = &mut self.shared.port;
        if port.is_closed() || has_many_stale_targets(port, &self.wires) {
            port.drain();
        }
        self.shared.alarms.wake_now();
        self.wires.open(&self.shared, peer, proofs)
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        let index = self.wires.index_of(peer).ok_or_else(ended)?;
        self.wires.get(index).connect(&mut self.shared, address)
    }

    fn greet(&mut self, peer: Rank) {
        self.with(peer, |wire, shared| {
            wire.greet();
            wire.advance(shared)
        });
    }

    fn handle_signal(&mut self, peer: Rank, bytes: &[u8]) {
        self.with(peer, |wire, shared| {
            wire.handle_signal(bytes)?;
            wire.advance(shared)
        });
        if has_many_stale_targets(&self.shared.port, &self.wires) {
            self.shared.port.drain();
        }
        self.shared.alarms.wake_now();
    }

    fn nics(&self, _peer: Rank) -> Vec<String> {
        Vec::from_iter(self.shared.port.choice().map(|it| it.candidate.device().into()))
    }

    fn describe(&self, _peer: Rank) -> Vec<String> {
        Vec::from_iter(self.shared.port.choice().map(Choice::describe))
    }

    fn disconnect(&mut self, peer: Rank) {
        // It may be waiting for these before it exits.
        self.with(peer, Wire::exchange_acks);
        self.end(peer, End::Disconnected(ended()));
    }

    fn cut(&mut self, peer: Rank) {
        self.end(peer, End::Broken(error!(Unavailable, "the wire was cut")));
    }

    fn revoke(&mut self, peer: Rank) {
        self.wires.revoke(&mut self.shared, peer);
    }

    fn hang_up(&mut self, peer: Rank) {
        self.end(peer, End::Failed(error!(Unavailable, "it has gone")));
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.start()?;
        self.shared.port.register(region)
    }

    fn deregister(&mut self, region: u64) {
        if self.shared.port.deregister(region) {
            self.wires.with_each(&mut self.shared, |wire, shared| {
                wire.retire(region);
                wire.advance(shared)
            });
        }
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        self.shared.port.keys(region).ok_or_else(|| not_registered(region))?;
        Ok(self.with(peer, |wire, shared| wire.expose(shared, region)))
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        self.send_with_payload(peer, message, Payload::default())
    }

    #[inline]
    fn send_with_payload(&mut self, peer: Rank, message: &[u8], payload: Payload<'_>) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        let fits = message.len() <= MAX_WITH_PAYLOAD
            && payload.bytes.len() <= self.capabilities.eager_limit;
        let payload = if fits { payload } else { Payload::default() };
        self.with(peer, |wire, shared| wire.send(shared, message, payload))
    }

    fn eager_payload(&self) -> &[u8] {
        let Some((source, len)) = &self.delivered else { return &[] };
        source.bytes(&self.shared.port).map_or(&[], |frame| &frame[frame.len() - len..])
    }

    fn begin_close(&mut self) {
        self.shared.is_closing = true;
        self.wires.with_each(&mut self.shared, Wire::exchange_acks);
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        let is_break =
            |it: &Event| matches!(it, Event::Broken { peer: other, .. } if *other == peer);
        self.wires
            .present(peer)
            .map_or_else(|| !self.shared.events.iter().any(is_break), Wire::is_flushed)
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        let Some(index) = self.wires.index_of(peer) else { return Err(read) };
        let wire = self.wires.get(index);
        if !wire.has_room_to_read() {
            return Err(read);
        }
        wire.queue_read(&mut self.shared, read);
        self.wires.with(index, &mut self.shared, Wire::advance);
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        self.delivered = None;
        if let Some(event) = self.shared.events.pop_front() {
            return Some(event);
        }
        if let Some(bytes) = self.overtaker.take() {
            return self.receive(Source::Copy(bytes), message).or(Some(Event::Busy));
        }
        let is_overdue = self.completions_since_chores >= MAX_COMPLETIONS_BEFORE_CHORES;
        let Some(completion) = (!is_overdue).then(|| self.next_completion()).flatten() else {
            self.completions_since_chores = 0;
            if self.wires.has_chores(&self.shared) {
                self.wires.do_chores(&mut self.shared);
            }
            return self.shared.events.pop_front().or(is_overdue.then_some(Event::Busy));
        };
        self.completions_since_chores += usize::from(self.wires.has_chores(&self.shared));
        self.shared.alarms.note_work();
        match completion {
            Completion::Received { buffer, len } => {
                if let Some(event) = self.receive(Source::Buffer { buffer, len }, message) {
                    return Some(event);
                }
            }
            Completion::Ended { wire, piece, result } => {
                self.wires.with(wire, &mut self.shared, |wire, shared| {
                    wire.handle_completion(shared, piece, result);
                    Ok(())
                });
                // The room goes to the wire that has waited longest, so that busy ones starve none.
                if let Some(waiting) = self.shared.refused.pop_front() {
                    self.wires.with(waiting, &mut self.shared, Wire::retry);
                }
                self.wires.with(wire, &mut self.shared, Wire::advance);
            }
            Completion::Stray => self.shared.counters.refused += 1,
        }
        self.shared.events.pop_front().or(Some(Event::Busy))
    }

    fn arm(&mut self) {
        let Shared { port, alarms, refused, counters, .. } = &mut self.shared;
        let Some(endpoint) = port.endpoint() else { return };
        counters.refused += endpoint.discard_errors();
        let fd = endpoint.wait_fd();
        let has_wires = self.wires.len() > 0;
        if !endpoint.try_wait() || fd.is_some_and(Alarms::is_readable) {
            alarms.wake_now();
        } else if !refused.is_empty() || (fd.is_none() && (has_wires || endpoint.is_busy())) {
            alarms.wake_soon(BUSY_NAP);
        } else if self.is_hardware && has_wires {
            alarms.wake_soon(if endpoint.is_busy() { BUSY_NAP } else { IDLE_NAP });
        }
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.shared.alarms.wake_fd())
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.shared.alarms.control_fd())
    }

    fn handle_control(&mut self) {
        if let Some(outcome) = self.shared.port.adopt() {
            if matches!(outcome, Outcome::Replaced) {
                self.watch_endpoint();
            }
            self.wires.handle_replacement(&mut self.shared, outcome);
        }
        if self.shared.alarms.take_tick() {
            let endpoint = self.shared.port.endpoint();
            self.shared.counters.refused += endpoint.map_or(0, |it| it.discard_errors());
            self.wires.tick(&mut self.shared, self.timeouts);
            if self.wires.has_chores(&self.shared) {
                self.shared.alarms.wake_now();
            }
        }
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { sends, credit_sends, reads, refused, replacements } = self.shared.counters;
        vec![
            ("sends", sends),
            ("credit_sends", credit_sends),
            ("reads", reads),
            ("refused", refused),
            ("replacements", replacements),
        ]
    }
}

/// The limit grows with the wires, so that replacements for this cause cannot feed each other.
fn has_many_stale_targets(port: &Port, wires: &Wires) -> bool {
    port.endpoint().is_some_and(|it| it.targets() > 8 * wires.len() + 256)
}

impl Drop for Rdm {
    /// Closes the endpoint before any destination that it writes to is freed.
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        self.wires.with_each(&mut self.shared, Wire::exchange_acks);
        if self.shared.port.close().is_err() {
            self.wires.abandon();
        }
    }
}

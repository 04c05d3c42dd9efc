//! A provider with no sockets, for simulating the layers above from a seed.
//!
//! It is as awkward as the interface allows: queues are tiny, events are late, reads land a piece
//! at a time and finish out of order, and a failed read overwrites its destination with garbage.
//! Wires that can break do so with messages in flight, and their ends notice at different times.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use fastrand::Rng;
use tensorlane_base::{Rank, Result, Transport, ensure, error};
use tensorlane_os::Mapping;
use tensorlane_tensor::{Buffer, BufferMut, SharedBytes};

use crate::shm::window::Window;
use crate::{
    Capabilities, Event, Family, Journal, JournalEntry, MessageBuffer, Payload, Pinned, Proofs,
    Provider, Read, Region, Registrar, Remains, Span,
};

/// The wires between simulated ranks.
#[derive(Clone)]
pub struct Network(Arc<Mutex<Wires>>);

struct Wires {
    rng: Rng,
    depth: usize,
    is_short_of_memory: bool,
    /// No wire works, and none can be made.
    is_down: bool,
    last_id: u64,
    /// By (owner, other end).
    ends: BTreeMap<(Rank, Rank), End>,
}

#[derive(Default)]
struct End {
    /// They tell a pair's wires apart.
    id: u64,
    far_id: u64,
    /// Nothing more comes or goes, and it ends when what has arrived is delivered.
    is_severed: bool,
    sent: u64,
    received: u64,
    journal: Journal,
    /// Messages on their way here with their eager payloads, and how many at the front have
    /// arrived.
    incoming: VecDeque<(Vec<u8>, Vec<u8>)>,
    arrived: usize,
    windows: BTreeMap<u64, Arc<Window>>,
    /// Held while this end is open, and by each of its windows.
    open: Option<Arc<()>>,
    /// Dead once `open` and every window have been dropped. The other end then reports `Revoked`.
    access: Weak<()>,
    connected: bool,
    hung_up: bool,
}

/// What a simulated transport is like.
#[derive(Clone, Copy)]
pub struct Traits {
    /// What it can do. It sends only some of the eager payloads that it could.
    pub capabilities: Capabilities,
    /// Whether it reaches any peer.
    pub reachable: bool,
}

/// Takes the place of a NIC's registrar.
struct SlowRegistrar;

impl Registrar for SlowRegistrar {
    fn pin(&self, region: &Arc<Region>) -> Pinned {
        Box::new(region.clone())
    }
}

impl Network {
    /// Wires whose depth and timing come from `seed`.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(Wires {
            depth: rng.usize(1..8),
            is_short_of_memory: false,
            is_down: false,
            last_id: 0,
            rng,
            ends: BTreeMap::new(),
        })))
    }

    /// From now on a read may fail as `ResourceExhausted`.
    pub fn run_short_of_memory(&self) {
        self.lock().is_short_of_memory = true;
    }

    /// Breaks the wire between two ranks, in a way that only the first is sure to notice.
    pub fn reset(&self, rank: Rank, other: Rank) {
        let mut wires = self.lock();
        if wires.end(rank, other).connected {
            wires.sever(rank, other);
        }
    }

    /// Begins an outage, which breaks every wire, or ends one.
    pub fn set_down(&self, is_down: bool) {
        self.lock().is_down = is_down;
        let pairs = Vec::from_iter(self.lock().ends.keys().copied());
        pairs.into_iter().filter(|_| is_down).for_each(|(rank, other)| self.reset(rank, other));
    }

    /// How many ends of wires are open.
    pub fn open_ends(&self) -> usize {
        self.lock().ends.values().filter(|end| end.open.is_some()).count()
    }

    /// A rank's provider. Dropping it is that rank's death.
    pub fn provider(&self, rank: Rank, traits: Traits) -> Box<dyn Provider> {
        Box::new(Sim {
            network: self.clone(),
            rank,
            traits,
            regions: BTreeMap::new(),
            reads: Vec::new(),
            events: VecDeque::new(),
            peeked: Vec::new(),
            eager_payload: Vec::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Wires> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Wires {
    fn end(&mut self, owner: Rank, other: Rank) -> &mut End {
        self.ends.entry((owner, other)).or_default()
    }

    /// Whether the other end is still the one that `owner` connected to.
    fn is_joined(&mut self, owner: Rank, other: Rank, can_break: bool) -> bool {
        let far_id = self.end(owner, other).far_id;
        let far = self.end(other, owner);
        far.access.strong_count() > 0 && (!can_break || (far.id == far_id && !far.is_severed))
    }

    /// Whether what `owner` sends now can arrive.
    fn carries(&mut self, owner: Rank, other: Rank, can_break: bool) -> bool {
        self.is_joined(owner, other, can_break)
            && self.end(other, owner).open.is_some()
            && !self.end(owner, other).is_severed
    }

    fn sever(&mut self, owner: Rank, other: Rank) {
        let end = self.end(owner, other);
        end.is_severed = end.open.is_some();
        end.incoming.truncate(end.arrived);
        self.lose_in_flight(owner, other);
    }

    /// What `owner` has sent and has not arrived yet is lost, as on a network.
    fn lose_in_flight(&mut self, owner: Rank, other: Rank) {
        let id = self.end(owner, other).id;
        let far = self.end(other, owner);
        if far.far_id == id {
            far.incoming.truncate(far.arrived);
        }
    }

    fn window(&mut self, owner: Rank, other: Rank, span: Span) -> Result<Arc<Window>> {
        let window = self.end(owner, other).windows.get(&span.region).cloned();
        window.ok_or_else(|| error!(Unavailable, "region {} cannot be read", span.region))
    }

    fn close(&mut self, owner: Rank, other: Rank) {
        let end = self.end(owner, other);
        end.open = None;
        end.arrived = 0;
        end.windows.clear();
        end.incoming.clear();
        self.lose_in_flight(owner, other);
    }
}

struct Sim {
    network: Network,
    rank: Rank,
    traits: Traits,
    regions: BTreeMap<u64, Arc<Region>>,
    /// Each with its peer, and with its segments shrinking as they land.
    reads: Vec<(Rank, Read)>,
    events: VecDeque<Event>,
    peeked: Vec<u8>,
    eager_payload: Vec<u8>,
}

impl Sim {
    fn advance_read(&mut self, wires: &mut Wires) -> Event {
        let index = wires.rng.usize(..self.reads.len());
        let (peer, read) = &mut self.reads[index];
        let can_break = self.traits.capabilities.can_break;
        if can_break
            && wires.end(self.rank, *peer).open.is_some()
            && !wires.carries(self.rank, *peer, true)
        {
            wires.sever(self.rank, *peer);
            return Event::Busy;
        }
        let result = match read.segments.last_mut() {
            None => Ok(()),
            Some(_) if wires.is_short_of_memory && wires.rng.u8(..64) == 0 => {
                Err(error!(ResourceExhausted, "the peer's region cannot be mapped"))
            }
            Some(segment) => {
                let len = wires.rng.usize(segment.from.len.min(1)..=segment.from.len);
                let piece = Span { len, ..segment.from };
                let landed = wires.window(self.rank, *peer, piece).and_then(|window| {
                    window.get(piece)?.copy_to(&mut read.into[segment.at..][..len]);
                    Ok(())
                });
                segment.at += len;
                segment.from.offset = piece.offset + len;
                segment.from.len -= len;
                read.segments.retain(|segment| segment.from.len > 0);
                if landed.is_ok() {
                    return Event::Busy;
                }
                read.into.fill(0xee);
                landed
            }
        };
        self.reads.swap_remove(index).1.end(result)
    }

    fn poll_end(&mut self, wires: &mut Wires, peer: Rank, message: &mut [u8]) -> Option<Event> {
        let can_break = self.traits.capabilities.can_break;
        let gone = !wires.is_joined(self.rank, peer, can_break);
        // An idle queue pair does not notice that the other has gone.
        let notices = !can_break || wires.rng.u8(..16) == 0;
        let end = wires.end(self.rank, peer);
        if end.arrived > 0 && end.connected {
            end.arrived -= 1;
            end.received += 1;
            let (bytes, payload) = end.incoming.pop_front()?;
            self.eager_payload = payload;
            message[..bytes.len()].copy_from_slice(&bytes);
            Some(Event::Message { peer, len: bytes.len() })
        } else if end.open.is_none() {
            let is_revoked = (gone || can_break) && std::mem::take(&mut end.connected);
            is_revoked.then_some(Event::Revoked { peer })
        } else if end.hung_up {
            wires.close(self.rank, peer);
            Some(Event::Failed { peer, error: error!(Unavailable, "it has gone") })
        } else if !(end.is_severed || (end.connected && gone && notices)) {
            None
        } else if can_break {
            Some(self.break_wire(wires, peer))
        } else {
            wires.close(self.rank, peer);
            Some(Event::Failed { peer, error: error!(Unavailable, "it has gone") })
        }
    }

    fn break_wire(&mut self, wires: &mut Wires, peer: Rank) -> Event {
        wires.close(self.rank, peer);
        let end = wires.end(self.rank, peer);
        self.events.extend(std::mem::take(&mut end.connected).then_some(Event::Revoked { peer }));
        let remains = Remains {
            sent: end.sent,
            received: end.received,
            journal: std::mem::take(&mut end.journal),
            reads: self.reads.extract_if(.., |it| it.0 == peer).map(|it| it.1).collect(),
        };
        Event::Broken { peer, error: error!(Unavailable, "it broke"), remains: Box::new(remains) }
    }
}

impl Provider for Sim {
    fn transport(&self) -> Transport {
        match self.traits.capabilities.family {
            Family::Shm => Transport::Shm,
            Family::Rdma => Transport::Verbs,
            Family::Ofi => Transport::Ofi,
            Family::Tcp => Transport::Tcp,
        }
    }

    fn capabilities(&self) -> Capabilities {
        self.traits.capabilities
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        (self.traits.capabilities.family == Family::Rdma).then(|| Arc::new(SlowRegistrar) as _)
    }

    fn open(&mut self, peer: Rank, _: Proofs) -> Result<Vec<u8>> {
        let mut wires = self.network.lock();
        wires.last_id += 1;
        let id = wires.last_id;
        let end = wires.end(self.rank, peer);
        assert!(end.open.is_none(), "the last wire has not ended");
        let open = Arc::new(());
        *end = End { id, access: Arc::downgrade(&open), open: Some(open), ..End::default() };
        Ok(id.to_le_bytes().into())
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        // As on shm, only the lower rank finds out.
        let reachable = self.traits.reachable;
        ensure!(reachable || peer < self.rank, FailedPrecondition, "it is out of reach");
        let mut wires = self.network.lock();
        let is_down = wires.is_down;
        ensure!(!is_down || wires.rng.bool(), Unavailable, "the network is down");
        let end = wires.end(self.rank, peer);
        end.far_id = u64::from_le_bytes(address.try_into().unwrap_or_default());
        end.is_severed |= is_down;
        if reachable && !is_down && end.open.is_some() {
            end.connected = true;
            self.events.push_back(Event::Connected { peer });
        }
        Ok(())
    }

    fn has_rdma_device(&self) -> bool {
        self.traits.capabilities.family == Family::Rdma
    }

    fn cut(&mut self, peer: Rank) {
        self.network.lock().sever(self.rank, peer);
    }

    fn disconnect(&mut self, peer: Rank) {
        self.network.lock().close(self.rank, peer);
    }

    fn hang_up(&mut self, peer: Rank) {
        self.network.lock().end(self.rank, peer).hung_up = true;
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.regions.insert(region.id(), region.clone());
        Ok(())
    }

    fn deregister(&mut self, region: u64) {
        self.regions.remove(&region);
        self.network.lock().ends.values_mut().for_each(|end| drop(end.windows.remove(&region)));
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        let mut wires = self.network.lock();
        let room = wires.rng.bool();
        let is_joined = wires.carries(self.rank, peer, self.traits.capabilities.can_break);
        let end = wires.end(peer, self.rank);
        if room
            && is_joined
            && let Some(access) = end.open.clone()
        {
            let mapping = Mapping::of_peer(self.regions[&region].shared().expect("it is a chunk"))?;
            end.windows.insert(region, Arc::new(Window::new(mapping, access)));
        }
        Ok(room)
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        self.send_with_payload(peer, message, Payload::default())
    }

    fn eager_payload(&self) -> &[u8] {
        &self.eager_payload
    }

    fn send_with_payload(&mut self, peer: Rank, message: &[u8], payload: Payload<'_>) -> bool {
        let Capabilities { eager_limit, can_break, .. } = self.traits.capabilities;
        let fits = payload.bytes.len() <= eager_limit;
        assert!(fits || !payload.is_needed, "a payload that is needed is too long");
        let mut wires = self.network.lock();
        let depth = wires.depth;
        let is_carried = wires.carries(self.rank, peer, can_break);
        let far = wires.end(peer, self.rank);
        let in_flight = far.incoming.len();
        // A wire that has broken swallows a few messages before that shows.
        let room = if is_carried { in_flight < depth } else { can_break && wires.rng.bool() };
        let end = wires.end(self.rank, peer);
        if !room || end.open.is_none() {
            return false;
        }
        if is_carried {
            end.journal.acknowledge(end.journal.len().saturating_sub(in_flight + 2));
        }
        end.sent += 1;
        end.is_severed |= !is_carried;
        end.journal.push(JournalEntry { is_message: true, body: message, payload: payload.kept() });
        if is_carried {
            let payload = if fits { payload.bytes.into() } else { Vec::new() };
            wires.end(peer, self.rank).incoming.push_back((message.into(), payload));
        }
        true
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        let mut wires = self.network.lock();
        let can_break = self.traits.capabilities.can_break;
        let is_carried = !can_break || wires.carries(self.rank, peer, can_break);
        let end = wires.end(peer, self.rank);
        is_carried && end.arrived == end.incoming.len()
    }

    fn destination(&mut self, _: Rank, token: usize) -> Option<&mut BufferMut> {
        let is_written_by_poll = self.traits.capabilities.reads_into_unregistered;
        let mut reads = self.reads.iter_mut().map(|it| &mut it.1).filter(|_| is_written_by_poll);
        reads.find(|read| read.token == token).map(|read| &mut read.into)
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        let registered = read.into.place().is_some_and(|at| self.regions.contains_key(&at.region));
        let may_be_unregistered = self.traits.capabilities.reads_into_unregistered;
        assert!(registered || may_be_unregistered, "a read's destination must be registered");
        let mut wires = self.network.lock();
        let is_gone =
            self.traits.capabilities.can_break && wires.end(self.rank, peer).open.is_none();
        if is_gone || self.reads.iter().filter(|read| read.0 == peer).count() >= wires.depth {
            return Err(read);
        }
        self.reads.push((peer, read));
        Ok(())
    }

    #[allow(unsafe_code)]
    unsafe fn view(&mut self, peer: Rank, span: Span) -> Option<Result<Buffer>> {
        let window = self
            .traits
            .capabilities
            .maps_peer_memory
            .then(|| self.network.lock().window(self.rank, peer, span))?;
        // SAFETY: the caller's promise is passed on.
        Some(window.and_then(|window| unsafe { window.view(span) }))
    }

    fn peek(&mut self, peer: Rank, span: Span) -> Option<SharedBytes<'_>> {
        let window = self
            .traits
            .capabilities
            .maps_peer_memory
            .then(|| self.network.lock().window(self.rank, peer, span))?;
        self.peeked.clear();
        window.ok()?.get(span).ok()?.append_to(&mut self.peeked);
        Some((&self.peeked).into())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        let network = self.network.clone();
        let wires = &mut *network.lock();
        self.eager_payload.clear();
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        let mut peers = Vec::new();
        for (&(_, peer), end) in wires.ends.range_mut((self.rank, 0)..(self.rank + 1, 0)) {
            end.arrived = wires.rng.usize(end.arrived..=end.incoming.len());
            peers.push(peer);
        }
        wires.rng.shuffle(&mut peers);
        if self.reads.is_empty() || wires.rng.bool() {
            let event = peers.into_iter().find_map(|peer| self.poll_end(wires, peer, message));
            if event.is_some() || self.reads.is_empty() {
                return event;
            }
        }
        Some(self.advance_read(wires))
    }

    fn arm(&mut self) {}

    fn wake_fd(&self) -> Option<RawFd> {
        None
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        let mut wires = self.network.lock();
        let ours = wires.ends.keys().filter(|(owner, _)| *owner == self.rank).copied();
        for (owner, other) in ours.collect::<Vec<_>>() {
            wires.close(owner, other);
            wires.end(owner, other).connected = false;
        }
    }
}

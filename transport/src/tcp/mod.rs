//! The provider for any network. A read is a request that the owner answers straight from its region.
//!
//! A connection is two streams. Messages, requests and small answers go on the quick one, in frames.
//! Large answers go on the bulk one, bare, from the region into the destination, so nothing small
//! ever waits behind them. The kernel copies during each call, so closing the sockets is the fence.

mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod link;
mod listener;
mod reads;
mod setup;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Error, ErrorKind, Rank, Result, Settings, Transport, error};
use tensorlane_os::{Private, Timer};
use tensorlane_tensor::BufferMut;

#[cfg(feature = "fuzz")]
pub use self::frame::check as check_frames;
use self::frame::{Frame, SMALL, WAYS, Way};
use self::link::{Link, Turn};
use self::listener::{BOTH, CALLS, Listener};
use self::setup::Setup;
use self::stream::Stream;
use crate::provider::{ended, not_registered};
use crate::{Capabilities, Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Region};

/// The most requests that wait for an answer on one stream.
const DEPTH: usize = 256;
/// The most bytes, and pieces, that one call moves on the bulk stream.
const SLICE: usize = 1 << 20;
const GATHER: usize = 64;
/// While there is work in hand or expected, epoll is asked for more on one poll in this many.
const POLLS_PER_LOOK: u32 = 8;
/// The peer that was last dealt with is expected to answer for this many polls. Trying its socket
/// saves the call to epoll, which is a third of a small message's time.
const EXPECTANT_POLLS: u32 = 128;
/// With nothing expected, epoll is asked this seldom, so that peers on `shm` are not slowed.
const IDLE_LOOKS: Duration = Duration::from_micros(4);
/// No event says that the last bytes have been acknowledged, so closing looks this often.
const FLUSH_CHECK: Duration = Duration::from_millis(1);

const TICK: Token = Token(usize::MAX);
const NUDGE: Token = Token(usize::MAX - 1);

/// The TCP provider.
pub struct Tcp {
    rank: Rank,
    addresses: Addresses,
    ports: Ports,
    listener: Option<Listener>,
    patience: Duration,
    poll: Private<Poll>,
    news: Events,
    ticker: Timer,
    nudger: Timer,
    connections: HashMap<Rank, Connection>,
    /// The peers that may have work, in turn.
    ready: VecDeque<Rank>,
    polls: u32,
    /// Whom to expect, and for how many more polls.
    expected: (Rank, u32),
    /// When epoll last had nothing, unless the next poll must ask it.
    idle_at: Option<Instant>,
    /// Whose message the last poll gave.
    last_heard: Option<Rank>,
    closing: bool,
    common: Common,
}

enum Connection {
    Meeting(Box<Setup>),
    Made(Box<Link>),
}

/// What the connections share.
struct Common {
    max_read: usize,
    regions: HashMap<u64, Arc<Region>>,
    events: VecDeque<Event>,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    sends: u64,
    enclosures: u64,
    reads: u64,
    refused: u64,
}

fn token(peer: Rank, way: Way) -> Token {
    Token(2 * peer + way as usize)
}

impl Tcp {
    /// The provider of `rank`, which its peers reach at `addresses`.
    pub fn new(rank: Rank, addresses: impl Into<Addresses>, settings: &Settings) -> Result<Self> {
        let poll = Private::open(Poll::new)?;
        let ticker = Timer::new()?;
        let nudger = Timer::new()?;
        for (timer, token) in [(&ticker, TICK), (&nudger, NUDGE)] {
            poll.registry().register(
                &mut SourceFd(&timer.as_raw_fd()),
                token,
                Interest::READABLE,
            )?;
        }
        let (regions, events, counters) = Default::default();
        Ok(Self {
            rank,
            addresses: addresses.into(),
            ports: settings.ports,
            listener: None,
            patience: settings.patience(),
            poll,
            news: Events::with_capacity(64),
            ticker,
            nudger,
            connections: HashMap::default(),
            ready: VecDeque::new(),
            polls: 0,
            expected: (0, 0),
            idle_at: None,
            last_heard: None,
            closing: false,
            common: Common { max_read: settings.max_read, regions, events, counters },
        })
    }

    #[inline]
    fn link(&self, peer: Rank) -> Option<&Link> {
        if let Connection::Made(link) = self.connections.get(&peer)? { Some(link) } else { None }
    }

    /// Applies `action` to the link to `peer`, and has `poll` finish it off if it ends.
    #[inline]
    fn with<T>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Link, &mut Common) -> T,
    ) -> Option<T> {
        let Connection::Made(link) = self.connections.get_mut(&peer)? else { return None };
        let outcome = action(link, &mut self.common);
        self.expected = (peer, EXPECTANT_POLLS);
        if link.is_ending() {
            schedule(&mut self.ready, peer);
        }
        Some(outcome)
    }

    fn tick(&self) -> Duration {
        (self.patience / 8).min(Duration::from_secs(1))
    }

    /// Has the next turn try the socket on which something is likeliest to come, if there is one.
    #[inline]
    fn try_expected(&mut self) -> bool {
        let (peer, left @ 1..) = &mut self.expected else { return false };
        *left -= 1;
        let Some(Connection::Made(link)) = self.connections.get_mut(peer) else { return false };
        let stream = if link.reads.awaits_bulk() { &mut link.bulk } else { &mut link.quick };
        stream.expect_bytes();
        self.ready.push_back(*peer);
        true
    }

    /// Finds out which sockets have something for us, and says whether there may be more.
    #[inline]
    fn look(&mut self) -> bool {
        // The only error that a valid epoll can give is an interruption.
        let _ = self.poll.poll(&mut self.news, Some(Duration::ZERO));
        let mut has_ticked = false;
        let mut has_calls = false;
        for event in &self.news {
            has_ticked |= event.token() == TICK;
            has_calls |= event.token() == CALLS;
            let peer = event.token().0 / 2;
            let way = WAYS[event.token().0 % 2];
            match (self.connections.get_mut(&peer), way) {
                (None, _) => continue,
                (Some(Connection::Meeting(_)), _) => {}
                (Some(Connection::Made(link)), Way::Quick) => link.quick.handle_event(event),
                (Some(Connection::Made(link)), Way::Bulk) => link.bulk.handle_event(event),
            }
            schedule(&mut self.ready, peer);
        }
        if has_calls {
            self.take_calls();
        }
        if has_ticked {
            self.handle_tick();
        }
        self.news.iter().count() == self.news.capacity()
    }

    /// The peers that are yet to call our listener.
    fn expected_callers(&self) -> impl Iterator<Item = Rank> {
        let is_expected =
            |it: &Connection| matches!(it, Connection::Meeting(it) if it.expects_call());
        self.connections.iter().filter(move |it| is_expected(it.1)).map(|it| *it.0)
    }

    /// Hands each caller to the connection whose proof it shows.
    #[cold]
    fn take_calls(&mut self) {
        let expected = self.expected_callers().count();
        let Some(listener) = &mut self.listener else { return };
        let admit = |call, way, proof: &[u8]| {
            let callee =
                self.connections.iter_mut().find_map(|(&peer, connection)| match connection {
                    Connection::Meeting(setup) if setup.is_from_peer(proof) => Some((peer, setup)),
                    _ => None,
                });
            callee.is_some_and(|(peer, setup)| {
                schedule(&mut self.ready, peer);
                setup.admit(call, way)
            })
        };
        let refused = &mut self.common.counters.refused;
        if let Err(error) = listener.attend(self.poll.registry(), expected, refused, admit) {
            for peer in Vec::from_iter(self.expected_callers()) {
                self.end(peer, Some(error.clone()));
            }
        }
        self.close_idle_listener();
    }

    fn close_idle_listener(&mut self) {
        if self.listener.is_some() && self.expected_callers().next().is_none() {
            self.listener = None;
        }
    }

    #[cold]
    fn handle_tick(&mut self) {
        let tick = self.tick();
        let patience = self.patience;
        let stuck = self.connections.iter_mut().filter_map(|(&peer, connection)| {
            let checked = match connection {
                Connection::Meeting(setup) => setup.handle_tick(tick, patience),
                Connection::Made(link) => link.handle_tick(tick, patience),
            };
            checked.err().map(|error| (peer, error))
        });
        for (peer, error) in stuck.collect::<Vec<_>>() {
            self.fail(peer, error);
        }
        if !self.connections.is_empty() {
            self.ticker.set(tick);
        }
    }

    /// Gives the next connection that has work one turn.
    #[inline]
    fn serve(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        while let Some(peer) = self.ready.pop_front() {
            let turn = match self.connections.get_mut(&peer) {
                None => continue,
                Some(Connection::Made(link)) => link.turn(&mut self.common, message),
                Some(Connection::Meeting(_)) => self.meet(peer),
            };
            match turn {
                Ok(Turn::Idle) => continue,
                Ok(Turn::Busy) => self.ready.push_back(peer),
                Ok(Turn::Message(len)) => {
                    self.ready.push_back(peer);
                    self.last_heard = Some(peer);
                    self.expected = (peer, EXPECTANT_POLLS);
                    return Some(Event::Message { peer, len });
                }
                Err(error) => {
                    let is_refused = error.kind() == ErrorKind::Internal
                        || self.link(peer).is_some_and(Link::is_mid_frame);
                    self.common.counters.refused += u64::from(is_refused);
                    self.end(peer, Some(error));
                }
            }
            self.expected = (peer, EXPECTANT_POLLS);
            return self.common.events.pop_front().or(Some(Event::Busy));
        }
        self.common.events.pop_front()
    }

    #[cold]
    fn meet(&mut self, peer: Rank) -> Result<Turn> {
        let registry = self.poll.registry();
        let Some(Connection::Meeting(setup)) = self.connections.get_mut(&peer) else {
            return Ok(Turn::Idle);
        };
        let Some(mut sockets) = setup.advance()? else {
            return Ok(Turn::Idle);
        };
        for (socket, way) in sockets.iter_mut().zip(WAYS) {
            registry.reregister(&mut **socket, token(peer, way), BOTH)?;
        }
        let link = Link::new(sockets.map(Stream::new));
        self.connections.insert(peer, Connection::Made(Box::new(link)));
        self.common.events.push_back(Event::Connected { peer });
        Ok(Turn::Busy)
    }

    /// Ends a connection after the messages that have arrived.
    fn fail(&mut self, peer: Rank, error: Error) {
        if self.with(peer, |link, _| link.hang_up(error.clone())).is_none() {
            self.end(peer, Some(error));
        }
    }

    /// Ends a connection now. With no error, the caller asked for this.
    #[cold]
    fn end(&mut self, peer: Rank, error: Option<Error>) {
        let Some(connection) = self.connections.remove(&peer) else { return };
        self.close_idle_listener();
        let events = &mut self.common.events;
        events.extend(error.clone().map(|error| Event::Failed { peer, error }));
        if let Connection::Made(link) = connection {
            events.extend(link.reads.fail(&error.unwrap_or_else(ended)));
            events.push_back(Event::Revoked { peer });
        }
    }
}

#[inline]
fn schedule(ready: &mut VecDeque<Rank>, peer: Rank) {
    if !ready.contains(&peer) {
        ready.push_back(peer);
    }
}

impl Provider for Tcp {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::tcp(SMALL.min(self.common.max_read))
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        let listeners = match &self.listener {
            _ if peer < self.rank => Vec::new(),
            Some(listener) => listener.addresses.clone(),
            None => {
                let listener = Listener::open(self.addresses, self.ports, self.poll.registry())?;
                self.listener.insert(listener).addresses.clone()
            }
        };
        let (setup, address) = Setup::open(proofs, self.ports, listeners);
        if self.connections.is_empty() {
            self.ticker.set(self.tick());
        }
        self.connections.insert(peer, Connection::Meeting(Box::new(setup)));
        Ok(address)
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        let Some(Connection::Meeting(setup)) = self.connections.get_mut(&peer) else {
            return Err(error!(Internal, "it sent an address out of turn"));
        };
        schedule(&mut self.ready, peer);
        setup.connect(self.addresses, address, self.poll.registry(), token(peer, Way::Quick))
    }

    fn describe(&self, peer: Rank) -> Vec<String> {
        let ends = |link: &Link| {
            let near = link.quick.socket.local_addr().ok()?;
            let far = link.quick.socket.peer_addr().ok()?;
            Some(format!("from {} to {}", near.ip(), far.ip()))
        };
        self.link(peer).and_then(ends).into_iter().collect()
    }

    fn disconnect(&mut self, peer: Rank) {
        self.end(peer, None);
    }

    fn hang_up(&mut self, peer: Rank) {
        self.fail(peer, error!(Unavailable, "it has gone"));
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.common.regions.insert(region.id(), region.clone());
        Ok(())
    }

    fn deregister(&mut self, region: u64) {
        self.common.regions.remove(&region);
        for connection in self.connections.values_mut() {
            if let Connection::Made(link) = connection {
                link.exposed.remove(&region);
            }
        }
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        self.common.regions.get(&region).ok_or_else(|| not_registered(region))?;
        Ok(self.with(peer, |link, _| link.exposed.insert(region)).is_some())
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        self.send_with_payload(peer, message, &[])
    }

    fn send_with_payload(&mut self, peer: Rank, body: &[u8], bytes: &[u8]) -> bool {
        assert!(body.len() <= MAX_MESSAGE);
        let send = |link: &mut Link, common: &mut Common| {
            let enclosure = if bytes.len() <= SMALL.min(common.max_read) { bytes } else { &[] };
            let sent = link.send(Frame::Message { body, enclosure });
            common.counters.sends += u64::from(sent);
            common.counters.enclosures += u64::from(sent && !enclosure.is_empty());
            sent
        };
        self.with(peer, send).unwrap_or(false)
    }

    fn eager_payload(&self) -> &[u8] {
        self.last_heard.and_then(|peer| self.link(peer)).map_or(&[], Link::eager_payload)
    }

    fn begin_close(&mut self) {
        self.closing = true;
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        self.link(peer).is_none_or(Link::is_flushed)
    }

    fn destination(&mut self, peer: Rank, token: usize) -> Option<&mut BufferMut> {
        let Connection::Made(link) = self.connections.get_mut(&peer)? else { return None };
        link.reads.destination(token)
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        match self.link(peer).map(|link| link.reads.has_room()) {
            None => self.common.events.push_back(read.end(Err(ended()))),
            Some(false) => return Err(read),
            Some(true) => {
                _ = self.with(peer, |link, common| {
                    common.events.extend(link.reads.add(read));
                    link.ask(common);
                });
            }
        }
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        self.last_heard = None;
        self.polls = (self.polls + 1) % POLLS_PER_LOOK;
        if let Some(event) = self.common.events.pop_front() {
            return Some(event);
        }
        if self.polls != 0 {
            if let in_hand @ Some(_) = self.serve(message) {
                return in_hand;
            }
            if self.try_expected() {
                return self.serve(message);
            }
        }
        let is_idle = self.ready.is_empty() && self.expected.1 == 0;
        if is_idle && self.idle_at.is_some_and(|at| at.elapsed() < IDLE_LOOKS) {
            return None;
        }
        let has_more = self.look();
        let event = self.serve(message).or(has_more.then_some(Event::Busy));
        self.idle_at = (is_idle && event.is_none()).then(Instant::now);
        event
    }

    fn arm(&mut self) {
        self.expected.1 = 0;
        self.idle_at = None;
        if self.closing && self.connections.keys().any(|&peer| !self.is_flushed(peer)) {
            self.nudger.set(FLUSH_CHECK);
        }
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.poll.as_raw_fd())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { sends, enclosures, reads, refused } = self.common.counters;
        vec![("sends", sends), ("enclosures", enclosures), ("reads", reads), ("refused", refused)]
    }
}

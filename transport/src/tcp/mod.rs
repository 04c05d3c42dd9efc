//! The provider for any network. A read is a request that the owner answers straight from its
//! region.
//!
//! A connection is two streams. Messages, read requests and small responses go on the control
//! stream, in frames. Large responses go on the bulk stream, unframed, from the region into the
//! destination, so nothing small ever waits behind them. The kernel copies during each call, so
//! closing the sockets revokes the peer's access.

mod control;
mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handshake;
mod link;
mod listener;
mod messages;
mod reads;
mod responses;
mod shared;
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
use tensorlane_tensor::{Buffer, BufferMut};

#[cfg(feature = "fuzz")]
pub use self::frame::check as check_frames;
use self::frame::{SMALL, STREAMS, StreamKind};
use self::handshake::Handshake;
use self::link::{Link, Turn};
use self::listener::{LISTENER, Listener, READ_WRITE};
use self::responses::Loans;
use self::shared::{Counters, Shared};
use self::stream::Stream;
use crate::provider::{ended, not_registered};
use crate::{
    Capabilities, Event, MAX_MESSAGE, MessageBuffer, Payload, Proofs, Provider, Read, Region,
    Remains,
};

/// While some connection has work or is expected to answer, one poll in this many calls epoll.
const POLLS_PER_EPOLL: u32 = 8;
/// The peer that we last sent to or heard from is expected to answer for this many polls. Trying
/// its socket saves the call to epoll, which is a third of a small message's time.
const SPECULATIVE_POLLS: u32 = 128;
/// With nothing expected, epoll is called at most this often, so that peers on `shm` are not
/// slowed.
const IDLE_EPOLL_INTERVAL: Duration = Duration::from_micros(4);
/// No event says that the last bytes have been acknowledged, so a provider that is closing checks
/// this often.
const FLUSH_CHECK: Duration = Duration::from_millis(1);

const TICK: Token = Token(usize::MAX);
const FLUSH: Token = Token(usize::MAX - 1);

/// The TCP provider.
pub struct Tcp {
    rank: Rank,
    /// It has attached to its job, at an address that is not loopback.
    listens_for_all: bool,
    addresses: Addresses,
    ports: Ports,
    listener: Option<Listener>,
    /// How long a peer may leave a handshake or our data unanswered.
    timeout: Duration,
    poll: Private<Poll>,
    epoll_events: Events,
    tick_timer: Timer,
    flush_timer: Timer,
    connections: HashMap<Rank, Connection>,
    /// Those of the peers that have no link at present.
    loans: HashMap<Rank, Loans>,
    /// The peers that may have work, in round-robin order.
    ready: VecDeque<Rank>,
    polls: u32,
    /// The peer that is expected to answer, and for how many more polls.
    expected_peer: Rank,
    expected_polls: u32,
    /// When epoll last reported nothing, or `None` if the next poll must call it.
    idle_at: Option<Instant>,
    /// Whose message the last poll gave.
    last_sender: Option<Rank>,
    closing: bool,
    shared: Shared,
}

enum Connection {
    Connecting(Box<Handshake>),
    Established(Box<Link>),
}

fn token(peer: Rank, kind: StreamKind) -> Token {
    Token(2 * peer + kind as usize)
}

impl Tcp {
    /// The provider of `rank`, which its peers reach at `addresses`.
    pub fn new(rank: Rank, addresses: impl Into<Addresses>, settings: &Settings) -> Result<Self> {
        let poll = Private::open(Poll::new)?;
        let tick_timer = Timer::new()?;
        let flush_timer = Timer::new()?;
        for (timer, token) in [(&tick_timer, TICK), (&flush_timer, FLUSH)] {
            poll.registry().register(
                &mut SourceFd(&timer.as_raw_fd()),
                token,
                Interest::READABLE,
            )?;
        }
        let addresses = addresses.into();
        let is_attached =
            settings.job.as_ref().and_then(|it| it.size).is_some_and(|size| rank >= size);
        Ok(Self {
            rank,
            listens_for_all: is_attached && !addresses.main.is_loopback(),
            addresses,
            ports: settings.ports,
            listener: None,
            timeout: settings.link_timeout(),
            poll,
            epoll_events: Events::with_capacity(64),
            tick_timer,
            flush_timer,
            connections: HashMap::default(),
            loans: HashMap::default(),
            ready: VecDeque::new(),
            polls: 0,
            expected_peer: 0,
            expected_polls: 0,
            idle_at: None,
            last_sender: None,
            closing: false,
            shared: Shared::new(settings.max_read),
        })
    }

    #[inline]
    fn link(&self, peer: Rank) -> Option<&Link> {
        if let Connection::Established(link) = self.connections.get(&peer)? {
            Some(link)
        } else {
            None
        }
    }

    /// Applies `action` to the link to `peer`, and schedules it for `poll` to close if it has
    /// failed.
    #[inline]
    fn with<T>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Link, &mut Shared) -> T,
    ) -> Option<T> {
        let Connection::Established(link) = self.connections.get_mut(&peer)? else { return None };
        let outcome = action(link, &mut self.shared);
        if link.is_ending() {
            schedule(&mut self.ready, peer);
        }
        self.expect(peer);
        Some(outcome)
    }

    #[inline]
    fn expect(&mut self, peer: Rank) {
        self.expected_peer = peer;
        self.expected_polls = SPECULATIVE_POLLS;
    }

    fn tick(&self) -> Duration {
        (self.timeout / 4).min(Duration::from_secs(1))
    }

    /// Schedules a read from the peer that is expected to answer. Says false if there is none.
    #[inline]
    fn try_expected(&mut self) -> bool {
        if self.expected_polls == 0 {
            return false;
        }
        self.expected_polls -= 1;
        let peer = self.expected_peer;
        let Some(Connection::Established(link)) = self.connections.get_mut(&peer) else {
            return false;
        };
        link.expect_bytes();
        self.ready.push_back(peer);
        true
    }

    /// Schedules the connections that epoll reports, and says whether it may have more to report.
    #[inline]
    fn poll_epoll(&mut self) -> bool {
        // The only error that a valid epoll can give is an interruption.
        let _ = self.poll.poll(&mut self.epoll_events, Some(Duration::ZERO));
        let mut has_ticked = false;
        let mut can_accept = false;
        for event in &self.epoll_events {
            has_ticked |= event.token() == TICK;
            can_accept |= event.token() == LISTENER;
            let peer = event.token().0 / 2;
            let kind = STREAMS[event.token().0 % 2];
            match self.connections.get_mut(&peer) {
                None => continue,
                Some(Connection::Connecting(_)) => {}
                Some(Connection::Established(link)) => link.handle_event(kind, event),
            }
            schedule(&mut self.ready, peer);
        }
        if can_accept {
            self.accept_all();
        }
        if has_ticked {
            self.handle_tick();
        }
        self.epoll_events.iter().count() == self.epoll_events.capacity()
    }

    /// The peers that have yet to connect to our listener.
    fn expected_clients(&self) -> impl Iterator<Item = Rank> {
        let is_expected =
            |it: &Connection| matches!(it, Connection::Connecting(it) if it.expects_connection());
        self.connections.iter().filter(move |it| is_expected(it.1)).map(|it| *it.0)
    }

    /// Accepts sockets, and gives each to the handshake whose proof it sends.
    #[cold]
    fn accept_all(&mut self) {
        let expected = self.expected_clients().count();
        let Some(listener) = &mut self.listener else { return };
        let admit = |pending, kind, proof: &[u8]| {
            let found =
                self.connections.iter_mut().find_map(|(&peer, connection)| match connection {
                    Connection::Connecting(handshake) if handshake.is_from_peer(proof) => {
                        Some((peer, handshake))
                    }
                    _ => None,
                });
            found.is_some_and(|(peer, handshake)| {
                schedule(&mut self.ready, peer);
                handshake.admit(pending, kind)
            })
        };
        let refused = &mut self.shared.counters.refused;
        if let Err(error) = listener.accept_all(self.poll.registry(), expected, refused, admit) {
            for peer in Vec::from_iter(self.expected_clients()) {
                self.end(peer, Some(error.clone()));
            }
        }
        self.close_idle_listener();
    }

    fn close_idle_listener(&mut self) {
        if self.listener.is_some() && self.expected_clients().next().is_none() {
            self.listener = None;
        }
    }

    #[cold]
    fn handle_tick(&mut self) {
        let tick = self.tick();
        let timeout = self.timeout;
        let stuck = self.connections.iter_mut().filter_map(|(&peer, connection)| {
            let checked = match connection {
                Connection::Connecting(handshake) => handshake.handle_tick(tick, timeout),
                Connection::Established(link) => link.handle_tick(tick, timeout),
            };
            checked.err().map(|error| (peer, error))
        });
        for (peer, error) in stuck.collect::<Vec<_>>() {
            self.fail(peer, error);
        }
        if !self.connections.is_empty() {
            self.tick_timer.set(tick);
        }
    }

    /// Gives the next connection that has work one turn.
    #[inline]
    fn serve(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        while let Some(peer) = self.ready.pop_front() {
            let turn = match self.connections.get_mut(&peer) {
                None => continue,
                Some(Connection::Established(link)) => link.turn(&mut self.shared, message),
                Some(Connection::Connecting(_)) => self.advance_handshake(peer),
            };
            match turn {
                Ok(Turn::Idle) => continue,
                Ok(Turn::Busy) => self.ready.push_back(peer),
                Ok(Turn::Message(len)) => {
                    self.ready.push_back(peer);
                    self.last_sender = Some(peer);
                    self.expect(peer);
                    return Some(Event::Message { peer, len });
                }
                Err(error) => {
                    self.shared.counters.refused += u64::from(error.kind() == ErrorKind::Internal);
                    self.end(peer, Some(error));
                }
            }
            self.expect(peer);
            return self.shared.events.pop_front().or(Some(Event::Busy));
        }
        self.shared.events.pop_front()
    }

    #[cold]
    fn advance_handshake(&mut self, peer: Rank) -> Result<Turn> {
        let registry = self.poll.registry();
        let Some(Connection::Connecting(handshake)) = self.connections.get_mut(&peer) else {
            return Ok(Turn::Idle);
        };
        let Some(mut sockets) = handshake.advance()? else {
            return Ok(Turn::Idle);
        };
        for (socket, kind) in sockets.iter_mut().zip(STREAMS) {
            registry.reregister(&mut **socket, token(peer, kind), READ_WRITE)?;
        }
        let link =
            Link::new(sockets.map(Stream::new), self.loans.remove(&peer).unwrap_or_default());
        self.connections.insert(peer, Connection::Established(Box::new(link)));
        self.shared.events.push_back(Event::Connected { peer });
        Ok(Turn::Busy)
    }

    /// Ends a wire after the messages that have arrived.
    fn fail(&mut self, peer: Rank, error: Error) {
        if self.with(peer, |link, _| link.hang_up(error.clone())).is_none() {
            self.end(peer, Some(error));
        }
    }

    /// Ends a wire now. With no error, the caller has disconnected.
    #[cold]
    fn end(&mut self, peer: Rank, error: Option<Error>) {
        let Some(connection) = self.connections.remove(&peer) else { return };
        self.close_idle_listener();
        let was_connected = matches!(connection, Connection::Established(_));
        let mut remains = Remains::default();
        if let Connection::Established(link) = connection {
            let loans;
            (remains, loans) = link.close();
            self.loans.insert(peer, loans);
        }
        let events = &mut self.shared.events;
        match error {
            Some(error) if error.kind() == ErrorKind::Unavailable => {
                events.push_back(Event::Broken { peer, error, remains: Box::new(remains) });
            }
            error => {
                events.extend(error.clone().map(|error| Event::Failed { peer, error }));
                let error = error.unwrap_or_else(ended);
                events.extend(remains.reads.into_iter().map(|it| it.end(Err(error.clone()))));
            }
        }
        events.extend(was_connected.then_some(Event::Revoked { peer }));
    }

    fn loans(&mut self, peer: Rank) -> &mut Loans {
        match self.connections.get_mut(&peer) {
            Some(Connection::Established(link)) => &mut link.responses.loans,
            _ => self.loans.entry(peer).or_default(),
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
        Capabilities::tcp(SMALL.min(self.shared.max_read))
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        let listeners = match &self.listener {
            _ if peer < self.rank && !self.listens_for_all => Vec::new(),
            Some(listener) => listener.addresses(),
            None => {
                let listener = Listener::open(self.addresses, self.ports, self.poll.registry())?;
                self.listener.insert(listener).addresses()
            }
        };
        let (handshake, address) = Handshake::open(proofs, self.ports, listeners);
        if self.connections.is_empty() {
            self.tick_timer.set(self.tick());
        }
        self.connections.insert(peer, Connection::Connecting(Box::new(handshake)));
        Ok(address)
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        let Some(Connection::Connecting(handshake)) = self.connections.get_mut(&peer) else {
            return Err(error!(Internal, "it sent an address out of turn"));
        };
        schedule(&mut self.ready, peer);
        handshake.connect(
            self.addresses,
            self.rank < peer,
            address,
            self.poll.registry(),
            token(peer, StreamKind::Control),
        )
    }

    fn describe(&self, peer: Rank) -> Vec<String> {
        let ends = |link: &Link| {
            let (local, remote) = link.addresses().ok()?;
            Some(format!("from {} to {}", local.ip(), remote.ip()))
        };
        self.link(peer).and_then(ends).into_iter().collect()
    }

    fn disconnect(&mut self, peer: Rank) {
        self.end(peer, None);
        self.loans.remove(&peer);
    }

    fn cut(&mut self, peer: Rank) {
        self.fail(peer, error!(Unavailable, "it was cut"));
    }

    fn hang_up(&mut self, peer: Rank) {
        self.fail(peer, error!(Unavailable, "it has gone"));
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.shared.regions.insert(region.id(), region.clone());
        Ok(())
    }

    fn deregister(&mut self, region: u64) {
        self.shared.regions.remove(&region);
        for connection in self.connections.values_mut() {
            if let Connection::Established(link) = connection {
                link.responses.retire(region);
            }
        }
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        self.shared.regions.get(&region).ok_or_else(|| not_registered(region))?;
        Ok(self.with(peer, |link, _| link.responses.expose(region)).is_some())
    }

    fn lend(&mut self, peer: Rank, loan: u64, bytes: Buffer) {
        self.loans(peer).lend(loan, bytes);
    }

    fn served_of_loan(&self, peer: Rank, loan: u64) -> Option<usize> {
        let in_use = self.link(peer).map(|link| &link.responses.loans);
        in_use.or(self.loans.get(&peer))?.served(loan)
    }

    fn end_loan(&mut self, peer: Rank, loan: u64) {
        self.loans(peer).end(loan);
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        self.send_with_payload(peer, message, Payload::default())
    }

    fn send_with_payload(&mut self, peer: Rank, body: &[u8], payload: Payload<'_>) -> bool {
        assert!(body.len() <= MAX_MESSAGE);
        let send = |link: &mut Link, shared: &mut Shared| {
            let fits = payload.bytes.len() <= SMALL.min(shared.max_read);
            let payload = if fits { payload } else { Payload::default() };
            let sent = link.send(body, payload);
            shared.counters.sends += u64::from(sent);
            shared.counters.eager_payloads += u64::from(sent && !payload.bytes.is_empty());
            sent
        };
        self.with(peer, send).unwrap_or(false)
    }

    fn eager_payload(&self) -> &[u8] {
        self.last_sender.and_then(|peer| self.link(peer)).map_or(&[], Link::eager_payload)
    }

    fn begin_close(&mut self) {
        self.closing = true;
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        self.link(peer).is_some_and(Link::is_flushed)
    }

    fn destination(&mut self, peer: Rank, token: usize) -> Option<&mut BufferMut> {
        let Connection::Established(link) = self.connections.get_mut(&peer)? else { return None };
        link.destination(token)
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        if !self.link(peer).is_some_and(Link::has_room_to_read) {
            return Err(read);
        }
        self.with(peer, |link, shared| link.read(shared, read));
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        self.last_sender = None;
        self.polls = (self.polls + 1) % POLLS_PER_EPOLL;
        if let Some(event) = self.shared.events.pop_front() {
            return Some(event);
        }
        if self.polls != 0 {
            if let Some(event) = self.serve(message) {
                return Some(event);
            }
            if self.try_expected() {
                return self.serve(message);
            }
        }
        let is_idle = self.ready.is_empty() && self.expected_polls == 0;
        if is_idle && self.idle_at.is_some_and(|at| at.elapsed() < IDLE_EPOLL_INTERVAL) {
            return None;
        }
        let has_more = self.poll_epoll();
        let event = self.serve(message).or(has_more.then_some(Event::Busy));
        self.idle_at = (is_idle && event.is_none()).then(Instant::now);
        event
    }

    fn arm(&mut self) {
        self.expected_polls = 0;
        self.idle_at = None;
        if self.closing
            && self.connections.keys().any(|&it| self.link(it).is_some_and(|it| !it.is_flushed()))
        {
            self.flush_timer.set(FLUSH_CHECK);
        }
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.poll.as_raw_fd())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { sends, eager_payloads, reads, refused } = self.shared.counters;
        // The docs give users the name `tcp.enclosures` for eager payloads.
        vec![
            ("sends", sends),
            ("enclosures", eager_payloads),
            ("reads", reads),
            ("refused", refused),
        ]
    }
}

//! Connection management for reliable connections, as a state machine with no socket or clock
//! (12.9). It knows nothing of queue pairs or of listeners: the caller moves the first between
//! their states, and rejects a request for which it has none of the second.

pub(crate) mod mad;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use self::mad::{Answered, Mad, Message};
pub use self::mad::{
    MAX_REJECT_DATA, MAX_REPLY_DATA, MAX_REQUEST_DATA, Parameters, Request, node_guid,
};
use crate::engine::ManagementDatagram;
use crate::icrc::Flow;

/// Reasons for a rejection (12.6.7.2): nobody listens there.
pub const INVALID_SERVICE: u16 = 8;
/// The program has refused.
pub const CONSUMER_REJECT: u16 = 28;
const TIMED_OUT: u16 = 4;
const INVALID_ID: u16 = 6;

/// The most connections, with those that linger. Past it, requests go unanswered.
const MAX_CONNECTIONS: usize = 1 << 16;
/// For this long a request that finds no listener is sent again, and this often. Programs such as
/// perftest begin to connect just as their peer begins to listen, and rely on a kernel's being
/// slower at the first.
const GRACE: Duration = Duration::from_millis(500);
const GRACE_RESEND: Duration = Duration::from_millis(20);
/// How long a peer may be silent while we connect, and while we disconnect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long its program may take to answer, however often its device says that it will.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(70);
/// How long an ended connection is kept, to answer retransmissions.
const TIMEWAIT: Duration = Duration::from_secs(2);

/// What has happened to a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CmEvent {
    /// A peer asks for it. The flow is from us to that peer.
    Requested(Flow, Request),
    /// The peer has accepted our request, from the GID to which this flow leads.
    Replied(Flow, Parameters),
    /// The peer has taken our reply.
    Established,
    /// The peer has refused, for this reason and with these bytes.
    Rejected(u16, Vec<u8>),
    /// Our request or reply was never answered.
    Unreachable,
    /// It has ended. If the peer did not answer, this says true.
    Disconnected(bool),
    /// Its queue pair's packets have left the network.
    TimewaitExit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    /// It never came about.
    Refused,
    Timewait,
}

struct Connection {
    flow: Flow,
    state: State,
    transaction: u64,
    peer_id: u32,
    peer_qpn: u32,
    /// Our latest message that a retransmission of the peer's, or a timeout, calls for again.
    last: Option<Vec<u8>>,
    /// When the state was entered, when the peer was last heard, and when `last` is next sent.
    since: Duration,
    heard: Duration,
    resend_at: Option<Duration>,
}

/// A process's connections, by id.
pub struct Manager {
    /// The time since any fixed moment. The caller keeps it current.
    pub now: Duration,
    /// What has happened, for the caller to take.
    pub events: VecDeque<(u32, CmEvent)>,
    pub(crate) outbox: VecDeque<ManagementDatagram>,
    ids: Range<u32>,
    next_id: u32,
    connections: BTreeMap<u32, Connection>,
    /// The connections that peers asked for, by the peer's address and id.
    requested: BTreeMap<(IpAddr, u32), u32>,
    earliest: Option<Duration>,
}

impl Manager {
    /// One that takes its ids from `ids`, beginning with `first`.
    pub(crate) fn new(ids: Range<u32>, first: u32) -> Self {
        Self {
            now: Duration::ZERO,
            events: VecDeque::new(),
            outbox: VecDeque::new(),
            ids,
            next_id: first,
            connections: BTreeMap::new(),
            requested: BTreeMap::new(),
            earliest: None,
        }
    }

    fn insert(&mut self, flow: Flow, state: State) -> Option<u32> {
        if self.connections.len() == MAX_CONNECTIONS {
            return None;
        }
        let mut candidates = (self.next_id..self.ids.end).chain(self.ids.clone());
        let id = candidates.find(|id| !self.connections.contains_key(id))?;
        self.next_id = id + 1;
        let connection = Connection {
            flow,
            state,
            transaction: id.into(),
            peer_id: 0,
            peer_qpn: 0,
            last: None,
            since: self.now,
            heard: self.now,
            resend_at: None,
        };
        self.connections.insert(id, connection);
        Some(id)
    }

    /// Moves a connection to `state`, and sends `message`, which it keeps.
    fn enter(&mut self, id: u32, state: State, message: Option<Message>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Connection { flow, transaction, peer_id, .. } = *connection;
        let mad = message.map(|message| Mad {
            transaction,
            sender_id: id,
            receiver_id: peer_id,
            message,
        });
        connection.last = mad.map(|mad| mad.emit(flow));
        self.outbox.extend(connection.last.clone().map(|bytes| (flow, bytes)));
        connection.state = state;
        connection.since = self.now;
        connection.heard = self.now;
        connection.resend_at = match state {
            State::RequestSent | State::ReplySent | State::DisconnectSent => {
                Some(self.now + resend_after(id))
            }
            State::Refused | State::Timewait => Some(self.now + TIMEWAIT),
            State::RequestReceived | State::ReplyReceived | State::Established => None,
        };
        self.earliest = self.earliest.into_iter().chain(connection.resend_at).min();
    }

    fn state(&self, id: u32) -> Option<State> {
        self.connections.get(&id).map(|connection| connection.state)
    }

    /// Asks for a connection, and gives its id. `None` if there are too many.
    pub fn connect(&mut self, flow: Flow, request: Request) -> Option<u32> {
        let id = self.insert(flow, State::RequestSent)?;
        self.enter(id, State::RequestSent, Some(Message::Request(request)));
        Some(id)
    }

    /// Accepts a request. Like the calls below, it says false if the state does not allow that.
    pub fn accept(&mut self, id: u32, parameters: Parameters) -> bool {
        let is_allowed = self.state(id) == Some(State::RequestReceived);
        if is_allowed {
            self.enter(id, State::ReplySent, Some(Message::Reply(parameters)));
        }
        is_allowed
    }

    /// Takes the peer's reply.
    pub fn establish(&mut self, id: u32) -> bool {
        let is_allowed = self.state(id) == Some(State::ReplyReceived);
        if is_allowed {
            self.enter(id, State::Established, Some(Message::ReadyToUse));
        }
        is_allowed
    }

    /// Takes it that the peer has our reply, since its queue pair has been heard from.
    pub fn notify(&mut self, id: u32) -> bool {
        let is_allowed = self.state(id) == Some(State::ReplySent);
        if is_allowed {
            self.enter(id, State::Established, None);
            self.events.push_back((id, CmEvent::Established));
        }
        is_allowed
    }

    /// Refuses a request or a reply, or withdraws ours.
    pub fn reject(&mut self, id: u32, reason: u16, private_data: Vec<u8>) -> bool {
        let answered = match self.state(id) {
            Some(State::RequestReceived) => Answered::Request,
            Some(State::ReplyReceived) => Answered::Reply,
            Some(State::RequestSent | State::ReplySent) => Answered::Other,
            _ => return false,
        };
        self.enter(id, State::Refused, Some(Message::Reject { answered, reason, private_data }));
        // There may be a listener by the time that the request comes again.
        if reason == INVALID_SERVICE {
            self.remove(id);
        }
        true
    }

    fn remove(&mut self, id: u32) {
        let Some(connection) = self.connections.remove(&id) else { return };
        let key = (connection.flow.to.ip(), connection.peer_id);
        if self.requested.get(&key) == Some(&id) {
            self.requested.remove(&key);
        }
    }

    /// Ends a connection, in whatever way its state calls for. Says whether an event will follow.
    pub fn disconnect(&mut self, id: u32) -> bool {
        let Some(connection) = self.connections.get_mut(&id) else { return false };
        match connection.state {
            State::Established | State::ReplySent => {
                connection.transaction = u64::from(id) | 1 << 32;
                let qpn = connection.peer_qpn;
                self.enter(id, State::DisconnectSent, Some(Message::Disconnect { qpn }));
                true
            }
            State::DisconnectSent => true,
            State::RequestSent => {
                self.reject(id, TIMED_OUT, Vec::new());
                false
            }
            _ => {
                self.reject(id, CONSUMER_REJECT, Vec::new());
                false
            }
        }
    }

    /// Ends every connection, for a process that is exiting.
    pub fn disconnect_all(&mut self) {
        for id in Vec::from_iter(self.connections.keys().copied()) {
            self.disconnect(id);
        }
    }

    /// The connections that are open: each one's id, and its peer's address and id.
    pub(crate) fn peers(&self) -> impl Iterator<Item = (u32, IpAddr, u32)> {
        let open = self.connections.iter().filter(|(_, it)| it.state == State::Established);
        open.map(|(&id, connection)| (id, connection.flow.to.ip(), connection.peer_id))
    }

    /// Ends an open connection whose peer has died.
    pub(crate) fn handle_death(&mut self, id: u32) {
        self.enter(id, State::Timewait, None);
        self.events.push_back((id, CmEvent::Disconnected(false)));
    }

    /// Handles a management datagram, to which we would answer along `flow`. Says false if it is
    /// malformed or unexpected. A peer that `is_local` may answer a request from another GID.
    pub(crate) fn handle(&mut self, flow: Flow, is_local: bool, bytes: &[u8]) -> bool {
        let Some(mad) = Mad::parse(bytes) else { return false };
        let peer = flow.to.ip();
        let id = match mad.receiver_id {
            0 => self.requested.get(&(peer, mad.sender_id)).copied(),
            id => Some(id),
        };
        let is_from_peer = |it: &Connection| match it.state {
            State::RequestSent => it.flow.to.ip() == peer || is_local,
            _ => it.flow.to.ip() == peer && it.peer_id == mad.sender_id,
        };
        match id.filter(|id| self.connections.get(id).is_some_and(is_from_peer)) {
            Some(id) => self.handle_known(id, flow.to, mad),
            None => self.handle_unknown(flow, mad),
        }
    }

    fn answer(&mut self, flow: Flow, to: &Mad, sender_id: u32, message: Message) {
        let mad =
            Mad { transaction: to.transaction, sender_id, receiver_id: to.sender_id, message };
        self.outbox.push_back((flow, mad.emit(flow)));
    }

    fn handle_unknown(&mut self, flow: Flow, mad: Mad) -> bool {
        let reject =
            |answered, reason| Message::Reject { answered, reason, private_data: Vec::new() };
        let answer = match mad.message {
            Message::Request(request) => {
                let Some(id) = self.insert(flow, State::RequestReceived) else { return false };
                self.connections.entry(id).and_modify(|connection| {
                    connection.transaction = mad.transaction;
                    connection.peer_id = mad.sender_id;
                    connection.peer_qpn = request.parameters.qpn;
                });
                self.requested.insert((flow.to.ip(), mad.sender_id), id);
                self.events.push_back((id, CmEvent::Requested(flow, request)));
                return true;
            }
            Message::UnservedRequest => reject(Answered::Request, INVALID_SERVICE),
            Message::Reply(_) => reject(Answered::Reply, INVALID_ID),
            Message::Disconnect { .. } => Message::DisconnectReply,
            _ => return false,
        };
        self.answer(flow, &mad, mad.receiver_id, answer);
        true
    }

    fn handle_known(&mut self, id: u32, peer: SocketAddr, mad: Mad) -> bool {
        let Some(connection) = self.connections.get_mut(&id) else { return false };
        let flow = connection.flow;
        let (state, event) = match (connection.state, &mad.message) {
            (State::RequestSent, Message::Reply(parameters)) => {
                connection.peer_id = mad.sender_id;
                connection.peer_qpn = parameters.qpn;
                connection.flow.to = peer;
                (State::ReplyReceived, CmEvent::Replied(connection.flow, parameters.clone()))
            }
            (State::RequestSent, Message::Reject { reason: INVALID_SERVICE, .. })
                if self.now - connection.since < GRACE =>
            {
                connection.resend_at = Some(self.now + GRACE_RESEND);
                self.earliest = self.earliest.into_iter().chain(connection.resend_at).min();
                return true;
            }
            (State::ReplySent, Message::ReadyToUse) => (State::Established, CmEvent::Established),
            (
                State::RequestSent
                | State::RequestReceived
                | State::ReplySent
                | State::ReplyReceived,
                Message::Reject { reason, private_data, .. },
            ) => (State::Refused, CmEvent::Rejected(*reason, private_data.clone())),
            (state, Message::Disconnect { .. }) => {
                self.answer(flow, &mad, id, Message::DisconnectReply);
                match state {
                    State::Refused | State::Timewait => return true,
                    // Only the peer's ReadyToUse has been lost.
                    State::ReplySent => self.events.push_back((id, CmEvent::Established)),
                    _ => {}
                }
                (State::Timewait, CmEvent::Disconnected(false))
            }
            (State::DisconnectSent, Message::DisconnectReply)
            | (State::Established | State::DisconnectSent, Message::Reject { .. }) => {
                (State::Timewait, CmEvent::Disconnected(false))
            }
            (State::RequestSent | State::ReplySent, Message::Received(_)) => {
                connection.heard = self.now;
                return true;
            }
            (State::RequestReceived, Message::Request(_)) => {
                self.answer(flow, &mad, id, Message::Received(Answered::Request));
                return true;
            }
            (State::ReplyReceived, Message::Reply(_)) => {
                self.answer(flow, &mad, id, Message::Received(Answered::Reply));
                return true;
            }
            (State::ReplySent | State::Refused, Message::Request(_))
            | (State::Established | State::Refused, Message::Reply(_)) => {
                self.outbox.extend(connection.last.clone().map(|bytes| (flow, bytes)));
                return true;
            }
            // A late copy of a message that has had its effect.
            _ => return true,
        };
        self.enter(id, state, None);
        self.events.push_back((id, event));
        true
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.earliest
    }

    pub(crate) fn handle_timeout(&mut self) {
        let now = self.now;
        if self.earliest.is_none_or(|earliest| earliest > now) {
            return;
        }
        let due =
            self.connections.iter().filter(|(_, it)| it.resend_at.is_some_and(|at| at <= now));
        for id in Vec::from_iter(due.map(|(&id, _)| id)) {
            self.expire(id);
        }
        self.earliest = self.connections.values().filter_map(|it| it.resend_at).min();
    }

    fn expire(&mut self, id: u32) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        // Time for which this process was suspended is not the peer's silence.
        connection.heard += self.now - connection.resend_at.unwrap_or(self.now);
        let silence = self.now.saturating_sub(connection.heard);
        let is_late = silence >= CONNECT_TIMEOUT || self.now - connection.since >= SERVICE_TIMEOUT;
        match connection.state {
            State::Refused | State::Timewait => {
                let ended = connection.state == State::Timewait;
                self.events.extend(ended.then_some((id, CmEvent::TimewaitExit)));
                self.remove(id);
            }
            State::DisconnectSent if silence >= DISCONNECT_TIMEOUT => {
                self.enter(id, State::Timewait, None);
                self.events.push_back((id, CmEvent::Disconnected(true)));
            }
            _ if is_late => {
                self.reject(id, TIMED_OUT, Vec::new());
                self.events.push_back((id, CmEvent::Unreachable));
            }
            _ => {
                connection.resend_at = Some(self.now + resend_after(id));
                self.outbox.extend(connection.last.clone().map(|bytes| (connection.flow, bytes)));
            }
        }
    }
}

/// The wait before a message is sent again. It differs between connections, so that a burst which
/// has overflowed the peer's queue is not repeated.
fn resend_after(id: u32) -> Duration {
    Duration::from_millis(50 + u64::from(id % 200))
}

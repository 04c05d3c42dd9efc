//! The process's `rdma_cm_id`s as the device sees them: which listener a request is for, and which
//! channel an event goes to.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;
use rdma_mummy_sys::rdma_cm_event_type::*;
use tensorlane_soft_roce::adapter::Adapter;
use tensorlane_soft_roce::cm::{CONSUMER_REJECT, CmEvent, INVALID_SERVICE, Parameters, Request};
use tensorlane_soft_roce::{Flow, random_in};

use crate::channel::Channel;
use crate::profile::explain;

/// 4.096 µs × 2^17, which is about half a second.
const ACK_TIMEOUT: u8 = 17;

/// An event that the program has yet to take.
pub struct Notice {
    pub kind: Type,
    pub status: i32,
    /// The peer's, where the event has them.
    pub parameters: Parameters,
    /// For a request, the key of the new id.
    pub child: Option<usize>,
}

impl Notice {
    pub fn new(kind: Type, status: i32) -> Self {
        Self { kind, status, parameters: Parameters::default(), child: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    Bound,
    AddressResolved,
    RouteResolved,
    /// With the number of requests that may still wait to be taken.
    Listening(usize),
    /// With the manager's id for the connection.
    Connecting(u32),
}

pub struct IdState {
    /// The address of its `rdma_cm_id`, which a request has only once it has been taken.
    pub handle: usize,
    pub channel: Arc<Channel<Notice>>,
    pub phase: Phase,
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
    /// The adapter's port, and the path from it.
    pub port: Option<usize>,
    pub flow: Option<Flow>,
    /// What the adapter gave when `source` was bound.
    pub service: Option<usize>,
    /// The options `RDMA_OPTION_ID_AFONLY` and `RDMA_OPTION_ID_REUSEADDR`.
    pub is_one_family: bool,
    pub reuses_address: bool,
    pub mtu: usize,
    pub traffic_class: u8,
    pub ack_timeout: u8,
    pub retry_count: u8,
    /// The sequence number that our queue pair expects first.
    pub psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub peer: Option<Parameters>,
}

impl IdState {
    pub fn new(channel: Arc<Channel<Notice>>) -> Self {
        Self {
            handle: 0,
            channel,
            phase: Phase::Idle,
            source: (Ipv4Addr::UNSPECIFIED, 0).into(),
            destination: None,
            port: None,
            flow: None,
            service: None,
            is_one_family: false,
            reuses_address: false,
            mtu: 0,
            traffic_class: 0,
            ack_timeout: ACK_TIMEOUT,
            retry_count: 0,
            psn: random_in(0..1 << 24),
            responder_resources: 0,
            initiator_depth: 0,
            peer: None,
        }
    }

    /// What the peer may ask for is what we must serve, and the other way round.
    fn learn(&mut self, peer: &Parameters) {
        self.responder_resources = peer.initiator_depth;
        self.initiator_depth = peer.responder_resources;
        self.peer = Some(peer.clone());
    }

    /// `None` unless it listens at `address`. Of several that do, the lowest takes the request.
    fn listens_at(&self, address: SocketAddr) -> Option<u8> {
        let own = self.source.ip().to_canonical();
        let asked = address.ip().to_canonical();
        let is_same_family = own.is_ipv4() == asked.is_ipv4();
        let distance = match own.is_unspecified() {
            false => (own == asked).then_some(0)?,
            true if is_same_family => 1,
            true => (!self.is_one_family).then_some(2)?,
        };
        let is_listening = matches!(self.phase, Phase::Listening(_));
        (is_listening && self.source.port() == address.port()).then_some(distance)
    }
}

/// Every id, by a key that is never used again.
#[derive(Default)]
pub struct Connections {
    pub ids: HashMap<usize, IdState>,
    /// The key of each of the manager's connections.
    keys: HashMap<u32, usize>,
    last_key: usize,
}

impl Connections {
    pub fn insert(&mut self, id: IdState) -> usize {
        self.last_key += 1;
        self.ids.insert(self.last_key, id);
        self.last_key
    }

    pub fn attach(&mut self, key: usize, connection: u32) {
        self.keys.insert(connection, key);
        self.ids.entry(key).and_modify(|id| id.phase = Phase::Connecting(connection));
    }

    /// Ends an id's connection, and refuses the requests that wait for it.
    pub fn remove(&mut self, adapter: &mut Adapter, key: usize) {
        let Some(id) = self.ids.remove(&key) else { return };
        id.service.into_iter().for_each(|service| adapter.unbind(service));
        if let Phase::Connecting(connection) = id.phase {
            self.keys.remove(&connection);
            adapter.manager.disconnect(connection);
        }
        for child in id.channel.withdraw(key).into_iter().filter_map(|notice| notice.child) {
            self.remove(adapter, child);
        }
    }

    /// Sends an id's events to another channel, with those that wait, and its waiting requests'.
    pub fn migrate(&mut self, key: usize, channel: &Arc<Channel<Notice>>) {
        let Some(id) = self.ids.get_mut(&key) else { return };
        for notice in std::mem::replace(&mut id.channel, channel.clone()).withdraw(key) {
            let child = notice.child;
            channel.push(key, notice);
            child.into_iter().for_each(|child| self.migrate(child, channel));
        }
    }

    pub fn handle(&mut self, adapter: &mut Adapter, connection: u32, event: CmEvent) {
        if let CmEvent::Requested(flow, request) = event {
            return self.handle_request(adapter, connection, flow, request);
        }
        let Some(&key) = self.keys.get(&connection) else { return };
        let Some(id) = self.ids.get_mut(&key) else { return };
        let notice = match event {
            CmEvent::Requested(..) => return,
            CmEvent::Replied(flow, parameters) => {
                id.flow = Some(flow);
                id.learn(&parameters);
                Notice { parameters, ..Notice::new(RDMA_CM_EVENT_CONNECT_RESPONSE, 0) }
            }
            CmEvent::Established => Notice::new(RDMA_CM_EVENT_ESTABLISHED, 0),
            CmEvent::Rejected(reason, private_data) => {
                if let Some(peer) = id.destination.filter(|_| reason == INVALID_SERVICE) {
                    explain(format_args!("a connection is rejected: nobody listens at {peer}"));
                }
                let parameters = Parameters { private_data, ..Parameters::default() };
                Notice { parameters, ..Notice::new(RDMA_CM_EVENT_REJECTED, reason.into()) }
            }
            CmEvent::Unreachable => Notice::new(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
            CmEvent::Disconnected(is_silent) => Notice::new(
                RDMA_CM_EVENT_DISCONNECTED,
                if is_silent { -libc::ETIMEDOUT } else { 0 },
            ),
            CmEvent::TimewaitExit => Notice::new(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        };
        id.channel.push(key, notice);
    }

    fn handle_request(
        &mut self,
        adapter: &mut Adapter,
        connection: u32,
        flow: Flow,
        request: Request,
    ) {
        let Request { source, destination, mtu, ack_timeout, retry_count, .. } = request;
        let listeners = self.ids.iter_mut().filter(|(_, id)| id.listens_at(destination).is_some());
        let listener = listeners.min_by_key(|(_, id)| id.listens_at(destination));
        let is_full = listener.is_some();
        let Some((&key, IdState { phase: Phase::Listening(room @ 1..), channel, .. })) = listener
        else {
            if is_full {
                explain(format_args!("{source} is rejected: the backlog at {destination} is full"));
            }
            let reason = if is_full { CONSUMER_REJECT } else { INVALID_SERVICE };
            adapter.manager.reject(connection, reason, Vec::new());
            return;
        };
        *room -= 1;
        let channel = channel.clone();
        let mut id = IdState {
            source: destination,
            destination: Some(source),
            port: adapter.port_with(flow.from.ip()),
            flow: Some(flow),
            mtu,
            traffic_class: request.traffic_class,
            ack_timeout,
            retry_count,
            ..IdState::new(channel.clone())
        };
        id.learn(&request.parameters);
        let child = self.insert(id);
        self.attach(child, connection);
        let notice = Notice::new(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        channel.push(key, Notice { parameters: request.parameters, child: Some(child), ..notice });
    }
}

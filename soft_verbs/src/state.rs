//! What the process's lock guards: the adapter, and where each of its events goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use rdma_mummy_sys::ibv_event_type::{self, *};
use tensorlane_os::Bell;
use tensorlane_soft_roce::adapter::{Adapter, Failures, PortEvent};
use tensorlane_soft_roce::engine::{Event, QpEvent, Status, Violation};

use crate::channel::Channel;
use crate::connections::Connections;
use crate::profile::{PROFILE, explain, say};

/// The most kinds of dropped packet that are explained, each once.
const MAX_EXPLAINED: usize = 1024;

/// What the objects of one open context share.
pub struct Owner {
    pub device: usize,
    /// An event's object is the address of its queue or queue pair, or its port's number.
    pub events: Channel<ibv_event_type>,
    pub is_closed: AtomicBool,
    /// How many objects of each kind it has.
    pub counts: [AtomicUsize; 6],
}

/// Where the events of one of the machine's objects go.
pub struct Subscriber {
    pub owner: Arc<Owner>,
    /// The address by which the program knows it.
    pub handle: usize,
    /// A completion queue's channel.
    pub channel: Option<Arc<Channel<()>>>,
    /// Whether a queue pair has asked to hear that its send queue has drained.
    pub wants_drained: bool,
}

impl Subscriber {
    pub fn new<T>(owner: &Arc<Owner>, handle: *mut T) -> Self {
        let handle = handle.expose_provenance();
        Self { owner: owner.clone(), handle, channel: None, wants_drained: false }
    }
}

#[derive(Clone, Copy)]
pub enum Sleep {
    /// Briefly, and packets do not wake it.
    Nap,
    /// Packets wake it.
    Watch { until: Duration },
}

/// Decides which of the process's transitions to RTR fail.
#[derive(Clone)]
pub struct RtrFaults {
    attempts: u64,
    rng: Rng,
}

impl RtrFaults {
    pub fn strikes_next(&mut self) -> bool {
        self.attempts += 1;
        match PROFILE.rtr_failures {
            Failures::First(count) => self.attempts <= count,
            Failures::Chance(chance) => self.rng.f64() < chance,
        }
    }
}

pub struct State {
    pub adapter: Adapter,
    pub contexts: Vec<Arc<Owner>>,
    /// Each by the machine's number for it.
    pub queue_pairs: HashMap<u32, Subscriber>,
    pub completion_queues: HashMap<usize, Subscriber>,
    pub receive_queues: HashMap<usize, Subscriber>,
    pub regions: HashMap<u32, Arc<Owner>>,
    pub connections: Connections,
    /// When the program last had packets received by polling, and last had any sent or received.
    pub polled_at: Duration,
    pub called_at: Duration,
    /// How the thread sleeps, if it does, and what wakes it.
    pub sleep: Option<Sleep>,
    pub bell: Arc<Bell>,
    pub rtr_faults: RtrFaults,
    explained: HashSet<(u32, &'static str)>,
}

impl State {
    pub fn new(adapter: Adapter, bell: Arc<Bell>) -> Self {
        Self {
            adapter,
            contexts: Vec::new(),
            queue_pairs: HashMap::default(),
            completion_queues: HashMap::default(),
            receive_queues: HashMap::default(),
            regions: HashMap::default(),
            connections: Connections::default(),
            polled_at: Duration::ZERO,
            called_at: Duration::ZERO,
            sleep: None,
            bell,
            rtr_faults: RtrFaults { attempts: 0, rng: Rng::with_seed(PROFILE.seed) },
            explained: HashSet::default(),
        }
    }

    /// Whether the program has nothing that needs the adapter.
    pub fn is_unused(&self) -> bool {
        // A forked child may have objects in a context that it inherited, which is not listed.
        self.contexts.is_empty()
            && self.completion_queues.is_empty()
            && self.receive_queues.is_empty()
            && self.regions.is_empty()
            && self.connections.ids.is_empty()
    }

    /// Sends what the program has just asked for, and leaves the rest to the thread.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        let has_more = self.flush();
        self.called_at = self.adapter.machine.shared.now;
        if let Some(Sleep::Watch { until }) = self.sleep
            && (has_more || self.adapter.deadline() < until)
        {
            self.wake();
        }
    }

    /// Receives and answers packets, for a program that polls. Says whether there were any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let has_received = self.adapter.receive(false);
        self.polled_at = self.adapter.machine.shared.now;
        self.ring_doorbell();
        has_received
    }

    /// Has the thread watch the sockets, for a program that is about to sleep.
    pub fn hand_over(&mut self) {
        if let Some(Sleep::Nap) = self.sleep {
            self.wake();
        }
    }

    fn wake(&mut self) {
        self.sleep = None;
        self.bell.ring();
    }

    /// Sends some of what is waiting, and then delivers the events, so that a program hears of a
    /// message only once its ACK has left. Says whether more could be sent at once.
    #[inline]
    pub fn flush(&mut self) -> bool {
        while let Some((connection, event)) = self.adapter.manager.events.pop_front() {
            self.connections.handle(&mut self.adapter, connection, event);
        }
        let has_more = self.adapter.transmit();
        while let Some(event) = self.adapter.machine.shared.events.pop_front() {
            self.deliver(event);
        }
        while let Some((port, event)) = self.adapter.port_events.pop_front() {
            let kind = match event {
                PortEvent::Down => IBV_EVENT_PORT_ERR,
                PortEvent::Up => IBV_EVENT_PORT_ACTIVE,
                PortEvent::GidChanged => IBV_EVENT_GID_CHANGE,
            };
            for owner in self.contexts.iter().filter(|it| it.device == PROFILE.device_of(port)) {
                owner.events.push(PROFILE.port_number(port).into(), kind);
            }
        }
        has_more
    }

    fn deliver(&mut self, event: Event) {
        let (subscriber, kind) = match event {
            Event::Notify(cq) => {
                if let Some(Subscriber { handle, channel: Some(channel), .. }) =
                    self.completion_queues.get(&cq)
                {
                    channel.push(*handle, ());
                }
                return;
            }
            Event::Overrun(cq) => {
                explain("a completion queue has overrun: it had no room for a completion");
                (self.completion_queues.get(&cq), IBV_EVENT_CQ_ERR)
            }
            Event::LimitReached(queue) => {
                (self.receive_queues.get(&queue), IBV_EVENT_SRQ_LIMIT_REACHED)
            }
            Event::Qp(qpn, event) => {
                let kind = match event {
                    QpEvent::Established => IBV_EVENT_COMM_EST,
                    QpEvent::Drained => IBV_EVENT_SQ_DRAINED,
                    QpEvent::LastReceive => IBV_EVENT_QP_LAST_WQE_REACHED,
                    QpEvent::RequestError => IBV_EVENT_QP_REQ_ERR,
                    QpEvent::AccessError => IBV_EVENT_QP_ACCESS_ERR,
                    QpEvent::Fatal => IBV_EVENT_QP_FATAL,
                };
                let is_wanted = |it: &&Subscriber| event != QpEvent::Drained || it.wants_drained;
                (self.queue_pairs.get(&qpn).filter(is_wanted), kind)
            }
            Event::Failed(qpn, Violation { status, rule }) => {
                let line = format!("queue pair {qpn:#x} has failed: {rule}");
                return match status {
                    // No status tells the program of a capture that cannot be written.
                    Status::Fatal => say(line),
                    Status::RetryExceeded => explain(line + &self.adapter.last_send_error()),
                    _ => explain(line),
                };
            }
            Event::Dropped(qpn, why) => {
                if PROFILE.explains
                    && self.explained.len() < MAX_EXPLAINED
                    && self.explained.insert((qpn, why))
                {
                    explain(format_args!("a packet for queue pair {qpn:#x} was dropped: {why}"));
                }
                return;
            }
        };
        if let Some(Subscriber { owner, handle, .. }) = subscriber {
            owner.events.push(*handle, kind);
        }
    }

    /// Ends all that a context still has, as the kernel does when a device is closed. Its memory
    /// may be freed after this.
    pub fn close(&mut self, owner: &Arc<Owner>) {
        let machine = &mut self.adapter.machine;
        let is_own = |other: &Arc<Owner>| Arc::ptr_eq(other, owner);
        self.contexts.retain(|other| !is_own(other));
        for (qpn, _) in self.queue_pairs.extract_if(|_, it| is_own(&it.owner)) {
            machine.destroy(qpn);
        }
        for (key, _) in self.regions.extract_if(|_, it| is_own(it)) {
            machine.shared.memory.deregister(key);
        }
        for (cq, _) in self.completion_queues.extract_if(|_, it| is_own(&it.owner)) {
            machine.shared.completion_queues.remove(cq);
        }
        for (queue, _) in self.receive_queues.extract_if(|_, it| is_own(&it.owner)) {
            machine.shared.receive_queues.remove(queue);
        }
    }
}

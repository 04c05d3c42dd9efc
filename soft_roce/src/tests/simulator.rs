//! Machines on a network of any quality, in virtual time. A seed determines the whole run.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::settings::Faults;
use tensorlane_base::{Error, Rank};

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::faults::Injector;
use crate::icrc::{Flow, gid};
use crate::machine::Machine;
use crate::memory::MemoryRegion;
use crate::packet::NUMBER_MASK;
use crate::work::{Completion, NewQp, Outcome, QpAttributes, ReadRequest, WrId};

pub const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// Just under the largest MTU, so that a SEND takes from one packet to sixteen.
const MAX_MESSAGE: usize = 4032;
const TICK: Duration = Duration::from_micros(10);

pub struct Plan {
    pub ranks: usize,
    pub mtu: usize,
    pub ipv6: bool,
    pub faults: Faults,
    /// The bytes that each socket holds, and how many datagrams a rank takes from it in a tick.
    pub buffer: usize,
    pub intake: usize,
    /// The size of each rank's source, and of its destination for each peer.
    pub region: usize,
}

impl Default for Plan {
    fn default() -> Self {
        let faults = Faults::default();
        Self {
            ranks: 2,
            mtu: 1024,
            ipv6: false,
            faults,
            buffer: 416 << 10,
            intake: 64,
            region: 1 << 16,
        }
    }
}

pub struct Node {
    pub machine: Machine,
    pub address: SocketAddr,
    /// The key of this rank's source.
    pub rkey: u32,
    /// Whether it sends and receives, and whether it takes completions.
    pub is_reachable: bool,
    pub is_polling: bool,
    /// By peer.
    pub links: Vec<Link>,
    source: Vec<u8>,
    socket: VecDeque<(Flow, Vec<u8>)>,
    buffered: usize,
}

pub struct Link {
    pub qp: NewQp,
    pub received: Vec<(u32, Vec<u8>)>,
    pub failure: Option<Error>,
    /// By id, what has been posted and is not done: for a READ, where from, where to and how much.
    pub posted: VecDeque<(u64, Option<[usize; 3]>)>,
    next_id: u64,
    destination: Arc<MemoryRegion>,
}

pub struct Simulator {
    pub plan: Plan,
    pub nodes: Vec<Node>,
    pub now: Duration,
    /// Datagrams that found a socket full.
    pub overflows: usize,
    /// If set, gets every datagram that is sent.
    pub capture: Option<Vec<(Flow, Vec<u8>)>>,
    network: Injector,
}

fn region(mut bytes: Vec<u8>) -> Arc<MemoryRegion> {
    let start = NonNull::new(bytes.as_mut_ptr()).unwrap();
    // SAFETY: the vector is the owner. Moving it leaves its bytes in place, and it is not used
    // again.
    unsafe { MemoryRegion::new(NonNull::slice_from_raw_parts(start, bytes.len()), Arc::new(bytes)) }
}

pub fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

impl Simulator {
    /// Every pair is connected, with sequence numbers that soon wrap.
    pub fn new(plan: Plan) -> Self {
        let rng = &mut Rng::with_seed(plan.faults.seed);
        let mut nodes: Vec<_> = (0..plan.ranks).map(|rank| Node::new(&plan, rank, rng)).collect();
        for (near, far) in (0..plan.ranks).flat_map(|a| (0..plan.ranks).map(move |b| (a, b))) {
            let address = nodes[far].address;
            let remote = nodes[far].links[near].qp;
            let attributes = QpAttributes {
                gid: gid(address.ip()),
                udp_port: Some(address.port()),
                dest_qpn: remote.qpn,
                rq_psn: remote.psn,
                mtu: plan.mtu,
                max_reads: 16,
            };
            let qpn = nodes[near].links[far].qp.qpn;
            nodes[near].machine.connect(qpn, &attributes).unwrap();
        }
        let network = Injector::new(plan.faults, 0);
        Self { plan, nodes, now: Duration::ZERO, overflows: 0, capture: None, network }
    }

    fn record_post(&mut self, rank: Rank, peer: Rank, read: Option<[usize; 3]>) -> WrId {
        let link = &mut self.nodes[rank].links[peer];
        link.posted.push_back((link.next_id, read));
        link.next_id += 1;
        WrId { id: link.next_id - 1, signalled: true }
    }

    pub fn send(&mut self, rank: Rank, peer: Rank, immediate: u32, message: &[u8]) {
        let wr_id = self.record_post(rank, peer, None);
        let node = &mut self.nodes[rank];
        node.machine.post_send(node.links[peer].qp.qpn, wr_id, immediate, message);
    }

    /// Reads from the peer's source. The bytes are checked when it is done.
    pub fn read(&mut self, rank: Rank, peer: Rank, from: usize, offset: usize, len: usize) {
        let wr_id = self.record_post(rank, peer, Some([from, offset, len]));
        let rkey = self.nodes[peer].rkey;
        let node = &mut self.nodes[rank];
        let request = ReadRequest {
            wr_id,
            remote_address: from as u64,
            rkey,
            lkey: peer as u32,
            offset,
            len,
        };
        // SAFETY: there is one thread, and it looks at a destination only between calls.
        unsafe { node.machine.post_read(node.links[peer].qp.qpn, &request).unwrap() };
    }

    /// Lets every rank act once, and then moves the clock to when anything can next happen.
    pub fn step(&mut self) {
        while let Some((flow, bytes)) = self.network.pop(self.now) {
            let node = self.nodes.iter_mut().find(|node| node.address == flow.to).unwrap();
            if node.buffered + bytes.len() > self.plan.buffer / 2 {
                self.overflows += 1;
            } else if node.is_reachable {
                node.buffered += bytes.len();
                node.socket.push_back((flow, bytes));
            }
        }
        (0..self.nodes.len()).for_each(|rank| self.act(rank));
        let deadline = |node: &Node| match node.socket.is_empty() {
            true => node.machine.deadline(),
            false => Some(self.now),
        };
        let next = self.nodes.iter().map(deadline).chain([self.network.deadline()]).flatten().min();
        self.now = next.unwrap_or_default().max(self.now + TICK);
    }

    fn act(&mut self, rank: Rank) {
        let node = &mut self.nodes[rank];
        node.machine.shared.now = self.now;
        for (flow, bytes) in node.socket.drain(..node.socket.len().min(self.plan.intake)) {
            node.buffered -= bytes.len();
            node.machine.handle_datagram(flow, &bytes);
        }
        node.machine.handle_timeout();
        let mut batch = Batch::new(node.address, MAX_SEGMENTS);
        while node.machine.poll_transmit(&mut batch) {
            for datagram in batch.bytes().chunks(batch.segment()).filter(|_| node.is_reachable) {
                self.network.push(self.now, batch.flow, datagram);
                self.capture
                    .iter_mut()
                    .for_each(|capture| capture.push((batch.flow, datagram.to_vec())));
            }
            batch.clear();
        }
        let mut message = [0; MAX_MESSAGE];
        while self.nodes[rank].is_polling
            && let Some(Completion { context: peer, outcome, .. }) =
                self.nodes[rank].machine.poll(&mut message)
        {
            let link = &mut self.nodes[rank].links[peer];
            match outcome {
                Outcome::Received { immediate, len } => {
                    link.received.push((immediate, message[..len].to_vec()));
                }
                Outcome::Done(id) => self.retire(rank, peer, id),
                Outcome::Failed(error) => link.failure = Some(error),
                Outcome::Destroyed => {}
            }
        }
    }

    fn retire(&mut self, rank: Rank, peer: Rank, id: u64) {
        let posted = &mut self.nodes[rank].links[peer].posted;
        let count = 1 + posted.iter().position(|it| it.0 == id).expect("it is done twice");
        for [from, offset, len] in posted.drain(..count).flat_map(|it| it.1).collect::<Vec<_>>() {
            let mut landed = vec![0; len];
            let destination = &self.nodes[rank].links[peer].destination;
            destination.get(offset, len).unwrap().copy_to(&mut landed);
            assert!(*landed == self.nodes[peer].source[from..from + len], "wrong bytes");
        }
    }

    /// Runs until all that was posted is done or has failed.
    pub fn settle(&mut self) {
        let limit = self.now + 4 * RETRY_TIMEOUT;
        let is_busy = |link: &Link| !link.posted.is_empty() && link.failure.is_none();
        while self.nodes.iter().flat_map(|node| &node.links).any(is_busy) {
            assert!(self.now < limit, "a hang, with {:?}", self.plan.faults);
            self.step();
        }
    }

    pub fn failures(&self) -> Vec<String> {
        let links = self.nodes.iter().flat_map(|node| &node.links);
        links.flat_map(|link| &link.failure).map(Error::to_string).collect()
    }
}

impl Node {
    fn new(plan: &Plan, rank: Rank, rng: &mut Rng) -> Self {
        let ip: IpAddr = match plan.ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, rank as u16 + 1).into(),
            false => Ipv4Addr::new(192, 0, 2, rank as u8 + 1).into(),
        };
        let mut machine = Machine::new(RETRY_TIMEOUT, plan.buffer, MAX_MESSAGE);
        let source = random_bytes(rng, plan.region);
        let rkey = u32::MAX;
        assert!(machine.shared.memory.register(rkey, &region(source.clone())));
        let link = |peer: Rank| {
            let psn = NUMBER_MASK - rng.u32(..200);
            let qp = NewQp { qpn: (100 * rank + peer + 2) as u32, psn };
            assert!(machine.create(qp, peer));
            let destination = region(vec![0; plan.region]);
            assert!(machine.shared.memory.register(peer as u32, &destination));
            Link {
                qp,
                received: Vec::new(),
                failure: None,
                posted: VecDeque::new(),
                next_id: 0,
                destination,
            }
        };
        let links = (0..plan.ranks).map(link).collect();
        let address = SocketAddr::new(ip, 4791);
        let socket = VecDeque::new();
        Self {
            machine,
            address,
            rkey,
            is_reachable: true,
            is_polling: true,
            links,
            source,
            socket,
            buffered: 0,
        }
    }
}

/// Three ranks send and read at random, and now and then stop taking completions.
fn simulate(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let mut chance = || rng.choice([0.0, 0.0, 0.01, 0.05, 0.15]).unwrap();
    let faults = Faults {
        drop: chance(),
        duplicate: chance(),
        reorder: chance(),
        delay: chance(),
        corrupt: chance(),
        seed,
    };
    const SLOT: usize = 20_000;
    const STEPS: usize = 100;
    let mut sim = Simulator::new(Plan {
        ranks: 3,
        mtu: 256 << rng.u32(..5),
        ipv6: rng.bool(),
        faults,
        buffer: 64 << rng.u32(10..15),
        intake: rng.usize(1..100),
        region: SLOT * 16,
    });
    let mut sent = vec![vec![Vec::new(); 3]; 3];
    let mut slots = [[0; 3]; 3];
    for _ in 0..STEPS {
        let rank = rng.usize(..3);
        let peer = (rank + rng.usize(1..3)) % 3;
        let len = |rng: &mut Rng, most: usize| match rng.u8(..3) {
            0 => (rng.usize(..4) * sim.plan.mtu).min(most),
            1 => rng.usize(..100),
            _ => rng.usize(..=most),
        };
        if rng.bool() && slots[rank][peer] < 16 {
            let len = len(rng, SLOT);
            sim.read(rank, peer, rng.usize(..15 * SLOT), slots[rank][peer] * SLOT, len);
            slots[rank][peer] += 1;
        } else {
            let len = len(rng, MAX_MESSAGE);
            let burst = if rng.u8(..20) == 0 { 40 } else { 1 };
            for _ in 0..burst {
                let immediate = rng.u32(..);
                let message = random_bytes(rng, len);
                sim.send(rank, peer, immediate, &message);
                sent[rank][peer].push((immediate, message));
            }
        }
        sim.nodes[rng.usize(..3)].is_polling = rng.u8(..4) > 0;
        (0..rng.usize(..4)).for_each(|_| sim.step());
    }
    sim.nodes.iter_mut().for_each(|node| node.is_polling = true);
    sim.settle();
    assert_eq!(sim.failures(), [""; 0]);
    sim.step();
    for (rank, node) in sim.nodes.iter().enumerate() {
        assert!(node.links.iter().zip(&sent).all(|(link, sent)| link.received == sent[rank]));
        assert_eq!(node.machine.shared.window.in_flight(), 0);
    }
}

#[test]
fn every_byte_arrives_once_and_in_order() {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(300, |it| it.parse().unwrap());
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| simulate(seed)).is_ok(), "with seed {seed}");
    }
}

//! Machines on a network of any quality, in virtual time. A seed determines the whole run.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::Rank;
use tensorlane_base::settings::Faults;

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::engine::*;
use crate::faults::Injector;
use crate::icrc::Flow;
use crate::packet::{Atomic, NUMBER_MASK};

pub const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
pub const RECEIVES: usize = 32;
pub const MAX_MESSAGE: usize = 20_000;
/// The key of each rank's source, which peers may only read.
pub const SOURCE: u32 = u32::MAX;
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
    pub max_reads: usize,
    pub ack_delay: Duration,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            ranks: 2,
            mtu: 1024,
            ipv6: false,
            faults: Faults::default(),
            buffer: 416 << 10,
            intake: 64,
            region: 1 << 16,
            max_reads: 16,
            ack_delay: Duration::from_micros(100),
        }
    }
}

pub struct Node {
    pub machine: Machine,
    pub address: SocketAddr,
    /// The key that peers use for this rank's source.
    pub rkey: u32,
    /// Whether it sends and receives, and whether it takes completions.
    pub is_reachable: bool,
    pub is_polling: bool,
    /// By peer.
    pub links: Vec<Link>,
    pub source: Memory,
    socket: VecDeque<(Flow, Vec<u8>)>,
    buffered: usize,
}

pub struct Link {
    pub qpn: u32,
    pub first_psn: u32,
    /// The immediate data of each message, and the bytes of those that were SENDs.
    pub received: Vec<(Option<u32>, Vec<u8>)>,
    pub failure: Option<Violation>,
    /// What has been posted and has not completed.
    pub posted: VecDeque<(u64, Effect)>,
    /// The completions that were not successes.
    pub errors: Vec<(u64, Status)>,
    next_id: u64,
    /// Where our READs and the peer's WRITEs land.
    pub destination: Memory,
    inbox: Memory,
    /// The peer adds 1 to the first word, and our own additions' results land in the rest.
    counter: Memory,
    additions: u64,
}

/// What must be so when a work request has completed.
pub enum Effect {
    None,
    /// These bytes of the peer's source are at this offset of our destination.
    Read(Range<usize>, usize),
    /// The other way round.
    Written(Range<usize>, usize),
    /// So many additions came before it.
    Added(u64),
}

/// A region, and a view of it for checks.
pub struct Memory {
    pub key: u32,
    bytes: NonNull<[u8]>,
}

impl Memory {
    fn new(machine: &mut Machine, key: u32, contents: &[u8], access: Access) -> Self {
        let mut words = vec![0u64; contents.len().div_ceil(8)];
        let start = NonNull::new(words.as_mut_ptr()).unwrap().cast::<u8>();
        let bytes = NonNull::slice_from_raw_parts(start, contents.len());
        // SAFETY: the vector is the owner, and moving it leaves its bytes in place. There is one
        // thread, which looks at them only between calls to the machine.
        let region = unsafe {
            start.as_ptr().copy_from(contents.as_ptr(), contents.len());
            MemoryRegion::new(bytes, 0, 0, access, Some(Arc::new(words)))
        };
        machine.shared.memory.insert(key, region);
        Self { key, bytes }
    }

    pub fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the machine keeps the region, and is not running.
        unsafe { self.bytes.as_ref()[offset..offset + len].to_vec() }
    }

    /// A range, cut into three entries.
    pub fn list(&self, offset: usize, len: usize) -> ScatterList {
        let cuts = [0, len / 3, len - len / 7, len];
        let entry = |cut: &[usize]| Sge {
            address: (offset + cut[0]) as u64,
            len: cut[1] - cut[0],
            key: self.key,
        };
        cuts.windows(2).map(entry).collect()
    }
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
            let attributes = QpAttributes {
                flow: Flow { from: nodes[near].address, to: nodes[far].address },
                peer_is_software: true,
                dest_qpn: nodes[far].links[near].qpn,
                rq_psn: nodes[far].links[near].first_psn,
                sq_psn: nodes[near].links[far].first_psn,
                mtu: plan.mtu,
                access: Access::all(),
                max_reads: plan.max_reads,
                max_dest_reads: plan.max_reads,
                retry_for: RETRY_TIMEOUT,
                rnr_retries: Some(10_000),
                rnr_timer: 12,
                ..QpAttributes::default()
            };
            let node = &mut nodes[near];
            for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
                node.machine.modify(node.links[far].qpn, state, &attributes);
            }
            (0..RECEIVES as u64).for_each(|id| node.post_receive(far, id));
        }
        let network = Injector::new(plan.faults, 0);
        Self { plan, nodes, now: Duration::ZERO, overflows: 0, capture: None, network }
    }

    pub fn post(
        &mut self,
        rank: Rank,
        peer: Rank,
        operation: Operation,
        buffer: Buffer,
        effect: Effect,
    ) {
        let node = &mut self.nodes[rank];
        let link = &mut node.links[peer];
        let id = link.next_id;
        link.next_id += 1;
        link.posted.push_back((id, effect));
        let fenced = id % 11 == 10;
        let request =
            SendRequest { id, operation, buffer, signalled: true, solicited: false, fenced };
        node.machine.post_send(link.qpn, request).unwrap();
    }

    pub fn send(&mut self, rank: Rank, peer: Rank, immediate: u32, message: &[u8]) {
        let operation = Operation::Send { immediate: Some(immediate) };
        self.post(rank, peer, operation, Buffer::Inline(message.into()), Effect::None);
    }

    /// Reads from the peer's source. The bytes are checked when it is done.
    pub fn read(&mut self, rank: Rank, peer: Rank, from: usize, offset: usize, len: usize) {
        let operation = Operation::Read { address: from as u64, rkey: self.nodes[peer].rkey };
        let buffer = Buffer::Registered(self.nodes[rank].links[peer].destination.list(offset, len));
        self.post(rank, peer, operation, buffer, Effect::Read(from..from + len, offset));
    }

    /// Writes from our source, likewise.
    pub fn write(
        &mut self,
        rank: Rank,
        peer: Rank,
        from: Range<usize>,
        offset: usize,
        immediate: Option<u32>,
    ) {
        let rkey = self.nodes[peer].links[rank].destination.key;
        let operation = Operation::Write { address: offset as u64, rkey, immediate };
        let buffer = Buffer::Registered(self.nodes[rank].source.list(from.start, from.len()));
        self.post(rank, peer, operation, buffer, Effect::Written(from, offset));
    }

    /// Adds 1 to the peer's counter, with either atomic.
    pub fn add(&mut self, rank: Rank, peer: Rank) {
        let rkey = self.nodes[peer].links[rank].counter.key;
        let link = &mut self.nodes[rank].links[peer];
        let before = link.additions;
        link.additions += 1;
        let compare_swap = Atomic::CompareSwap { compare: before, swap: before + 1 };
        let operation = if before % 3 == 2 { compare_swap } else { Atomic::FetchAdd(1) };
        let buffer = Buffer::Registered(link.counter.list(8 * link.additions as usize, 8));
        self.post(
            rank,
            peer,
            Operation::Atomic { address: 0, rkey, operation },
            buffer,
            Effect::Added(before),
        );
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
            node.machine.handle_datagram(0, flow, &bytes);
        }
        node.machine.handle_timeout();
        let mut batch = Batch::new(MAX_SEGMENTS);
        while node.machine.poll_transmit(&mut batch) {
            for datagram in batch.bytes().chunks(batch.segment()).filter(|_| node.is_reachable) {
                self.network.push(self.now, batch.flow, datagram);
                self.capture
                    .iter_mut()
                    .for_each(|capture| capture.push((batch.flow, datagram.to_vec())));
            }
            batch.clear();
        }
        while let Some(event) = node.machine.shared.events.pop_front() {
            if let Event::Failed(qpn, violation) = event {
                node.links[peer_of(qpn)].failure = Some(violation);
            }
        }
        while self.nodes[rank].is_polling
            && let Some(completion) = self.nodes[rank].machine.poll(0)
        {
            match completion.opcode {
                Opcode::Receive | Opcode::ReceiveOfWrite => self.nodes[rank].receive(completion),
                _ => self.retire(rank, completion),
            }
        }
    }

    fn retire(&mut self, rank: Rank, WorkCompletion { id, qpn, status, .. }: WorkCompletion) {
        let peer = peer_of(qpn);
        let (oldest, effect) = self.nodes[rank].links[peer].posted.pop_front().unwrap();
        assert_eq!(id, oldest, "completions are out of order");
        if status != Status::Success {
            return self.nodes[rank].links[peer].errors.push((id, status));
        }
        let has_landed = |owner: Rank, other: Rank, from: Range<usize>, offset| {
            let landed = self.nodes[other].links[owner].destination.get(offset, from.len());
            landed == self.nodes[owner].source.get(from.start, from.len())
        };
        assert!(match effect {
            Effect::None => true,
            Effect::Read(from, offset) => has_landed(peer, rank, from, offset),
            Effect::Written(from, offset) => has_landed(rank, peer, from, offset),
            Effect::Added(before) => {
                self.nodes[rank].links[peer].counter.get(8 + 8 * before as usize, 8)
                    == before.to_ne_bytes()
            }
        });
    }

    /// Runs until all that was posted has completed.
    pub fn settle(&mut self) {
        let limit = self.now + 4 * RETRY_TIMEOUT;
        while self.nodes.iter().flat_map(|node| &node.links).any(|link| !link.posted.is_empty()) {
            assert!(self.now < limit, "a hang, with {:?}", self.plan.faults);
            self.step();
        }
    }

    pub fn failures(&self) -> Vec<String> {
        let links = self.nodes.iter().flat_map(|node| &node.links);
        links.flat_map(|link| &link.failure).map(|failure| failure.rule.clone()).collect()
    }
}

fn peer_of(qpn: u32) -> Rank {
    (qpn as usize - 2) % 100
}

impl Node {
    fn new(plan: &Plan, rank: Rank, rng: &mut Rng) -> Self {
        let ip: IpAddr = match plan.ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, rank as u16 + 1).into(),
            false => Ipv4Addr::new(192, 0, 2, rank as u8 + 1).into(),
        };
        let mut machine = Machine::new(plan.buffer);
        machine.shared.ack_delay = plan.ack_delay;
        let cq = machine.shared.completion_queues.insert(CompletionQueue::new(usize::MAX));
        let contents = random_bytes(rng, plan.region);
        let source = Memory::new(&mut machine, SOURCE, &contents, Access::REMOTE_READ);
        let link = |peer: Rank| {
            let qpn = (100 * rank + peer + 2) as u32;
            let receive_queue =
                machine.shared.receive_queues.insert(ReceiveQueue::new(0, RECEIVES, false));
            let send_depth = usize::MAX;
            let init = QpInit {
                is_reliable: true,
                domain: 0,
                send_cq: cq,
                recv_cq: cq,
                receive_queue,
                send_depth,
            };
            assert!(machine.create(qpn, init));
            let mut memory = |kind, len, access| {
                Memory::new(
                    &mut machine,
                    3 * peer as u32 + kind,
                    &vec![0; len],
                    Access::LOCAL_WRITE | access,
                )
            };
            Link {
                qpn,
                first_psn: NUMBER_MASK - rng.u32(..200),
                received: Vec::new(),
                failure: None,
                posted: VecDeque::new(),
                errors: Vec::new(),
                next_id: 0,
                destination: memory(0, plan.region, Access::REMOTE_WRITE),
                inbox: memory(1, RECEIVES * MAX_MESSAGE, Access::empty()),
                counter: memory(2, 1 << 15, Access::REMOTE_ATOMIC),
                additions: 0,
            }
        };
        let links = (0..plan.ranks).map(link).collect();
        Self {
            machine,
            address: SocketAddr::new(ip, 4791),
            rkey: SOURCE,
            is_reachable: true,
            is_polling: true,
            links,
            source,
            socket: VecDeque::new(),
            buffered: 0,
        }
    }

    fn post_receive(&mut self, peer: Rank, id: u64) {
        let link = &self.links[peer];
        let buffer = link.inbox.list(id as usize * MAX_MESSAGE, MAX_MESSAGE);
        self.machine.post_receive(link.qpn, ReceiveRequest { id, buffer }).unwrap();
    }

    fn receive(
        &mut self,
        WorkCompletion { id, qpn, status, opcode, len, immediate, .. }: WorkCompletion,
    ) {
        if status == Status::Success {
            let link = &mut self.links[peer_of(qpn)];
            let len = if opcode == Opcode::Receive { len } else { 0 };
            link.received.push((immediate, link.inbox.get(id as usize * MAX_MESSAGE, len)));
            self.post_receive(peer_of(qpn), id);
        }
    }
}

/// Three ranks send, write, read and add at random, and now and then stop taking completions.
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
    const SLOT: usize = MAX_MESSAGE;
    const SLOTS: usize = 16;
    const STEPS: usize = 100;
    let mut sim = Simulator::new(Plan {
        ranks: 3,
        mtu: 256 << rng.u32(..5),
        ipv6: rng.bool(),
        faults,
        buffer: 64 << rng.u32(10..15),
        intake: rng.usize(1..100),
        region: SLOT * SLOTS,
        max_reads: 1 << rng.u32(..8),
        ack_delay: Duration::from_micros(100) * rng.u32(..2),
    });
    let mut sent = vec![vec![Vec::new(); 3]; 3];
    // The places that are taken in each rank's destination for each peer.
    let mut slots = [[0; 3]; 3];
    for _ in 0..STEPS {
        let rank = rng.usize(..3);
        let peer = (rank + rng.usize(1..3)) % 3;
        let len = match rng.u8(..3) {
            0 => rng.usize(..4) * sim.plan.mtu,
            1 => rng.usize(..100),
            _ => rng.usize(..=SLOT),
        };
        let from = rng.usize(..(SLOTS - 1) * SLOT);
        let immediate = rng.bool().then(|| rng.u32(..));
        let burst = if rng.u8(..20) == 0 { 40 } else { 1 };
        match rng.u8(..5) {
            0 if slots[rank][peer] < SLOTS => {
                sim.read(rank, peer, from, slots[rank][peer] * SLOT, len);
                slots[rank][peer] += 1;
            }
            1 if slots[peer][rank] < SLOTS => {
                sim.write(rank, peer, from..from + len, slots[peer][rank] * SLOT, immediate);
                slots[peer][rank] += 1;
                sent[rank][peer].extend(immediate.map(|_| (immediate, Vec::new())));
            }
            2 => (0..burst).for_each(|_| sim.add(rank, peer)),
            _ => {
                let len = len / burst.min(5);
                for from in from..from + burst {
                    let source = &sim.nodes[rank].source;
                    sent[rank][peer].push((immediate, source.get(from, len)));
                    let buffer = Buffer::Registered(source.list(from, len));
                    sim.post(rank, peer, Operation::Send { immediate }, buffer, Effect::None);
                }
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
        for (peer, link) in node.links.iter().enumerate() {
            assert!(link.received == sent[peer][rank]);
            assert_eq!(link.counter.get(0, 8), sim.nodes[peer].links[rank].additions.to_ne_bytes());
        }
        assert!(node.machine.shared.windows.iter().all(|window| window.in_flight() == 0));
    }
}

#[test]
fn every_byte_arrives_once_and_in_order() {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(300, |it| it.parse().unwrap());
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| simulate(seed)).is_ok(), "with seed {seed}");
    }
}

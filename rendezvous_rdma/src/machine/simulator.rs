//! Three machines on simulated wires, making random calls from a seed while ranks die, go silent
//! and leave. Every tensor's bytes say who sent it and when, and all freed memory is soon reused, so
//! a byte read too late or written too late shows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use fastrand::Rng;
use tensorlane_base::{ErrorKind, Transport};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};
use tensorlane_verbs::Span;
use tensorlane_verbs::sim::{Network, Traits};

use super::drafts::Draft;
use super::request::{NO_ARRIVAL, Outcome, Owner, Want};
use super::*;
use crate::key::Channel;
use crate::parcel::Parcel;
use crate::parcel::{Destination, Header, OfferId};
use crate::wire::Wanted;

const RANKS: usize = 3;
/// Each name has one length, on either side of the inline limit or large enough to grow the arena.
const NAMES: [(&str, usize); 4] = [("a", 8), ("b", 1024), ("c", 1032), ("d", 300_000)];
const CANARY: u8 = 0xc3;

/// Source, destination, step (0 for the user's channel) and index into `NAMES`.
type Flow = (Rank, Rank, u64, usize);

fn key(peer: Rank, (_, _, step, name): Flow) -> Key<'static> {
    let channel = if step == 0 { Channel::User } else { Channel::Step(StepId(step)) };
    Key { peer, channel, name: NAMES[name].0 }
}

fn header(len: usize) -> Header {
    Header { dtype: DType::U8, shape: Shape::new(&[len]).unwrap() }
}

fn mark((from, to, step, name): Flow, count: u32) -> [u8; 8] {
    let flow = u32::from_le_bytes([from as u8, to as u8, step as u8, name as u8]);
    (u64::from(flow) << 32 | u64::from(count)).to_le_bytes()
}

/// Which tensor of `flow` these bytes are.
fn count_in(flow: Flow, bytes: &[u8]) -> u32 {
    let count = u32::from_le_bytes(*bytes.first_chunk().unwrap());
    let whole = bytes.as_chunks().0.iter().all(|word| *word == mark(flow, count));
    assert!(whole && bytes.len() == NAMES[flow.3].1, "wrong bytes in {flow:?}");
    count
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Waiting,
    Got(u32),
    /// Given up, refused for its shape, or short of memory.
    TookNothing,
    Failed,
}

enum Call {
    Receive(Flow, usize),
    /// From any rank. Its flow's source is known once it has matched.
    ReceiveAny(Flow),
    Send(Flow),
    Lookup(Key<'static>, Flow),
    Fetch(Flow),
}

struct Node {
    machine: Machine,
    arena: Arena,
    calls: Vec<(RequestId, Call)>,
    views: Vec<(Flow, u32, Parcel, OfferId)>,
    leases: Vec<(Flow, OfferId, Span)>,
    canaries: VecDeque<BufferMut>,
    /// Sends that are being written, and how far each has got.
    drafts: BTreeMap<Flow, (Draft<'static>, BufferMut, usize)>,
}

enum News {
    Signal(Signal),
    Down,
}

struct World {
    rng: Rng,
    nodes: Vec<Option<Node>>,
    links: BTreeMap<(Rank, Rank), VecDeque<News>>,
    sent: BTreeMap<Flow, u32>,
    fates: BTreeMap<Flow, Vec<Fate>>,
    /// Whether anything has happened that excuses an error on the user's channel.
    faulty: bool,
    step: u64,
    tensors_checked: usize,
    /// Whether a receive has had some of its tensor from a draft.
    has_drafted: bool,
    /// The flows in which a tensor may have been overtaken: one was given back after a later receive
    /// had matched, or a wildcard took one.
    reordered: BTreeSet<Flow>,
    /// How many receives were given up after they had matched.
    given_back: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut rng, networks) = (Rng::with_seed(seed), [Network::new(seed), Network::new(!seed)]);
        if seed % 4 >= 2 {
            networks.iter().for_each(Network::run_short_of_memory);
        }
        let traits = [
            Traits { transport: Transport::Shm, reachable: rng.bool(), views: true },
            Traits { transport: Transport::Tcp, reachable: true, views: false },
        ];
        let node = |rank| {
            let proofs = Box::new(|_| Proofs { ours: [0; 32], theirs: [0; 32] });
            let config = Config {
                rank,
                size: RANKS,
                offer_limit: 1024,
                by_name: false,
                proofs,
                description: Vec::new(),
            };
            let arena = Arena::new(None, None, Waker::noop().clone());
            let providers = networks.iter().zip(traits).map(|(net, it)| net.provider(rank, it));
            let machine = Machine::new(config, arena.clone(), providers.collect());
            let (calls, views, leases, canaries, drafts) = Default::default();
            Some(Node { machine, arena, calls, views, leases, canaries, drafts })
        };
        let (nodes, (links, sent, fates)) = ((0..RANKS).map(node).collect(), Default::default());
        Self {
            rng,
            nodes,
            links,
            sent,
            fates,
            faulty: false,
            step: 1,
            tensors_checked: 0,
            has_drafted: false,
            reordered: BTreeSet::new(),
            given_back: 0,
        }
    }

    fn tensor(node: &Node, flow: Flow, count: u32) -> Tensor {
        let Header { dtype, shape } = header(NAMES[flow.3].1);
        let mut buffer = node.arena.allocate(shape.elements()).unwrap();
        buffer.as_chunks_mut().0.fill(mark(flow, count));
        raw::from_parts(dtype, shape, buffer.freeze()).unwrap()
    }

    fn send(&mut self, node: &mut Node, flow: Flow) {
        let (key, len) = (key(flow.1, flow), NAMES[flow.3].1);
        let count = *self.sent.entry(flow).or_default();
        if node.drafts.contains_key(&flow) {
            self.write_draft(node, flow);
        } else if node.machine.should_draft(key, len) && self.rng.bool() {
            let mut buffer = node.arena.allocate(len).unwrap();
            buffer.fill(CANARY);
            let draft = node.machine.begin_draft(key, header(len), buffer.place().unwrap(), len);
            node.drafts.insert(flow, (draft.unwrap(), buffer, 0));
        } else {
            let sent = node.machine.send(key, &Self::tensor(node, flow, count), self.rng.bool());
            self.note_sent(node, flow, sent);
        }
    }

    fn write_draft(&mut self, node: &mut Node, flow: Flow) {
        let (draft, mut buffer, start) = node.drafts.remove(&flow).unwrap();
        let end = buffer.len().min(start + self.rng.usize(1..6) * draft.piece());
        buffer[start..end].as_chunks_mut().0.fill(mark(flow, self.sent[&flow]));
        if end < buffer.len() {
            node.machine.show_draft(&draft, end);
            node.drafts.insert(flow, (draft, buffer, end));
        } else {
            let sent = node.machine.finish_draft(draft, buffer.freeze(), self.rng.bool());
            self.note_sent(node, flow, sent);
        }
    }

    fn note_sent(&mut self, node: &mut Node, flow: Flow, sent: Result<Option<RequestId>>) {
        match sent {
            Ok(request) => {
                *self.sent.entry(flow).or_default() += 1;
                node.calls.extend(request.map(|id| (id, Call::Send(flow))));
            }
            Err(error) => assert!(self.faulty || flow.2 != 0, "{error}"),
        }
    }

    fn receive(&mut self, node: &mut Node, flow: Flow, may_misfit: bool) {
        let mut taken = None;
        if self.rng.bool() && node.machine.may_take_directly(key(flow.0, flow)) {
            let mut take = |_: &Message<'_>, bytes: tensorlane_tensor::SharedBytes<'_>| {
                let mut copy = Vec::new();
                bytes.append_to(&mut copy);
                taken.replace(count_in(flow, &copy)).is_none()
            };
            let mut polls =
                (0..5).map(|_| node.machine.poll_for(key(flow.0, flow), 2000, &mut take));
            polls.find(|&polled| polled != Polled::Idle);
        }
        if let Some(count) = taken {
            return self.fates.entry(flow).or_default().push(Fate::Got(count));
        }
        let want = match self.rng.u8(..3) {
            0 => Want::Copy,
            1 => Want::View,
            _ => {
                let len = NAMES[flow.3].1 + usize::from(may_misfit && self.rng.u8(..8) == 0);
                let buffer = BufferMut::new(&node.arena, len).unwrap();
                Want::Into(Destination { header: header(len), buffer })
            }
        };
        if may_misfit && flow.2 == 0 && self.rng.u8(..8) == 0 {
            let id = node.machine.receive_any(&[0, 1, 2], NAMES[flow.3].0, want);
            return node.calls.push((id, Call::ReceiveAny(flow)));
        }
        let fates = self.fates.entry(flow).or_default();
        let id = node.machine.receive(key(flow.0, flow), want, Owner::Caller);
        node.calls.push((id, Call::Receive(flow, fates.len())));
        fates.push(Fate::Waiting);
    }

    fn abandon(&mut self, node: &mut Node, index: usize) {
        let (id, call) = node.calls.swap_remove(index);
        let request = &node.machine.requests.all[id];
        let has_matched = request.arrival != NO_ARRIVAL;
        self.given_back += usize::from(has_matched);
        let key = match call {
            Call::Receive(flow, index) => {
                let has_lost = flow.2 != 0 && !matches!(request.stage, request::Stage::Posted(_));
                self.fates.get_mut(&flow).unwrap()[index] =
                    if has_lost { Fate::Failed } else { Fate::TookNothing };
                if has_matched {
                    self.note_given_back(flow, index);
                }
                key(flow.0, flow)
            }
            Call::ReceiveAny(flow) => key(Key::ANY_PEER, flow),
            Call::Lookup(key, _) => key,
            Call::Send(flow) | Call::Fetch(flow) => key(0, flow),
        };
        if self.rng.bool()
            && node.machine.is_landing(id)
            && let Some(spare) = node.machine.spare_destination(id)
            && let Ok(mut own) = node.machine.redirect(id, spare)
        {
            own.buffer.fill(CANARY);
            node.canaries.push_back(own.buffer);
        }
        node.machine.abandon(key, id);
    }

    fn note_given_back(&mut self, flow: Flow, index: usize) {
        if self.fates[&flow][index + 1..].iter().any(|&fate| fate != Fate::TookNothing) {
            self.reordered.insert(flow);
        }
    }

    fn collect(&mut self, node: &mut Node) {
        let requests = &node.machine.requests;
        // Its rank may die before a wildcard that has matched is collected.
        for (id, call) in &node.calls {
            if let &Call::ReceiveAny((_, to, step, name)) = call {
                self.reordered.insert((requests.all[*id].peer, to, step, name));
            }
        }
        self.has_drafted |= requests.all.iter().any(|it| it.1.drafted.is_some_and(|it| it.len > 0));
        for (id, call) in node.calls.extract_if(.., |it| requests.is_done(it.0)).collect::<Vec<_>>()
        {
            let (Call::Receive(mut flow, _)
            | Call::ReceiveAny(mut flow)
            | Call::Send(mut flow)
            | Call::Lookup(_, mut flow)
            | Call::Fetch(mut flow)) = call;
            let has_claim = node.machine.requests.all[id].claim.is_some();
            let (outcome, receipt) = node.machine.collect(key(flow.0, flow), id);
            if let Call::ReceiveAny(_) = call {
                flow.0 = receipt.source;
            }
            // As a caller does who is interrupted, or has no room on its GPU.
            if let (Call::Receive(_, index), 0) = (&call, flow.2)
                && !matches!(outcome, Outcome::Failed(..))
                && self.rng.u8(..16) == 0
            {
                node.machine.give_back(key(flow.0, flow), receipt, outcome);
                self.fates.get_mut(&flow).unwrap()[*index] = Fate::TookNothing;
                self.note_given_back(flow, *index);
                continue;
            }
            let fate = match outcome {
                Outcome::Received(parcel) => Fate::Got(count_in(flow, &parcel.buffer)),
                Outcome::Filled(into) => Fate::Got(count_in(flow, &into.buffer)),
                Outcome::Viewed(view, offer) => {
                    let count = count_in(flow, &view.buffer);
                    node.views.push((flow, count, view, offer));
                    Fate::Got(count)
                }
                Outcome::Leased(_, offer, span) => {
                    node.leases.push((flow, offer, span));
                    continue;
                }
                Outcome::Released => continue,
                Outcome::Failed(error, _) => match error.kind() {
                    ErrorKind::InvalidArgument | ErrorKind::NotFound => Fate::TookNothing,
                    ErrorKind::ResourceExhausted if flow.2 == 0 => Fate::TookNothing,
                    _ if self.faulty || flow.2 != 0 => Fate::Failed,
                    _ => panic!("{flow:?} failed for no reason: {error}"),
                },
            };
            self.tensors_checked += usize::from(matches!(fate, Fate::Got(_)));
            match (call, fate) {
                (Call::Receive(_, index), _) => {
                    self.fates.get_mut(&flow).unwrap()[index] = fate;
                    if has_claim {
                        self.note_given_back(flow, index);
                    }
                }
                (Call::ReceiveAny(_), Fate::Got(_) | Fate::Failed) if flow.0 < RANKS => {
                    self.fates.entry(flow).or_default().push(fate);
                }
                _ => {}
            }
        }
    }

    fn drop_view(node: &mut Node) {
        if let Some((flow, count, view, offer)) = node.views.pop() {
            assert_eq!(count_in(flow, &view.buffer), count, "a view changed under its holder");
            drop(view);
            node.machine.release(flow.0, offer, NAMES[flow.3].1);
        }
    }

    fn plant_canary(&mut self, node: &mut Node) {
        let mut canary = node.arena.allocate(NAMES[self.rng.usize(2..4)].1).unwrap();
        canary.fill(CANARY);
        node.canaries.push_back(canary);
        if node.canaries.len() > 3 {
            let oldest = node.canaries.pop_front().unwrap();
            assert!(
                oldest.iter().all(|&byte| byte == CANARY),
                "a late read landed in reused memory"
            );
        }
    }

    fn use_publishing(&mut self, node: &mut Node, rank: Rank, other: Rank, name: usize) {
        let published = |owner| (owner, owner, 0, name);
        match (self.rng.u8(..5), node.leases.last()) {
            (0, _) => {
                let tensor = Self::tensor(node, published(rank), self.rng.u32(..));
                let _ = node.machine.publish(
                    NAMES[name].0,
                    self.rng.bool().then(|| Publication { parcel: tensor.into(), set: None }),
                );
            }
            (1, _) if other != rank => {
                let (key, id) = node.machine.look_up(other, NAMES[name].0, Wanted::Tensor);
                node.calls.push((id, Call::Lookup(key, published(other))));
            }
            (2, Some(&(flow, offer, _))) => {
                node.leases.pop();
                node.machine.end_lease(flow.0, offer);
            }
            (_, Some(&(flow, offer, span))) => {
                let id =
                    node.machine.read_lease((flow.0, offer), &header(span.len), span, Want::Copy);
                node.calls.push((id, Call::Fetch(flow)));
            }
            _ => {}
        }
    }

    /// Polls once and hears one piece of news. Says whether anything happened.
    fn advance(&mut self, node: &mut Node, rank: Rank, other: Rank) -> bool {
        node.machine.handle_control();
        let news = self.links.entry((other, rank)).or_default().pop_front();
        let heard = news.is_some();
        match news {
            Some(News::Signal(signal)) => node.machine.handle_signal(other, signal),
            Some(News::Down) => node.machine.handle_down(other, error!(Unavailable, "it is down")),
            None => {}
        }
        node.machine.poll() || heard
    }

    /// Runs `action` on a live rank, then does what its endpoint would do.
    fn on(&mut self, rank: Rank, action: impl FnOnce(&mut Self, &mut Node) -> bool) -> bool {
        let Some(mut node) = self.nodes[rank].take() else { return false };
        let result = action(self, &mut node);
        while let Some((to, signal)) = node.machine.poll_signal() {
            self.links.entry((rank, to)).or_default().push_back(News::Signal(signal));
        }
        if node.machine.closing && node.machine.is_met(Goal::Settled) {
            let _ = node.machine.finish_close(None);
            self.collect(&mut node);
            assert!(node.calls.is_empty(), "a call outlived close");
            (0..node.views.len()).for_each(|_| Self::drop_view(&mut node));
            self.announce_down(rank);
        } else {
            self.collect(&mut node);
            self.nodes[rank] = Some(node);
        }
        result
    }

    fn announce_down(&mut self, rank: Rank) {
        for other in (0..RANKS).filter(|&other| other != rank) {
            self.links.entry((rank, other)).or_default().push_back(News::Down);
        }
    }

    fn act(&mut self) {
        let (rank, other, name) =
            (self.rng.usize(..RANKS), self.rng.usize(..RANKS), self.rng.usize(..4));
        let step = if self.rng.bool() { 0 } else { self.step + self.rng.u64(..2) };
        self.on(rank, |world, node| {
            match world.rng.u8(..100) {
                0..10 => world.send(node, (rank, other, step, name)),
                10..20 => world.receive(node, (other, rank, step, name), true),
                20..23 => {
                    let index = world.rng.choice(0..node.calls.len());
                    index.into_iter().for_each(|index| world.abandon(node, index));
                }
                23..25 => Self::drop_view(node),
                25..30 => world.plant_canary(node),
                30..36 => world.use_publishing(node, rank, other, name),
                36 if step != 0 => {
                    node.machine.abort_step(StepId(step), error!(Aborted, "!"), &[0, 1, 2])
                }
                37 => {
                    world.step += u64::from(rank == 0);
                    node.machine.retire_steps(StepId(world.step), &[]);
                }
                38..42 => {
                    let flow = world.rng.choice(node.drafts.keys()).copied();
                    flow.into_iter().for_each(|flow| world.write_draft(node, flow));
                }
                _ => _ = world.advance(node, rank, other),
            }
            true
        });
    }

    fn fault(&mut self) {
        self.faulty = true;
        let rank = self.rng.usize(..RANKS);
        match self.rng.u8(..3) {
            0 => {
                self.nodes[rank] = None;
                self.announce_down(rank);
            }
            1 => {
                _ = self.on(rank, |_, node| {
                    node.machine.begin_close();
                    true
                })
            }
            // The others give up on a rank that is in fact alive, and may go on reading.
            _ => {
                self.announce_down(rank);
                for other in (0..RANKS).filter(|&other| other != rank) {
                    self.links.entry((other, rank)).or_default().push_back(News::Down);
                }
            }
        }
    }

    fn settle(&mut self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 30 {
            quiet_rounds += 1;
            for (rank, other) in (0..RANKS * RANKS).map(|n| (n / RANKS, n % RANKS)) {
                if self.on(rank, |world, node| world.advance(node, rank, other)) {
                    quiet_rounds = 0;
                }
            }
        }
    }

    /// Gives every call its other half, ends every step, and lets go of everything.
    fn wind_down(&mut self) {
        for rank in 0..RANKS {
            self.on(rank, |world, node| {
                let is_wildcard = |it: &(_, Call)| matches!(it.1, Call::ReceiveAny(_));
                while let Some(index) = node.calls.iter().position(is_wildcard) {
                    world.abandon(node, index);
                }
                true
            });
        }
        self.settle();
        let flows = self.sent.keys().chain(self.fates.keys()).filter(|flow| flow.2 == 0).copied();
        for flow in flows.collect::<Vec<_>>() {
            for _ in 0..100 {
                let fates = self.fates.entry(flow).or_default().iter();
                let receives = fates.filter(|&&fate| fate != Fate::TookNothing).count() as u32;
                match receives.cmp(self.sent.entry(flow).or_default()) {
                    std::cmp::Ordering::Equal => break,
                    std::cmp::Ordering::Less => self.on(flow.1, |world, node| {
                        world.receive(node, flow, false);
                        true
                    }),
                    std::cmp::Ordering::Greater => self.on(flow.0, |world, node| {
                        world.send(node, flow);
                        true
                    }),
                };
            }
        }
        self.settle();
        for rank in 0..RANKS {
            self.on(rank, |world, node| {
                while let Some(&flow) = node.drafts.keys().next() {
                    world.write_draft(node, flow);
                }
                node.machine.retire_steps(StepId(world.step + 2), &[]);
                (0..node.views.len()).for_each(|_| Self::drop_view(node));
                node.leases
                    .drain(..)
                    .for_each(|(flow, offer, _)| node.machine.end_lease(flow.0, offer));
                node.machine.published.clear();
                node.canaries.clear();
                true
            });
        }
        self.settle();
    }

    /// After a fault, failed receives can balance the sends while a tensor still waits in the table.
    fn take_what_was_given_back(&mut self) {
        let next = |node: &Node, rank| {
            let (key, _) =
                node.machine.table.items().find(|it| matches!(it.1, Item::GivenBack(_)))?;
            Some((key.peer, rank, 0, NAMES.iter().position(|it| it.0 == key.name)?))
        };
        for rank in 0..RANKS {
            while self.faulty
                && let Some(flow) = self.nodes[rank].as_ref().and_then(|it| next(it, rank))
            {
                self.on(rank, |world, node| {
                    world.receive(node, flow, false);
                    true
                });
                self.wind_down();
            }
        }
    }

    /// Whether any receive still lacks its send, or any send its receive.
    fn is_unbalanced(&self) -> bool {
        self.sent.keys().chain(self.fates.keys()).any(|flow| {
            let fates = self.fates.get(flow).into_iter().flatten();
            let receives = fates.filter(|&&fate| fate != Fate::TookNothing).count() as u32;
            flow.2 == 0 && receives != self.sent.get(flow).copied().unwrap_or(0)
        })
    }

    fn check(&self) {
        assert!(self.faulty || !self.is_unbalanced());
        for node in self.nodes.iter().flatten() {
            assert!(!node.machine.closing, "a close never ended");
            assert!(node.calls.is_empty() && node.machine.requests.all.is_empty(), "a call hangs");
            assert_eq!(node.arena.usage().in_use, 0, "memory is held for nobody");
        }
        for (flow, fates) in &self.fates {
            let taking = fates.iter().filter(|&&fate| fate != Fate::TookNothing);
            let whole = taking.take_while(|&&fate| fate != Fate::Failed);
            let count = |fate: &Fate| if let Fate::Got(count) = *fate { Some(count) } else { None };
            let mut got = Vec::from_iter(whole.map_while(count));
            if self.reordered.contains(flow) {
                got.sort_unstable();
                if self.faulty {
                    assert!(got.is_sorted_by(|a, b| a < b), "{flow:?} came twice: {fates:?}");
                    continue;
                }
            }
            let is_whole = got.iter().copied().eq(0..got.len() as u32);
            assert!(is_whole, "{flow:?} is out of order, or has lost one: {fates:?}");
        }
    }
}

struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

#[test]
fn random_calls_and_faults_give_the_right_bytes_or_an_error() {
    let count = std::env::var("SIMULATOR_SEEDS").map_or(300, |count| count.parse().unwrap());
    let mut checked = 0;
    let mut drafted = 0;
    let mut given_back = 0;
    for seed in (0..count as u64).map(Seed) {
        let mut world = World::new(seed.0);
        for _ in 0..1500 {
            world.act();
            if seed.0 % 2 == 1 && world.rng.u16(..700) == 0 {
                world.fault();
            }
        }
        // A receive that takes nothing needs a second helping.
        for round in 0..20 {
            if round < 3 || (world.is_unbalanced() && (!world.faulty || round < 8)) {
                world.wind_down();
            }
        }
        world.take_what_was_given_back();
        world.check();
        given_back += world.given_back;
        checked += world.tensors_checked;
        drafted += usize::from(world.has_drafted);
    }
    assert!(checked > 50 * count, "the simulation moved too little: {checked}");
    assert!(given_back > count, "too few receives were given up after matching: {given_back}");
    assert!(drafted > count / 20, "drafts were of use in too few runs: {drafted}");
}

#[test]
fn a_send_that_is_declined_after_a_warning_of_an_abort_fails_with_its_cause() {
    let (mut world, flow, cause) =
        (World::new(0), (0, 1, 0, 3), error!(Aborted, "the disk is full"));
    let node = world.nodes[0].as_mut().unwrap();
    let send = node.machine.send(key(1, flow), &World::tensor(node, flow, 0), true).unwrap();
    node.machine.questions.doom = Some(cause.clone());
    world.settle();
    world.nodes[1].as_mut().unwrap().machine.begin_close();
    // The decline comes first, as it may when the cluster's link is slow.
    let [Some(sender), Some(receiver), _] = &mut world.nodes[..] else { unreachable!() };
    (0..1000).for_each(|_| _ = receiver.machine.poll() | sender.machine.poll());
    let outcome = sender.machine.requests.take(send.unwrap());
    assert!(matches!(outcome, Outcome::Failed(error, _) if error == cause));
}

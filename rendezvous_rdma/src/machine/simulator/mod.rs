//! Three machines on simulated wires, making random calls from a seed while ranks die, go silent
//! and leave. Every tensor's bytes say who sent it and when, and all freed memory is soon reused, so
//! a byte read too late or written too late shows.

mod calls;
mod ending;
mod flow;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use fastrand::Rng;
use tensorlane_base::{Rank, error};
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::sim::{Network, Traits};
use tensorlane_transport::{Capabilities, Proofs, Span};

use self::flow::{Flow, key};
use super::drafts::Draft;
use super::request::{Outcome, RequestId};
use super::{Config, Goal, Machine, Signal};
use crate::key::{Key, StepId};
use crate::parcel::{OfferId, Parcel};

const RANKS: usize = 3;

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
        let mut rng = Rng::with_seed(seed);
        let networks = [Network::new(seed), Network::new(!seed)];
        if seed % 4 >= 2 {
            networks.iter().for_each(Network::run_short_of_memory);
        }
        let traits = [
            Traits { capabilities: Capabilities::SHM, reachable: rng.bool() },
            Traits { capabilities: Capabilities::tcp(1 << 20), reachable: true },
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
        let nodes = (0..RANKS).map(node).collect();
        let (links, sent, fates) = Default::default();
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
        let rank = self.rng.usize(..RANKS);
        let other = self.rng.usize(..RANKS);
        let name = self.rng.usize(..4);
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
    let mut world = World::new(0);
    let flow = (0, 1, 0, 3);
    let cause = error!(Aborted, "the disk is full");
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

//! Eight ranks on three hosts work without rest while faults strike them.
//!
//! Here no rank is replaced, as they are in `turnover`, so the soak is a series of jobs. Survivors keep
//! their processes from one to the next, which is what shows a leak. A job is some phases, each a
//! fixed amount of seeded work with one fault in the midst of it.
//!
//! It goes on for `SOAK_SECONDS` and `SOAK_FAULTS`, and at least until each kind of fault has struck.
//! The soaks of the network alone go on until `SOAK_NETWORK_FAULTS` have struck on each transport.
//! `SOAK_SEED` chooses the work and the faults, but cannot repeat their timing.

mod collectives;
mod phase;
mod rank;
mod steps;
mod storm;
mod streams;
mod turnover;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;

use self::phase::Fault::{self, *};
use self::phase::{DECK, FAULTS, HOSTS, Phase, RANKS};
use crate::harness::*;

/// `auto` is `shm` within a host and `tcp` between hosts.
const TRANSPORTS: [&str; 4] = ["auto", "soft-roce", "auto", "tcp"];
/// A job ends when it has fewer members, or has had this many phases.
const QUORUM: usize = 6;
const PHASES: usize = 12;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// This rank is never killed, so that one process sees the whole soak.
const ELDER: usize = 4;

fn setting(name: &str) -> u64 {
    env::var(name).map_or(0, |it| it.parse().unwrap())
}

struct Conductor {
    job: Job,
    network: Network,
    hosts: [Host; 3],
    rng: Rng,
    /// The ranks that have a process, and those of them that the job has not lost.
    running: Vec<usize>,
    members: Vec<usize>,
    /// How many faults the storms have had.
    blows: usize,
    totals: BTreeMap<String, usize>,
}

#[test]
fn no_wrong_byte_hang_panic_or_leak() {
    if !is_isolated() {
        return;
    }
    let mut it = Conductor::new(|job| job);
    let start = Instant::now();
    let mut faults = 0;
    let mut deck = Vec::new();
    let is_over = |faults| {
        faults >= DECK.len().max(setting("SOAK_FAULTS") as usize)
            && start.elapsed().as_secs() >= setting("SOAK_SECONDS")
    };
    for transport in TRANSPORTS.iter().cycle() {
        it.join(transport);
        for _ in 0..PHASES {
            if deck.is_empty() {
                deck.extend(DECK);
                it.rng.shuffle(&mut deck);
            }
            it.phase(deck.pop().unwrap());
            faults += 1;
            if it.members.len() < QUORUM || is_over(faults) {
                break;
            }
        }
        it.leave();
        if is_over(faults) {
            break;
        }
    }
    it.finish(faults, start, &["calls given up", "calls failed"]);
}

/// Storms on jobs over `transport`. The link timeout is short, so that most faults end some wire.
fn storms(transport: &str, prepare: fn(Job) -> Job, expected: &[&str]) {
    if !is_isolated() {
        return;
    }
    let mut it = Conductor::new(|job| prepare(job).with("TENSORLANE_LINK_TIMEOUT", "200ms"));
    let start = Instant::now();
    let is_over = |it: &Conductor| {
        it.blows >= (setting("SOAK_NETWORK_FAULTS") as usize).max(3 * storm::BLOWS.len())
            && expected.iter().all(|what| it.totals.get(*what) > Some(&0))
    };
    while !is_over(&it) {
        it.join(transport);
        for _ in 0..PHASES {
            it.phase(Storm);
            if is_over(&it) {
                break;
            }
        }
        it.leave();
        assert!(
            it.blows < 200 || expected.iter().all(|what| it.totals[*what] > 0),
            "{:#?}",
            it.totals
        );
    }
    let blows = it.blows;
    it.finish(blows, start, expected);
}

#[test]
fn storms_cost_nothing_on_tcp() {
    storms("tcp", |job| job, &["reconnections"]);
}

#[test]
fn storms_cost_nothing_on_soft_roce() {
    storms("soft-roce", |job| job, &["soft-roce.rail_failures"]);
}

#[test]
fn storms_cost_nothing_on_ofi() {
    storms("ofi", |job| job.with("FI_PROVIDER", "tcp"), &["reconnections"]);
}

/// Under `auto`, so that a pair which loses every rail may go over to `tcp`.
#[test]
fn storms_cost_nothing_on_verbs() {
    storms("auto", |job| job.on_software_device(&["--devices=2"]), &["verbs.rail_recoveries"]);
}

impl Conductor {
    fn new(prepare: impl FnOnce(Job) -> Job) -> Self {
        let job = Job::of(RANKS).with_peer_timeout(PEER_TIMEOUT).alone();
        let job = job.with("TENSORLANE_BIND", "off").define(rank::main);
        let mut network = Network::new();
        let hosts = [(); 3].map(|()| network.host_on_both_rails(9000));
        Self {
            job: prepare(job.on(&HOSTS.map(|it| &hosts[it]))),
            network,
            hosts,
            rng: Rng::with_seed(setting("SOAK_SEED")),
            running: Vec::new(),
            members: Vec::new(),
            blows: 0,
            totals: BTreeMap::new(),
        }
    }

    /// Checks that there was some of each kind of work, and of `expected`.
    fn finish(self, faults: usize, start: Instant, expected: &[&str]) {
        let seed = setting("SOAK_SEED");
        println!("Seed {seed}: {faults} faults in {:.0?}; {:#?}", start.elapsed(), self.totals);
        for &work in ["tensors", "sets", "collectives", "steps"].iter().chain(expected) {
            assert!(self.totals.get(work) > Some(&0), "there were no {work}");
        }
        self.running.iter().for_each(|&rank| self.job.tell(rank, "exit"));
        self.job.finish();
    }

    /// Strikes until every rank has ended its phase, and gives what they say.
    fn storm(&mut self) -> Vec<String> {
        let is_over = AtomicBool::new(false);
        let mut blows = Vec::new();
        let said = thread::scope(|scope| {
            scope.spawn(|| {
                let has_ended = || is_over.load(Relaxed);
                while !has_ended() || blows.is_empty() {
                    let first = self.blows + blows.len();
                    let rng = &mut self.rng;
                    blows.extend(storm::burst(&self.network, &self.hosts, first, rng, has_ended));
                }
            });
            let hear = || Vec::from_iter(self.members.iter().map(|&rank| self.job.hear(rank)));
            let said = catch_unwind(AssertUnwindSafe(hear));
            is_over.store(true, Relaxed);
            said.unwrap_or_else(|panic| resume_unwind(panic))
        });
        self.blows += blows.len();
        blows.iter().for_each(|blow| self.count(format!("faults: {blow:?}"), 1));
        said
    }

    fn order_all(&mut self, order: &str) {
        self.running.iter().for_each(|&rank| self.job.tell(rank, order));
        self.collect(self.running.clone());
    }

    fn collect(&mut self, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| self.add(&self.job.hear(rank)));
    }

    fn add(&mut self, tally: &str) {
        let tally: BTreeMap<String, usize> = serde_json::from_str(tally).unwrap();
        tally.into_iter().for_each(|(what, n)| self.count(what, n));
    }

    fn count(&mut self, what: String, n: usize) {
        *self.totals.entry(what).or_default() += n;
    }

    fn join(&mut self, transport: &str) {
        println!("A job over {transport}");
        self.count(format!("jobs over {transport}"), 1);
        (0..RANKS).filter(|it| !self.running.contains(it)).for_each(|rank| self.job.spawn(rank));
        self.running = (0..RANKS).collect();
        self.members = (0..RANKS).collect();
        self.order_all(&format!("join {transport}"));
    }

    fn leave(&mut self) {
        self.order_all("settle");
        self.order_all(if self.members.len() == RANKS { "leave whole" } else { "leave broken" });
    }

    fn phase(&mut self, fault: Fault) {
        let mortals = self.members.iter().filter(|&&it| fault != Kill || it != ELDER);
        let victim = self.rng.choice(Vec::from_iter(mortals.copied())).unwrap();
        let kind = FAULTS.iter().position(|&it| it == fault);
        let order =
            serde_json::to_string(&(self.rng.u64(..), kind, victim, &self.members)).unwrap();
        let phase = Phase::parse(&order);
        println!("  {phase:?}");
        self.count(format!("faults: {:?}", phase.fault), 1);
        self.members.iter().for_each(|&rank| self.job.tell(rank, format!("work {order}")));

        self.job.expect(victim, "now");
        match phase.fault {
            Kill => {
                self.job.kill(victim);
                self.running.retain(|&it| it != victim);
            }
            Freeze => self.job.signal(victim, Signal::STOP),
            Pause => {
                self.job.signal(victim, Signal::STOP);
                thread::sleep(Duration::from_millis(self.rng.u64(..1000)));
                self.job.signal(victim, Signal::CONT);
            }
            Loss => {
                let share = self.rng.u32(2..=20);
                self.network.filter(&format!("ip version 4 numgen random mod 1000 < {share} drop"));
            }
            Partition => {
                let ip = self.hosts[HOSTS[victim]].address(0);
                self.network.filter(&format!("ip saddr {ip} drop; ip daddr {ip} drop"));
            }
            // The victim does it.
            Cancel => {}
            Storm => return self.storm().iter().for_each(|tally| self.add(tally)),
        }
        self.collect(phase.members.iter().copied().filter(|&it| it != victim));
        if phase.fault == Freeze {
            self.job.signal(victim, Signal::CONT);
        }
        self.collect((phase.fault != Kill).then_some(victim));
        self.network.filter("");
        self.members.retain(|&it| !phase.is_struck_off(it));
    }
}

//! Eight ranks on three hosts work without rest while faults strike them.
//!
//! A rank that has gone cannot come back to its job, so the soak is a series of jobs. Survivors keep
//! their processes from one to the next, which is what shows a leak. A job is some phases, each a
//! fixed amount of seeded work with one fault in the midst of it.
//!
//! It goes on for `SOAK_SECONDS` and `SOAK_FAULTS`, and at least until each kind of fault has struck.
//! `SOAK_SEED` chooses the work and the faults, but cannot repeat their timing.

mod collectives;
mod phase;
mod rank;
mod steps;
mod streams;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;

use self::phase::Fault::*;
use self::phase::{DECK, HOSTS, Phase, RANKS};
use crate::harness::*;

/// `auto` is `shm` within a host and `tcp` between hosts.
const TRANSPORTS: [&str; 4] = ["auto", "soft-roce", "auto", "tcp"];
/// A job ends when it has fewer members, or has had this many phases.
const QUORUM: usize = 6;
const PHASES: usize = 12;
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
    totals: BTreeMap<String, usize>,
}

#[test]
fn no_wrong_byte_hang_panic_or_leak() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(RANKS).with_peer_timeout(Duration::from_secs(5)).alone();
    let job = job.with("TENSORLANE_BIND", "off").define(rank::main);
    let mut network = Network::new();
    let hosts = [(); 3].map(|()| network.host(9000));
    let job = job.on(&HOSTS.map(|it| &hosts[it]));
    let seed = setting("SOAK_SEED");
    let (running, members, totals) = Default::default();
    let mut it =
        Conductor { job, network, hosts, rng: Rng::with_seed(seed), running, members, totals };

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
                deck.extend(0..DECK.len());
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
    println!("Seed {seed}: {faults} faults in {:.0?}; {:#?}", start.elapsed(), it.totals);
    for work in ["tensors", "sets", "collectives", "steps", "calls given up", "calls failed"] {
        assert!(it.totals.contains_key(work), "there were no {work}");
    }
    it.running.iter().for_each(|&rank| it.job.tell(rank, "exit"));
    it.job.finish();
}

impl Conductor {
    fn order_all(&mut self, order: &str) {
        self.running.iter().for_each(|&rank| self.job.tell(rank, order));
        self.collect(self.running.clone());
    }

    fn collect(&mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            let tally: BTreeMap<String, usize> =
                serde_json::from_str(&self.job.hear(rank)).unwrap();
            tally.into_iter().for_each(|(what, n)| self.count(what, n));
        }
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

    fn phase(&mut self, card: usize) {
        let mortals = self.members.iter().filter(|&&it| DECK[card] != Kill || it != ELDER);
        let victim = self.rng.choice(Vec::from_iter(mortals.copied())).unwrap();
        let order =
            serde_json::to_string(&(self.rng.u64(..), card, victim, &self.members)).unwrap();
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

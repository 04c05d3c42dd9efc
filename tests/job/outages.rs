//! A pair on two hosts keeps exchanging tensors while its network fails and comes back.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

use crate::harness::*;

const TIMEOUT: Duration = Duration::from_secs(6);
const LENS: [usize; 6] = [8, 1000, 8192, 50_000, 300_000, 3 * MIB];

/// Exchanges numbered tensors without a pause, and answers each line from the conductor, once it has
/// done a further round, with its counters and its route. It stops at an empty line.
pub fn keep_busy(world: World) -> Result<()> {
    let other = 1 - world.rank();
    let rounds = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let answer = || {
        while io::stdin().lines().next().is_some_and(|line| !line.unwrap().is_empty()) {
            let before = rounds.load(Relaxed);
            eventually(|| rounds.load(Relaxed) > before + 1);
            let route = world.route(other).unwrap();
            let state = (world.counters(), route.transport.name(), route.reason);
            say(serde_json::to_string(&state).unwrap());
        }
        is_over.store(true, Relaxed);
    };
    let round = |number: u64| -> Result<bool> {
        for (seed, len) in (number * 8..).zip(LENS) {
            let mut own = vec![0u8; len];
            // One is the caller's memory, which `tcp` lends, and one is the arena's.
            world.send_slice(other, "own", [len], pattern(&world, seed, len).as_slice::<u8>()?)?;
            world.send(other, "x", pattern(&world, !seed, len))?;
            world.recv_slice(other, "own", [len], &mut own)?;
            assert_pattern(&Tensor::from_slice([len], &own)?, seed, len);
            assert_pattern(&world.recv(other, "x")?, !seed, len);
        }
        let ours = is_over.load(Relaxed);
        world.send(other, "over", Tensor::scalar(ours))?;
        Ok(world.recv(other, "over")?.as_slice::<bool>()?[0] && ours)
    };
    thread::scope(|scope| {
        scope.spawn(answer);
        // An error must end the process, whose other thread waits for the conductor.
        let check = |outcome: Result<bool>| {
            outcome.unwrap_or_else(|error| {
                eprintln!("rank {}: {error}", world.rank());
                std::process::exit(1)
            })
        };
        while !check(round(rounds.fetch_add(1, Relaxed))) {}
    });
    world.close()
}

/// What a rank in [`keep_busy`] has answered.
#[derive(Debug)]
pub struct State {
    pub counters: BTreeMap<String, u64>,
    pub transport: String,
    pub reason: String,
}

/// The conductor's side of [`keep_busy`], for a job that is [`hearing_errors`](Job::hearing_errors).
pub struct Busy {
    job: Job,
    /// By rank, what it has written to standard error.
    pub warnings: [Vec<String>; 2],
}

impl Busy {
    /// Starts the ranks, and waits until tensors flow.
    pub fn start(job: Job) -> Self {
        let mut busy = Self { job: job.hearing_errors().spawn_all(), warnings: Default::default() };
        busy.states();
        busy
    }

    /// Waits until tensors have flowed again.
    pub fn states(&mut self) -> [State; 2] {
        (0..2).for_each(|rank| self.job.tell(rank, "?"));
        [0, 1].map(|rank| {
            loop {
                let said = self.job.hear(rank);
                match serde_json::from_str(&said) {
                    Ok((counters, transport, reason)) => {
                        break State { counters, transport, reason };
                    }
                    Err(_) => {
                        println!("rank {rank}: {said}");
                        self.warnings[rank].push(said);
                    }
                }
            }
        })
    }

    /// Waits until the states of both ranks are as wanted.
    pub fn until(&mut self, is_wanted: impl Fn(&State) -> bool) -> [State; 2] {
        eventually(|| self.states().iter().all(&is_wanted));
        self.states()
    }

    /// Checks that each rank has written just one line for each of `expected`, with those words.
    #[track_caller]
    pub fn assert_warnings(&mut self, expected: &[&str]) {
        eventually(|| {
            self.states();
            self.warnings.iter().all(|said| said.len() >= expected.len())
        });
        for said in &self.warnings {
            let are_right = said.iter().zip(expected).all(|(line, words)| line.contains(words));
            assert!(are_right && said.len() == expected.len(), "{said:#?}");
        }
    }

    pub fn finish(mut self) {
        (0..2).for_each(|rank| self.job.resume(rank));
        for rank in 0..2 {
            while self.job.hear(rank) != "finished" {}
            assert_eq!(self.job.status(rank), Some(0));
        }
    }
}

macro_rules! on_each_transport {
    ($($case:ident)+) => {$(
        mod $case {
            use super::*;
            #[test] fn by_tcp() { if is_isolated() { $case(Transport::Tcp) } }
            #[test] fn by_soft_roce() { if is_isolated() { $case(Transport::SoftRoce) } }
            #[test] fn by_verbs() { if is_isolated() { $case(Transport::Verbs) } }
        }
    )+};
}

on_each_transport! {
    an_outage_that_ends_two_seconds_before_the_timeout_is_survived
    a_pair_connects_again_when_only_its_data_is_cut_off
    a_pair_that_first_meets_in_an_outage_connects_after_it
}

fn on_two_hosts(job: Job, transport: Transport) -> (Job, Network, [Host; 2]) {
    let mut network = Network::new();
    let hosts = [network.host(9000), network.host(9000)];
    let job = job.on(&hosts.each_ref());
    let job = if transport == Transport::Verbs { job.on_software_device(&[]) } else { job };
    (job, network, hosts)
}

fn start_busy(transport: Transport) -> (Busy, Network, [Host; 2]) {
    let job = Job::of(2).over(transport).with_peer_timeout(TIMEOUT);
    let (job, network, hosts) = on_two_hosts(job.define(|| keep_busy(World::join()?)), transport);
    (Busy::start(job), network, hosts)
}

/// Drops all but the cluster's link to rank 0.
pub fn cut_data(network: &Network) {
    network.filter(&format!(
        "tcp sport {ROOT_PORT} accept; tcp dport {ROOT_PORT} accept; ip version 4 drop"
    ));
}

fn an_outage_that_ends_two_seconds_before_the_timeout_is_survived(transport: Transport) {
    let (mut busy, network, _hosts) = start_busy(transport);
    let outage = (TIMEOUT - Duration::from_secs(2)).as_secs();
    network.shell(&format!(
        "ip link set port2 nomaster; sleep {outage}; ip link set port2 master rail0"
    ));
    busy.states();
    busy.finish();
}

fn a_pair_connects_again_when_only_its_data_is_cut_off(transport: Transport) {
    let (mut busy, network, _hosts) = start_busy(transport);
    cut_data(&network);
    thread::sleep(TIMEOUT / 2 + Duration::from_secs(1));
    network.filter("");
    let states = busy.states();
    assert!(states.iter().all(|it| it.counters["reconnections"] >= 1), "{states:#?}");
    let count =
        |said: &Vec<String>| said.iter().filter(|it| it.contains("connected again by")).count();
    eventually(|| {
        let reconnections = busy.states().map(|it| it.counters["reconnections"] as usize);
        busy.warnings.each_ref().map(count) == reconnections
    });
    busy.finish();
}

fn a_pair_that_first_meets_in_an_outage_connects_after_it(transport: Transport) {
    let job = Job::of(2).over(transport).with_peer_timeout(TIMEOUT).define(|| {
        let world = World::join()?;
        say("joined");
        exchange(&world, &LENS);
        world.close()
    });
    let (job, network, _hosts) = on_two_hosts(job, transport);
    cut_data(&network);
    let job = job.spawn_all();
    (0..2).for_each(|rank| job.expect(rank, "joined"));
    thread::sleep(TIMEOUT / 2);
    network.filter("");
    job.finish();
}

#[test]
fn tcp_streams_that_are_reset_again_and_again_lose_nothing() {
    if !is_isolated() {
        return;
    }
    let (mut busy, _network, hosts) = start_busy(Transport::Tcp);
    for round in 1..=10 {
        hosts[round % 2].reset_tcp(Duration::from_millis(10 * round as u64));
        busy.states();
    }
    busy.until(|state| state.counters["reconnections"] >= 5);
    busy.finish();
}

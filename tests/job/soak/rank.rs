//! A rank's life: it obeys the conductor, and checks what each job leaves behind.

use std::time::Instant;
use std::{env, fs, io, panic, process, thread};

use tensorlane::{Graph, Server};
use tensorlane_base::settings::parse_transport;
use tensorlane_base::{Settings, Wait};
use tensorlane_rendezvous_rdma::Endpoint;

use super::phase::{Phase, Shift};
use super::{collectives, steps, streams};
use crate::harness::*;

/// What the allocator's own caches may come to hold, over any number of jobs.
const HEAP_SLACK: usize = MIB / 2;

/// The counters of the changes that come of faults.
const CHANGES: [&str; 6] = [
    "reconnections",
    "fallbacks",
    "upgrades",
    "verbs.rail_failures",
    "verbs.rail_recoveries",
    "soft-roce.rail_failures",
];

pub fn queue_pairs() -> usize {
    if is_on_software_device() { crate::verbs::queue_pairs() } else { 0 }
}

fn next_order() -> (String, String) {
    let line = io::stdin().lines().next().expect("the conductor has gone").unwrap();
    let (order, detail) = line.split_once(' ').unwrap_or((&line, ""));
    (order.into(), detail.into())
}

pub fn main() -> Result<()> {
    // A panic on one of the library's threads might otherwise go unnoticed.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::exit(1);
    }));
    // The schemas are loaded on first use, and kept.
    Graph::decode(&[])?;
    // So are the software device and libfabric.
    let transport =
        if env::var_os("FI_PROVIDER").is_some() { Transport::Ofi } else { Transport::Verbs };
    let _ = Endpoint::check(&Settings { transport: Some(transport), ..Settings::default() });
    let before = holdings();
    let heap_before = heap();
    loop {
        let (order, transport) = next_order();
        if order == "exit" {
            return Ok(());
        }
        let transport = parse_transport(&transport)?;
        let settings = Settings { transport, ..Settings::from_env()?.0 };
        take_part(World::of_endpoint(Endpoint::join(settings, Wait::FOREVER)?))?;
        returns_to(&before, holdings);
        assert_eq!(queue_pairs(), 0);
        assert!(
            heap() < heap_before + HEAP_SLACK,
            "the heap grew from {heap_before} to {}",
            heap()
        );
        say("{}");
    }
}

fn take_part(world: World) -> Result<()> {
    let server = Server::start(&world, &Default::default())?;
    let mut views = Vec::new();
    let mut changes = [0; CHANGES.len()];
    say("{}");
    let is_whole = loop {
        match next_order() {
            (order, phase) if order == "work" => {
                let (cancel, tally) = Default::default();
                let shift = Shift { phase: Phase::parse(&phase), world: &world, cancel, tally };
                thread::scope(|scope| {
                    scope.spawn(|| collectives::run(&shift));
                    if world.rank() == 0 {
                        scope.spawn(|| steps::run(&shift, &server));
                    }
                    streams::run(&shift, &mut views);
                });
                let mut tally = shift.tally.into_inner().unwrap();
                let counters = world.counters();
                for (name, counted) in CHANGES.into_iter().zip(&mut changes) {
                    let total = counters.get(name).map_or(0, |&it| it as usize);
                    tally.insert(name, total - std::mem::replace(counted, total));
                }
                say(serde_json::to_string(&tally).unwrap());
            }
            (order, _) if order == "settle" => {
                views.drain(..).for_each(|it| it.check());
                returns_to(&0, || world.memory_usage().in_use);
                // There is at most one on each rail to each peer.
                returns_to(&true, || queue_pairs() <= 2 * (world.size() - 1));
                say("{}");
            }
            (_, state) => break state == "whole",
        }
    };
    let stopped = if world.rank() == 0 { server.stop() } else { server.join() };
    drop(server);
    match stopped.and(world.close()) {
        Err(error) if !is_whole && error.kind() == ErrorKind::Unavailable => Ok(()),
        outcome => outcome,
    }
}

#[track_caller]
pub fn returns_to<T: PartialEq + std::fmt::Debug>(before: &T, now: impl Fn() -> T) {
    let start = Instant::now();
    eventually(|| now() == *before || start.elapsed() > PATIENCE / 8);
    assert_eq!(now(), *before, "on rank {}", given("TENSORLANE_RANK"));
}

/// This process's descriptors, threads and shared mappings.
pub fn holdings() -> [Vec<String>; 3] {
    let entries = |folder| fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let descriptors = entries("/proc/self/fd").filter_map(|it| it.read_link().ok());
    let threads =
        entries("/proc/self/task").filter_map(|it| fs::read_to_string(it.join("comm")).ok());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [
        descriptors.map(|it| it.display().to_string()).collect(),
        threads.collect(),
        maps.lines().filter(|it| it.contains("memfd:")).map(String::from).collect(),
    ]
}

/// The bytes that are allocated and not freed.
#[allow(unsafe_code)]
pub fn heap() -> usize {
    // SAFETY: it takes no arguments, and locks each heap that it reads.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

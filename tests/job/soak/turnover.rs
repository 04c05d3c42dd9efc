//! Processes attach and are killed, and ranks are killed and replaced, in the midst of their transfers.
//!
//! There are `SOAK_ATTACHES` of the first, and a tenth as many of the second, on each transport. Rank 0 lives
//! through it all, and must end with the memory, descriptors, threads and queue pairs that it began with.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tensorlane::{Reduce, Version};

use super::rank::{heap, holdings, queue_pairs, returns_to};
use super::setting;
use crate::harness::*;

const SIZE: usize = 3;
const LEN: usize = 256 << 10;
/// So many come and go before rank 0 measures itself, so that its tables and pools have their working size.
const WARM_UP: u64 = 10;
/// What its heap may grow by: for the causes of the last departures, and for each group that a restart has failed.
const HEAP_SLACK: usize = 320 << 10;
const HEAP_PER_RESTART: usize = 1 << 10;
/// An arena keeps this much of what a peak has made it reserve.
const ARENA_SLACK: usize = 16 << 20;

fn outsider(world: World) -> Result<()> {
    say("attached");
    for owner in (0..SIZE).cycle() {
        let read = world.open_set(owner, "w", Version::AtLeast(0)).and_then(|set| {
            set.read_all().map(|read| assert_pattern(&read[0], set.version(), LEN))
        });
        if let Err(error) = read {
            assert!(owner != 0 && error.kind() == ErrorKind::Unavailable, "{error}");
        }
    }
    Ok(())
}

/// Publishes and all-reduces until a rank says to stop, and takes in the replacement of each rank that is lost.
fn work(world: &World, version: &mut u64, is_to_stop: &AtomicBool) -> Result<()> {
    let mut has_reduced = world.rank() == 0 || *version > 0;
    loop {
        *version += 1;
        world.publish_set("w", *version, [("x", pattern(world, *version, LEN))])?;
        let mut values = vec![world.rank() as i64 + 1; 4000];
        values[0] = i64::from(is_to_stop.load(Relaxed));
        let all = world.group("all", 0..SIZE);
        match all.and_then(|it| it.all_reduce_slice(&mut values, Reduce::Sum)) {
            Ok(()) if values[0] > 0 => return Ok(()),
            Ok(()) => {
                assert!(values[1..].iter().all(|&it| it == 6));
                if !std::mem::replace(&mut has_reduced, true) {
                    say("working");
                }
            }
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                (1..SIZE).try_for_each(|rank| world.accept(rank).map(drop))?;
            }
            Err(error) => return Err(error),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Works until the conductor resumes this rank. The other ranks are then left waiting in an all-reduce.
fn work_for_a_while(world: &World, version: &mut u64) -> Result<()> {
    let is_to_stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            pause();
            eventually(|| world.attached().unwrap().is_empty());
            is_to_stop.store(true, Relaxed);
        });
        work(world, version, &is_to_stop)
    })
}

/// How many there are of each, leaving aside their numbers and addresses.
fn kinds(holdings: Vec<String>) -> BTreeMap<String, usize> {
    // Any process on the software device may take over RoCE's own port from one that is killed.
    let sockets = std::fs::read_to_string("/proc/net/udp").unwrap();
    let on_roce_port = sockets.lines().filter(|it| it.contains(":12B7 "));
    let inodes = on_roce_port.filter_map(|it| it.split_whitespace().nth(9));
    let shared = Vec::from_iter(inodes.map(|inode| format!("socket:[{inode}]")));
    // The arena's own chunks are writable here, and are checked by their size.
    let is_own_chunk = |it: &String| it.contains("tensorlane-region") && !it.contains(" r--s ");
    let is_counted = |it: &String| !shared.contains(it) && !is_own_chunk(it);
    let mut counts = BTreeMap::new();
    for holding in holdings.into_iter().filter(is_counted) {
        let name = holding.rsplit('/').next().unwrap().trim();
        *counts.entry(name.replace(char::is_numeric, "")).or_default() += 1;
    }
    counts
}

fn member(world: World) -> Result<()> {
    let mut version = 0;
    if world.rank() != 0 {
        // The conductor kills it.
        loop {
            work(&world, &mut version, &AtomicBool::new(false))?;
        }
    }
    say(world.invite()?);
    // Some of what is held is made or freed a moment later.
    let held = || (holdings().map(kinds), queue_pairs(), world.memory_usage().in_use);
    work_for_a_while(&world, &mut version)?;
    thread::sleep(Duration::from_secs(1));
    let before = held();
    let heap_before = heap();
    let reserved_before = world.counters()["arena.reserved"] as usize;
    work_for_a_while(&world, &mut version)?;
    returns_to(&before, held);
    assert!(world.counters()["arena.reserved"] as usize <= reserved_before + ARENA_SLACK);
    let slack = HEAP_SLACK + setting("SOAK_ATTACHES") as usize / 10 * HEAP_PER_RESTART;
    assert!(heap() < heap_before + slack, "the heap grew from {heap_before} to {}", heap());
    say(format_args!("{before:?}; the heap went from {heap_before} to {}", heap()));
    Ok(())
}

fn soak(job: Job) {
    let mut job = job.with("TENSORLANE_BIND", "off").start_with_outsiders(member, outsider);
    let mut rng = Rng::with_seed(setting("SOAK_SEED"));
    let ticket = job.hear(0);
    (1..SIZE).for_each(|rank| job.expect(rank, "working"));
    for attaches in [WARM_UP, setting("SOAK_ATTACHES").max(20)] {
        job.expect(0, "paused");
        for round in 0..attaches {
            let guest = job.spawn_outsider(&ticket, None);
            // Some are killed while they attach.
            if rng.u8(..4) != 0 {
                job.expect(guest, "attached");
            }
            if round % 10 == 0 {
                let victim = rng.usize(1..SIZE);
                job.kill(victim);
                job.spawn(victim);
                job.expect(victim, "working");
            }
            thread::sleep(Duration::from_micros(rng.u64(..30_000)));
            job.kill(guest);
        }
        job.resume(0);
    }
    println!("Rank 0 holds what it did: {}", job.hear(0));
    job.expect(0, "finished");
}

#[test]
fn leaves_nothing_on_shm() {
    soak(Job::of(SIZE));
}

#[test]
fn leaves_nothing_on_tcp() {
    soak(Job::of(SIZE).over(Transport::Tcp));
}

#[test]
fn leaves_nothing_on_soft_roce() {
    soak(Job::of(SIZE).over(Transport::SoftRoce));
}

#[test]
fn leaves_nothing_on_verbs() {
    soak(Job::of(SIZE).over(Transport::Verbs).on_software_device(&[]));
}

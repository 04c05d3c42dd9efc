//! Small calls in Rust, for `benches/calls.py`. It takes turns as `benches/peers/harness.h` describes.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};
use std::{env, thread};

use tensorlane::{Reduce, Result, Sources, World};

/// The calls in one sample.
const BATCH: u64 = 16;
/// The tensors that each sender has waiting when the receives are timed.
const QUEUED: u64 = 32;

fn main() -> Result<()> {
    let world = World::join()?;
    let folder = env::args().nth(1).expect("usage: calls FOLDER");
    let turns = BufReader::new(File::open(format!("{folder}/{}", world.rank()))?);
    world.barrier()?;
    if world.rank() == 0 {
        println!("ready");
    }
    for line in turns.lines() {
        let line = line?;
        let words = Vec::from_iter(line.split(' '));
        let micros = play(&world, words[0], words[2].parse().expect("a number of samples"))?;
        world.barrier()?;
        if world.rank() == 0 {
            println!("median {micros:.4}");
        }
    }
    world.close()
}

fn play(world: &World, way: &str, samples: usize) -> Result<f64> {
    let rank = world.rank();
    let other = world.size() - 1 - rank;
    let group = world.group("all", 0..world.size())?;
    let is_any = way.ends_with("-any");
    match way.trim_end_matches("-any") {
        "exchange" => time(samples, |stamp| exchange(world, other, is_any, stamp)),
        "allreduce" => time(samples, |stamp| {
            let mut largest = [stamp + rank as u64];
            group.all_reduce_slice(&mut largest, Reduce::Max)?;
            assert_eq!(largest, [stamp + rank.max(other) as u64]);
            Ok(())
        }),
        "probe" => time(samples, |_| world.probe(other, "nothing").map(|it| assert!(it.is_none()))),
        "queued" => median((0..samples).map(|_| drain(world, is_any))),
        // The other senders are connected, and asleep.
        "awaited" if rank == 0 || other == 0 => {
            time(samples, |stamp| exchange(world, other, is_any && rank == 0, stamp))
        }
        _ => Ok(0.0),
    }
}

/// The median microseconds of one call.
#[inline(always)]
fn time(samples: usize, mut call: impl FnMut(u64) -> Result<()>) -> Result<f64> {
    let sample = |round: usize| {
        let start = Instant::now();
        (0..BATCH).try_for_each(|index| call(round as u64 * 64 + index))?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / BATCH as f64)
    };
    median((0..samples + samples / 10 + 3).map(sample))
}

fn median(times: impl Iterator<Item = Result<f64>>) -> Result<f64> {
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// A round trip, which in a world of one is a send and a receive.
#[inline(always)]
fn exchange(world: &World, other: usize, is_any: bool, stamp: u64) -> Result<()> {
    let receive = || {
        let mut got = [0u64];
        match is_any {
            true => assert_eq!(world.recv_slice_from(Sources::ANY, "ping", [1], &mut got)?, other),
            false => world.recv_slice(other, "ping", [1], &mut got)?,
        }
        assert_eq!(got, [stamp]);
        Result::Ok(())
    };
    if world.rank() > 0 {
        receive()?;
    }
    world.send_slice(other, "ping", [1], &[stamp])?;
    if world.rank() == 0 { receive() } else { Ok(()) }
}

/// The microseconds in which rank 0 receives one of the tensors that all the others have waiting.
fn drain(world: &World, is_any: bool) -> Result<f64> {
    if world.rank() > 0 {
        world.recv(0, "go")?;
        (0..QUEUED).try_for_each(|count| world.send_slice(0, "result", [1], &[count]))?;
        return world.send_slice(0, "sent", [0], &[0u8; 0]).map(|()| 0.0);
    }
    let senders = 1..world.size();
    senders.clone().try_for_each(|sender| world.send_slice(sender, "go", [0], &[0u8; 0]))?;
    senders.clone().try_for_each(|sender| world.recv(sender, "sent").map(drop))?;
    // The senders poll for a moment before they sleep, on the same cores.
    thread::sleep(Duration::from_millis(5));
    let mut counts = vec![0; world.size()];
    let start = Instant::now();
    for sender in (0..QUEUED).flat_map(|_| senders.clone()) {
        let (source, tensor) = match is_any {
            true => world.recv_any("result")?,
            false => (sender, world.recv(sender, "result")?),
        };
        assert_eq!(tensor.as_slice::<u64>()?, [counts[source]]);
        counts[source] += 1;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / (QUEUED as f64 * senders.len() as f64))
}

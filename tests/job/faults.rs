//! The right bytes or a clear error, when ranks are killed or stopped and calls are given up.

use std::thread;
use std::time::{Duration, Instant};

use ErrorKind::*;
use rustix::process::{getpid, kill_process};

use crate::harness::*;

#[test]
fn a_late_reader_never_gets_reused_memory() {
    let mut job = Job::of(2).with_peer_timeout(seconds(2)).alone().start(|world| {
        if world.rank() == 1 {
            let view = world.recv_view(0, "viewed")?;
            await_signal(&world, 0);
            pause();
            match world.recv(0, "offered") {
                Ok(tensor) => assert_pattern(&tensor, 2, MIB),
                Err(error) => assert_eq!((error.kind(), error.rank()), (Unavailable, Some(0))),
            }
            assert_pattern(&view, 1, MIB);
            return Ok(());
        }
        world.send(1, "viewed", pattern(&world, 1, MIB))?;
        let sending = world.start_send(1, "offered", pattern(&world, 2, MIB))?;
        signal(&world, 1);
        fails(sending.wait(), Unavailable, "rank 1 was silent");
        let _reuse: Vec<_> = (0..16).map(|_| pattern(&world, 9, MIB)).collect();
        // A mapping cannot be revoked, so there the memory is held until the reader exits.
        assert!(transport() != Transport::Shm || world.memory_usage().in_use == 18 * MIB);
        pause();
        eventually(|| world.memory_usage().in_use == 16 * MIB);
        fails(world.close(), Unavailable, "not delivered");
        Ok(())
    });
    job.expect(1, "paused");
    job.signal(1, Signal::STOP);
    job.expect(0, "paused");
    job.resume(1);
    job.signal(1, Signal::CONT);
    job.join(1);
    job.resume(0);
    job.finish();
}

#[test]
fn a_cancelled_read_never_lands_in_reused_memory() {
    // In such pieces, the read is still in flight long after the first look at the clock.
    let piece = if transport() == Transport::Shm { 1 } else { 256 };
    Job::of(2).with("TENSORLANE_MAX_READ", piece).run(|world| {
        if world.rank() == 0 {
            let sending = world.start_send(1, "x", pattern(&world, 1, 2 * MIB))?;
            signal(&world, 1);
            sending.wait()?;
            signal(&world, 1);
            return Ok(());
        }
        let mut into = world.zeros::<u8>([2 * MIB])?;
        await_signal(&world, 0);
        fails(
            world.with_timeout(Duration::ZERO).recv_into(0, "x", &mut into),
            DeadlineExceeded,
            "timed out",
        );
        assert_eq!(into.shape(), [2 * MIB]);
        let mut canaries = [into, world.empty([2 * MIB])?, world.empty([2 * MIB])?];
        canaries.iter_mut().for_each(|canary| canary.as_mut_slice().fill(0xc3));
        await_signal(&world, 0);
        assert!(canaries.iter().flat_map(|canary| canary.as_slice()).all(|&byte| byte == 0xc3));
        assert_pattern(&world.recv(0, "x")?, 1, 2 * MIB);
        Ok(())
    });
}

#[test]
fn memory_and_descriptors_are_not_held_for_dead_peers() {
    const VICTIMS: usize = 12;
    let mut job = Job::of(1 + VICTIMS).start(|world| {
        if world.rank() != 0 {
            pause();
            let _view = world.recv_view(0, "viewed")?;
            world.send(0, "back", pattern(&world, 0, MIB))?;
            pause();
            unreachable!("it is killed");
        }
        let open = |name: &str| {
            let targets =
                std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| it?.path().read_link());
            targets.filter(|target| target.to_string_lossy().contains(name)).count()
        };
        // Each victim takes its link to the cluster with it.
        // All peers share the one socket and the one bell that `soft-roce` opens on first use.
        let shared = usize::from(transport() == Transport::SoftRoce);
        let before = [open("socket") - VICTIMS + shared, open("eventfd") + shared, open("ring")];
        pause();
        for victim in 1..=VICTIMS {
            world.send(victim, "viewed", pattern(&world, 0, MIB))?;
            world.send(victim, "offered", pattern(&world, 0, MIB))?;
            world.recv(victim, "back")?;
            say("offered");
            fails(world.recv(victim, "never"), Unavailable, &format!("rank {victim}"));
            eventually(|| world.memory_usage().in_use == 0);
        }
        // The software device opens some of its own on first use, which are fewer than the victims.
        let is_soft = transport() == Transport::Verbs && is_on_software_device();
        let own = if is_soft { [6, 2, 0] } else { [0; 3] };
        eventually(|| {
            let after = [open("socket"), open("eventfd"), open("ring")];
            (0..3).all(|kind| (before[kind]..=before[kind] + own[kind]).contains(&after[kind]))
        });
        assert!(transport() != Transport::Verbs || crate::verbs::queue_pairs() == 0);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.matches("memfd:tensorlane").count(), world.memory_usage().chunks);
        fails(world.close(), Unavailable, "12 tensors were not delivered");
        Ok(())
    });
    job.expect(0, "paused");
    job.resume(0);
    for victim in 1..=VICTIMS {
        job.resume(victim);
        job.expect(0, "offered");
        job.kill(victim);
    }
    job.finish();
}

/// Rank 3 fails while rank 0 receives from it, rank 1 waits for a release, and rank 2 has never
/// dealt with it. Gives how long they all took to name it.
fn lose_rank_3(job: Job, fault: Signal) -> Duration {
    let mut job = job.alone().start(|world| {
        let waited = match world.rank() {
            0 => {
                world.route(3)?;
                say("waiting");
                world.recv(3, "x").map(drop)
            }
            1 => {
                let sending = world.start_send(3, "x", pattern(&world, 0, MIB))?;
                world.route(3)?;
                say("waiting");
                sending.wait()
            }
            _ => {
                pause();
                world.recv(3, "x").map(drop)
            }
        };
        assert_eq!(fails(waited, Unavailable, "rank 3").rank(), Some(3));
        fails(world.send(3, "x", Tensor::scalar(1)), Unavailable, "rank 3");
        say("named it");
        // The others go on.
        signal(&world, (world.rank() + 1) % 3);
        await_signal(&world, (world.rank() + 2) % 3);
        let _ = world.close();
        Ok(())
    });
    (0..4).for_each(|rank| drop(job.hear(rank)));
    job.signal(3, fault);
    let start = Instant::now();
    job.resume(2);
    (0..3).for_each(|rank| job.expect(rank, "named it"));
    let taken = start.elapsed();
    (0..3).for_each(|rank| job.join(rank));
    taken
}

#[test]
fn every_survivor_names_a_killed_rank_within_a_second() {
    assert!(lose_rank_3(Job::of(4), Signal::KILL) < seconds(1));
}

#[test]
fn every_survivor_names_a_stopped_rank_within_the_peer_timeout() {
    // The exact bound is checked in virtual time; this one leaves room for the scheduler.
    let job = Job::of(4).with_peer_timeout(seconds(2));
    assert!(lose_rank_3(job, Signal::STOP) < seconds(3));
}

#[test]
fn a_busy_rank_or_a_job_stopped_as_a_whole_is_not_taken_for_dead() {
    let mut job = Job::of(2).with_peer_timeout(seconds(1)).alone().start(|world| {
        world.route(1 - world.rank())?;
        pause();
        signal(&world, 1 - world.rank());
        await_signal(&world, 1 - world.rank());
        Ok(())
    });
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    for signal in [Signal::STOP, Signal::CONT] {
        (0..2).for_each(|rank| job.signal(rank, signal));
        thread::sleep(seconds(3) / 2);
    }
    (0..2).for_each(|rank| job.resume(rank));
    job.finish();
}

#[test]
fn a_send_to_a_stopped_rank_times_out_having_sent_nothing() {
    let mut job = Job::of(2).start(|world| {
        world.route(1 - world.rank())?;
        pause();
        if world.rank() == 1 {
            let count = world.recv(0, "count")?.as_slice::<u64>()?[0];
            (0..count)
                .try_for_each(|n| world.recv(0, "x").map(|it| assert_pattern(&it, n, 1000)))?;
            fails(world.recv(0, "x"), Unavailable, "rank 0 has left");
            return Ok(());
        }
        let brief = world.with_timeout(Duration::from_millis(200));
        let mut sends = (0..100_000).map(|n| (n, brief.send(1, "x", pattern(&world, n, 1000))));
        let (count, refusal) = sends.find(|(_, sent)| sent.is_err()).unwrap();
        fails(refusal, DeadlineExceeded, "sending 'x' to rank 1");
        say("full");
        world.send(1, "count", Tensor::scalar(count))?;
        world.close()
    });
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    job.signal(1, Signal::STOP);
    (0..2).for_each(|rank| job.resume(rank));
    job.expect(0, "full");
    job.signal(1, Signal::CONT);
    job.finish();
}

/// Ranks 1 and 2 meet only now. Either may be the one that dials.
#[test]
fn a_death_at_any_moment_of_connecting_is_a_death() {
    for round in 0..if is_emulated() { 2 } else { 50 } {
        let job = Job::of(3).with("VICTIM", 1 + round % 2).with("DELAY", 2 * round * round);
        let mut job = job.start(|world| {
            let victim = given("VICTIM").parse().unwrap();
            pause();
            if world.rank() == victim {
                let _receiving = world.start_recv(3 - victim, "x")?;
                thread::sleep(Duration::from_micros(given("DELAY").parse().unwrap()));
                kill_process(getpid(), Signal::KILL).unwrap();
            } else if world.rank() != 0 {
                fails(world.recv(victim, "x"), Unavailable, &format!("rank {victim}"));
            }
            Ok(())
        });
        (0..3).for_each(|rank| job.expect(rank, "paused"));
        (1..3).for_each(|rank| job.resume(rank));
        job.join(2 - round % 2);
        job.kill(1 + round % 2);
        job.resume(0);
        job.finish();
    }
}

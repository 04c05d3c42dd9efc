//! What a rank uses: processor time, memory and system calls, and the limits on them.

use std::fs;
use std::time::Duration;

use ErrorKind::*;

use crate::harness::*;

/// The time that all of a process's threads have spent on a core.
fn processor_time(job: &Job, rank: usize) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", job.pid(rank).as_raw_nonzero())).unwrap();
    let stats = threads.map(|it| fs::read_to_string(it.unwrap().path().join("schedstat")).unwrap());
    stats.map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}

#[test]
fn idle_and_blocked_ranks_use_under_2_percent_of_a_core_and_32_mib() {
    let mut job = Job::of(2).with("TENSORLANE_PEER_TIMEOUT", "30s").start(|world| {
        world.send(1 - world.rank(), "x", pattern(&world, 0, 4096))?;
        world.recv(1 - world.rank(), "x")?;
        if world.rank() == 0 {
            pause();
            signal(&world, 1);
        } else {
            say("blocked");
            await_signal(&world, 0);
        }
        // libfabric 1.17 fills about 100 MiB of buffers of its own.
        let libraries = if transport() == Transport::Ofi { 128 * MIB } else { 0 };
        assert!(kilobytes("status", "VmHWM:") < 32 * MIB + libraries);
        Ok(())
    });
    (0..2).for_each(|rank| drop(job.hear(rank)));
    let before = [0, 1].map(|rank| processor_time(&job, rank));
    let period = Duration::from_secs(5);
    std::thread::sleep(period);
    // That provider has nothing to sleep on, so it is polled every millisecond.
    let percent = if std::env::var("OFI_CHECK_POSE").is_ok_and(|it| it == "efa") { 15 } else { 2 };
    for (rank, before) in before.into_iter().enumerate() {
        let used = processor_time(&job, rank) - before;
        assert!(!before.is_zero() && used < period * percent / 100, "rank {rank} used {used:?}");
    }
    job.resume(0);
    job.finish();
}

#[test]
fn a_transfer_needs_its_two_tensors_and_at_most_8_mib_more() {
    const LEN: usize = 100 * MIB + 1;
    let job = Job::of(2).start(|world| {
        // The proportional size counts a page once, however many processes map it.
        let size =
            || kilobytes("smaps_rollup", "Pss_Anon:") + kilobytes("smaps_rollup", "Pss_Shmem:");
        if transport() == Transport::Ofi {
            // libfabric fills its own buffers on first use.
            exchange(&world, &[8, 1000]);
        }
        let before = size();
        let other = 1 - world.rank();
        let tensor =
            if world.rank() == 0 { pattern(&world, 0, LEN) } else { world.recv(0, "x")? };
        if world.rank() == 0 {
            world.start_send(1, "x", &tensor)?.wait()?;
        }
        say(size() - before);
        assert!(world.memory_usage().peak < LEN + MIB);
        signal(&world, other);
        await_signal(&world, other);
        Ok(())
    });
    let both: usize = (0..2).map(|rank| job.hear(rank).parse::<usize>().unwrap()).sum();
    assert!((2 * LEN - MIB..2 * LEN + 8 * MIB).contains(&both), "{both} bytes");
    job.finish();
}

#[test]
fn a_full_table_or_arena_names_its_setting_and_recovers() {
    let job =
        Job::of(2).with("TENSORLANE_OFFER_LIMIT", 1024).with("TENSORLANE_ARENA_LIMIT", "8MiB");
    job.run(|world| {
        if world.rank() == 1 {
            let hog = world.zeros::<u8>([6 * MIB])?;
            fails(world.recv(0, "large"), ResourceExhausted, "TENSORLANE_ARENA_LIMIT");
            drop(hog);
            assert_pattern(&world.recv(0, "large")?, 0, 6 * MIB);
            await_signal(&world, 0);
            (0..1022)
                .try_for_each(|n| world.recv(0, "x").map(|it| assert_eq!(it, Tensor::scalar(n))))?;
            signal(&world, 0);
            return world.recv(0, "x").map(|it| assert_eq!(it, Tensor::scalar(-1)));
        }
        world.send(1, "large", pattern(&world, 0, 6 * MIB))?;
        (0..1022).try_for_each(|n| world.send(1, "x", Tensor::scalar(n)))?;
        (0..1024).try_for_each(|n| world.send(0, "own", Tensor::scalar(n)))?;
        fails(world.send(0, "own", Tensor::scalar(0)), ResourceExhausted, "TENSORLANE_OFFER_LIMIT");
        signal(&world, 1);
        await_signal(&world, 1);
        assert!(world.zeros::<u8>([8 * MIB]).is_ok());
        world.send(1, "x", Tensor::scalar(-1))
    });
}

#[test]
fn a_closed_world_keeps_only_what_its_live_tensors_need() {
    let job = Job::of(2).define(|| {
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let mappings =
            || fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:tensorlane").count();
        let before = descriptors();
        let world = World::join()?;
        let other = 1 - world.rank();
        let kept = pattern(&world, 7, 4096);
        exchange(&world, &[4096, 8 * MIB]);
        world.publish("x", pattern(&world, 0, 3 * MIB))?;
        let _pending = world.start_recv(other, "never")?;
        world.barrier()?;
        let _lease = world.open(other, "x")?;
        world.barrier()?;
        world.clone().close()?;
        assert_eq!((descriptors(), mappings()), (before + 1, 1));
        assert_pattern(&kept, 7, 4096);
        drop(kept);
        assert_eq!((descriptors(), mappings(), world.memory_usage().reserved), (before, 0, 0));
        Ok(())
    });
    job.spawn_all().finish();
}

#[test]
fn the_memory_of_a_peak_goes_back_while_small_tensors_come_and_go() {
    Job::of(2).run(|world| {
        let other = 1 - world.rank();
        let burst = Vec::from_iter((0..2).map(|seed| pattern(&world, seed, 40 * MIB)));
        burst.iter().try_for_each(|tensor| world.send(other, "burst", tensor))?;
        (0..2).try_for_each(|seed| {
            world.recv(other, "burst").map(|it| assert_pattern(&it, seed, 40 * MIB))
        })?;
        assert!(world.memory_usage().reserved >= 120 * MIB);
        drop(burst);
        let group = world.group("all", 0..2)?;
        eventually(|| {
            exchange(&world, &[32 << 10]);
            // This counts the pages of the peer's that are still mapped here too.
            let mut is_small = [kilobytes("status", "RssShmem:") < 30 * MIB];
            group.all_reduce_slice(&mut is_small, tensorlane::Reduce::Min).unwrap();
            is_small[0]
        });
        assert!(world.memory_usage().reserved < 30 * MIB && world.memory_usage().peak >= 120 * MIB);
        exchange(&world, &[20 * MIB]);
        world.close()
    });
}

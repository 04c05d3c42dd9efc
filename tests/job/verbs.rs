//! What is particular to `verbs`. The rest of the suite runs over it too.

use std::path::Path;

use ErrorKind::*;
use rustix::process::{Resource, Rlimit, Uid, geteuid, setrlimit};
use tensorlane::{Part, Version};

use crate::harness::*;

fn job(size: usize) -> Job {
    Job::of(size).over(Transport::Verbs)
}

/// For figures that are counted once for each device.
fn on_one_device(job: Job) -> Job {
    let is_active = "grep -l ACTIVE /sys/class/infiniband/*/ports/*/state | cut -d/ -f5 | head -1";
    job.with("TENSORLANE_RDMA_DEVICE", shell(is_active))
}

/// How many queue pairs the device holds for this process.
pub fn queue_pairs() -> usize {
    if is_on_software_device() {
        let path = "/sys/class/infiniband/softroce0/ports/1/hw_counters/active_qps";
        return std::fs::read_to_string(path).unwrap().trim().parse().unwrap();
    }
    // The kernel lists each under the thread that made it.
    let all = shell("rdma resource show qp");
    let makers = all.split(" pid ").skip(1).flat_map(|rest| rest.split(' ').next());
    makers.filter(|thread| Path::new("/proc/self/task").join(thread).exists()).count()
}

/// One of the driver's own running totals.
pub fn rxe_counter(device: &str, name: &str) -> usize {
    let all = shell(&format!("rdma statistic show link {device}/1"));
    all.split(' ').skip_while(|&word| word != name).nth(1).unwrap().parse().unwrap()
}

/// By how much some of rxe's counters grow during `action`.
fn counting<const N: usize>(names: [&str; N], action: impl FnOnce()) -> [usize; N] {
    let before = names.map(|name| rxe_counter("rxe0", name));
    action();
    std::array::from_fn(|index| rxe_counter("rxe0", names[index]) - before[index])
}

#[test]
fn rxe_counts_a_large_tensor_as_read_and_not_as_sent() {
    if !is_in_guest() {
        return;
    }
    let job = job(2).alone().define(|| {
        let world = World::join()?;
        match world.rank() {
            0 => world.send(1, "x", pattern(&world, 0, 16 * MIB))?,
            _ => assert_pattern(&world.recv(0, "x")?, 0, 16 * MIB),
        }
        world.close()
    });
    let [packets, receives] = counting(["rcvd_pkts", "rdma_recvs"], || job.spawn_all().finish());
    // A receive holds less than one packet of the tensor's 4096.
    assert!(packets >= 4096 && (1..10).contains(&receives), "{packets}, {receives}");
}

#[test]
fn rxe_never_finds_a_slow_receiver_not_ready() {
    if !is_in_guest() {
        return;
    }
    let mut job = job(4).alone().start(|world| {
        if world.rank() != 0 {
            world.route(0)?;
            pause();
            (0..60).try_for_each(|n| world.send(0, "x", pattern(&world, n, 1000)))?;
            say("sent");
            return world.close();
        }
        (1..4).try_for_each(|rank| world.route(rank).map(drop))?;
        pause();
        for (rank, n) in (1..4).flat_map(|rank| (0..60).map(move |n| (rank, n))) {
            assert_pattern(&world.recv(rank, "x")?, n, 1000);
        }
        Ok(())
    });
    (0..4).for_each(|rank| job.expect(rank, "paused"));
    let [not_ready, receives] = counting(["send_rnr_err", "rdma_recvs"], || {
        job.signal(0, Signal::STOP);
        (0..4).for_each(|rank| job.resume(rank));
        (1..4).for_each(|rank| job.expect(rank, "sent"));
        std::thread::sleep(seconds(1) / 4);
        job.signal(0, Signal::CONT);
        job.finish();
    });
    assert!(not_ready == 0 && receives >= 180, "{not_ready}, {receives}");
}

#[test]
fn up_to_8_kib_go_in_one_send_and_more_in_an_offer_its_reads_and_a_release() {
    const ROUNDS: u64 = 100;
    if !has_rdma() {
        return;
    }
    job(2).alone().run(|world| {
        let other = 1 - world.rank();
        let rails = world.route(other)?.reason.matches("MTU").count() as u64;
        let posted = |len, rounds| {
            let x = pattern(&world, 0, len);
            let before = world.counters();
            for turn in 0..2 * rounds {
                match turn as usize % 2 == world.rank() {
                    true => world.send(other, "x", &x).unwrap(),
                    false => assert_pattern(&world.recv(other, "x").unwrap(), 0, len),
                }
            }
            ["verbs.sends", "verbs.reads"].map(|name| world.counters()[name] - before[name])
        };
        posted(MIB, 4);
        assert_eq!(posted(1024, ROUNDS), [ROUNDS, 0]);
        // A release rides on the answer, unless this rank has an idle moment first.
        let [sends, reads] = posted(8192, ROUNDS);
        assert!((ROUNDS..=2 * ROUNDS).contains(&sends) && reads == 0, "{sends}, {reads}");
        let [sends, reads] = posted(8193, ROUNDS);
        assert!((ROUNDS..=2 * ROUNDS).contains(&sends) && reads == ROUNDS, "{sends}, {reads}");
        let [sends, reads] = posted(MIB, 10);
        assert!((20..=22).contains(&sends) && reads == 10 * rails, "{sends}, {reads}");
        signal(&world, other);
        await_signal(&world, other);
        world.close()
    });
}

#[test]
fn not_even_the_first_8_kib_or_a_stream_of_them_is_read() {
    if !has_rdma() {
        return;
    }
    job(2).run(|world| {
        let other = 1 - world.rank();
        (0..200).try_for_each(|n| world.send(other, "x", pattern(&world, n, 8192)))?;
        (0..200).try_for_each(|n| world.recv(other, "x").map(|it| assert_pattern(&it, n, 8192)))?;
        assert_eq!(world.counters()["reads"], 0);
        world.close()
    });
}

#[test]
fn fetching_ten_thousand_small_blocks_keeps_the_send_queue_half_full() {
    const BLOCKS: usize = 10_000;
    if !has_rdma() {
        return;
    }
    on_one_device(job(2)).run(|world| {
        if world.rank() == 0 {
            let rows = Vec::from_iter(0..16 * BLOCKS as u32);
            world.publish_set("set", 1, [("x", world.tensor([2 * BLOCKS, 8], &rows)?)])?;
            signal(&world, 1);
            await_signal(&world, 1);
            return world.close();
        }
        await_signal(&world, 0);
        let rows = Vec::from_iter((0..BLOCKS).map(|block| 2 * block));
        let set = world.open_set(0, "set", Version::Current)?;
        let read = set.read([("x", Part::blocks(0, rows.iter().copied()))])?;
        drop(set);
        let expected = rows.iter().flat_map(|row| 8 * *row as u32..8 * *row as u32 + 8);
        assert!(read[0].as_slice::<u32>()?.iter().copied().eq(expected));
        let counters = world.counters();
        assert!(counters["verbs.reads"] >= BLOCKS as u64 && counters["verbs.refills"] > 500);
        assert_eq!(counters["verbs.low_refills"], 0);
        signal(&world, 0);
        world.close()
    });
}

/// Resident bytes that are not a program's or a library's file: heap, buffers and queues.
fn resident_data() -> usize {
    let sum = "/^[0-9a-f]+-/ { data = $6 !~ /^\\// || $6 ~ /^\\/dev/ } /^Rss:/ && data { n += $2 }";
    let script = format!("awk '{sum} END {{ print n }}' /proc/{}/smaps", std::process::id());
    shell(&script).trim().parse::<usize>().unwrap() << 10
}

#[test]
fn a_connected_peer_takes_under_512_kib() {
    if !has_rdma() {
        return;
    }
    let mut job = on_one_device(job(6)).start(|world| {
        let exchange = |other| {
            let x = Tensor::from_slice([1000], &[0u8; 1000])?;
            world.route(other)?;
            let send = || world.send(other, "x", &x);
            let receive = || world.recv(other, "x").map(drop);
            // In turn, or tensors that wait to be received would count as the connection's memory.
            (0..40).try_for_each(|_| match other {
                0 => receive().and_then(|()| send()),
                _ => send().and_then(|()| receive()),
            })
        };
        if world.rank() != 0 {
            pause();
            exchange(0)?;
            return world.recv(0, "done").map(drop);
        }
        // The first peer pays for what all share.
        exchange(1)?;
        let before = resident_data();
        say("measured");
        (2..6).try_for_each(exchange)?;
        let each = (resident_data() - before) / 4;
        assert!((128 << 10..512 << 10).contains(&each) && queue_pairs() == 5, "{each} bytes");
        (1..6).try_for_each(|other| world.send(other, "done", Tensor::scalar(0)))
    });
    (1..6).for_each(|rank| job.expect(rank, "paused"));
    job.resume(1);
    job.expect(0, "measured");
    (2..6).for_each(|rank| job.resume(rank));
    job.finish();
}

/// F5.
#[test]
fn ends_with_different_mtus_use_the_smaller() {
    if !has_rdma() {
        return;
    }
    let mut job = job(2).define(|| {
        let world = World::join()?;
        let other = 1 - world.rank();
        assert!(world.route(other)?.reason.contains("MTU 512"));
        world.send(other, "x", pattern(&world, 0, MIB))?;
        assert_pattern(&world.recv(other, "x")?, 0, MIB);
        world.close()
    });
    job.spawn(0);
    job.set("TENSORLANE_RDMA_MTU", 512);
    job.spawn(1);
    job.finish();
}

/// F6. Only the kernel locks memory. Root is exempt from the limit, so it becomes nobody.
fn with_locked_memory(soft: usize, hard: usize, main: impl FnOnce(World) -> Result<()>) {
    if !is_in_guest() {
        return;
    }
    let rank = || {
        let [current, maximum] = [soft, hard].map(|it| Some(it as u64));
        setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
        if geteuid().is_root() {
            // The library's threads are made by this one, and are nobody too.
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        main(World::join()?)
    };
    on_one_device(job(2)).define(rank).spawn_all().finish();
}

#[test]
fn a_low_soft_limit_on_locked_memory_is_raised_and_the_hard_one_costs_only_the_call() {
    with_locked_memory(64 << 10, 8 * MIB, |world| {
        let other = 1 - world.rank();
        world.route(other)?;
        let small = pattern(&world, 0, MIB / 2);
        let sent = world.send(other, "x", pattern(&world, 0, 16 * MIB));
        let words = "the locked-memory limit is 8 MiB, and this rank needs over 16";
        assert!(fails(sent, ResourceExhausted, words).to_string().contains("ulimit -l unlimited"));
        world.send(other, "x", small)?;
        assert_pattern(&world.recv(other, "x")?, 0, MIB / 2);
        world.close()
    });
}

#[test]
fn a_low_hard_limit_on_locked_memory_gives_limit_need_and_remedy() {
    with_locked_memory(64 << 10, 64 << 10, |world| {
        let words = "the locked-memory limit is 64 KiB, and this rank needs over";
        let error = fails(world.route(1 - world.rank()), ResourceExhausted, words);
        assert!(error.to_string().contains("ulimit -l unlimited"), "{error}");
        Ok(())
    });
}

#[test]
fn a_rank_set_to_verbs_is_reached_by_auto_and_not_by_shm() {
    if !has_rdma() {
        return;
    }
    let mut job = Job::of(3).define(|| {
        let world = World::join()?;
        match world.rank() {
            0 => assert_eq!(world.route(1)?.transport, Transport::Verbs),
            1 => drop(fails(world.route(2), Unavailable, "is set to another transport")),
            _ => drop(fails(world.route(1), Unavailable, "is set to another transport")),
        }
        pause();
        Ok(())
    });
    for (rank, transport) in ["auto", "verbs", "shm"].into_iter().enumerate() {
        job.set("TENSORLANE_TRANSPORT", transport);
        job.spawn(rank);
    }
    (0..3).for_each(|rank| job.expect(rank, "paused"));
    (0..3).for_each(|rank| job.resume(rank));
    job.finish();
}

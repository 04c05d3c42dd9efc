//! Sets that several ranks publish in shards, and readers that relay them.

use std::time::Duration;

use ErrorKind::*;
use fastrand::Rng;
use tensorlane::{Part, Shard, Version};

use crate::harness::*;

/// The block at `offset` of a tensor of the shape `whole`, whose elements count up from `first`.
fn counting(whole: &[usize], offset: &[usize], dims: &[usize], first: u64) -> Tensor {
    let mut places = vec![0];
    for ((&size, &start), &len) in whole.iter().zip(offset).zip(dims) {
        places = places
            .iter()
            .flat_map(|it| (start..start + len).map(move |at| it * size + at))
            .collect();
    }
    let values = Vec::from_iter(places.into_iter().map(|it| (it as u64 + first) as u32));
    Tensor::from_slice(dims, &values).unwrap()
}

/// This rank's share of such a tensor, which is cut along `axis` between `ranks`.
fn share(
    world: &World,
    ranks: usize,
    whole: &[usize],
    axis: usize,
    first: u64,
) -> (Tensor, Option<Shard>) {
    let bound = |rank: usize| (rank * whole[axis].div_ceil(ranks)).min(whole[axis]);
    let mut offset = vec![0; whole.len()];
    let mut dims = whole.to_vec();
    offset[axis] = bound(world.rank());
    dims[axis] = bound(world.rank() + 1) - offset[axis];
    (counting(whole, &offset, &dims, first), Some(Shard::new(offset, whole)))
}

#[test]
fn any_block_is_read_from_the_shards_that_have_it() {
    const WHOLE: [usize; 3] = [4, 50, 130];
    Job::of(3).run(|world| {
        let mut tensors = Vec::from_iter((0..3).map(|axis| {
            let (tensor, shard) = share(&world, 3, &WHOLE, axis, 0);
            (axis.to_string(), tensor, shard)
        }));
        let copy = counting(&WHOLE, &[0; 3], &WHOLE, 0);
        tensors.push(("3".into(), copy, Some(Shard::new([0; 3], WHOLE))));
        tensors.push(("rank".into(), Tensor::scalar(world.rank() as i32), None));
        tensors.push((format!("stage {}", world.rank()), Tensor::scalar(true), None));
        world.publish_shards("w", 1, 1, tensors)?;

        let set = world.open_shards([1, 0, 2], "w", Version::AtLeast(1))?;
        assert_eq!((set.list().len(), set.list().next().unwrap().2), (8, &WHOLE[..]));
        assert_eq!(set.read([("rank", Part::all())])?, [Tensor::scalar(1)]);
        let mut rng = Rng::with_seed(world.rank() as u64);
        for _ in 0..40 {
            let name = &rng.usize(..4).to_string();
            let offset = WHOLE.map(|len| rng.usize(..len));
            let dims = [0, 1, 2].map(|axis| rng.usize(..=WHOLE[axis] - offset[axis]));
            let parts = [Part::at(offset, dims), Part::all(), Part::blocks(1, [49, 0, 1])];
            let read = set.read(parts.map(|part| (name.as_str(), part)))?;
            assert_eq!(read[0], counting(&WHOLE, &offset, &dims, 0));
            assert_eq!(read[1], counting(&WHOLE, &[0; 3], &WHOLE, 0));
            assert_eq!(read[2].as_slice::<u32>()?[129..131], [50 * 130 - 1, 0]);
        }
        world.barrier()
    });
}

#[test]
fn shards_that_are_missing_or_do_not_fit_together_are_refused() {
    Job::of(2).run(|world| {
        let rank = world.rank();
        let publish = |name, len: usize, shard| {
            world.publish_shards(name, 0, 1, [("x", counting(&[len], &[0], &[len], 0), shard)])
        };
        fails(publish("w", 3, Some(Shard::new([2], [4]))), InvalidArgument, "'x': a block of");
        publish("halves", 2, Some(Shard::new([2 * rank], [4])))?;
        publish("overlapping", 3, Some(Shard::new([rank], [4])))?;
        publish("unlike", 2, Some(Shard::new([0], [4 + rank])))?;
        publish("mixed", 2, (rank == 0).then(|| Shard::new([0], [2])))?;
        world.barrier()?;
        let half = world.open_set(0, "halves", Version::Current)?;
        assert_eq!(half.read([("x", Part::slice(0, 1..2))])?[0].as_slice::<u32>()?, [1]);
        fails(half.read_all(), NotFound, "open the set at all the ranks");
        let open = |name| world.open_shards(0..2, name, Version::Current);
        fails(open("overlapping"), InvalidArgument, "overlap");
        fails(open("unlike"), InvalidArgument, "a shard of uint32[5] on rank 1");
        fails(open("mixed"), InvalidArgument, "but uint32[2] on rank 1");
        fails(world.open_shards([1, 1], "halves", Version::Current), InvalidArgument, "twice");
        fails(world.open_shards([], "halves", Version::Current), InvalidArgument, "no rank");
        world.barrier()
    });
}

#[test]
fn one_open_holds_one_version_while_the_publishers_run_on() {
    const WHOLE: [usize; 2] = [64, 300];
    Job::of(3).run(|world| {
        let publish = |name, version, keep| {
            let (tensor, shard) = share(&world, 2, &WHOLE, 1, version);
            world.publish_shards(name, version, keep, [("x", tensor, shard)])
        };
        if world.rank() < 2 {
            // Rank 1 is two versions ahead.
            for version in 1..=3 + 2 * world.rank() as u64 {
                publish("kept", version, 3)?;
                publish("dropped", version, 2)?;
            }
            world.barrier()?;
            let publishers = world.group("publishers", 0..2)?;
            for version in 0.. {
                publish("running", version, 2)?;
                let mut goes_on = [world.probe(2, "stop")?.is_none()];
                publishers.all_reduce_slice(&mut goes_on, tensorlane::Reduce::Min)?;
                if !goes_on[0] {
                    break;
                }
            }
            world.recv(2, "stop")?;
            return world.barrier();
        }
        world.barrier()?;
        let open = |name, version| world.open_shards(0..2, name, version);
        assert_eq!(open("kept", Version::Current)?.version(), 3);
        assert_eq!(world.open_set(0, "kept", Version::Exactly(1))?.version(), 1);
        fails(open("kept", Version::Exactly(2)), NotFound, "versions 5, 4, 3 are");
        let brief = world.with_timeout(Duration::from_millis(500));
        let late = brief.open_shards(0..2, "dropped", Version::Current);
        assert_eq!(late.unwrap_err().kind(), DeadlineExceeded);
        let mut next = 0;
        for _ in 0..30 {
            let set = open("running", Version::AtLeast(next))?;
            assert!(set.version() >= next);
            assert_eq!(set.read_all()?[0], counting(&WHOLE, &[0, 0], &WHOLE, set.version()));
            next = set.version() + 1;
        }
        (0..2).try_for_each(|rank| world.send(rank, "stop", Tensor::scalar(0)))?;
        world.barrier()
    });
}

#[test]
fn an_open_that_fails_at_one_publisher_holds_nothing_at_the_others() {
    Job::of(4).run(|world| {
        if (1..3).contains(&world.rank()) {
            world.publish_set("w", 1, [("x", pattern(&world, 1, MIB))])?;
        }
        world.barrier()?;
        if world.rank() == 3 {
            fails(world.open_shards(0..3, "w", Version::Current), NotFound, "rank 0");
            let brief = world.with_timeout(Duration::from_millis(100));
            for version in [1, 2] {
                let late = brief.open_shards(0..3, "w", Version::AtLeast(version));
                fails(late, DeadlineExceeded, "rank 0");
            }
        }
        world.barrier()?;
        world.publish_set("w", 2, [("x", pattern(&world, 2, MIB))])?;
        world.withdraw("w")?;
        eventually(|| world.memory_usage().in_use == 0);
        world.barrier()
    });
}

#[test]
fn an_open_fails_with_a_publisher_that_goes_while_another_is_waited_for() {
    Job::of(3).run(|world| {
        if world.rank() == 2 {
            signal(&world, 1);
            fails(world.open_shards(0..2, "w", Version::AtLeast(1)), Unavailable, "rank 1");
            signal(&world, 0);
        } else {
            await_signal(&world, 2);
        }
        world.close()
    });
}

/// On one host nothing is relayed, unless the transport is one for networks.
fn relaying_transport() -> Transport {
    Some(transport()).filter(|&it| it != Transport::Shm).unwrap_or(Transport::Tcp)
}

#[test]
fn readers_that_give_up_and_come_again_never_follow_each_other() {
    Job::of(4).over(relaying_transport()).run(|world| {
        if world.rank() == 0 {
            world.publish_set("w", 1, [("x", pattern(&world, 1, MIB))])?;
            return world.barrier();
        }
        for round in 0..60 {
            let cancel = tensorlane::Cancel::new();
            let set = world.with_cancel(&cancel).open_set(0, "w", Version::AtLeast(1))?.relaying();
            let gives_up = round % 4 == world.rank();
            let read = std::thread::scope(|scope| {
                scope.spawn(|| gives_up.then(|| cancel.cancel()));
                set.read_all()
            });
            match read {
                Ok(read) => assert_pattern(&read[0], 1, MIB),
                Err(error) => assert!(gives_up && error.kind() == Cancelled, "{error}"),
            }
        }
        eventually(|| world.memory_usage().in_use == 0);
        world.barrier()
    });
}

#[test]
fn readers_relay_the_right_bytes_and_outlive_those_that_they_follow() {
    const WHOLE: [usize; 2] = [900, 1100];
    const PUBLISHERS: usize = 2;
    let mut job = Job::of(6).over(relaying_transport()).start(|world| {
        let rank = world.rank();
        if rank < PUBLISHERS {
            let shards = [0, 1].map(|axis| share(&world, PUBLISHERS, &WHOLE, axis, 0));
            let named = ["rows", "columns"].into_iter().zip(shards);
            world.publish_shards("w", 1, 1, named.map(|(name, it)| (name, it.0, it.1)))?;
            pause();
            return Ok(());
        }
        let set = world.open_shards(0..PUBLISHERS, "w", Version::AtLeast(1))?.relaying();
        (PUBLISHERS..rank).try_for_each(|it| world.route(it).map(drop))?;
        pause();
        let before = world.counters()["bytes_read"];
        let read =
            set.read([("rows", Part::all()), ("columns", Part::at([1, 300], [898, 700]))])?;
        assert_eq!(read[0], counting(&WHOLE, &[0, 0], &WHOLE, 0));
        assert_eq!(read[1], counting(&WHOLE, &[1, 300], &[898, 700], 0));
        let needed = 4 * (900 * 1100 + 898 * 700);
        let moved = world.counters()["bytes_read"] - before;
        assert!((needed..needed + needed / 20).contains(&moved), "{moved} bytes for {needed}");
        pause();
        drop((set, read));
        pause();
        eventually(|| world.memory_usage().in_use == 0);
        Ok(())
    });
    (0..6).for_each(|rank| job.expect(rank, "paused"));
    let step = |job: &mut Job, ranks: &[usize]| {
        ranks.iter().for_each(|&rank| job.resume(rank));
        ranks.iter().for_each(|&rank| job.expect(rank, "paused"));
    };
    step(&mut job, &[2, 3]);
    step(&mut job, &[4]);
    // The last reader's first choice has died and its second has closed the set. Rank 1 cannot serve it.
    job.kill(4);
    step(&mut job, &[3]);
    job.kill(1);
    step(&mut job, &[5]);
    step(&mut job, &[2, 5]);
    for rank in [2, 3, 5, 0] {
        job.resume(rank);
        job.join(rank);
    }
}

//! Published sets, and reading parts of their tensors.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::{DType, Part, Version};

use crate::harness::*;

/// Each element is its own index.
fn counting(world: &World, shape: &[usize]) -> Tensor {
    let mut tensor = world.empty::<u32>(shape).unwrap();
    tensor.as_mut_slice().iter_mut().zip(0..).for_each(|(it, index)| *it = index);
    tensor.freeze()
}

/// What `counting` holds at these indexes along `axis`.
fn picked(shape: &[usize], axis: usize, indexes: &[usize]) -> Vec<u32> {
    let rows = shape[..axis].iter().product();
    let block = shape[axis + 1..].iter().product::<usize>();
    let starts = (0..rows)
        .flat_map(|row: usize| indexes.iter().map(move |it| (row * shape[axis] + it) * block));
    starts.flat_map(|start| start as u32..(start + block) as u32).collect()
}

#[test]
fn a_reader_gets_any_part_while_the_publisher_does_nothing() {
    let shape = [5, 70, 300];
    let words = Tensor::from_strings([2], &["a", ""]).unwrap();
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 0 {
            let adopted = world.register([2000], vec![7u8; 2000])?.freeze();
            let all = [
                counting(&world, &shape),
                words.clone(),
                Tensor::scalar(true),
                counting(&world, &[0, 3]),
                adopted,
            ];
            world.publish_set(
                "set",
                3,
                ["cube", "words", "flag", "none", "adopted"].into_iter().zip(all),
            )?;
        }
        let set = world.open_set(0, "set", Version::AtLeast(0))?;
        if world.rank() == 0 {
            pause();
        }
        assert_eq!((set.version(), set.list().next()), (3, Some(("cube", DType::U32, &shape[..]))));
        let all = set.read_all()?;
        assert_eq!(
            all[..4],
            [counting(&world, &shape), words, Tensor::scalar(true), counting(&world, &[0, 3])]
        );
        assert_eq!(all[4].as_slice::<u8>()?, [7; 2000]);
        for axis in 0..3 {
            let read = set.read([
                ("cube", Part::slice(axis, 1..4)),
                ("cube", Part::blocks(axis, [4, 0, 1, 4])),
            ])?;
            assert_eq!(read[0].as_slice::<u32>()?, picked(&shape, axis, &[1, 2, 3]));
            assert_eq!(read[1].as_slice::<u32>()?, picked(&shape, axis, &[4, 0, 1, 4]));
        }
        // One in registered memory, and one that has to be staged.
        let heap = Tensor::from_slice([7, 70, 300], &vec![0u32; 7 * 70 * 300])?.thaw().unwrap();
        let mut into = [world.zeros::<u32>([7, 70, 300])?, heap];
        let part = Part::placed_blocks(0, [(4, 0), (0, 2), (1, 3), (2, 4), (3, 6)]);
        set.read_into(into.iter_mut().map(|it| ("cube", part.clone(), it)))?;
        let block =
            |it: Option<usize>| it.map_or(vec![0; 70 * 300], |index| picked(&shape, 0, &[index]));
        let expected =
            [Some(4), None, Some(0), Some(1), Some(2), None, Some(3)].map(block).concat();
        assert!(into.iter().all(|it| it.as_slice() == expected));

        fails(
            set.read([("cub", Part::all())]),
            NotFound,
            "version 3 of 'set' has no tensor 'cub'; it has 'adopted', 'cube'",
        );
        fails(
            set.read([("cube", Part::slice(1, 0..71))]),
            InvalidArgument,
            "fetching 'cube' from rank 0: index 70",
        );
        fails(set.read([("words", Part::slice(0, 0..1))]), InvalidArgument, "only whole");
        fails(set.read_into([("flag", Part::all(), &mut into[0])]), InvalidArgument, "it is bool");
        assert_eq!(into[0].as_slice(), expected);
        world.close()
    });
    job.expect(0, "paused");
    job.join(1);
    job.resume(0);
    job.finish();
}

#[test]
fn a_reader_never_sees_a_mix_and_old_versions_are_freed() {
    const LAST: u64 = 60;
    Job::of(3).run(|world| {
        let version = |number| (0..8).map(move |it| (it.to_string(), 10 * number + it));
        let publish = |number| {
            world.publish_set(
                "w",
                number,
                version(number).map(|(name, seed)| (name, pattern(&world, seed, 100_000))),
            )
        };
        if world.rank() == 0 {
            (1..3).try_for_each(|rank| world.recv(rank, "waiting").map(drop))?;
            publish(1)?;
            fails(publish(1), InvalidArgument, "publishing 'w': version 1 is not later than 1");
            fails(
                world.publish_set("x", 0, [("a", Tensor::scalar(1)), ("a", Tensor::scalar(2))]),
                InvalidArgument,
                "two",
            );
            world.barrier()?;
            (2..=LAST).try_for_each(publish)?;
            world.barrier()?;
            assert!(world.withdraw("w")?);
            // The readers still have the first and the last.
            eventually(|| world.memory_usage().in_use / 800_000 == 2);
            world.barrier()?;
            eventually(|| world.memory_usage().in_use == 0);
        } else {
            fails(world.open_set(0, "w", Version::Current), NotFound, "rank 0 publishes nothing");
            let brief = world.with_timeout(Duration::from_millis(20));
            fails(
                brief.open_set(0, "w", Version::AtLeast(0)),
                DeadlineExceeded,
                "fetching 'w' from rank 0",
            );
            world.send(0, "waiting", Tensor::scalar(true))?;
            let first = world.open_set(0, "w", Version::AtLeast(0))?;
            fails(
                world.open_set(0, "w", Version::Exactly(2)),
                NotFound,
                "version 2 is not published; version 1 is",
            );
            fails(world.open(0, "w"), InvalidArgument, "that is a set");
            world.barrier()?;
            let check = |set: &tensorlane::PublishedSet| {
                let pairs = set.read_all().unwrap().into_iter().zip(version(set.version()));
                pairs.for_each(|(tensor, (_, seed))| assert_pattern(&tensor, seed, 100_000));
            };
            let mut last = world.open_set(0, "w", Version::Current)?;
            while last.version() < LAST {
                last = world.open_set(0, "w", Version::AtLeast(last.version() + 1))?;
                check(&last);
            }
            world.barrier()?;
            world.barrier()?;
            [first, last].iter().for_each(check);
        }
        world.barrier().and_then(|()| world.close())
    });
}

#[test]
fn a_rank_can_wait_for_its_own_set() {
    Job::of(1).run(|world| {
        fails(
            world.with_timeout(Duration::from_millis(10)).open_set(0, "w", Version::AtLeast(0)),
            DeadlineExceeded,
            "'w'",
        );
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| world.open_set(0, "w", Version::AtLeast(99))?.read_all());
            (0..100).try_for_each(|it| world.publish_set("w", it, [("x", Tensor::scalar(it))]))?;
            assert_eq!(reader.join().unwrap()?, [Tensor::scalar(99u64)]);
            Ok(())
        })
    });
}

#[test]
fn a_publishers_death_ends_waits_and_reads() {
    let mut job = Job::of(2).start(|world| {
        world.publish_set("w", 0, [("x", pattern(&world, 0, MIB))])?;
        let set = world.open_set(0, "w", Version::AtLeast(0))?;
        say("open");
        assert_eq!(
            fails(world.open_set(0, "w", Version::AtLeast(1)), Unavailable, "rank 0").rank(),
            Some(0)
        );
        let mut into = world.empty::<u8>([MIB])?;
        fails(
            set.read_into([("x", Part::all(), &mut into)]),
            Unavailable,
            "fetching 'x' from rank 0",
        );
        assert_eq!(into.shape(), [MIB]);
        Ok(())
    });
    job.expect(1, "open");
    job.kill(0);
    job.finish();
}

/// F17.
#[test]
fn many_small_blocks_merge_or_stream() {
    Job::of(2).run(|world| {
        let count = if is_emulated() { 5000 } else { 100_000 };
        if world.rank() == 0 {
            world.publish_set("cache", 0, [("blocks", counting(&world, &[count, 2, 1024]))])?;
        } else {
            let set = world.open_set(0, "cache", Version::AtLeast(0))?;
            let read = |part, expected: Vec<u32>| {
                let before = world.counters()["reads"];
                let tensor = set.read([("blocks", part)]).unwrap().remove(0);
                assert!(tensor.as_slice::<u32>().unwrap() == expected);
                world.counters()["reads"] - before
            };
            let adjacent =
                read(Part::blocks(0, 1..count / 2), Vec::from_iter(2048..count as u32 * 1024));
            let strided = read(Part::slice(1, 1..2), picked(&[count, 2, 1024], 1, &[1]));
            assert_eq!(
                [adjacent, strided],
                if transport() == Transport::Shm { [0, 0] } else { [1, count as u64] }
            );
            assert!(world.memory_usage().peak < count * 4096 + 2 * MIB);
        }
        world.barrier().and_then(|()| world.close())
    });
}

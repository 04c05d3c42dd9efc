//! Several worlds in one process.

use std::thread;
use std::time::Duration;

use ErrorKind::*;

use crate::harness::*;

#[test]
fn worlds_carry_each_others_tensors_and_share_no_names() {
    Job::of(3).run(|first| {
        let second = first.duplicate()?;
        let worlds = [first.duplicate()?, second.duplicate()?, first, second];
        thread::scope(|scope| {
            for (index, world) in worlds.iter().enumerate() {
                let allocator = &worlds[(index + 1) % worlds.len()];
                scope.spawn(move || {
                    for len in [8, 5000, 100_000] {
                        let tensor = pattern(allocator, index as u64, len);
                        world.send((world.rank() + 1) % 3, "x", tensor).unwrap();
                        let mut into = allocator.empty::<u8>([len]).unwrap();
                        world.recv_into((world.rank() + 2) % 3, "x", &mut into).unwrap();
                        assert_pattern(&into.freeze(), index as u64, len);
                    }
                });
            }
        });
        worlds.into_iter().try_for_each(World::close)
    });
}

#[test]
fn one_world_is_aborted_or_closed_and_the_other_goes_on() {
    Job::of(2).run(|world| {
        if world.rank() == 0 {
            let early = world.with_timeout(Duration::from_millis(10)).duplicate();
            fails(early, DeadlineExceeded, "duplicating the world");
            signal(&world, 1);
        } else {
            await_signal(&world, 0);
        }
        let aborted = world.duplicate()?;
        let survivor = world.duplicate()?;
        if world.rank() == 1 {
            aborted.abort("it is meant to");
        }
        fails(aborted.recv(1 - world.rank(), "never"), Aborted, "it is meant to");
        exchange(&world, &[8, 100_000]);
        world.close()?;
        exchange(&survivor, &[8, 100_000]);
        survivor.close()
    });
}

#[test]
fn a_dropped_world_that_still_serves_does_not_hold_up_a_duplicate() {
    Job::of(2).run(|world| {
        let first = world.duplicate()?;
        if world.rank() == 0 {
            first.send(1, "x", pattern(&first, 1, MIB))?;
            drop(first);
            return world.duplicate()?.close();
        }
        let second = world.with_timeout(seconds(20)).duplicate()?;
        assert_pattern(&first.recv(0, "x")?, 1, MIB);
        second.close()
    });
}

/// The world of a group's members, in its order, which meet through its collectives.
fn join_through(group: &tensorlane::Group, by_broadcast: bool) -> Result<World> {
    let size = group.ranks().len();
    match by_broadcast {
        true => World::join_with_broadcast(group.index(), size, |it| group.broadcast_slice(0, it)),
        false => World::join_with_all_gather(group.index(), size, |ours, all| {
            group.all_gather_slice(ours, all)
        }),
    }
}

#[test]
fn worlds_form_through_the_programs_own_collective() {
    Job::of(4).run(|first| {
        let rank = first.rank();
        let reversed = first.group("reversed", [3, 2, 1, 0])?;
        let pair = first.group(&format!("pair {}", rank % 2), [rank % 2, rank % 2 + 2])?;
        let alone = first.group(&format!("alone {rank}"), [rank])?;
        let mut worlds = Vec::new();
        for (group, by_broadcast) in
            [(&reversed, false), (&pair, true), (&pair, false), (&alone, true)]
        {
            let world = join_through(group, by_broadcast)?;
            assert_eq!((world.rank(), world.size()), (group.index(), group.ranks().len()));
            world.send(
                (world.rank() + 1) % world.size(),
                "x",
                pattern(&world, rank as u64, 5000),
            )?;
            worlds.push((world, group));
        }
        for (world, group) in worlds.into_iter().rev() {
            let (source, tensor) = world.recv_any("x")?;
            assert_pattern(&tensor, group.ranks()[source] as u64, 5000);
            world.close()?;
        }
        first.close()
    });
}

#[test]
fn a_collective_that_is_wrong_fails_the_join_and_says_how() {
    Job::of(2).run(|first| {
        let rank = first.rank();
        let all = first.group("all", 0..2)?;
        let gather = |ours: &_, gathered: &mut _| all.all_gather_slice(ours, gathered);
        let kind = ErrorKind::InvalidArgument;
        fails(
            World::join_with_all_gather(1 - rank, 2, gather),
            kind,
            "part 0 of 2 is from rank 1 of 2",
        );
        fails(World::join_with_all_gather(2, 2, gather), kind, "no rank 2 in a job of 2");
        fails(
            World::join_with_broadcast(1, 2, |_| Ok::<_, Error>(())),
            kind,
            "the bytes of rank 0",
        );
        let broken = World::join_with_broadcast(rank, 2, |_| Err("no route"));
        fails(broken, ErrorKind::Unavailable, "the program's broadcast failed: no route");
        first.close()
    });
}

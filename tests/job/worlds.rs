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

//! Calls that go on in the background, and what a call does with its caller's memory.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::Reduce;

use super::{check_sum, everyone, ones};
use crate::harness::*;

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn many_calls_advance_with_no_thread_and_no_call_and_match_those_that_wait() {
    Job::of(3).run(|world| {
        let group = everyone(&world, "all");
        let lens = Vec::from_iter((0..30).map(|it| [0, 1, 3000, 70_000][it % 4] + it));
        if world.rank() == 2 {
            await_signal(&world, 0);
            lens.into_iter().chain([7]).try_for_each(|len| check_sum(&world, &group, len))?;
            return world.barrier();
        }
        let before = threads();
        let start = |&len: &usize| group.start_all_reduce(&ones(&world, len), Reduce::Sum);
        let mut calls = lens.iter().map(start).collect::<Result<Vec<_>>>()?;
        // A thread that connects a queue pair ends with its job.
        eventually(|| threads() <= before);
        if world.rank() == 0 {
            assert!(calls[0].wait_timeout(Duration::from_millis(10))?.is_none());
            signal(&world, 2);
            check_sum(&world, &group, 7)?;
        } else {
            // The others' last call ends only if these do, while this rank is in no call on the group.
            drop(group.start_all_reduce(&ones(&world, 7), Reduce::Sum)?);
        }
        world.barrier()?;
        for (call, len) in calls.into_iter().zip(lens).rev() {
            assert!(call.wait()?.as_slice::<f32>()? == vec![3.0; len]);
        }
        Ok(())
    });
}

#[test]
fn a_call_ends_and_calls_back_while_the_program_sleeps() {
    Job::of(2).run(|world| {
        let group = everyone(&world, "all");
        let mut x = world.zeros::<u8>([3 * MIB])?;
        x.as_mut_slice().fill(2);
        let (done, result) = std::sync::mpsc::channel();
        group
            .start_all_reduce_in_place(x, Reduce::Sum)?
            .on_completion(move |it| done.send(it).unwrap())?;
        assert!(result.recv().unwrap()?.as_slice().iter().all(|&it| it == 4));
        world.barrier()
    });
}

#[test]
fn a_wait_that_times_out_fails_every_call_that_is_under_way() {
    Job::of(2).run(|world| {
        let group = everyone(&world, "all");
        if world.rank() == 0 {
            let group = group.with_timeout(Duration::from_millis(50));
            let start = |_| group.start_broadcast(0, world.zeros::<u8>([100_000])?);
            for call in (0..12).map(start).collect::<Result<Vec<_>>>()?.into_iter().rev() {
                fails(call.wait(), DeadlineExceeded, "waiting for rank 1");
            }
        }
        world.barrier()
    });
}

#[test]
fn closing_fails_the_calls_that_are_under_way() {
    Job::of(2).run(|world| {
        let group = everyone(&world, "all");
        if world.rank() == 1 {
            fails(world.recv(0, "never"), Unavailable, "rank 0");
            return Ok(());
        }
        let call = group.start_all_gather(&ones(&world, 50_000))?;
        world.close()?;
        fails(call.wait(), FailedPrecondition, "closed");
        Ok(())
    });
}

/// Rank 1 makes its call only once rank 0 has given up and has written to its memory again.
#[test]
fn a_late_member_never_gets_what_was_written_after_a_call_failed() {
    Job::of(2).run(|world| {
        for (name, is_registered) in [("slice", false), ("tensor", true)] {
            let group = everyone(&world, name);
            world.route(1 - world.rank())?;
            let mut values = vec![1u8; 200_000];
            let mut tensor = world.zeros::<u8>([200_000])?;
            let memory = if is_registered { tensor.as_mut_slice() } else { &mut values };
            memory.fill(world.rank() as u8 + 1);
            if world.rank() == 1 {
                await_signal(&world, 0);
            }
            let group = group.with_timeout(Duration::from_millis([20, 60_000][world.rank()]));
            let outcome = match is_registered {
                true => group.broadcast(0, &mut tensor),
                false => group.broadcast_slice(0, &mut values),
            };
            let memory = if is_registered { tensor.as_mut_slice() } else { &mut values };
            if world.rank() == 0 {
                memory.fill(9);
                signal(&world, 1);
            }
            fails(outcome, DeadlineExceeded, "failed on rank 0");
        }
        world.barrier()
    });
}

#[test]
fn scratch_memory_is_bounded_for_every_call_on_slices() {
    let len = 48 * MIB;
    Job::of(2).alone().run(|world| {
        let group = everyone(&world, "all");
        let mut x = vec![world.rank() as u8 + 1; len];
        let mut y = vec![0; len];
        group.all_reduce_slice(&mut x, Reduce::Sum)?;
        group.reduce_slice(1, &mut x, Reduce::Max)?;
        group.broadcast_slice(1, &mut x)?;
        group.all_to_all_slice(&x, &mut y)?;
        group.reduce_scatter_slice(&y, &mut x[..len / 2], Reduce::Sum)?;
        group.all_gather_slice(&x[..len / 2], &mut y)?;
        let scratch = world.memory_usage().peak;
        assert!(y == vec![6; len] && scratch < 16 * MIB, "{scratch}");
        world.barrier()
    });
}

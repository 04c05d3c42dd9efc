//! Leaving a job. The peer timeout is an hour, so a close that waited for it would hang the test.

use std::time::Duration;

use ErrorKind::*;

use crate::harness::*;

#[test]
fn ranks_leave_in_every_order_with_work_pending_and_one_dead() {
    for order in ["012", "021", "102", "120", "201", "210"] {
        let mut job = Job::of(4).with("ORDER", order).start(|world| {
            let me = world.rank();
            let others = || (0..4).filter(move |&rank| rank != me);
            world.publish("w", pattern(&world, 0, MIB))?;
            let mut held = Vec::new();
            for other in others() {
                world.send(other, "viewed", pattern(&world, 1, MIB))?;
                world.send(other, "unwanted", pattern(&world, 2, MIB))?;
            }
            for other in others() {
                let view = world.recv_view(other, "viewed")?;
                held.push((view, world.open(other, "w")?, world.start_recv(other, "never")?));
            }
            pause();
            // Each starts to leave when it sees the one before it do so.
            let order = given("ORDER");
            if let Some(before) = order.split_once(&me.to_string()).unwrap().0.chars().last() {
                let before = before.to_digit(10).unwrap() as usize;
                fails(world.recv(before, "x"), Unavailable, &format!("rank {before} has left"));
            }
            fails(
                world.close(),
                Unavailable,
                "3 tensors were not delivered; the first: 'unwanted'",
            );
            for (view, open, pending) in held {
                assert_pattern(&view, 1, MIB);
                assert!(open.read().is_err() && pending.wait().is_err());
            }
            Ok(())
        });
        (0..4).for_each(|rank| job.expect(rank, "paused"));
        job.kill(3);
        (0..3).for_each(|rank| job.resume(rank));
        job.finish();
    }
}

#[test]
fn tensors_sent_just_before_a_clean_exit_arrive() {
    let mut job = Job::of(3).start(|world| match world.rank() {
        0 => world.send(2, "small", pattern(&world, 0, 1024)),
        1 => world.send(2, "large", pattern(&world, 1, 8 * MIB)),
        _ => {
            pause();
            assert_pattern(&world.recv(0, "small")?, 0, 1024);
            fails(world.recv(0, "small"), Unavailable, "rank 0 has left the job");
            fails(world.recv(1, "other"), Unavailable, "rank 1 has left the job");
            assert_pattern(&world.recv(1, "large")?, 1, 8 * MIB);
            Ok(())
        }
    });
    job.expect(2, "paused");
    job.join(0);
    job.resume(2);
    job.finish();
}

#[test]
fn close_gives_up_at_its_deadline_and_both_sides_hear() {
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 1 {
            await_signal(&world, 0);
            signal(&world, 0);
            pause();
            eventually(|| world.route(0).is_err());
            fails(world.recv(0, "x"), Unavailable, "rank 0 has left");
            return Ok(());
        }
        let mut sending = world.start_send(1, "x", pattern(&world, 0, MIB))?;
        signal(&world, 1);
        await_signal(&world, 1);
        let close = || {
            let closed = world.with_timeout(Duration::from_millis(50)).close();
            fails(closed, DeadlineExceeded, "a tensor was not delivered: 'x' to rank 1")
        };
        // Whichever is second waits for the first.
        std::thread::scope(|scope| (scope.spawn(close), close()).0.join().unwrap());
        fails(sending.wait_timeout(PATIENCE), DeadlineExceeded, "when closing");
        Ok(())
    });
    job.expect(1, "paused");
    job.join(0);
    job.resume(1);
    job.finish();
}

#[test]
fn close_ends_the_waits_of_other_threads_and_leaves_nothing_running() {
    Job::of(2)
        .define(|| {
            let count = |folder| std::fs::read_dir(folder).unwrap().count();
            let before = (count("/proc/self/task"), count("/proc/self/fd"));
            let world = World::join()?;
            signal(&world, 1 - world.rank());
            await_signal(&world, 1 - world.rank());
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        fails(world.recv(world.rank(), "never"), FailedPrecondition, "closed")
                    });
                }
                std::thread::sleep(Duration::from_millis(50));
                world.clone().close()
            })?;
            drop(world);
            eventually(|| (count("/proc/self/task"), count("/proc/self/fd")) == before);
            Ok(())
        })
        .spawn_all()
        .finish();
}

#[test]
fn a_view_that_outlives_its_sender_s_world_costs_the_sender_nothing_and_never_changes() {
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 1 {
            let view = world.recv_view(0, "x")?;
            signal(&world, 0);
            pause();
            assert_pattern(&view, 0, MIB);
            return Ok(());
        }
        let tensor = pattern(&world, 0, MIB);
        world.send(1, "x", &tensor)?;
        await_signal(&world, 1);
        world.close()?;
        match tensor.thaw::<u8>() {
            Ok(_) => assert_ne!(transport(), Transport::Shm),
            Err(tensor) => drop(tensor),
        }
        assert_eq!(kilobytes("status", "RssShmem:"), 0);
        Ok(())
    });
    job.expect(1, "paused");
    job.join(0);
    job.resume(1);
    job.finish();
}

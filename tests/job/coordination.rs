//! The barrier, the key-value store, who is alive, and aborting.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::Cancel;

use crate::harness::*;

const BRIEF: Duration = Duration::from_millis(100);

#[test]
fn no_rank_passes_a_barrier_before_all_have_come_and_no_transport_is_needed() {
    Job::of(5).run(|world| {
        for round in 0..50u8 {
            world.set_value("round", [round])?;
            world.barrier()?;
            for rank in 0..5 {
                assert_eq!(world.get_value(rank, "round")?, [round]);
            }
            world.barrier()?;
        }
        assert!(
            world.counters().iter().all(|(name, &count)| count == 0 || name.starts_with("arena."))
        );
        assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("tensorlane-ring"));
        Ok(())
    });
}

#[test]
fn a_timeout_names_who_is_late_and_the_call_can_be_made_again() {
    let mut job = Job::of(4).alone().start(|world| {
        if world.rank() == 1 {
            world.get_value(0, "ready")?;
            let brief = world.with_timeout(BRIEF);
            fails(
                brief.barrier(),
                DeadlineExceeded,
                "timed out waiting for rank 0, rank 2, rank 3",
            );
            let late = fails(brief.get_value(3, "x"), DeadlineExceeded, "getting \"x\" of rank 3");
            assert_eq!(late.rank(), Some(3));
            let cancel = Cancel::new();
            cancel.cancel();
            fails(world.with_cancel(&cancel).barrier(), Cancelled, "at a barrier");
        }
        world.set_value("ready", "")?;
        pause();
        world.set_value("x", [world.rank() as u8])?;
        assert_eq!(world.get_value(3, "x")?, [3]);
        world.barrier()
    });
    (0..4).for_each(|rank| job.expect(rank, "paused"));
    (0..4).for_each(|rank| job.resume(rank));
    job.finish();
}

/// F8.
#[test]
fn a_death_fails_what_waits_for_that_rank_and_its_values_stay() {
    let mut job = Job::of(3).start(|world| {
        world.set_value("will", "testament")?;
        if world.rank() == 2 {
            pause();
        }
        say("waiting");
        assert_eq!(fails(world.barrier(), Unavailable, "rank 2 died").rank(), Some(2));
        fails(world.get_value(2, "never"), Unavailable, "rank 2 died");
        assert_eq!(world.get_value(2, "will")?, b"testament");
        pause();
        assert_eq!(fails(world.get_value(0, "never"), Unavailable, "rank 0 died").rank(), Some(0));
        fails(world.set_value("x", ""), Unavailable, "rank 0 died");
        Ok(())
    });
    (0..3).for_each(|rank| drop(job.hear(rank)));
    job.kill(2);
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    job.resume(1);
    job.kill(0);
    job.finish();
}

#[test]
fn a_world_of_one_has_both_refuses_bad_arguments_and_ends_waits_when_it_closes() {
    Job::of(1).run(|world| {
        world.barrier()?;
        world.set_value("x", vec![7; 64 << 10])?;
        assert_eq!(world.get_value(0, "x")?, vec![7; 64 << 10]);
        fails(world.set_value("x", vec![7; (64 << 10) + 1]), InvalidArgument, "as a tensor");
        fails(world.set_value(&"k".repeat(1025), ""), InvalidArgument, "1024");
        fails(world.get_value(1, "x"), InvalidArgument, "rank 1");
        let other = world.clone();
        let waiter = std::thread::spawn(move || other.get_value(0, "never"));
        std::thread::sleep(BRIEF);
        world.close()?;
        fails(waiter.join().unwrap(), FailedPrecondition, "closed");
        Ok(())
    });
}

#[test]
fn survivors_learn_who_is_alive_and_go_on_even_without_rank_0() {
    let mut job = Job::of(5).start(|world| {
        assert_eq!(world.alive()?, [0, 1, 2, 3, 4]);
        world.barrier()?;
        pause();
        eventually(|| world.alive().unwrap() == [0, 1, 2, 4]);
        pause();
        eventually(|| world.alive().unwrap() == [1, 2]);
        pause();
        let other = 3 - world.rank();
        world.send(other, "x", pattern(&world, 0, MIB))?;
        assert_pattern(&world.recv(other, "x")?, 0, MIB);
        world.close()
    });
    let mut alive = vec![0, 1, 2, 3, 4];
    for victims in [&[3][..], &[0, 4], &[]] {
        alive.iter().for_each(|&rank| job.expect(rank, "paused"));
        victims.iter().for_each(|&rank| job.kill(rank));
        alive.retain(|rank| !victims.contains(rank));
        alive.iter().for_each(|&rank| job.resume(rank));
    }
    job.finish();
}

/// Each rank waits for one that is itself waiting, and exits as soon as it has failed.
#[test]
fn an_abort_reaches_every_rank_with_its_first_cause() {
    Job::of(6).run(|world| {
        let rank = world.rank();
        let next = (world.rank() + 1) % 6;
        world.route(next)?;
        world.barrier()?;
        if rank == 3 {
            (0..6)
                .filter(|&it| it != 3)
                .try_for_each(|it| world.get_value(it, "ready").map(drop))?;
            world.abort("the disk is full");
        } else {
            // Its answer may come after the abort.
            let _ = world.set_value("ready", "");
        }
        let waited = match rank {
            0 => world.barrier(),
            1 => world.start_send(next, "x", pattern(&world, 0, MIB)).and_then(|it| it.wait()),
            _ => world.recv(next, "never").map(drop),
        };
        for failed in [waited, world.send(next, "x", Tensor::scalar(0)), world.barrier()] {
            let error = fails(failed, Aborted, "rank 3 aborted the job: the disk is full");
            assert_eq!(error.rank(), Some(3));
        }
        let _ = world.close();
        Ok(())
    });
}

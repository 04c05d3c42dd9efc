//! What a program's exit does for the tensors that it has sent.

use std::time::Duration;
use std::{process, thread};

use ErrorKind::*;
use tensorlane::{Reduce, Version};

use crate::harness::*;

/// Rank 0 sends a tensor and then ends in the way that the job names.
fn send_and_end(world: World) -> Result<()> {
    world.send(1, "x", pattern(&world, 1, MIB))?;
    match &*given("ENDING") {
        "close" => world.close(),
        "drop" => Ok(()),
        "exit" => process::exit(0),
        "exit 3" => process::exit(3),
        "error" => Err(Error::new(Internal, "this failure is part of the test")),
        other => panic!("this {other} is part of the test"),
    }
}

#[test]
fn a_program_that_ends_well_serves_a_receiver_that_is_later_than_the_peer_timeout() {
    for ending in ["close", "drop", "exit"] {
        let job = Job::of(2).with("ENDING", ending).with_peer_timeout(seconds(1));
        let mut job = job.alone().start(|world| {
            if world.rank() == 0 {
                return send_and_end(world);
            }
            let words =
                "rank 0 has left the job; that rank has sent 'x', which nobody has received";
            fails(world.recv(0, "misspelt"), Unavailable, words);
            thread::sleep(seconds(3) / 2);
            assert_pattern(&world.recv(0, "x")?, 1, MIB);
            Ok(())
        });
        assert_eq!(job.status(0), Some(0));
        job.finish();
    }
}

#[test]
fn a_tensor_that_is_not_delivered_is_named_and_fails_the_exit() {
    for ending in ["drop", "exit"] {
        let mut job =
            Job::of(2).with("ENDING", ending).hearing_errors().start(|world| match world.rank() {
                0 => send_and_end(world),
                _ => {
                    fails(world.recv(0, "misspelt"), Unavailable, "has left");
                    Ok(())
                }
            });
        while !job.hear(0).contains("rank 0: a tensor was not delivered: 'x' to rank 1") {}
        assert_eq!(job.status(0), Some(1));
        job.finish();
    }
}

#[test]
fn a_receiver_names_what_it_strands_and_its_sender_counts_as_delivered() {
    let mut job = Job::of(2).hearing_errors().start(|world| {
        if world.rank() == 0 {
            world.send(1, "small", Tensor::scalar(1))?;
            world.send(1, "read", pattern(&world, 1, MIB))?;
        } else {
            let dropped = world.start_recv(0, "read")?;
            eventually(|| dropped.is_ready());
        }
        world.close()
    });
    let warning = std::iter::repeat_with(|| job.hear(1)).find(|it| it != "finished").unwrap();
    let words = ["rank 1 closes without receiving", "'small' from rank 0", "'read' from rank 0"];
    assert!(words.iter().all(|it| warning.contains(it)), "{warning}");
    (0..2).for_each(|rank| assert_eq!(job.status(rank), Some(0)));
}

#[test]
fn joining_again_waits_for_a_world_that_is_closing_in_the_background() {
    let job = Job::of(2).define(|| {
        let world = World::join()?;
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 1, MIB))?;
        } else {
            thread::sleep(Duration::from_secs(1));
            assert_pattern(&world.recv(0, "x")?, 1, MIB);
        }
        drop(world);
        World::join()?.barrier()
    });
    job.spawn_all().finish();
}

#[test]
fn a_failing_program_waits_for_nobody() {
    for (ending, status) in [("exit 3", 3), ("error", 101), ("panic", 101)] {
        let mut job = Job::of(2).with("ENDING", ending).start(|world| match world.rank() {
            0 => send_and_end(world),
            _ => {
                pause();
                Ok(())
            }
        });
        assert_eq!(job.status(0), Some(status));
        job.expect(1, "paused");
    }
}

#[test]
fn whatever_waits_for_a_closing_rank_is_told_that_it_will_not_come() {
    for closing in [0, 1] {
        Job::of(3).with("CLOSING", closing).run(|world| {
            let closing = given("CLOSING").parse().unwrap();
            let late = 1 - closing;
            let has_left = format!("rank {closing} has left");
            if world.rank() == closing {
                world.send(late, "x", pattern(&world, 1, MIB))?;
                return world.close();
            }
            // Rank 2 has no connection to it yet.
            fails(world.barrier(), Unavailable, &has_left);
            fails(world.get_value(closing, "key"), Unavailable, &has_left);
            fails(world.open_set(closing, "set", Version::AtLeast(0)), Unavailable, &has_left);
            fails(world.recv(closing, "other"), Unavailable, &has_left);
            let group = world.group(&world.rank().to_string(), [closing, world.rank()]);
            fails(group.and_then(|it| it.barrier()), Unavailable, &has_left);
            if world.rank() == late {
                await_signal(&world, 2);
                assert_pattern(&world.recv(closing, "x")?, 1, MIB);
            } else {
                signal(&world, late);
            }
            world.close()
        });
    }
}

#[test]
fn a_member_that_exits_as_soon_as_its_call_returns_fails_no_other() {
    for round in 0..if is_emulated() { 3 } else { 18 } {
        let mut job = Job::of(4).with("ROUND", round).start(|world| {
            let round: usize = given("ROUND").parse().unwrap();
            let len = [4, 4 << 10, MIB][round % 3];
            let group = world.group("all", 0..4)?;
            let mut x = world.zeros::<u32>([len])?;
            x.as_mut_slice().fill(1 + world.rank() as u32);
            let root = round % 4;
            let is_all = |tensor: Tensor, value| {
                tensor.as_slice::<u32>().unwrap().iter().all(|&it| it == value)
            };
            thread::sleep(Duration::from_millis(if world.rank() == 3 { 20 } else { 0 }));
            assert!(match round / 3 {
                0 => group.broadcast(root, &mut x).map(|()| is_all(x.freeze(), 1 + root as u32))?,
                1 => group.reduce(root, &x.freeze(), Reduce::Sum)?.is_none_or(|it| is_all(it, 10)),
                2 => is_all(group.all_reduce(&x.freeze(), Reduce::Sum)?, 10),
                3 => is_all(group.reduce_scatter(&x.freeze(), Reduce::Max)?, 4),
                4 => group.all_gather(&x.freeze())?.shape() == [4, len],
                _ => group.all_to_all(&x.freeze())?.shape() == [len],
            });
            process::exit(0);
        });
        (0..4).for_each(|rank| assert_eq!(job.status(rank), Some(0), "in round {round}"));
    }
}

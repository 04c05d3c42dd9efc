//! Long waits: for a receiver to free memory, in a circle, and for a name that is never sent.

use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Cancel, Reduce};

use crate::harness::*;

#[test]
fn a_sender_at_the_arena_s_limit_waits_for_its_receiver() {
    Job::of(2).with("TENSORLANE_ARENA_LIMIT", "8MiB").run(|world| {
        let outside = Tensor::from_slice([MIB], pattern(&world, 0, MIB).as_slice::<u8>()?)?;
        let seeds = || (0..40).map(|round| round % 2 * round);
        if world.rank() == 1 {
            await_signal(&world, 0);
            for seed in (0..8).map(|_| 0).chain(seeds()) {
                thread::sleep(Duration::from_millis(2));
                assert_pattern(&world.recv_view(0, "x")?, seed, MIB);
            }
            return world.close();
        }
        (0..8).try_for_each(|_| world.send(1, "x", &outside))?;
        let brief = world.with_timeout(Duration::from_millis(20));
        fails(brief.send(1, "x", &outside), ResourceExhausted, "TENSORLANE_ARENA_LIMIT");
        fails(brief.zeros::<u8>([MIB]), ResourceExhausted, "receivers");
        fails(world.zeros::<u8>([9 * MIB]), ResourceExhausted, "no room for 9 MiB");
        let cancel = Cancel::new();
        cancel.cancel();
        fails(world.with_cancel(&cancel).empty::<u8>([MIB]), Cancelled, "cancelled");
        signal(&world, 1);
        for seed in seeds() {
            let tensor = if seed == 0 { outside.clone() } else { pattern(&world, seed, MIB) };
            world.send(1, "x", tensor)?;
        }
        world.close()
    });
}

#[test]
fn a_sender_at_the_limit_can_still_receive_fetch_and_reduce() {
    Job::of(3).with("TENSORLANE_ARENA_LIMIT", "16MiB").run(|world| {
        if world.rank() == 2 {
            return (0..3).try_for_each(|_| {
                await_signal(&world, 0);
                thread::sleep(Duration::from_millis(30));
                (0..16).try_for_each(|_| world.recv(0, "filler").map(drop))
            });
        }
        let pair = world.group("pair", [0, 1])?;
        let mut sum = world.register([MIB], vec![1u32; MIB])?;
        if world.rank() == 1 {
            world.publish("w", pattern(&world, 2, 2 * MIB))?;
            world.send(0, "x", pattern(&world, 1, 2 * MIB))?;
            return pair.all_reduce_in_place(&mut sum, Reduce::Sum);
        }
        let fill = || -> Result<()> {
            (0..16).try_for_each(|_| world.send(2, "filler", pattern(&world, 0, MIB)))?;
            signal(&world, 2);
            Ok(())
        };
        fill()?;
        assert_pattern(&world.recv(1, "x")?, 1, 2 * MIB);
        fill()?;
        assert_pattern(&world.fetch(1, "w")?, 2, 2 * MIB);
        fill()?;
        pair.all_reduce_in_place(&mut sum, Reduce::Sum)?;
        assert!(sum.as_slice().iter().all(|&it| it == 2));
        Ok(())
    });
}

#[test]
fn a_sender_at_the_limit_gets_its_error_if_nothing_is_taken() {
    let job = Job::of(2).with("TENSORLANE_ARENA_LIMIT", "2MiB").with_peer_timeout(seconds(2));
    job.alone().run(|world| {
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 1, 2 * MIB))?;
            fails(world.empty::<u8>([MIB]), ResourceExhausted, "the limit is 2 MiB");
            signal(&world, 1);
        } else {
            await_signal(&world, 0);
            assert_pattern(&world.recv(0, "x")?, 1, 2 * MIB);
        }
        world.close()
    });
}

#[test]
fn a_timeout_lists_what_its_peer_has_sent_and_nobody_has_received() {
    Job::of(2).run(|world| {
        if world.rank() == 0 {
            world.send(1, "weights", pattern(&world, 1, MIB))?;
            world.send(1, "bias", Tensor::scalar(1))?;
            signal(&world, 1);
            await_signal(&world, 1);
            return world.close();
        }
        world.send(1, "own", Tensor::scalar(1))?;
        await_signal(&world, 0);
        let brief = world.with_timeout(Duration::from_millis(5));
        let words =
            "timed out after 5ms; that rank has sent 'bias', 'weights', which nobody has received";
        fails(brief.recv(0, "wieghts"), DeadlineExceeded, words);
        fails(brief.start_recv(0, "wieghts")?.wait(), DeadlineExceeded, words);
        ["weights", "bias"].iter().try_for_each(|name| world.recv(0, name).map(drop))?;
        assert!(fails(brief.recv(0, "wieghts"), DeadlineExceeded, "").to_string().ends_with("5ms"));
        signal(&world, 0);
        world.close()
    });
}

/// Ranks 1 to 3 are a circle that goes through a send and a collective, and rank 0 has left. In the
/// second job the circle goes through a barrier, at which rank 2 waits too without being part of it.
#[test]
fn ranks_that_wait_in_a_circle_each_say_so_once() {
    let start = |size| {
        Job::of(size).hearing_errors().start(|world| {
            let brief = world.with_timeout(seconds(3) + Duration::from_secs(10));
            let waited = match (world.size(), world.rank()) {
                (4, 0) => return Ok(()),
                (4, 1) => brief.recv(2, "a").map(drop),
                (4, 2) => brief.start_send(3, "b", pattern(&world, 0, MIB))?.wait(),
                (4, 3) => brief.group("pair", [1, 3])?.barrier(),
                (_, 0) => brief.barrier(),
                (_, 1) => brief.get_value(0, "d").map(drop),
                _ => brief.barrier(),
            };
            assert!(waited.is_err());
            eprintln!("gave up");
            pause();
            Ok(())
        })
    };
    let jobs = [start(4), start(3)];
    let warning = |job: &Job, rank| {
        let said = std::iter::repeat_with(|| job.hear(rank)).take_while(|it| it != "gave up");
        let mut warnings = Vec::from_iter(said.filter(|it| it != "paused"));
        assert!(warnings.len() <= 1, "{warnings:?}");
        warnings.pop()
    };
    let waits = [
        "rank 1 is receiving 'a' from rank 2",
        "rank 2 is sending 'b' to rank 3",
        "rank 3 is in a call on group 'pair', without rank 1",
    ];
    for rank in 1..4 {
        let said = warning(&jobs[0], rank).unwrap();
        assert!(said.contains("waited on each other for 10 s"), "{said}");
        assert!(waits.iter().all(|wait| said.contains(wait)), "{said}");
    }
    for rank in 0..2 {
        let said = warning(&jobs[1], rank).unwrap();
        assert!(
            said.contains("rank 0 is at a barrier") && said.contains("getting 'd' of rank 0"),
            "{said}"
        );
    }
    assert_eq!(warning(&jobs[1], 2), None);
}

//! Sending, receiving and reducing a caller's own slices.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::Reduce;

use crate::harness::*;

/// On either side of each limit between protocols, and past what is copied under the lock.
const LENS: [usize; 8] = [0, 1, 1024, 1025, (32 << 10) - 1, 32 << 10, 300 << 10, 5 * MIB];

fn bytes(world: &World, seed: u64, len: usize) -> Vec<u8> {
    pattern(world, seed, len).as_slice().unwrap().to_vec()
}

#[test]
fn slices_and_tensors_meet_each_other_at_every_size() {
    Job::of(2).run(|world| {
        for (len, to) in LENS.into_iter().flat_map(|len| [(len, 0), (len, 1)]) {
            if world.rank() == 0 {
                for seed in 0..2 {
                    let mut values = bytes(&world, seed, len);
                    world.send_slice(to, "x", [len], &values)?;
                    values.fill(0);
                }
                world.send(to, "x", pattern(&world, 2, len))?;
            }
            if world.rank() == to {
                // The byte on each side shows a write past the slice.
                let mut values = vec![7; len + 2];
                world.recv_slice(0, "x", [len], &mut values[1..=len])?;
                assert!(values[1..=len] == bytes(&world, 0, len));
                assert_pattern(&world.recv(0, "x")?, 1, len);
                world.recv_slice(0, "x", [len], &mut values[1..=len])?;
                assert!(values[1..=len] == bytes(&world, 2, len));
                assert_eq!([values[0], values[len + 1]], [7, 7]);
            }
        }
        world.close()
    });
}

#[test]
fn a_slice_that_does_not_fit_is_refused_and_consumes_nothing() {
    Job::of(2).run(|world| {
        if world.rank() == 0 {
            fails(
                world.send_slice(1, "x", [2, 3], &[0f32; 5]),
                InvalidArgument,
                "5 elements do not make",
            );
            world.send_slice(1, "x", [2, 3000], &[1.5f32; 6000])?;
            return world.close();
        }
        let mut values = vec![0f32; 6000];
        fails(
            world.recv_slice(0, "x", [6000], &mut values),
            InvalidArgument,
            "it is float32[2, 3000]",
        );
        fails(
            world.recv_slice(0, "x", [2, 3000], &mut [0i32; 6000]),
            InvalidArgument,
            "int32[2, 3000]",
        );
        fails(
            world.recv_slice(0, "x", [2, 3000], &mut values[1..]),
            InvalidArgument,
            "5999 elements",
        );
        world.recv_slice(0, "x", [2, 3000], &mut values)?;
        assert_eq!(values, [1.5; 6000]);
        world.close()
    });
}

#[test]
fn nothing_lands_in_a_slice_after_its_receive_has_timed_out() {
    // There are more reads than a queue holds, and than a call polls for before it looks at the clock.
    let read_limit = if transport() == Transport::Shm { 256 } else { 2 << 10 };
    Job::of(2).with("TENSORLANE_MAX_READ", read_limit).run(|world| {
        let lens = [MIB, 5 * MIB];
        if world.rank() == 0 {
            lens.into_iter().try_for_each(|len| world.send(1, "x", pattern(&world, 3, len)))?;
            signal(&world, 1);
            return world.close();
        }
        await_signal(&world, 0);
        for len in lens {
            let mut abandoned = vec![0u8; len];
            let early =
                world.with_timeout(Duration::ZERO).recv_slice(0, "x", [len], &mut abandoned);
            fails(early, DeadlineExceeded, "timed out");
            abandoned.fill(9);
            let mut values = vec![0u8; len];
            world.recv_slice(0, "x", [len], &mut values)?;
            assert!(values == bytes(&world, 3, len) && abandoned.iter().all(|&byte| byte == 9));
        }
        world.close()
    });
}

#[test]
fn a_waiting_receiver_is_sent_a_slice_that_is_larger_than_the_arena() {
    let len = 9 * MIB;
    Job::of(2).with("TENSORLANE_ARENA_LIMIT", "8MiB").run(|world| {
        let values = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
        if world.rank() == 0 {
            await_signal(&world, 1);
            world.send_slice(1, "x", [len], &values)?;
        } else {
            let receive = world.start_recv_into(0, "x", world.register([len], vec![0u8; len])?)?;
            signal(&world, 0);
            assert!(receive.wait()?.as_slice() == values);
        }
        world.close()
    });
}

#[test]
fn a_large_slice_is_sent_at_once_to_a_receiver_that_is_stopped_while_it_waits() {
    let len = 5 * MIB;
    let mut job = Job::of(2).start(|world| {
        exchange(&world, &[1]);
        if world.rank() == 0 {
            pause();
            let mut values = bytes(&world, 5, len);
            world.send_slice(1, "x", [len], &values)?;
            values.fill(0);
            say("sent");
        } else {
            let receive = world.start_recv(0, "x")?;
            say("posted");
            assert_pattern(&receive.wait()?, 5, len);
        }
        world.close()
    });
    job.expect(0, "paused");
    job.expect(1, "posted");
    job.signal(1, Signal::STOP);
    job.resume(0);
    job.expect(0, "sent");
    job.signal(1, Signal::CONT);
    job.finish();
}

#[test]
fn a_slice_as_large_as_the_arena_waits_for_its_own_first_chunks() {
    let len = 4 * MIB;
    let mut job = Job::of(2).with("TENSORLANE_ARENA_LIMIT", "4MiB").start(|world| {
        exchange(&world, &[1]);
        let mut values = vec![7u8; len];
        if world.rank() == 0 {
            pause();
            say("sending");
            world.send_slice(1, "x", [len], &values)?;
        } else {
            values.fill(0);
            say("receiving");
            world.recv_slice(0, "x", [len], &mut values)?;
            assert!(values == vec![7; len]);
        }
        world.close()
    });
    job.expect(0, "paused");
    job.expect(1, "receiving");
    job.signal(1, Signal::STOP);
    job.resume(0);
    job.expect(0, "sending");
    std::thread::sleep(Duration::from_millis(200));
    job.signal(1, Signal::CONT);
    job.finish();
}

#[test]
fn receives_that_keep_timing_out_get_each_large_slice_once() {
    let len = 3 * MIB;
    let count = if is_emulated() { 2 } else { 12 };
    Job::of(2).run(|world| {
        let mut values = vec![0; len];
        for seed in 0..count {
            if world.rank() == 0 {
                world.send_slice(1, "x", [len], &bytes(&world, seed, len))?;
                continue;
            }
            let mut timeout = Duration::from_micros(100);
            while let Err(error) =
                world.with_timeout(timeout).recv_slice(0, "x", [len], &mut values)
            {
                assert_eq!(error.kind(), DeadlineExceeded);
                timeout += timeout / 8;
            }
            assert!(values == bytes(&world, seed, len));
        }
        world.close()
    });
}

#[test]
fn a_large_tensor_reaches_a_slice_through_little_memory() {
    let len = 9 * MIB + 5;
    Job::of(2).run(|world| {
        if world.rank() == 0 {
            (0..3).try_for_each(|seed| world.send(1, "x", pattern(&world, seed, len)))?;
            return world.close();
        }
        let mut values = vec![0u8; len];
        let mut received = Vec::new();
        // The first receive comes before the pair has connected.
        for _ in 0..2 {
            world.recv_slice(0, "x", [len], &mut values)?;
            received.push(values.clone());
        }
        assert!(world.memory_usage().peak < 5 * MIB);
        let hasty = world.with_timeout(Duration::from_micros(100));
        while let Err(error) = hasty.recv_slice(0, "x", [len], &mut values) {
            assert_eq!(error.kind(), DeadlineExceeded);
        }
        received.push(values);
        (0..3).for_each(|seed| assert!(received[seed] == bytes(&world, seed as _, len)));
        world.close()
    });
}

#[test]
fn slices_are_reduced_and_broadcast_in_place() {
    Job::of(3).run(|world| {
        let group = world.group("all", 0..3)?;
        let rank = world.rank() as i64;
        for len in [0, 3, 5000, 100_000] {
            let of =
                |scale: i64, offset| Vec::from_iter((0..len).map(|index| scale * index + offset));
            let mut values = of(1, rank);
            if rank == 0 {
                let tensor = world.tensor([len as usize], &values)?;
                values = group.all_reduce(&tensor, Reduce::Sum)?.as_slice()?.to_vec();
            } else {
                group.all_reduce_slice(&mut values, Reduce::Sum)?;
            }
            assert!(values == of(3, 3));
            let mut values = of(1, rank);
            group.reduce_slice(1, &mut values, Reduce::Max)?;
            assert!(values == of(1, if rank == 1 { 2 } else { rank }));
            let mut values = of(rank, 0);
            group.broadcast_slice(2, &mut values)?;
            assert!(values == of(2, 0));
        }
        world.close()
    });
}

#[test]
fn a_receive_that_needs_a_bounce_buffer_waits_for_room() {
    Job::of(3).with("TENSORLANE_ARENA_LIMIT", "16MiB").run(|world| {
        let len = 10 * MIB;
        match world.rank() {
            0 => world.send_slice(1, "x", [len], &vec![5u8; len])?,
            1 => {
                world.send_slice(2, "y", [len], &vec![6u8; len])?;
                let mut into = vec![0u8; len];
                world.recv_slice(0, "x", [len], &mut into)?;
                assert!(into == vec![5; len]);
            }
            _ => {
                std::thread::sleep(seconds(1) / 2);
                world.recv(1, "y")?;
            }
        }
        world.close()
    });
}

//! A receive that is given up consumes nothing, whenever that is.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::Cancel;

use crate::harness::*;

const LENS: [usize; 4] = [8, 5000, 300 << 10, MIB];
const WAYS: usize = 4;

/// In such pieces, a read is still in flight long after the first look at the clock.
fn with_slow_reads(size: usize) -> Job {
    Job::of(size).with("TENSORLANE_MAX_READ", if transport() == Transport::Shm { 16 } else { 2048 })
}

fn receive(world: &World, way: usize, len: usize) -> Result<Tensor> {
    match way {
        0 => world.recv(0, "x"),
        1 => world.recv_view(0, "x"),
        2 => world.start_recv(0, "x")?.wait(),
        _ => {
            let mut into = world.register([len], vec![0u8; len])?;
            let received = world.recv_into(0, "x", &mut into);
            assert_eq!(into.shape(), [len]);
            received.map(|()| into.freeze())
        }
    }
}

#[test]
fn polling_with_timeouts_gets_each_tensor_once_and_reads_it_once() {
    let rounds = || LENS.into_iter().flat_map(|len| (0..WAYS).map(move |way| (len, way))).zip(0..);
    with_slow_reads(2).run(|world| {
        if world.rank() == 0 {
            rounds()
                .try_for_each(|((len, _), seed)| world.send(1, "x", pattern(&world, seed, len)))?;
            signal(&world, 1);
            return world.close();
        }
        await_signal(&world, 0);
        let brief = world.with_timeout(Duration::ZERO);
        let mut timeouts = 0;
        for ((len, first), seed) in rounds() {
            let mut attempts = (first..).map(|way| receive(&brief, way % WAYS, len));
            let tensor = attempts.find(|it| {
                !it.as_ref().is_err_and(|it| it.kind() == DeadlineExceeded) || {
                    timeouts += 1;
                    false
                }
            });
            assert_pattern(&tensor.unwrap()?, seed, len);
        }
        assert!(timeouts > 0, "no receive was given up");
        assert!(world.counters()["reads"] <= 3 * WAYS as u64, "a read was started again");
        world.close()
    });
}

#[test]
fn dropped_receives_give_their_tensors_back_in_order() {
    Job::of(2).run(|world| {
        for (len, way) in LENS.into_iter().flat_map(|len| (0..WAYS).map(move |way| (len, way))) {
            if world.rank() == 0 {
                (0..4).try_for_each(|seed| world.send(1, "x", pattern(&world, seed, len)))?;
                await_signal(&world, 1);
                continue;
            }
            let copy = world.start_recv(0, "x")?;
            let view = world.start_recv_view(0, "x")?;
            let into = world.start_recv_into(0, "x", world.zeros::<u8>([len])?)?;
            eventually(|| copy.is_ready() && view.is_ready() && into.is_ready());
            drop((view, into, copy));
            fails(world.recv_into(0, "x", &mut world.zeros::<i8>([len])?), InvalidArgument, "int8");
            for seed in 0..4 {
                assert_pattern(&receive(&world, way, len)?, seed, len);
            }
            signal(&world, 0);
        }
        eventually(|| world.memory_usage().in_use == 0);
        world.close()
    });
}

#[test]
fn a_receive_that_is_already_posted_gets_what_a_cancelled_one_had_matched() {
    with_slow_reads(2).run(|world| {
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 1, MIB))?;
            signal(&world, 1);
            await_signal(&world, 1);
            return world.close();
        }
        await_signal(&world, 0);
        let cancel = Cancel::new();
        cancel.cancel();
        let first = world.with_cancel(&cancel).start_recv(0, "x")?;
        let second = world.start_recv_into(0, "x", world.zeros::<u8>([MIB])?)?;
        match first.wait() {
            Err(error) => {
                assert_eq!(error.kind(), Cancelled);
                assert_pattern(&second.wait()?.freeze(), 1, MIB);
            }
            // The service thread was quick.
            Ok(tensor) => assert_pattern(&tensor, 1, MIB),
        }
        signal(&world, 0);
        world.close()
    });
}

#[test]
fn a_receive_that_finds_no_memory_consumes_nothing() {
    Job::of(2).with("TENSORLANE_ARENA_LIMIT", "16MiB").run(|world| {
        if world.rank() == 0 {
            (1..3).try_for_each(|seed| world.send(1, "x", pattern(&world, seed, 6 * MIB)))?;
            return world.close();
        }
        let dropped = world.start_recv_view(0, "x")?;
        eventually(|| dropped.is_ready());
        drop(dropped);
        let free = 16 * MIB - world.memory_usage().in_use;
        let full = world.empty::<u8>([free - 2 * MIB])?;
        let mut got = Vec::new();
        // Over a network the first has its memory already.
        while let Ok(tensor) =
            world.recv(0, "x").inspect_err(|it| assert_eq!(it.kind(), ResourceExhausted))
        {
            got.push(tensor);
        }
        assert!(got.len() < 2);
        drop(full);
        while got.len() < 2 {
            got.push(world.recv(0, "x")?);
        }
        got.iter().zip(1..).for_each(|(tensor, seed)| assert_pattern(tensor, seed, 6 * MIB));
        world.close()
    });
}

#[test]
fn a_buffer_whose_drop_panics_or_blocks_leaves_deaths_heard() {
    struct Unruly(Vec<u8>);
    impl AsMut<[u8]> for Unruly {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Unruly {
        fn drop(&mut self) {
            assert!(self.0[0] == 0, "this panic is part of the test");
            pause();
        }
    }
    let mut job = Job::of(3).start(|world| {
        if world.rank() != 0 {
            pause();
            return Ok(());
        }
        for first in [1, 0] {
            drop(world.register([MIB], Unruly(vec![first; MIB]))?);
            thread::sleep(Duration::from_millis(20));
        }
        fails(world.recv(1, "x"), Unavailable, "rank 1");
        assert_eq!(world.alive()?, [0, 2]);
        say("heard");
        world.close()
    });
    (0..3).for_each(|rank| job.expect(rank, "paused"));
    job.kill(1);
    job.expect(0, "heard");
    [0, 2].into_iter().for_each(|rank| job.resume(rank));
    job.finish();
}

#[test]
fn a_log_subscriber_that_panics_leaves_deaths_heard() {
    static EVENTS: AtomicUsize = AtomicUsize::new(0);
    fn unruly_writer() -> std::io::Sink {
        EVENTS.fetch_add(1, Relaxed);
        panic!("this panic is part of the test");
    }
    let mut job = Job::of(3).start(|world| {
        if world.rank() != 0 {
            pause();
            return Ok(());
        }
        tracing_subscriber::fmt().with_writer(unruly_writer).init();
        world.route(1)?;
        say("connected");
        // No call is waiting, so it is the service thread that hears of the death.
        eventually(|| EVENTS.load(Relaxed) >= 2);
        fails(world.recv(1, "x"), Unavailable, "rank 1");
        assert_eq!(world.alive()?, [0, 2]);
        say("heard");
        Ok(())
    });
    job.expect(0, "connected");
    (1..3).for_each(|rank| job.expect(rank, "paused"));
    job.kill(1);
    job.expect(0, "heard");
    job.resume(2);
    job.finish();
}

#[test]
fn a_timeout_frees_the_destination_at_once_though_the_sender_is_stopped() {
    let mut job = with_slow_reads(2).start(|world| {
        if world.rank() == 0 {
            world.send(1, "x", pattern(&world, 1, 4 * MIB))?;
            signal(&world, 1);
            pause();
            return world.close();
        }
        await_signal(&world, 0);
        pause();
        let mut own = world.register([4 * MIB], vec![0u8; 4 * MIB])?;
        let address = own.as_slice().as_ptr();
        let brief = world.with_timeout(Duration::ZERO);
        fails(brief.recv_into(0, "x", &mut own), DeadlineExceeded, "timed out");
        let is_recalled = matches!(transport(), Transport::Shm | Transport::Tcp);
        assert_eq!(own.as_slice().as_ptr() == address, is_recalled);
        own.as_mut_slice().fill(0xc3);
        say("gave up");
        assert_pattern(&world.recv(0, "x")?, 1, 4 * MIB);
        assert!(own.as_slice().iter().all(|&byte| byte == 0xc3));
        world.close()
    });
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    job.signal(0, Signal::STOP);
    job.resume(1);
    job.expect(1, "gave up");
    job.signal(0, Signal::CONT);
    job.resume(0);
    job.finish();
}

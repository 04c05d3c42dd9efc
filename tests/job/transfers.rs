//! The public API, when nothing goes wrong but the caller's arguments.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Cancel, Complex, Element, bf16, f16};

use crate::harness::*;

/// On each side of the limits for inline storage, inline offers and direct copies.
const SIZES: [usize; 9] = [0, 1, 24, 25, 1024, 1025, 256 << 10, (256 << 10) + 1, 3 * MIB + 1];

fn every_kind_of_tensor() -> Vec<Tensor> {
    fn of<T: Element>(value: impl Fn(u8) -> T) -> Vec<Tensor> {
        let tensor = |shape: &[usize]| {
            let values: Vec<_> =
                (1..=shape.iter().product()).map(|it: usize| value(it as u8)).collect();
            Tensor::from_slice(shape, &values).unwrap()
        };
        [&[][..], &[3, 0, 2], &[2, 3], &[2, 3, 4, 5, 6, 7]].map(tensor).into()
    }
    let long: Vec<_> = (0..600).map(|len| vec![len as u8; len]).collect();
    let strings = vec![
        Tensor::from_strings([], &[""]).unwrap(),
        Tensor::from_strings([0], &[""; 0]).unwrap(),
        Tensor::from_strings([2], &[&b"a\0b"[..], b"\xff"]).unwrap(),
        Tensor::from_strings([20, 30], &long).unwrap(),
    ];
    [
        of(f16::from),
        of(bf16::from),
        of(|it| if it == 2 { f32::NAN } else { it.into() }),
        of(f64::from),
        of(|it| it as i8),
        of(i16::from),
        of(i32::from),
        of(i64::from),
        of(|it| it),
        of(u16::from),
        of(u32::from),
        of(u64::from),
        of(|it| Complex::new(f32::from(it), -1.0)),
        of(|it| Complex::new(f64::from(it), -1.0)),
        of(|it| it % 3 == 0),
        strings,
    ]
    .concat()
}

#[test]
fn every_dtype_and_shape_arrives_by_every_way_even_to_oneself() {
    Job::of(2).run(|world| {
        assert_eq!(world.route(1 - world.rank())?.transport, transport());
        for tensor in every_kind_of_tensor() {
            world.publish("it", &tensor)?;
            for peer in [1 - world.rank(), world.rank()] {
                (0..4).try_for_each(|_| world.send(peer, "it", &tensor))?;
                assert_eq!(world.recv(peer, "it")?, tensor);
                assert_eq!(world.recv_view(peer, "it")?, tensor);
                assert_eq!(world.start_recv(peer, "it")?.wait()?, tensor);
                assert_eq!(world.start_recv_view(peer, "it")?.wait()?, tensor);
                assert_eq!(world.fetch(peer, "it")?, tensor);
                signal(&world, peer);
                await_signal(&world, peer);
            }
        }
        world.close()
    });
}

#[test]
fn tensors_keep_their_order_whichever_side_comes_first() {
    Job::of(2).run(|world| {
        let sizes = || (0..).zip(SIZES);
        if world.rank() == 0 {
            for name in ["early", "late", "late"] {
                sizes()
                    .try_for_each(|(seed, len)| world.send(1, name, pattern(&world, seed, len)))?;
                signal(&world, 1);
                await_signal(&world, 1);
            }
            return world.close();
        }
        await_signal(&world, 0);
        let posted = SIZES.map(|len| world.start_recv_into(0, "late", world.zeros::<u8>([len])?));
        for (seed, len) in sizes() {
            assert_pattern(&world.recv(0, "early")?, seed, len);
        }
        signal(&world, 0);
        for ((seed, len), pending) in sizes().zip(posted).collect::<Vec<_>>().into_iter().rev() {
            assert_pattern(&pending?.wait()?.freeze(), seed, len);
        }
        signal(&world, 0);
        for (seed, len) in sizes() {
            // This destination is on the heap.
            let mut into = Tensor::from_slice([len], &vec![0u8; len])?.thaw::<u8>().unwrap();
            world.recv_into(0, "late", &mut into)?;
            assert_pattern(&into.freeze(), seed, len);
        }
        signal(&world, 0);
        world.close()
    });
}

#[test]
fn many_threads_on_many_ranks_exchange_at_once() {
    Job::of(3).run(|world| {
        let next = (world.rank() + 1) % 3;
        let previous = (world.rank() + 2) % 3;
        thread::scope(|scope| {
            for thread in 0..6 {
                let world = &world;
                let name = format!("thread {thread}");
                scope.spawn(move || {
                    for round in 0..300 {
                        let seed = round as u64 * 6 + thread;
                        let len = SIZES[round % 7];
                        world.send(next, &name, pattern(world, seed, len)).unwrap();
                        let receive = if round % 2 == 0 { World::recv } else { World::recv_view };
                        assert_pattern(&receive(world, previous, &name).unwrap(), seed, len);
                    }
                });
            }
        });
        world.close()
    });
}

#[test]
fn a_callers_buffer_is_used_in_place_and_dropped_after_its_last_use() {
    struct Owned(Vec<u8>, #[expect(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Owned {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    const LEN: usize = 5 * MIB + 3;
    Job::of(2).run(|world| {
        let alive = Arc::new(());
        let values = vec![0u8; LEN];
        let start = values.as_ptr();
        let mut own = world.register([LEN], Owned(values, alive.clone()))?;
        if world.rank() == 0 {
            own.as_mut_slice().iter_mut().zip(0..).for_each(|(it, n)| *it = (n % 251) as u8);
            world.start_send(1, "x", own.freeze())?.wait()?;
        } else {
            world.recv_into(0, "x", &mut own)?;
            assert!(own.as_slice().iter().zip(0..).all(|(&it, n)| it == (n % 251) as u8));
            assert_eq!(own.as_slice().as_ptr(), start);
            drop(own);
        }
        // A neighbour cannot map it, so it is staged: whole, unless the receiver was waiting.
        let is_staged = world.rank() == 0 && transport() == Transport::Shm;
        assert!(is_staged || world.memory_usage().peak < LEN);
        eventually(|| Arc::strong_count(&alive) == 1);
        fails(world.register([3], vec![0f32; 2]), InvalidArgument, "float32[3]");
        assert!(world.register([0], Vec::<f32>::new())?.as_slice().is_empty());
        world.close()
    });
}

#[test]
fn a_wrong_destination_fails_and_leaves_the_tensor() {
    Job::of(2).run(|world| {
        for len in [8, 4096, MIB] {
            if world.rank() == 0 {
                await_signal(&world, 1);
                world.send(1, "x", pattern(&world, 0, len))?;
                continue;
            }
            let mut longer = world.zeros::<u8>([len, 1])?;
            let mut signed = world.zeros::<i8>([len])?;
            signal(&world, 0);
            let words =
                format!("receiving 'x' from rank 0: it is uint8[{len}], but the destination");
            fails(world.recv_into(0, "x", &mut longer), InvalidArgument, &words);
            fails(world.recv_into(0, "x", &mut signed), InvalidArgument, &words);
            assert_eq!(longer.shape(), [len, 1]);
            assert_pattern(&world.recv(0, "x")?, 0, len);
        }
        world.close()
    });
}

#[test]
fn a_world_of_one_refuses_bad_arguments() {
    Job::of(1).run(|world| {
        let one = Tensor::scalar(1);
        fails(world.send(1, "x", &one), InvalidArgument, "no rank 1 in a job of 1");
        fails(world.recv(usize::MAX, "x"), InvalidArgument, "no rank");
        fails(world.fetch(7, "x"), InvalidArgument, "no rank 7");
        fails(world.route(0), InvalidArgument, "itself");
        fails(world.send(0, &"n".repeat(1025), &one), InvalidArgument, "the most is 1024");
        fails(world.zeros::<f32>([1 << 40, 1 << 40]), InvalidArgument, "too many elements");
        fails(world.zeros::<f32>([1 << 55]), ResourceExhausted, "TENSORLANE_ARENA_LIMIT");
        fails(world.tensor([3], &[1, 2]), InvalidArgument, "2 elements");
        world.clone().close()?;
        fails(world.send(0, "x", &one), FailedPrecondition, "closed");
        fails(world.recv(0, "x"), FailedPrecondition, "closed");
        Ok(())
    });
}

#[test]
fn a_timeout_or_a_cancellation_ends_every_waiter_and_consumes_nothing() {
    Job::of(2).run(|world| {
        if world.rank() == 0 {
            await_signal(&world, 1);
            world.send(1, "large", pattern(&world, 1, 80 * MIB))?;
            return world.send(1, "x", pattern(&world, 0, MIB));
        }
        let brief = world.with_timeout(Duration::from_millis(20));
        fails(
            brief.recv(0, "x"),
            DeadlineExceeded,
            "receiving 'x' from rank 0: timed out after 20ms",
        );
        let cancel = Cancel::new();
        thread::scope(|scope| {
            // One of these drives, and the others follow.
            for _ in 0..3 {
                scope.spawn(|| fails(world.with_cancel(&cancel).recv(0, "x"), Cancelled, "'x'"));
            }
            (0..5).for_each(|_| drop(fails(brief.recv(0, "x"), DeadlineExceeded, "'x'")));
            cancel.cancel();
        });
        drop(world.start_recv(0, "x")?);
        let mut pending = world.start_recv(0, "x")?;
        assert!(pending.wait_timeout(Duration::from_millis(5))?.is_none());
        signal(&world, 0);
        assert_pattern(&pending.wait_timeout(PATIENCE)?.unwrap(), 0, MIB);
        fails(pending.wait(), FailedPrecondition, "ended already");
        fails(world.with_cancel(&cancel).recv(0, "large"), Cancelled, "cancelled");
        assert_pattern(&world.recv(0, "large")?, 1, 80 * MIB);
        Ok(())
    });
}

#[test]
fn transfers_advance_while_the_receiver_makes_no_call() {
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 1 {
            world.publish("weights", pattern(&world, 2, MIB))?;
            let pending = world.start_recv(0, "x")?;
            pause();
            assert_pattern(&pending.wait()?, 1, 8 * MIB);
            return (0..20_000).try_for_each(|n| {
                world.recv(0, &n.to_string()).map(|it| assert_pattern(&it, n, 100))
            });
        }
        pause();
        world.start_send(1, "x", pattern(&world, 1, 8 * MIB))?.wait()?;
        // Far more than a ring holds, and each under a name of its own.
        (0..20_000).try_for_each(|n| world.send(1, &n.to_string(), pattern(&world, n, 100)))?;
        assert_pattern(&world.fetch(1, "weights")?, 2, MIB);
        world.close()
    });
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    job.resume(0);
    job.join(0);
    job.resume(1);
    job.finish();
}

#[test]
fn an_open_tensor_is_read_one_sidedly_and_outlives_its_name() {
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 0 {
            world.publish("w", pattern(&world, 1, MIB))?;
            signal(&world, 1);
            await_signal(&world, 1);
            assert!(world.withdraw("w")? && !world.withdraw("w")?);
            world.publish("v", Tensor::scalar(2))?;
            assert!(world.memory_usage().in_use > MIB);
            pause();
            eventually(|| world.memory_usage().in_use < MIB);
            await_signal(&world, 1);
            return Ok(());
        }
        await_signal(&world, 0);
        let open = world.open(0, "w")?;
        let mut into = world.zeros::<u8>([MIB])?;
        signal(&world, 0);
        pause();
        open.read_into(&mut into)?;
        assert_pattern(&into.freeze(), 1, MIB);
        assert_pattern(&open.read()?, 1, MIB);
        fails(open.read_into(&mut world.zeros::<u8>([7])?), InvalidArgument, "uint8[7]");
        drop(open);
        say("read");
        fails(
            world.fetch(0, "w"),
            NotFound,
            "fetching 'w' from rank 0: nothing has that name; rank 0 publishes 'v'",
        );
        signal(&world, 0);
        Ok(())
    });
    (0..2).for_each(|rank| job.expect(rank, "paused"));
    // Over a socket, a thread of the owner's stands in for its NIC.
    if transport() == Transport::Shm || transport() == Transport::Verbs && !is_on_software_device()
    {
        job.signal(0, Signal::STOP);
    }
    job.resume(1);
    job.expect(1, "read");
    job.signal(0, Signal::CONT);
    job.resume(0);
    job.finish();
}

fn send_sizes(world: World, sizes: &[usize]) -> Result<()> {
    for &len in sizes {
        match world.rank() {
            0 => world.start_send(1, "x", pattern(&world, 3, len))?.wait()?,
            _ => assert_pattern(&world.recv(0, "x")?, 3, len),
        }
    }
    world.close()
}

#[test]
fn tensors_past_2_and_4_gib_arrive_whole() {
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let available =
        memory.split_once("MemAvailable:").unwrap().1.split_whitespace().next().unwrap();
    let is_rank = std::env::var_os("TENSORLANE_RANK").is_some();
    if available.parse::<usize>().unwrap() < 10 << 20 && !is_rank {
        return skip("tensors past 4 GiB need 10 GiB of free memory");
    }
    Job::of(2).alone().run(|world| send_sizes(world, &[0, 1, (1 << 31) + 1, (1 << 32) + 1]));
}

#[test]
fn a_tiny_read_limit_changes_nothing_but_speed() {
    let piece = if transport() == Transport::Shm { 7 } else { 257 };
    Job::of(2).with("TENSORLANE_MAX_READ", piece).run(|world| send_sizes(world, &SIZES));
}

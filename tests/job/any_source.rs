//! Receives from any rank, probes, and receives into the start of a buffer.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::{DType, F8E4M3Fn, RecordByte, Sources};

use crate::harness::*;

const LENS: [usize; 5] = [8, 1000, 5000, 300_000, 3 * MIB];
const BRIEF: Duration = Duration::from_millis(20);

fn number(tensor: &Tensor) -> u64 {
    tensor.as_slice().unwrap()[0]
}

#[test]
fn each_senders_tensors_come_in_order_by_every_form() {
    Job::of(4).run(|world| {
        let seed = |rank: usize, count: usize| (100 * rank + count) as u64;
        let count = 4 * LENS.len();
        if world.rank() > 0 {
            for sent in 0..count {
                world.send(0, "x", pattern(&world, seed(world.rank(), sent), LENS[sent % 5]))?;
            }
            return world.close();
        }
        let mut counts = [0; 4];
        let mut room = vec![0u8; 4 * MIB];
        for turn in 0..3 * count {
            let (source, tensor) = match turn % 4 {
                0 => world.recv_any("x")?,
                1 => world.start_recv_any("x")?.wait()?,
                2 => {
                    let found = world.recv_prefix(Sources::ANY, "x", &mut room)?;
                    (found.source(), Tensor::from_slice(found.shape(), &room[..found.count()])?)
                }
                _ => {
                    let found = world.wait_probe(Sources::among(&[3, 2, 1]), "x")?;
                    let values = &mut room[..found.count()];
                    let source = world.recv_slice_from(Sources::ANY, "x", found.shape(), values)?;
                    assert_eq!(source, found.source());
                    (source, Tensor::from_slice(found.shape(), values)?)
                }
            };
            assert_pattern(&tensor, seed(source, counts[source]), LENS[counts[source] % 5]);
            counts[source] += 1;
        }
        fails(world.recv_any("x"), Unavailable, "no sender is left");
        world.close()
    });
}

#[test]
fn senders_with_tensors_waiting_take_turns() {
    Job::of(4).run(|world| {
        let rank = world.rank();
        if rank > 0 {
            await_signal(&world, 0);
            for name in ["any", "probed"] {
                (0..300 / rank as u64)
                    .try_for_each(|it| world.send(0, name, Tensor::scalar(it)))?;
            }
            signal(&world, 0);
            return world.close();
        }
        // All that rank 1 sends is older than anything of the others'.
        for sender in 1..4 {
            signal(&world, sender);
            await_signal(&world, sender);
        }
        let turns = (0..300).flat_map(|count| (1..4).map(move |sender| (sender, count)));
        for (sender, count) in turns.filter(|&(sender, count)| count < 300 / sender as u64) {
            let (source, tensor) = world.recv_any("any")?;
            assert_eq!((source, number(&tensor)), (sender, count));
            // MPI's usual loop, in which the receive names its source.
            let source = world.probe_any("probed")?.unwrap().source();
            assert_eq!((source, number(&world.recv(source, "probed")?)), (sender, count));
        }
        world.close()
    });
}

#[test]
fn a_lost_rank_fails_the_receive_only_if_it_was_the_last_or_the_caller_asks() {
    let mut job = Job::of(4).start(|world| {
        if world.rank() > 0 {
            pause();
            world.send(0, "x", Tensor::scalar(7u64))?;
            await_signal(&world, 0);
            pause();
            unreachable!("it is killed");
        }
        let patient = world.start_recv_any("x")?;
        let strict = world.start_recv_from(Sources::ANY.fail_on_loss(), "y")?;
        say("posted");
        assert_eq!(fails(strict.wait(), Unavailable, "from any rank").rank(), Some(2));
        assert!(!patient.is_ready());
        let strict = Sources::among(&[1, 2]).fail_on_loss();
        assert_eq!(fails(world.probe(strict, "y"), Unavailable, "rank 2").rank(), Some(2));
        fails(world.recv_from(Sources::among(&[0, 2]), "y"), Unavailable, "no sender is left");
        let living = Sources::among(&[1, 3]).fail_on_loss();
        fails(world.with_timeout(BRIEF).recv_from(living, "y"), DeadlineExceeded, "'y'");
        say("waiting");
        assert_eq!(patient.wait()?.0, 3);
        signal(&world, 3);
        fails(world.wait_probe(Sources::ANY, "x"), Unavailable, "no sender is left");
        world.send(0, "x", Tensor::scalar(9u64))?;
        assert_eq!(world.recv_any("x")?, (0, Tensor::scalar(9u64)));
        world.close()
    });
    job.expect(0, "posted");
    job.kill(2);
    job.expect(0, "waiting");
    job.expect(3, "paused");
    job.resume(3);
    job.expect(3, "paused");
    job.kill(3);
    job.kill(1);
    job.join(0);
}

/// Each kind of receive from any rank, of `len` bytes under "x". It gives the source.
const FORMS: [fn(&World, usize) -> Result<usize>; 4] = [
    |world, _| Ok(world.recv_any("x")?.0),
    |world, _| Ok(world.start_recv_any("x")?.wait()?.0),
    |world, len| world.recv_slice_from(Sources::ANY, "x", [len], &mut vec![0u8; len]),
    |world, len| Ok(world.recv_prefix(Sources::ANY, "x", &mut vec![0u8; len + 1])?.source()),
];

/// Rank 1 offers a tensor that is read, and then one that rides in its offer.
fn offer_two_and_pause(world: &World, len: usize) -> Result<()> {
    world.send(0, "x", pattern(world, 1, len))?;
    world.send(0, "x", pattern(world, 2, 8))?;
    signal(world, 0);
    pause();
    unreachable!("it is killed");
}

#[test]
fn tensors_that_were_lost_with_their_sender_are_passed_over() {
    let len = 300_000;
    let mut job = Job::of(3).start(|world| {
        match world.rank() {
            1 => offer_two_and_pause(&world, len)?,
            2 => {
                await_signal(&world, 0);
                FORMS.iter().try_for_each(|_| world.send(0, "x", pattern(&world, 3, len)))?;
                await_signal(&world, 0);
            }
            _ => {
                await_signal(&world, 1);
                say("offered");
                fails(world.recv(1, "never"), Unavailable, "rank 1");
                assert_eq!(world.probe_any("x")?, None);
                fails(world.recv_from(Sources::ANY.fail_on_loss(), "x"), Unavailable, "rank 1");
                signal(&world, 2);
                for receive in FORMS {
                    assert_eq!(receive(&world, len)?, 2);
                }
                signal(&world, 2);
                fails(world.recv_any("x"), Unavailable, "no sender is left");
                fails(world.recv(1, "x"), Unavailable, "rank 1");
                assert_pattern(&world.recv(1, "x")?, 2, 8);
            }
        }
        world.close()
    });
    job.expect(0, "offered");
    job.kill(1);
    job.join(0);
    job.join(2);
}

#[test]
fn a_sender_that_is_lost_under_a_read_gives_way_to_the_next() {
    for (form, len) in [(0, 300_000), (1, 300_000), (2, 300_000), (2, 3 * MIB), (3, 300_000)] {
        let job = Job::of(3).over(tensorlane::Transport::Tcp).with("FORM", form).with("LEN", len);
        let mut job = job.start(|world| {
            let receive = FORMS[given("FORM").parse::<usize>().unwrap()];
            let len = given("LEN").parse().unwrap();
            match world.rank() {
                1 => offer_two_and_pause(&world, len)?,
                2 => {
                    await_signal(&world, 0);
                    world.send(0, "x", pattern(&world, 3, len))?;
                }
                _ => {
                    await_signal(&world, 1);
                    pause();
                    let source = std::thread::scope(|scope| {
                        let receiver = scope.spawn(|| receive(&world, len));
                        eventually(|| world.probe(1, "x").unwrap().unwrap().count() == 8);
                        say("reading");
                        fails(world.recv(1, "never"), Unavailable, "rank 1");
                        signal(&world, 2);
                        receiver.join().unwrap()
                    });
                    assert_eq!(source?, 2);
                    fails(world.recv(1, "x"), Unavailable, "rank 1");
                    assert_pattern(&world.recv(1, "x")?, 2, 8);
                }
            }
            world.close()
        });
        job.expect(0, "paused");
        job.signal(1, Signal::STOP);
        job.resume(0);
        job.expect(0, "reading");
        job.kill(1);
        job.join(0);
        job.join(2);
    }
}

#[test]
fn ranks_that_were_never_connected_are_missed_too_after_rank_0() {
    let mut job = Job::of(5).start(|world| {
        world.barrier()?;
        if world.rank() != 2 {
            pause();
            unreachable!("it is killed");
        }
        pause();
        let receive = world.start_recv_any("x")?;
        say("posted");
        fails(receive.wait(), Unavailable, "no sender is left");
        Ok(())
    });
    (0..5).for_each(|rank| job.expect(rank, "paused"));
    job.kill(0);
    job.resume(2);
    job.expect(2, "posted");
    [1, 4, 3].into_iter().for_each(|rank| job.kill(rank));
    job.join(2);
}

#[test]
fn a_probe_describes_the_next_tensor_and_takes_nothing() {
    Job::of(2).run(|world| {
        if world.rank() == 1 {
            for len in LENS {
                await_signal(&world, 0);
                world.send_slice(0, "x", [2, len / 2], &vec![len as u16; len])?;
            }
            return world.close();
        }
        for len in LENS {
            assert_eq!((world.probe(1, "x")?, world.probe_any("x")?), (None, None));
            fails(
                world.with_timeout(BRIEF).wait_probe(1, "x"),
                DeadlineExceeded,
                "'x' from rank 1",
            );
            signal(&world, 1);
            let found = world.wait_probe(1, "x")?;
            assert_eq!((found.dtype(), found.shape()), (DType::U16, &[2, len / 2][..]));
            // A receive that is given up leaves it to be seen again, wherever its read has got to.
            drop(world.start_recv(1, "x")?);
            assert_eq!(world.probe_any("x")?, Some(found));
            assert_eq!(world.recv(1, "x")?.as_slice::<u16>()?, vec![len as u16; len]);
        }
        eventually(|| world.probe(1, "x").is_err());
        assert_eq!(fails(world.probe(1, "x"), Unavailable, "left").rank(), Some(1));
        world.close()
    });
}

#[test]
fn a_prefix_receive_fills_only_the_start_and_refuses_what_does_not_fit() {
    Job::of(2).run(|world| {
        let lens = [&[0][..], &LENS].concat();
        if world.rank() == 1 {
            for (&len, is_awaited) in lens.iter().flat_map(|len| [(len, false), (len, true)]) {
                if is_awaited {
                    await_signal(&world, 0);
                }
                world.send_slice(0, "x", [len], &vec![len as u32; len])?;
            }
            return world.close();
        }
        for len in lens {
            let mut room = vec![u32::MAX; len + 9];
            fails(world.recv_prefix(1, "x", &mut [0f32; 9]), InvalidArgument, "float32[9]");
            if len > 0 {
                let short = world.recv_prefix(Sources::ANY, "x", &mut room[..len - 1]);
                fails(short, InvalidArgument, "holds; rank 1 sent it");
            }
            for is_awaited in [false, true] {
                room.fill(u32::MAX);
                if is_awaited {
                    signal(&world, 1);
                }
                assert_eq!(world.recv_prefix(1, "x", &mut room)?.shape(), [len]);
                assert!(room[..len].iter().all(|&it| it == len as u32));
                assert_eq!(room[len..], [u32::MAX; 9]);
            }
        }
        world.close()
    });
}

#[test]
fn wrong_sources_are_named() {
    Job::of(1).run(|world| {
        fails(world.recv(-1i32 as usize, "x"), InvalidArgument, "call recv_any");
        fails(world.recv_from(Sources::among(&[]), "x"), InvalidArgument, "sources is empty");
        fails(world.probe(Sources::among(&[0, 1]), "x"), InvalidArgument, "no rank 1");
        fails(world.recv_any(&"x".repeat(2000)), InvalidArgument, "2000 bytes");
        let waiting = world.start_recv_any("x")?;
        world.clone().close()?;
        fails(waiting.wait(), FailedPrecondition, "closed");
        Ok(())
    });
}

#[test]
fn float8_and_records_are_moved_but_not_computed_with() {
    Job::of(2).run(|world| {
        let other = 1 - world.rank();
        let all = world.group("all", 0..2)?;
        let eights = Tensor::from_slice([3], &[1, 2, 3].map(F8E4M3Fn))?;
        world.send(other, "x", &eights)?;
        assert_eq!(world.recv(other, "x")?, eights);
        assert_eq!(all.all_gather(&eights)?.shape(), [2, 3]);

        world.send_slice(other, "x", [2, 3], &[RecordByte(7); 6])?;
        let mut records = [RecordByte(0); 6];
        fails(world.recv_slice(other, "x", [3, 2], &mut records), InvalidArgument, "record[2, 3]");
        world.recv_slice(other, "x", [2, 3], &mut records)?;
        assert_eq!(records, [RecordByte(7); 6]);
        fails(all.all_reduce(&eights, tensorlane::Reduce::Sum), InvalidArgument, "float8_e4m3fn");
        world.barrier()?;
        world.close()
    });
}

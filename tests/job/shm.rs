//! What only shared memory promises.

use std::fs;

use crate::harness::*;

#[test]
fn a_view_holds_the_senders_memory_and_is_copied_when_sent_on() {
    Job::of(2).over(Transport::Shm).run(|world| {
        if world.rank() == 1 {
            let view = world.recv_view(0, "x")?;
            assert_eq!(world.memory_usage().in_use, 0, "a view takes no memory here");
            let view = view.thaw::<u8>().unwrap_err();
            world.send(0, "back", &view)?;
            await_signal(&world, 0);
            drop(view);
            await_signal(&world, 0);
            return world.close();
        }
        let x = pattern(&world, 1, MIB);
        let sending = world.start_send(1, "x", &x)?;
        assert_pattern(&world.recv(1, "back")?, 1, MIB);
        let x = x.thaw::<u8>().expect_err("it is still on offer");
        assert!(!sending.is_ready());
        signal(&world, 1);
        sending.wait()?;
        assert!(x.thaw::<u8>().is_ok());
        signal(&world, 1);
        world.close()
    });
}

/// A receive that waits copies while the sender still does, and any other takes the tensor whole.
#[test]
fn a_tensor_from_the_heap_arrives_whole_however_it_is_received() {
    Job::of(2).over(Transport::Shm).run(|world| {
        for (len, way) in
            [32 << 10, 100_001, 17 * MIB + 3].into_iter().flat_map(|it| [it; 4]).zip(0..)
        {
            if world.rank() == 0 {
                let x = Tensor::from_slice([len], pattern(&world, way, len).as_bytes()?)?;
                await_signal(&world, 1);
                world.start_send(1, "x", x)?.wait()?;
                continue;
            }
            let receiving = match way % 4 {
                0 => Some(world.start_recv_into(0, "x", world.zeros::<u8>([len])?)?),
                1 => Some(world.start_recv_into(0, "x", world.register([len], vec![0u8; len])?)?),
                _ => None,
            };
            signal(&world, 0);
            let x = match receiving {
                Some(receiving) => receiving.wait()?.freeze(),
                None if way % 4 == 2 => world.recv_view(0, "x")?,
                None => {
                    let wrong = world.recv_into(0, "x", &mut world.zeros::<i8>([len])?);
                    fails(wrong, ErrorKind::InvalidArgument, "the destination is int8");
                    world.recv(0, "x")?
                }
            };
            assert_pattern(&x, way, len);
        }
        world.close()
    });
}

#[test]
fn warm_transfers_make_no_system_call_and_no_registration() {
    const ROUNDS: usize = 20_000;
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("both ends can poll only on two cores");
    }
    let traces = tempfile::tempdir().unwrap();
    let prefix = traces.path().join("thread").display().to_string();
    let job = Job::of(2)
        .over(Transport::Shm)
        .with("TENSORLANE_SPIN", "1h")
        .under(&["strace", "-ff", "-o", &prefix]);
    job.alone().run(|world| {
        let other = 1 - world.rank();
        let round = |len| {
            world.send(other, "x", world.empty::<u8>([len])?.freeze())?;
            world.recv(other, "x").map(drop)
        };
        let rounds =
            |count| (0..count).try_for_each(|_| [8, 4096, 300_000].into_iter().try_for_each(round));
        rounds(200)?;
        let chunks = world.memory_usage().chunks_made;
        let _ = fs::metadata("/warm-begins");
        rounds(ROUNDS)?;
        let _ = fs::metadata("/warm-ends");
        assert_eq!(world.memory_usage().chunks_made, chunks);
        Ok(())
    });
    let traces = fs::read_dir(traces.path())
        .unwrap()
        .map(|it| fs::read_to_string(it.unwrap().path()).unwrap());
    let warm = |trace: String| {
        Some(trace.split_once("warm-begins")?.1.split_once("warm-ends")?.0.to_owned())
    };
    let warm: Vec<_> = traces.filter_map(warm).collect();
    assert_eq!(warm.len(), 2);
    for calls in warm {
        // The service thread looks in on a timer, and handing it the lock is not a transfer's doing.
        let is_handover =
            |call: &&str| call.starts_with("sched_yield") || call.starts_with("futex");
        let others: Vec<_> = calls.lines().skip(1).filter(|call| !is_handover(call)).collect();
        assert!(others.len() < ROUNDS / 100, "{} calls, such as {}", others.len(), others[0]);
        assert!(
            calls.lines().count() < ROUNDS,
            "{} calls in {} transfers",
            calls.lines().count(),
            6 * ROUNDS
        );
    }
}

#[test]
fn a_chunk_that_its_owner_gives_up_is_unmapped_by_its_reader() {
    Job::of(2).over(Transport::Shm).run(|world| {
        for len in [3, 5, 9, 17, 33].map(|mib| mib * MIB) {
            match world.rank() {
                0 => world.start_send(1, "x", pattern(&world, 0, len))?.wait()?,
                _ => assert_pattern(&world.recv_view(0, "x")?, 0, len),
            }
        }
        let regions =
            || fs::read_to_string("/proc/self/maps").unwrap().matches("tensorlane-region").count();
        eventually(|| regions() == 1);
        signal(&world, 1 - world.rank());
        await_signal(&world, 1 - world.rank());
        Ok(())
    });
}

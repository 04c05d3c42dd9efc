//! Transfers that end in a callback.

use std::sync::mpsc;

use ErrorKind::*;

use crate::harness::*;

#[test]
fn callbacks_run_with_no_call_of_the_programs_and_may_make_their_own() {
    Job::of(2).run(|world| {
        let lens = [8, 5000, MIB];
        if world.rank() == 0 {
            let (released, releases) = mpsc::channel();
            for len in lens {
                let released = released.clone();
                let send = world.start_send(1, "x", pattern(&world, 1, len))?;
                send.on_completion(move |outcome| released.send(outcome).unwrap())?;
                assert_pattern(&world.recv(1, "echo")?, 1, len);
            }
            drop(released);
            assert_eq!(Vec::from_iter(releases), [Ok(()), Ok(()), Ok(())]);
            return world.close();
        }
        let (echoed, echoes) = mpsc::channel();
        for _ in lens {
            let echoed = echoed.clone();
            let handle = world.clone();
            world.start_recv(0, "x")?.on_completion(move |tensor| {
                echoed
                    .send(tensor.and_then(|it| handle.start_send(0, "echo", it)?.wait()))
                    .unwrap();
            })?;
        }
        drop(echoed);
        assert_eq!(Vec::from_iter(echoes), [Ok(()), Ok(()), Ok(())]);
        world.close()
    });
}

#[test]
fn a_callback_that_blocks_or_panics_holds_up_no_transfer_and_each_hears_of_a_loss_or_of_closing() {
    Job::of(2).run(|world| {
        if world.rank() == 1 {
            signal(&world, 0);
            exchange(&world, &[8, MIB]);
            return world.close();
        }
        let (entered, has_entered) = mpsc::channel();
        let (resume, resumed) = mpsc::channel();
        world.start_recv(1, "signal")?.on_completion(move |_| {
            entered.send(()).unwrap();
            resumed.recv().map(|()| panic!("it is meant to")).unwrap()
        })?;
        let (failed, failures) = mpsc::channel();
        for from in [1, 0] {
            let failed = failed.clone();
            world.start_recv(from, "never")?.on_completion(move |it| failed.send(it).unwrap())?;
        }
        has_entered.recv().unwrap();
        exchange(&world, &[8, MIB]);
        resume.send(()).unwrap();
        fails(failures.recv().unwrap(), Unavailable, "rank 1 has left");
        world.close()?;
        fails(failures.try_recv().unwrap(), FailedPrecondition, "closed its world");
        Ok(())
    });
}

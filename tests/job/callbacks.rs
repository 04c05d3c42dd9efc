//! Transfers that end in a callback.

use std::sync::mpsc;
use std::{process, thread};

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

/// Has `callback` run at once, and waits until it has started.
fn in_a_callback(world: &World, callback: impl FnOnce() + Send + 'static) -> Result<()> {
    let (entered, has_entered) = mpsc::channel();
    world.start_recv(world.rank(), "signal")?.on_completion(move |_| {
        entered.send(()).unwrap();
        callback();
    })?;
    signal(world, world.rank());
    has_entered.recv().unwrap();
    Ok(())
}

fn block() {
    loop {
        thread::park();
    }
}

#[test]
fn a_callback_that_exits_or_never_returns_cannot_keep_the_process() {
    for (ending, status) in [("exit", 0), ("close", 0), ("drop", 1), ("error", 101)] {
        let job = Job::of(1).with("ENDING", ending).with_peer_timeout(seconds(1));
        let mut job = job.hearing_errors().start(|world| {
            let ending = given("ENDING");
            in_a_callback(&world, if ending == "exit" { || process::exit(0) } else { block })?;
            match &*ending {
                "exit" => block(),
                "close" => world.with_timeout(seconds(1) / 10).close()?,
                "error" => panic!("this is part of the test"),
                _ => {}
            }
            Ok(())
        });
        while ending == "drop" && !job.hear(0).contains("for a callback to return") {}
        assert_eq!(job.status(0), Some(status), "{ending}");
    }
}

#[test]
fn an_exit_waits_for_the_callback_of_a_send_whose_receiver_is_late() {
    let mut job = Job::of(2).start(|world| {
        if world.rank() == 1 {
            thread::sleep(seconds(1));
            return world.recv(0, "x").map(drop);
        }
        world.start_send(1, "x", pattern(&world, 1, MIB))?.on_completion(|outcome| {
            thread::sleep(seconds(1) / 5);
            say(format_args!("{outcome:?}"));
        })
    });
    job.expect(0, "finished");
    job.expect(0, "Ok(())");
    assert_eq!(job.status(0), Some(0));
    job.finish();
}

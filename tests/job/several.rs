//! Waiting for several pending calls at once, and awaiting them.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Cancel, Pending, Reduce, Waitable, wait_all, wait_any, wait_any_timeout};

use crate::harness::*;

const BRIEF: Duration = Duration::from_millis(30);

/// The least of executors. It polls only when woken, and gives the number of its polls too.
fn block_on<T>(future: impl Future<Output = T>) -> (T, usize) {
    struct Task(Thread, AtomicUsize);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.1.fetch_add(1, Relaxed);
            self.0.unpark();
        }
    }

    let task = Arc::new(Task(thread::current(), AtomicUsize::new(0)));
    let mut future = pin!(future);
    for polls in 1.. {
        let wakes = task.1.load(Relaxed);
        if let Poll::Ready(result) =
            future.as_mut().poll(&mut Context::from_waker(&task.clone().into()))
        {
            return (result, polls);
        }
        while task.1.load(Relaxed) == wakes {
            thread::park();
        }
    }
    unreachable!()
}

#[test]
fn wait_any_gives_the_first_to_have_ended_of_any_kind_and_world() {
    Job::of(2).run(|world| {
        let second = world.duplicate()?;
        let all = world.group("all", 0..2)?;
        if world.rank() == 1 {
            for (world, name) in [(&world, "c"), (&world, "a"), (&second, "b")] {
                await_signal(world, 0);
                world.start_send(0, name, pattern(world, 1, MIB))?.wait()?;
            }
            await_signal(&world, 0);
            all.barrier()?;
            return world.close().and(second.close());
        }
        let [a, b, c] = ["a", "b", "c"].map(|name| world.start_recv(1, name).unwrap());
        assert_eq!(wait_any_timeout([&a, &b, &c], BRIEF)?, None);
        signal(&world, 1);
        assert_eq!(wait_any([&a, &b, &c])?, 2);
        signal(&world, 1);
        assert_eq!((wait_any([&b, &a])?, wait_any([&a, &b, &c])?), (1, 2));
        wait_all([a, c])?.iter().for_each(|it| assert_pattern(it, 1, MIB));

        let elsewhere = second.start_recv_any("b")?;
        let barrier = all.start(|group| group.barrier())?;
        signal(&second, 1);
        assert_eq!(wait_any([&b as &dyn Waitable, &barrier, &elsewhere])?, 2);
        assert_pattern(&elsewhere.wait()?.1, 1, MIB);
        signal(&world, 1);
        let never = world.start_recv(0, "never")?;
        assert_eq!(wait_any([&never as &dyn Waitable, &barrier])?, 1);
        assert_eq!(wait_any([&never, &b])?, 1);
        fails(b.wait(), Unavailable, "rank 1");
        world.close().and(second.close())
    });
}

#[test]
fn a_wait_for_several_ends_with_any_handles_timeout_or_cancellation() {
    Job::of(1).run(|world| {
        let cancel = Cancel::new();
        let plain = world.start_recv(0, "x")?;
        let timed = world.with_timeout(BRIEF).start_recv(0, "x")?;
        let cancellable = world.with_cancel(&cancel).start_recv(0, "x")?;
        fails(wait_any([&plain, &timed]), DeadlineExceeded, "any of 2 pending calls");
        thread::scope(|scope| {
            scope.spawn(|| cancel.cancel());
            fails(wait_any([&plain, &cancellable]), Cancelled, "cancelled");
        });
        fails(wait_any(&[] as &[Pending<()>]), InvalidArgument, "pendings is empty");
        assert_eq!(wait_all::<()>([])?, []);

        world.send(0, "x", Tensor::scalar(1u8))?;
        fails(wait_all([plain, timed]), DeadlineExceeded, "1 of 2 pending calls");
        drop(cancellable);
        assert_eq!(world.recv(0, "x")?, Tensor::scalar(1u8));
        world.close()
    });
}

#[test]
fn wait_all_fails_with_the_first_failure_and_consumes_nothing_else() {
    let mut job = Job::of(3).start(|world| {
        if world.rank() > 0 {
            world.send(0, "sent", pattern(&world, 1, 5000))?;
            pause();
            return world.close();
        }
        assert_pattern(&world.recv(2, "sent")?, 1, 5000);
        let receives = [(1, "sent"), (1, "never"), (2, "never")];
        let receives = receives.map(|(source, name)| world.start_recv(source, name).unwrap());
        say("posted");
        assert_eq!(fails(wait_all(receives), Unavailable, "'never'").rank(), Some(2));
        assert_pattern(&world.recv(1, "sent")?, 1, 5000);
        world.close()
    });
    job.expect(0, "posted");
    job.kill(2);
    job.join(0);
    job.expect(1, "paused");
    job.resume(1);
    job.join(1);
}

#[test]
fn a_pending_call_is_a_future_that_is_woken_once() {
    Job::of(2).run(|world| {
        let other = 1 - world.rank();
        let all = world.group("all", 0..2)?;
        // A callback that blocks must not hold up a waker.
        let (release, released) = std::sync::mpsc::channel::<()>();
        world
            .start_send(world.rank(), "own", Tensor::scalar(0u8))?
            .on_completion(move |_| _ = released.recv())?;
        for len in [8, 5000, 3 * MIB] {
            if world.rank() == 0 {
                thread::sleep(BRIEF);
            }
            let send = world.start_send(other, "x", pattern(&world, 1, len))?;
            let (received, polls) = block_on(world.start_recv_any("x")?);
            assert!(polls <= 2, "{polls} polls");
            assert_pattern(&received?.1, 1, len);
            block_on(send).0?;
        }
        let one = Tensor::scalar(1u32);
        let sums = async {
            let first = all.start_all_reduce(&one, Reduce::Sum)?.await?;
            all.start(move |group| group.all_reduce(&first, Reduce::Sum))?.await
        };
        assert_eq!(block_on(sums).0?, Tensor::scalar(4u32));
        drop(release);
        world.close()
    });
}

#[test]
fn a_future_ends_with_its_handles_timeout_its_cancellation_or_its_world() {
    Job::of(2).run(|world| {
        if world.rank() == 1 {
            await_signal(&world, 0);
            world.send(0, "x", Tensor::scalar(1u8))?;
            return world.close();
        }
        let timed = world.with_timeout(BRIEF).start_recv(1, "x")?;
        fails(block_on(timed).0, DeadlineExceeded, "'x' from rank 1: timed out after 30ms");
        let cancel = Cancel::new();
        let cancellable = world.with_cancel(&cancel).start_recv(1, "x")?;
        thread::scope(|scope| {
            let awaiting = scope.spawn(|| block_on(cancellable).0);
            thread::sleep(BRIEF);
            cancel.cancel();
            fails(awaiting.join().unwrap(), Cancelled, "cancelled");
        });
        signal(&world, 1);
        assert_eq!(block_on(world.start_recv(1, "x")?).0?, Tensor::scalar(1u8));
        fails(block_on(world.start_recv(1, "x")?).0, Unavailable, "rank 1");
        let never = world.start_recv(0, "never")?;
        let awaiting = thread::spawn(|| block_on(never).0);
        thread::sleep(BRIEF);
        world.close()?;
        fails(awaiting.join().unwrap(), FailedPrecondition, "closed");
        Ok(())
    });
}

#[test]
fn a_rank_that_has_waited_for_its_send_has_released_what_it_received() {
    let job = Job::of(2).over(tensorlane::Transport::Shm).start(|world| {
        let other = 1 - world.rank();
        if world.rank() == 0 {
            let received = world.recv(other, "edge")?;
            world.start_send(other, "edge", received)?.wait()?;
            say("released");
        } else {
            let send = world.start_send(other, "edge", world.zeros::<u8>([4096])?.freeze())?;
            world.recv(other, "edge")?;
            send.wait()?;
            // None of its threads can send the release after this.
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        }
        world.close()
    });
    job.expect(0, "released");
    eventually(|| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid(1).as_raw_pid()));
        status.unwrap().contains("T (stopped)")
    });
    job.signal(1, Signal::CONT);
    job.finish();
}

//! A forked child, such as a data loader's worker, must do its parent no harm, and must read what
//! it inherited and nothing else.
#![allow(unsafe_code)]

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::time::Instant;

use ErrorKind::*;
use rustix::process::{Pid, WaitOptions, kill_process, waitpid};

use crate::harness::*;

#[test]
fn a_child_spoils_no_transfer_and_hides_no_death() {
    let mut job = Job::of(2).alone().start(|world| {
        if world.rank() == 1 {
            world.send(0, "viewed", pattern(&world, 3, MIB))?;
            await_signal(&world, 0);
            assert_pattern(&world.recv(0, "offered")?, 1, MIB);
            assert_pattern(&world.recv(0, "written")?, 2, MIB);
            let held = transport() != Transport::Shm || world.memory_usage().in_use == MIB;
            assert!(held, "the child must not release the view");
            world.send(0, "posted", Tensor::scalar(7))?;
            fails(world.recv(0, "never"), Unavailable, "rank 0");
            say("named it");
            return Ok(());
        }
        let view = world.recv_view(1, "viewed")?;
        let posted = world.start_recv(1, "posted")?;
        let offered = pattern(&world, 1, MIB);
        let mut written = pattern(&world, 2, MIB).thaw::<u8>().unwrap();
        world.send(1, "offered", &offered)?;
        let (mut from_child, mut to_parent) = std::io::pipe()?;

        // SAFETY: the child uses only glibc's allocator, which survives a fork, and this library,
        // which is what is being tested. It never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            assert_pattern(&offered, 1, MIB);
            written.as_mut_slice().fill(0xee);
            fails(world.send(1, "written", written.freeze()), FailedPrecondition, "forked child");
            fails(world.recv(1, "posted"), FailedPrecondition, "forked child");
            fails(world.zeros::<u8>([MIB]), FailedPrecondition, "forked child");
            drop((view, posted, offered, world));
            to_parent.write_all(b"!")?;
            std::thread::sleep(PATIENCE);
            std::process::abort();
        }
        drop(to_parent);
        from_child.read_exact(&mut [0])?;
        world.send(1, "written", written.freeze())?;
        signal(&world, 1);
        assert_eq!(posted.wait()?, Tensor::scalar(7));
        assert_pattern(&view, 3, MIB);
        say(child);
        pause();
        unreachable!("it is killed");
    });
    let child = Pid::from_raw(job.hear(0).parse().unwrap()).unwrap();
    job.kill(0);
    let start = Instant::now();
    job.expect(1, "named it");
    let taken = start.elapsed();
    kill_process(child, Signal::KILL).expect("the child has outlived its parent");
    assert!(taken < seconds(1));
    job.finish();
}

/// A child that waits, and then checks something.
struct Checker {
    pid: Pid,
    go: PipeWriter,
    verdict: PipeReader,
}

impl Checker {
    /// With `generations` above 1, each process forks again and exits, and the last one checks.
    fn fork(generations: usize, check: impl FnOnce() -> bool) -> Self {
        let (mut wait, go) = std::io::pipe().unwrap();
        let (verdict, mut tell) = std::io::pipe().unwrap();
        // SAFETY: as in the test above.
        unsafe {
            if let Some(pid) = Pid::from_raw(libc::fork()) {
                return Self { pid, go, verdict };
            }
            if (1..generations).all(|_| libc::fork() == 0) {
                drop(go);
                let is_right = wait.read_exact(&mut [0]).is_ok() && check();
                let _ = tell.write_all(&[u8::from(is_right)]);
            }
            libc::_exit(0)
        }
    }

    #[track_caller]
    fn finish(mut self) {
        self.go.write_all(b"!").unwrap();
        let mut verdict = [0];
        self.verdict.read_exact(&mut verdict).unwrap();
        assert_eq!(verdict, [1], "the child read other bytes");
        waitpid(Some(self.pid), WaitOptions::empty()).unwrap();
    }
}

/// Writes over whatever blocks of this length are free.
fn churn(world: &World, len: usize) {
    drop([0; 4].map(|_| pattern(world, 99, len)));
}

#[test]
fn what_a_child_or_its_fork_can_read_is_not_reused_until_that_exits() {
    Job::of(1).run(|world| {
        for (generations, len) in [(1, 100), (1, 3 * MIB), (2, 4096)] {
            let tensor = pattern(&world, 1, len);
            let child = Checker::fork(generations, || is_pattern(&tensor, 1, len));
            drop(tensor);
            churn(&world, len);
            assert!((len..2 * len).contains(&world.memory_usage().in_use));
            child.finish();
            eventually(|| world.memory_usage().in_use == 0);
        }
        let tensor = pattern(&world, 1, MIB);
        let child = Checker::fork(1, || is_pattern(&tensor, 1, MIB));
        drop((world.zeros::<u8>([64 * MIB])?, tensor));
        world.clone().close()?;
        churn(&world, MIB);
        assert_eq!(world.memory_usage().reserved, 0);
        child.finish();
        Ok(())
    });
}

#[test]
fn a_child_that_has_called_exec_holds_nothing() {
    Job::of(1).run(|world| {
        let tensor = pattern(&world, 1, MIB);
        let mut command = std::process::Command::new("cat");
        command.stdin(std::process::Stdio::piped());
        // SAFETY: the hook does nothing. Having one makes the standard library fork.
        let mut child = unsafe { command.pre_exec(|| Ok(())) }.spawn()?;
        drop(tensor);
        // Whatever is reading the child's files in /proc keeps its old mappings a little past the exec.
        eventually(|| world.memory_usage().in_use == 0);
        assert!(child.try_wait()?.is_none() && child.wait()?.success());
        Ok(())
    });
}

#[test]
fn workers_that_are_forked_every_epoch_need_no_more_memory_or_descriptors() {
    Job::of(1).with("TENSORLANE_ARENA_LIMIT", "16MiB").run(|world| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let oldest = pattern(&world, 0, 4 * MIB);
        let lasting = Checker::fork(1, || is_pattern(&oldest, 0, 4 * MIB));
        drop(oldest);
        let mut last = None;
        for epoch in 1..30 {
            let batch = pattern(&world, epoch, 4 * MIB);
            let worker = Checker::fork(1, || is_pattern(&batch, epoch, 4 * MIB));
            last.replace(worker).into_iter().for_each(Checker::finish);
        }
        assert!(descriptors() < before + 16);
        let words = "and 8 MiB is kept until forked children exit";
        fails(world.empty::<u8>([12 * MIB]), ResourceExhausted, words);
        last.into_iter().chain([lasting]).for_each(Checker::finish);
        world.empty::<u8>([16 * MIB]).map(drop)
    });
}

#[test]
fn thawing_or_receiving_into_what_a_child_can_read_moves_it_first() {
    Job::of(2).run(|world| {
        for len in [500, 4096, MIB] {
            if world.rank() == 1 {
                await_signal(&world, 0);
                world.send(0, "x", pattern(&world, 2, len))?;
                continue;
            }
            let frozen = pattern(&world, 0, len);
            let mut into = pattern(&world, 1, len).thaw::<u8>().unwrap();
            let expected = into.as_slice().to_vec();
            let child =
                Checker::fork(1, || is_pattern(&frozen, 0, len) && into.as_slice() == expected);
            let thawed = frozen.thaw::<u8>().unwrap().freeze();
            assert_pattern(&thawed, 0, len);
            thawed.thaw::<u8>().unwrap().as_mut_slice().fill(0);
            signal(&world, 1);
            world.recv_into(1, "x", &mut into)?;
            assert_pattern(&into.freeze(), 2, len);
            child.finish();
        }
        Ok(())
    });
}

#[test]
fn a_child_keeps_the_views_that_it_inherited_and_keeps_no_sender_waiting() {
    // Neighbours in the sender's memory share a page.
    const LEN: usize = 5000;
    Job::of(2).run(|world| {
        if world.rank() == 1 {
            let first = pattern(&world, 0, LEN);
            let sending = world.start_send(0, "x", &first)?;
            await_signal(&world, 0);
            let second = pattern(&world, 1, LEN);
            world.start_send(0, "x", &second)?.wait()?;
            sending.wait()?;
            [first, second].into_iter().for_each(|it| it.thaw().unwrap().as_mut_slice().fill(0u8));
            signal(&world, 0);
            return Ok(());
        }
        let first = world.recv_view(1, "x")?;
        let early = Checker::fork(1, || is_pattern(&first, 0, LEN));
        signal(&world, 1);
        let second = world.start_recv_view(1, "x")?.wait()?;
        let late = Checker::fork(2, || is_pattern(&first, 0, LEN) && is_pattern(&second, 1, LEN));
        drop((first, second));
        await_signal(&world, 1);
        world.close()?;
        [early, late].into_iter().for_each(Checker::finish);
        Ok(())
    });
}

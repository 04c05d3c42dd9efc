//! Start-up, when ranks are late, missing, dying or not of the job.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use tensorlane::Cancel;

use crate::harness::*;

/// Each rank says how its attempt to join ended.
fn joiners(job: Job) -> Job {
    job.define(|| {
        World::join().map_or_else(say, |world| say(format_args!("joined as {}", world.rank())));
        Ok(())
    })
}

/// Waits until this many ranks have connected to rank 0 and, with that, proved who they are.
fn await_callers(job: &Job, count: usize) {
    let port = format!(":{:04X}", job.address().port());
    eventually(|| {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.filter(|row| row[2].ends_with(&port) && row[3] == "01").count() == count
    });
    // The handshake is three messages on an idle machine.
    thread::sleep(Duration::from_millis(500));
}

/// F20.
#[test]
fn ranks_may_start_in_any_order() {
    let mut job = joiners(Job::of(4));
    for rank in [3, 2, 0, 1] {
        job.spawn(rank);
        thread::sleep(Duration::from_millis(100));
    }
    (0..4).for_each(|rank| job.expect(rank, &format!("joined as {rank}")));
    job.finish();
}

/// F20.
#[test]
fn a_rank_that_never_comes_is_named() {
    let mut job = joiners(Job::of(3).with("TENSORLANE_JOIN_TIMEOUT", "2s").alone());
    [0, 2].into_iter().for_each(|rank| job.spawn(rank));
    [0, 2].into_iter().for_each(|rank| job.expect(rank, "rank 1 did not join in time"));
    [0, 2].into_iter().for_each(|rank| job.join(rank));
    job.spawn(1);
    job.expect(1, &format!("rank 0 did not answer at {}", job.address()));
}

/// Ranks 0 to 2 wait for rank 3, and one of them fails. Gives how long the others took to name it.
fn lose_while_joining(job: Job, victim: usize, fault: Signal) -> Duration {
    let mut job = joiners(job.alone());
    (0..3).for_each(|rank| job.spawn(rank));
    await_callers(&job, 2);
    job.signal(victim, fault);
    let start = Instant::now();
    for rank in (0..3).filter(|&rank| rank != victim) {
        let verb = if fault == Signal::KILL { "died" } else { "was silent" };
        job.expect(rank, &format!("rank {victim} {verb}"));
    }
    start.elapsed()
}

#[test]
fn a_rank_killed_during_start_up_is_named_within_a_second() {
    for victim in [0, 1] {
        assert!(lose_while_joining(Job::of(4), victim, Signal::KILL) < Duration::from_secs(1));
    }
}

#[test]
fn a_rank_stopped_during_start_up_is_named_within_the_peer_timeout() {
    for victim in [0, 1] {
        let job = Job::of(4).with("TENSORLANE_PEER_TIMEOUT", "2s");
        assert!(lose_while_joining(job, victim, Signal::STOP) < Duration::from_secs(3));
    }
}

#[test]
fn strangers_are_refused_and_cannot_stall_the_job() {
    let mut job = joiners(Job::of(2));
    job.spawn(0);
    eventually(|| TcpStream::connect(job.address()).is_ok());
    let _silent: Vec<_> = (0..300).map(|_| TcpStream::connect(job.address()).unwrap()).collect();
    let mut browser = TcpStream::connect(job.address()).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut answer = Vec::new();
    let _ = browser.read_to_end(&mut answer);
    assert!(answer.len() <= 21, "a stranger gets a nonce at most");

    job.set("TENSORLANE_SECRET", "a guess");
    job.spawn(1);
    job.expect(1, "refused this rank's TENSORLANE_SECRET");
    job.join(1);
    job.set("TENSORLANE_SECRET", "a test's secret");
    job.spawn(1);
    (0..2).for_each(|rank| job.expect(rank, "joined"));
    job.finish();
}

#[test]
fn joining_can_be_cancelled() {
    let mut job = Job::of(2).with("TENSORLANE_JOIN_TIMEOUT", "1h").define(|| {
        let cancel = Cancel::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                fails(World::join_with_cancel(&cancel), ErrorKind::Cancelled, "cancelled")
            });
            thread::sleep(Duration::from_millis(100));
            cancel.cancel();
        });
        Ok(())
    });
    job.spawn(1);
    job.finish();
}

/// Takes every descriptor that is free, under a limit that cannot be raised again.
pub fn use_up_descriptors() -> Vec<std::fs::File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(200), maximum: Some(200) }).unwrap();
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

/// Rank 1 has no descriptor for its link to rank 2, or for its link from rank 3.
#[test]
fn a_rank_that_is_out_of_descriptors_says_so_and_blames_no_peer() {
    let mut job = Job::of(4).start(|world| {
        let _all = (world.rank() == 1).then(use_up_descriptors);
        let fails_for_the_limit = |peer| {
            let error = world.route(peer).unwrap_err();
            let said = error.to_string();
            assert!(said.contains("is 200") && said.contains("ulimit -n"), "{said}");
            assert_eq!(error.rank(), Some(1), "{said}");
            assert!(world.rank() != 1 || error.kind() == ErrorKind::ResourceExhausted, "{error:?}");
        };
        pause();
        match world.rank() {
            1 => fails_for_the_limit(2),
            3 => fails_for_the_limit(1),
            _ => {}
        }
        pause();
        match world.rank() {
            1 => fails_for_the_limit(3),
            2 => fails_for_the_limit(1),
            _ => {}
        }
        pause();
        Ok(())
    });
    for _ in 0..3 {
        (0..4).for_each(|rank| job.expect(rank, "paused"));
        (0..4).for_each(|rank| job.resume(rank));
    }
    job.finish();
}

#[test]
fn a_rank_0_that_runs_out_of_descriptors_while_ranks_join_tells_them_its_limit() {
    let mut job = Job::of(3).define(|| {
        let joining = thread::spawn(World::join);
        let _all = (given("TENSORLANE_RANK") == "0").then(|| {
            pause();
            let all = use_up_descriptors();
            say("full");
            all
        });
        let error = fails(joining.join().unwrap(), ErrorKind::ResourceExhausted, "ulimit -n");
        assert_eq!(error.rank(), Some(0));
        Ok(())
    });
    [0, 1].into_iter().for_each(|rank| job.spawn(rank));
    job.expect(0, "paused");
    await_callers(&job, 1);
    job.resume(0);
    job.expect(0, "full");
    job.spawn(2);
    job.finish();
}

/// With the flags that the docs give for it.
#[test]
fn under_each_launcher_a_program_joins_and_outlives_rank_0() {
    if std::env::var_os("IS_A_RANK").is_some() {
        let world = World::join().unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            (1..3).for_each(|rank| await_signal(&world, rank));
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        signal(&world, 0);
        eventually(|| world.alive().unwrap() == [1, 2]);
        // A launcher that was going to end the job has done so by now.
        std::thread::sleep(seconds(2));
        signal(&world, 3 - world.rank());
        await_signal(&world, 3 - world.rank());
        return say("survived");
    }
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let home = tempfile::tempdir().unwrap();
    let host = network.host(1500);
    let program = std::env::current_exe().unwrap();
    let test = format!("{} --exact {} --nocapture", program.display(), test_name());
    for launcher in [
        "mpirun.openmpi --allow-run-as-root --oversubscribe --enable-recovery -n 3",
        r#"mpiexec.mpich -n 3 sh -c '"$@" || true' sh"#,
        "scripts/slurm.sh srun --kill-on-bad-exit=0 --wait=0 -n 3",
    ] {
        let home = home.path().display();
        let said = host
            .shell(&format!("HOME={home} IS_A_RANK=1 timeout 200 {launcher} {test} 2>&1 || true"));
        assert_eq!(said.matches("survived").count(), 2, "{launcher}: {said}");
    }
}

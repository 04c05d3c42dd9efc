use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::*;

fn launch(flags: &str, script: &str) -> Command {
    let mut command = tensorlane(["launch"]);
    command.args(flags.split(' ')).args([
        "--",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_tensorlane"),
    ]);
    command
}

fn start(mut command: Command) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, lines)
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn each_line_is_labelled_whole_and_on_its_own_stream() {
    let script =
        "printf 'rank '; echo $TENSORLANE_RANK/$TENSORLANE_SIZE; echo oops >&2; printf 'no end'";
    let (status, stdout, stderr) = outcome(&mut launch("-n 2", script));
    assert_eq!(status, 0);
    assert_eq!(sorted(&stdout), ["[0] no end", "[0] rank 0/2", "[1] no end", "[1] rank 1/2"]);
    assert_eq!(sorted(&stderr), ["[0] oops", "[1] oops"]);
    assert_eq!(succeeds(&mut launch("-n 1", r"printf 'a\rb\r\n'")), "[0] a\r[0] b\r\n");
    let flood = succeeds(&mut launch("-n 3", "seq 100000"));
    for label in ["[0] ", "[1] ", "[2] "] {
        let numbers = flood.lines().filter_map(|it| it.strip_prefix(label)?.parse::<u32>().ok());
        assert!(numbers.eq(1..=100_000));
    }
}

#[test]
fn rank_0_gets_standard_input_and_each_job_its_own_secret() {
    let input = std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();
    assert_eq!(succeeds(launch("-n 2", "head -n 1").stdin(input)), "[0] [package]\n");
    let secret = || succeeds(&mut launch("-n 1", "echo $TENSORLANE_SECRET"));
    assert!(secret().len() > 32 && secret() != secret());
}

#[test]
fn the_first_failure_ends_the_job_with_its_rank_and_status() {
    for (failure, status, line) in [
        ("exit 7", 7, "tensorlane: rank 1 exited with status 7\n"),
        ("kill -KILL $$", 137, "tensorlane: rank 1 was killed by SIGKILL\n"),
    ] {
        // One survivor is stopped and one ignores SIGTERM.
        let script = format!(
            "case $TENSORLANE_RANK in 0) kill -STOP $$;; 1) sleep 0.2; {failure};; 2) trap '' TERM;; esac
             exec sleep 1000"
        );
        assert_eq!(outcome(&mut launch("-n 3", &script)), (status, String::new(), line.into()));
    }
    fails(&mut tensorlane(["launch", "-n", "2", "--", "./absent"]), &["cannot start ./absent"]);
}

#[test]
fn a_rank_that_exits_early_because_of_another_is_not_the_one_blamed() {
    // Rank 1's worker leaves the job at once, and so fails rank 0, but its script exits later.
    let script = "if [ $TENSORLANE_RANK = 0 ]; then exec \"$0\" bench latency --sizes 4MiB; fi
                  TENSORLANE_ARENA_LIMIT=2MiB \"$0\" bench latency --sizes 4MiB; sleep 0.1; exit 9";
    let (status, _, stderr) = outcome(&mut launch("-n 2", script));
    assert!(
        status == 9 && stderr.ends_with("tensorlane: rank 1 exited with status 9\n"),
        "{stderr}"
    );
}

#[test]
fn keep_going_spares_the_survivors() {
    let script = "[ $TENSORLANE_RANK = 0 ] && exit 3; sleep 1.5; echo alive";
    let (status, stdout, stderr) = outcome(&mut launch("-n 2 --keep-going", script));
    assert_eq!((status, &*stdout), (3, "[1] alive\n"));
    assert_eq!(stderr, "tensorlane: rank 0 exited with status 3\n");
}

#[test]
fn signals_reach_every_rank() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo ready
                  while :; do sleep 0.05; done 2>/dev/null";
    let (mut launcher, mut lines) = start(launch("-n 2", script));
    for (word, next) in
        [("ready", Some(Signal::USR1)), ("usr1", Some(Signal::TERM)), ("term", None)]
    {
        assert!(
            lines.by_ref().take(2).filter(|line| line.as_ref().unwrap().ends_with(word)).count()
                == 2
        );
        next.inspect(|&signal| kill_process(Pid::from_child(&launcher), signal).unwrap());
    }
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn no_process_outlives_a_killed_launcher() {
    let (mut launcher, lines) = {
        // Rank 1 moves to a process group of its own.
        let script = "tree='sleep 1000 & echo $!; echo $$; wait'
                      [ $TENSORLANE_RANK = 1 ] && exec timeout 1000 sh -c \"$tree\"; eval \"$tree\"";
        start(launch("-n 2", script))
    };
    let pids: Vec<_> = lines.take(4).map(|line| line.unwrap()[4..].to_owned()).collect();
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    let lives = |pid: &String| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z"))
    };
    let all_gone = (0..10_000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        !pids.iter().any(lives)
    });
    assert!(all_gone && pids.len() == 4);
}

#[test]
fn a_rank_that_exits_before_joining_is_named_by_the_others() {
    for absent in [0, 1] {
        let script = format!("[ $TENSORLANE_RANK = {absent} ] || exec \"$0\" bench get");
        let mut command = launch("-n 3 --keep-going", &script);
        let (status, _, stderr) = outcome(command.env("TENSORLANE_JOIN_TIMEOUT", "1h"));
        let named = format!("] tensorlane: rank {absent} died or exited before the job had formed");
        assert!(status == 1 && stderr.matches(&named).count() == 2, "{stderr}");
    }
}

#[test]
fn under_nohup_a_hang_up_ends_nothing() {
    let mut command = Command::new("nohup");
    let inner = launch("-n 1", "echo ready; read word; echo $word");
    command.arg(inner.get_program()).args(inner.get_args()).stdin(Stdio::piped());
    let (mut launcher, mut lines) = start(command);
    assert_eq!(lines.next().unwrap().unwrap(), "[0] ready");
    kill_process(Pid::from_child(&launcher), Signal::HUP).unwrap();
    std::thread::sleep(Duration::from_millis(100));
    launcher.stdin.take().unwrap().write_all(b"alive\n").unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "[0] alive");
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn a_stalled_reader_cannot_make_the_launcher_deaf() {
    let (mut launcher, mut lines) = start(launch("-n 2", "yes"));
    lines.next();
    let ended = (0..1000).any(|_| {
        kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        launcher.try_wait().unwrap().is_some()
    });
    assert!(ended);
}

/// Each start of a rank adds a line to a file, whose length the script has as `$life`.
fn launch_counting_lives(flags: &str, script: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    let count = "echo >>$TENSORLANE_RANK; life=$(wc -l <$TENSORLANE_RANK)";
    outcome(launch(flags, &format!("{count}; {script}")).current_dir(folder.path()))
}

#[test]
fn a_failed_rank_is_started_again_only_so_often() {
    let script = "case $TENSORLANE_RANK$life in
        01) until [ -e done ]; do sleep 0.02; done;; 11) exit 3;; 12) kill -KILL $$;; 13) touch done;; esac
        echo life $life";
    let (status, stdout, stderr) = launch_counting_lives("-n 2 --restart 2", script);
    assert_eq!((status, sorted(&stdout)), (0, vec!["[0] life 1", "[1] life 3"]));
    let lines = [
        "tensorlane: rank 1 exited with status 3; starting it again (1 of 2)",
        "tensorlane: rank 1 was killed by SIGKILL; starting it again (2 of 2)",
    ];
    assert_eq!(sorted(&stderr), lines);
    let (status, _, stderr) = launch_counting_lives("-n 2 --restart 1", script);
    assert!(status == 137 && stderr.ends_with("rank 1 was killed by SIGKILL\n"), "{stderr}");
}

#[test]
fn the_failure_of_rank_0_starts_the_whole_job_again() {
    let script = "case $TENSORLANE_RANK$life in
        01) until [ -s 1 ]; do sleep 0.02; done; exit 3;; 11) exec sleep 1000;; esac
        exec $0 bench latency --sizes 8 --json";
    for flags in ["-n 2 --restart 1", "-n 2 --restart 1 --keep-going"] {
        let (status, stdout, stderr) = launch_counting_lives(flags, script);
        assert!(status == 0 && stdout.contains("latency"), "{stderr}");
        assert!(
            stderr.contains("rank 0 exited with status 3; starting the whole job again (1 of 1)")
        );
    }
}

#[test]
fn a_rank_that_fails_before_it_joins_is_started_again_and_the_job_forms() {
    let script = "[ $TENSORLANE_RANK$life != 11 ] && exec $0 bench latency --sizes 8 --json";
    let (status, stdout, stderr) = launch_counting_lives("-n 2 --restart 1", script);
    assert!(status == 0 && stdout.contains("latency"), "{stderr}");
}

#[test]
fn no_rank_is_started_again_once_the_job_is_told_to_end() {
    let (child, mut lines) = start(launch("-n 2 --restart 5", "echo up; exec sleep 1000"));
    (0..2).for_each(|_| drop(lines.next()));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), lines.count()), (Some(143), 0));
}

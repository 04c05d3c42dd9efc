//! Benchmarks must run, verify and report. How fast they go is not a test's business.

mod files;
mod hosts;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::*;

fn bench(words: &str) -> Command {
    tensorlane(["bench"].into_iter().chain(words.split_whitespace()))
}

#[track_caller]
fn rows(words: &str) -> Vec<Value> {
    json(&mut bench(words)).as_array().unwrap().clone()
}

#[test]
fn every_benchmark_and_mode_gives_its_rows() {
    check_rows("shm");
}

pub fn check_rows(transport: &str) {
    let modes = ["copy", "view", "foreign"];
    for (bench, modes) in
        [("latency", &modes[..]), ("bandwidth", &modes), ("get", &["copy", "foreign"])]
    {
        for (mode, touch) in modes.iter().flat_map(|&mode| [(mode, None), (mode, Some("--touch"))])
        {
            let args =
                ["bench", bench, "--mode", mode, "--samples", "3", "--sizes", "0,13,4KiB,300kB"];
            let rows = json(tensorlane(args).args(touch).args(["--transport", transport]));
            assert_eq!(rows.as_array().unwrap().len(), 4);
            for (row, bytes) in rows.as_array().unwrap().iter().zip([0, 13, 4096, 300_000]) {
                assert!(
                    row["bench"] == bench && row["mode"] == mode && row["transport"] == transport
                );
                assert!(row["bytes"] == bytes && row["ranks"] == 2);
                assert_eq!(row["touch"], touch.is_some() || mode == "view");
                let [median, p99, speed] =
                    ["median_us", "p99_us", "gb_per_s"].map(|it| row[it].as_f64().unwrap());
                assert!(
                    0.0 < median
                        && median <= p99
                        && (speed * median * 1e3 - f64::from(bytes)).abs() < 1e-3
                );
            }
        }
    }
}

#[test]
fn every_collective_is_verified_in_every_dtype_and_reduction() {
    let reducing = "allreduce allreduceloc reduce reducescatter reducescatterv scan exscan";
    let moving =
        "broadcast allgather allgatherv gather gatherv scatter scatterv alltoall alltoallv";
    for (benches, ops) in [(reducing, "--op all"), (moving, "")] {
        for name in benches.split(' ') {
            let all = rows(&format!("{name} -n 3 --samples 1 --sizes 4000 --dtype all {ops}"));
            let dtypes = BTreeSet::from_iter(all.iter().map(|it| it["dtype"].to_string()));
            assert_eq!(dtypes.len(), 12, "{name}");
            for flags in ["--mode copy", "--mode foreign --touch", "--overlap"] {
                let last = &rows(&format!("{name} -n 3 --samples 2 --sizes 0,4,600KiB {flags}"))[2];
                assert!(last["bench"] == name && last["ranks"] == 3 && last["bytes"] == 600 << 10);
            }
        }
    }
    let in_place = rows("allreduce -n 3 --in-place --samples 4 --sizes 64 --dtype all --op all");
    assert_eq!(in_place.len(), 4 * 5 + 8 * 7);
    let row = &rows("reduce -n 3 --root 2 --dtype half --op avg --samples 2 --sizes 8")[0];
    assert!(row["root"] == 2 && row["dtype"] == "float16" && row["op"] == "mean", "{row}");
}

#[test]
fn rates_count_every_flow_and_bus_bandwidth_is_that_of_nccl_tests() {
    for (words, tensors, bus) in [
        ("bandwidth --bidirectional", 2.0, None),
        ("bandwidth --bidirectional --pairs all --mode foreign --touch", 4.0, None),
        ("latency --pair 3,0 --pair 1,2 --mean-of 1", 2.0, None),
        ("rate", 2.0, None),
        ("get --window 3 --bidirectional", 2.0, None),
        ("get --pairs 2", 2.0, None),
        ("get --bidirectional", 2.0, None),
        ("incast --root 1", 3.0, None),
        ("incast --touch", 3.0, None),
        ("sendrecv", 1.0, Some(1.0)),
        ("allreduce", 1.0, Some(1.5)),
        ("allgather", 1.0, Some(0.75)),
        ("scatter --root 3", 1.0, Some(0.75)),
        ("broadcast", 1.0, Some(1.0)),
    ] {
        let row = &rows(&format!("{words} -n 4 --sizes 20000 --samples 20"))[0];
        let figure = |name: &str| row[name].as_f64().unwrap();
        let is_close = |one: f64, other: f64| (one / other - 1.0).abs() < 1e-9;
        assert!(is_close(figure("gb_per_s") * figure("median_us"), 20.0 * tensors), "{row}");
        assert_eq!(row["bus_gb_per_s"].is_null(), bus.is_none(), "{row}");
        assert!(bus.is_none_or(|it| is_close(figure("bus_gb_per_s"), it * figure("gb_per_s"))));
        let messages = row["messages_per_s"].as_f64();
        assert!(messages.is_none_or(|it| is_close(it * figure("median_us"), tensors * 1e6)));
        let goes_by_slowest = tensors > 1.0 && !words.starts_with("incast");
        assert!(!goes_by_slowest || row["median_us"] == row["slowest_rank_us"], "{row}");
        let ordered = ["min_us", "median_us", "p99_us", "p999_us", "max_us"].map(figure);
        assert!(ordered.is_sorted() && figure("spread") >= 0.0 && row["samples"] == 20, "{row}");
    }
}

#[test]
fn a_row_says_what_a_sample_is_the_mean_of_and_where_it_ran() {
    let means = |words: &str| {
        Vec::from_iter(
            rows(&format!("{words} --samples 2 --sizes 8,2M"))
                .iter()
                .map(|it| it["mean_of"].as_u64().unwrap()),
        )
    };
    let all = ["latency", "latency --mean-of 1", "bandwidth", "bandwidth --window 5"].map(means);
    assert_eq!(all, [[16, 1], [1, 1], [64, 1], [5, 5]]);
    let row = &rows("latency -n 3 --pair 2,1 --sizes 8 --samples 1 --transport tcp")[0];
    assert!(row["pairs"] == json!([[2, 1]]) && row["devices"] == json!(["lo"]), "{row}");
    assert!(row["binding"][0]["rank"] == 2 && row["binding"][0]["pinned_to"].is_u64(), "{row}");
    assert_eq!(row["hosts"], json!([network::shell("uname -n").trim()]));
    assert_eq!(row["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn overlap_and_the_costs_of_setting_up_are_reported() {
    for words in ["bandwidth --sizes 1M", "sendrecv -n 3 --sizes 8", "barrier"] {
        let row = &rows(&format!("{words} --overlap --samples 3"))[0];
        let [overlap, alone, compute] =
            ["overlap", "alone_us", "compute_us"].map(|it| row[it].as_f64().unwrap());
        assert!((0.0..=1.0).contains(&overlap) && alone > 0.0 && compute > 0.9 * alone, "{row}");
    }
    for words in ["connect -n 3 --pair 2,1", "join", "register --sizes 1M", "barrier -n 3"] {
        let row = &rows(&format!("{words} --samples 2 --warmup 0 --transport tcp"))[0];
        let transport = if words == "join" { "none" } else { "tcp" };
        assert!(row["transport"] == transport && row["samples"] == 2, "{row}");
    }
}

#[test]
fn sizes_are_ranges_with_binary_units_and_exact_labels() {
    let text = succeeds(&mut bench("latency --sizes 256:1K,1025,1M --samples 1"));
    let labels = Vec::from_iter(text.lines().skip(3).map(|it| it[..9].trim()));
    assert_eq!(labels, ["256 B", "512 B", "1 KiB", "1025 B", "1 MiB"], "{text}");
}

#[test]
fn a_row_is_printed_before_the_next_is_measured() {
    for (format, line, words) in
        [("", 3, " 8 B "), ("--json", 0, "\"bytes\":8,"), ("--csv", 1, ",8,")]
    {
        // The second size would take hours.
        let mut command =
            bench(&format!("latency --sizes 8,256M --samples 200000 --mean-of 1 {format}"));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let row = BufReader::new(child.stdout.take().unwrap()).lines().nth(line).unwrap().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(row.contains(words), "{row}");
    }
}

#[test]
fn progress_is_shown_only_on_a_terminal() {
    let line =
        format!("'{}' bench latency --sizes 8,16 --samples 20", env!("CARGO_BIN_EXE_tensorlane"));
    let on_terminal = succeeds(Command::new("script").args(["-qec", &line, "/dev/null"]));
    assert!(on_terminal.contains("latency at 16 B (2 of 2): 50%"), "{on_terminal:?}");
    assert!(!succeeds(Command::new("sh").args(["-c", &line])).contains("2 of 2"));
}

#[test]
fn a_wrong_flag_gets_one_line() {
    for (words, message) in [
        ("latency --sizes 64:8", "--sizes \"64:8\": a range must start with its smallest size"),
        ("latency --sizes -8", "--sizes \"-8\": expected a size"),
        ("allreduce --sizes 6", "sizes must be multiples of 4"),
        ("latency --pair 0,2", "--pair \"0,2\": the job has only ranks 0 to 1"),
        ("latency --pair 1,1", "the two ranks must differ"),
        ("latency --pair 1", "expected two ranks"),
        ("latency -n 3 --pair 0,1 --pair 1,2", "a rank can be in only one pair"),
        ("step --pair 1,0", "graphs are run from rank 0"),
        ("rate --pairs 2", "a number from 1 to 1"),
        ("allreduce --pair 0,1", "bench allreduce does not take --pair"),
        ("allreduce --op band", "cannot do --op band on float32"),
        ("allreduce --dtype int7", "expected all, or some of float16,"),
        ("broadcast --root 2", "the job has only ranks 0 to 1"),
        ("latency --time 5", "--time \"5\": expected a time with its unit"),
        ("links --sizes 8,16", "bench links takes one size"),
        ("show", "bench show needs a file"),
    ] {
        let (status, stdout, stderr) = outcome(&mut bench(words));
        assert_eq!((status, &*stdout, stderr.lines().count()), (2, "", 1), "{words}: {stderr}");
        assert!(stderr.contains(message), "{words}: {stderr}");
    }
}

/// Three ranks overflow a float32 in about 80 sums, and this makes over 200.
#[test]
fn sums_in_place_stay_finite() {
    let args = "bench allreduce -n 3 --mode foreign --huge-pages --samples 10 --sizes 2KiB";
    assert_eq!(json(&mut tensorlane(args.split(' ')))[0]["huge_pages"], true);
}

#[test]
fn steps_run_with_idle_ranks_and_can_be_plotted() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("step.svg");
    let args = ["bench", "step", "-n", "3", "--samples", "3", "--sizes", "4,8KiB", "--plot"];
    let rows = json(tensorlane(args).arg(&plot));
    assert!(rows[0]["bytes"] == 4 && rows[1]["bytes"] == 8192 && rows[1]["ranks"] == 3);
    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("step on shm") && svg.contains("<circle"));
}

#[test]
fn eager_ops_and_functions_run_with_idle_ranks() {
    for name in ["eager", "function", "step"] {
        let rows = rows(&format!("{name} -n 3 --pair 0,2 --samples 3 --sizes 4,8KiB"));
        assert!(rows[0]["bench"] == name && rows[1]["bytes"] == 8192);
    }
}

#[test]
fn under_a_launcher_it_joins_that_job_and_rank_0_prints() {
    let inner =
        [env!("CARGO_BIN_EXE_tensorlane"), "bench", "get", "--sizes", "8", "--samples", "2"];
    let stdout = succeeds(tensorlane(["launch", "-n", "3", "--"]).args(inner));
    assert!(
        stdout.starts_with("[0] get on shm") && stdout.lines().all(|it| it.starts_with("[0] "))
    );
}

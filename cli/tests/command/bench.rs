//! Benchmarks must run, verify and report. How fast they go is not a test's business.

use crate::*;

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
fn collectives_take_in_every_rank() {
    for bench in ["allreduce", "broadcast", "allgather", "reducescatter", "alltoall"] {
        for flags in ["--mode copy", "--mode foreign --touch"] {
            let args = format!("bench {bench} -n 3 --samples 2 --sizes 0,4,600KiB {flags}");
            let rows = json(&mut tensorlane(args.split(' ')));
            assert!(
                rows[2]["bench"] == bench && rows[2]["ranks"] == 3 && rows[2]["bytes"] == 600 << 10
            );
        }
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
    for bench in ["eager", "function"] {
        let rows = json(&mut tensorlane([
            "bench",
            bench,
            "-n",
            "3",
            "--samples",
            "3",
            "--sizes",
            "4,8KiB",
        ]));
        assert!(rows[0]["bench"] == bench && rows[1]["bytes"] == 8192);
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

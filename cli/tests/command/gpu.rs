//! The commands with a GPU, which here is a double, and without one.

use std::fs;

use crate::generated::{Socket, machine};
use crate::*;

fn with_gpus(flags: &str) -> Command {
    let mut command = tensorlane(flags.split_whitespace());
    command.env("LD_LIBRARY_PATH", cuda::library_path());
    command
}

const DEMO: &str = "run ../../examples/digits/model.pb --feed pixels=../../examples/digits/pixels.npy \
                    --fetch digit --fetch probabilities";

#[test]
fn the_demo_gives_what_it_does_on_the_cpu() {
    let [cpu, gpu] =
        ["cpu", "gpu"].map(|it| json(&mut with_gpus(&format!("{DEMO} --device {it}"))));
    assert_eq!(gpu["fetches"][0], cpu["fetches"][0]);
    let [cpu, gpu] = [&cpu, &gpu].map(|it| it["fetches"][1]["values"].as_array().unwrap());
    let errors =
        cpu.iter().zip(gpu).map(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs());
    // Bits that were all the same would have come from the same kernels.
    assert!((f64::MIN_POSITIVE..1e-4).contains(&errors.fold(0.0, f64::max)));
}

#[test]
fn each_benchmark_verifies_its_data_and_names_its_path() {
    for (flags, path) in [
        ("latency", "ipc"),
        ("latency --transport tcp", "staged"),
        ("bandwidth", "ipc"),
        ("allreduce -n 3", "ipc"),
        ("broadcast", "ipc"),
        ("reducescatter -n 3 --dtype bfloat16 --op max", "ipc"),
        ("alltoall", "ipc"),
    ] {
        let rows =
            json(&mut with_gpus(&format!("bench {flags} --device gpu --sizes 8,2MiB --samples 1")));
        assert!(rows[1]["device"] == "gpu" && rows[1]["gpu_path"] == path, "{flags}: {rows}");
        let is_collective = !flags.starts_with("latency") && flags != "bandwidth";
        assert_eq!(rows[0]["gpu_path"], if is_collective { "staged" } else { path }, "{flags}");
    }
}

#[test]
fn the_other_benchmarks_verify_their_data_on_gpus() {
    let transfers =
        "get,get --window 2,sendrecv -n 3,bandwidth --bidirectional,allreduce --in-place";
    let collectives = "allreduceloc,reduce,scan,exscan,allgather,allgatherv,gather,gatherv,scatter,\
                       scatterv,alltoallv,reducescatterv";
    for flags in transfers.split(',').chain(collectives.split(',')) {
        let rows =
            json(&mut with_gpus(&format!("bench {flags} --device gpu --sizes 8,1M --samples 1")));
        let gpu = rows[1]["binding"][0]["gpu"].as_str().unwrap();
        assert!(gpu.starts_with("Double"), "{flags}: {rows}");
    }
}

#[test]
fn accept_measures_the_gpus_and_goes_on_when_they_fail() {
    let folder = tempfile::tempdir().unwrap();
    let mut accept = with_gpus("bench accept --time 1ms --min-gbit 0 --json");
    accept.current_dir(&folder).env("TENSORLANE_GPU_LIMIT", "64MiB");
    let (status, stdout, stderr) = outcome(&mut accept);
    let rows: Vec<serde_json::Value> = serde_json::from_str(&stdout).unwrap();
    for bench in ["latency", "allreduce", "alltoall"] {
        assert!(rows.iter().any(|it| it["bench"] == bench && it["device"] == "gpu"), "{stderr}");
    }
    let page = fs::read_to_string(folder.path().join("tensorlane-report.html")).unwrap();
    for text in [stderr, page] {
        let failure = text.contains("failed: alltoall between GPUs: ");
        assert!(status == 1 && failure && text.contains("TENSORLANE_GPU_LIMIT"), "{text}");
    }
}

#[test]
fn doctor_shows_the_gpu_that_topology_gave_and_the_path_with_its_reason() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, machine(&[Socket { number: 0, cores: 1, bus: "ng" }], &[])).unwrap();
    let report = json(with_gpus("doctor").env("HWLOC_XMLFILE", file.path()));
    assert_eq!(report["ranks"][0]["gpu"], "Double 1 at 0000:02:00.0");
    assert_eq!(report["pairs"][0]["gpu_path"], "ipc");
    let text = succeeds(with_gpus("doctor").env("CUDA_DOUBLE", "no-ipc"));
    let line =
        "rank 1 reading rank 0: GPU to GPU verified, by staged (not ipc, because on rank 1, cuIpc";
    assert!(text.contains("GPU: Double 0") && text.contains(line), "{text}");
}

#[test]
fn a_rank_whose_gpu_the_driver_lacks_takes_one_that_it_has() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, machine(&[Socket { number: 0, cores: 1, bus: "nng" }], &[])).unwrap();
    let report = json(with_gpus("doctor").env("HWLOC_XMLFILE", file.path()));
    assert_eq!(report["ranks"][0]["gpu"], "Double 0 at 0000:01:00.0");
    assert_eq!(report["ranks"][1]["gpu"], "Double 1 at 0000:02:00.0");
}

#[test]
fn a_mig_device_is_found_through_the_driver_and_a_setting_overrides_the_share() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, machine(&[Socket { number: 0, cores: 2, bus: "gg" }], &[])).unwrap();
    for (name, value, ordinals) in
        [("CUDA_VISIBLE_DEVICES", "MIG-1a2b,MIG-3c4d", [0, 1]), ("TENSORLANE_GPU", "1", [1, 1])]
    {
        let report = json(with_gpus("doctor").env("HWLOC_XMLFILE", file.path()).env(name, value));
        for (rank, ordinal) in ordinals.into_iter().enumerate() {
            let gpu = format!("Double {ordinal} at 0000:0{}:00.0", ordinal + 1);
            assert_eq!(report["ranks"][rank]["gpu"], gpu, "{name}");
        }
    }
}

#[test]
fn asking_for_a_gpu_that_is_not_there_is_one_line() {
    for flags in [DEMO, "bench latency", "bench allreduce -n 3"] {
        let mut command = tensorlane(flags.split_whitespace().chain(["--device", "gpu"]));
        fails(command.env("CUDA_VISIBLE_DEVICES", ""), &["rank 0 has no GPU to use"]);
    }
}

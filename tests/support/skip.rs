//! Tests that cannot run everywhere. Every crate's tests share this file.
#![allow(dead_code)]

use std::io::Write;
use std::{env, fs, thread};

/// Says, past the capture of output, that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "{why}");
    let line = format!("SKIPPED {}: {why}\n", thread::current().name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

fn or_skip(can_run: bool, why: &str) -> bool {
    if !can_run {
        skip(why);
    }
    can_run
}

/// Skips the test unless this machine has an RDMA device.
pub fn has_rdma() -> bool {
    let found = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some());
    or_skip(found, "there is no RDMA device; `make test` runs this on one in software")
}

/// Whether this runs under `tensorlane soft-roce`, whose device is a thread of each process.
pub fn is_on_software_device() -> bool {
    env::var_os("TENSORLANE_SOFT_ROCE_DEVICE").is_some()
}

/// Whether this is the guest of `scripts/guest.sh`, where no time means anything.
pub fn is_emulated() -> bool {
    env::var_os("SOFT_ROCE_GUEST").is_some()
}

/// Skips the test unless it is in that guest, whose devices it may change.
pub fn is_in_guest() -> bool {
    or_skip(is_emulated(), "it needs the soft-RoCE guest, where `make test` runs it")
}

/// Skips the test unless it runs under `scripts/isolated.sh`, and so may make networks.
pub fn is_isolated() -> bool {
    let isolated = env::var_os("ISOLATED_NETWORK").is_some();
    or_skip(isolated, "it makes networks; run it under scripts/isolated.sh, as `make test` does")
}

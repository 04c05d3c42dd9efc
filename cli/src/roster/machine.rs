//! What a bug report needs to know of a host, and of the settings there.

use std::{env, fs};

use serde::{Deserialize, Serialize};
use tensorlane_base::Settings;
use tensorlane_base::settings::{ADDR, LAUNCHER, RANK, SECRET, SIZE};
use tensorlane_os::cgroup::machine_memory;

/// Variables of other libraries that change our results.
const OTHER_SETTINGS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "FI_PROVIDER", "FI_MR_CACHE_MONITOR"];
/// The secret must never be shown, and the others say nothing of the cluster.
const HIDDEN_SETTINGS: [&str; 5] = [SECRET, LAUNCHER, ADDR, RANK, SIZE];

/// Names and their values, such as the kernel's version. What cannot be read is left out.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine(pub Vec<(String, String)>);

impl Machine {
    pub fn describe(settings: &Settings) -> Self {
        let system = rustix::system::uname();
        let kernel = [system.release(), system.machine()].map(|it| it.to_string_lossy()).join(" ");
        let memory = machine_memory() as f64 / f64::from(1 << 30);
        let cpu = "/sys/devices/system/cpu";
        let facts = [
            ("tensorlane", Some(env!("CARGO_PKG_VERSION").into())),
            ("System", field("/etc/os-release", "PRETTY_NAME", '=')),
            ("Kernel", Some(kernel)),
            ("Processor", field("/proc/cpuinfo", "model name", ':')),
            ("CPUs online", first_line(&format!("{cpu}/online"))),
            ("Frequency governor", first_line(&format!("{cpu}/cpu0/cpufreq/scaling_governor"))),
            ("NUMA nodes online", first_line("/sys/devices/system/node/online")),
            ("Memory", Some(format!("{memory:.0} GiB"))),
            ("Huge pages", first_line("/sys/kernel/mm/transparent_hugepage/enabled")),
            ("TCP congestion control", first_line("/proc/sys/net/ipv4/tcp_congestion_control")),
            ("NVIDIA driver", first_line("/proc/driver/nvidia/version")),
        ];
        let known = facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        // Only names that we know are listed, since a misspelt one could hold the secret.
        let names = settings.given.iter().chain(&OTHER_SETTINGS);
        let shown = names.filter(|name| !HIDDEN_SETTINGS.contains(name));
        let variables = shown.filter_map(|&name| Some((name.into(), env::var(name).ok()?)));
        Self(known.chain(rdma_devices()).chain(variables).collect())
    }
}

/// Each RDMA device's firmware, and its slot's PCIe link.
fn rdma_devices() -> Vec<(String, String)> {
    let files = [
        ("board", "board_id"),
        ("firmware", "fw_ver"),
        ("PCIe speed", "device/current_link_speed"),
        ("lanes", "device/current_link_width"),
        ("of", "device/max_link_width"),
    ];
    let describe = |device: fs::DirEntry| {
        let name = device.file_name().to_string_lossy().into_owned();
        let fact = |(what, file)| {
            Some(format!("{what} {}", first_line(&format!("/sys/class/infiniband/{name}/{file}"))?))
        };
        let facts = Vec::from_iter(files.into_iter().filter_map(fact));
        (name, facts.join(", "))
    };
    let devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut devices = Vec::from_iter(devices.map(describe));
    devices.sort();
    devices
}

fn first_line(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.lines().next()?.trim().into())
}

/// The value of the first line that has this name before `separator`.
fn field(path: &str, name: &str, separator: char) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    Some(fields.find(|it| it.0.trim() == name)?.1.trim().trim_matches('"').into())
}

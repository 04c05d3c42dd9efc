//! Which RDMA devices are worth giving to a rank. hwloc reports neither port states nor rxe
//! devices.

use std::fs;
use std::path::{Path, PathBuf};

use super::sysfs::read_line;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether a device's best active port is InfiniBand, and its speed in Gbit/s.
fn best_port(device: &Path) -> Option<(bool, u32)> {
    let rate_port = |port: PathBuf| {
        let read = |name| read_line(port.join(name)).ok();
        read("state").filter(|state| state.ends_with("ACTIVE"))?;
        let speed = read("rate").and_then(|rate| rate.split([' ', '.']).next()?.parse().ok());
        Some((read("link_layer")? == "InfiniBand", speed.unwrap_or(0)))
    };
    entries(&device.join("ports")).filter_map(rate_port).max()
}

/// The devices in the sysfs directory `class` that are up, at least half as fast as the fastest,
/// and all on one fabric, since ranks on different fabrics could not connect. InfiniBand is
/// preferred. A software device comes with the name of its network interface.
pub fn useful(class: &Path) -> Vec<(String, Option<String>)> {
    let rated: Vec<_> = entries(class).filter_map(|it| Some((best_port(&it)?, it))).collect();
    let fastest = rated.iter().map(|it| it.0.1).max().unwrap_or(0);
    let fast = || rated.iter().filter(|it| it.0.1 >= fastest / 2);
    let has_infiniband = fast().any(|it| it.0.0);
    let describe = |(_, device): &(_, PathBuf)| {
        Some((device.file_name()?.to_str()?.into(), read_line(device.join("parent")).ok()))
    };
    fast().filter(|it| it.0.0 == has_infiniband).filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(ports: &[(&str, &str, &str, &str)]) -> Vec<String> {
        let class = tempfile::tempdir().unwrap();
        for (device, state, layer, rate) in ports {
            let port = class.path().join(device).join("ports/1");
            fs::create_dir_all(&port).unwrap();
            for (file, text) in [("state", state), ("link_layer", layer), ("rate", rate)] {
                fs::write(port.join(file), format!("{text}\n")).unwrap();
            }
        }
        let mut names: Vec<_> = useful(class.path()).into_iter().map(|it| it.0).collect();
        names.sort();
        names
    }

    #[test]
    fn devices_that_are_down_slow_or_on_another_fabric_are_left_out() {
        let all = [
            ("down", "1: DOWN", "InfiniBand", "400 Gb/sec (4X NDR)"),
            ("old", "4: ACTIVE", "InfiniBand", "2.5 Gb/sec (1X SDR)"),
            ("storage", "4: ACTIVE", "Ethernet", "200 Gb/sec (4X HDR)"),
            ("a", "4: ACTIVE", "InfiniBand", "200 Gb/sec (4X HDR)"),
            ("b", "4: ACTIVE", "InfiniBand", "100 Gb/sec (4X EDR)"),
        ];
        assert_eq!(names(&all), ["a", "b"]);
        assert_eq!(names(&all[..3]), ["storage"]);
    }
}

//! What a port's speed, and the host's configuration of it, say about how to use it.

use std::fs;
use std::path::Path;

use tensorlane_base::settings::MAX_QUEUE_PAIRS;

use super::info::{Gid, GidKind};

/// DSCP 26 with ECN, which is what RoCE fabrics are most often made lossless for. Class 0 is usually
/// left to lossy traffic.
const USUAL_TRAFFIC_CLASS: u8 = 106;

/// How many queue pairs it takes to fill a port. One reads at most about 300 Gb/s, and keeps to one
/// member of a bond. `sysfs` is where that is mounted.
pub fn queue_pairs(sysfs: &Path, mbit_per_s: u32, gid: &Gid) -> usize {
    let by_speed = match mbit_per_s {
        800_000.. => 4,
        400_000.. => 2,
        _ => 1,
    };
    let net = sysfs.join("class/net");
    let members = gid.interface.as_ref().map_or(0, |name| bond_members(&net.join(name)));
    by_speed.max(members).min(MAX_QUEUE_PAIRS)
}

/// The members of the bond that is this interface, or is under it as it is under a VLAN.
fn bond_members(interface: &Path) -> usize {
    let members = |interface: &Path| {
        let read = |file| fs::read_to_string(interface.join("bonding").join(file)).ok();
        read("mode").filter(|mode| !mode.starts_with("active-backup"))?;
        Some(read("slaves")?.split_whitespace().count())
    };
    let entries = fs::read_dir(interface).into_iter().flatten().flatten();
    let mut lower = entries.filter(|it| it.file_name().to_string_lossy().starts_with("lower_"));
    members(interface).or_else(|| lower.find_map(|it| members(&it.path()))).unwrap_or(0)
}

/// The traffic class that the host has set for a port of `device`, or else the usual one.
pub fn traffic_class(sysfs: &Path, device: &str, port: u8, gid: &Gid) -> u8 {
    if gid.kind != GidKind::RoceV2 {
        return 0;
    }
    let file = sysfs.join(format!("class/infiniband/{device}/tc/{port}/traffic_class"));
    let text = fs::read_to_string(file).unwrap_or_default();
    let global = text.lines().find_map(|line| line.strip_prefix("Global tclass="));
    global.and_then(|it| it.trim().parse().ok()).unwrap_or(USUAL_TRAFFIC_CLASS)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn gid(kind: GidKind, interface: &str) -> Gid {
        let interface = Some(interface.into());
        Gid { index: 3, kind, address: Ipv6Addr::LOCALHOST, interface, is_ours: true }
    }

    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join("class").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn fast_ports_and_bonds_get_several_queue_pairs() {
        let root = sysfs(&[
            ("net/bond0/bonding/mode", "802.3ad 4\n"),
            ("net/bond0/bonding/slaves", "eth0 eth1 eth2\n"),
            ("net/bond1/bonding/mode", "active-backup 1\n"),
            ("net/bond1/bonding/slaves", "eth3 eth4\n"),
            ("net/vlan7/lower_bond2/bonding/mode", "balance-xor 2\n"),
            ("net/vlan7/lower_bond2/bonding/slaves", "eth5 eth6\n"),
        ]);
        let count =
            |gbit: u32, name| queue_pairs(root.path(), gbit * 1000, &gid(GidKind::RoceV2, name));
        assert_eq!([25, 200, 400, 800].map(|gbit| count(gbit, "eth9")), [1, 1, 2, 4]);
        assert_eq!(["bond0", "bond1", "vlan7"].map(|name| count(100, name)), [3, 1, 2]);
    }

    #[test]
    fn roce_v2_takes_the_ports_traffic_class_or_the_usual_one() {
        let root = sysfs(&[
            ("infiniband/set/tc/1/traffic_class", "Global tclass=160\n"),
            ("infiniband/unset/tc/1/traffic_class", ""),
        ]);
        let class = |device, kind| traffic_class(root.path(), device, 1, &gid(kind, "eth0"));
        assert_eq!(["set", "unset", "other"].map(|it| class(it, GidKind::RoceV2)), [160, 106, 106]);
        assert_eq!(class("set", GidKind::InfiniBand), 0);
    }
}

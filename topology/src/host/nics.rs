//! Which RDMA devices are worth giving to a rank. hwloc reports neither port states nor rxe
//! devices, and only its recent versions report Slingshot's.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use super::sysfs::read_line;
use crate::fabric::AMAZON;

/// An RDMA device of this host.
pub struct Nic {
    /// Its name in verbs, or in libfabric if it is Slingshot's.
    pub name: String,
    /// What hwloc knows it by: a software device's network interface, Slingshot's PCI address, or
    /// else its name.
    pub anchor: String,
    pub is_useful: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Port {
    /// False for a RoCE port with no IP address.
    is_addressed: bool,
    is_infiniband: bool,
    gbit_per_s: u32,
}

/// A device as sysfs shows it.
struct Found {
    name: String,
    anchor: Option<String>,
    /// Whether it is Slingshot's or an EFA.
    is_for_libfabric: bool,
    /// Its best active port.
    port: Option<Port>,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.into())
}

/// A RoCE port has a link-local GID even with no IP address. Unused entries are zero or unreadable.
fn has_routable_gid(port: &Path) -> bool {
    let mut gids = entries(&port.join("gids")).filter_map(|it| read_line(it).ok()?.parse().ok());
    gids.any(|it: Ipv6Addr| !it.is_unspecified() && !it.is_unicast_link_local())
}

fn active_port(port: PathBuf) -> Option<Port> {
    let read = |name| read_line(port.join(name)).ok();
    read("state").filter(|state| state.ends_with("ACTIVE"))?;
    let layer = read("link_layer")?;
    let speed = read("rate").and_then(|rate| rate.split([' ', '.']).next()?.parse().ok());
    Some(Port {
        is_addressed: layer != "Ethernet" || has_routable_gid(&port),
        is_infiniband: layer == "InfiniBand",
        gbit_per_s: speed.unwrap_or(0),
    })
}

fn verbs_device(device: PathBuf) -> Option<Found> {
    let vendor = read_line(device.join("device/vendor")).ok();
    Some(Found {
        name: file_name(&device)?,
        anchor: read_line(device.join("parent")).ok(),
        is_for_libfabric: vendor == Some(format!("{AMAZON:#06x}")),
        port: entries(&device.join("ports")).filter_map(active_port).max(),
    })
}

/// Its link is that of its network interface, which a container may not see.
fn slingshot_device(device: PathBuf) -> Option<Found> {
    let card = device.join("device");
    let is_down = |it: PathBuf| read_line(it.join("operstate")).is_ok_and(|it| it == "down");
    let port = Port { is_addressed: true, is_infiniband: false, gbit_per_s: 0 };
    Some(Found {
        name: file_name(&device)?,
        anchor: fs::read_link(&card).ok().and_then(|it| file_name(&it)),
        is_for_libfabric: true,
        port: (!entries(&card.join("net")).any(is_down)).then_some(port),
    })
}

/// Keeps the candidates that pass `test`, unless none does.
fn prefer<T>(candidates: &mut Vec<T>, test: impl Fn(&T) -> bool) {
    if candidates.iter().any(&test) {
        candidates.retain(test);
    }
}

/// The devices under `classes`, which is `/sys/class`. The useful ones are up, at least half as fast
/// as the fastest that works, and all on one fabric, since ranks on different fabrics could not
/// connect. Slingshot and EFA are preferred, and then InfiniBand.
pub fn list(classes: &Path) -> Vec<Nic> {
    let verbs = entries(&classes.join("infiniband")).filter_map(verbs_device);
    let slingshot = entries(&classes.join("cxi")).filter_map(slingshot_device);
    let all = Vec::from_iter(verbs.chain(slingshot));
    let mut useful = Vec::from_iter(all.iter().filter_map(|it| Some((it, it.port?))));
    prefer(&mut useful, |(it, _)| it.is_for_libfabric);
    prefer(&mut useful, |(_, port)| port.is_addressed);
    let fastest = useful.iter().map(|(_, port)| port.gbit_per_s).max().unwrap_or(0);
    useful.retain(|(_, port)| port.gbit_per_s >= fastest / 2);
    prefer(&mut useful, |(_, port)| port.is_infiniband);
    let nic = |Found { name, anchor, .. }: &Found| Nic {
        name: name.clone(),
        anchor: anchor.as_ref().unwrap_or(name).clone(),
        is_useful: useful.iter().any(|(it, _)| it.name == *name),
    };
    all.iter().map(nic).collect()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const LINK_LOCAL: &str = "fe80:0000:0000:0000:0200:00ff:fe00:0001";
    const UNUSED: &str = "0000:0000:0000:0000:0000:0000:0000:0000";
    const IPV4: &str = "0000:0000:0000:0000:0000:ffff:c000:0201";

    struct Classes(TempDir);

    impl Classes {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn write(&self, file: String, text: &str) {
            let file = self.0.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }

        fn add_verbs(&self, name: &str, state: &str, layer: &str, rate: &str, gid: &str) {
            let files = [("state", state), ("link_layer", layer), ("rate", rate)];
            let gids = [("gids/0", LINK_LOCAL), ("gids/1", UNUSED), ("gids/2", gid)];
            for (file, text) in files.into_iter().chain(gids) {
                self.write(format!("infiniband/{name}/ports/1/{file}"), text);
            }
        }

        fn add_slingshot(&self, name: &str, address: &str, state: &str) {
            self.write(format!("pci/{address}/net/hsn/operstate"), state);
            let device = self.0.path().join("cxi").join(name);
            fs::create_dir_all(&device).unwrap();
            std::os::unix::fs::symlink(format!("../../pci/{address}"), device.join("device"))
                .unwrap();
        }

        fn useful(&self) -> Vec<String> {
            let useful = list(self.0.path()).into_iter().filter(|it| it.is_useful);
            let mut names = Vec::from_iter(useful.map(|it| it.name));
            names.sort();
            names
        }
    }

    #[test]
    fn devices_that_are_down_slow_or_on_another_fabric_are_left_out() {
        let host = Classes::new();
        host.add_verbs("down", "1: DOWN", "InfiniBand", "400 Gb/sec (4X NDR)", UNUSED);
        host.add_verbs("old", "4: ACTIVE", "InfiniBand", "2.5 Gb/sec (1X SDR)", UNUSED);
        host.add_verbs("storage", "4: ACTIVE", "Ethernet", "200 Gb/sec (4X HDR)", IPV4);
        assert_eq!(host.useful(), ["storage"]);
        host.add_verbs("a", "4: ACTIVE", "InfiniBand", "200 Gb/sec (4X HDR)", UNUSED);
        host.add_verbs("b", "4: ACTIVE", "InfiniBand", "100 Gb/sec (4X EDR)", UNUSED);
        assert_eq!(host.useful(), ["a", "b"]);
    }

    #[test]
    fn a_roce_port_with_no_address_does_not_displace_one_that_has_one() {
        let host = Classes::new();
        host.add_verbs("bare", "4: ACTIVE", "Ethernet", "400 Gb/sec (4X NDR)", UNUSED);
        assert_eq!(host.useful(), ["bare"]);
        host.add_verbs("ipv4", "4: ACTIVE", "Ethernet", "100 Gb/sec (4X EDR)", IPV4);
        host.add_verbs("ipv6", "4: ACTIVE", "Ethernet", "100 Gb/sec (4X EDR)", "2001:db8::1");
        assert_eq!(host.useful(), ["ipv4", "ipv6"]);
    }

    #[test]
    fn slingshot_is_preferred_to_verbs_unless_it_is_down() {
        let host = Classes::new();
        host.add_verbs("mlx5_0", "4: ACTIVE", "InfiniBand", "400 Gb/sec (4X NDR)", UNUSED);
        host.add_slingshot("cxi0", "0000:c5:00.0", "down");
        assert_eq!(host.useful(), ["mlx5_0"]);
        host.add_slingshot("cxi1", "0000:cd:00.0", "up");
        assert_eq!(host.useful(), ["cxi1"]);
        let found = list(host.0.path()).into_iter().find(|it| it.is_useful).unwrap();
        assert_eq!(found.anchor, "0000:cd:00.0");
    }

    #[test]
    fn an_efa_is_preferred_to_a_faster_verbs_device() {
        let host = Classes::new();
        host.add_verbs("mlx5_0", "4: ACTIVE", "InfiniBand", "400 Gb/sec (4X NDR)", UNUSED);
        host.add_verbs("rdmap16s27", "4: ACTIVE", "Unknown", "100 Gb/sec (4X EDR)", UNUSED);
        host.write("infiniband/mlx5_0/device/vendor".into(), "0x15b3");
        host.write("infiniband/rdmap16s27/device/vendor".into(), "0x1d0f");
        assert_eq!(host.useful(), ["rdmap16s27"]);
    }
}

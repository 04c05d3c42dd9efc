//! What the devices would have in `/sys` and `/dev`. UCX and scripts look there, and not only at
//! what libibverbs says. Nothing is written to any file system.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tensorlane_soft_roce::adapter::Profile;
use tensorlane_soft_roce::cm::node_guid;
use tensorlane_soft_roce::{Interface, gid};

use crate::profile::PROFILE;
use crate::runtime;

/// Whatever begins with one of these is ours. The host's own devices are hidden.
pub const ROOTS: [&str; 2] = ["/sys/class/infiniband", "/dev/infiniband"];

pub enum Node {
    File(String),
    /// A character device that anyone may open.
    Device,
    Folder(BTreeSet<OsString>),
}

/// Groups of four hex digits, as sysfs shows GIDs and GUIDs.
fn groups(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))).join(":")
}

/// The totals of the process that asks, over all its ports.
fn counters() -> Vec<(&'static str, u64)> {
    let packets = runtime::counters();
    let state = runtime::lock_if_open();
    let queue_pairs = state.as_ref().map_or(0, |it| it.queue_pairs.len() as u64);
    let regions = state.as_ref().map_or(0, |it| it.regions.len() as u64);
    [&packets.named()[..], &[("active_qps", queue_pairs), ("active_mrs", regions)]].concat()
}

/// Every file, as it is now.
fn files() -> Vec<(PathBuf, Node)> {
    let Ok(mut layout) = PROFILE.lay_out(&Interface::list().unwrap_or_default()) else {
        return Vec::new();
    };
    let now = PROFILE.start.elapsed().unwrap_or_default();
    let guids =
        Vec::from_iter(layout.ports.iter().map(|it| groups(&node_guid(it.address).to_be_bytes())));
    for (change, interface) in PROFILE.gid_changes.iter().zip(layout.changed) {
        if change.at <= now {
            layout.ports[change.port] = interface;
        }
    }
    let counters = counters();
    let mut files = vec![("/dev/infiniband/rdma_cm".into(), Node::Device)];
    for (index, interface) in layout.ports.iter().enumerate() {
        let device = PROFILE.device_of(index);
        let name = Profile::device_name(device);
        let port = format!("{name}/ports/{}", PROFILE.port_number(index));
        let is_up = interface.is_running && !PROFILE.outages.iter().any(|it| it.covers(index, now));
        let texts = [
            (format!("{name}/node_type"), "1: CA"),
            (format!("{name}/node_guid"), &guids[device * PROFILE.ports]),
            (format!("{name}/sys_image_guid"), &guids[0]),
            (format!("{name}/fw_ver"), env!("CARGO_PKG_VERSION")),
            (format!("{name}/device/net/{}/dev_port", interface.name), "0"),
            (format!("{port}/state"), if is_up { "4: ACTIVE" } else { "1: DOWN" }),
            (format!("{port}/phys_state"), if is_up { "5: LinkUp" } else { "3: Disabled" }),
            (format!("{port}/rate"), "25 Gb/sec (1X EDR)"),
            (format!("{port}/link_layer"), "Ethernet"),
            (format!("{port}/lid"), "0x0"),
            (format!("{port}/pkeys/0"), "0xffff"),
            (format!("{port}/gids/0"), &groups(&gid(interface.address).octets())),
            (format!("{port}/gid_attrs/types/0"), "RoCE v2"),
            (format!("{port}/gid_attrs/ndevs/0"), &interface.name),
        ];
        files.extend(
            texts.map(|(path, text)| {
                (Path::new(ROOTS[0]).join(path), Node::File(format!("{text}\n")))
            }),
        );
        for (counter, total) in &counters {
            let path = format!("{}/{port}/hw_counters/{counter}", ROOTS[0]);
            files.push((path.into(), Node::File(format!("{total}\n"))));
        }
        files.push((format!("/dev/infiniband/uverbs{device}").into(), Node::Device));
    }
    files
}

/// What is at a path below one of the [`ROOTS`].
pub fn find(path: &Path) -> Option<Node> {
    let mut names = BTreeSet::new();
    for (file, node) in files() {
        match file.strip_prefix(path).map(|rest| rest.iter().next()) {
            Ok(None) => return Some(node),
            Ok(Some(name)) => drop(names.insert(name.to_owned())),
            Err(_) => {}
        }
    }
    (!names.is_empty()).then_some(Node::Folder(names))
}

//! Slingshot and EFA NICs, which only libfabric drives, and the names that it knows them by.

use std::collections::BTreeSet;

use hwlocality::Topology;
use hwlocality::object::TopologyObject as Object;
use hwlocality::object::types::OSDeviceType;

use crate::objects::{address, name, os_device_type, pci};

/// The PCI vendor and device of Cassini 1 and 2, which are Slingshot's NICs.
const CASSINI: [(u16, u16); 2] = [(0x17db, 0x0501), (0x1590, 0x0371)];
/// Amazon's PCI vendor. Its only RDMA devices are EFAs.
pub const AMAZON: u16 = 0x1d0f;

/// The NICs that an hwloc file lists: those of Slingshot or EFA if there are any, since a verbs
/// device beside them is for management or storage, and otherwise every verbs device.
pub fn listed_nics(topology: &Topology) -> Vec<(String, &Object)> {
    let is_verbs = |it: &&Object| os_device_type(it) == Some(OSDeviceType::OpenFabrics);
    let is_efa =
        |it: &&Object| it.parent().and_then(pci).is_some_and(|it| it.vendor_id() == AMAZON);
    let verbs = || topology.io_objects().filter(is_verbs);
    let mut nics = slingshot_nics(topology);
    nics.extend(verbs().filter(is_efa).map(|it| (name(it), it)));
    if nics.is_empty() {
        nics.extend(verbs().map(|it| (name(it), it)));
    }
    nics
}

/// Recent versions of hwloc list the device `cxi0` itself. Older ones list only its network
/// interface, whose number is taken to be the same. With neither, NICs are counted in PCI order.
fn slingshot_nics(topology: &Topology) -> Vec<(String, &Object)> {
    let mut cards = Vec::from_iter(topology.io_objects().filter(|it| is_slingshot(it)));
    cards.sort_by_key(|it| pci(it).map(address));
    let numbers_by = |prefixes: &[&str]| {
        let numbers: Option<Vec<_>> = cards.iter().map(|it| number(it, prefixes)).collect();
        numbers.filter(|it| BTreeSet::from_iter(it).len() == cards.len())
    };
    let numbers = numbers_by(&["cxi"]).or_else(|| numbers_by(&["hsn", "hsi"]));
    let numbers = numbers.unwrap_or_else(|| (0..cards.len()).collect());
    numbers.into_iter().map(|it| format!("cxi{it}")).zip(cards).collect()
}

/// An interface's name is no evidence: some sites call InfiniBand's `hsi0`, and the Mellanox NICs of
/// Slingshot 10 are `hsn0`.
fn is_slingshot(card: &Object) -> bool {
    let is_marked = |it: &Object| it.subtype().is_some_and(|it| it == c"Slingshot");
    pci(card).is_some_and(|it| {
        CASSINI.contains(&(it.vendor_id(), it.device_id())) || card.io_children().any(is_marked)
    })
}

/// The number in the name of the card's device that starts with one of `prefixes`.
fn number(card: &Object, prefixes: &[&str]) -> Option<usize> {
    let parse = |name: String| prefixes.iter().find_map(|it| name.strip_prefix(it)?.parse().ok());
    card.io_children().map(name).find_map(parse)
}

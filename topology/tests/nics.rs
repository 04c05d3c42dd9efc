//! Which NICs a generated machine has, and which of them are beside a GPU.

#[path = "../../tests/support/topology.rs"]
mod generated;

use generated::*;
use tensorlane_topology::{divide, read_xml};

/// The NICs of each of two ranks.
fn nics(xml: &str) -> Vec<String> {
    let (machine, all) = read_xml(xml).unwrap();
    divide(&machine, &[all.clone(), all]).into_iter().map(|it| it.nics.join("+")).collect()
}

/// Puts network devices with these attributes under the PCI device on `bus`.
fn with_devices(xml: &str, bus: usize, devices: &[&str]) -> String {
    let start = xml.find(&format!(r#"PCIDev" pci_busid="0000:{bus:02x}:00.0""#)).unwrap();
    let (before, after) = xml.split_at(start + xml[start..].find('\n').unwrap());
    let object = |it| format!(r#"<object type="OSDev" {it} osdev_type="2"/>"#);
    format!("{before}{}{after}", Vec::from_iter(devices.iter().map(object)).concat())
}

/// Two GPUs, each with a Slingshot NIC that has these devices. A verbs device is nearer the first.
fn slingshot(first: &[&str], second: &[&str]) -> String {
    with_devices(&with_devices(&two_sockets("gn s", "g s"), 3, first), 5, second)
}

#[test]
fn slingshot_nics_are_named_as_libfabric_names_them_whatever_hwloc_saw() {
    assert_eq!(nics(&slingshot(&[], &[])), ["cxi0", "cxi1"]);
    assert_eq!(nics(&slingshot(&[r#"name="hsn1""#], &[r#"name="hsn0""#])), ["cxi1", "cxi0"]);
    assert_eq!(nics(&slingshot(&[r#"name="hsi3""#], &[r#"name="hsi2""#])), ["cxi3", "cxi2"]);
    assert_eq!(nics(&slingshot(&[r#"name="hsn1""#], &[r#"name="eth0""#])), ["cxi0", "cxi1"]);
    let first = [r#"name="hsn0""#, r#"name="cxi2" subtype="Slingshot""#];
    let second = [r#"name="hsn1""#, r#"name="cxi0" subtype="Slingshot""#];
    assert_eq!(nics(&slingshot(&first, &second)), ["cxi2", "cxi0"]);
}

#[test]
fn an_unknown_card_is_slingshots_by_its_subtype_and_not_by_its_name() {
    let unknown = |first, second| nics(&slingshot(&[first], &[second]).replace("17db:", "1234:"));
    let marked = [r#"name="hsn0" subtype="Slingshot""#, r#"name="hsn1" subtype="Slingshot""#];
    assert_eq!(unknown(marked[0], marked[1]), ["cxi0", "cxi1"]);
    assert_eq!(unknown(r#"name="hsn0""#, r#"name="hsn1""#), ["nic0", "nic0"]);
}

#[test]
fn a_nearer_verbs_device_does_not_displace_an_efa() {
    assert_eq!(nics(&two_sockets("gn e", "ge")), ["nic1", "nic2"]);
}

fn beside_first_gpu(xml: &str) -> Option<Vec<String>> {
    let machine = read_xml(xml).unwrap().0;
    machine.gpus[0].nics_beside(&machine.nics)
}

#[test]
fn only_nics_under_a_switch_with_a_gpu_are_beside_it() {
    assert_eq!(beside_first_gpu(&two_sockets("n ngn|n", "n")).unwrap(), ["nic1", "nic2"]);
    assert!(beside_first_gpu(&two_sockets("g n|n", "n")).unwrap().is_empty());
}

#[test]
fn on_grace_the_nics_of_a_gpus_own_processor_are_beside_it() {
    let xml = two_sockets("g|n", "n").replace("8086:0001", "10de:22b2");
    assert_eq!(beside_first_gpu(&xml).unwrap(), ["nic0"]);
}

#[test]
fn a_gpu_with_no_root_port_is_at_no_known_distance() {
    let mut machine = read_xml(&two_sockets("gn", "")).unwrap().0;
    machine.gpus[0].path.remove(1);
    assert_eq!(machine.gpus[0].nics_beside(&machine.nics), None);
}

//! Tables shaped like those that `ibv_devinfo -v` and `show_gids` print on real hosts.

use std::net::IpAddr;

use super::*;
use crate::rc::path::Fabric;

fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
    let address = match address.parse().unwrap() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let interface = (kind != GidKind::InfiniBand).then(|| "eth0".into());
    Gid { index, kind, address, is_ours: interface.is_some(), interface }
}

fn mlx5(number: usize, link: Link, gbit_per_s: u32, gids: Vec<Gid>) -> DeviceInfo {
    let port = PortInfo {
        number: 1,
        state: PortState::Active,
        link,
        mbit_per_s: gbit_per_s * 1000,
        mtu: 4096,
        max_message: 1 << 30,
        lid: if link == Link::InfiniBand { 10 + number as u16 } else { 0 },
        needs_grh: link == Link::Ethernet,
        gids,
        pkeys: vec![0xffff, 0, 0, 0],
    };
    DeviceInfo {
        name: format!("mlx5_{number}"),
        iwarp: false,
        max_reads: 16,
        max_receives: 32767,
        max_requests: 32768,
        max_completions: 4_194_303,
        ports: vec![port],
    }
}

fn infiniband(number: usize) -> DeviceInfo {
    let gids = vec![gid(0, GidKind::InfiniBand, &format!("fe80::b8ce:f603:e9:{number}"))];
    mlx5(number, Link::InfiniBand, 200, gids)
}

/// The kernel lists each address once for each version of RoCE.
fn roce(number: usize, gbit_per_s: u32, addresses: &[(u8, &str)]) -> DeviceInfo {
    let both = |&(index, address): &(u8, &str)| {
        [gid(index, GidKind::RoceV1, address), gid(index + 1, GidKind::RoceV2, address)]
    };
    mlx5(number, Link::Ethernet, gbit_per_s, addresses.iter().flat_map(both).collect())
}

fn efa(name: &str) -> DeviceInfo {
    DeviceInfo { name: name.into(), max_reads: 0, max_receives: 0, ..infiniband(0) }
}

/// The devices used, as `name:port/GID index/partition index`, or what is in the way.
fn outcome_with(devices: &[DeviceInfo], rdma: &Rdma, broken: &str) -> String {
    let verdicts = select(devices, rdma, |index, _, _| match devices[index].name == broken {
        true => Err(Problem::new("cannot make a queue pair", "reload its driver")),
        false => Ok(()),
    });
    let used = devices.iter().zip(&verdicts).filter_map(|(device, verdict)| {
        let Verdict::Used(it) = verdict else { return None };
        Some(format!("{}:{}/{}/{}", device.name, it.port, it.gid.index, it.pkey_index))
    });
    obstacle(devices, &verdicts, rdma).map_or_else(|| list(used), |it| it.to_string())
}

fn outcome(devices: &[DeviceInfo], rdma: Rdma) -> String {
    outcome_with(devices, &rdma, "")
}

fn named(names: &[&str]) -> Rdma {
    Rdma { devices: names.iter().map(|&name| name.into()).collect(), ..Rdma::default() }
}

#[test]
fn a_routable_v2_gid_is_found_past_v1_link_local_and_unreadable_entries() {
    // In a container, entries 2 and 3 belong to the host and cannot be read.
    let host = [roce(0, 100, &[(0, "fe80::1"), (4, "169.254.3.1"), (6, "10.0.0.5")])];
    assert_eq!(outcome(&host, Rdma::default()), "mlx5_0:1/7/0");
    assert_eq!(outcome(&host, Rdma { gid_index: Some(6), ..Rdma::default() }), "mlx5_0:1/6/0");
    let forced = outcome(&host, Rdma { gid_index: Some(3), ..Rdma::default() });
    assert!(forced.starts_with("mlx5_0: port 1 has no GID at index 3"), "{forced}");
    assert!(forced.contains("0 = RoCE v1 fe80::1 on eth0, 1 = RoCE v2 fe80::1"), "{forced}");
    assert!(forced.ends_with("7 = RoCE v2 10.0.0.5 on eth0)"), "{forced}");
}

#[test]
fn ipv4_leads_then_global_ipv6_then_link_local() {
    let addresses = [(0, "fe80::1"), (2, "fd00::5"), (4, "10.0.0.5")];
    for (count, index) in [(3, 5), (2, 3), (1, 1)] {
        let host = [roce(0, 100, &addresses[..count])];
        assert_eq!(outcome(&host, Rdma::default()), format!("mlx5_0:1/{index}/0"));
    }
    assert!(outcome(&[roce(0, 100, &[])], Rdma::default()).contains("an IP address"));
}

#[test]
fn an_address_of_this_namespace_is_preferred_and_a_subnet_overrules() {
    let mut host =
        [roce(0, 100, &[(0, "fe80::1"), (2, "10.0.0.5"), (4, "10.0.0.6"), (6, "10.9.0.6")])];
    // In a pod, entries 2 and 3 are another's.
    host[0].ports[0].gids[2..4].iter_mut().for_each(|gid| gid.is_ours = false);
    assert_eq!(outcome(&host, Rdma::default()), "mlx5_0:1/5/0");
    let alternatives = choose(&host[0], &Rdma::default()).unwrap().alternatives;
    assert!(alternatives.iter().map(|gid| gid.index).eq([5, 7]));
    let within = |subnet: &str| Rdma { subnets: vec![subnet.parse().unwrap()], ..Rdma::default() };
    assert_eq!(outcome(&host, within("10.9.0.0/16")), "mlx5_0:1/7/0");
    let said = outcome(&host, within("172.16.0.0/12"));
    assert!(said.contains("no address in those subnets") && said.contains("10.9.0.6"), "{said}");
    assert_eq!(outcome(&[infiniband(0)], within("172.16.0.0/12")), "mlx5_0:1/0/0");
}

#[test]
fn a_fast_port_with_no_address_does_not_displace_one_that_has() {
    let host = [roce(0, 10, &[(0, "fe80::1"), (2, "10.0.0.5")]), roce(1, 400, &[(0, "fe80::2")])];
    let near = |name: &str| Rdma { nearest: vec![name.into()], ..Rdma::default() };
    for rdma in [Rdma::default(), near("mlx5_0"), near("mlx5_1")] {
        assert_eq!(outcome(&host, rdma), "mlx5_0:1/3/0");
    }
    assert_eq!(outcome(&host, named(&["mlx5_1"])), "mlx5_1:1/1/0");
    let mut card = host[0].clone();
    card.ports.push(PortInfo { number: 2, ..host[1].ports[0].clone() });
    assert_eq!(outcome(&[card], Rdma::default()), "mlx5_0:1/3/0");
}

#[test]
fn devices_outside_the_ranks_share_are_opened_in_reserve() {
    let host: Vec<_> = (0..3).map(infiniband).collect();
    let mut opened = Vec::new();
    select(
        &host,
        &Rdma { nearest: vec!["mlx5_1".into()], ..Rdma::default() },
        |index, _, is_near| {
            opened.push((index, is_near));
            Ok(())
        },
    );
    assert_eq!(opened, [(1, true), (0, false), (2, false)]);
}

#[test]
fn an_infiniband_host_uses_its_active_fast_ports_by_lid() {
    let mut host = vec![roce(0, 25, &[(0, "fe80::1"), (2, "10.0.0.5")])];
    host.extend((1..5).map(infiniband));
    host[2].ports[0].state = PortState::Down;
    host[3].ports[0].state = PortState::Initializing;
    assert_eq!(outcome(&host, Rdma::default()), "mlx5_1:1/0/0, mlx5_4:1/0/0");
    let Verdict::Used(choice) = &select(&host, &Rdma::default(), |_, _, _| Ok(()))[4] else {
        panic!()
    };
    let name = crc32fast::hash(b"mlx5_4");
    assert_eq!(
        host[4].ports[0].path("mlx5_4", &choice.gid).fabric,
        Fabric::InfiniBand { lid: 14, needs_grh: false, name }
    );

    assert_eq!(outcome(&host, named(&["mlx5_0", "mlx5_4"])), "mlx5_0:1/3/0, mlx5_4:1/0/0");
    assert!(outcome(&host, named(&["mlx5_1", "mlx5_2"])).starts_with("mlx5_2: port 1 is down"));
    assert!(outcome(&host, named(&["mlx5_3"])).contains("subnet manager"));
    assert!(outcome(&host, named(&["ib0"])).ends_with("mlx5_0, mlx5_1, mlx5_2, mlx5_3, mlx5_4)"));
}

#[test]
fn a_device_that_cannot_make_queues_gives_way_even_to_a_slower_one() {
    let host = [roce(0, 25, &[(2, "10.0.0.5")]), infiniband(1)];
    assert_eq!(outcome_with(&host, &Rdma::default(), "mlx5_1"), "mlx5_0:1/3/0");
    let alone = outcome_with(&host[1..], &Rdma::default(), "mlx5_1");
    assert_eq!(alone, "mlx5_1: cannot make a queue pair (reload its driver)");
}

#[test]
fn efa_and_iwarp_are_skipped_with_their_reasons() {
    let said = outcome(&[efa("rdmap16s27"), efa("rdmap32s27")], Rdma::default());
    let expected = "rdmap16s27: it has no reliable connections; rdmap32s27: it has no reliable \
                    connections (use another device or another transport)";
    assert_eq!(said, expected);
    let iwarp = DeviceInfo { iwarp: true, ..roce(0, 25, &[(0, "fe80::1")]) };
    assert!(outcome(&[iwarp], Rdma::default()).contains("iWARP"));
}

#[test]
fn of_two_ports_the_active_or_the_named_one_is_used() {
    let mut card = infiniband(0);
    card.ports.push(PortInfo { number: 2, ..card.ports[0].clone() });
    card.ports[0].state = PortState::Down;
    let on = |port| outcome(std::slice::from_ref(&card), Rdma { port, ..Rdma::default() });
    assert_eq!([on(None), on(Some(2))], ["mlx5_0:2/0/0"; 2]);
    assert!(on(Some(1)).contains("port 1 is down") && on(Some(3)).ends_with("one of: 1, 2)"));
}

#[test]
fn a_partition_is_found_by_its_key_with_full_membership_first() {
    let mut card = infiniband(0);
    card.ports[0].pkeys = vec![0x7fff, 0x0012, 0x8012, 0x8034, 0];
    let with = |pkey| outcome(std::slice::from_ref(&card), Rdma { pkey, ..Rdma::default() });
    let found = [None, Some(0x12), Some(0x8034), Some(0xffff)].map(with);
    assert_eq!(found, [2, 2, 3, 0].map(|index| format!("mlx5_0:1/0/{index}")));
    assert!(with(Some(0x99)).ends_with("one of: 0x7fff, 0x0012, 0x8012, 0x8034)"));
}

#[test]
fn no_more_devices_are_used_than_an_address_holds() {
    let host: Vec<_> = (0..20).map(infiniband).collect();
    assert_eq!(outcome(&host, Rdma::default()).matches("mlx5").count(), MAX_PORTS);
}

#[test]
fn the_nearest_devices_are_used_unless_they_fail_or_others_are_named() {
    let host: Vec<_> = (0..3).map(infiniband).collect();
    let near = |rdma| Rdma { nearest: vec!["mlx5_1".into()], ..rdma };
    assert_eq!(outcome(&host, near(Rdma::default())), "mlx5_1:1/0/0");
    assert_eq!(outcome_with(&host, &near(Rdma::default()), "mlx5_1"), "mlx5_0:1/0/0, mlx5_2:1/0/0");
    assert_eq!(outcome(&host, near(named(&["mlx5_1", "mlx5_2"]))), "mlx5_1:1/0/0, mlx5_2:1/0/0");
}

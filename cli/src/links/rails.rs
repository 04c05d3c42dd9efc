//! Which ports of the hosts are on one rail.

use std::cmp::Reverse;

use super::ports::{Port, Ports};

/// For each host, its port on the rail if it has one.
pub type Rail = Vec<Option<Port>>;

/// The host with the most ports has one on each rail. Those of the other hosts are matched with them
/// as a connection would pair them: by the longest common address prefix, by name, and then in order.
pub fn find(hosts: &[Ports]) -> Vec<Rail> {
    let own = |host: &Ports| Vec::from_iter(host.usable.iter().filter(|it| !it.is_spare).cloned());
    let models = hosts.iter().map(own).min_by_key(|it| Reverse(it.len())).unwrap_or_default();
    let mut rails = vec![vec![None; hosts.len()]; models.len()];
    for (host, ports) in hosts.iter().enumerate() {
        let mut candidates = Vec::new();
        for (rail, model) in models.iter().enumerate() {
            for (index, port) in ports.usable.iter().enumerate() {
                candidates.extend(affinity(model, port).map(|it| (Reverse(it), rail, index)));
            }
        }
        candidates.sort_unstable();
        let mut is_taken = vec![false; ports.usable.len()];
        for (_, rail, index) in candidates {
            if rails[rail][host].is_none() && !std::mem::replace(&mut is_taken[index], true) {
                rails[rail][host] = Some(ports.usable[index].clone());
            }
        }
    }
    rails
}

/// How likely two ports are to be on one rail, or `None` if they cannot be.
fn affinity(model: &Port, port: &Port) -> Option<(u32, bool)> {
    let has_same_name = model.device == port.device;
    let is_same_fabric = model.verbs.is_some() == port.verbs.is_some()
        && model.address.is_some() == port.address.is_some();
    // The last byte tells hosts apart, not networks.
    let prefix = model
        .address
        .zip(port.address)
        .map_or(0, |(ours, theirs)| ((ours.to_bits() ^ theirs.to_bits()) | 0xff).leading_zeros());
    // Under another name, a spare is more likely to be for management.
    (is_same_fabric && (has_same_name || !port.is_spare)).then_some((prefix, has_same_name))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn host(ports: &[(&str, Option<[u8; 4]>, bool)]) -> Ports {
        let port = |&(device, ip, is_spare): &(&str, Option<[u8; 4]>, bool)| Port {
            device: device.into(),
            verbs: Some((1, 0)),
            address: ip.map(|it| Ipv4Addr::from(it).to_ipv6_mapped()),
            is_spare,
            ..Port::default()
        };
        Ports { usable: ports.iter().map(port).collect(), unusable: Vec::new() }
    }

    fn names(hosts: &[Ports]) -> Vec<String> {
        let name = |port: &Option<Port>| port.as_ref().map_or("-".into(), |it| it.device.clone());
        find(hosts).iter().map(|rail| Vec::from_iter(rail.iter().map(name)).join(" ")).collect()
    }

    #[test]
    fn roce_ports_go_by_subnet_whatever_their_names() {
        let hosts = [
            host(&[("b", Some([10, 2, 0, 1]), false)]),
            host(&[("a", Some([10, 1, 0, 2]), false), ("b", Some([10, 2, 0, 2]), false)]),
            host(&[("a", Some([10, 2, 0, 3]), false), ("b", Some([10, 1, 0, 3]), false)]),
        ];
        assert_eq!(names(&hosts), ["- a b", "b b a"]);
    }

    #[test]
    fn a_port_that_trained_slowly_keeps_its_rail_and_one_for_management_gets_none() {
        let hosts = [
            host(&[("a", None, false), ("b", None, false), ("m", None, true)]),
            host(&[("a", None, true), ("b", None, false), ("m", None, true)]),
            host(&[("b", None, false), ("m", None, true)]),
        ];
        assert_eq!(names(&hosts), ["a a -", "b b b"]);
    }
}

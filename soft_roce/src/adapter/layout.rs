//! Which of a host's addresses each port gets.

use std::net::{IpAddr, Ipv4Addr};

use tensorlane_base::{Context, Result, bail, error};

use super::profile::{MAX_PORTS, Profile};
use crate::interface::Interface;

/// The addresses that a profile's ports have on this host.
pub struct Layout {
    /// Each port's first address.
    pub ports: Vec<Interface>,
    /// The address that each of the profile's `gid_changes` gives.
    pub changed: Vec<Interface>,
}

impl Profile {
    /// Checks it, and finds each port an address among `all`, which are this host's.
    pub fn lay_out(&self, all: &[Interface]) -> Result<Layout> {
        self.check()?;
        let count = self.devices * self.ports;
        let candidates = by_preference(all);
        let mut ports = Vec::new();
        for text in &self.addresses {
            ports.push(find(all, &candidates, text).context(|| format!("--address {text:?}"))?);
        }
        let loopback = |third, last| {
            let address = Ipv4Addr::new(127, 0, third, last as u8).into();
            Interface::with_address(all, address).filter(|it| it.is_running)
        };
        let unnamed =
            candidates.into_iter().filter(|it| it.is_running && !it.address.is_loopback());
        for spare in unnamed.chain((1..=MAX_PORTS).map_while(|last| loopback(0, last))) {
            if ports.len() < count && ports.iter().all(|taken| taken.address != spare.address) {
                ports.push(spare);
            }
        }
        let no_loopback =
            || error!(FailedPrecondition, "a port has no address; bring up the interface lo");
        if ports.len() < count {
            return Err(no_loopback());
        }
        let mut changed = Vec::new();
        for (last, change) in (1..=u8::MAX.into()).zip(&self.gid_changes) {
            changed.push(match change.address {
                Some(address) => find(all, &[], &address.to_string())
                    .context(|| format!("--change-gid to {address}"))?,
                None => loopback(1, last).ok_or_else(no_loopback)?,
            });
        }
        let mut addresses = Vec::from_iter(ports.iter().chain(&changed).map(|it| it.address));
        addresses.sort_unstable();
        if let Some(pair) = addresses.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!(
                InvalidArgument,
                "each port needs addresses of its own, and two have {}",
                pair[0]
            );
        }
        Ok(Layout { ports, changed })
    }
}

/// One address of each interface, IPv4 if it has one. That of the default route is first.
fn by_preference(all: &[Interface]) -> Vec<Interface> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default = routes.lines().find_map(|line| {
        let (name, rest) = line.split_once('\t')?;
        rest.starts_with("00000000").then_some(name)
    });
    let mut sorted = Vec::from_iter(all.iter().filter(|it| !is_link_local(it.address)));
    sorted.sort_by_key(|it| (Some(&*it.name) != default, it.address.is_ipv6()));
    let mut chosen = Vec::<Interface>::new();
    for interface in sorted {
        if chosen.iter().all(|other| other.name != interface.name) {
            chosen.push(interface.clone());
        }
    }
    chosen
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The address that `text` is, or that of the interface of `candidates` that it names.
fn find(all: &[Interface], candidates: &[Interface], text: &str) -> Result<Interface> {
    let found = match text.parse::<IpAddr>() {
        Ok(address) if is_link_local(address) => None,
        Ok(address) => Interface::with_address(all, address.to_canonical()),
        Err(_) => candidates.iter().find(|it| it.name == text).cloned(),
    };
    found.ok_or_else(|| {
        let usable = all.iter().filter(|it| !is_link_local(it.address));
        let known = Vec::from_iter(usable.map(|it| format!("{} on {}", it.address, it.name)));
        error!(InvalidArgument, "this host's addresses are {}", known.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::adapter::profile::GidChange;

    fn addresses(profile: &Profile, host: &[(&str, &str, bool)]) -> Result<String> {
        let interface = |&(name, address, is_running): &(&str, &str, bool)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            is_running,
        };
        let layout = profile.lay_out(&Vec::from_iter(host.iter().map(interface)))?;
        let all = layout.ports.iter().chain(&layout.changed);
        Ok(Vec::from_iter(all.map(|it| it.address.to_string())).join(" "))
    }

    #[test]
    fn ports_take_the_named_addresses_then_each_running_interface_then_loopback() {
        let host = [
            ("lo", "127.0.0.1", true),
            ("idle", "10.0.0.1", false),
            ("a", "fe80::1", true),
            ("a", "2001:db8::1", true),
            ("b", "2001:db8:1::1", true),
            ("b", "192.0.2.1", true),
        ];
        let mut profile = Profile { devices: 2, ports: 2, ..Profile::default() };
        assert_eq!(
            addresses(&profile, &host).unwrap(),
            "192.0.2.1 2001:db8::1 127.0.0.1 127.0.0.2"
        );
        assert_eq!(addresses(&Profile::default(), &host[..2]).unwrap(), "127.0.0.1");
        profile.addresses = vec!["a".into(), "127.0.0.9".into()];
        profile.gid_changes.push(GidChange { port: 3, at: Duration::ZERO, address: None });
        let all = "2001:db8::1 127.0.0.9 192.0.2.1 127.0.0.1 127.0.1.1";
        assert_eq!(addresses(&profile, &host).unwrap(), all);
        for (named, words) in
            [("c", "192.0.2.1 on b"), ("fe80::1", "addresses are"), ("a", "two have")]
        {
            profile.addresses[1] = named.into();
            let error = addresses(&profile, &host).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}

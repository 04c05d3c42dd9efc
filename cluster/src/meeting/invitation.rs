//! The invitation: rank 0's addresses and the job's secret, much like an `ncclUniqueId`. Also
//! chooses which of those addresses another rank connects to.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use tensorlane_base::settings::{INTERFACE, Secret};
use tensorlane_base::{Context, Result, ensure, error};

use super::routes::is_link_local;

/// The limit for each address family, which keeps an invitation within the 1024 bytes of a PMI
/// value.
const MAX_ADDRESSES: usize = 12;
/// Longer than any invitation.
pub const MAX_LEN: u64 = 4096;

/// This host's name, and the addresses of its interfaces that are up.
pub struct Host {
    name: String,
    interfaces: Vec<Interface>,
}

struct Interface {
    name: String,
    ip: IpAddr,
    /// The length of the subnet prefix, in bits.
    prefix: u32,
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    let four = address.as_sockaddr_in().map(|it| it.ip().into());
    four.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
}

/// The address as an integer, aligned to the most significant bit.
fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

impl Host {
    pub fn examine() -> io::Result<Self> {
        let interface = |it: nix::ifaddrs::InterfaceAddress| {
            let ip = ip_of(it.address?)?;
            let mask = ip_of(it.netmask?)?;
            let is_usable = it.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING)
                && !is_link_local(ip);
            is_usable.then(|| Interface {
                name: it.interface_name,
                ip,
                prefix: bits(mask).count_ones(),
            })
        };
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Ok(Self { name, interfaces: nix::ifaddrs::getifaddrs()?.filter_map(interface).collect() })
    }

    /// Its name, without any character that delimits the fields of an invitation.
    pub fn name(&self) -> String {
        self.name.chars().filter(|it| it.is_ascii_alphanumeric() || "-._".contains(*it)).collect()
    }

    /// Where other ranks might reach this host: at least one address, and IPv4 first.
    pub fn addresses(&self, interface: Option<&str>, on_one_host: bool) -> Result<Vec<IpAddr>> {
        if let Some(name) = interface {
            return self.on_interface(name).context(|| format!("{INTERFACE}={name}"));
        }
        let addresses = self.select(|it| !on_one_host && !it.ip.is_loopback());
        Ok(if addresses.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { addresses })
    }

    /// The addresses of an interface, IPv4 first.
    pub fn on_interface(&self, name: &str) -> Result<Vec<IpAddr>> {
        let addresses = self.select(|it| it.name == name);
        let mut known: Vec<_> = self.interfaces.iter().map(|it| &*it.name).collect();
        known.sort_unstable();
        known.dedup();
        let host = &self.name;
        let known = known.join(", ");
        ensure!(!addresses.is_empty(), InvalidArgument, "those of {host} that are up are {known}");
        Ok(addresses)
    }

    fn select(&self, is_wanted: impl Fn(&&Interface) -> bool) -> Vec<IpAddr> {
        let family = |is_ipv4| {
            let wanted = self.interfaces.iter().filter(&is_wanted).map(|it| it.ip);
            wanted.filter(move |ip| ip.is_ipv4() == is_ipv4).take(MAX_ADDRESSES)
        };
        family(true).chain(family(false)).collect()
    }

    /// The error text for when `who`, on this host, has no route to any of rank 0's addresses.
    pub fn cannot_reach(&self, who: impl Display, root: &[IpAddr]) -> String {
        let list = |ips: &[IpAddr]| Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(", ");
        let ours = list(&self.addresses(None, false).unwrap_or_default());
        format!(
            "{who} at {ours} has no route to rank 0 at {}; the hosts need an address family \
             and a network in common",
            list(root)
        )
    }

    fn has(&self, ip: IpAddr) -> bool {
        self.interfaces.iter().any(|it| it.ip == ip)
    }

    fn shares_subnet(&self, ip: IpAddr) -> bool {
        let common = |it: &Interface| (bits(it.ip) ^ bits(ip)).leading_zeros();
        self.interfaces.iter().any(|it| it.ip.is_ipv4() == ip.is_ipv4() && common(it) >= it.prefix)
    }
}

/// A secret for a new job.
pub fn new_secret() -> io::Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub struct Invitation {
    secret: String,
    /// The address that rank 0 bound.
    listener: SocketAddr,
    addresses: Vec<IpAddr>,
    host: String,
}

impl Invitation {
    /// Creates an invitation with a new secret.
    pub fn new(host: &Host, addresses: Vec<IpAddr>, listener: SocketAddr) -> io::Result<Self> {
        Ok(Self { secret: new_secret()?, ..Self::of(listener, addresses, &host.name()) })
    }

    /// One with no secret, which only says where rank 0 is.
    pub fn of(listener: SocketAddr, addresses: Vec<IpAddr>, host: &str) -> Self {
        Self { secret: String::new(), listener, addresses, host: host.into() }
    }

    pub fn secret(&self) -> Secret {
        self.secret.as_str().into()
    }

    /// Encodes the invitation without spaces, `=` or `;`, which are PMI's delimiters.
    pub fn emit(&self) -> String {
        let addresses = self.addresses.iter().map(IpAddr::to_string);
        let fields = [self.secret.clone(), self.listener.to_string(), self.host.clone()];
        fields.into_iter().chain(addresses).collect::<Vec<_>>().join(",")
    }

    pub fn parse(text: &str) -> Result<Self> {
        let parsed = || {
            let mut fields = text.split(',');
            let secret = fields.next()?.into();
            let listener = fields.next()?.parse().ok()?;
            let host = fields.next()?.into();
            let addresses: Vec<_> = fields.map(|it| it.parse().ok()).collect::<Option<_>>()?;
            (!addresses.is_empty()).then_some(Self { secret, listener, addresses, host })
        };
        parsed().ok_or_else(|| error!(Internal, "what rank 0 says of its address is malformed"))
    }

    /// The address that rank 0 bound, whose IP may be unspecified.
    pub fn listener(&self) -> SocketAddr {
        self.listener
    }

    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether `host` is rank 0's own.
    pub fn is_from(&self, host: &Host) -> bool {
        self.addresses.iter().all(|&ip| host.has(ip))
    }

    /// The addresses at which `host` might reach rank 0, likeliest first. The `store` that brought
    /// the invitation is usually on rank 0's host.
    pub fn candidates(&self, host: &Host, store: Option<&str>) -> Vec<IpAddr> {
        if self.is_from(host) {
            return self.addresses.clone();
        }
        let resolve = |name: &str| {
            let all = name.to_socket_addrs().into_iter().flatten().map(|it| it.ip());
            Some(Vec::from_iter(all.filter(|ip| self.addresses.contains(ip))))
                .filter(|it| !it.is_empty())
        };
        let named = store.and_then(resolve).or_else(|| resolve(&format!("{}:0", self.host)));
        self.by_likelihood(host, &named.unwrap_or_default())
    }

    /// Sorts the addresses, best first: those that rank 0's host name resolves to (`named`), and
    /// then those in one of our subnets. An address that both hosts have, such as a container
    /// bridge's, is dropped.
    fn by_likelihood(&self, host: &Host, named: &[IpAddr]) -> Vec<IpAddr> {
        let mut addresses = self.addresses.clone();
        addresses.retain(|&ip| !host.has(ip));
        addresses.sort_by_key(|&ip| (!named.contains(&ip), !host.shares_subnet(ip)));
        addresses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(interfaces: &[(&str, &str, u32)]) -> Host {
        let interface = |&(name, ip, prefix): &(&str, &str, u32)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix,
        };
        Host { name: "head".into(), interfaces: interfaces.iter().map(interface).collect() }
    }

    fn head() -> Host {
        host(&[
            ("lo", "127.0.0.1", 8),
            ("docker0", "172.17.0.1", 16),
            ("eth0", "203.0.113.9", 24),
            ("eth0", "2001:db8::9", 64),
            ("ib0", "10.1.0.1", 16),
        ])
    }

    /// F13. The other host shares only some of the networks that rank 0's host is on.
    #[test]
    fn another_host_calls_by_name_or_else_by_subnet_and_never_at_its_own_address() {
        let head = head();
        let listener = "0.0.0.0:7".parse().unwrap();
        let sent = Invitation::new(&head, head.addresses(None, false).unwrap(), listener).unwrap();
        let invitation = Invitation::parse(&sent.emit()).unwrap();
        assert_eq!((invitation.listener(), &invitation.secret), (listener, &sent.secret));
        assert!(invitation.is_from(&head) && invitation.addresses.iter().any(IpAddr::is_ipv6));
        let node = host(&[("docker0", "172.17.0.1", 16), ("ib0", "10.1.7.7", 16)]);
        for (named, expected) in
            [("203.0.113.9", "203.0.113.9"), ("127.0.1.1", "10.1.0.1"), ("172.17.0.1", "10.1.0.1")]
        {
            assert_eq!(
                invitation.by_likelihood(&node, &[named.parse().unwrap()])[0].to_string(),
                expected
            );
        }
    }

    #[test]
    fn a_job_on_one_host_stays_on_loopback_unless_an_interface_is_named() {
        let shown = |name| head().addresses(name, true).map(|all| format!("{all:?}"));
        assert_eq!(
            [shown(None).unwrap(), shown(Some("ib0")).unwrap()],
            ["[127.0.0.1]", "[10.1.0.1]"]
        );
        assert!(shown(Some("ib1")).unwrap_err().to_string().ends_with("docker0, eth0, ib0, lo"));
    }
}

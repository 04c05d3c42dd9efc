//! The ports and the addresses at which a rank listens.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::names::PORTS;
use crate::{Context, Result, error};

/// The ports on which a rank may listen. By default the system picks any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    /// The first and the last.
    range: Option<(u16, u16)>,
    reserved: Option<u16>,
}

impl Ports {
    /// Parses a range, such as `50000-50099`.
    pub fn parse(text: &str) -> Result<Self> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match [first, last].map(|it| it.trim().parse::<u16>()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => {
                Ok(Self { range: Some((first, last)), reserved: None })
            }
            _ => Err(error!(InvalidArgument, "expected ports from 1 to 65535, as in 50000-50099")),
        }
    }

    /// Reads the range from the environment, without parsing the other settings.
    pub fn from_env() -> Result<Self> {
        match std::env::var(PORTS).unwrap_or_default().trim() {
            "" => Ok(Self::default()),
            text => Self::parse(text).context(|| format!("{PORTS}={text}")),
        }
    }

    /// Excludes a port that is reserved for another socket.
    #[must_use]
    pub fn without(self, port: u16) -> Self {
        Self { reserved: Some(port), ..self }
    }

    /// Whether `port` may be used.
    pub fn allow(&self, port: u16) -> bool {
        self.reserved != Some(port) && self.range.is_none_or(|it| (it.0..=it.1).contains(&port))
    }

    /// Calls `bind` with one port after another until it finds one free. Port 0 stands for any.
    pub fn bind<T>(&self, mut bind: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let Some((first, last)) = self.range else { return bind(0) };
        let count = usize::from(last - first) + 1;
        // Ranks that start together would otherwise all contend for the same ports.
        let start = RandomState::new().hash_one(()) as usize % count;
        let ports = (first..=last).cycle().skip(start).take(count);
        for port in ports.filter(|&port| self.allow(port)) {
            match bind(port) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
                outcome => return outcome,
            }
        }
        let why = format!(
            "every port of {PORTS}={first}-{last} is in use; widen it to three for each rank on a host"
        );
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, why))
    }

    /// What to do about a connection over `protocol` that was refused or got no answer.
    pub fn advice(&self, protocol: &str) -> String {
        match self.range {
            Some((first, last)) => format!(
                "check that no firewall blocks {protocol} ports {first}-{last} ({PORTS}) between the hosts"
            ),
            None => format!(
                "if a firewall is between the hosts, open a range of {protocol} ports and give it in {PORTS}"
            ),
        }
    }
}

/// A rank's IP addresses. Two ranks use IPv4 if both have it, and otherwise IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Its address, of either family.
    pub main: IpAddr,
    /// If `main` is IPv4, the address for peers that have only IPv6.
    pub ipv6: Option<Ipv6Addr>,
}

impl Addresses {
    /// The addresses, in order of preference.
    pub fn iter(&self) -> impl Iterator<Item = IpAddr> + use<> {
        std::iter::once(self.main).chain(self.ipv6.map(IpAddr::V6))
    }

    /// The address that a peer at `other` connects to, if the two share an address family.
    pub fn seen_from(&self, other: &Self) -> Option<IpAddr> {
        self.iter().find(|ours| other.iter().any(|theirs| theirs.is_ipv4() == ours.is_ipv4()))
    }
}

impl From<IpAddr> for Addresses {
    fn from(main: IpAddr) -> Self {
        Self { main, ipv6: None }
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.main)?;
        self.ipv6.map_or(Ok(()), |ip| write!(f, " and {ip}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind};

    #[test]
    fn each_port_of_a_range_is_tried_once_and_then_the_setting_is_named() {
        let mut tried = Vec::new();
        let outcome = Ports::parse("65532-65535").unwrap().without(65533).bind(|port| {
            tried.push(port);
            Err::<(), _>(io::ErrorKind::AddrInUse.into())
        });
        tried.sort_unstable();
        assert_eq!(tried, [65532, 65534, 65535]);
        let error = Error::from(outcome.unwrap_err());
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
        assert!(error.to_string().contains("TENSORLANE_PORTS=65532-65535"), "{error}");
    }
}

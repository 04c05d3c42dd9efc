//! What the two ends of a connection tell each other by way of the caller: first their ports, and
//! then the state of each rail.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::MAX_QUEUE_PAIRS;
use tensorlane_base::{Result, error};

use super::device::{MAX_READS_IN_FLIGHT, QpInfo, RECEIVES, RailEnd, RemoteKey};
use super::path::{MAX_PATHS, MAX_PORTS, Path};

/// The longest name of a port, and the longest reason for a rail's failure.
const MAX_NAME: usize = 80;
const MAX_REASON: usize = 4000;

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub proof: [u8; 32],
    /// The receives that it keeps posted for us, on whichever rail carries our frames.
    pub receives: usize,
    pub ports: Vec<PortAddress>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    pub name: String,
    pub paths: Vec<Path>,
    pub is_near: bool,
    pub queue_pairs: usize,
}

/// News of one attempt to set up a rail. The lower rank begins each, and numbers them.
#[derive(Debug, Serialize, Deserialize)]
pub struct RailSignal {
    /// The rail's place in the plan.
    pub rail: usize,
    pub attempt: u32,
    pub news: RailNews,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RailNews {
    /// The lower rank has made its queue pairs, and would like the other's at this address.
    Offer(Remote, Ipv6Addr),
    /// The higher rank has made its own, and connected them.
    Answer(Remote),
    /// The lower rank has connected too, and its probe has passed.
    Ready,
    /// So has the higher rank's.
    Works,
    /// The sender has destroyed its end. With no reason, the rail is sound but not needed.
    Down(Option<String>),
}

/// The other end of a rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    pub end: RailEnd,
    /// The key of its probe buffer, which we read to find out whether a queue pair works.
    pub probe_key: RemoteKey,
}

impl Address {
    pub fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("an address serialises")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let is_sound = |port: &PortAddress| {
            port.name.len() <= MAX_NAME
                && (1..=MAX_PATHS).contains(&port.paths.len())
                && (1..=MAX_QUEUE_PAIRS).contains(&port.queue_pairs)
        };
        postcard::from_bytes::<Self>(bytes)
            .ok()
            .filter(|it| RECEIVES.contains(&it.receives) && it.ports.len() <= MAX_PORTS)
            .filter(|it| it.ports.iter().all(is_sound))
            .ok_or_else(|| error!(Internal, "its address is malformed"))
    }
}

impl RailSignal {
    pub fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a signal serialises")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let is_sound = |signal: &Self| match &signal.news {
            RailNews::Offer(Remote { end, .. }, _) | RailNews::Answer(Remote { end, .. }) => {
                let is_numbered = |qp: &QpInfo| qp.qpn.max(qp.psn) < 1 << 24;
                matches!(end.limits.mtu, 256 | 512 | 1024 | 2048 | 4096)
                    && end.limits.max_message > 0
                    && (1..=MAX_READS_IN_FLIGHT).contains(&end.limits.reads)
                    && end.qps.iter().all(is_numbered)
            }
            RailNews::Ready | RailNews::Works => true,
            RailNews::Down(why) => why.as_ref().is_none_or(|why| why.len() <= MAX_REASON),
        };
        let signal = postcard::from_bytes(bytes).ok().filter(is_sound);
        signal.ok_or_else(|| error!(Internal, "its news of a rail is malformed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rc::device::Limits;
    use crate::rc::path::Fabric;

    const PATH: Path = Path { fabric: Fabric::RoceV2, gid: Ipv6Addr::LOCALHOST };

    #[test]
    fn an_address_with_an_impossible_number_is_refused() {
        let port =
            PortAddress { name: "a".into(), paths: vec![PATH], is_near: true, queue_pairs: 2 };
        let parses = |receives, ports| {
            Address::parse(&Address { proof: [0; 32], receives, ports }.emit()).is_ok()
        };
        assert!(parses(24, vec![port.clone(); MAX_PORTS]));
        assert!(!parses(24, vec![port.clone(); MAX_PORTS + 1]) && !parses(1, vec![port.clone()]));
        assert!(!parses(24, vec![PortAddress { queue_pairs: 0, ..port.clone() }]));
        assert!(!parses(24, vec![PortAddress { paths: Vec::new(), ..port }]));
    }

    #[test]
    fn a_rail_with_an_impossible_number_is_refused() {
        let parses = |spoil: fn(&mut RailEnd)| {
            let mut end = RailEnd {
                path: PATH,
                limits: Limits { mtu: 1024, max_message: 1, reads: 16 },
                qps: vec![QpInfo { qpn: 17, psn: 0xff_ffff, ece: None }],
            };
            spoil(&mut end);
            let news = RailNews::Answer(Remote { end, probe_key: RemoteKey::default() });
            RailSignal::parse(&RailSignal { rail: 0, attempt: 1, news }.emit()).is_ok()
        };
        assert!(parses(|_| ()));
        assert!(!parses(|end| end.limits.mtu = 1500));
        assert!(!parses(|end| end.limits.max_message = 0));
        assert!(!parses(|end| end.limits.reads = 0));
        assert!(!parses(|end| end.qps[0].qpn = 1 << 24));
    }
}

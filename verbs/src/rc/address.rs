//! The address that the two ends of a connection exchange.

use serde::{Deserialize, Serialize};
use tensorlane_base::{Result, error};

use super::device::{Limits, QpInfo, READ_DEPTH, RECEIVES, RemoteKey};
use super::path::{MAX_RAILS, Path};

/// All that a peer needs to connect to one queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpAddress {
    pub path: Path,
    pub limits: Limits,
    pub qp: QpInfo,
    /// The key of the probe buffer, which the peer reads to find out whether the queue pair works.
    pub probe_key: RemoteKey,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub proof: [u8; 32],
    pub qps: Vec<QpAddress>,
}

impl Address {
    pub fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("an address serialises")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let is_sound = |QpAddress { limits, qp, .. }: &QpAddress| {
            matches!(limits.mtu, 256 | 512 | 1024 | 2048 | 4096)
                && limits.max_message > 0
                && (1..=READ_DEPTH).contains(&limits.reads)
                && RECEIVES.contains(&limits.receives)
                && qp.qpn.max(qp.psn) < 1 << 24
        };
        postcard::from_bytes::<Self>(bytes)
            .ok()
            .filter(|it| it.qps.len() <= MAX_RAILS && it.qps.iter().all(is_sound))
            .ok_or_else(|| error!(Internal, "its address is malformed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rc::path::Fabric;

    #[test]
    fn an_address_with_an_impossible_number_is_refused() {
        let address = QpAddress {
            path: Path { fabric: Fabric::RoceV2, gid: "::ffff:10.0.0.1".parse().unwrap() },
            limits: Limits { mtu: 1024, max_message: 1, reads: 16, receives: 32 },
            qp: QpInfo { qpn: 17, psn: 0xff_ffff },
            probe_key: RemoteKey::default(),
        };
        let parses = |qps| Address::parse(&Address { proof: [0; 32], qps }.emit()).is_ok();
        assert!(parses(vec![address; MAX_RAILS]) && !parses(vec![address; MAX_RAILS + 1]));
        let spoilers: [fn(&mut QpAddress); 5] = [
            |address| address.limits.mtu = 1500,
            |address| address.limits.max_message = 0,
            |address| address.limits.reads = 0,
            |address| address.limits.receives = 1,
            |address| address.qp.qpn = 1 << 24,
        ];
        for spoil in spoilers {
            let mut spoilt = address;
            spoil(&mut spoilt);
            assert!(!parses(vec![address, spoilt]), "{spoilt:?}");
        }
    }
}

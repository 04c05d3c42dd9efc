//! Choosing one of libfabric's domains for a rank. Only [`nics`] looks at the machine.

use std::net::IpAddr;
use std::path::Path;
use std::{fmt, fs};

use tensorlane_base::settings::{RDMA_DEVICE, TRANSPORT};
use tensorlane_base::{Rank, Result, bail};

/// The providers of NICs that `verbs` cannot use, which are all that `auto` takes.
const AUTOMATIC: [&str; 2] = ["cxi", "efa"];
/// The providers of other NICs, best first.
const OTHER_HARDWARE: [&str; 4] = ["opx", "psm2", "verbs", "gni"];

/// The names of this host's Slingshot and EFA NICs. It does not load libfabric.
pub fn nics() -> Vec<String> {
    let devices = |class| fs::read_dir(Path::new("/sys/class").join(class)).into_iter().flatten();
    let is_efa = |device: &fs::DirEntry| {
        fs::read_link(device.path().join("device/driver")).is_ok_and(|it| it.ends_with("efa"))
    };
    let all = devices("cxi").flatten().chain(devices("infiniband").flatten().filter(is_efa));
    all.map(|device| device.file_name().to_string_lossy().into_owned()).collect()
}

/// A domain that libfabric offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// With any layers over it, as in `tcp;ofi_rxm`.
    pub provider: String,
    pub fabric: String,
    pub domain: String,
    /// Its address, if it goes by IP.
    pub ip: Option<IpAddr>,
}

impl Candidate {
    pub fn core_provider(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub fn is_hardware(&self) -> bool {
        AUTOMATIC.iter().chain(&OTHER_HARDWARE).any(|it| *it == self.core_provider())
    }

    /// The device's name in sysfs, to which `efa` adds the kind of endpoint.
    pub fn device(&self) -> &str {
        self.domain.strip_suffix("-rdm").unwrap_or(&self.domain)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "provider {} on {}", self.provider, self.device())?;
        self.ip.map_or(Ok(()), |ip| write!(f, " at {ip}"))
    }
}

/// What a rank would like.
#[derive(Clone, Default)]
pub struct Wishes {
    pub rank: Rank,
    /// The transport was asked for by name, so any provider will do.
    pub is_by_name: bool,
    /// Unless it is empty, only these will do.
    pub devices: Vec<String>,
    pub nearest: Vec<String>,
    /// Where its peers reach it.
    pub ip: Option<IpAddr>,
}

impl Wishes {
    /// The index of the candidate to use.
    pub fn choose(&self, candidates: &[Candidate]) -> Result<usize> {
        // That fabric carries only one packet in a message, and cannot read on every instance.
        let mut left =
            Vec::from_iter((0..).zip(candidates).filter(|it| it.1.fabric != "efa-direct"));
        left.retain(|(_, it)| self.is_by_name || AUTOMATIC.contains(&it.core_provider()));
        if left.is_empty() && self.is_by_name {
            bail!(
                FailedPrecondition,
                "libfabric has no provider with reliable datagrams and reads; compare FI_PROVIDER \
                 with `fi_info -t FI_EP_RDM -c FI_RMA`"
            );
        } else if left.is_empty() {
            bail!(
                FailedPrecondition,
                "libfabric offers neither cxi nor efa; check FI_PROVIDER and `fi_info`, load the \
                 site's own libfabric, or set {TRANSPORT}=ofi to take another provider"
            );
        }
        left.retain(|(_, it)| self.devices.is_empty() || is_among(it, &self.devices));
        let Some(best) = left.iter().map(|(_, it)| self.demerits(it)).min() else {
            let names = self.devices.join(", ");
            bail!(FailedPrecondition, "libfabric has no domain on {names}; correct {RDMA_DEVICE}");
        };
        left.retain(|(_, it)| self.demerits(it) == best);
        if left[0].1.ip.is_some() {
            return Ok(left[0].0);
        }
        // Any NIC of such a fabric reaches any other, so ranks that have several take turns.
        left.sort_by_key(|(_, it)| &it.domain);
        left.dedup_by_key(|(_, it)| &it.domain);
        Ok(left[self.rank % left.len()].0)
    }

    /// The weightiest comes first.
    fn demerits(&self, candidate: &Candidate) -> (usize, [bool; 6]) {
        let known = AUTOMATIC.iter().chain(&OTHER_HARDWARE).chain(&["tcp"]);
        let place = known.take_while(|it| **it != candidate.core_provider()).count();
        let wants_ipv6 = self.ip.is_some_and(|it| it.is_ipv6());
        let is_narrow = |ip: IpAddr| {
            ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
        };
        let faults = [
            candidate.provider.ends_with("ofi_rxd"),
            candidate.is_hardware() && !is_among(candidate, &self.nearest),
            // `verbs` also lists native InfiniBand addresses, which RoCE cannot use.
            candidate.ip.is_none(),
            candidate.ip != self.ip,
            candidate.ip.is_some_and(is_narrow),
            candidate.ip.is_some_and(|it| it.is_ipv6() != wants_ipv6),
        ];
        (place, faults)
    }
}

fn is_among(candidate: &Candidate, devices: &[String]) -> bool {
    devices.iter().any(|it| it == candidate.device())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a provider, a fabric, a domain and perhaps an address.
    fn choose(wishes: &Wishes, table: &str) -> Result<usize> {
        let candidate = |line: &str| {
            let words = Vec::from_iter(line.split_whitespace());
            Candidate {
                provider: words[0].into(),
                fabric: words[1].into(),
                domain: words[2].into(),
                ip: words.get(3).map(|it| it.parse().unwrap()),
            }
        };
        wishes.choose(&Vec::from_iter(table.lines().map(candidate)))
    }

    const ORDINARY: &str = "udp;ofi_rxd net eth0 10.0.0.1
        tcp;ofi_rxm net lo 127.0.0.1
        tcp;ofi_rxm net eth0 fe80::1
        tcp;ofi_rxm net eth0 10.0.0.1
        tcp;ofi_rxm net eth1 10.0.1.1";

    #[test]
    fn software_is_taken_only_by_name_and_at_the_ranks_address() {
        let error = choose(&Wishes::default(), ORDINARY).unwrap_err();
        assert!(error.to_string().contains("neither cxi nor efa"), "{error}");
        let at = |ip: &str| Wishes { is_by_name: true, ip: ip.parse().ok(), ..Wishes::default() };
        let chosen = ["127.0.0.1", "10.0.1.1", "none"].map(|ip| choose(&at(ip), ORDINARY));
        assert_eq!(chosen, [Ok(1), Ok(4), Ok(3)]);
        let with_nic = format!(
            "{ORDINARY}
            verbs;ofi_rxd ib mlx5_0-dgram
            verbs;ofi_rxm ib mlx5_0
            verbs;ofi_rxm ib mlx5_0 10.0.2.1"
        );
        assert_eq!(choose(&at("10.0.0.1"), &with_nic), Ok(7));
        assert!(choose(&Wishes::default(), &with_nic).is_err());
    }

    #[test]
    fn ranks_take_turns_at_their_nearest_nics_unless_one_is_named() {
        let table = "cxi cxi cxi0\ncxi cxi cxi1\ncxi cxi cxi2\ncxi cxi cxi1\ncxi cxi cxi2";
        let nearest = vec!["cxi2".into(), "cxi1".into()];
        let wishes = |rank| Wishes { rank, nearest: nearest.clone(), ..Wishes::default() };
        assert_eq!([0, 1, 2].map(|rank| choose(&wishes(rank), table)), [Ok(1), Ok(2), Ok(1)]);
        let named = |name: &str| Wishes { devices: vec![name.into()], ..wishes(1) };
        assert_eq!(choose(&named("cxi0"), table), Ok(0));
        assert!(choose(&named("cxi9"), table).unwrap_err().to_string().contains("on cxi9"));
    }

    #[test]
    fn an_efa_nic_goes_by_its_verbs_name_and_not_by_the_direct_fabric() {
        let table = "efa efa-direct rdmap1s0-rdm\nefa efa rdmap0s0-rdm\nefa efa rdmap1s0-rdm";
        let wishes = Wishes { nearest: vec!["rdmap1s0".into()], ..Wishes::default() };
        assert_eq!(choose(&wishes, table), Ok(2));
    }
}

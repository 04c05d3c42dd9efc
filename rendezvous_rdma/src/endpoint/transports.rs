//! Which providers a rank has.

use tensorlane_base::settings::{Addresses, SOFT_ROCE_FAULTS, SOFT_ROCE_PCAP, SoftRoce, TRANSPORT};
use tensorlane_base::{Context, Rank, Result, Settings, Transport, bail};
use tensorlane_transport::{Provider, Shm, Tcp, ofi};
use tensorlane_verbs::{ibv, roce};

/// What `auto` tries, in order.
const AUTOMATIC: [Transport; 4] =
    [Transport::Shm, Transport::Verbs, Transport::Ofi, Transport::Tcp];

/// Fails if `settings` name a transport or a device that cannot work on this host.
pub fn check(settings: &Settings) -> Result<()> {
    let named = &settings.rdma.devices;
    let (what, is_for_ofi) = match settings.transport {
        Some(Transport::Verbs) => ("transport", false),
        Some(Transport::Ofi) => ("transport", true),
        None if !named.is_empty() => {
            ("RDMA device", ofi::nics().iter().any(|it| named.contains(it)))
        }
        _ => return Ok(()),
    };
    let checked = match is_for_ofi {
        true => ofi::check(settings),
        false => ibv::Survey::take(settings).check(),
    };
    checked.context(|| format!("the {what} that was asked for cannot be used"))
}

/// Fails if a test or a capture was asked for and would silently not take place.
pub fn check_probes(settings: &Settings) -> Result<()> {
    let SoftRoce { faults, pcap } = &settings.soft_roce;
    match faults.map(|_| SOFT_ROCE_FAULTS).or(pcap.as_ref().map(|_| SOFT_ROCE_PCAP)) {
        Some(name) if settings.transport != Some(Transport::SoftRoce) => {
            bail!(InvalidArgument, "{name} needs that transport; set {TRANSPORT}=soft-roce")
        }
        _ => Ok(()),
    }
}

/// The providers of `rank`, which its peers reach at `ip`.
pub fn providers(rank: Rank, ip: Addresses, settings: &Settings) -> Result<Vec<Box<dyn Provider>>> {
    let provider = |transport: &Transport| -> Result<Box<dyn Provider>> {
        Ok(match transport {
            Transport::Shm => Box::new(Shm::new(rank, settings.max_read)?),
            Transport::Verbs => Box::new(ibv::provider(rank, settings)?),
            Transport::Ofi => ofi::provider(rank, ip, settings)?,
            Transport::Tcp => Box::new(Tcp::new(rank, ip, settings)?),
            Transport::SoftRoce => Box::new(roce::provider(rank, ip, settings)?),
            other => bail!(Unimplemented, "this build has no {other} transport"),
        })
    };
    // A host with no NIC for it has nothing to do with libfabric.
    let is_worth_trying = |it: &&Transport| **it != Transport::Ofi || !ofi::nics().is_empty();
    match &settings.transport {
        Some(transport) => Ok(vec![provider(transport)?]),
        None => AUTOMATIC.iter().filter(is_worth_trying).map(provider).collect(),
    }
}

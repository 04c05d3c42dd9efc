//! Which providers a rank has.

use tensorlane_base::settings::{Addresses, SOFT_ROCE_FAULTS, SOFT_ROCE_PCAP, SoftRoce, TRANSPORT};
use tensorlane_base::{Context, Rank, Result, Settings, Transport, bail};
use tensorlane_transport::{Provider, Shm, Tcp, ofi};
use tensorlane_verbs::{ibv, roce};

/// What `auto` tries, in order.
const AUTOMATIC: [Transport; 3] = [Transport::Shm, Transport::Verbs, Transport::Tcp];

/// Fails if `settings` name a transport or a device that cannot work on this host.
pub fn check(settings: &Settings) -> Result<()> {
    let what = match settings.transport {
        Some(Transport::Verbs) => "transport",
        Some(Transport::Ofi) => {
            let checked = ofi::survey(settings).map(drop);
            return checked.context(|| "the transport that was asked for cannot be used");
        }
        None if !settings.rdma.devices.is_empty() => "RDMA device",
        _ => return Ok(()),
    };
    let survey = ibv::Survey::take(settings);
    survey.check().context(|| format!("the {what} that was asked for cannot be used"))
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
    let transports = settings.transport.as_ref().map_or(&AUTOMATIC[..], std::slice::from_ref);
    transports.iter().map(provider).collect()
}

//! The provider on libfabric, for fabrics that have no reliable connections in verbs: Slingshot and EFA.
//!
//! A rank has one reliable datagram endpoint for all its peers. A message is a numbered frame, which
//! is kept until the peer acknowledges it, and a read is as many `fi_read`s as it takes.
//!
//! libfabric cannot end one peer's traffic. So to cancel reads, to revoke a peer, or to be rid of what
//! has broken a wire, the rank replaces its whole endpoint, in a task. Its other wires pause, move
//! to the new endpoint and go on, and their callers see nothing of it.
//!
//! | Files | Job |
//! |---|---|
//! | `rdm`, `wires`, `wire`, `route`, `shared`, `alarms` | The provider, and the life of a wire |
//! | `frame`, `stream`, `reads`, `watchdog`, `select` | Formats and rules, with no libfabric and no clock |
//! | `port`, `registry` | Generations of the endpoint, and the regions that outlive them |
//! | `endpoint`, `queue`, `events`, `buffers`, `domain`, `info`, `library`, `abi`, `sockets` | libfabric's objects |

mod abi;
mod alarms;
mod buffers;
mod domain;
mod endpoint;
mod events;
mod frame;
mod info;
mod library;
mod port;
mod queue;
mod rdm;
mod reads;
mod registry;
mod route;
mod select;
mod shared;
mod sockets;
mod stream;
#[cfg(test)]
mod tests;
mod watchdog;
mod wire;
mod wires;

use std::sync::Arc;

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Result, Settings, Transport, ensure};

use self::endpoint::LAST_CLOSE;
use self::port::Choice;
use self::rdm::Rdm;
use self::registry::Registry;
use self::select::Wishes;
pub use self::select::nics;
use crate::Provider;

/// Fails if libfabric offers nothing that `settings` allow. Unless the transport is asked for by name,
/// it loads libfabric only on a host that has [`nics`].
pub fn check(settings: &Settings) -> Result<()> {
    choose(settings).map(drop)
}

/// Describes the fabric that would be used, or says why there is none. It is [`check`], and then opens a
/// trial endpoint.
pub fn survey(settings: &Settings) -> Result<Vec<String>> {
    let choice = choose(settings)?;
    let registry = Arc::new(Registry::default());
    let endpoint = choice.open(1, &registry)?;
    let naps = "it has no wait object, so a rank that sleeps polls it every millisecond";
    let naps = endpoint.wait_fd().is_none().then(|| naps.to_owned());
    endpoint.close(&registry, LAST_CLOSE)?;
    Ok(std::iter::once(choice.describe()).chain(naps).collect())
}

/// The `ofi` provider of `rank`, which its peers reach at `addresses`. Unless the transport is asked
/// for by name, it takes only one of [`nics`], and loads libfabric when it first needs to.
pub fn provider(
    rank: Rank,
    addresses: Addresses,
    settings: &Settings,
) -> Result<Box<dyn Provider>> {
    let wishes = Wishes { ip: Some(addresses.main), ..wishes(rank, settings) };
    // Its capabilities depend on whether the choice is a NIC.
    let choice = wishes.is_by_name.then(|| Choice::make(&wishes)).transpose()?;
    Ok(Box::new(Rdm::new(wishes, choice, settings)?))
}

fn choose(settings: &Settings) -> Result<Choice> {
    let wishes = wishes(settings.job.as_ref().map_or(0, |job| job.rank), settings);
    let is_wanted = wishes.is_by_name || !nics().is_empty();
    ensure!(is_wanted, FailedPrecondition, "there is no Slingshot or EFA NIC");
    Choice::make(&wishes)
}

fn wishes(rank: Rank, settings: &Settings) -> Wishes {
    Wishes {
        rank,
        is_by_name: settings.transport == Some(Transport::Ofi),
        devices: settings.rdma.devices.clone(),
        nearest: settings.rdma.nearest.clone(),
        ip: None,
    }
}

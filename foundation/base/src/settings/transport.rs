//! The transports that a user can choose.

use std::fmt::{self, Display};

use crate::{Result, bail};

/// A way of moving bytes between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, within one host.
    Shm,
    /// InfiniBand or RoCE, through libibverbs.
    Verbs,
    /// TCP.
    Tcp,
    /// RoCEv2 in user space.
    SoftRoce,
    /// Slingshot, EFA or any other fabric, through libfabric.
    Ofi,
}

impl Transport {
    /// The name used in settings, flags and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::SoftRoce => "soft-roce",
            Self::Ofi => "ofi",
        }
    }
}

impl Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a transport's name, or `auto`, which gives `None`.
pub fn parse_transport(text: &str) -> Result<Option<Transport>> {
    let all =
        [Transport::Shm, Transport::Verbs, Transport::Ofi, Transport::Tcp, Transport::SoftRoce];
    match all.into_iter().find(|transport| text.eq_ignore_ascii_case(transport.name())) {
        None if !text.eq_ignore_ascii_case("auto") => {
            bail!(InvalidArgument, "expected auto, {}", all.map(Transport::name).join(", "))
        }
        found => Ok(found),
    }
}

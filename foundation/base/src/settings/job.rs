//! Which job a process is to join, and how its ranks find each other.

use std::fmt::{self, Debug};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::network::Addresses;
use crate::{Error, Rank, Result};

/// The secret that admits a process to a job. It cannot be printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret's bytes, for use as an authentication key.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The job to join, and this process's rank in it.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks, unless the launcher must be asked for it.
    pub size: Option<usize>,
    /// How the ranks find each other.
    pub meeting: Meeting,
    /// The address at which `tensorlane launch` is told which rank failed first.
    pub launcher: Option<String>,
    /// The error to report if the job turns out to have one rank, although variables set inside its
    /// launcher indicate several.
    pub not_alone: Option<Error>,
}

impl Job {
    /// A job that was not started by `tensorlane launch`.
    pub fn new(rank: Rank, size: Option<usize>, meeting: Meeting) -> Self {
        Self { rank, size, meeting, launcher: None, not_alone: None }
    }

    /// Whether the job comes from PyTorch: its store, torchrun, or its environment variables.
    pub fn is_pytorchs(&self) -> bool {
        let Meeting::Launched { exchange, .. } = &self.meeting else { return false };
        matches!(exchange, Exchange::TcpStore { .. } | Exchange::Relay(_))
    }
}

/// How a rank learns where rank 0 listens, and the job's secret.
#[derive(Clone, Debug)]
pub enum Meeting {
    /// The user or the launcher supplies both.
    Given {
        /// Rank 0's `host:port`.
        address: String,
        /// The job's secret.
        secret: Secret,
    },
    /// Rank 0 chooses both, and publishes them through the launcher.
    Launched {
        /// The launcher's channel for publishing them.
        exchange: Exchange,
        /// Whether the launcher says that all ranks are on one host.
        on_one_host: bool,
    },
    /// The ranks are in another world already, and use that to tell each other.
    Duplicate(Duplicate),
    /// The program passes them on with a collective of its own, such as MPI's.
    Supplied,
    /// A launcher's variables are set, but are not enough to join its job. The error is deferred
    /// until a call needs that job, since the program may supply its own store.
    Impossible(Error),
}

/// How the ranks of one world form another, on the same networks.
#[derive(Clone)]
pub struct Duplicate {
    /// Where this rank listens.
    pub addresses: Addresses,
    /// Where it reaches rank 0, in the order in which to try them.
    pub roots: Vec<IpAddr>,
    /// How rank 0's port and the secret get to the others.
    pub broadcast: Broadcast,
}

/// Rank 0 gives it some text, which every rank gets.
pub type Broadcast = Arc<dyn Fn(Option<String>) -> Result<String> + Send + Sync>;

impl Debug for Duplicate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Duplicate").field("roots", &self.roots).finish_non_exhaustive()
    }
}

/// The out-of-band channel through which rank 0 reaches the others before they are connected.
#[derive(Clone, Debug, PartialEq)]
pub enum Exchange {
    /// A Unix socket, for ranks on one host. The string is unique to the job.
    Local(String),
    /// The PMIx library.
    Pmix {
        /// A string that is unique to the job.
        job: String,
        /// Whether the server lets a process connect again once it has finalised.
        reconnects: bool,
    },
    /// PMI-1.
    Pmi(PmiServer),
    /// A file on a shared file system, with a name that is unique to the job.
    File(PathBuf),
    /// PyTorch's `TCPStore`, which rank 0 serves if nothing else does.
    TcpStore {
        /// Its `host:port`.
        address: String,
        /// Whether torchrun's agent serves it.
        is_agents: bool,
    },
    /// A key-value store that the program supplies.
    Relay(Relay),
}

/// How to reach a launcher's PMI-1 server.
#[derive(Clone, Debug, PartialEq)]
pub enum PmiServer {
    /// On an inherited socket.
    Descriptor(i32),
    /// At a TCP port, where each rank must identify itself.
    Port {
        /// The `host:port`.
        address: String,
        /// This rank.
        id: Rank,
        /// The number of ranks on this host, or 0 if that is unknown.
        local_size: usize,
    },
}

/// A key-value store that every rank can reach, modelled on `torch.distributed.Store`.
pub trait Store {
    /// Adds to a counter that starts at 0, and returns the sum.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;
    /// Sets a key, replacing any earlier value.
    fn set(&self, key: &str, value: &str) -> Result<()>;
    /// The value of a key that has been set.
    fn get(&self, key: &str) -> Result<String>;
}

/// A key-value store that the program supplies.
#[derive(Clone)]
pub struct Relay {
    /// The store.
    pub store: Arc<dyn Store + Send + Sync>,
    /// Its `host:port`, if it has one.
    pub address: Option<String>,
    /// Whether the store, the rank and the size are those that PyTorch's variables give.
    pub is_launchers: bool,
}

impl Store for Relay {
    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.store.add(key, amount)
    }

    fn set(&self, key: &str, value: &str) -> Result<()> {
        self.store.set(key, value)
    }

    fn get(&self, key: &str) -> Result<String> {
        self.store.get(key)
    }
}

impl Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Relay").field(&self.address).finish()
    }
}

impl PartialEq for Relay {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.store, &other.store)
    }
}

/// `host:port`, with an IPv6 address in brackets.
pub fn host_and_port(host: &str, port: u16) -> String {
    match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}

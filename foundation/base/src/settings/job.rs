//! Which job a process is to join, and how its ranks find each other.

use std::fmt::{self, Debug};
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Error, Rank, Result};

/// The secret that admits a process to a job. It cannot be printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret's bytes, to key a proof with.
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

/// Which job to join, and as whom.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks, unless the launcher must be asked for it.
    pub size: Option<usize>,
    /// How the ranks find each other.
    pub meeting: Meeting,
    /// Where `tensorlane launch` hears which rank failed first.
    pub launcher: Option<String>,
    /// The error if the job has only one rank, though something inside its launcher has started several.
    pub not_alone: Option<Error>,
}

impl Job {
    /// One that `tensorlane launch` has not started.
    pub fn new(rank: Rank, size: Option<usize>, meeting: Meeting) -> Self {
        Self { rank, size, meeting, launcher: None, not_alone: None }
    }

    /// Whether PyTorch, its launcher or its variables describe it.
    pub fn is_pytorchs(&self) -> bool {
        let Meeting::Launched { exchange, .. } = &self.meeting else { return false };
        matches!(exchange, Exchange::TcpStore { .. } | Exchange::Relay(_))
    }
}

/// How a rank learns where rank 0 listens, and the job's secret.
#[derive(Clone, Debug)]
pub enum Meeting {
    /// It has been told.
    Given {
        /// Rank 0's `host:port`.
        address: String,
        /// The job's secret.
        secret: Secret,
    },
    /// Rank 0 chooses both, and tells the others by what their launcher offers.
    Launched {
        /// What it offers.
        exchange: Exchange,
        /// Whether it says that all ranks are on one host.
        on_one_host: bool,
    },
    /// There are signs of a launcher, but no way to join its job. The error waits for a call that
    /// needs that job, since a program may bring its own way to meet.
    Impossible(Error),
}

/// A way for rank 0 to tell the others something before they are connected.
#[derive(Clone, Debug, PartialEq)]
pub enum Exchange {
    /// A Unix socket, for ranks on one host. The text is the job's own.
    Local(String),
    /// The PMIx library.
    Pmix {
        /// What tells the job from any other.
        job: String,
        /// Whether the server lets a process connect again once it has finalised.
        reconnects: bool,
    },
    /// PMI-1.
    Pmi(PmiServer),
    /// A file that every host sees, which no other job would name.
    File(PathBuf),
    /// PyTorch's `TCPStore`, or rank 0 in its place.
    TcpStore {
        /// Its `host:port`.
        address: String,
        /// Whether torchrun's agent serves it.
        is_agents: bool,
    },
    /// A store that the program brings.
    Relay(Relay),
}

/// Where a launcher answers PMI-1.
#[derive(Clone, Debug, PartialEq)]
pub enum PmiServer {
    /// On an inherited socket.
    Descriptor(i32),
    /// At a port, where a rank says which it is.
    Port {
        /// The `host:port`.
        address: String,
        /// This rank.
        id: Rank,
        /// The number of ranks on this host, or 0 if that is unknown.
        local_size: usize,
    },
}

/// A key-value store that every rank reaches, with the calls of PyTorch's.
pub trait Store {
    /// Adds to a counter that starts at 0, and gives the sum.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;
    /// Gives a key a value, in place of any that it had.
    fn set(&self, key: &str, value: &str) -> Result<()>;
    /// The value of a key that has one.
    fn get(&self, key: &str) -> Result<String>;
}

/// A program's own store.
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

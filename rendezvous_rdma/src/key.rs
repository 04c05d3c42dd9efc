//! What a send and a receive must share in order to meet.

use std::fmt;
use std::hash::{Hash, Hasher};

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Result, ensure, error};

/// The most bytes in a name.
pub const MAX_NAME: usize = 1024;

/// One run of a graph: the rank that issued it, and that rank's count of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepId(pub(crate) u64);

impl StepId {
    const COUNT_BITS: u32 = 47;
    /// An issuer has two series of steps, which are retired apart. This bit marks that of calls.
    const CALL: u64 = 1 << Self::COUNT_BITS;

    /// The first step of `issuer`.
    pub(crate) fn first(issuer: Rank) -> Self {
        Self((issuer as u64) << (Self::COUNT_BITS + 1))
    }

    /// The first step of its series.
    pub(crate) fn series(self) -> Self {
        Self(self.0 & !(Self::CALL - 1))
    }

    /// The step with the same count in the issuer's series of eager calls. Thousands of those may
    /// be open, and the orders of other steps need not list them.
    #[must_use]
    pub fn of_call(self) -> Self {
        Self(self.0 | Self::CALL)
    }

    /// The channel of the group with this hash. Groups borrow rank 1's unused range of eager-call
    /// ids, which is never retired. Those that have an attached process borrow rank 2's.
    pub(crate) fn of_group(hash: u64, has_attached: bool) -> Self {
        let lender = 1 + usize::from(has_attached);
        Self(Self::first(lender).0 | hash >> (u64::BITS - Self::COUNT_BITS)).of_call()
    }

    /// Whether attached processes may take part in it.
    pub(crate) fn is_open_to_attached(self) -> bool {
        self.series() == Self::of_group(0, true)
    }

    /// The same issuer's next step.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// Keeps apart the names of different users of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// The library's `send` and `recv`.
    User,
    /// Between the master and workers.
    Control,
    /// The edges of one step.
    Step(StepId),
    /// The answer to one lookup of a published tensor.
    Publish(u64),
    /// The answer to one staging request, for a tensor in a GPU's memory.
    Staging(u64),
}

/// Tensors sent under one key arrive in order. A connection belongs to one incarnation of its
/// peer, so the key need not name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    /// The other rank: the destination of a send, or the source of a receive.
    pub peer: Rank,
    /// The channel.
    pub channel: Channel,
    /// The name within the channel.
    pub name: &'a str,
}

impl<'a> Key<'a> {
    /// The peer of a wildcard receive, until it has matched.
    pub(crate) const ANY_PEER: Rank = Rank::MAX;

    /// On the user's channel.
    #[inline]
    pub fn user(peer: Rank, name: &'a str) -> Self {
        Self { peer, channel: Channel::User, name }
    }
}

/// The error of every call on a world that has begun to close.
pub fn closed() -> Error {
    error!(FailedPrecondition, "this rank has closed its world")
}

/// Refuses a name that would not fit a message.
#[inline]
pub fn check_name(name: &str) -> Result<()> {
    let len = name.len();
    ensure!(len <= MAX_NAME, InvalidArgument, "a name has {len} bytes; the most is {MAX_NAME}");
    Ok(())
}

/// How errors speak of a receive under this key.
impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if let Channel::Publish(_) = self.channel { "fetching" } else { "receiving" };
        match self.peer {
            Self::ANY_PEER => write!(f, "{verb} '{:.80}' from any rank", self.name),
            peer => write!(f, "{verb} '{:.80}' from rank {peer}", self.name),
        }
    }
}

/// A [`Key`] that can be kept. Short names take no allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedKey {
    peer: Rank,
    channel: Channel,
    name: CompactString,
}

impl OwnedKey {
    #[inline]
    pub fn get(&self) -> Key<'_> {
        Key { peer: self.peer, channel: self.channel, name: &self.name }
    }
}

impl From<&Key<'_>> for OwnedKey {
    #[inline]
    fn from(key: &Key<'_>) -> Self {
        Self { peer: key.peer, channel: key.channel, name: key.name.into() }
    }
}

impl Hash for OwnedKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.get().hash(state);
    }
}

impl hashbrown::Equivalent<OwnedKey> for Key<'_> {
    #[inline]
    fn equivalent(&self, key: &OwnedKey) -> bool {
        *self == key.get()
    }
}

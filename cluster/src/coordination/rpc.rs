//! The messages that coordinators exchange.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Report, Result, error, list_ranks};

use super::relays::ReadDigest;

/// A rank's own number for one of its calls.
pub type CallId = u64;
/// Who is to get a reply.
pub type Caller = (Rank, CallId);
/// Replies that are ready to be sent.
pub type Replies = Vec<(Caller, Result<Vec<u8>>)>;

/// A remote procedure call. Rank 0 serves them, unless the variant says that any rank does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rpc {
    /// Enters a barrier.
    Barrier {
        /// How many restarts of ranks the caller has accepted.
        restarts: u64,
        /// How many barriers it has passed since the last of those.
        number: u64,
    },
    /// Stores a value under one of the caller's keys.
    Set(String, Vec<u8>),
    /// Waits for the value that a rank stores under a key.
    Get(Rank, String),
    /// Joins a group's rendezvous.
    Enrol(Enrolment),
    /// Lists the ranks that are known to have gone. Any rank serves this.
    WhoHasGone,
    /// Any rank serves this, and fails if it has begun to close.
    Ping,
    /// Describes the callee's devices. Any rank serves this.
    Devices,
    /// The caller has begun to close, and will make no more calls. There is no reply.
    Leaving,
    /// Reports a long wait. Any rank serves this, and replies if the wait is part of a deadlock.
    Stalled(Stall),
    /// Offers to pass on what the caller is about to read, under an id, and lists the last others that have.
    /// Any rank serves this.
    Enlist(ReadDigest, u64),
    /// Takes that offer back. There is no reply.
    Unlist(ReadDigest, u64),
}

/// One member's entry in a group whose members know only its key and its size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    /// Names the group.
    pub key: i64,
    /// The number of members.
    pub size: usize,
    /// Members are ordered by this.
    pub place: usize,
}

/// The ranks whose programs must act before a wait can end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blockers {
    /// Every one of these.
    All(Vec<Rank>),
    /// Any one of these.
    Any(Vec<Rank>),
    /// All that have not entered the barrier.
    Barrier,
}

/// A long wait.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub(super) what: String,
    pub(super) blockers: Blockers,
}

impl Stall {
    /// `what` completes the sentence "rank 3 is".
    pub fn new(what: impl Display, blockers: Blockers) -> Self {
        Self { what: what.to_string(), blockers }
    }
}

/// What one coordinator sends another.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Starts a call.
    Call(CallId, Rpc),
    /// Takes a call back. If it was still waiting, the reply says for whom.
    Cancel(CallId, Rpc),
    /// Ends a call.
    Reply(CallId, Result<Vec<u8>, Report>),
    /// The job is about to be aborted, for this reason. It is a call, with an empty reply.
    AbortWarning(CallId, Report),
    /// The job is aborted, for the reason given in the warning.
    Abort,
}

/// The error for what depends on a rank that has closed its world.
pub fn left(rank: Rank) -> Error {
    error!(Unavailable, "rank {rank} has left the job").caused_by(rank)
}

/// The reply to a call that was cancelled while it waited for these ranks.
pub fn timed_out(absent: Vec<Rank>) -> Error {
    let error = error!(DeadlineExceeded, "timed out waiting for {}", list_ranks(&absent));
    absent.into_iter().fold(error, Error::caused_by)
}

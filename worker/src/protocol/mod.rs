//! The messages between the master and its workers. They travel as byte tensors, over the same
//! providers as any other tensor. A step takes one small message each way.

mod probe;

use compact_str::{CompactString, format_compact};
use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, Report, Result, Wait, error};
use tensorlane_rendezvous_rdma::{Channel, Endpoint, Key, StepId};
use tensorlane_tensor::{Tensor, raw};

pub use self::probe::{Arrival, Probe, ProbeReport, SampleReady, Tap, Timing, clock};

/// The rank that hosts the master.
pub const MASTER: Rank = 0;

/// Names a registered partition.
pub type ProgramId = u64;

/// Names a session.
pub type SessionId = u64;

/// What a worker needs to know about a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionInfo {
    /// The session's id.
    pub session: SessionId,
    /// Whether the session's variables and queues are private to it.
    pub is_isolated: bool,
    /// The name of the worker's job, and so of its default container.
    pub job: String,
    /// The position of the worker's device among all devices, sorted by name.
    pub device_index: usize,
}

/// A new step id. Any earlier step that is not listed as open can be retired.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewStep {
    /// The new step.
    pub step: StepId,
    /// The earlier steps that are still open, in order.
    pub open: Vec<StepId>,
}

/// A message from the master, sent under the name [`REQUESTS`]. The worker answers one that opens a
/// step under [`done_key`], or by aborting the step.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Compile a partition.
    Register {
        /// The step to reply in.
        new_step: NewStep,
        /// The id to register the partition under.
        program: ProgramId,
        /// The session that the partition belongs to.
        session_info: SessionInfo,
        /// The incarnation of the device that the partition was planned for.
        incarnation: u64,
        /// Each node's slack, which sets its priority.
        slack: Vec<u64>,
        /// A binary GraphDef.
        #[serde(serialize_with = "as_bytes")]
        graph: &'a [u8],
    },
    /// Run a step, concurrently with any others. If it is probed, the reply is a [`ProbeReport`].
    Run {
        /// The step to run.
        new_step: NewStep,
        /// The partition to run.
        program: ProgramId,
        /// What to collect about the step, if anything.
        probe: Option<Box<Probe>>,
    },
    /// Run a partition of an eager call, and keep its results.
    Call(#[serde(borrow)] Call<'a>),
    /// Send a result once it is computed. If its call failed, abort the transfer's step with that
    /// error.
    SendResult(HandleId, ArgumentTransfer),
    /// Free these results, once earlier requests have used them.
    Drop(Vec<HandleId>),
    /// Retire the eager calls before this id, except those listed as open.
    Retire(NewStep),
    /// Reply with the time on [`clock`].
    Clock(NewStep),
    /// Free a partition.
    Release(ProgramId),
    /// Free a session's state and partitions.
    Close(SessionId),
    /// Clear the shared variables and queues in these containers.
    Reset(Vec<String>),
    /// A worker has restarted, and later requests mean its replacement. That is told too.
    Accept {
        /// The worker's rank.
        rank: Rank,
        /// How often the collective groups have been reset, which the replacement cannot know.
        resets: u64,
    },
    /// Return from `serve`.
    Stop,
}

/// Identifies a result of an eager call: the call's step, and an index among its partition's
/// results.
pub type HandleId = (StepId, usize);

/// A worker's part in an eager call. The reply is a [`CallOutcome`] under [`outcome_key`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Call<'a> {
    /// The call's step.
    pub step: StepId,
    /// The partition to run.
    pub program: ProgramId,
    /// The step to reply in.
    pub reply_step: StepId,
    /// One for each of the partition's arguments.
    pub sources: Vec<Source>,
    /// The ranks that run the call's other partitions.
    pub others: Vec<Rank>,
    /// The file and line of the call site.
    #[serde(borrow)]
    pub origin: (&'a str, u32),
}

/// Where a partition gets an argument.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    /// It is a result that this worker holds.
    Held(HandleId),
    /// The given rank sends it, as an [`ArgumentTransfer`].
    From(Rank),
}

/// Identifies the transfer of an argument to a call, or of a result to the caller.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ArgumentTransfer {
    /// The rank at the other end.
    pub peer: Rank,
    /// The step of the call or the fetch.
    pub step: StepId,
    /// The argument's index among all the call's arguments.
    pub place: usize,
}

impl ArgumentTransfer {
    /// The rendezvous name of the argument with this index.
    pub(crate) fn name(place: usize) -> CompactString {
        format_compact!("a{place}")
    }

    /// Calls `operation` with the rendezvous key for sending or receiving the value.
    pub fn with_key<T>(&self, operation: impl FnOnce(Key<'_>) -> T) -> T {
        let name = &Self::name(self.place);
        operation(Key { peer: self.peer, channel: Channel::Step(self.step), name })
    }
}

/// How a partition of a call ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallOutcome {
    /// The call's step.
    pub step: StepId,
    /// The shape of each result, or the error. Resources and variants count as scalars.
    pub shapes: Result<Vec<Vec<usize>>, Report>,
}

/// Serializes a byte slice in one copy. By default serde writes it byte by byte.
pub(crate) fn as_bytes<S: serde::Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

/// The rendezvous name of the master's requests.
pub const REQUESTS: &str = "orders";

/// The key of messages between the master and a worker outside any step.
pub fn control_key(peer: Rank, name: &str) -> Key<'_> {
    Key { peer, channel: Channel::Control, name }
}

/// The key under which a worker says that it has finished `step`.
pub fn done_key(peer: Rank, step: StepId) -> Key<'static> {
    Key { peer, channel: Channel::Step(step), name: "done" }
}

/// The key of a worker's [`CallOutcome`]s. `reply_step` is a step that is never retired.
pub fn outcome_key(peer: Rank, reply_step: StepId) -> Key<'static> {
    Key { peer, channel: Channel::Step(reply_step), name: "outcome" }
}

/// Sends a message.
pub fn send(endpoint: &Endpoint, key: Key<'_>, message: &impl Serialize) -> Result<()> {
    let bytes = postcard::to_stdvec(message).expect("our messages serialise");
    endpoint.send(key, &raw::from_slice(endpoint, &[bytes.len()], &bytes)?, Wait::FOREVER)
}

/// Reads a message that came from `peer`.
pub fn parse<'a, T: Deserialize<'a>>(peer: Rank, message: &'a Tensor) -> Result<T> {
    postcard::from_bytes(message.as_slice()?)
        .map_err(|_| error!(Internal, "rank {peer} sent a malformed message").caused_by(peer))
}

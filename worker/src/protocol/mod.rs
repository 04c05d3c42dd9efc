//! What a master and its workers say to each other. It travels as tensors of bytes, by the same
//! providers as any other, and a step takes one small message each way.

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

/// A worker's place in a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionInfo {
    /// Which session.
    pub session: SessionId,
    /// Whether its variables and queues are its own.
    pub is_isolated: bool,
    /// The name of the worker's job, and so of its default container.
    pub job: String,
    /// The worker's place among all devices, in the order of their names.
    pub device_index: usize,
}

/// A step, with the earlier ones that are not over, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewStep {
    /// The new step.
    pub step: StepId,
    /// The others.
    pub open: Vec<StepId>,
}

/// From the master, under [`REQUESTS`]. One that opens a step is answered under [`done_key`], or by
/// aborting the step.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Compile a partition.
    Register {
        /// What to answer under.
        new_step: NewStep,
        /// What to call it.
        program: ProgramId,
        /// The session that it is of.
        session_info: SessionInfo,
        /// That of the device for which it was planned.
        incarnation: u64,
        /// By node.
        slack: Vec<u64>,
        /// A binary GraphDef.
        #[serde(serialize_with = "as_bytes")]
        graph: &'a [u8],
    },
    /// Run a step, beside any others. The answer is its [`ProbeReport`], if it is probed.
    Run {
        /// Which step.
        new_step: NewStep,
        /// Which partition.
        program: ProgramId,
        /// What to look for.
        probe: Option<Box<Probe>>,
    },
    /// Run a partition of an eager call, and keep its results.
    Call(#[serde(borrow)] Call<'a>),
    /// Send a result, once it is there, or else abort the step with its error.
    SendResult(HandleId, ArgumentTransfer),
    /// Forget these results, once what was ordered before has had them.
    Drop(Vec<HandleId>),
    /// Calls before this one are over, but for those that are open.
    Retire(NewStep),
    /// Answer with the time by [`clock`].
    Clock(NewStep),
    /// Forget a partition.
    Release(ProgramId),
    /// Forget a session and its partitions.
    Close(SessionId),
    /// Forget the shared state in these containers.
    Reset(Vec<String>),
    /// There will be no more.
    Stop,
}

/// Names a result of an eager call: the call, and its place among its partition's results.
pub type HandleId = (StepId, usize);

/// A worker's part in an eager call. It is answered with an [`CallOutcome`] under [`outcome_key`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Call<'a> {
    /// Which call.
    pub step: StepId,
    /// Which partition.
    pub program: ProgramId,
    /// What to answer under.
    pub reply_step: StepId,
    /// One for each of the partition's arguments.
    pub sources: Vec<Source>,
    /// The ranks that run its other partitions.
    pub others: Vec<Rank>,
    /// The file and the line in which the program made the call.
    #[serde(borrow)]
    pub origin: (&'a str, u32),
}

/// Where a partition gets an argument.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    /// The worker has it.
    Held(HandleId),
    /// This rank sends it, as a [`ArgumentTransfer`].
    From(Rank),
}

/// An argument on its way to a call, or a result on its way to the caller.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ArgumentTransfer {
    /// The other end.
    pub peer: Rank,
    /// The call.
    pub step: StepId,
    /// Its place among all the call's arguments.
    pub place: usize,
}

impl ArgumentTransfer {
    /// The name of the argument in this place.
    pub(crate) fn name(place: usize) -> CompactString {
        format_compact!("a{place}")
    }

    /// Has `operation` send or receive it.
    pub fn with_key<T>(&self, operation: impl FnOnce(Key<'_>) -> T) -> T {
        let name = &Self::name(self.place);
        operation(Key { peer: self.peer, channel: Channel::Step(self.step), name })
    }
}

/// How a partition of a call ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallOutcome {
    /// Which call.
    pub step: StepId,
    /// The shape of each result. State and variants count as scalars.
    pub shapes: Result<Vec<Vec<usize>>, Report>,
}

/// All at once, where serde would go byte by byte.
pub(crate) fn as_bytes<S: serde::Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

/// The name under which orders travel.
pub const REQUESTS: &str = "orders";

/// The key of messages between the master and a worker outside any step.
pub fn control_key(peer: Rank, name: &str) -> Key<'_> {
    Key { peer, channel: Channel::Control, name }
}

/// The key under which a worker says that it has finished `step`.
pub fn done_key(peer: Rank, step: StepId) -> Key<'static> {
    Key { peer, channel: Channel::Step(step), name: "done" }
}

/// The key under which a worker's [`CallOutcome`]s travel. `reply_step` is a call that never ends.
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

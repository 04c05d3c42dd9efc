//! The messages for tracing and debugging a step.

use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;
use tensorlane_debugger::DebugOp;
use tensorlane_rendezvous_rdma::{Channel, Key, StepId};

/// What to collect from one partition in one step. The bytes received on each edge are always
/// collected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    /// Whether to time each node.
    pub trace: bool,
    /// Whether to fail the step at the first NaN or infinity that a node outputs.
    pub check_numerics: bool,
    /// The watched outputs, sorted by node.
    pub taps: Vec<Tap>,
}

/// A watched output. The worker sends a [`SampleReady`] each time it is computed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tap {
    /// The node's index in its partition.
    pub node: usize,
    /// The output's index.
    pub slot: usize,
    /// The debug op to apply to the tensor.
    pub op: DebugOp,
    /// Whether the worker must ask the master before sending each sample.
    pub is_gated: bool,
}

/// From a worker: the index of a tap whose output has been computed.
///
/// If the tap is gated, the master replies with a bool, and false skips the sample. Otherwise the
/// tensor follows, and the master replies again once its sinks have it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SampleReady(pub usize);

impl SampleReady {
    /// The key of this message, and of the tensor that follows it.
    pub fn key(peer: Rank, step: StepId) -> Key<'static> {
        Key { peer, channel: Channel::Step(step), name: "seen" }
    }

    /// The key of the master's answers.
    pub fn answer_key(peer: Rank, step: StepId) -> Key<'static> {
        Key { peer, channel: Channel::Step(step), name: "noted" }
    }
}

/// What a probe found on one worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbeReport {
    /// One for each edge that delivered something.
    pub arrivals: Vec<Arrival>,
    /// The node executions, in the order they ended.
    pub timings: Vec<Timing>,
    /// How many node executions were not recorded, because the limit was reached.
    pub untimed: u64,
}

/// What a partition received along an edge.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrival {
    /// The edge's index in the plan.
    pub edge: usize,
    /// The total over all loop iterations; 0 for a control edge.
    pub bytes: usize,
    /// The name of the transport that carried it.
    pub transport: String,
}

/// One execution of a node. Times are from [`clock`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    /// The node's index in its partition.
    pub node: usize,
    /// For a send or a receive, the iteration numbers of the enclosing loops.
    pub path: String,
    /// A number for the thread that started it.
    pub thread: u32,
    /// When a thread first picked it up. A costly node then waits for a pool thread.
    pub ready: u64,
    /// When it started.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// For each output that is a tensor: its slot, its dtype's code, its shape and its bytes.
    pub outputs: Vec<(usize, i32, Vec<usize>, usize)>,
}

/// Nanoseconds on this host's monotonic clock.
pub fn clock() -> u64 {
    // Use libc, because rustix's vDSO call crashes under valgrind.
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now().expect("Linux has that clock");
    std::time::Duration::from(now).as_nanos() as u64
}

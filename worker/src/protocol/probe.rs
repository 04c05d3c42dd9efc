//! What the master asks a step to look for, and what it is told.

use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;
use tensorlane_debugger::DebugOp;
use tensorlane_rendezvous_rdma::{Channel, Key, StepId};

/// What to look for in one partition of one step, beyond its arrivals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    /// Whether to time each node.
    pub trace: bool,
    /// Whether the first NaN or infinity that a node gives fails the step.
    pub check_numerics: bool,
    /// In the order of their nodes.
    pub taps: Vec<Tap>,
}

/// An output whose [`SampleReady`]s the master wants.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tap {
    /// The node's index in its partition.
    pub node: usize,
    /// Which of its outputs.
    pub slot: usize,
    /// What to make of it.
    pub op: DebugOp,
    /// Whether the master must be asked first if it is wanted just now.
    pub is_gated: bool,
}

/// From a worker: the index of a tap whose output is there.
///
/// If the tap is gated the master answers with a bool, and false ends the matter. Then the tensor
/// follows, and the master answers again once its sinks have it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SampleReady(pub usize);

impl SampleReady {
    /// The key of it and its tensor.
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
    /// One for each edge along which something came.
    pub arrivals: Vec<Arrival>,
    /// In the order of their ends.
    pub timings: Vec<Timing>,
    /// How many runs of nodes there was no room for.
    pub untimed: u64,
}

/// What a partition received along an edge.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrival {
    /// The edge's index in the plan.
    pub edge: usize,
    /// Its size, in all iterations together; 0 for a control edge.
    pub bytes: usize,
    /// The name of the transport that carried it.
    pub transport: String,
}

/// One run of a node. Times are by [`clock`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    /// Its index in its partition.
    pub node: usize,
    /// For a send or a receive, the iterations of the loops around it.
    pub path: String,
    /// A number for the thread that started it.
    pub thread: u32,
    /// When a thread first took it up. A costly one then waits for another.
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
    // Through libc: rustix's own way to the clock crashes under valgrind.
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now().expect("Linux has that clock");
    std::time::Duration::from(now).as_nanos() as u64
}

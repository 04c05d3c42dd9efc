//! What a caller can ask to see of a step, and what it gets back.

use tensorlane_debugger::{Trace, Watch};
use tensorlane_graph::Edge;

/// What to collect from a step. The traffic on each edge between ranks is always collected.
#[derive(Clone, Default)]
pub struct Inspect {
    /// Whether to time its nodes and transfers.
    pub trace: bool,
    /// Whether to fail the step at the first NaN or infinity that a node outputs.
    pub check_numerics: bool,
    /// The tensors to show to sinks.
    pub watches: Vec<Watch>,
    /// The client's step number, which is passed to the sinks.
    pub global_step: Option<i64>,
}

/// The traffic on one edge between ranks, in one step.
#[derive(Clone, Debug)]
pub struct Crossing {
    /// The tensor's name, and the two ranks.
    pub edge: Edge,
    /// The total over all loop iterations; 0 for a control edge.
    pub bytes: usize,
    /// The name of the transport.
    pub transport: String,
}

/// What was collected from a step.
#[derive(Default)]
pub struct Inspection {
    /// The edges that carried something, in the plan's order.
    pub crossings: Vec<Crossing>,
    /// The timings, if [`Inspect::trace`] was set.
    pub trace: Option<Trace>,
}

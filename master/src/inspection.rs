//! What a caller can ask to see of a step, and what it gets back.

use tensorlane_debugger::{Trace, Watch};
use tensorlane_graph::Edge;

/// What to find out about a step, beyond its crossings.
#[derive(Clone, Default)]
pub struct Inspect {
    /// Whether to time its nodes and transfers.
    pub trace: bool,
    /// Whether it fails at the first NaN or infinity that a node gives.
    pub check_numerics: bool,
    /// The tensors to show to sinks.
    pub watches: Vec<Watch>,
    /// What the client counts the step as, for them.
    pub global_step: Option<i64>,
}

/// What crossed one edge in a step.
#[derive(Clone, Debug)]
pub struct Crossing {
    /// What it was, and between which ranks.
    pub edge: Edge,
    /// Its size, in all iterations together; 0 for a control edge.
    pub bytes: usize,
    /// The name of the transport.
    pub transport: String,
}

/// What was found out.
#[derive(Default)]
pub struct Inspection {
    /// In the order of the plan's edges.
    pub crossings: Vec<Crossing>,
    /// If it was asked for.
    pub trace: Option<Trace>,
}

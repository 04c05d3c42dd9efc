//! When each node of a step ran, and each tensor crossed.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tensorlane_base::Transport;
use tensorlane_tensor::DType;

/// The timings of one step on all its ranks. Each is the time since [`start`](Self::start).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trace {
    /// When the step began.
    pub start: SystemTime,
    /// Each run of a node, by its start. They include the sends and receives that planning adds.
    pub nodes: Vec<NodeTiming>,
    /// By their arrival.
    pub transfers: Vec<TransferTiming>,
    /// The most by which a rank's times can be off. It is zero if all share rank 0's clock.
    pub clock_error: Duration,
    /// How many runs of nodes are left out, being past a worker's limit.
    pub omitted_nodes: u64,
}

/// One run of a node.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NodeTiming {
    /// The node's name.
    pub name: Arc<str>,
    /// Its op.
    pub op: Arc<str>,
    /// The whole name of its device.
    pub device: Arc<str>,
    /// That device's rank.
    pub rank: usize,
    /// A number for the thread that started it.
    pub thread: u32,
    /// When a thread first took it up. A costly node then waits for a thread of the pool.
    pub ready: Duration,
    /// When it started.
    pub start: Duration,
    /// When it had its outputs or, on a GPU, had queued its work.
    pub end: Duration,
    /// Those of its outputs that are tensors.
    pub outputs: Vec<OutputInfo>,
}

/// A tensor that a node gave.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputInfo {
    /// Which of the node's outputs.
    pub slot: usize,
    /// Its dtype.
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: usize,
}

/// One crossing between ranks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TransferTiming {
    /// What crossed: `node:slot`, or `^node` for the news that a node has run.
    pub name: String,
    /// Its size, if it is a tensor.
    pub bytes: usize,
    /// What carried it, if the receiver recorded that.
    pub transport: Option<Transport>,
    /// The index of its send among the trace's nodes.
    pub send: usize,
    /// That of its receive, which lasts from when it is posted until the tensor is there.
    pub receive: usize,
    /// How long the receiver waited.
    pub waited: Duration,
}

impl OutputInfo {
    #[doc(hidden)]
    pub fn new(slot: usize, dtype: DType, shape: Vec<usize>, bytes: usize) -> Self {
        Self { slot, dtype, shape, bytes }
    }
}

impl Trace {
    #[doc(hidden)]
    pub fn new(start: SystemTime) -> Self {
        let (nodes, transfers, clock_error, omitted_nodes) = Default::default();
        Self { start, nodes, transfers, clock_error, omitted_nodes }
    }
}

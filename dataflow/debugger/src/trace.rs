//! When each node of a step ran, and when each tensor was transferred.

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
    /// Each run of a node, in order of start time, including the sends and receives that planning
    /// adds.
    pub nodes: Vec<NodeTiming>,
    /// The transfers, in order of arrival.
    pub transfers: Vec<TransferTiming>,
    /// The bound on clock skew between ranks. It is zero if all share rank 0's clock.
    pub clock_error: Duration,
    /// How many runs of nodes were dropped because a worker's trace was full.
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
    /// The full name of its device.
    pub device: Arc<str>,
    /// That device's rank.
    pub rank: usize,
    /// A number for the thread that started it.
    pub thread: u32,
    /// When it was first scheduled. An expensive node then waits for a thread of the pool.
    pub ready: Duration,
    /// When it started.
    pub start: Duration,
    /// When its outputs were ready or, on a GPU, when its work had been queued.
    pub end: Duration,
    /// Its outputs, leaving out any that are not tensors.
    pub outputs: Vec<OutputInfo>,
}

/// One output tensor of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputInfo {
    /// Which of the node's outputs.
    pub slot: usize,
    /// Its dtype.
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its size in bytes.
    pub bytes: usize,
}

/// One transfer between ranks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TransferTiming {
    /// What was sent: `node:slot`, or `^node` for a control edge.
    pub name: String,
    /// The tensor's size, or 0 for a control edge.
    pub bytes: usize,
    /// The transport, if the receiver recorded it.
    pub transport: Option<Transport>,
    /// The index of its send among the trace's nodes.
    pub send: usize,
    /// The index of its receive, which lasts from being posted until the tensor arrives.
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
        Self {
            start,
            nodes: Vec::new(),
            transfers: Vec::new(),
            clock_error: Duration::ZERO,
            omitted_nodes: 0,
        }
    }
}

//! Where the results of watches go.

use std::sync::Arc;
use std::time::SystemTime;

use tensorlane_base::{Result, Wait, catching, contain};
use tensorlane_formats::proto::GraphDef;
use tensorlane_tensor::Tensor;

use crate::DebugOp;

/// The result of a debug op on one output, in one run of its node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The node's name.
    pub node: String,
    /// Which of its outputs.
    pub slot: usize,
    /// The debug op that was applied.
    pub op: DebugOp,
    /// The full name of the CPU device of the rank that ran the node.
    pub device: String,
    /// When the master received it, which is after it received the samples of the node's inputs.
    pub time: SystemTime,
    /// The result of `op`.
    pub tensor: Tensor,
}

impl Sample {
    #[doc(hidden)]
    pub fn new(
        (node, slot, op): (&str, usize, DebugOp),
        device: String,
        time: SystemTime,
        tensor: Tensor,
    ) -> Self {
        Self { node: node.into(), slot, op, device, time, tensor }
    }
}

/// The description of a step that a sink gets before its samples.
pub struct Run {
    /// How many steps were watched before it.
    pub index: u64,
    /// The client's `global_step`, or -1.
    pub global_step: i64,
    /// The names of its feeds, its fetches and its targets.
    pub names: [Vec<String>; 3],
    /// Each device's name and partition graph, with a node added for each debug op.
    pub graphs: Vec<(String, GraphDef)>,
}

/// A destination for samples. Its methods may block, but must honour their [`Wait`].
pub trait Sink: Send + Sync {
    /// Its name in error messages.
    fn title(&self) -> String;

    /// Opens the stream for one step's samples.
    fn open(self: Arc<Self>, run: &Run, has_gates: bool, wait: Wait<'_>)
    -> Result<Box<dyn Stream>>;
}

/// Receives one step's samples for a sink.
pub trait Stream {
    /// Whether a gated watch of this node, slot and op is switched on.
    fn wants(&mut self, _watch: (&str, usize, DebugOp), _wait: Wait<'_>) -> Result<bool> {
        Ok(true)
    }

    /// Takes a sample. The nodes that consume the watched output wait until this returns.
    fn write(&mut self, sample: &Sample, wait: Wait<'_>) -> Result<()>;

    /// Waits until every sample has been delivered.
    fn finish(&mut self, _wait: Wait<'_>) -> Result<()> {
        Ok(())
    }
}

/// A sink that calls a function with each sample.
pub struct Callback<F>(Option<F>);

impl<F> Callback<F> {
    /// A panic in `take` fails the step. A panic in its destructor is printed and otherwise
    /// ignored.
    pub fn new(take: F) -> Self {
        Self(Some(take))
    }
}

/// This may run on an executor thread, which must survive a panic in the destructor.
impl<F> Drop for Callback<F> {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}

impl<F: Fn(&Sample) -> Result<()> + Send + Sync + 'static> Sink for Callback<F> {
    fn title(&self) -> String {
        "a callback".into()
    }

    fn open(self: Arc<Self>, _: &Run, _: bool, _: Wait<'_>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self))
    }
}

impl<F: Fn(&Sample) -> Result<()>> Stream for Arc<Callback<F>> {
    fn write(&mut self, sample: &Sample, _: Wait<'_>) -> Result<()> {
        catching("the callback", || self.0.as_ref().map_or(Ok(()), |take| take(sample)))
    }
}

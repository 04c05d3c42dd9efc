//! Where the results of watches go.

use std::sync::Arc;
use std::time::SystemTime;

use tensorlane_base::{Result, Wait, catching, contain};
use tensorlane_formats::proto::GraphDef;
use tensorlane_tensor::Tensor;

use crate::DebugOp;

/// What a watch made of one output, in one run of its node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The node's name.
    pub node: String,
    /// Which of its outputs.
    pub slot: usize,
    /// What was made of it.
    pub op: DebugOp,
    /// The whole name of the CPU device of the rank that ran the node.
    pub device: String,
    /// When the master had it. That is after it had those of the node's inputs.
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

/// A step, as a sink is told of it.
pub struct Run {
    /// How many steps were watched before it.
    pub index: u64,
    /// What the client counts it as, or -1.
    pub global_step: i64,
    /// The names of its feeds, its fetches and its targets.
    pub names: [Vec<String>; 3],
    /// Each device's name and nodes, with one for each debug op.
    pub graphs: Vec<(String, GraphDef)>,
}

/// A place for samples. Its calls are made on a thread that may block, but must heed their waits.
pub trait Sink: Send + Sync {
    /// How errors name it.
    fn title(&self) -> String;

    /// Starts a step's samples.
    fn open(self: Arc<Self>, run: &Run, has_gates: bool, wait: Wait<'_>)
    -> Result<Box<dyn Stream>>;
}

/// A sink's share of one step.
pub trait Stream {
    /// Whether a gated watch of this node, slot and op is switched on.
    fn wants(&mut self, _watch: (&str, usize, DebugOp), _wait: Wait<'_>) -> Result<bool> {
        Ok(true)
    }

    /// Takes a sample. Its node's readers wait meanwhile.
    fn write(&mut self, sample: &Sample, wait: Wait<'_>) -> Result<()>;

    /// Waits until the samples are where they belong.
    fn finish(&mut self, _wait: Wait<'_>) -> Result<()> {
        Ok(())
    }
}

/// The sink that is a function.
pub struct Callback<F>(Option<F>);

impl<F> Callback<F> {
    /// A panic in `take` fails the step. One in its drop is printed, as any is, and goes no further.
    pub fn new(take: F) -> Self {
        Self(Some(take))
    }
}

/// The last reference may be that of a step's thread.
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

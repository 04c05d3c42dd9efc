//! One node, and the types of its inputs and outputs.

use std::fmt;
use std::ops::Range;

use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_formats::proto::{NodeDef, dtype_from_proto};
use tensorlane_tensor::{DType, DeviceName};

use crate::attrs::{Attrs, TypeCode};
use crate::ops;
use crate::ops::signature::{Arg, TypeRun};

/// A node's index in [`Graph::nodes`](crate::Graph::nodes).
pub type NodeId = usize;

/// One of a node's output tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    /// The node.
    pub node: NodeId,
    /// Which of its outputs.
    pub slot: usize,
}

/// A node's role in control flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs when all its inputs are ready, and is dead if any input is dead.
    Plain,
    /// It passes its input to one output, and the others are dead.
    Switch,
    /// It passes on the first input that is not dead.
    Merge,
    /// It passes its input into a loop.
    Enter,
    /// It passes its input out of a loop.
    Exit,
    /// It passes its input to a `Merge` in the loop's next iteration.
    Next,
}

/// One use of an op.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Its name, unique in the graph.
    pub name: String,
    /// The name of its op, which may be unknown to us.
    pub op: String,
    /// Its requested device or, in a partition, its assigned device.
    pub device: DeviceName,
    /// The tensors that it reads.
    pub inputs: Vec<Output>,
    /// Other nodes that must finish before it starts.
    pub controls: Vec<NodeId>,
    /// Its attributes.
    pub attrs: Attrs,
    /// `None` if the op is unknown.
    pub(crate) types: Option<Types>,
}

/// An op's signature with one node's attributes filled in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Types {
    pub inputs: Ports,
    pub outputs: Ports,
}

/// The dtypes of a node's inputs or outputs. They are run-length encoded, so that a huge count in
/// an attribute costs no memory.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ports(Box<[TypeRun]>);

impl Ports {
    fn resolve(args: &[Arg], attrs: &Attrs) -> Result<Self> {
        let mut runs = Vec::with_capacity(args.len());
        args.iter().try_for_each(|arg| arg.resolve(attrs, &mut runs))?;
        Ok(Self(runs.into()))
    }

    pub fn count(&self) -> usize {
        self.0.iter().fold(0, |count, run| count.saturating_add(run.count))
    }

    fn run(&self, mut index: usize) -> Option<&TypeRun> {
        for run in &self.0 {
            match index.checked_sub(run.count) {
                Some(rest) => index = rest,
                None => return Some(run),
            }
        }
        None
    }
}

impl Node {
    /// The node of a definition, without its edges.
    pub(crate) fn from_def(NodeDef { name, op, device, attr, .. }: NodeDef) -> Result<Self> {
        let valid = !name.is_empty() && !name.starts_with('^') && !name.contains(':');
        ensure!(valid, InvalidArgument, "'{name}' is not a valid name for a node ({op})");
        ensure!(!op.is_empty(), InvalidArgument, "node '{name}' has no op");
        let new = |device| Self::new(name.clone(), op.clone(), device, Attrs::from_def(attr));
        device.parse().and_then(new).context(|| format!("node '{name}' ({op})"))
    }

    /// A node with no edges yet. Fails if it lacks an attribute that its signature needs.
    pub(crate) fn new(name: String, op: String, device: DeviceName, attrs: Attrs) -> Result<Self> {
        let types = match ops::find(&op) {
            Some(signature) => Some(Types {
                inputs: Ports::resolve(signature.inputs, &attrs)?,
                outputs: Ports::resolve(signature.outputs, &attrs)?,
            }),
            None => None,
        };
        Ok(Self { name, op, device, inputs: Vec::new(), controls: Vec::new(), attrs, types })
    }

    /// The number of outputs, or 0 if the op is unknown. A partition has no unknown ops.
    pub fn output_count(&self) -> usize {
        self.types.as_ref().map_or(0, |types| types.outputs.count())
    }

    /// The dtype of an output. Fails if the node declares none, or an unsupported one.
    pub fn output_dtype(&self, slot: usize) -> Result<DType> {
        supported(self.output_code(slot))
    }

    /// The dtype of an input. Fails if the node declares none, or an unsupported one.
    pub fn input_dtype(&self, index: usize) -> Result<DType> {
        supported(self.input_code(index))
    }

    /// The type of an output, which may be a handle or a variant, if the node declares one.
    pub fn output_code(&self, slot: usize) -> Option<TypeCode> {
        self.types.as_ref()?.outputs.run(slot)?.dtype
    }

    /// The type of an input, which may be a handle or a variant, if the node declares one.
    pub fn input_code(&self, index: usize) -> Option<TypeCode> {
        self.types.as_ref()?.inputs.run(index)?.dtype
    }

    /// Whether an input is a reference or a handle, and so cannot come from another device.
    pub fn input_is_state(&self, index: usize) -> bool {
        let run = self.types.as_ref().and_then(|types| types.inputs.run(index));
        run.is_some_and(|run| run.is_ref || run.dtype == Some(TypeCode::RESOURCE))
    }

    /// Whether an output is a reference variable.
    pub fn output_is_ref(&self, slot: usize) -> bool {
        self.types.as_ref().and_then(|types| types.outputs.run(slot)).is_some_and(|run| run.is_ref)
    }

    /// The slots of the output argument `name`, by which a function's nodes refer to them.
    pub(crate) fn slots(&self, name: &str) -> Result<Range<usize>> {
        // An unknown op is reported later, with all the others.
        let Some(outputs) = ops::find(&self.op).map(|it| it.outputs) else { return Ok(0..1) };
        let at = outputs.iter().position(|arg| matches!(arg, Arg::Named(it, _) if *it == name));
        let at = at.or((outputs.len() == 1).then_some(0));
        let at = at.ok_or_else(|| error!(InvalidArgument, "{self} has no output '{name}'"))?;
        let count = |args| Ports::resolve(args, &self.attrs).map(|it| it.count());
        Ok(count(&outputs[..at])?..count(&outputs[..=at])?)
    }

    /// Its role in control flow.
    pub fn role(&self) -> Role {
        match self.op.strip_prefix("Ref").unwrap_or(&self.op) {
            "Switch" | ops::SWITCH_N => Role::Switch,
            "Merge" => Role::Merge,
            "Enter" => Role::Enter,
            "Exit" => Role::Exit,
            "NextIteration" => Role::Next,
            _ => Role::Plain,
        }
    }

    /// Whether it is a variable or a queue, whose state outlives a step.
    pub(crate) fn is_persistent(&self) -> bool {
        matches!(&*self.op, "FIFOQueueV2" | "VarHandleOp" | "Variable" | "VariableV2")
    }

    /// Fails if the node is known to have no such output.
    pub(crate) fn check_slot(&self, slot: usize) -> Result<()> {
        match self.types.as_ref().map(|types| types.outputs.count()) {
            Some(0) => Err(error!(InvalidArgument, "{self} has no outputs")),
            Some(count) if slot >= count => Err(error!(
                InvalidArgument,
                "{self} has no output {slot}; its last is {}",
                count - 1
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_placeholder(&self) -> bool {
        matches!(&*self.op, ops::PLACEHOLDER | ops::PLACEHOLDER_WITH_DEFAULT)
    }
}

fn supported(code: Option<TypeCode>) -> Result<DType> {
    dtype_from_proto(code.ok_or_else(|| error!(InvalidArgument, "no dtype is declared"))?.0)
}

/// Names the node for an error message, as in `node 'dense/bias' (BiasAdd)`.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node '{}' ({})", self.name, self.op)
    }
}

//! A graph's apparent inputs and outputs, for users who do not know its node names.

use std::fmt;

use tensorlane_tensor::{DType, DeviceName};

use crate::{Graph, Node, PartialShape, ops};

/// A placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphInput {
    /// The node's name.
    pub name: String,
    /// Its dtype, or `None` if that is unsupported.
    pub dtype: Option<DType>,
    /// The shapes that it takes.
    pub shape: PartialShape,
    /// Its requested device.
    pub device: DeviceName,
    /// Whether it has a default, and so need not be fed.
    pub optional: bool,
}

/// A node with no outgoing data or control edges.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphOutput {
    /// The node's name.
    pub name: String,
    /// Its op.
    pub op: String,
    /// The dtype of its first output, if it has one that we know.
    pub dtype: Option<DType>,
    /// Its requested device.
    pub device: DeviceName,
}

impl Graph {
    /// The placeholders, in the graph's order.
    pub fn inputs(&self) -> Vec<GraphInput> {
        self.nodes().iter().filter(|node| node.is_placeholder()).map(GraphInput::of).collect()
    }

    /// The nodes that nothing consumes, in the graph's order.
    pub fn outputs(&self) -> Vec<GraphOutput> {
        let mut used = vec![false; self.nodes().len()];
        for node in self.nodes() {
            node.inputs.iter().for_each(|input| used[input.node] = true);
            node.controls.iter().for_each(|&control| used[control] = true);
        }
        let unused = self.nodes().iter().enumerate().filter(|&(id, _)| !used[id]);
        let describe = |(_, node): (_, &Node)| GraphOutput {
            name: node.name.clone(),
            op: node.op.clone(),
            dtype: node.output_dtype(0).ok(),
            device: node.device.clone(),
        };
        unused.map(describe).collect()
    }
}

impl GraphInput {
    pub(crate) fn of(placeholder: &Node) -> Self {
        Self {
            name: placeholder.name.clone(),
            dtype: placeholder.output_dtype(0).ok(),
            shape: placeholder.attrs.get("shape").unwrap_or_default(),
            device: placeholder.device.clone(),
            optional: placeholder.op == ops::PLACEHOLDER_WITH_DEFAULT,
        }
    }
}

/// As `'pixels' (float32[?, 64])`.
impl fmt::Display for GraphInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}' ({}{})", self.name, self.dtype.map_or("", DType::name), self.shape)
    }
}

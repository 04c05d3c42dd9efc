//! The state of the lowering pass, and the helpers that add nodes to its graph.

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DeviceName;

use crate::{Attrs, Graph, Node, NodeId, Output, Role, TypeCode};

/// The most nodes that functions may add to a plan.
pub const MAX_ADDED: usize = 1 << 20;

/// The control-flow context of a node that is to be replaced.
#[derive(Clone, Default)]
pub struct Scope {
    /// A node that is alive exactly when this one is. Nodes with no inputs take it as a control
    /// input, which puts them in the right loop and branch.
    pub pivot: Option<NodeId>,
    /// Whether the node is below one of the user's own switches. Only its inputs then tell whether
    /// it is alive.
    pub is_switched: bool,
    /// The enclosing functions, outermost first.
    pub callers: Vec<String>,
}

/// The replacement of one node.
pub struct Outcome {
    pub outputs: Vec<Typed>,
    /// The nodes that must run for their side effects.
    pub effects: Vec<NodeId>,
}

pub type Typed = (Output, TypeCode);

pub struct Lowerer {
    pub graph: Graph,
    pub moved: HashMap<Output, Output>,
    pub waiting: Vec<(NodeId, Scope)>,
    pub most_nodes: usize,
    pub fed: Vec<Output>,
    /// The possible targets of a `RemoteCall`. If there are none, it is inlined as a local call.
    pub devices: Vec<DeviceName>,
}

/// The kinds of op that lowering replaces.
#[derive(Clone, Copy)]
pub enum Construct {
    Call,
    /// `If` or `Case`.
    Conditional,
    While,
    IdentityN,
    RemoteCall,
}

impl Construct {
    pub fn of(op: &str) -> Option<Self> {
        Some(match op {
            "PartitionedCall" | "StatefulPartitionedCall" => Self::Call,
            "If" | "StatelessIf" | "Case" | "StatelessCase" => Self::Conditional,
            "While" | "StatelessWhile" => Self::While,
            "IdentityN" => Self::IdentityN,
            "RemoteCall" => Self::RemoteCall,
            _ => return None,
        })
    }
}

pub fn is_replaced(graph: &Graph, node: &Node) -> bool {
    Construct::of(&node.op).is_some()
        || (node.types.is_none() && graph.functions.contains_key(&node.op))
}

pub fn is_switch(node: &Node) -> bool {
    matches!(node.role(), Role::Switch | Role::Enter)
}

impl Lowerer {
    pub fn push(&mut self, mut node: Node) -> Result<NodeId> {
        let has_room = self.graph.nodes().len() < self.most_nodes;
        ensure!(has_room, ResourceExhausted, "the functions come to more than {MAX_ADDED} nodes");
        node.name = self.graph.free_name(node.name);
        self.graph.try_push(node)
    }

    /// Adds a generated node, with no requested device.
    pub fn add<'a>(
        &mut self,
        name: String,
        op: &str,
        attrs: impl IntoIterator<Item = (&'a str, Value)>,
        inputs: &[Output],
        controls: &[NodeId],
    ) -> Result<NodeId> {
        let node = Node::new(name, op.into(), DeviceName::default(), Attrs::from_values(attrs))?;
        self.push(Node { inputs: inputs.into(), controls: controls.into(), ..node })
    }

    /// Adds a node that passes on its one input.
    pub fn pass(
        &mut self,
        name: String,
        op: &str,
        (input, code): Typed,
        controls: &[NodeId],
    ) -> Result<Typed> {
        let node = self.add(name, op, [("T", Value::Type(code.0))], &[input], controls)?;
        Ok((Output { node, slot: 0 }, code))
    }

    pub fn identity(&mut self, name: String, input: Typed, controls: &[NodeId]) -> Result<Typed> {
        self.pass(name, "Identity", input, controls)
    }

    pub fn identities(
        &mut self,
        name: &str,
        inputs: &[Typed],
        controls: &[NodeId],
    ) -> Result<Vec<Typed>> {
        let one = |(at, &input)| self.identity(format!("{name}_{at}"), input, controls);
        inputs.iter().enumerate().map(one).collect()
    }

    /// Delays a node's inputs until its control inputs have run, and makes them all dead if the
    /// node is. Returns the gated inputs, and the scope for the node's replacement.
    pub fn gate_inputs(
        &mut self,
        node: &Node,
        mut inputs: Vec<Typed>,
        scope: Scope,
    ) -> Result<(Vec<Typed>, Scope)> {
        let name = &node.name;
        let mut controls = node.controls.clone();
        if scope.is_switched {
            // A control edge from a `Switch` is alive on both branches, so depend on an `Identity`
            // of its output.
            inputs = self.identities(&format!("{name}/given"), &inputs, &[])?;
            controls.extend(inputs.iter().map(|(input, _)| input.node));
        }
        if controls.is_empty() {
            return Ok((inputs, scope));
        }
        controls.extend(scope.pivot.filter(|_| !scope.is_switched));
        let start = self.add(format!("{name}/start"), "NoOp", [], &[], &controls)?;
        let inputs = self.identities(&format!("{name}/input"), &inputs, &[start])?;
        Ok((inputs, Scope { pivot: Some(start), is_switched: false, ..scope }))
    }
}

//! Replacing calls by their functions' nodes, and `If`, `Case` and `While` by switches and merges,
//! so that a function can span devices and costs nothing to call.
//!
//! Nodes keep their numbers. One that is replaced becomes a `NoOp` that waits for all of its work,
//! and its outputs move.

mod body;
mod constructs;
mod remote;

use foldhash::HashMap;
use tensorlane_base::{Context, Result, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DeviceName;

use super::Target;
use super::request::Request;
use crate::{Attrs, Graph, Node, NodeId, Output, Role, TypeCode};

/// How deep calls may be nested, other than a function's to itself.
const MAX_DEPTH: usize = 100;
/// The most nodes that functions may add to a plan.
const MAX_ADDED: usize = 1 << 20;

pub struct Lowered {
    pub graph: Graph,
    /// Where the outputs of replaced nodes now are, unless they are fed.
    pub moved: HashMap<Output, Output>,
}

/// Where a node to be replaced stands.
#[derive(Clone, Default)]
struct Scope {
    /// A node that runs, and is alive, whenever it does. Nodes with no input must wait for it, to
    /// be in the right loop and the right branch.
    pivot: Option<NodeId>,
    /// It is under a switch that we did not make, so only its inputs tell whether it is alive.
    is_switched: bool,
    /// The functions that it is in, outermost first.
    callers: Vec<String>,
}

/// What a replaced node comes to.
struct Outcome {
    outputs: Vec<Typed>,
    /// What must run although no output needs it.
    effects: Vec<NodeId>,
}

type Typed = (Output, TypeCode);

struct Lowerer {
    graph: Graph,
    moved: HashMap<Output, Output>,
    waiting: Vec<(NodeId, Scope)>,
    most_nodes: usize,
    fed: Vec<Output>,
    /// Where a remote call may go. With none, it stays where it is.
    devices: Vec<DeviceName>,
}

fn is_replaced(graph: &Graph, node: &Node) -> bool {
    constructs::find(&node.op).is_some()
        || (node.types.is_none() && graph.functions.contains_key(&node.op))
}

fn is_switch(node: &Node) -> bool {
    matches!(node.role(), Role::Switch | Role::Enter)
}

/// Lowers the nodes in `order`, or gives `None` if none needs it.
pub fn lower(
    request: &Request<'_>,
    order: &[NodeId],
    target: &Target<'_>,
) -> Result<Option<Lowered>> {
    let graph = request.graph;
    let nodes = request.graph.nodes();
    let mut switched = vec![false; nodes.len()];
    let mut waiting = Vec::new();
    for &id in order {
        let is_switched = is_switch(&nodes[id]) || request.needs(&nodes[id]).any(|it| switched[it]);
        switched[id] = is_switched;
        if is_replaced(graph, &nodes[id]) {
            waiting.push((id, Scope { is_switched, ..Scope::default() }));
        }
    }
    if waiting.is_empty() {
        return Ok(None);
    }
    let most_nodes = nodes.len() + MAX_ADDED;
    let fed = request.feeds.clone();
    let devices = target.all_devices().collect();
    let mut lowerer = Lowerer {
        graph: graph.clone(),
        moved: HashMap::default(),
        waiting,
        most_nodes,
        fed,
        devices,
    };
    while let Some((id, scope)) = lowerer.waiting.pop() {
        let node = lowerer.graph.nodes()[id].clone();
        lowerer.replace(id, &node, scope).context(|| node)?;
    }
    let Lowerer { mut graph, mut moved, .. } = lowerer;
    moved.retain(|&from, _| request.feed_of(from).is_none());
    for id in order.iter().copied().chain(nodes.len()..graph.nodes().len()) {
        for input in &mut graph.node_mut(id).inputs {
            *input = moved.get(input).copied().unwrap_or(*input);
        }
    }
    Ok(Some(Lowered { graph, moved }))
}

impl Lowerer {
    fn replace(&mut self, id: NodeId, node: &Node, scope: Scope) -> Result<()> {
        let is_shallow = scope.callers.len() < MAX_DEPTH;
        ensure!(is_shallow, InvalidArgument, "functions are nested more than {MAX_DEPTH} deep");
        self.graph.check_inputs(node)?;
        let construct = constructs::find(&node.op).unwrap_or(Self::call);
        let Outcome { outputs, effects } = construct(self, node, scope)?;
        let codes = (0..node.output_count()).map(|slot| node.output_code(slot));
        let fits = node.types.is_none() || codes.eq(outputs.iter().map(|it| Some(it.1)));
        ensure!(fits, InvalidArgument, "its outputs differ from its function's in number or dtype");
        let mut all = effects.clone();
        for (slot, output) in outputs.into_iter().enumerate() {
            let (output, _) =
                self.identity(format!("{}/output_{slot}", node.name), output, &effects)?;
            self.moved.insert(Output { node: id, slot }, output);
            all.push(output.node);
        }
        let mut done =
            Node::new(node.name.clone(), "NoOp".into(), DeviceName::default(), Attrs::default())?;
        done.controls = all;
        *self.graph.node_mut(id) = done;
        Ok(())
    }

    fn push(&mut self, mut node: Node) -> Result<NodeId> {
        let has_room = self.graph.nodes().len() < self.most_nodes;
        ensure!(has_room, ResourceExhausted, "the functions come to more than {MAX_ADDED} nodes");
        node.name = self.graph.free_name(node.name);
        self.graph.try_push(node)
    }

    /// Adds a node of our own, which asks for no device.
    fn add<'a>(
        &mut self,
        name: String,
        op: &str,
        attrs: impl IntoIterator<Item = (&'a str, Value)>,
        (inputs, controls): (&[Output], &[NodeId]),
    ) -> Result<NodeId> {
        let node = Node::new(name, op.into(), DeviceName::default(), Attrs::from_values(attrs))?;
        self.push(Node { inputs: inputs.into(), controls: controls.into(), ..node })
    }

    /// Adds a node that passes on its one input.
    fn pass(
        &mut self,
        name: String,
        op: &str,
        (input, code): Typed,
        controls: &[NodeId],
    ) -> Result<Typed> {
        let node = self.add(name, op, [("T", Value::Type(code.0))], (&[input], controls))?;
        Ok((Output { node, slot: 0 }, code))
    }

    fn identity(&mut self, name: String, input: Typed, controls: &[NodeId]) -> Result<Typed> {
        self.pass(name, "Identity", input, controls)
    }

    fn identities(
        &mut self,
        name: &str,
        inputs: &[Typed],
        controls: &[NodeId],
    ) -> Result<Vec<Typed>> {
        let one = |(at, &input)| self.identity(format!("{name}_{at}"), input, controls);
        inputs.iter().enumerate().map(one).collect()
    }

    /// Holds a node's inputs back until all that it waits for has happened, and makes them all
    /// dead if it is. Gives them, and the scope of what replaces it.
    fn admit(
        &mut self,
        node: &Node,
        mut inputs: Vec<Typed>,
        scope: Scope,
    ) -> Result<(Vec<Typed>, Scope)> {
        let name = &node.name;
        let mut controls = node.controls.clone();
        if scope.is_switched {
            // A control edge from a switch does not tell which way it went.
            inputs = self.identities(&format!("{name}/given"), &inputs, &[])?;
            controls.extend(inputs.iter().map(|(input, _)| input.node));
        }
        if controls.is_empty() {
            return Ok((inputs, scope));
        }
        controls.extend(scope.pivot.filter(|_| !scope.is_switched));
        let start = self.add(format!("{name}/start"), "NoOp", [], (&[], &controls))?;
        let inputs = self.identities(&format!("{name}/input"), &inputs, &[start])?;
        Ok((inputs, Scope { pivot: Some(start), is_switched: false, ..scope }))
    }
}

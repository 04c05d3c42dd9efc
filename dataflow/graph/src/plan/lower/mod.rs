//! Lowering: inlines function calls, and replaces `If`, `Case` and `While` with `Switch` and
//! `Merge` nodes, so that a function can span devices and costs nothing to call.
//!
//! Nodes keep their ids. A replaced node becomes a `NoOp` that waits for all of its work, and its
//! consumers are redirected to the new outputs.

mod body;
mod constructs;
mod lowerer;
mod remote;

use foldhash::HashMap;
use tensorlane_base::{Context, Result, ensure};
use tensorlane_tensor::DeviceName;

use self::lowerer::{Construct, Lowerer, MAX_ADDED, Outcome, Scope, is_replaced, is_switch};
use super::Target;
use super::request::Request;
use crate::{Attrs, Graph, Node, NodeId, Output};

/// The deepest nesting of calls, not counting recursion, which is not inlined.
const MAX_DEPTH: usize = 100;

pub struct Lowered {
    pub graph: Graph,
    /// The new tensor for each output of a replaced node, except those that are fed.
    pub moved: HashMap<Output, Output>,
}

impl Lowered {
    /// `asked`, with its fetches redirected to the lowered graph.
    pub fn request(&self, asked: &Request<'_>) -> Request<'_> {
        asked.remapped(&self.graph, &self.moved)
    }
}

/// Lowers the nodes in `order`, or returns `None` if none needs it.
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
        let Outcome { outputs, effects } = match Construct::of(&node.op) {
            // An op that is no construct is the name of a function.
            Some(Construct::Call) | None => self.call(node, scope)?,
            Some(Construct::Conditional) => self.conditional(node, scope)?,
            Some(Construct::While) => self.while_loop(node, scope)?,
            Some(Construct::IdentityN) => self.identity_n(node, scope)?,
            Some(Construct::RemoteCall) => self.remote_call(node, scope)?,
        };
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
}

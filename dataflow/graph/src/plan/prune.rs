//! Finding the nodes that a request needs, and whether they can run.

use std::collections::BTreeMap;

use tensorlane_base::{Context, Result, bail, ensure, list_first};
use tensorlane_formats::proto::dtype_from_proto;

use super::request::Request;
use crate::{GraphInput, Node, NodeId, Output, Role, ops};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    /// On the path from a root to the node being visited.
    Open,
    Done,
}

/// The nodes that a request needs.
pub struct Needed {
    /// In topological order, ignoring the back edges of loops.
    pub order: Vec<NodeId>,
    on_cycle: Option<NodeId>,
}

pub fn prune(request: &Request<'_>) -> Needed {
    let nodes = request.graph.nodes();
    let mut marks = vec![Mark::Unseen; nodes.len()];
    let mut order = Vec::new();
    let mut path = Vec::new();
    let mut on_cycle = None;
    let mut roots = request.roots();
    let mut back_edges = Vec::new();
    loop {
        let next = match path.last_mut() {
            Some((_, needs)) => Iterator::next(needs),
            None => roots.next().or_else(|| back_edges.pop()),
        };
        match next.map(|id| (id, marks[id])) {
            Some((id, _)) if !path.is_empty() && nodes[id].role() == Role::Next => {
                back_edges.push(id)
            }
            Some((id, Mark::Unseen)) => {
                marks[id] = Mark::Open;
                path.push((id, request.needs(&nodes[id])));
            }
            Some((id, Mark::Open)) => on_cycle = on_cycle.or(Some(id)),
            Some((_, Mark::Done)) => {}
            None => {
                let Some((id, _)) = path.pop() else { return Needed { order, on_cycle } };
                marks[id] = Mark::Done;
                order.push(id);
            }
        }
    }
}

impl Needed {
    /// Fails unless every needed node can run. Nodes from `first_own` on were added by planning.
    pub fn check(&self, request: &Request<'_>, first_own: NodeId) -> Result<()> {
        let graph = request.graph;
        let nodes = request.graph.nodes();
        let is_unknown = |&&id: &&NodeId| {
            nodes[id].types.is_none() || (id < first_own && !ops::is_public(&nodes[id].op))
        };
        check_ops(self.order.iter().filter(is_unknown).map(|&id| &nodes[id]))?;
        if let Some(id) = self.on_cycle {
            bail!(InvalidArgument, "the graph has a cycle: {} depends on itself", nodes[id]);
        }
        let check_slots = |tensors: &[Output]| {
            let mut computed = tensors.iter().filter(|&&it| request.feed_of(it).is_none());
            computed.try_for_each(|it| nodes[it.node].check_slot(it.slot))
        };
        let needed = || self.order.iter().map(|&id| &nodes[id]);
        for node in needed() {
            let checked = check_slots(&node.inputs).and_then(|()| graph.check_inputs(node));
            checked.and_then(|()| check_dtypes(node)).context(|| node)?;
            let known = ops::attributes_of(&node.op).unwrap_or_default();
            ops::check_spelling(&node.attrs, known.iter().copied()).context(|| node)?;
        }
        check_slots(&request.fetches)?;
        let mut unfed = needed().filter(|node| node.op == ops::PLACEHOLDER).peekable();
        let all_fed = unfed.peek().is_none();
        ensure!(
            all_fed,
            InvalidArgument,
            "missing feed for {}",
            list_first(unfed.map(GraphInput::of), 20)
        );
        Ok(())
    }
}

fn check_ops<'a>(nodes: impl Iterator<Item = &'a Node>) -> Result<()> {
    let mut unknown = BTreeMap::new();
    for node in nodes {
        unknown.entry(node.op.as_str()).or_insert(&node.name);
    }
    let uses = unknown.iter().map(|(op, node)| format!("{op} (node '{node}')"));
    // TensorFlow has fewer ops than this, so a real graph's are all listed.
    ensure!(unknown.is_empty(), NotFound, "unknown ops: {}", list_first(uses, 2000));
    Ok(())
}

fn check_dtypes(node: &Node) -> Result<()> {
    let inputs = (0..node.inputs.len()).filter_map(|index| node.input_code(index));
    let outputs = (0..node.output_count()).filter_map(|slot| node.output_code(slot));
    let mut tensors = inputs.chain(outputs).filter(|code| !code.is_opaque());
    tensors.try_for_each(|code| dtype_from_proto(code.0).map(drop))
}

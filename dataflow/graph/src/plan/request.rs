//! A step's feeds, fetches and targets: by name in a [`Signature`], and resolved in a [`Request`].

use foldhash::HashMap;
use tensorlane_base::{Context, Result, ensure, error, list_first};

use crate::{Graph, Node, NodeId, Output, names};

/// The most names that an error lists.
const LISTED: usize = 20;

/// What a step is given and asked for. A tensor is named `node` or `node:slot`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature {
    /// The tensors that the client supplies, so that their producers need not run.
    pub feeds: Vec<String>,
    /// The tensors that the client gets back.
    pub fetches: Vec<String>,
    /// Nodes to run although nothing is fetched from them.
    pub targets: Vec<String>,
}

pub struct Request<'a> {
    pub graph: &'a Graph,
    pub feeds: Vec<Output>,
    pub fetches: Vec<Output>,
    pub targets: Vec<NodeId>,
    feed_index: HashMap<Output, usize>,
}

impl<'a> Request<'a> {
    pub fn resolve(graph: &'a Graph, signature: &Signature) -> Result<Self> {
        let inputs = || ("inputs", graph.inputs().into_iter().map(|it| it.name).collect());
        let outputs = || ("outputs", graph.outputs().into_iter().map(|it| it.name).collect());
        let tensors = |names: &[String], verb: &str, usual: Usual<'_>| {
            let find = |name: &String| {
                tensor(graph, name, usual).context(|| format!("cannot {verb} '{name}'"))
            };
            names.iter().map(find).collect::<Result<Vec<_>>>()
        };
        let feeds = tensors(&signature.feeds, "feed", &inputs)?;
        let fetches = tensors(&signature.fetches, "fetch", &outputs)?;
        let target = |name: &String| {
            node(graph, names::split(name).0, &outputs).context(|| format!("cannot run '{name}'"))
        };
        let targets = signature.targets.iter().map(target).collect::<Result<_>>()?;

        let mut feed_index = HashMap::default();
        for (index, &feed) in feeds.iter().enumerate() {
            let first = feed_index.insert(feed, index).is_none();
            ensure!(first, InvalidArgument, "'{}' is fed twice", graph.tensor_name(feed));
        }
        Ok(Self { graph, feeds, fetches, targets, feed_index })
    }

    /// The same request of a rewritten graph, in which some outputs have `moved`.
    pub fn remapped<'b>(&self, graph: &'b Graph, moved: &HashMap<Output, Output>) -> Request<'b> {
        Request {
            graph,
            feeds: self.feeds.clone(),
            fetches: self.fetches.iter().map(|it| *moved.get(it).unwrap_or(it)).collect(),
            targets: self.targets.clone(),
            feed_index: self.feed_index.clone(),
        }
    }

    /// Which feed supplies `tensor`, if one does.
    pub fn feed_of(&self, tensor: Output) -> Option<usize> {
        self.feed_index.get(&tensor).copied()
    }

    /// Whether a control edge from `node` requires running it. A fed placeholder counts as
    /// finished.
    pub fn must_run(&self, node: NodeId) -> bool {
        !self.graph.nodes()[node].is_placeholder()
            || self.feed_of(Output { node, slot: 0 }).is_none()
    }

    /// The nodes that must run before `node`: the producers of its inputs, then its control inputs.
    pub fn needs<'b>(&'b self, node: &'b Node) -> impl Iterator<Item = NodeId> + 'b {
        self.producers(&node.inputs, &node.controls)
    }

    /// The nodes that the client asks for directly.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.producers(&self.fetches, &self.targets)
    }

    fn producers<'b>(
        &'b self,
        tensors: &'b [Output],
        nodes: &'b [NodeId],
    ) -> impl Iterator<Item = NodeId> + 'b {
        let computed = tensors.iter().filter(|&&tensor| self.feed_of(tensor).is_none());
        let awaited = nodes.iter().copied().filter(|&node| self.must_run(node));
        computed.map(|tensor| tensor.node).chain(awaited)
    }
}

/// For an error's hint: returns "inputs" or "outputs", and the names of those nodes.
type Usual<'a> = &'a dyn Fn() -> (&'static str, Vec<String>);

fn tensor(graph: &Graph, name: &str, usual: Usual<'_>) -> Result<Output> {
    let (name, slot) = names::split(name);
    let node = node(graph, name, usual)?;
    graph.nodes()[node].check_slot(slot)?;
    Ok(Output { node, slot })
}

fn node(graph: &Graph, name: &str, usual: Usual<'_>) -> Result<NodeId> {
    graph.find(name).ok_or_else(|| {
        let all = || graph.nodes().iter().map(|node| node.name.as_str());
        let mut hints = String::new();
        let mut hint = |lead: &str, list: String| {
            if !list.is_empty() {
                hints += &format!("; {lead} {list}");
            }
        };
        let (kind, usual) = usual();
        hint(&format!("the graph's {kind} are"), list_first(usual, LISTED));
        if graph.nodes().len() <= LISTED {
            hint("its nodes are", list_first(all(), LISTED));
        } else {
            hint("similar names are", list_first(names::nearest(name, all()), LISTED));
        }
        error!(NotFound, "no node has that name{hints}")
    })
}

//! Which loop each node runs in.

use foldhash::HashMap;
use tensorlane_base::{Context, Result, bail, ensure, error};

use crate::{Graph, Node, NodeId, Output, Role};

/// A loop, or the outermost frame, which is number 0 and has one iteration.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// The name that its `Enter` nodes give.
    pub name: String,
    /// The frame around it.
    pub parent: usize,
    /// Its `parallel_iterations`: how many iterations may run at once.
    pub window: usize,
    /// Its `LoopCond`.
    pub(crate) condition: Option<NodeId>,
    /// Whether it has a `NextIteration`.
    pub(crate) repeats: bool,
    depth: usize,
}

/// The control-flow frames of a graph, and the frame of each node.
#[derive(Clone, Debug)]
pub struct Frames {
    /// Every frame, each after its parent.
    pub all: Vec<Frame>,
    /// The frame that each node runs in, indexed by node.
    pub of: Vec<usize>,
    /// The frame of each node's outputs, indexed by node.
    pub of_outputs: Vec<usize>,
}

impl Frames {
    /// How deep loops may be nested.
    pub const MAX_DEPTH: usize = 32;
    /// More parallel iterations would gain nothing, and each keeps tensors in flight.
    const MAX_WINDOW: usize = 32;

    /// The frames of a partition, whose nodes are already in topological order.
    pub fn of_partition(graph: &Graph) -> Result<Self> {
        let order: Vec<_> = (0..graph.nodes().len()).collect();
        Self::new(graph, &order, |_| false)
    }

    /// `order` must be topological, ignoring the back edges of loops.
    pub(crate) fn new(
        graph: &Graph,
        order: &[NodeId],
        is_fed: impl Fn(Output) -> bool,
    ) -> Result<Self> {
        let nodes = graph.nodes();
        let outermost = Frame { window: 1, ..Frame::default() };
        let zeros = vec![0; nodes.len()];
        let mut frames = Self { all: vec![outermost], of: zeros.clone(), of_outputs: zeros };
        let sources = |id: NodeId| {
            let data = nodes[id].inputs.iter().map(|&it| (!is_fed(it)).then_some(it.node));
            data.chain(nodes[id].controls.iter().copied().map(Some))
        };
        let mut by_name = HashMap::default();
        for &id in order {
            let first = sources(id).find(|it| it.is_none_or(|it| nodes[it].role() != Role::Next));
            frames.of[id] = first.flatten().map_or(0, |source| frames.of_outputs[source]);
            frames.of_outputs[id] =
                frames.follow(id, &nodes[id], &mut by_name).context(|| &nodes[id])?;
        }
        if frames.all.len() > 1 {
            for &id in order {
                let mut sources = sources(id);
                sources
                    .try_for_each(|it| frames.check_edge(nodes, it, id))
                    .context(|| &nodes[id])?;
            }
        }
        Ok(frames)
    }

    /// Records a node's effect on its frame, and returns the frame of its outputs.
    fn follow<'a>(
        &mut self,
        id: NodeId,
        node: &'a Node,
        by_name: &mut HashMap<(usize, &'a str), usize>,
    ) -> Result<usize> {
        let at = self.of[id];
        let count = self.all.len();
        let frame = &mut self.all[at];
        match node.role() {
            Role::Enter => {
                let name = node.attrs.get("frame_name")?;
                let depth = frame.depth + 1;
                let window = node.attrs.get_or("parallel_iterations", 10)?;
                let window = Self::MAX_WINDOW.min(window).max(1);
                let most = Self::MAX_DEPTH;
                ensure!(depth <= most, InvalidArgument, "loops are nested more than {most} deep");
                let inner = *by_name.entry((at, name)).or_insert(count);
                if inner == count {
                    self.all.push(Frame {
                        name: name.into(),
                        parent: at,
                        window,
                        depth,
                        ..Frame::default()
                    });
                }
                return Ok(inner);
            }
            Role::Exit | Role::Next if at == 0 => bail!(InvalidArgument, "it is in no loop"),
            Role::Exit => return Ok(frame.parent),
            Role::Next => frame.repeats = true,
            _ if node.op == "LoopCond" && at != 0 => {
                let is_first = frame.condition.replace(id).is_none();
                ensure!(is_first, InvalidArgument, "the loop '{}' has another", frame.name);
            }
            _ => {}
        }
        Ok(at)
    }

    /// Checks that an edge stays within one frame. `source` is `None` for a feed.
    fn check_edge(&self, nodes: &[Node], source: Option<NodeId>, reader: NodeId) -> Result<()> {
        let from = source.map_or(0, |it| self.of_outputs[it]);
        let to = self.of[reader];
        if from != to {
            let from = self.describe(from);
            let to = self.describe(to);
            bail!(InvalidArgument, "it has an input {to} and another {from}");
        }
        let Some(source) = source else { return Ok(()) };
        let is_merged =
            nodes[reader].role() == Role::Merge && !nodes[reader].controls.contains(&source);
        let source = &nodes[source];
        let comes_once = match source.role() {
            Role::Enter => self.all[to].repeats && !source.attrs.get_or("is_constant", false)?,
            role => role == Role::Next,
        };
        let wrong = || error!(InvalidArgument, "it reads {source}, which only a Merge may");
        (is_merged || !comes_once).then_some(()).ok_or_else(wrong)
    }

    /// Names a frame for an error message, as in `in the loop 'name'`.
    pub(crate) fn describe(&self, frame: usize) -> String {
        match frame {
            0 => "outside any loop".into(),
            _ => format!("in the loop '{}'", self.all[frame].name),
        }
    }
}

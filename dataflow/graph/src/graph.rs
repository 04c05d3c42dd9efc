//! A checked graph, from and to its GraphDef.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Context, Result, bail, ensure, error};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{
    FunctionDef, FunctionDefLibrary, GraphDef, NodeDef, VersionDef, dtype_name,
};

use crate::attrs::TypeCode;
use crate::{Node, NodeId, Output, names, ops};

/// Before this GraphDef version, a placeholder's empty shape meant any shape, not a scalar.
const SCALAR_PLACEHOLDERS: i32 = 22;

/// Nodes with unique names, whose edges exist and fit the signatures of the ops that we know.
///
/// It may hold cycles, and unsupported ops and dtypes. Those are errors only in a
/// [`plan`](crate::plan) that needs them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    by_name: HashMap<String, NodeId>,
    /// The total number of outputs of all nodes.
    tensors: usize,
    /// The function library. A function is checked only when a plan needs it.
    pub(crate) functions: BTreeMap<String, Arc<FunctionDef>>,
}

impl Graph {
    /// The limit on the total number of outputs. One attribute can claim any number of them, and an
    /// executor allocates a slot for each.
    pub const MAX_TENSORS: usize = 1 << 24;

    /// Checks `def`. Its constants stay encoded.
    pub fn from_def(def: GraphDef) -> Result<Self> {
        let mut graph = Self::default();
        graph.extend(def).map(|()| graph)
    }

    /// Adds nodes, which may refer to existing ones, and functions. Adds nothing if it fails.
    pub fn extend(&mut self, mut def: GraphDef) -> Result<()> {
        if def.versions.as_ref().map_or(0, |versions| versions.producer) < SCALAR_PLACEHOLDERS {
            def.node.iter_mut().for_each(open_empty_shape);
        }
        // A client sends its whole library each time.
        let mut functions = BTreeMap::new();
        for function in def.library.into_iter().flat_map(|library| library.function) {
            let name = function.signature.as_ref().map_or("", |it| &it.name);
            match self.functions.get(name) {
                Some(known) if known.signature == function.signature => {}
                Some(_) => bail!(InvalidArgument, "two functions are named '{name}'"),
                None => _ = functions.insert(name.to_owned(), Arc::new(function)),
            }
        }
        let before = self.nodes.len();
        self.add_nodes(def.node).inspect_err(|_| self.truncate(before))?;
        self.functions.append(&mut functions);
        Ok(())
    }

    fn add_nodes(&mut self, defs: Vec<NodeDef>) -> Result<()> {
        let first = self.nodes.len();
        let mut inputs = Vec::with_capacity(defs.len());
        self.nodes.reserve(defs.len());
        self.by_name.reserve(defs.len());
        for mut def in defs {
            ensure!(
                self.find(&def.name).is_none(),
                InvalidArgument,
                "two nodes are named '{}'",
                def.name
            );
            inputs.push(std::mem::take(&mut def.input));
            self.try_push(Node::from_def(def)?)?;
        }
        let mut added = (first..).zip(&inputs);
        added.try_for_each(|(id, inputs)| self.connect(id, inputs).context(|| &self.nodes[id]))
    }

    /// Removes all but the first `len` nodes, which must not refer to the removed ones.
    pub fn truncate(&mut self, len: usize) {
        for node in self.nodes.drain(len.min(self.nodes.len())..) {
            self.by_name.remove(&node.name);
            self.tensors -= node.output_count();
        }
    }

    /// The GraphDef from which [`from_def`](Self::from_def) makes an equal graph.
    pub fn to_def(&self) -> GraphDef {
        let node_def = |node: &Node| {
            let data = node.inputs.iter().map(|&input| self.tensor_name(input));
            let controls = node.controls.iter().map(|&control| self.control_name(control));
            NodeDef {
                name: node.name.clone(),
                op: node.op.clone(),
                input: data.chain(controls).collect(),
                device: node.device.to_string(),
                attr: node.attrs.to_def(),
            }
        };
        let function: Vec<_> = self.functions.values().map(|it| (**it).clone()).collect();
        GraphDef {
            library: (!function.is_empty()).then_some(FunctionDefLibrary { function }),
            node: self.nodes.iter().map(node_def).collect(),
            versions: Some(VersionDef { producer: SCALAR_PLACEHOLDERS, ..VersionDef::default() }),
            ..GraphDef::default()
        }
    }

    /// The nodes, in the order of their GraphDef. A partition's are in topological order, ignoring
    /// the back edges of loops.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// A graph with the same functions and no nodes.
    pub fn functions_alone(&self) -> Self {
        Self { functions: self.functions.clone(), ..Self::default() }
    }

    /// The node with this name.
    pub fn find(&self, name: &str) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub(crate) fn tensor_name(&self, output: Output) -> String {
        format!("{}:{}", self.nodes[output.node].name, output.slot)
    }

    pub(crate) fn control_name(&self, node: NodeId) -> String {
        format!("^{}", self.nodes[node].name)
    }

    pub(crate) fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }

    /// Makes `name` unique by appending underscores.
    pub(crate) fn free_name(&self, mut name: String) -> String {
        while self.find(&name).is_some() {
            name.push('_');
        }
        name
    }

    /// As `push`, but fails if the graph would exceed [`Self::MAX_TENSORS`].
    pub(crate) fn try_push(&mut self, node: Node) -> Result<NodeId> {
        let tensors = self.tensors.saturating_add(node.output_count());
        let most = Self::MAX_TENSORS;
        ensure!(tensors <= most, InvalidArgument, "{node} takes the graph past {most} tensors");
        Ok(self.push(node))
    }

    /// Adds a node whose name is new.
    pub(crate) fn push(&mut self, node: Node) -> NodeId {
        self.tensors += node.output_count();
        self.by_name.insert(node.name.clone(), self.nodes.len());
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn connect(&mut self, id: NodeId, names: &[String]) -> Result<()> {
        for name in names {
            let find = |node| {
                let missing = || error!(InvalidArgument, "its input '{name}' is not in the graph");
                self.find(node).ok_or_else(missing)
            };
            if let Some(control) = name.strip_prefix('^') {
                let control = find(control)?;
                self.nodes[id].controls.push(control);
            } else {
                let (node, slot) = names::split(name);
                let node = find(node)?;
                self.nodes[node].check_slot(slot)?;
                self.nodes[id].inputs.push(Output { node, slot });
            }
        }
        self.check_inputs(&self.nodes[id])
    }

    pub(crate) fn check_inputs(&self, node: &Node) -> Result<()> {
        let Some(types) = &node.types else { return Ok(()) };
        let want = types.inputs.count();
        let got = node.inputs.len();
        let sends_control = node.op == ops::SEND && got == 0;
        ensure!(want == got || sends_control, InvalidArgument, "it has {got} inputs, not {want}");
        for (i, &input) in node.inputs.iter().enumerate() {
            let given = self.nodes[input.node].output_code(input.slot);
            if let (Some(TypeCode(want)), Some(TypeCode(got))) = (node.input_code(i), given)
                && want != got
            {
                let name = self.tensor_name(input);
                let want = dtype_name(want);
                let got = dtype_name(got);
                bail!(InvalidArgument, "input {i} must be {want}, but '{name}' is {got}");
            }
        }
        Ok(())
    }
}

fn open_empty_shape(node: &mut NodeDef) {
    let shape = node.attr.get_mut("shape").and_then(|attr| attr.value.as_mut());
    if let (ops::PLACEHOLDER, Some(Value::Shape(shape))) = (&*node.op, shape) {
        shape.unknown_rank |= shape.dim.is_empty();
    }
}

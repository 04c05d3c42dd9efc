//! Building graphs.

use std::fmt;
use std::path::Path;

use tensorlane_base::{Context, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, FunctionDef, GraphDef, NodeDef};
use tensorlane_graph::TypeCode;

use crate::{Attr, DType, Result, Tensor};

/// Nodes for a [`Session`](crate::Session) to run, which is where they are checked.
///
/// Ops and attributes are TensorFlow's. A tensor is named `node`, or `node:1` for a later output.
///
/// ```
/// use tensorlane::{DType, Graph, Node, Tensor};
///
/// let mut graph = Graph::new();
/// graph
///     .add(Node::placeholder("x", DType::F32))
///     .add(Node::constant("two", &Tensor::scalar(2f32)))
///     .add(Node::new("y", "Mul", &["x", "two"]).attr("T", DType::F32).device("/task:1"));
/// ```
#[derive(Clone, Default)]
pub struct Graph(pub(crate) GraphDef);

impl Graph {
    /// A graph with no nodes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a GraphDef file, binary or text.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        tensorlane_formats::read_graph(path.as_ref()).map(Self)
    }

    /// Reads a binary GraphDef.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        tensorlane_formats::proto::decode_graph(bytes).map(Self)
    }

    /// Adds a node. Its inputs may be added later.
    pub fn add(&mut self, node: Node) -> &mut Self {
        self.0.node.push(node.0);
        self
    }

    /// Adds a variable on `device`, which may be empty, as three nodes to use:
    ///
    /// - `name` is its handle, for ops such as `AssignAddVariableOp`;
    /// - `name/init` is a target that gives it the value `initial`;
    /// - `name/read` gives its value.
    ///
    /// Sessions that are not isolated share the variable of that name.
    pub fn add_variable(&mut self, name: &str, initial: &Tensor, device: &str) -> &mut Self {
        let [value, init, read] = ["initial", "init", "read"].map(|it| format!("{name}/{it}"));
        let dims: Vec<_> = initial.shape().iter().map(|&size| size as i64).collect();
        let handle = Node::new(name, "VarHandleOp", &[]).attr("shape", Attr::shape(&dims));
        for node in [
            handle.attr("shared_name", name),
            Node::constant(&value, initial),
            Node::new(&init, "AssignVariableOp", &[name, &value]),
            Node::new(&read, "ReadVariableOp", &[name]),
        ] {
            self.add(node.attr("dtype", initial.dtype()).device(device));
        }
        self
    }

    /// Adds a function, which a node or an [`Op`](crate::Op) calls by having `name` as its op.
    ///
    /// Each call runs all the nodes of `body`, whose placeholders are the `inputs`, and gives the
    /// tensors `outputs`. The functions of `body` are added too.
    pub fn add_function(
        &mut self,
        name: &str,
        body: Graph,
        inputs: &[&str],
        outputs: &[&str],
    ) -> Result<&mut Self> {
        let Self(mut body) = body;
        body.library
            .take()
            .into_iter()
            .flat_map(|it| it.function)
            .try_for_each(|it| self.adopt(it))?;
        let body =
            tensorlane_graph::Graph::from_def(GraphDef { library: self.0.library.clone(), ..body });
        let function = body.and_then(|body| body.to_function(name, inputs, outputs));
        self.adopt(function.context(|| format!("function '{name}'"))?)?;
        Ok(self)
    }

    fn adopt(&mut self, new: FunctionDef) -> Result<()> {
        fn name(function: &FunctionDef) -> &str {
            function.signature.as_ref().map_or("", |it| &it.name)
        }
        let all = &mut self.0.library.get_or_insert_default().function;
        match all.iter().find(|known| name(known) == name(&new)) {
            Some(known) => {
                ensure!(*known == new, AlreadyExists, "two functions are named '{}'", name(&new))
            }
            None => all.push(new),
        }
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("nodes", &self.0.node.len()).finish()
    }
}

/// One use of an op, to [add](Graph::add) to a graph.
#[derive(Clone, Debug)]
#[must_use]
pub struct Node(NodeDef);

impl Node {
    /// A node that applies `op` to the tensors `inputs`. `tensorlane ops` lists the ops.
    pub fn new(name: &str, op: &str, inputs: &[&str]) -> Self {
        let input = inputs.iter().map(|&input| input.into()).collect();
        Self(NodeDef { name: name.into(), op: op.into(), input, ..NodeDef::default() })
    }

    /// A tensor that each step is fed. It may have any shape, unless it gets the attribute `shape`.
    pub fn placeholder(name: &str, dtype: DType) -> Self {
        Self::new(name, "Placeholder", &[]).attr("dtype", dtype)
    }

    /// A function's input that is the handle of a variable or a queue.
    pub fn resource_placeholder(name: &str) -> Self {
        let dtype = Attr(Value::Type(TypeCode::RESOURCE.0));
        Self::new(name, "Placeholder", &[]).attr("dtype", dtype)
    }

    /// A tensor that is always `value`.
    pub fn constant(name: &str, value: &Tensor) -> Self {
        Self::new(name, "Const", &[]).attr("dtype", value.dtype()).attr("value", value)
    }

    /// Sets an attribute. Those that give dtypes, such as `T`, are not inferred.
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.0.attr.insert(name.into(), AttrValue { value: Some(value.into().0) });
        self
    }

    /// Asks for a device, by its whole name or a part such as `/job:ps/task:1`.
    pub fn device(mut self, device: &str) -> Self {
        self.0.device = device.into();
        self
    }

    /// Has this node wait for another, which then runs whenever this one does.
    pub fn after(mut self, node: &str) -> Self {
        self.0.input.push(format!("^{node}"));
        self
    }
}

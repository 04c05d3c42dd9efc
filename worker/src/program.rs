//! Compiles a partition into flat tables, with every name resolved and every kernel built.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;
use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_formats::proto::NameAttrList;
use tensorlane_graph::{Frames, Graph, Role, plan_call};
use tensorlane_tensor::Heap;

use crate::action::{Action, BuildContext};
use crate::state::Scope;
use crate::usage::{HandleUse, Usage};
use crate::value::Value;

/// A node that consumes an output, and the input slot that the value goes to.
#[derive(Clone, Copy)]
pub struct Reader {
    pub node: usize,
    pub slot: usize,
}

/// Orders the ready nodes: the smallest key runs first. Sends lead, because they are quick and
/// another rank is waiting. Ties go by graph order, which runs a chain of nodes to its end while
/// its tensors are in the cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    /// 0 for a send, 2 for a receive, and 1 for any other node.
    class: u8,
    pub slack: u64,
    pub node: usize,
}

/// Which iteration a node's outputs go to.
#[derive(Clone, Copy)]
pub enum Route {
    Same,
    /// The first iteration of this inner loop, or every iteration if `is_constant`.
    Enter {
        frame: usize,
        is_constant: bool,
    },
    /// The enclosing iteration. The number is the node's index among its loop's exits.
    Exit(usize),
    Next,
}

/// What a node still waits for in one iteration.
#[derive(Clone, Copy)]
pub struct PendingCount {
    /// The edges that have not arrived. All data inputs of a `Merge` count as one.
    pub left: u32,
    /// For a `Merge` that has not fired, the inputs that may still arrive.
    pub candidates: u32,
    pub is_dead: bool,
}

pub struct Instruction {
    pub action: Action,
    pub route: Route,
    pub handle_use: HandleUse,
    /// How errors name the node.
    pub label: String,
    /// Its index among its frame's nodes.
    pub index: usize,
    /// The slots of its inputs. Each input has its own, so that a tensor is freed with its last use.
    pub inputs: Range<usize>,
    /// True for `Merge` and `ControlTrigger`, which a dead control input does not make dead.
    pub is_trigger: bool,
    pub key: SortKey,
    /// The consumers of each output.
    pub readers: Vec<Vec<Reader>>,
    /// The nodes with a control edge from it.
    pub followers: Vec<usize>,
}

/// The initial state of each iteration of a loop, or of the outermost frame.
#[derive(Clone, Default)]
pub struct Frame {
    pub counts: Vec<PendingCount>,
    pub slots: usize,
    pub window: usize,
    pub enters: usize,
    pub exits: Vec<usize>,
}

/// A compiled partition. It holds no per-step state, so concurrent steps share it.
pub struct Program {
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) frames: Vec<Frame>,
    /// The nodes with no inputs, which are ready at the start.
    pub(crate) roots: Vec<SortKey>,
    pub(crate) feeds: usize,
    pub(crate) fetches: usize,
    pub(crate) scope: Arc<Scope>,
    /// The function library, kept only if the program calls functions. `callees` caches their
    /// programs.
    library: Option<Graph>,
    callees: Mutex<HashMap<String, Vec<Callee>>>,
    /// Computed on the first eager call.
    usages: OnceLock<Usages>,
}

/// What a program does with variables and queues.
pub struct Usages {
    /// The usage of each feed.
    pub given: Vec<Usage>,
    /// The resources that the program's own nodes name, with their usage.
    pub named: Vec<(Value, Usage)>,
}

/// A function with values for its attributes, and its program.
type Callee = (NameAttrList, Arc<Program>);

impl Program {
    /// Compiles `graph`. `slack` has one entry for each node.
    pub(crate) fn compile(
        graph: &Graph,
        slack: &[u64],
        context: BuildContext<'_>,
        scope: Arc<Scope>,
    ) -> Result<Self> {
        let nodes = graph.nodes();
        let of = Frames::of_partition(graph)?;
        ensure!(slack.len() == nodes.len(), InvalidArgument, "each node needs its slack");
        let mut frames: Vec<_> =
            of.all.iter().map(|it| Frame { window: it.window, ..Frame::default() }).collect();
        let mut instructions = Vec::with_capacity(nodes.len());
        let mut roots = Vec::new();
        for (id, node) in nodes.iter().enumerate() {
            let is_back_edge = |source: usize| nodes[source].role() == Role::Next;
            let mut sources =
                node.inputs.iter().map(|it| it.node).chain(node.controls.iter().copied());
            ensure!(
                sources.all(|it| it < id || is_back_edge(it)),
                InvalidArgument,
                "{node} is out of order"
            );
            let action = Action::of(node, context, &scope).context(|| node)?;
            let route = match node.role() {
                Role::Enter => {
                    frames[of.of_outputs[id]].enters += 1;
                    Route::Enter {
                        frame: of.of_outputs[id],
                        is_constant: node.attrs.get_or("is_constant", false)?,
                    }
                }
                Role::Exit => {
                    frames[of.of[id]].exits.push(id);
                    Route::Exit(frames[of.of[id]].exits.len() - 1)
                }
                Role::Next => Route::Next,
                _ => Route::Same,
            };
            let (data, candidates) = match action {
                // A `Merge` at the head of a loop gets exactly one input in each iteration.
                Action::Merge if node.inputs.iter().any(|it| is_back_edge(it.node)) => (1, 1),
                Action::Merge => (1, node.inputs.len() as u32),
                _ => (node.inputs.len(), 0),
            };
            let class = match action {
                Action::Send(_) => 0,
                Action::Receive(_) => 2,
                _ => 1,
            };
            let left = (data + node.controls.len()) as u32;
            let key = SortKey { class, slack: slack[id], node: id };
            roots.extend((left == 0).then_some(key));
            let frame = &mut frames[of.of[id]];
            instructions.push(Instruction {
                is_trigger: node.role() == Role::Merge || node.op == "ControlTrigger",
                action,
                route,
                handle_use: HandleUse::of(node),
                label: node.to_string(),
                index: frame.counts.len(),
                inputs: frame.slots..frame.slots + node.inputs.len(),
                key,
                readers: vec![Vec::new(); node.output_count()],
                followers: Vec::new(),
            });
            frame.counts.push(PendingCount { left, candidates, is_dead: false });
            frame.slots += node.inputs.len();
        }
        for (id, node) in nodes.iter().enumerate() {
            for (slot, input) in instructions[id].inputs.clone().zip(&node.inputs) {
                instructions[input.node].readers[input.slot].push(Reader { node: id, slot });
            }
            node.controls.iter().for_each(|&source| instructions[source].followers.push(id));
        }
        let count =
            |is: fn(&Action) -> bool| instructions.iter().filter(|it| is(&it.action)).count();
        let feeds = count(|it| matches!(it, Action::Feed(..)));
        let fetches = count(|it| matches!(it, Action::Fetch(_)));
        let library =
            (count(|it| matches!(it, Action::Call(_))) > 0).then(|| graph.functions_alone());
        Ok(Self {
            instructions,
            frames,
            roots,
            feeds,
            fetches,
            scope,
            library,
            callees: Mutex::default(),
            usages: OnceLock::new(),
        })
    }

    pub(crate) fn usages(&self) -> &Usages {
        let visit = |node: usize| {
            let Instruction { handle_use, readers, .. } = &self.instructions[node];
            let outputs = if *handle_use == HandleUse::Merges { 1 } else { readers.len() };
            (*handle_use, readers.iter().take(outputs).flatten().map(|reader| reader.node))
        };
        let trace = |source| Usage::trace(source, self.frames.len() > 1, visit);
        self.usages.get_or_init(|| {
            let mut usages =
                Usages { given: vec![Usage::default(); self.feeds], named: Vec::new() };
            for (node, instruction) in self.instructions.iter().enumerate() {
                match &instruction.action {
                    Action::Feed(index, _) if *index < self.feeds => {
                        usages.given[*index] = trace(node);
                    }
                    // Such a node only outputs a handle that it looked up when compiled, so running
                    // it here has no effect.
                    Action::Operate(operation) if instruction.handle_use == HandleUse::Names => {
                        let mut handles = Vec::new();
                        let _ = operation.run(&mut [], &Heap, &mut handles);
                        usages.named.extend(handles.into_iter().map(|it| (it, trace(node))));
                    }
                    _ => {}
                }
            }
            usages
        })
    }

    /// The program of a function, which is compiled when first called.
    pub(crate) fn callee(
        &self,
        function: &NameAttrList,
        context: BuildContext<'_>,
    ) -> Result<Arc<Self>> {
        let mut callees = self.callees.lock();
        let mut namesakes = callees.get(&function.name).into_iter().flatten();
        if let Some((_, known)) = namesakes.find(|it| it.0 == *function) {
            return Ok(known.clone());
        }
        let library =
            self.library.as_ref().ok_or_else(|| error!(Internal, "it has no functions"))?;
        let part = plan_call(library, function)?;
        let program =
            Arc::new(Self::compile(&part.graph, &part.slack, context, self.scope.clone())?);
        callees.entry(function.name.clone()).or_default().push((function.clone(), program.clone()));
        Ok(program)
    }
}

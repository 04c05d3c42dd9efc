//! Tracks which nodes are ready, and the values waiting on their edges, in each iteration of each
//! loop. This is a state machine: it runs no node, and has no threads or clock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::mem::take;

use slab::Slab;
use smallvec::SmallVec;

use crate::program::{PendingCount, Program, Route, SortKey};
use crate::value::Value;

/// A ready node, tagged with its iteration. The iteration stays alive until the node is
/// [`complete`](Iterations::complete).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaggedNode {
    pub key: SortKey,
    iteration: usize,
}

pub type Ready = BinaryHeap<Reverse<TaggedNode>>;

struct Iteration {
    /// The index of the loop that it belongs to.
    owner: usize,
    number: u64,
    slots: Vec<Value>,
    counts: Vec<PendingCount>,
    /// The number of its nodes that are ready or running, plus its running inner loops.
    busy: usize,
    /// Its running inner loops, each as a frame and an index in `loops`.
    inner: SmallVec<[(usize, usize); 2]>,
}

/// One run of a loop, from its first `Enter` to its last iteration's end.
#[derive(Default)]
struct Loop {
    frame: usize,
    /// The enclosing iteration; `None` for the outermost frame.
    outer: Option<usize>,
    /// Oldest first, which is the order in which they end.
    iterations: VecDeque<usize>,
    started: u64,
    enters_left: usize,
    /// The loop invariants that every iteration gets, each with its `Enter` node.
    constants: Vec<(usize, Value)>,
    /// The `NextIteration` values for the next iteration, which starts once one of them is live.
    carried: Vec<(usize, Value)>,
    is_wanted: bool,
    /// For each `Exit` node, whether it has output its value.
    exited: Vec<bool>,
}

pub struct Iterations {
    iterations: Slab<Iteration>,
    loops: Slab<Loop>,
}

impl Iterations {
    /// Starts a program, and makes its roots ready.
    pub fn new(program: &Program, ready: &mut Ready) -> Self {
        let mut all = Self { iterations: Slab::with_capacity(1), loops: Slab::with_capacity(1) };
        let outermost = all.loops.insert(Loop::default());
        let iteration = all.begin(program, outermost, ready);
        all.iterations[iteration].busy = program.roots.len();
        ready.extend(program.roots.iter().map(|&key| Reverse(TaggedNode { key, iteration })));
        all.retire_finished(program, outermost, ready);
        all
    }

    /// Whether no node is left to run.
    pub fn is_over(&self) -> bool {
        self.loops.is_empty()
    }

    /// Moves a node's inputs to `inputs`, and says whether it is dead.
    #[inline]
    pub fn take(&mut self, program: &Program, tagged: TaggedNode, inputs: &mut Vec<Value>) -> bool {
        let instruction = &program.instructions[tagged.key.node];
        let iteration = &mut self.iterations[tagged.iteration];
        inputs.extend(iteration.slots[instruction.inputs.clone()].iter_mut().map(take));
        iteration.counts[instruction.index].is_dead
    }

    /// The iteration numbers of a node, innermost loop first. They are the same on every device.
    #[inline]
    pub fn path(&self, tagged: TaggedNode) -> impl Iterator<Item = u64> {
        let outer = |it: &&Iteration| self.loops[it.owner].outer.map(|it| &self.iterations[it]);
        let all = std::iter::successors(Some(&self.iterations[tagged.iteration]), outer);
        all.filter(|it| self.loops[it.owner].outer.is_some()).map(|it| it.number)
    }

    /// Propagates a node's outputs to their consumers, and empties `outputs`. That is `None` for a
    /// dead node.
    #[inline]
    pub fn complete(
        &mut self,
        program: &Program,
        tagged: TaggedNode,
        outputs: Option<&mut Vec<Value>>,
        ready: &mut Ready,
    ) {
        let node = tagged.key.node;
        let at = tagged.iteration;
        match program.instructions[node].route {
            Route::Same => {
                let is_dead = outputs.is_none();
                let outputs = outputs.into_iter().flat_map(|all| all.drain(..));
                self.emit(program, node, at, outputs, is_dead, ready);
            }
            route => self.reroute(
                program,
                node,
                at,
                route,
                outputs.and_then(Vec::pop).unwrap_or_default(),
                ready,
            ),
        }
        let iteration = &mut self.iterations[at];
        iteration.busy -= 1;
        if iteration.busy == 0 {
            let owner = iteration.owner;
            self.retire_finished(program, owner, ready);
        }
    }

    fn reroute(
        &mut self,
        program: &Program,
        node: usize,
        at: usize,
        route: Route,
        value: Value,
        ready: &mut Ready,
    ) {
        let owner = self.iterations[at].owner;
        let number = self.iterations[at].number;
        let it = &mut self.loops[owner];
        match route {
            Route::Enter { frame, is_constant } => {
                let inner = self.inner_loop(program, at, frame, ready);
                // No iteration ends before the last `Enter`, so the first is still there.
                let reached = if is_constant { self.loops[inner].iterations.len() } else { 1 };
                for index in 0..reached {
                    self.pass(
                        program,
                        node,
                        self.loops[inner].iterations[index],
                        value.clone(),
                        ready,
                    );
                }
                self.loops[inner].constants.extend(is_constant.then_some((node, value)));
                self.loops[inner].enters_left -= 1;
                self.retire_finished(program, inner, ready);
            }
            // An `Exit` is dead in every iteration but the last. If it is dead there too, that is
            // propagated when the loop ends.
            Route::Exit(exit) if !value.is_dead() && !it.exited[exit] => {
                it.exited[exit] = true;
                if let Some(outer) = it.outer {
                    self.pass(program, node, outer, value, ready);
                }
            }
            Route::Next if number + 1 < it.started => {
                let next = it.iterations[it.iterations.len() - (it.started - number - 1) as usize];
                self.pass(program, node, next, value, ready);
            }
            Route::Next => {
                it.is_wanted |= !value.is_dead();
                it.carried.push((node, value));
                self.advance(program, owner, ready);
            }
            Route::Exit(_) | Route::Same => {}
        }
    }

    fn inner_loop(
        &mut self,
        program: &Program,
        outer: usize,
        frame: usize,
        ready: &mut Ready,
    ) -> usize {
        if let Some(&(_, known)) = self.iterations[outer].inner.iter().find(|it| it.0 == frame) {
            return known;
        }
        let enters_left = program.frames[frame].enters;
        let exited = vec![false; program.frames[frame].exits.len()];
        let inner = self.loops.insert(Loop {
            frame,
            outer: Some(outer),
            enters_left,
            exited,
            ..Loop::default()
        });
        self.iterations[outer].inner.push((frame, inner));
        self.iterations[outer].busy += 1;
        self.begin(program, inner, ready);
        inner
    }

    /// Starts the next iteration, if it has a live input and `parallel_iterations` allows.
    fn advance(&mut self, program: &Program, owner: usize, ready: &mut Ready) {
        let it = &self.loops[owner];
        if it.is_wanted && it.iterations.len() < program.frames[it.frame].window {
            self.begin(program, owner, ready);
        }
    }

    fn begin(&mut self, program: &Program, owner: usize, ready: &mut Ready) -> usize {
        let it = &mut self.loops[owner];
        let frame = &program.frames[it.frame];
        let number = it.started;
        let slots = vec![Value::Dead; frame.slots];
        let counts = frame.counts.clone();
        let at = self.iterations.insert(Iteration {
            owner,
            number,
            slots,
            counts,
            busy: 0,
            inner: SmallVec::new(),
        });
        it.iterations.push_back(at);
        it.started = number + 1;
        it.is_wanted = false;
        let constants = take(&mut it.constants);
        let mut carried = take(&mut it.carried);
        for (node, value) in constants.iter().cloned().chain(carried.drain(..)) {
            self.pass(program, node, at, value, ready);
        }
        self.loops[owner].constants = constants;
        self.loops[owner].carried = carried;
        at
    }

    /// Ends the iterations that have nothing left to do, and then the loops that have no iteration.
    fn retire_finished(&mut self, program: &Program, mut owner: usize, ready: &mut Ready) {
        loop {
            while let Some(&oldest) = self.loops[owner].iterations.front() {
                if self.loops[owner].enters_left > 0 || self.iterations[oldest].busy > 0 {
                    return;
                }
                self.loops[owner].iterations.pop_front();
                self.iterations.remove(oldest);
                self.advance(program, owner, ready);
            }
            let ended = self.loops.remove(owner);
            let Some(outer) = ended.outer else { return };
            for (&exit, _) in
                program.frames[ended.frame].exits.iter().zip(ended.exited).filter(|it| !it.1)
            {
                self.pass(program, exit, outer, Value::Dead, ready);
            }
            let outer = &mut self.iterations[outer];
            outer.inner.retain(|it| it.1 != owner);
            outer.busy -= 1;
            owner = outer.owner;
        }
    }

    fn pass(&mut self, program: &Program, node: usize, at: usize, value: Value, ready: &mut Ready) {
        let is_dead = value.is_dead();
        self.emit(program, node, at, [value].into_iter(), is_dead, ready);
    }

    /// Delivers a node's outputs to iteration `at`. Missing outputs count as dead.
    #[inline]
    fn emit(
        &mut self,
        program: &Program,
        node: usize,
        at: usize,
        mut outputs: impl Iterator<Item = Value>,
        is_dead: bool,
        ready: &mut Ready,
    ) {
        let instruction = &program.instructions[node];
        let Iteration { slots, counts, busy, .. } = &mut self.iterations[at];
        let mut satisfy = |count: &mut PendingCount, key| {
            count.left -= 1;
            if count.left == 0 {
                *busy += 1;
                ready.push(Reverse(TaggedNode { key, iteration: at }));
            }
        };
        for readers in &instruction.readers {
            let values = std::iter::repeat_n(outputs.next().unwrap_or_default(), readers.len());
            for (reader, value) in readers.iter().zip(values) {
                let it = &program.instructions[reader.node];
                let count = &mut counts[it.index];
                // The only trigger with data inputs is `Merge`.
                if it.is_trigger {
                    let Some(others) = count.candidates.checked_sub(1) else { continue };
                    count.candidates = if value.is_dead() { others } else { 0 };
                    if count.candidates > 0 {
                        continue;
                    }
                }
                count.is_dead |= value.is_dead();
                slots[reader.slot] = value;
                satisfy(count, it.key);
            }
        }
        for it in instruction.followers.iter().map(|&follower| &program.instructions[follower]) {
            counts[it.index].is_dead |= is_dead && !it.is_trigger;
            satisfy(&mut counts[it.index], it.key);
        }
    }
}

//! The dataflow executor: runs a program once, for a step or a function call.
//!
//! A node runs when its last input arrives. A cheap node runs inline on the thread that made it
//! ready, so the thread that receives a tensor also computes on it and sends the result. A costly
//! node goes to the pool, which leaves the calling thread free to handle receives, deadlines and
//! lost ranks. Ready nodes with the least slack run first.

mod call_frame;
mod calls;
mod dispatch;
mod nodes;
mod paused;
mod probed;

use std::cmp::Reverse;
use std::mem::take;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tensorlane_base::{Error, Rank, Result, catching, ensure};
use tensorlane_tensor::Tensor;

use self::call_frame::CallFrame;
pub use self::call_frame::Feed;
use crate::action::Action;
use crate::iterations::{Iterations, Ready, TaggedNode};
use crate::mailbox::Mailbox;
use crate::pool::{LocalQueue, Priority, Task};
use crate::program::Program;
use crate::step::Step;
use crate::value::Value;

/// After about this much inline work, a thread hands the step's ready nodes to the pool, so that a
/// long loop cannot delay other steps or a deadline.
const SLICE_NANOS: u64 = 1_000_000;
const NODE_NANOS: u64 = 50;

/// One run of a program.
pub struct Execution {
    pub step: Arc<Step>,
    program: Arc<Program>,
    iterations: Mutex<Iterations>,
    call_frame: Mutex<CallFrame>,
    /// Where its receives are posted. The mailbox owns the execution while one is pending.
    mailbox: Weak<Mailbox<Awaited>>,
    /// For a function, the node that called it, until the function returns.
    caller: Mutex<Option<Paused>>,
    /// The function call depth: 0 for the step's own program.
    depth: usize,
}

/// A node that is waiting for a receive, a queue or a function, and holds no thread meanwhile.
pub struct Paused {
    execution: Arc<Execution>,
    tagged: TaggedNode,
}

/// What a posted receive is for.
pub enum Awaited {
    /// The master's next request.
    Request,
    /// A `_Recv` node's tensor.
    Edge(Paused),
    /// A worker's message that it has finished the step.
    WorkerDone(Arc<Step>, Rank),
    /// A receive that never matches. It fails when the step is aborted, which tells a step that has
    /// no other receive posted.
    Abort(Weak<Step>),
}

/// A thread's buffers, reused from node to node.
#[derive(Default)]
pub struct Scratch<'a> {
    ready: Ready,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    operands: Vec<Tensor>,
    results: Vec<Tensor>,
    name: String,
    /// The thread's local queue, if the thread belongs to the pool.
    local: Option<&'a LocalQueue>,
}

/// The result of trying to run a node.
enum Progress {
    /// The node ran in about this many nanoseconds. Its outputs are in the scratch.
    Done(u64),
    Dead,
    /// The node must run in the pool. Its inputs are still in the scratch.
    Costly,
    /// The node must run on a blocking thread. Its inputs are still in the scratch.
    Blocking,
    /// A receive, a feed, a queue or a function will complete the node later.
    Paused,
}

impl Execution {
    /// Starts a step's program. Feeds that are left out may be given later.
    pub fn start(
        step: &Arc<Step>,
        mailbox: &Arc<Mailbox<Awaited>>,
        feeds: Vec<Feed>,
        scratch: &mut Scratch<'_>,
    ) -> Arc<Self> {
        Self::begin(step, &step.program, Arc::downgrade(mailbox), feeds, None, scratch)
    }

    fn begin(
        step: &Arc<Step>,
        program: &Arc<Program>,
        mailbox: Weak<Mailbox<Awaited>>,
        feeds: Vec<Feed>,
        caller: Option<Paused>,
        scratch: &mut Scratch<'_>,
    ) -> Arc<Self> {
        let depth = caller.as_ref().map_or(0, |it| it.execution.depth + 1);
        let call_frame = CallFrame::new(program, feeds);
        let iterations = Iterations::new(program, &mut scratch.ready);
        let is_empty = iterations.is_over();
        let step = step.clone();
        let program = program.clone();
        let it = Arc::new(Self {
            step,
            program,
            iterations: iterations.into(),
            call_frame: call_frame.into(),
            mailbox,
            caller: caller.into(),
            depth,
        });
        it.work(scratch, |it, scratch| if is_empty { it.finish(scratch) } else { Ok(()) });
        it
    }

    /// Calls `first`, and then runs every node that becomes ready. A panic fails the step, so that
    /// other ranks are not left waiting.
    #[inline]
    fn work(
        self: &Arc<Self>,
        scratch: &mut Scratch<'_>,
        first: impl FnOnce(&Arc<Self>, &mut Scratch<'_>) -> Result<()>,
    ) {
        let all = || {
            self.step
                .check()
                .and_then(|()| first(self, scratch))
                .and_then(|()| self.run_ready(scratch))
        };
        if let Err(error) = catching("a node", all) {
            *scratch = Scratch { local: scratch.local, ..Scratch::default() };
            self.step.fail(error);
        }
    }

    /// Wraps [`work`](Self::work) as a task for another thread.
    fn task(
        self: &Arc<Self>,
        first: impl FnOnce(&Arc<Self>, &mut Scratch<'_>) -> Result<()> + Send + 'static,
    ) -> Task {
        let it = self.clone();
        Task(Box::new(move |local| it.work(&mut Scratch { local, ..Scratch::default() }, first)))
    }

    /// Runs the cheap nodes that are or become ready, and hands the others to other threads.
    fn run_ready(self: &Arc<Self>, scratch: &mut Scratch<'_>) -> Result<()> {
        let worker = &self.step.worker;
        let mut costly = Vec::new();
        let mut spent = 0;
        let probing = self.step.probing();
        while let Some(Reverse(tagged)) = scratch.ready.pop() {
            let is_dead = self.iterations.lock().take(&self.program, tagged, &mut scratch.inputs);
            // This repeats `attempt`, because calling that makes the compiler merge the two results
            // through memory for every node.
            let progress = match probing {
                Some(probing) => self.attempt_probed(probing, tagged, is_dead, true, scratch)?,
                None => self.attempt_as::<false>(tagged, is_dead, true, scratch)?,
            };
            match progress {
                Progress::Done(nanos) => spent += nanos,
                Progress::Dead | Progress::Paused => {}
                Progress::Blocking => match self.program.instructions[tagged.key.node].action {
                    Action::Compute(_) => &worker.kernels,
                    _ => &worker.blocking,
                }
                .spawn(self.defer(tagged, scratch))?,
                Progress::Costly => match (self.defer(tagged, scratch), scratch.local) {
                    (task, local) if tagged.key.slack == 0 => {
                        worker.pool.spawn(task, Priority::Critical, local)?
                    }
                    (task, Some(_)) => costly.push(task),
                    (task, None) => worker.pool.spawn(task, Priority::Ordinary, None)?,
                },
            }
            spent += NODE_NANOS;
            if spent > SLICE_NANOS && !scratch.ready.is_empty() {
                let rest = take(&mut scratch.ready);
                let task = self.task(|_, scratch| {
                    scratch.ready = rest;
                    Ok(())
                });
                worker.pool.spawn(task, Priority::Last, scratch.local)?;
            }
        }
        // A thread pops its newest task first, so push in reverse.
        costly
            .into_iter()
            .rev()
            .try_for_each(|it| worker.pool.spawn(it, Priority::Ordinary, scratch.local))
    }

    fn defer(self: &Arc<Self>, tagged: TaggedNode, scratch: &mut Scratch<'_>) -> Task {
        let inputs = take(&mut scratch.inputs);
        self.task(move |it, scratch| {
            scratch.inputs = inputs;
            it.attempt(tagged, false, false, scratch).map(drop)
        })
    }

    /// Runs a node and completes it, unless it is deferred or paused.
    #[inline(always)]
    fn attempt(
        self: &Arc<Self>,
        tagged: TaggedNode,
        is_dead: bool,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        match self.step.probing() {
            Some(probing) => self.attempt_probed(probing, tagged, is_dead, may_defer, scratch),
            None => self.attempt_as::<false>(tagged, is_dead, may_defer, scratch),
        }
    }

    /// Compiled twice, so that a step with no probe checks for one only once per node.
    #[inline(always)]
    fn attempt_as<const PROBED: bool>(
        self: &Arc<Self>,
        tagged: TaggedNode,
        is_dead: bool,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        let progress = self
            .perform(tagged, is_dead, may_defer, scratch)
            .map_err(|error| self.with_node_context(tagged, error))?;
        if !may_defer {
            // A deferred node takes long, and nothing more may start if the step failed meanwhile.
            self.step.check()?;
        }
        if !matches!(progress, Progress::Costly | Progress::Blocking) {
            scratch.inputs.clear();
        }
        if matches!(progress, Progress::Done(_) | Progress::Dead) {
            let is_dead = matches!(progress, Progress::Dead);
            match PROBED {
                true => self.complete(tagged, is_dead, scratch)?,
                false => self.propagate(tagged, is_dead, scratch)?,
            }
        }
        Ok(progress)
    }

    /// Adds the node and the rank to `error`. If the step is already aborted, returns that cause
    /// instead.
    #[cold]
    fn with_node_context(&self, tagged: TaggedNode, error: Error) -> Error {
        let label = &self.program.instructions[tagged.key.node].label;
        let rank = self.step.worker.endpoint.rank();
        match self.step.worker.endpoint.check_step(self.step.id) {
            Err(first) => first,
            Ok(()) => error.context(format_args!("{label} on rank {rank}")).caused_by(rank),
        }
    }

    /// Hands the outputs in the scratch to their readers, once any probe has seen them.
    #[inline]
    fn complete(
        self: &Arc<Self>,
        tagged: TaggedNode,
        is_dead: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<()> {
        if let Some(probing) = self.step.probing()
            && self.inspect(probing, tagged, is_dead, scratch)?
        {
            return Ok(());
        }
        self.propagate(tagged, is_dead, scratch)
    }

    #[inline]
    fn propagate(
        &self,
        tagged: TaggedNode,
        is_dead: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<()> {
        let instruction = &self.program.instructions[tagged.key.node];
        let is_whole = is_dead || scratch.outputs.len() >= instruction.readers.len();
        ensure!(is_whole, Internal, "{} gave too few outputs", instruction.label);
        let mut iterations = self.iterations.lock();
        iterations.complete(
            &self.program,
            tagged,
            (!is_dead).then_some(&mut scratch.outputs),
            &mut scratch.ready,
        );
        let is_over = iterations.is_over();
        drop(iterations);
        if is_over { self.finish(scratch) } else { Ok(()) }
    }
}

//! Resuming a [`Paused`] node when its receive, queue or function completes.

use std::sync::Arc;

use tensorlane_base::Result;
use tensorlane_rendezvous_rdma::Delivery;
use tensorlane_tensor::{Allocator, Tensor, raw};

use super::{Execution, Paused, Scratch};
use crate::action::Action;
use crate::crossing::CrossEdge;
use crate::iterations::TaggedNode;
use crate::pool::{LocalQueue, Priority};
use crate::state::queue::QueueNode;
use crate::step::Step;
use crate::value::Value;

impl Paused {
    fn step(&self) -> &Arc<Step> {
        &self.execution.step
    }

    /// The edge that this `_Recv` node waits on, if the node belongs to `step`.
    pub fn edge_of(&self, step: &Step) -> Option<usize> {
        (self.step().id == step.id).then(|| self.execution.crossing(self.tagged).edge)
    }

    /// Completes a `_Recv` node on this thread, or on a blocking thread if its tensor must still be
    /// read from a GPU.
    #[inline]
    pub fn receive(self, outcome: Result<Delivery>, scratch: &mut Scratch<'_>) {
        let Self { execution, tagged } = self;
        execution.work(scratch, |it, scratch| {
            let tensor = match outcome?.if_here() {
                Ok(tensor) => tensor,
                Err(delivery) => {
                    let read = move |it: &Arc<Execution>, scratch: &mut Scratch<'_>| {
                        let endpoint = &it.step.worker.endpoint;
                        let tensor =
                            endpoint.gpu().and_then(|gpu| delivery.on_gpu(gpu, it.step.wait()));
                        let tensor = tensor.map_err(|error| it.with_node_context(tagged, error))?;
                        it.step.note_arrival(it.crossing(tagged), tensor.buffer().len())?;
                        scratch.outputs.push(Value::Gpu(tensor));
                        it.complete(tagged, false, scratch)
                    };
                    return it.step.worker.blocking.spawn(it.task(read));
                }
            };
            it.step.note_arrival(it.crossing(tagged), raw::buffer(&tensor).len())?;
            let value = it.crossing(tagged).unpack(tensor, &it.step.worker.endpoint)?;
            let is_dead = value.is_dead();
            scratch.outputs.extend((!is_dead).then_some(value));
            it.complete(tagged, is_dead, scratch)
        });
    }

    /// Completes the node in the pool. `local` is the calling thread's queue, if it is a pool
    /// thread.
    pub fn resume(self, outputs: Result<Vec<Value>>, local: Option<&LocalQueue>) {
        let Self { execution, tagged } = self;
        let task = execution.task(move |it, scratch| {
            scratch.outputs = outputs.map_err(|error| it.with_node_context(tagged, error))?;
            it.complete(tagged, false, scratch)
        });
        if let Err(error) = execution.step.worker.pool.spawn(task, Priority::Ordinary, local) {
            execution.step.fail(error);
        }
    }
}

impl QueueNode for Paused {
    fn has_failed(&self) -> bool {
        self.step().check().is_err()
    }

    fn is_aborted(&self) -> bool {
        self.step().is_aborted()
    }

    fn memory(&self) -> &dyn Allocator {
        &self.step().worker.endpoint
    }

    fn complete(self: Box<Self>, outputs: Result<Vec<Tensor>>) {
        self.resume(outputs.map(|all| all.into_iter().map(Value::Tensor).collect()), None);
    }
}

impl Execution {
    #[inline]
    fn crossing(&self, tagged: TaggedNode) -> &CrossEdge {
        let (Action::Receive(from) | Action::Feed(_, from)) =
            &self.program.instructions[tagged.key.node].action
        else {
            unreachable!("only a receive is posted")
        };
        from
    }
}

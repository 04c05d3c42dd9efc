//! Performs each kind of [`Action`].

use std::fmt::Write;
use std::mem::take;
use std::sync::Arc;

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::COSTLY_NANOS;
use tensorlane_kernels::Kernel;
use tensorlane_rendezvous_rdma::{Channel, Key, Take};

use super::{Awaited, Execution, Feed, Paused, Progress, Scratch};
use crate::action::Action;
use crate::crossing::CrossEdge;
use crate::iterations::TaggedNode;
use crate::ops::QueueOp;
use crate::value::Value;

impl Execution {
    /// Runs one node, whose inputs are in the scratch.
    #[inline(always)]
    pub(super) fn perform(
        self: &Arc<Self>,
        tagged: TaggedNode,
        is_dead: bool,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        let endpoint = &self.step.worker.endpoint;
        let Scratch { inputs, outputs, .. } = &mut *scratch;
        match &self.program.instructions[tagged.key.node].action {
            Action::Send(to) => {
                let value = if is_dead { Some(Value::Dead) } else { inputs.pop() };
                to.send(endpoint, self.key(to, tagged, &mut scratch.name), value)?;
            }
            &Action::Fetch(index) => {
                self.store_fetch(index, inputs.pop().filter(|_| !is_dead).unwrap_or_default())?
            }
            _ if is_dead => return Ok(Progress::Dead),
            Action::Forward => outputs.append(inputs),
            Action::Constant(value) => outputs.push((**value).clone().into()),
            Action::Compute(kernel) => return self.compute(&**kernel, may_defer, scratch),
            Action::Operate(operation) => {
                let cost = if may_defer { operation.cost(inputs) } else { 0 };
                if cost >= COSTLY_NANOS {
                    return Ok(Progress::Costly);
                }
                return operation.run(inputs, endpoint, outputs).map(|()| Progress::Done(cost));
            }
            &Action::Switch(ways) => {
                let way = choose(inputs.pop().unwrap_or_default(), ways)?;
                outputs.resize(ways, Value::Dead);
                outputs[way] = inputs.pop().unwrap_or_default();
            }
            Action::Merge => {
                let index = inputs.iter().position(|input| !input.is_dead()).unwrap_or(0);
                outputs.extend([take(&mut inputs[index]), Value::scalar(index as i32)]);
            }
            Action::Feed(index, from) => {
                let feed = self.call_frame.lock().take_feed(*index, tagged)?;
                match feed {
                    Feed::Given(value) => outputs.push(value),
                    Feed::From(peer) => {
                        let channel = Channel::Step(self.step.id);
                        return self.post(from, Key { peer, channel, name: &from.name }, tagged);
                    }
                    _ => return Ok(Progress::Paused),
                }
            }
            Action::Receive(from) => {
                return self.post(from, self.key(from, tagged, &mut scratch.name), tagged);
            }
            Action::Copy(_) if may_defer => return Ok(Progress::Blocking),
            &Action::Copy(to_gpu) => outputs.push(match inputs.pop().unwrap_or_default() {
                value @ Value::Tensor(_) if to_gpu => {
                    Value::Gpu(value.on_gpu(&*endpoint.gpu()?.arena)?)
                }
                Value::Gpu(tensor) if !to_gpu => {
                    tensor.download(endpoint, self.step.wait())?.into()
                }
                value => value,
            }),
            Action::Queue(op) => return self.use_queue(op, tagged, scratch),
            Action::Collective(_) if may_defer => return Ok(Progress::Blocking),
            Action::Collective(collective) => {
                let mut path = String::new();
                self.write_path(tagged, &mut path);
                outputs.push(self.step.run_collective(collective, take(inputs), &path)?.into());
            }
            Action::Call(function) => {
                self.call(function, self.pause(tagged), scratch)?;
                return Ok(Progress::Paused);
            }
        }
        Ok(Progress::Done(0))
    }

    #[inline]
    fn compute(
        &self,
        kernel: &dyn Kernel,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        let Scratch { inputs, outputs, operands, results, .. } = scratch;
        for input in inputs.drain(..) {
            operands.push(input.tensor()?);
        }
        let cost = if may_defer { kernel.cost(operands) } else { 0 };
        if cost >= COSTLY_NANOS {
            inputs.extend(operands.drain(..).map(Value::Tensor));
            return Ok(if cost == u64::MAX { Progress::Blocking } else { Progress::Costly });
        }
        kernel.run(operands, &self.step.worker.endpoint, results)?;
        operands.clear();
        outputs.extend(results.drain(..).map(Value::Tensor));
        Ok(Progress::Done(cost))
    }

    fn use_queue(
        self: &Arc<Self>,
        op: &QueueOp,
        tagged: TaggedNode,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        let mut inputs = scratch.inputs.iter_mut().map(take);
        let queue = inputs.next().unwrap_or_default().queue()?;
        self.step.note_queue(&queue);
        let node = Box::new(self.pause(tagged));
        let Some(tensors) = op.start(&queue, inputs, node, &self.step.worker.endpoint)? else {
            self.step.note_blocked(queue, op.end());
            return Ok(Progress::Paused);
        };
        scratch.outputs.extend(tensors.into_iter().map(Value::Tensor));
        Ok(Progress::Done(0))
    }

    #[inline]
    fn post(
        self: &Arc<Self>,
        from: &CrossEdge,
        key: Key<'_>,
        tagged: TaggedNode,
    ) -> Result<Progress> {
        let mailbox = self.mailbox.upgrade();
        let mailbox = mailbox.ok_or_else(|| error!(Cancelled, "its step was given up"))?;
        let take = if from.is_on_gpu { Take::Anywhere } else { Take::View };
        mailbox.post_taking(key, take, Awaited::Edge(self.pause(tagged)))?;
        Ok(Progress::Paused)
    }

    fn pause(self: &Arc<Self>, tagged: TaggedNode) -> Paused {
        Paused { execution: self.clone(), tagged }
    }

    /// The rendezvous key of an edge. Loop iterations run in any order, so it includes their
    /// numbers.
    #[inline]
    fn key<'a>(
        &self,
        crossing: &'a CrossEdge,
        tagged: TaggedNode,
        name: &'a mut String,
    ) -> Key<'a> {
        let name = if self.program.frames.len() == 1 {
            &crossing.name
        } else {
            name.clone_from(&crossing.name);
            self.write_path(tagged, name);
            name
        };
        Key { peer: crossing.peer, channel: Channel::Step(self.step.id), name }
    }

    pub(super) fn write_path(&self, tagged: TaggedNode, text: &mut String) {
        self.iterations.lock().path(tagged).for_each(|number| _ = write!(text, ";{number}"));
    }
}

/// The output that a switch's selector picks.
fn choose(selector: Value, ways: usize) -> Result<usize> {
    let selector = selector.tensor()?;
    ensure!(
        selector.shape().is_empty(),
        InvalidArgument,
        "its condition must be a scalar, but is {selector:?}"
    );
    Ok(match selector.as_slice::<bool>() {
        Ok(&[flag]) if ways == 2 => flag.into(),
        Ok(_) => bail!(InvalidArgument, "its selector must be an index"),
        _ => usize::try_from(Value::Tensor(selector).int()?).unwrap_or(ways).min(ways - 1),
    })
}

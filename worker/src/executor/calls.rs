//! Entering and leaving a program: feeding it, fetching from it, and calling and returning from
//! functions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorlane_base::{Result, bail, ensure};
use tensorlane_formats::proto::NameAttrList;
use tensorlane_tensor::{Tensor, raw};

use super::call_frame::Feed;
use super::{Execution, Paused, Scratch};
use crate::pool::{Priority, Task};
use crate::value::Value;

/// The limits on recursion depth, and on the function calls that one step has open.
const MAX_DEPTH: usize = 1000;
const MAX_CALLS: usize = 1 << 16;

impl Execution {
    /// Supplies a feed that was absent at the start.
    pub fn feed(self: &Arc<Self>, index: usize, tensor: Tensor, scratch: &mut Scratch<'_>) {
        self.work(scratch, |it, scratch| {
            let waiting = it.call_frame.lock().put_feed(index, tensor)?;
            if let Some((tagged, tensor)) = waiting {
                scratch.outputs.push(tensor.into());
                it.complete(tagged, false, scratch)?;
            }
            Ok(())
        });
    }

    /// Takes a fetch, if it has been computed. From now on each new fetch wakes the master.
    pub fn take_fetch(&self, index: usize) -> Option<Value> {
        self.call_frame.lock().take_fetch(index)
    }

    /// Stores the input of a `_Retval` node.
    pub(super) fn store_fetch(&self, index: usize, value: Value) -> Result<()> {
        let is_kept = self.depth == 0 && self.step.call.is_some();
        let value = match if is_kept { value.read() } else { value.into_host_value() }? {
            // A view would pin its sender's memory after the step, so copy it.
            Value::Tensor(tensor) if self.depth == 0 => {
                raw::to_owned(&self.step.worker.endpoint, tensor)?.into()
            }
            value => value,
        };
        if self.call_frame.lock().put_fetch(index, value)? {
            self.step.wake_master();
        }
        Ok(())
    }

    /// Starts a function in the pool, so that recursion does not grow the stack.
    pub(super) fn call(
        &self,
        function: &NameAttrList,
        caller: Paused,
        scratch: &mut Scratch<'_>,
    ) -> Result<()> {
        let step = self.step.clone();
        let depth = self.depth + 1;
        let name = &function.name;
        ensure!(
            depth <= MAX_DEPTH,
            ResourceExhausted,
            "the recursion of '{name}' is more than {MAX_DEPTH} calls deep"
        );
        let has_room = step.calls.fetch_add(1, Relaxed) < MAX_CALLS;
        ensure!(
            has_room,
            ResourceExhausted,
            "the recursion of '{name}' has more than {MAX_CALLS} calls open"
        );
        let program = step.program.callee(function, step.worker.build_context())?;
        let feeds = scratch.inputs.drain(..).map(Feed::Given).collect();
        let mailbox = self.mailbox.clone();
        let task = Task(Box::new(move |local| {
            let mut scratch = Scratch { local, ..Scratch::default() };
            Self::begin(&step, &program, mailbox, feeds, Some(caller), &mut scratch);
        }));
        self.step.worker.pool.spawn(task, Priority::Ordinary, scratch.local)
    }

    /// Runs after the last node: ends the step or eager call, or returns to the calling node.
    pub(super) fn finish(&self, scratch: &Scratch<'_>) -> Result<()> {
        if self.depth == 0 && self.step.call.is_none() {
            return self.step.finish();
        }
        let results = self.call_frame.lock().take_results();
        let caller = self.caller.lock().take();
        match caller {
            Some(caller) => {
                self.step.calls.fetch_sub(1, Relaxed);
                caller.resume(Ok(results), scratch.local);
            }
            None if results.iter().any(Value::is_dead) => {
                bail!(InvalidArgument, "a result is of a branch that was not taken")
            }
            None => self.step.finish_call(Ok(results)),
        }
        Ok(())
    }
}

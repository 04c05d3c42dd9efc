//! What goes into and out of a program: a step's feeds and fetches, or a call's arguments and results.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorlane_base::{Rank, Result, bail, ensure, error};
use tensorlane_formats::proto::NameAttrList;
use tensorlane_tensor::{Tensor, raw};

use super::{Execution, Paused, Scratch};
use crate::iterations::Ticket;
use crate::pool::{Lane, Task};
use crate::program::Program;
use crate::value::Value;

/// How deep a function may call itself, and how many of a step's calls may be open at once.
const MAX_DEPTH: usize = 1000;
const MAX_CALLS: usize = 1 << 16;

pub enum Feed {
    Absent,
    Given(Value),
    /// This rank sends it.
    From(Rank),
    AwaitedBy(Ticket),
    Used,
}

pub struct Ports {
    feeds: Vec<Feed>,
    fetches: Vec<Option<Value>>,
    caller: Option<Paused>,
    /// The master waits for single fetches.
    is_partial: bool,
}

impl Ports {
    pub fn new(program: &Program, mut feeds: Vec<Feed>, caller: Option<Paused>) -> Self {
        feeds.resize_with(program.feeds, || Feed::Absent);
        Self { feeds, fetches: vec![None; program.fetches], caller, is_partial: false }
    }

    /// If the feed is absent, `ticket` is completed when it comes.
    pub fn take_feed(&mut self, index: usize, ticket: Ticket) -> Result<Feed> {
        let feed =
            self.feeds.get_mut(index).ok_or_else(|| error!(Internal, "there is no such feed"))?;
        let next = if let Feed::Absent = feed { Feed::AwaitedBy(ticket) } else { Feed::Used };
        Ok(replace(feed, next))
    }
}

impl Execution {
    /// Gives a feed that was left out at the start.
    pub fn feed(self: &Arc<Self>, index: usize, tensor: Tensor, scratch: &mut Scratch<'_>) {
        self.work(scratch, |it, scratch| {
            let mut ports = it.ports.lock();
            match ports.feeds.get_mut(index) {
                Some(feed @ Feed::Absent) => *feed = Feed::Given(tensor.into()),
                Some(&mut Feed::AwaitedBy(ticket)) => {
                    ports.feeds[index] = Feed::Used;
                    drop(ports);
                    scratch.outputs.push(tensor.into());
                    it.complete(ticket, false, scratch)?;
                }
                _ => bail!(InvalidArgument, "feed {index} was given twice"),
            }
            Ok(())
        });
    }

    /// Takes a fetch if it is there. If not, the master is woken when one comes.
    pub fn take_fetch(&self, index: usize) -> Option<Value> {
        let mut ports = self.ports.lock();
        ports.is_partial = true;
        ports.fetches.get_mut(index)?.take()
    }

    /// Keeps the input of a `_Retval`.
    pub(super) fn give(&self, index: usize, value: Value) -> Result<()> {
        let is_kept = self.depth == 0 && self.step.call.is_some();
        let value = match if is_kept { value.read() } else { value.settled() }? {
            // A view would hold its sender's memory past the step.
            Value::Tensor(tensor) if self.depth == 0 => {
                raw::to_owned(&self.step.worker.endpoint, tensor)?.into()
            }
            value => value,
        };
        let mut ports = self.ports.lock();
        *ports
            .fetches
            .get_mut(index)
            .ok_or_else(|| error!(Internal, "there is no such fetch"))? = Some(value);
        if ports.is_partial {
            self.step.wake_master();
        }
        Ok(())
    }

    /// Starts a function in the pool, so that recursion takes no stack.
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
        let program = step.program.callee(function, &step.worker)?;
        let ports =
            Ports::new(&program, scratch.inputs.drain(..).map(Feed::Given).collect(), Some(caller));
        let task = Task(Box::new(move |local| {
            Self::begin(
                &step,
                &program,
                (ports, depth),
                &mut Scratch { local, ..Scratch::default() },
            );
        }));
        self.step.worker.pool.spawn(task, Lane::Ordinary, scratch.local)
    }

    /// Does what follows the last node.
    pub(super) fn finish(&self, scratch: &Scratch<'_>) -> Result<()> {
        if self.depth == 0 && self.step.call.is_none() {
            return self.step.finish();
        }
        let mut ports = self.ports.lock();
        let results: Vec<_> =
            take(&mut ports.fetches).into_iter().map(Option::unwrap_or_default).collect();
        match ports.caller.take() {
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

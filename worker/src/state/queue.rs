//! A first-in, first-out queue, and the nodes that wait on it.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_graph::PartialShape;
use tensorlane_kernels::tensors;
use tensorlane_tensor::{Allocator, DType, Tensor};

use super::elements::MAX_ELEMENTS;

/// The enqueue or dequeue node that a queue holds while it is blocked.
pub trait QueueNode: Send {
    /// Whether its step has failed on this rank.
    fn has_failed(&self) -> bool;

    /// Whether its step has failed, or an abort has arrived that the step has not yet handled.
    fn is_aborted(&self) -> bool;

    /// Where to allocate its outputs.
    fn memory(&self) -> &dyn Allocator;

    /// Completes the node on another thread.
    fn complete(self: Box<Self>, outputs: Result<Vec<Tensor>>);
}

/// A tensor for each component.
pub type Element = Vec<Tensor>;

/// What all nodes that share a queue must agree on.
#[derive(Clone, PartialEq)]
pub struct QueueSpec {
    pub dtypes: Vec<DType>,
    /// Empty if elements may have any shape.
    pub shapes: Vec<PartialShape>,
    pub capacity: Option<usize>,
}

/// Elements go in at the back of a queue, and come out at the front.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum End {
    Back,
    GrpcServer,
}

pub struct Queue {
    pub name: String,
    pub spec: QueueSpec,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    elements: VecDeque<Element>,
    is_closed: bool,
    /// The blocked enqueues, each with the elements that it has yet to add.
    enqueuers: VecDeque<(Waiter, VecDeque<Element>)>,
    dequeuers: VecDeque<(Waiter, DequeueCount)>,
    /// The elements that the first dequeuer has so far. Its batch may exceed the queue's capacity.
    taken: Vec<Element>,
}

struct Waiter {
    node: Box<dyn QueueNode>,
    /// Whether the node's own thread is still inside `change`, and returns the outputs directly.
    is_running: bool,
}

#[derive(Clone, Copy)]
pub enum DequeueCount {
    One,
    /// This many elements, stacked.
    Exactly(usize),
    /// Like `Exactly`, but fewer if the queue is closed.
    UpTo(usize),
}

/// A finished waiter, its count if it was a dequeuer, and its result.
type Completion = (Waiter, Option<DequeueCount>, Result<Vec<Element>>);

impl Queue {
    pub fn new(name: &str, spec: QueueSpec) -> Self {
        Self { name: name.into(), spec, state: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.state.lock().elements.len()
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Whether a node is blocked at `end`, waiting for room or for elements.
    pub fn is_blocked(&self, end: End) -> bool {
        let state = self.state.lock();
        match end {
            End::Back => !state.enqueuers.is_empty(),
            End::GrpcServer => !state.dequeuers.is_empty(),
        }
    }

    fn closed(&self) -> Error {
        error!(Cancelled, "the queue '{}' is closed", self.name)
    }

    /// Returns the node's outputs, or `None` if it has blocked and will be completed later.
    pub fn enqueue(
        &self,
        node: Box<dyn QueueNode>,
        elements: VecDeque<Element>,
    ) -> Result<Option<Vec<Tensor>>> {
        self.change(|state, _| {
            if state.is_closed {
                return Err(self.closed());
            }
            let has_room = self.spec.capacity.is_some()
                || state.elements.len() + elements.len() <= MAX_ELEMENTS;
            ensure!(has_room, ResourceExhausted, "a queue holds at most {MAX_ELEMENTS} elements");
            state.enqueuers.push_back((Waiter { node, is_running: true }, elements));
            Ok(())
        })
    }

    /// Returns the node's outputs, or `None` if it has blocked and will be completed later.
    pub fn dequeue(
        &self,
        node: Box<dyn QueueNode>,
        want: DequeueCount,
    ) -> Result<Option<Vec<Tensor>>> {
        self.change(|state, _| {
            state.dequeuers.push_back((Waiter { node, is_running: true }, want));
            Ok(())
        })
    }

    /// Closes the queue. Blocked enqueues keep waiting, unless `cancels` is set.
    pub fn close(&self, cancels: bool) -> Result<()> {
        let closing = self.change(|state, completions| {
            state.is_closed = true;
            if cancels {
                completions.extend(
                    state
                        .enqueuers
                        .drain(..)
                        .map(|(enqueuer, _)| (enqueuer, None, Err(self.closed()))),
                );
            }
            Ok(())
        });
        closing.map(drop)
    }

    /// Drops the waiters whose steps have failed.
    pub fn drop_failed_waiters(&self) {
        let _ = self.change(|state, _| {
            let is_alive = |it: &Waiter| !it.node.has_failed();
            if state.dequeuers.front().is_some_and(|it| !is_alive(&it.0)) {
                state.put_back();
            }
            state.dequeuers.retain(|it| is_alive(&it.0));
            state.enqueuers.retain(|it| is_alive(&it.0));
            Ok(())
        });
    }

    /// Applies `change` under the lock, and then completes the waiters that it unblocks.
    fn change(
        &self,
        change: impl FnOnce(&mut State, &mut Vec<Completion>) -> Result<()>,
    ) -> Result<Option<Vec<Tensor>>> {
        let mut state = self.state.lock();
        let mut completions = Vec::new();
        change(&mut state, &mut completions)?;
        while self.serve_enqueuer(&mut state, &mut completions)
            | self.serve_dequeuer(&mut state, &mut completions)
        {}
        // If the newest waiter's step has just failed, its cleanup may have run before the waiter
        // was added.
        let State { enqueuers, dequeuers, .. } = &mut *state;
        let newest = enqueuers
            .back_mut()
            .map(|it| &mut it.0)
            .into_iter()
            .chain(dequeuers.back_mut().map(|it| &mut it.0));
        let is_late = newest.fold(false, |late, it| {
            late | (std::mem::take(&mut it.is_running) && it.node.has_failed())
        });
        drop(state);
        let mut own = Ok(None);
        for (waiter, want, elements) in completions {
            let outputs = elements.and_then(|elements| self.outputs(&*waiter.node, want, elements));
            if waiter.is_running { own = outputs.map(Some) } else { waiter.node.complete(outputs) }
        }
        if is_late {
            self.drop_failed_waiters();
        }
        own
    }

    /// Advances the first blocked enqueue. Returns whether anything changed.
    fn serve_enqueuer(&self, state: &mut State, completions: &mut Vec<Completion>) -> bool {
        let Some((enqueuer, rest)) = state.enqueuers.front_mut() else { return false };
        let room = self.spec.capacity.unwrap_or(usize::MAX).saturating_sub(state.elements.len());
        if enqueuer.is_aborted() {
            return state.enqueuers.pop_front().is_some();
        }
        let count = room.min(rest.len());
        state.elements.extend(rest.drain(..count));
        if !rest.is_empty() {
            return count > 0;
        }
        completions.extend(
            state.enqueuers.pop_front().map(|(enqueuer, _)| (enqueuer, None, Ok(Vec::new()))),
        );
        true
    }

    fn serve_dequeuer(&self, state: &mut State, completions: &mut Vec<Completion>) -> bool {
        let Some((dequeuer, want)) = state.dequeuers.front() else { return false };
        if dequeuer.is_aborted() {
            state.put_back();
            return state.dequeuers.pop_front().is_some();
        }
        let want = *want;
        let wanted = if let DequeueCount::Exactly(count) | DequeueCount::UpTo(count) = want {
            count
        } else {
            1
        };
        let count = state.elements.len().min(wanted - state.taken.len());
        state.taken.extend(state.elements.drain(..count));
        let got = state.taken.len();
        let is_exhausted = state.is_closed && state.enqueuers.is_empty();
        let outcome = if got == wanted
            || (is_exhausted && got > 0 && matches!(want, DequeueCount::UpTo(_)))
        {
            Ok(std::mem::take(&mut state.taken))
        } else if is_exhausted {
            state.put_back();
            let name = &self.name;
            Err(error!(
                OutOfRange,
                "the queue '{name}' is closed and has insufficient elements: {got} of {wanted}"
            ))
        } else {
            return count > 0;
        };
        completions.extend(
            state.dequeuers.pop_front().map(|(dequeuer, _)| (dequeuer, Some(want), outcome)),
        );
        true
    }

    fn outputs(
        &self,
        node: &dyn QueueNode,
        want: Option<DequeueCount>,
        mut elements: Vec<Element>,
    ) -> Result<Vec<Tensor>> {
        if let None | Some(DequeueCount::One) = want {
            return Ok(elements.pop().unwrap_or_default());
        }
        let memory = node.memory();
        let QueueSpec { dtypes, shapes, .. } = &self.spec;
        let component = |(index, (&dtype, shape)): (usize, (_, &PartialShape))| match elements
            .is_empty()
        {
            true => tensors::zeros(
                dtype,
                &[vec![0], shape.whole().unwrap_or_default()].concat(),
                memory,
            ),
            false => {
                tensors::stack(&Vec::from_iter(elements.iter().map(|it| it[index].clone())), memory)
            }
        };
        dtypes.iter().zip(shapes).enumerate().map(component).collect()
    }
}

impl Waiter {
    /// An abort and a later step can both arrive before the waiter's step has handled the abort.
    /// The waiter must not take that later step's elements.
    fn is_aborted(&self) -> bool {
        !self.is_running && self.node.is_aborted()
    }
}

impl State {
    fn put_back(&mut self) {
        self.taken.drain(..).rev().for_each(|element| self.elements.push_front(element));
    }
}

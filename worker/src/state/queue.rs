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
pub struct Form {
    pub dtypes: Vec<DType>,
    /// Empty if any will do.
    pub shapes: Vec<PartialShape>,
    pub capacity: Option<usize>,
}

/// Elements go in at the back of a queue, and come out at the front.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum End {
    Back,
    Front,
}

pub struct Queue {
    pub name: String,
    pub form: Form,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    elements: VecDeque<Element>,
    is_closed: bool,
    /// Each with what it has still to put in.
    givers: VecDeque<(Waiter, VecDeque<Element>)>,
    takers: VecDeque<(Waiter, Want)>,
    /// What the first taker has so far, which may be more than the queue holds.
    taken: Vec<Element>,
}

struct Waiter {
    node: Box<dyn QueueNode>,
    /// The thread that runs it is still here, and takes the outcome itself.
    is_present: bool,
}

#[derive(Clone, Copy)]
pub enum Want {
    One,
    /// So many, stacked.
    Exactly(usize),
    /// The same, or fewer if the queue is closed.
    UpTo(usize),
}

/// A waiter that is done; what it wanted, if it was a taker; and what it got.
type Ending = (Waiter, Option<Want>, Result<Vec<Element>>);

impl Queue {
    pub fn new(name: &str, form: Form) -> Self {
        Self { name: name.into(), form, state: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.state.lock().elements.len()
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Whether a node waits there, for room or for elements.
    pub fn is_blocked(&self, end: End) -> bool {
        let state = self.state.lock();
        match end {
            End::Back => !state.givers.is_empty(),
            End::Front => !state.takers.is_empty(),
        }
    }

    fn closed(&self) -> Error {
        error!(Cancelled, "the queue '{}' is closed", self.name)
    }

    /// Gives the node's outputs, or `None` if it has to wait and will be resumed.
    pub fn give(
        &self,
        node: Box<dyn QueueNode>,
        elements: VecDeque<Element>,
    ) -> Result<Option<Vec<Tensor>>> {
        self.change(|state, _| {
            if state.is_closed {
                return Err(self.closed());
            }
            let has_room = self.form.capacity.is_some()
                || state.elements.len() + elements.len() <= MAX_ELEMENTS;
            ensure!(has_room, ResourceExhausted, "a queue holds at most {MAX_ELEMENTS} elements");
            state.givers.push_back((Waiter { node, is_present: true }, elements));
            Ok(())
        })
    }

    /// As `give`.
    pub fn take(&self, node: Box<dyn QueueNode>, want: Want) -> Result<Option<Vec<Tensor>>> {
        self.change(|state, _| {
            state.takers.push_back((Waiter { node, is_present: true }, want));
            Ok(())
        })
    }

    /// Those that were waiting to put something in go on waiting, unless they are cancelled.
    pub fn close(&self, cancels: bool) -> Result<()> {
        let closing = self.change(|state, endings| {
            state.is_closed = true;
            if cancels {
                endings.extend(
                    state.givers.drain(..).map(|(giver, _)| (giver, None, Err(self.closed()))),
                );
            }
            Ok(())
        });
        closing.map(drop)
    }

    /// Drops the waiters whose steps have failed.
    pub fn review(&self) {
        let _ = self.change(|state, _| {
            let is_alive = |it: &Waiter| !it.node.has_failed();
            if state.takers.front().is_some_and(|it| !is_alive(&it.0)) {
                state.put_back();
            }
            state.takers.retain(|it| is_alive(&it.0));
            state.givers.retain(|it| is_alive(&it.0));
            Ok(())
        });
    }

    /// Makes a change, and ends the waits that it lets end.
    fn change(
        &self,
        change: impl FnOnce(&mut State, &mut Vec<Ending>) -> Result<()>,
    ) -> Result<Option<Vec<Tensor>>> {
        let mut state = self.state.lock();
        let mut endings = Vec::new();
        change(&mut state, &mut endings)?;
        while self.serve_giver(&mut state, &mut endings)
            | self.serve_taker(&mut state, &mut endings)
        {}
        // A step that failed just now may have looked for its waiter too early.
        let State { givers, takers, .. } = &mut *state;
        let newest = givers
            .back_mut()
            .map(|it| &mut it.0)
            .into_iter()
            .chain(takers.back_mut().map(|it| &mut it.0));
        let is_late = newest.fold(false, |late, it| {
            late | (std::mem::take(&mut it.is_present) && it.node.has_failed())
        });
        drop(state);
        let mut own = Ok(None);
        for (waiter, want, elements) in endings {
            let outputs = elements.and_then(|elements| self.outputs(&*waiter.node, want, elements));
            if waiter.is_present { own = outputs.map(Some) } else { waiter.node.complete(outputs) }
        }
        if is_late {
            self.review();
        }
        own
    }

    /// Says whether anything changed.
    fn serve_giver(&self, state: &mut State, endings: &mut Vec<Ending>) -> bool {
        let Some((giver, rest)) = state.givers.front_mut() else { return false };
        let room = self.form.capacity.unwrap_or(usize::MAX).saturating_sub(state.elements.len());
        if giver.is_aborted() {
            return state.givers.pop_front().is_some();
        }
        let count = room.min(rest.len());
        state.elements.extend(rest.drain(..count));
        if !rest.is_empty() {
            return count > 0;
        }
        endings.extend(state.givers.pop_front().map(|(giver, _)| (giver, None, Ok(Vec::new()))));
        true
    }

    fn serve_taker(&self, state: &mut State, endings: &mut Vec<Ending>) -> bool {
        let Some((taker, want)) = state.takers.front() else { return false };
        if taker.is_aborted() {
            state.put_back();
            return state.takers.pop_front().is_some();
        }
        let want = *want;
        let wanted = if let Want::Exactly(count) | Want::UpTo(count) = want { count } else { 1 };
        let count = state.elements.len().min(wanted - state.taken.len());
        state.taken.extend(state.elements.drain(..count));
        let got = state.taken.len();
        let is_spent = state.is_closed && state.givers.is_empty();
        let outcome = if got == wanted || (is_spent && got > 0 && matches!(want, Want::UpTo(_))) {
            Ok(std::mem::take(&mut state.taken))
        } else if is_spent {
            state.put_back();
            let name = &self.name;
            Err(error!(
                OutOfRange,
                "the queue '{name}' is closed and has insufficient elements: {got} of {wanted}"
            ))
        } else {
            return count > 0;
        };
        endings.extend(state.takers.pop_front().map(|(taker, _)| (taker, Some(want), outcome)));
        true
    }

    fn outputs(
        &self,
        node: &dyn QueueNode,
        want: Option<Want>,
        mut elements: Vec<Element>,
    ) -> Result<Vec<Tensor>> {
        if let None | Some(Want::One) = want {
            return Ok(elements.pop().unwrap_or_default());
        }
        let memory = node.memory();
        let Form { dtypes, shapes, .. } = &self.form;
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
    /// An abort can have arrived, and a later step with it, before the waiter's step has heard.
    fn is_aborted(&self) -> bool {
        !self.is_present && self.node.is_aborted()
    }
}

impl State {
    fn put_back(&mut self) {
        self.taken.drain(..).rev().for_each(|element| self.elements.push_front(element));
    }
}

//! Keeps program order among the eager calls that use the same variable or queue.
//!
//! Each resource has one wait list, whichever handles the calls reach it by. A queue has two, one
//! for enqueues and one for dequeues. With each of those in order, every dequeue gets the element
//! that program order gives it, and a blocked dequeue does not hold up the enqueue that it needs.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_rendezvous_rdma::StepId;

use crate::state::{End, Queue};
use crate::usage::Usage;
use crate::value::Value;

/// The resource's address and, for a queue, the end. A wait list keeps its resource alive, so the
/// address cannot be reused.
type WaitListId = (usize, Option<End>);

/// How a call uses a resource. Later calls wait for it in every role.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The call waits for earlier calls.
    User,
    /// Like `User`, for a call that uses this end of a queue at most once and does not return the
    /// handle.
    SingleUser,
    /// The call only queries a queue. It waits for earlier calls, unless this end is blocked.
    Observer,
    /// The call may return the handle, and reserves a position for the calls that take that result.
    /// It does not wait.
    PassThrough,
}

struct WaitList {
    state: Value,
    /// Sorted by id, which is program order.
    calls: VecDeque<StepId>,
    observers: Vec<StepId>,
}

/// The wait lists that one call is in.
#[derive(Default)]
pub struct Reservations(SmallVec<[(WaitListId, Role); 2]>);

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct WaitLists {
    all: HashMap<WaitListId, WaitList>,
    /// The calls that may now be able to start.
    pub woken: VecDeque<StepId>,
}

fn address<T>(state: &Arc<T>) -> usize {
    Arc::as_ptr(state).addr()
}

impl WaitLists {
    /// Adds `call` to the wait lists of `state`. Does nothing if that is not a resource.
    pub fn join(
        &mut self,
        call: StepId,
        reservations: &mut Reservations,
        state: &Value,
        usage: Usage,
    ) {
        // Returning a reference variable reads it.
        let passes_through = usage.only_returns() && !matches!(state, Value::Ref(_));
        let whole = if passes_through { Role::PassThrough } else { Role::User };
        let mut enter = |list, role| self.enter(call, reservations, state, list, role);
        match state {
            Value::Ref(it) | Value::Variable(it) => enter((address(it), None), whole),
            Value::Stack(it) => enter((address(it), None), whole),
            Value::Array(it) => enter((address(it), None), whole),
            Value::Queue(it) => {
                for (end, uses) in [(End::Back, usage.enqueues), (End::GrpcServer, usage.dequeues)]
                {
                    let role = match uses {
                        0 if usage.accesses => Role::Observer,
                        0 if usage.returns => Role::PassThrough,
                        0 => continue,
                        1 if !usage.returns => Role::SingleUser,
                        _ => Role::User,
                    };
                    enter((address(it), Some(end)), role);
                }
            }
            _ => {}
        }
    }

    fn enter(
        &mut self,
        call: StepId,
        reservations: &mut Reservations,
        state: &Value,
        id: WaitListId,
        role: Role,
    ) {
        let new =
            || WaitList { state: state.clone(), calls: VecDeque::new(), observers: Vec::new() };
        let list = self.all.entry(id).or_insert_with(new);
        match list.calls.binary_search(&call) {
            Err(at) => {
                list.calls.insert(at, call);
                list.observers.extend((role == Role::Observer).then_some(call));
                reservations.0.push((id, role));
            }
            // The call has two handles to the same resource.
            Ok(_) if role == Role::PassThrough => {}
            Ok(_) => {
                reservations.0.iter_mut().filter(|it| it.0 == id).for_each(|it| it.1 = Role::User)
            }
        }
    }

    /// Whether no earlier call blocks `call`.
    pub fn may_start(&self, call: StepId, reservations: &Reservations) -> bool {
        reservations.0.iter().all(|(id, role)| {
            let list = &self.all[id];
            let is_blocked = || match (&list.state, id.1) {
                (Value::Queue(queue), Some(end)) => queue.is_blocked(end),
                _ => false,
            };
            list.calls.front() == Some(&call)
                || *role == Role::PassThrough
                || (*role == Role::Observer && is_blocked())
        })
    }

    /// Records that `call` is blocked at `end` of `queue`, and lets later calls use the other end.
    /// If this was its only use of `end`, later calls may use that too, since the queue serves
    /// waiters in order.
    pub fn note_blocked(
        &mut self,
        call: StepId,
        reservations: &mut Reservations,
        queue: &Arc<Queue>,
        end: End,
    ) {
        let blocked = (address(queue), Some(end));
        reservations.0.retain(|&mut (id, role)| {
            let stays = id.0 != blocked.0 || (id == blocked && role == Role::User);
            if !stays {
                self.remove(call, id);
            }
            stays
        });
        self.woken.extend(self.all.get(&blocked).into_iter().flat_map(|list| &list.observers));
    }

    pub fn leave(&mut self, call: StepId, reservations: Reservations) {
        reservations.0.into_iter().for_each(|(id, _)| self.remove(call, id));
    }

    fn remove(&mut self, call: StepId, id: WaitListId) {
        let Some(list) = self.all.get_mut(&id) else { return };
        let Ok(at) = list.calls.binary_search(&call) else { return };
        list.calls.remove(at);
        list.observers.retain(|&it| it != call);
        match list.calls.front() {
            None => _ = self.all.remove(&id),
            Some(&next) => self.woken.extend((at == 0).then_some(next)),
        }
    }
}

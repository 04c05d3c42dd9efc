//! A worker's eager calls and their results.
//!
//! Requests arrive in program order, so a request that names a result always finds its slot, though
//! the slot may still be empty. One thread owns these tables. Calls that end on other threads
//! report to it through [`CallEvents`].

mod order;

use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Error, Result, error};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};

use self::order::{Reservations, WaitLists};
use crate::call_events::{CallEvent, CallEvents};
use crate::crossing::send_value;
use crate::executor::{Awaited, Execution, Feed, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol::{
    self, ArgumentTransfer, CallOutcome, HandleId, MASTER, SessionId, Source, outcome_key,
};
use crate::step::Step;
use crate::value::Value;

pub struct Calls {
    endpoint: Endpoint,
    mailbox: Arc<Mailbox<Awaited>>,
    slots: HashMap<HandleId, Slot>,
    open: HashMap<StepId, PendingCall>,
    wait_lists: WaitLists,
    /// The reservations of calls that have failed, but that some thread is still working on.
    stopping: HashMap<StepId, Reservations>,
    pub events: Arc<CallEvents>,
}

struct Slot {
    session: SessionId,
    /// `None` until the call that computes it ends.
    value: Option<Result<Value>>,
    waiters: Vec<Waiter>,
    is_dropped: bool,
}

enum Waiter {
    Argument(StepId, usize),
    ArgumentTransfer(ArgumentTransfer),
}

struct PendingCall {
    step: Arc<Step>,
    reply_step: StepId,
    feeds: Vec<Feed>,
    /// How many arguments are results that have not been computed yet.
    missing: usize,
    reservations: Reservations,
    has_started: bool,
}

impl PendingCall {
    /// Stores an argument. If it is a resource handle, the call joins that resource's wait list.
    fn accept(&mut self, index: usize, argument: Result<Value>, wait_lists: &mut WaitLists) {
        match argument {
            Ok(value) => {
                let usage = self.step.program.usages().given.get(index).copied();
                wait_lists.join(
                    self.step.id,
                    &mut self.reservations,
                    &value,
                    usage.unwrap_or_default(),
                );
                self.feeds[index] = Feed::Given(value);
            }
            Err(error) => _ = self.step.fail_verbatim(error),
        }
    }
}

pub fn closed() -> Error {
    error!(Aborted, "the session is closed")
}

impl Calls {
    /// The calling thread becomes the owner. It must call [`handle_events`](Self::handle_events)
    /// before each wait on `mailbox`.
    pub fn new(endpoint: Endpoint, mailbox: Arc<Mailbox<Awaited>>) -> Self {
        let events = CallEvents::new(Arc::<Mailbox<Awaited>>::downgrade(&mailbox));
        Self {
            endpoint,
            mailbox,
            slots: HashMap::default(),
            open: HashMap::default(),
            wait_lists: WaitLists::default(),
            stopping: HashMap::default(),
            events,
        }
    }

    /// Adds a call. It starts once its local arguments exist and earlier calls have released its
    /// resources.
    pub fn add(
        &mut self,
        step: &Arc<Step>,
        reply_step: StepId,
        sources: &[Source],
        scratch: &mut Scratch<'_>,
    ) {
        let id = step.id;
        let session = step.program.scope.session_info.session;
        for index in 0..step.program.fetches {
            let slot = Slot { session, value: None, waiters: Vec::new(), is_dropped: false };
            self.slots.insert((id, index), slot);
        }
        let mut open = PendingCall {
            step: step.clone(),
            reply_step,
            feeds: sources.iter().map(|_| Feed::Absent).collect(),
            missing: 0,
            reservations: Reservations::default(),
            has_started: false,
        };
        for (state, usage) in &step.program.usages().named {
            self.wait_lists.join(id, &mut open.reservations, state, *usage);
        }
        for (index, &source) in sources.iter().enumerate() {
            self.resolve_argument(source, index, &mut open);
        }
        self.open.insert(id, open);
        self.start_if_ready(id, scratch);
    }

    fn resolve_argument(&mut self, source: Source, index: usize, open: &mut PendingCall) {
        let handle = match source {
            Source::From(rank) => return open.feeds[index] = Feed::From(rank),
            Source::Held(handle) => handle,
        };
        match self.slots.get_mut(&handle) {
            None => open.accept(index, Err(closed()), &mut self.wait_lists),
            Some(Slot { value: Some(it), .. }) => {
                open.accept(index, it.clone(), &mut self.wait_lists)
            }
            Some(Slot { waiters, .. }) => {
                waiters.push(Waiter::Argument(open.step.id, index));
                open.missing += 1;
            }
        }
    }

    fn start_if_ready(&mut self, id: StepId, scratch: &mut Scratch<'_>) {
        let Some(open) = self.open.get_mut(&id) else { return };
        if open.has_started
            || open.missing > 0
            || !self.wait_lists.may_start(id, &open.reservations)
        {
            return;
        }
        open.has_started = true;
        match self.endpoint.check_step(id) {
            Ok(()) => {
                let feeds = std::mem::take(&mut open.feeds);
                Execution::start(&open.step, &self.mailbox, feeds, scratch);
            }
            Err(error) => _ = open.step.fail(error),
        }
    }

    pub fn send_result(&mut self, handle: HandleId, transfer: ArgumentTransfer) {
        match self.slots.get_mut(&handle) {
            Some(Slot { value: Some(value), .. }) => {
                deliver(&self.endpoint, transfer, value.clone())
            }
            Some(Slot { waiters, .. }) => {
                if waiters.len() == waiters.capacity() {
                    // Each fetch that times out leaves a waiter behind, so prune those before
                    // growing.
                    let is_stale = |it: &Waiter| matches!(it, Waiter::ArgumentTransfer(it) if self.endpoint.check_step(it.step).is_err());
                    waiters.retain(|it| !is_stale(it));
                    waiters.reserve(waiters.len());
                }
                waiters.push(Waiter::ArgumentTransfer(transfer));
            }
            None => deliver(&self.endpoint, transfer, Err(closed())),
        }
    }

    pub fn forget(&mut self, handle: HandleId) {
        self.slots.entry(handle).and_modify(|slot| slot.is_dropped = true);
        self.remove_if_unused(handle);
    }

    fn remove_if_unused(&mut self, handle: HandleId) {
        let is_idle = |slot: &Slot| slot.is_dropped && slot.value.is_some();
        if self.slots.get(&handle).is_some_and(is_idle) {
            self.slots.remove(&handle);
        }
    }

    /// Frees a session's results. The master has already aborted its calls.
    pub fn close(&mut self, session: SessionId) {
        self.slots.retain(|_, slot| slot.session != session);
    }

    /// Handles the queued events, and starts the calls that they unblock.
    #[inline]
    pub fn handle_events(&mut self, scratch: &mut Scratch<'_>) {
        while !(self.open.is_empty() && self.stopping.is_empty()) {
            let Some((id, event)) = self.events.pop() else { return };
            match event {
                CallEvent::Blocked(queue, end) => {
                    if let Some(open) = self.open.get_mut(&id) {
                        self.wait_lists.note_blocked(id, &mut open.reservations, &queue, end);
                    }
                }
                CallEvent::Results(results) => {
                    if let Some(open) = self.open.remove(&id) {
                        self.complete(open, results);
                    }
                }
                CallEvent::Stopped => {
                    self.wait_lists.leave(id, self.stopping.remove(&id).unwrap_or_default());
                }
            }
            while let Some(next) = self.wait_lists.woken.pop_front() {
                self.start_if_ready(next, scratch);
            }
        }
    }

    fn complete(&mut self, open: PendingCall, results: Result<Vec<Value>>) {
        let id = open.step.id;
        let shapes = |all: &Vec<Value>| all.iter().map(Value::dims).collect();
        self.report(open.reply_step, id, results.as_ref().map(shapes));
        let mut results = results.map(Vec::into_iter);
        for index in 0..open.step.program.fetches {
            let value = results.as_mut().map(|all| all.next().unwrap_or_default());
            self.fill((id, index), value.map_err(|error| error.clone()));
        }
        if results.is_ok() {
            self.wait_lists.leave(id, open.reservations);
        } else if !open.reservations.is_empty() {
            self.stopping.insert(id, open.reservations);
            open.step.report_stop();
        }
    }

    pub fn report(
        &self,
        reply_step: StepId,
        step: StepId,
        shapes: Result<Vec<Vec<usize>>, &Error>,
    ) {
        let outcome = CallOutcome { step, shapes: shapes.map_err(Into::into) };
        if let Err(error) =
            protocol::send(&self.endpoint, outcome_key(MASTER, reply_step), &outcome)
        {
            self.endpoint.abort_step(reply_step, error.caused_by(self.endpoint.rank()), &[MASTER]);
        }
    }

    fn fill(&mut self, handle: HandleId, value: Result<Value>) {
        let Some(slot) = self.slots.get_mut(&handle) else { return };
        slot.value = Some(value.clone());
        for waiter in std::mem::take(&mut slot.waiters) {
            match waiter {
                Waiter::ArgumentTransfer(transfer) => {
                    deliver(&self.endpoint, transfer, value.clone())
                }
                Waiter::Argument(id, index) => {
                    let Some(open) = self.open.get_mut(&id) else { continue };
                    open.accept(index, value.clone(), &mut self.wait_lists);
                    open.missing -= 1;
                    self.wait_lists.woken.push_back(id);
                }
            }
        }
        self.remove_if_unused(handle);
    }
}

fn deliver(endpoint: &Endpoint, transfer: ArgumentTransfer, value: Result<Value>) {
    if let Err(error) = value.and_then(|it| transfer.with_key(|key| send_value(endpoint, key, it)))
    {
        endpoint.abort_step(transfer.step, error, &[transfer.peer]);
    }
}

//! A worker's eager calls and their results.
//!
//! Orders come in the order in which the program made them, so whatever names a result finds its
//! slot, filled or not. One thread keeps these tables; calls that end on others queue for it.

mod order;

use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Error, Result, error};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};

use self::order::{Lines, Places};
use crate::call_events::{Ended, Ending};
use crate::crossing::send_value;
use crate::executor::{Awaited, Execution, Feed, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol::{self, Gift, HandleId, MASTER, Outcome, SessionId, Source, outcome_key};
use crate::step::Step;
use crate::value::Value;

pub struct Calls {
    endpoint: Endpoint,
    mailbox: Arc<Mailbox<Awaited>>,
    slots: HashMap<HandleId, Slot>,
    open: HashMap<StepId, Open>,
    lines: Lines,
    /// The places of calls that have failed, and not yet stopped.
    stopping: HashMap<StepId, Places>,
    pub ended: Arc<Ended>,
}

struct Slot {
    session: SessionId,
    /// `None` until its call ends.
    value: Option<Result<Value>>,
    waiters: Vec<Waiter>,
    is_dropped: bool,
}

enum Waiter {
    Argument(StepId, usize),
    Gift(Gift),
}

struct Open {
    step: Arc<Step>,
    ledger: StepId,
    feeds: Vec<Feed>,
    /// The arguments that it waits for before it starts.
    missing: usize,
    places: Places,
    has_started: bool,
}

impl Open {
    /// Takes an argument. If that is a handle, the call gets in line for its state.
    fn accept(&mut self, index: usize, argument: Result<Value>, lines: &mut Lines) {
        match argument {
            Ok(value) => {
                let usage = self.step.program.usages().given.get(index).copied();
                lines.join(self.step.id, &mut self.places, &value, usage.unwrap_or_default());
                self.feeds[index] = Feed::Given(value);
            }
            Err(error) => _ = self.step.fail_as_told(error),
        }
    }
}

pub fn closed() -> Error {
    error!(Aborted, "the session is closed")
}

impl Calls {
    /// For the calling thread, which must [`settle`](Self::settle) before each of its waits.
    pub fn new(endpoint: Endpoint, mailbox: Arc<Mailbox<Awaited>>) -> Self {
        let ended = Ended::new(Arc::<Mailbox<Awaited>>::downgrade(&mailbox));
        Self {
            endpoint,
            mailbox,
            slots: HashMap::default(),
            open: HashMap::default(),
            lines: Lines::default(),
            stopping: HashMap::default(),
            ended,
        }
    }

    /// Starts a call, now or when it has what it needs from this worker.
    pub fn add(
        &mut self,
        step: &Arc<Step>,
        ledger: StepId,
        sources: &[Source],
        scratch: &mut Scratch<'_>,
    ) {
        let id = step.id;
        let session = step.program.scope.seat.session;
        for index in 0..step.program.fetches {
            let slot = Slot { session, value: None, waiters: Vec::new(), is_dropped: false };
            self.slots.insert((id, index), slot);
        }
        let mut open = Open {
            step: step.clone(),
            ledger,
            feeds: sources.iter().map(|_| Feed::Absent).collect(),
            missing: 0,
            places: Places::default(),
            has_started: false,
        };
        for (state, usage) in &step.program.usages().named {
            self.lines.join(id, &mut open.places, state, *usage);
        }
        for (index, &source) in sources.iter().enumerate() {
            self.claim(source, index, &mut open);
        }
        self.open.insert(id, open);
        self.start_if_ready(id, scratch);
    }

    fn claim(&mut self, source: Source, index: usize, open: &mut Open) {
        let handle = match source {
            Source::From(rank) => return open.feeds[index] = Feed::From(rank),
            Source::Held(handle) => handle,
        };
        match self.slots.get_mut(&handle) {
            None => open.accept(index, Err(closed()), &mut self.lines),
            Some(Slot { value: Some(it), .. }) => open.accept(index, it.clone(), &mut self.lines),
            Some(Slot { waiters, .. }) => {
                waiters.push(Waiter::Argument(open.step.id, index));
                open.missing += 1;
            }
        }
    }

    fn start_if_ready(&mut self, id: StepId, scratch: &mut Scratch<'_>) {
        let Some(open) = self.open.get_mut(&id) else { return };
        if open.has_started || open.missing > 0 || !self.lines.is_turn_of(id, &open.places) {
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

    pub fn give(&mut self, handle: HandleId, gift: Gift) {
        match self.slots.get_mut(&handle) {
            Some(Slot { value: Some(value), .. }) => deliver(&self.endpoint, gift, value.clone()),
            Some(Slot { waiters, .. }) => {
                if waiters.len() == waiters.capacity() {
                    // A caller who polls leaves one behind each time.
                    let is_stale = |it: &Waiter| matches!(it, Waiter::Gift(it) if self.endpoint.check_step(it.step).is_err());
                    waiters.retain(|it| !is_stale(it));
                    waiters.reserve(waiters.len());
                }
                waiters.push(Waiter::Gift(gift));
            }
            None => deliver(&self.endpoint, gift, Err(closed())),
        }
    }

    pub fn forget(&mut self, handle: HandleId) {
        self.slots.entry(handle).and_modify(|slot| slot.is_dropped = true);
        self.tidy(handle);
    }

    fn tidy(&mut self, handle: HandleId) {
        let is_idle = |slot: &Slot| slot.is_dropped && slot.value.is_some();
        if self.slots.get(&handle).is_some_and(is_idle) {
            self.slots.remove(&handle);
        }
    }

    /// The master has aborted the session's calls.
    pub fn close(&mut self, session: SessionId) {
        self.slots.retain(|_, slot| slot.session != session);
    }

    /// Does all that follows from the calls that have ended.
    #[inline]
    pub fn settle(&mut self, scratch: &mut Scratch<'_>) {
        while !(self.open.is_empty() && self.stopping.is_empty()) {
            let Some((id, ending)) = self.ended.pop() else { return };
            match ending {
                Ending::Blocked(queue, end) => {
                    if let Some(open) = self.open.get_mut(&id) {
                        self.lines.note_blocked(id, &mut open.places, &queue, end);
                    }
                }
                Ending::Results(results) => {
                    if let Some(open) = self.open.remove(&id) {
                        self.conclude(open, results);
                    }
                }
                Ending::Stopped => {
                    self.lines.leave(id, self.stopping.remove(&id).unwrap_or_default());
                }
            }
            while let Some(next) = self.lines.woken.pop_front() {
                self.start_if_ready(next, scratch);
            }
        }
    }

    fn conclude(&mut self, open: Open, results: Result<Vec<Value>>) {
        let id = open.step.id;
        let shapes = |all: &Vec<Value>| all.iter().map(Value::dims).collect();
        self.report(open.ledger, id, results.as_ref().map(shapes));
        let mut results = results.map(Vec::into_iter);
        for index in 0..open.step.program.fetches {
            let value = results.as_mut().map(|all| all.next().unwrap_or_default());
            self.fill((id, index), value.map_err(|error| error.clone()));
        }
        if results.is_ok() {
            self.lines.leave(id, open.places);
        } else if !open.places.is_empty() {
            self.stopping.insert(id, open.places);
            open.step.report_stop();
        }
    }

    pub fn report(&self, ledger: StepId, step: StepId, shapes: Result<Vec<Vec<usize>>, &Error>) {
        let outcome = Outcome { step, shapes: shapes.map_err(Into::into) };
        if let Err(error) = protocol::send(&self.endpoint, outcome_key(MASTER, ledger), &outcome) {
            self.endpoint.abort_step(ledger, error.caused_by(self.endpoint.rank()), &[MASTER]);
        }
    }

    fn fill(&mut self, handle: HandleId, value: Result<Value>) {
        let Some(slot) = self.slots.get_mut(&handle) else { return };
        slot.value = Some(value.clone());
        for waiter in std::mem::take(&mut slot.waiters) {
            match waiter {
                Waiter::Gift(gift) => deliver(&self.endpoint, gift, value.clone()),
                Waiter::Argument(id, index) => {
                    let Some(open) = self.open.get_mut(&id) else { continue };
                    open.accept(index, value.clone(), &mut self.lines);
                    open.missing -= 1;
                    self.lines.woken.push_back(id);
                }
            }
        }
        self.tidy(handle);
    }
}

fn deliver(endpoint: &Endpoint, gift: Gift, value: Result<Value>) {
    if let Err(error) = value.and_then(|it| gift.with_key(|key| send_value(endpoint, key, it))) {
        endpoint.abort_step(gift.step, error, &[gift.peer]);
    }
}

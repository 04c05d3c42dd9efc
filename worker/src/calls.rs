//! A worker's eager calls and their results.
//!
//! Orders come in the order in which the program made them, so whatever names a result finds its
//! slot, filled or not. One thread keeps these tables; calls that end on others queue for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, error};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};

use crate::crossing::send_value;
use crate::executor::{Execution, Feed, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol::{self, Gift, HandleId, MASTER, Outcome, SessionId, Source, outcome_key};
use crate::step::Step;
use crate::value::Value;

pub struct Calls {
    endpoint: Endpoint,
    slots: HashMap<HandleId, Slot>,
    open: HashMap<StepId, Open>,
    /// The variables of calls that have failed, and not yet stopped.
    stopping: HashMap<StepId, SmallVec<[HandleId; 1]>>,
    pub ended: Arc<Ended>,
}

/// The calls that have ended since the keeper of the tables last looked.
pub struct Ended {
    all: Mutex<VecDeque<(StepId, Ending)>>,
    keeper: ThreadId,
}

pub enum Ending {
    Results(Result<Vec<Value>>),
    /// No thread is working on it any more. After a failure that may take as long as a kernel does.
    Stopped,
}

struct Slot {
    session: SessionId,
    /// `None` until its call ends.
    value: Option<Result<Value>>,
    waiters: Vec<Waiter>,
    /// The open calls that take this variable, in order. It is the first one's turn.
    users: VecDeque<StepId>,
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
    /// The arguments and turns that it waits for before it starts.
    missing: usize,
    variables: SmallVec<[HandleId; 1]>,
}

impl Ended {
    pub fn push(&self, step: &Step, ending: Ending) {
        self.all.lock().push_back((step.id, ending));
        if thread::current().id() != self.keeper {
            step.mailbox.upgrade().as_deref().map(Mailbox::poke);
        }
    }

    fn pop(&self) -> Option<(StepId, Ending)> {
        self.all.lock().pop_front()
    }
}

pub fn closed() -> Error {
    error!(Aborted, "the session is closed")
}

impl Calls {
    /// For the calling thread, which must [`settle`](Self::settle) before each of its waits.
    pub fn new(endpoint: Endpoint) -> Self {
        let ended = Arc::new(Ended { all: Mutex::default(), keeper: thread::current().id() });
        Self {
            endpoint,
            slots: HashMap::default(),
            open: HashMap::default(),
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
        let (id, session) = (step.id, step.program.scope.seat.session);
        for index in 0..step.program.fetches {
            let (waiters, users) = Default::default();
            let slot = Slot { session, value: None, waiters, users, is_dropped: false };
            self.slots.insert((id, index), slot);
        }
        let (feeds, variables) = (Vec::with_capacity(sources.len()), SmallVec::new());
        let mut open = Open { step: step.clone(), ledger, feeds, missing: 1, variables };
        for (index, &source) in sources.iter().enumerate() {
            let feed = self.claim(source, index, &mut open);
            open.feeds.push(feed.map_err(|error| step.fail_as_told(error)).unwrap_or(Feed::Absent));
        }
        self.open.insert(id, open);
        self.advance(id, scratch);
    }

    fn claim(&mut self, source: Source, index: usize, open: &mut Open) -> Result<Feed> {
        let handle = match source {
            Source::From(rank) => return Ok(Feed::From(rank)),
            Source::Held(handle) | Source::State(handle) => handle,
        };
        let slot = self.slots.get_mut(&handle).ok_or_else(closed)?;
        // A call may wait in a queue for one that comes later.
        let is_queue = matches!(slot.value, Some(Ok(Value::Queue(_))));
        let takes_turns = matches!(source, Source::State(_)) && !is_queue;
        if takes_turns && slot.users.back() != Some(&open.step.id) {
            open.missing += usize::from(!slot.users.is_empty());
            open.variables.push(handle);
            slot.users.push_back(open.step.id);
        }
        if let Some(value) = &slot.value {
            return value.clone().map(Feed::Given);
        }
        slot.waiters.push(Waiter::Argument(open.step.id, index));
        open.missing += 1;
        Ok(Feed::Absent)
    }

    /// Counts one thing less that a call waits for.
    fn advance(&mut self, id: StepId, scratch: &mut Scratch<'_>) {
        let Some(Open { step, feeds, missing, .. }) = self.open.get_mut(&id) else { return };
        *missing -= 1;
        if *missing == 0 {
            match self.endpoint.check_step(id) {
                Ok(()) => _ = Execution::start(step, std::mem::take(feeds), scratch),
                Err(error) => _ = step.fail(error),
            }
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
        let is_idle =
            |slot: &Slot| slot.is_dropped && slot.value.is_some() && slot.users.is_empty();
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
            match self.ended.pop() {
                None => return,
                Some((id, Ending::Results(results))) => {
                    self.open
                        .remove(&id)
                        .into_iter()
                        .zip([results])
                        .for_each(|it| self.conclude(it.0, it.1, scratch));
                }
                Some((id, Ending::Stopped)) => {
                    let variables = self.stopping.remove(&id).unwrap_or_default();
                    self.pass_turns(id, &variables, scratch);
                }
            }
        }
    }

    fn conclude(&mut self, open: Open, results: Result<Vec<Value>>, scratch: &mut Scratch<'_>) {
        let (id, shapes) = (open.step.id, |all: &Vec<Value>| all.iter().map(Value::dims).collect());
        self.report(open.ledger, id, results.as_ref().map(shapes));
        let mut results = results.map(Vec::into_iter);
        for index in 0..open.step.program.fetches {
            let value = results.as_mut().map(|all| all.next().unwrap_or_default());
            self.fill((id, index), value.map_err(|error| error.clone()), scratch);
        }
        if results.is_ok() {
            self.pass_turns(id, &open.variables, scratch);
        } else if !open.variables.is_empty() {
            self.stopping.insert(id, open.variables);
            open.step.report_stop();
        }
    }

    fn pass_turns(&mut self, id: StepId, variables: &[HandleId], scratch: &mut Scratch<'_>) {
        for &handle in variables {
            let Some(Slot { users, .. }) = self.slots.get_mut(&handle) else { continue };
            let place = users.binary_search(&id).inspect(|&place| _ = users.remove(place));
            if let (Ok(0), Some(&next)) = (place, users.front()) {
                self.advance(next, scratch);
            }
            self.tidy(handle);
        }
    }

    pub fn report(&self, ledger: StepId, step: StepId, shapes: Result<Vec<Vec<usize>>, &Error>) {
        let outcome = Outcome { step, shapes: shapes.map_err(Into::into) };
        if let Err(error) = protocol::send(&self.endpoint, outcome_key(MASTER, ledger), &outcome) {
            self.endpoint.abort_step(ledger, error.caused_by(self.endpoint.rank()), &[MASTER]);
        }
    }

    fn fill(&mut self, handle: HandleId, value: Result<Value>, scratch: &mut Scratch<'_>) {
        let Some(slot) = self.slots.get_mut(&handle) else { return };
        slot.value = Some(value.clone());
        let waiters = std::mem::take(&mut slot.waiters);
        if let Ok(Value::Queue(_)) = value {
            // They took it for a variable.
            std::mem::take(&mut slot.users)
                .into_iter()
                .skip(1)
                .for_each(|id| self.advance(id, scratch));
        }
        for waiter in waiters {
            match waiter {
                Waiter::Gift(gift) => deliver(&self.endpoint, gift, value.clone()),
                Waiter::Argument(id, index) => {
                    let Some(open) = self.open.get_mut(&id) else { continue };
                    match value.clone() {
                        Ok(value) => open.feeds[index] = Feed::Given(value),
                        Err(error) => _ = open.step.fail_as_told(error),
                    }
                    self.advance(id, scratch);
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

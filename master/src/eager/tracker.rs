//! Tracks the open eager calls, and receives their outcomes from the workers.
//!
//! There is no progress thread. One of the waiting threads receives for all of them, so a single
//! caller never pays for a wake-up.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, Wait, list_ranks, unparker};
use tensorlane_rendezvous_rdma::{Delivery, Inbox, StepId, Take};
use tensorlane_worker::protocol::{self, CallOutcome, ProgramId, SessionId, outcome_key};

use crate::env::MasterEnv;

/// With this many calls open, a new one waits for one of them to end.
const MAX_OPEN: usize = 1 << 14;
/// A caller that never waits polls for outcomes once in this many calls.
const POLL_INTERVAL: usize = 64;

type Shapes = Vec<Vec<usize>>;

/// The state of one call.
pub struct Progress {
    pub step: StepId,
    pub program: ProgramId,
    pub workers: Arc<[Rank]>,
    /// One for each partition, set when that ends.
    pub outcomes: SmallVec<[OnceLock<Result<Shapes>>; 1]>,
    pub name: Arc<str>,
    pub origin: &'static Location<'static>,
    /// Whether the caller awaits or has cancelled the call, so that `finish` need not report its
    /// failure.
    pub is_observed: AtomicBool,
    /// The ranks outside the call that own some of its arguments.
    pub owners: SmallVec<[Rank; 2]>,
}

impl Progress {
    /// The first error, or success once every partition has succeeded. `None` until then.
    pub fn outcome(&self) -> Option<Result<()>> {
        let known = self.outcomes.iter().filter_map(OnceLock::get);
        let error = known.clone().find_map(|it| it.as_ref().err());
        error.cloned().map(Err).or((known.count() == self.outcomes.len()).then_some(Ok(())))
    }

    /// Adds to a timeout or a cancellation the ranks that have not finished the call.
    pub fn explain(&self, error: Error) -> Error {
        let late = self.workers.iter().zip(&self.outcomes).filter(|it| it.1.get().is_none());
        let late = Vec::from_iter(late.map(|it| *it.0));
        let ranks = list_ranks(if late.is_empty() { &self.workers } else { &late });
        let inputs = match late.is_empty() || self.owners.is_empty() {
            true => String::new(),
            false => format!(", which takes input from {}", list_ranks(&self.owners)),
        };
        self.with_call_site(Error::new(
            error.kind(),
            format_args!("{error}, waiting for {ranks}{inputs}"),
        ))
    }

    /// Prefixes an error with the call's file, line and name, as a worker does for its own errors.
    pub fn with_call_site(&self, error: Error) -> Error {
        error.context(format_args!("{}:{}: {}", self.origin.file(), self.origin.line(), self.name))
    }
}

pub struct CallTracker {
    /// A step that never ends, on whose channel the workers send outcomes.
    pub step: StepId,
    env: Arc<MasterEnv>,
    inbox: Inbox,
    /// The limit on open calls. Each call and outcome counts against a connection's offer limit.
    most: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<StepId, Arc<Progress>>,
    /// For each rank, whether a receive for its next outcome is posted.
    is_posted: Vec<bool>,
    has_receiver: bool,
    sleepers: Vec<Thread>,
    since_poll: usize,
    newest_program: ProgramId,
    /// The failure of the earliest call that nobody awaited.
    failure: Option<(StepId, Error)>,
}

impl CallTracker {
    pub fn new(env: &Arc<MasterEnv>, session: SessionId) -> Result<Self> {
        let endpoint = env.endpoint();
        Ok(Self {
            inbox: endpoint.inbox()?,
            step: env.steps.open_call(session, Arc::default())?,
            env: env.clone(),
            most: MAX_OPEN.min(endpoint.settings().offer_limit / 16),
            state: Mutex::new(State {
                is_posted: vec![false; endpoint.size()],
                ..State::default()
            }),
        })
    }

    /// Waits until the number of open calls is below the limit.
    pub fn make_room(&self, wait: Wait<'_>) -> Result<()> {
        let mut state = self.state.lock();
        state.since_poll += 1;
        if state.open.len() >= POLL_INTERVAL && state.since_poll >= POLL_INTERVAL {
            state.since_poll = 0;
            self.poll(&mut state);
        }
        self.until_locked(state, wait, |state| (state.open.len() < self.most).then_some(()))
            .map_err(|error| self.name_oldest(error))
    }

    /// The number of calls whose outcomes have not all been received.
    pub fn len(&self) -> usize {
        self.state.lock().open.len()
    }

    /// Starts tracking a call. This must come before the call is sent to its workers.
    pub fn add(&self, call: &Arc<Progress>) -> Result<()> {
        let mut state = self.state.lock();
        // The loss of a worker's old process must not be taken for news of this call.
        if state.newest_program < call.program {
            state.newest_program = call.program;
            self.poll(&mut state);
        }
        call.workers.iter().try_for_each(|&worker| self.post(&mut state, worker))?;
        state.open.insert(call.step, call.clone());
        self.end_if_over(&mut state, call);
        Ok(())
    }

    /// Fails the partitions of the workers that the call could not be sent to.
    pub fn give_up(&self, call: &Arc<Progress>, unreached: &[Rank], error: &Error) {
        let mut state = self.state.lock();
        unreached
            .iter()
            .for_each(|&rank| self.record_outcome(&mut state, call, rank, Err(error.clone())));
        self.inbox.poke();
    }

    /// Handles the outcomes that have arrived, without blocking.
    pub fn catch_up(&self) {
        self.poll(&mut self.state.lock());
    }

    /// Waits for the calls that are open now. Returns, once, the first failure that nobody awaited.
    pub fn finish(&self, wait: Wait<'_>) -> Result<()> {
        let state = self.state.lock();
        let last = state.open.keys().next_back().copied();
        let is_over = |state: &State| state.open.keys().next().is_none_or(|&it| Some(it) > last);
        let failure =
            self.until_locked(state, wait, |state| is_over(state).then(|| state.failure.take()));
        failure.map_err(|error| self.name_oldest(error))?.map_or(Ok(()), |(_, error)| Err(error))
    }

    #[cold]
    fn name_oldest(&self, error: Error) -> Error {
        let open = &self.state.lock().open;
        let Some(oldest) = open.values().next() else { return error };
        oldest.explain(error).context(format_args!("the oldest of {} unfinished calls", open.len()))
    }

    /// Receives outcomes until `goal` returns `Some`.
    pub fn until<T>(&self, wait: Wait<'_>, goal: impl Fn() -> Option<T>) -> Result<T> {
        goal().map_or_else(|| self.until_locked(self.state.lock(), wait, |_| goal()), Ok)
    }

    fn until_locked<T>(
        &self,
        mut state: MutexGuard<'_, State>,
        wait: Wait<'_>,
        mut goal: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T> {
        loop {
            if let Some(reached) = goal(&mut state) {
                return Ok(reached);
            }
            if state.has_receiver {
                let _watch = wait.watch(unparker);
                let me = thread::current();
                let left = wait.check()?;
                state.sleepers.retain(|it| it.id() != me.id());
                state.sleepers.push(me);
                MutexGuard::unlocked(&mut state, || {
                    left.map_or_else(thread::park, thread::park_timeout)
                });
            } else {
                // A steady stream of other threads' outcomes could otherwise keep this thread past
                // its deadline.
                wait.check()?;
                self.receive_one(&mut state, wait)?;
            }
        }
    }

    fn poll(&self, state: &mut MutexGuard<'_, State>) {
        while !state.has_receiver && self.receive_one(state, Wait::within(Duration::ZERO)).is_ok() {
        }
    }

    fn receive_one(&self, state: &mut MutexGuard<'_, State>, wait: Wait<'_>) -> Result<()> {
        state.has_receiver = true;
        let heard = MutexGuard::unlocked(state, || self.inbox.next(wait));
        state.has_receiver = false;
        state.sleepers.drain(..).for_each(|it| it.unpark());
        if let Some((worker, delivery)) = heard? {
            state.is_posted[worker] = false;
            if let Err(error) = delivery.and_then(|it| self.handle_outcome(state, worker, it)) {
                self.fail_calls_on(state, worker, &self.env.explain(error));
            }
        }
        Ok(())
    }

    fn post(&self, state: &mut State, worker: Rank) -> Result<()> {
        if std::mem::replace(&mut state.is_posted[worker], true) {
            return Ok(());
        }
        self.inbox.post(Take::Copy, [(worker, outcome_key(worker, self.step))].into_iter())
    }

    fn handle_outcome(&self, state: &mut State, worker: Rank, delivery: Delivery) -> Result<()> {
        let CallOutcome { step, shapes } =
            protocol::parse(worker, &delivery.on_host(Wait::FOREVER)?)?;
        if let Some(call) = state.open.get(&step).cloned() {
            self.record_outcome(
                state,
                &call,
                worker,
                shapes.map_err(|it| self.env.explain(it.into())),
            );
        }
        self.post(state, worker)
    }

    #[cold]
    fn fail_calls_on(&self, state: &mut State, worker: Rank, error: &Error) {
        let its = state.open.values().filter(|call| call.workers.contains(&worker));
        for call in Vec::from_iter(its.cloned()) {
            let error = call.with_call_site(error.clone());
            self.env.endpoint().abort_step(call.step, error.clone(), &call.workers);
            self.record_outcome(state, &call, worker, Err(error));
        }
    }

    fn record_outcome(
        &self,
        state: &mut State,
        call: &Progress,
        worker: Rank,
        outcome: Result<Shapes>,
    ) {
        let Ok(part) = call.workers.binary_search(&worker) else { return };
        let outcome = call.outcomes[part].get_or_init(|| outcome);
        if let Err(error) = outcome
            && !call.is_observed.load(Relaxed)
            && state.failure.as_ref().is_none_or(|(first, _)| call.step < *first)
        {
            state.failure = Some((call.step, error.clone()));
        }
        self.end_if_over(state, call);
    }

    fn end_if_over(&self, state: &mut State, call: &Progress) {
        if call.outcomes.iter().all(|it| it.get().is_some()) {
            state.open.remove(&call.step);
            self.env.steps.end_call(call.step);
        }
    }
}

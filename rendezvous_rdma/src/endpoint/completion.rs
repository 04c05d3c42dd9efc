//! Waiting for requests without taking their results: for any or all of several, or as a future does.

use std::sync::Arc;
use std::task::Waker;

use tensorlane_base::{Result, Wait, Watch, unparker};

use super::handle::Endpoint;
use crate::ending::Ending;
use crate::job::Job;
use crate::machine::Goal;
use crate::progress::AlarmId;
use crate::request::{Outcome, RequestId, Stage};

/// Says when a request has ended or been given up. Any thread may hold a clone, and for any time.
///
/// The default is for work that no endpoint does, and that calls [`finish`](Self::finish).
#[derive(Clone, Default)]
pub struct Completion {
    endpoint: Option<Endpoint>,
    ending: Arc<Ending>,
}

/// Keeps a waker until it has been woken, or this drops.
pub struct Subscription {
    completion: Completion,
    waker: Waker,
    alarm: Option<AlarmId>,
    _watch: Option<Watch<'static>>,
}

impl Completion {
    /// With no `id`, the request has ended.
    pub(super) fn of_request(endpoint: &Endpoint, id: Option<RequestId>) -> Self {
        let completion = Self { endpoint: Some(endpoint.clone()), ending: Arc::default() };
        let Some((id, mut state)) = id.zip(endpoint.lock().ok()) else {
            completion.finish(false);
            return completion;
        };
        let request = &mut state.machine.transfers.requests[id];
        match &request.stage {
            Stage::Done(outcome) => completion.finish(matches!(outcome, Outcome::Failed(..))),
            _ => request.ending = Some(completion.ending.clone()),
        }
        completion
    }

    /// Ends it, and tells its listeners on this thread.
    pub fn finish(&self, has_failed: bool) {
        let listeners = self.ending.end(has_failed);
        listeners.wakers.into_iter().for_each(Waker::wake);
        listeners.callbacks.into_iter().for_each(|callback| callback());
    }

    /// Whether it is known to have ended.
    pub fn has_ended(&self) -> bool {
        self.ending.order().is_some()
    }

    /// Has `waker` woken when it ends, or when `wait` does. To miss neither, look at both after this.
    pub fn subscribe(&self, waker: &Waker, wait: Wait<'_>) -> Result<Subscription> {
        let mut alarm = None;
        if let Some(endpoint) = &self.endpoint {
            endpoint.check_origin()?;
            endpoint.0.threads.wakers.start()?;
            if let Some(deadline) = wait.deadline() {
                let waker = waker.clone();
                let state = &mut *endpoint.lock()?;
                alarm =
                    Some(state.alarms.set(&mut state.machine.transfers.context, deadline, waker));
            }
        }
        let kept = waker.clone();
        self.ending.listen(|listeners| listeners.wakers.push(kept));
        let _watch = wait.watch_owned(waker);
        Ok(Subscription { completion: self.clone(), waker: waker.clone(), alarm, _watch })
    }

    /// Wakes `waker` once it has ended, which may be now.
    pub(super) fn wake_on_end(&self, waker: Waker) {
        if !self.ending.listen(|listeners| listeners.wakers.push(waker.clone())) {
            waker.wake();
        }
    }

    /// Has `callback` run once it has ended, on its world's thread for callbacks.
    pub fn on_end(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        if let Some(endpoint) = &self.endpoint {
            endpoint.check_origin()?;
            endpoint.0.threads.callbacks.start()?;
        }
        let mut callback = Some(Box::new(callback) as _);
        self.ending.listen(|listeners| listeners.callbacks.extend(callback.take()));
        match (callback, &self.endpoint) {
            (None, _) => {}
            (Some(due), None) => due(),
            (Some(due), Some(endpoint)) => {
                endpoint.lock()?.machine.transfers.context.jobs.push_back(Job::Callback(due));
            }
        }
        Ok(())
    }

    /// Waits until one has ended, and gives the index of the first to have. There must be some.
    pub fn wait_any(all: &[&Self], wait: Wait<'_>) -> Result<usize> {
        let first = || {
            let ended =
                all.iter().zip(0..).filter_map(|(it, index)| Some((it.ending.order()?, index)));
            ended.min().map(|(_, index)| index)
        };
        wait_until(all, wait, first).map_err(|error| {
            error.context(format_args!("waiting for any of {} pending calls", all.len()))
        })
    }

    /// Waits until all have ended, or one has failed. Gives the index of that one.
    pub fn wait_all(all: &[&Self], wait: Wait<'_>) -> Result<Option<usize>> {
        let mut ended = 0;
        let mut failures = None;
        let first_failure = || {
            let failed = all.iter().zip(0..).filter(|(it, _)| it.ending.has_failed());
            failed.min_by_key(|(it, _)| it.ending.order()).map(|(_, index)| index)
        };
        let outcome = || {
            ended += all[ended..].iter().take_while(|it| it.has_ended()).count();
            let may_have_failed = failures.replace(Ending::failures()) != failures;
            if ended == all.len() {
                return Some(first_failure());
            }
            may_have_failed.then(first_failure)?.map(Some)
        };
        wait_until(all, wait, outcome).map_err(|error| {
            let left = all.iter().filter(|it| !it.has_ended()).count();
            let count = all.len();
            error.context(format_args!("waiting for {left} of {count} pending calls"))
        })
    }
}

/// Waits until `look` gives something, which it does only after one of `all` has ended.
fn wait_until<T>(
    all: &[&Completion],
    wait: Wait<'_>,
    mut look: impl FnMut() -> Option<T>,
) -> Result<T> {
    if let Some(found) = look() {
        return Ok(found);
    }
    if let Some(endpoint) = shared_endpoint(all) {
        let mut state = endpoint.lock()?;
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            let seen = state.machine.transfers.context.totals.endings;
            state.wait(Goal::Ending(seen), wait)?;
        }
    }
    // A thread can drive only one world, so this leaves them all to their service threads.
    let waker = unparker();
    let _watch = wait.watch(|| waker.clone());
    let subscriptions = all.iter().map(|it| it.subscribe(&waker, Wait::FOREVER));
    let _subscriptions = subscriptions.collect::<Result<Vec<_>>>()?;
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        wait.park()?;
    }
}

fn shared_endpoint<'a>(all: &[&'a Completion]) -> Option<&'a Endpoint> {
    let first = all.first()?.endpoint.as_ref()?;
    let is_first = |endpoint: &Endpoint| Arc::ptr_eq(&endpoint.0, &first.0);
    all.iter().all(|it| it.endpoint.as_ref().is_some_and(is_first)).then_some(first)
}

impl Subscription {
    /// Whether it wakes the same task as `waker`.
    pub fn will_wake(&self, waker: &Waker) -> bool {
        self.waker.will_wake(waker)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let endpoint = self.completion.endpoint.as_ref();
        if endpoint.is_some_and(Endpoint::is_inherited) {
            return;
        }
        // These are dropped with no lock held.
        let mut removed = None;
        self.completion.ending.listen(|listeners| {
            let place = listeners.wakers.iter().position(|it| it.will_wake(&self.waker));
            removed = place.map(|place| listeners.wakers.swap_remove(place));
        });
        let alarm = endpoint.zip(self.alarm).and_then(|(it, id)| it.lock().ok()?.alarms.clear(id));
        drop((removed, alarm));
    }
}

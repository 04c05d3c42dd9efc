//! The sessions, callables and partial runs that clients hold handles to, and the limits on their
//! number.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_debugger::Allowance;
use tensorlane_master::{Inspect, PartialRun, Prepared, Session};

use crate::wire::proto::RunOptions;

pub const MAX_STEPS: usize = 512;
pub const MAX_SESSIONS: usize = 4096;
pub const MAX_CALLABLES: usize = 16_384;
pub const MAX_PARTIAL_RUNS: usize = 1024;
/// How many of the latest request ids are remembered.
const RECENT_IDS: usize = 32_768;

/// A counting semaphore that fails at its limit instead of waiting.
pub struct Quota {
    taken: Arc<AtomicUsize>,
    limit: usize,
    what: &'static str,
}

pub struct Permit(Arc<AtomicUsize>);

impl Quota {
    pub fn new(limit: usize, what: &'static str) -> Self {
        Self { taken: Arc::default(), limit, what }
    }

    pub fn take(&self) -> Result<Permit> {
        let Self { taken, limit, what } = self;
        let one_more = |count| (count < *limit).then(|| count + 1);
        let had_room = taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok();
        ensure!(had_room, ResourceExhausted, "the server has its limit of {limit} {what}");
        Ok(Permit(taken.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Detects duplicate requests. A client resends a request if its connection breaks, and a step must
/// not run twice.
#[derive(Default)]
pub struct RecentIds(Mutex<(HashSet<i64>, VecDeque<i64>)>);

impl RecentIds {
    /// Fails if `id` has been seen. 0 means that the request has none.
    pub fn note(&self, id: i64) -> Result<()> {
        if id != 0 {
            let (seen, order) = &mut *self.0.lock();
            ensure!(seen.insert(id), Aborted, "request {id} was received twice, and ran only once");
            if order.len() == RECENT_IDS {
                order.pop_front().map(|oldest| seen.remove(&oldest));
            }
            order.push_back(id);
        }
        Ok(())
    }
}

pub struct Callable {
    pub prepared: Arc<Prepared>,
    pub options: RunOptions,
    pub inspect: Option<Inspect>,
    pub _permit: Permit,
}

/// A client's session.
pub struct ClientSession {
    pub session: Session,
    /// The default for calls that set no timeout.
    pub timeout: Option<Duration>,
    /// Locked while the graph is extended.
    pub version: Mutex<i64>,
    pub callables: Mutex<BTreeMap<i64, Arc<Callable>>>,
    /// A run is removed from this map while a call is using it.
    pub partial_runs: Mutex<BTreeMap<String, (PartialRun, Permit)>>,
    /// The disk quota for the session's debug dumps.
    pub dumps: Arc<Allowance>,
    handles: AtomicI64,
    used: Mutex<Instant>,
    _permit: Permit,
}

impl ClientSession {
    pub fn new(
        session: Session,
        timeout: Option<Duration>,
        dumps: Arc<Allowance>,
        _permit: Permit,
    ) -> Self {
        let used = Mutex::new(Instant::now());
        Self {
            session,
            timeout,
            version: Mutex::new(0),
            callables: Mutex::default(),
            partial_runs: Mutex::default(),
            dumps,
            handles: AtomicI64::new(0),
            used,
            _permit,
        }
    }

    pub fn new_handle(&self) -> i64 {
        self.handles.fetch_add(1, Ordering::Relaxed) + 1
    }
}

/// A guard that keeps a session from counting as idle.
pub struct InUse(Arc<ClientSession>);

impl Deref for InUse {
    type Target = ClientSession;

    fn deref(&self) -> &ClientSession {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        *self.0.used.lock() = Instant::now();
    }
}

pub struct Sessions {
    by_handle: Mutex<BTreeMap<String, Arc<ClientSession>>>,
    idle_timeout: Duration,
}

impl Sessions {
    pub fn new(idle_timeout: Duration) -> Self {
        Self { by_handle: Mutex::default(), idle_timeout }
    }

    /// Handles are random, so that one from an earlier server finds nothing.
    pub fn add(&self, entry: ClientSession) -> Result<String> {
        let mut bits = [0; 16];
        getrandom::fill(&mut bits).map_err(std::io::Error::from)?;
        let handle = format!("{:032x}", u128::from_ne_bytes(bits));
        self.by_handle.lock().insert(handle.clone(), Arc::new(entry));
        Ok(handle)
    }

    pub fn get(&self, handle: &str) -> Result<InUse> {
        self.by_handle.lock().get(handle).cloned().map(InUse).ok_or_else(|| self.missing(handle))
    }

    pub fn close(&self, handle: &str) -> Result<()> {
        let entry = self.by_handle.lock().remove(handle);
        entry.map(|entry| _ = entry.session.close()).ok_or_else(|| self.missing(handle))
    }

    pub fn close_all(&self) {
        let all = std::mem::take(&mut *self.by_handle.lock());
        all.into_values().for_each(|entry| _ = entry.session.close());
    }

    /// Closes the sessions that have been idle too long. Returns how long to wait before checking
    /// again.
    pub fn close_idle(&self) -> Duration {
        let mut idle = Vec::new();
        self.by_handle.lock().retain(|_, entry| {
            let stays =
                Arc::strong_count(entry) > 1 || entry.used.lock().elapsed() < self.idle_timeout;
            idle.extend((!stays).then(|| entry.clone()));
            stays
        });
        idle.into_iter().for_each(|entry| _ = entry.session.close());
        (self.idle_timeout / 8).clamp(Duration::from_millis(10), Duration::from_secs(60))
    }

    fn missing(&self, handle: &str) -> Error {
        error!(
            Aborted,
            "session '{handle:.64}' is not found: it was closed or reset, it was idle for {}, or \
             the server has restarted",
            humantime::format_duration(self.idle_timeout)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_ids_are_refused() {
        let ids = RecentIds::default();
        (1..=RECENT_IDS as i64 + 1).for_each(|id| ids.note(id).unwrap());
        assert_eq!(
            [2, 0, 0, 1, 1].map(|id| ids.note(id).is_ok()),
            [false, true, true, true, false]
        );
        assert_eq!(ids.0.lock().0.len(), RECENT_IDS);
    }
}

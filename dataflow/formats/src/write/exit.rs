//! Removing temporary files when the program is about to exit on a signal.
//!
//! Signals belong to the program, so none of this is active until it calls [`track_writes`].

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::{AtFlags, unlinkat};

/// How long an exit waits for renames in progress. Interrupting one is still safe.
const LONGEST_DELAY: Duration = Duration::from_secs(5);

static IS_TRACKING: AtomicBool = AtomicBool::new(false);
static WRITES: Mutex<Writes> = Mutex::new(Writes { delays: 0, next_id: 0, names: BTreeMap::new() });
static DELAY_ENDED: Condvar = Condvar::new();

struct Writes {
    delays: usize,
    next_id: u64,
    /// Each temporary name with its folder.
    names: BTreeMap<u64, (OwnedFd, OsString)>,
}

fn writes() -> Option<MutexGuard<'static, Writes>> {
    IS_TRACKING.load(Relaxed).then(|| WRITES.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Starts recording writes, for [`abandon_writes`].
pub fn track_writes() {
    IS_TRACKING.store(true, Relaxed);
}

/// Waits for renames in progress, removes unfinished temporary files, and blocks every writer
/// permanently. The process must then exit.
pub fn abandon_writes() {
    let Some(writes) = writes() else { return };
    let waited = DELAY_ENDED.wait_timeout_while(writes, LONGEST_DELAY, |it| it.delays > 0);
    let (writes, _) = waited.unwrap_or_else(PoisonError::into_inner);
    for (folder, name) in writes.names.values() {
        let _ = unlinkat(folder, name, AtFlags::empty());
    }
    std::mem::forget(writes);
}

/// While this lives, [`abandon_writes`] waits.
pub struct ExitGuard {
    is_counted: bool,
}

pub fn delay_exit() -> ExitGuard {
    ExitGuard { is_counted: writes().map(|mut writes| writes.delays += 1).is_some() }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if let Some(mut writes) = writes().filter(|_| self.is_counted) {
            writes.delays -= 1;
            DELAY_ENDED.notify_all();
        }
    }
}

/// While this lives, [`abandon_writes`] will unlink a temporary name.
pub struct Tracked(Option<u64>);

impl Tracked {
    pub fn new(folder: BorrowedFd<'_>, name: &OsStr) -> Self {
        Self(writes().and_then(|mut writes| {
            let id = writes.next_id;
            writes.next_id += 1;
            writes.names.insert(id, (folder.try_clone_to_owned().ok()?, name.into()));
            Some(id)
        }))
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        if let Some((id, mut writes)) = self.0.zip(writes()) {
            writes.names.remove(&id);
        }
    }
}

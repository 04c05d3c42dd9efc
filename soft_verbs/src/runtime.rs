//! The process's one adapter and its lock. The adapter is opened on first use, and closed with the
//! last context, so that a program which has closed its device is left no thread or descriptor.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use tensorlane_base::Result;
use tensorlane_os::{Bell, Origin};
use tensorlane_soft_roce::adapter::Adapter;
use tensorlane_soft_roce::engine::Counters;

use crate::profile::{PROFILE, say};
use crate::refusal::{Outcome, Refusal, refusal};
use crate::service::Service;
use crate::state::{RtrFaults, State};

/// How long closing or exiting waits for the last packets to leave.
const LINGER: Duration = Duration::from_millis(100);
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

struct Runtime {
    guarded: Mutex<Guarded>,
    /// The threads that wait for the lock. One that polls in a loop would otherwise starve them.
    waiting: AtomicU32,
    origin: Origin,
}

#[derive(Default)]
struct Guarded {
    open: Option<(State, JoinHandle<()>)>,
    /// What a closed adapter leaves for the next.
    kept: Option<(Counters, RtrFaults)>,
}

/// It is never freed. A forked child makes one of its own.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());

/// While this lives the thread cannot be cancelled, as it cannot be inside a real device's verbs.
pub struct Uncancellable(c_int);

impl Uncancellable {
    #[inline]
    pub fn new() -> Self {
        let mut old = 0;
        // SAFETY: it only changes a flag of this thread.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for Uncancellable {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { pthread_setcancelstate(self.0, &mut self.0) };
    }
}

/// The lock. Outside this module, the adapter is open while it is held.
pub struct Guard {
    guarded: MutexGuard<'static, Guarded>,
    entered: Entered,
}

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

/// Marks a thread that holds the lock or waits for it. A signal handler that interrupts it and
/// makes a verbs call is refused, and does not wait for ever.
struct Entered {
    _uncancellable: Uncancellable,
}

impl Entered {
    #[inline]
    fn new() -> Option<Self> {
        (!IS_INSIDE.replace(true)).then(|| Self { _uncancellable: Uncancellable::new() })
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}

impl Deref for Guard {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.guarded.open.as_ref().expect("the adapter is open").0
    }
}

impl DerefMut for Guard {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.guarded.open.as_mut().expect("the adapter is open").0
    }
}

impl Guard {
    /// Closes the adapter if nothing uses it. One that captures stays open, to keep to one file.
    pub fn close_if_unused(mut self) {
        let is_done = |(state, _): &mut (State, _)| state.is_unused() && PROFILE.pcap.is_none();
        let Some((mut state, thread)) = self.guarded.open.take_if(is_done) else { return };
        send_last_packets(&mut state);
        self.guarded.kept = Some((state.adapter.machine.shared.counters, state.rtr_faults.clone()));
        let Self { guarded, entered: _entered } = self;
        drop(guarded);
        state.bell.ring();
        // The thread uses the adapter's descriptors, so it ends first. It cannot have panicked.
        let _ = thread.join();
    }
}

/// Locks the adapter, and opens it if it is closed.
#[inline]
pub fn lock() -> Outcome<Guard> {
    let interrupted = || refusal!(EDEADLK, "a signal handler has interrupted another verbs call");
    let mut guard = current().unwrap_or_else(install).lock().ok_or_else(interrupted)?;
    if guard.guarded.open.is_none() {
        open(&mut guard.guarded).map_err(|error| {
            say(format_args!("cannot open the device: {error}"));
            Refusal::quiet(libc::ENODEV)
        })?;
    }
    Ok(guard)
}

pub fn lock_if_open() -> Option<Guard> {
    current()?.lock().filter(|guard| guard.guarded.open.is_some())
}

/// This process's totals.
pub fn counters() -> Counters {
    current().and_then(Runtime::lock).map(|it| it.guarded.counters()).unwrap_or_default()
}

#[inline]
fn current() -> Option<&'static Runtime> {
    // SAFETY: it is null or was leaked.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }.filter(|it| !it.origin.is_inherited())
}

#[cold]
fn install() -> &'static Runtime {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    loop {
        let old = RUNTIME.load(Ordering::Acquire);
        if let Some(runtime) = current() {
            return runtime;
        }
        let new = Runtime { guarded: Mutex::default(), waiting: 0.into(), origin: Origin::here() };
        // If another thread was quicker, its one is used.
        let new = Box::leak(Box::new(new));
        let _ = RUNTIME.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire);
    }
}

#[cold]
fn open(guarded: &mut Guarded) -> Result<()> {
    let bell = Arc::new(Bell::new()?);
    let mut state = State::new(Adapter::open(&PROFILE)?, bell.clone());
    if let Some(kept) = guarded.kept.clone() {
        (state.adapter.machine.shared.counters, state.rtr_faults) = kept;
    }
    // The program's signals are its own, so the thread is born with all of them blocked.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let thread = thread::Builder::new().name("soft-roce".into()).spawn(move || serve(&bell));
    mask.and_then(|mask| mask.thread_set_mask()).map_err(std::io::Error::from)?;
    guarded.open = Some((state, thread?));
    Ok(())
}

/// Drives the adapter that has this bell, until it is closed. It is `extern "C"` so that a panic
/// ends the process, and does not leave its peers unserved.
extern "C" fn serve(bell: &Arc<Bell>) {
    let mut service = Service::default();
    while let Some(mut state) = lock_if_open().filter(|state| Arc::ptr_eq(&state.bell, bell)) {
        let Some(pause) = service.step(&mut state) else { return };
        drop(state);
        // SAFETY: the adapter is dropped only once this thread has ended.
        unsafe { pause.wait(bell) };
    }
}

impl Runtime {
    #[inline]
    fn lock(&'static self) -> Option<Guard> {
        let entered = Entered::new()?;
        if self.waiting.load(Ordering::Relaxed) > 0 {
            thread::yield_now();
        }
        let is_first = self.waiting.load(Ordering::Relaxed) == 0;
        let guarded =
            is_first.then(|| self.guarded.try_lock().ok()).flatten().unwrap_or_else(|| {
                self.waiting.fetch_add(1, Ordering::Relaxed);
                let guarded = self.guarded.lock().unwrap_or_else(PoisonError::into_inner);
                self.waiting.fetch_sub(1, Ordering::Relaxed);
                guarded
            });
        Some(Guard { guarded, entered })
    }
}

impl Guarded {
    fn counters(&self) -> Counters {
        let open = self.open.as_ref().map(|(state, _)| state.adapter.machine.shared.counters);
        open.or(self.kept.as_ref().map(|kept| kept.0)).unwrap_or_default()
    }
}

/// Sends the ACKs that are owed, and disconnects as the kernel would.
fn send_last_packets(state: &mut State) {
    let start = Instant::now();
    state.adapter.manager.disconnect_all();
    while (state.flush() || state.adapter.holds_packets()) && start.elapsed() < LINGER {
        state.adapter.read_clock();
    }
}

extern "C" fn at_exit() {
    let Some(Guard { mut guarded, entered: _entered }) = current().and_then(Runtime::lock) else {
        return;
    };
    guarded.open.iter_mut().for_each(|(state, _)| send_last_packets(state));
    if PROFILE.prints_counters {
        say(format_args!("process {}: {}", std::process::id(), guarded.counters()));
    }
}

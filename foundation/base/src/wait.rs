//! Deadlines and cancellation.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use crate::{Error, Result, ensure, error};

/// A switch that ends the waits it was given to, from any thread. Clones share the switch.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Switch>);

#[derive(Default)]
struct Switch {
    cause: OnceLock<Error>,
    sleepers: Mutex<Slab<Waker>>,
    poller: Option<fn() -> Result<()>>,
}

impl Cancel {
    /// A switch that has not been thrown.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends every present and future wait that uses this switch.
    pub fn cancel(&self) {
        cancel_with(self, error!(Cancelled, "cancelled"));
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.cause.get().is_some()
    }
}

/// Throws the switch, so that its waits end with `cause` unless they have an earlier one.
pub fn cancel_with(cancel: &Cancel, cause: Error) {
    cancel.0.cause.get_or_init(|| cause);
    cancel.0.sleepers.lock().iter().for_each(|(_, sleeper)| sleeper.wake_by_ref());
}

/// A switch that is also thrown when `poller` fails, for what can wake no sleeper, such as an
/// interpreter's signals. Its waits call that every [`Wait::POLL_EVERY`] or so, with no lock held.
pub fn polled_cancel(poller: fn() -> Result<()>) -> Cancel {
    Cancel(Arc::new(Switch { poller: Some(poller), ..Switch::default() }))
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel").field("cancelled", &self.is_cancelled()).finish()
    }
}

/// What may end one blocking call early.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wait<'a> {
    /// When to give up, and how long that was from the start.
    deadline: Option<(Instant, Duration)>,
    cancel: Option<&'a Cancel>,
}

impl<'a> Wait<'a> {
    /// A wait that only its outcome ends.
    pub const FOREVER: Self = Self { deadline: None, cancel: None };

    /// The longest that a wait sleeps if it [`is_polled`](Self::is_polled).
    pub const POLL_EVERY: Duration = Duration::from_millis(25);

    /// A wait that starts now. A timeout too long for the clock never ends it.
    #[inline]
    pub fn new(timeout: Option<Duration>, cancel: Option<&'a Cancel>) -> Self {
        let deadline = timeout.and_then(|time| Some((Instant::now().checked_add(time)?, time)));
        Self { deadline, cancel }
    }

    /// A wait of at most `timeout` from now.
    pub fn within(timeout: Duration) -> Self {
        Self::new(Some(timeout), None)
    }

    /// This wait, ending after `timeout` from now if it has no deadline of its own.
    #[must_use]
    pub fn or_within(self, timeout: Duration) -> Self {
        if self.deadline.is_some() { self } else { Self::new(Some(timeout), self.cancel) }
    }

    /// This wait, ending after `timeout` from now if it has not by then.
    #[must_use]
    pub fn at_most(self, timeout: Duration) -> Self {
        let other = Self::new(Some(timeout), self.cancel);
        Self { deadline: self.deadline.into_iter().chain(other.deadline).min(), ..self }
    }

    /// Fails if the wait is cancelled.
    #[inline]
    pub fn check_cancel(&self) -> Result<()> {
        self.cancel.and_then(|it| it.0.cause.get()).cloned().map_or(Ok(()), Err)
    }

    /// Fails if the wait is cancelled or past its deadline; otherwise gives how long to sleep.
    pub fn check(&self) -> Result<Option<Duration>> {
        self.check_cancel()?;
        let most = self.is_polled().then_some(Self::POLL_EVERY);
        let Some((deadline, timeout)) = self.deadline else { return Ok(most) };
        let left = deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), DeadlineExceeded, "timed out after {timeout:?}");
        Ok(Some(most.map_or(left, |most| most.min(left))))
    }

    /// Whether it needs [`poll`](Self::poll).
    #[inline]
    pub fn is_polled(&self) -> bool {
        self.cancel.is_some_and(|it| it.0.poller.is_some())
    }

    /// Lets a [`polled_cancel`] throw itself. Call it with no lock held, after each sleep.
    pub fn poll(&self) {
        if let Some((cancel, Err(cause))) = self.cancel.and_then(|it| Some((it, it.0.poller?()))) {
            cancel_with(cancel, cause);
        }
    }

    /// Fails as [`check`](Self::check) does, or else parks the thread for as long as that allows.
    pub fn park(&self) -> Result<()> {
        self.check()?.map_or_else(thread::park, thread::park_timeout);
        self.poll();
        Ok(())
    }

    /// Has a cancellation wake the sleeper for as long as the result lives. To miss none, call
    /// [`check`](Self::check) between this and going to sleep.
    pub fn watch(&self, sleeper: impl FnOnce() -> Waker) -> Option<Watch<'a>> {
        let cancel = self.cancel?;
        Some(Watch { cancel, key: cancel.0.sleepers.lock().insert(sleeper()) })
    }
}

/// A sleeper's subscription to a [`Cancel`].
pub struct Watch<'a> {
    cancel: &'a Cancel,
    key: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.cancel.0.sleepers.lock().remove(self.key);
    }
}

/// A value that one thread gives, once, and others wait for.
pub struct Promise<T> {
    value: OnceLock<T>,
    /// Thrown to wake them.
    kept: Cancel,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), kept: Cancel::new() }
    }
}

impl<T> Promise<T> {
    /// Gives it what `make` does, unless it has a value.
    pub fn keep(&self, make: impl FnOnce() -> T) -> &T {
        let value = self.value.get_or_init(make);
        self.kept.cancel();
        value
    }

    /// Waits for the value.
    pub fn wait(&self, wait: Wait<'_>) -> Result<&T> {
        let _watches = [wait, Wait::new(None, Some(&self.kept))].map(|it| it.watch(unparker));
        loop {
            if let Some(value) = self.value.get() {
                return Ok(value);
            }
            wait.park()?;
        }
    }
}

/// A waker that unparks the calling thread.
pub fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::ErrorKind;

    #[derive(Default)]
    struct Counter(AtomicUsize);

    impl Wake for Counter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn cancelling_wakes_only_those_still_watching() {
        let cancel = Cancel::new();
        let woken = Arc::new(Counter::default());
        let wait = Wait::new(None, Some(&cancel));
        drop(wait.watch(|| woken.clone().into()));
        let _watch = wait.watch(|| woken.clone().into());
        assert_eq!(wait.check(), Ok(None));
        cancel.cancel();
        assert_eq!(woken.0.load(Ordering::Relaxed), 1);
        assert_eq!(wait.check().unwrap_err().kind(), ErrorKind::Cancelled);
    }

    #[test]
    fn timeouts_at_both_extremes() {
        let expired = Wait::within(Duration::ZERO).or_within(Duration::from_secs(100));
        assert_eq!(expired.check().unwrap_err().kind(), ErrorKind::DeadlineExceeded);
        assert_eq!(Wait::within(Duration::MAX).check(), Ok(None));
    }
}

//! Deadlines and cancellation.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use crate::{Error, Result, ensure, error};

/// A cancellation token. It ends the waits that it was given to, from any thread. Clones share it.
#[derive(Clone, Default)]
pub struct Cancel(Arc<CancelState>);

#[derive(Default)]
struct CancelState {
    cause: OnceLock<Error>,
    wakers: Mutex<Slab<Waker>>,
    poller: Option<fn() -> Result<()>>,
}

impl Cancel {
    /// A token that has not been cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends every present and future wait that uses this token.
    pub fn cancel(&self) {
        cancel_with(self, error!(Cancelled, "cancelled"));
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.cause.get().is_some()
    }
}

/// Cancels the token, so that its waits fail with `cause`. An earlier cause wins.
pub fn cancel_with(cancel: &Cancel, cause: Error) {
    cancel.0.cause.get_or_init(|| cause);
    // An executor's waker may poll its future at once, which then drops its watch.
    let wakers = Vec::from_iter(cancel.0.wakers.lock().iter().map(|(_, waker)| waker.clone()));
    wakers.into_iter().for_each(Waker::wake);
}

/// A token that is also cancelled when `poller` fails, for events that cannot wake a thread, such
/// as an interpreter's signals. Its waits call `poller` about every [`Wait::POLL_EVERY`], with no
/// lock held.
pub fn polled_cancel(poller: fn() -> Result<()>) -> Cancel {
    Cancel(Arc::new(CancelState { poller: Some(poller), ..CancelState::default() }))
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel").field("cancelled", &self.is_cancelled()).finish()
    }
}

/// The deadline and the cancellation token of one blocking call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wait<'a> {
    /// When to give up, and the timeout that this came from.
    deadline: Option<(Instant, Duration)>,
    cancel: Option<&'a Cancel>,
}

impl<'a> Wait<'a> {
    /// A wait with no deadline and no cancellation.
    pub const FOREVER: Self = Self { deadline: None, cancel: None };

    /// The longest that a wait sleeps if it [`is_polled`](Self::is_polled).
    pub const POLL_EVERY: Duration = Duration::from_millis(25);

    /// A wait that starts now. A timeout that overflows the clock means no deadline.
    #[inline]
    pub fn new(timeout: Option<Duration>, cancel: Option<&'a Cancel>) -> Self {
        let deadline = timeout.and_then(|time| Some((Instant::now().checked_add(time)?, time)));
        Self { deadline, cancel }
    }

    /// A wait of at most `timeout` from now.
    pub fn within(timeout: Duration) -> Self {
        Self::new(Some(timeout), None)
    }

    /// Adds a deadline of `timeout` from now, unless the wait has one.
    #[must_use]
    pub fn or_within(self, timeout: Duration) -> Self {
        if self.deadline.is_some() { self } else { Self::new(Some(timeout), self.cancel) }
    }

    /// Shortens the deadline to at most `timeout` from now.
    #[must_use]
    pub fn at_most(self, timeout: Duration) -> Self {
        let other = Self::new(Some(timeout), self.cancel);
        Self { deadline: self.deadline.into_iter().chain(other.deadline).min(), ..self }
    }

    /// The same deadline, with another token.
    #[must_use]
    pub fn cancelled_by(self, cancel: Option<&Cancel>) -> Wait<'_> {
        Wait { deadline: self.deadline, cancel }
    }

    /// When it times out.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.map(|(deadline, _)| deadline)
    }

    /// Fails if the wait is cancelled.
    #[inline]
    pub fn check_cancel(&self) -> Result<()> {
        self.cancel.and_then(|it| it.0.cause.get()).cloned().map_or(Ok(()), Err)
    }

    /// Fails if the wait is cancelled or past its deadline. Otherwise returns how long the caller
    /// may sleep, or `None` for no limit.
    pub fn check(&self) -> Result<Option<Duration>> {
        self.check_cancel()?;
        let most = self.is_polled().then_some(Self::POLL_EVERY);
        let Some((deadline, timeout)) = self.deadline else { return Ok(most) };
        let left = deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), DeadlineExceeded, "timed out after {timeout:?}");
        Ok(Some(most.map_or(left, |most| most.min(left))))
    }

    /// Whether the caller must call [`poll`](Self::poll) between sleeps.
    #[inline]
    pub fn is_polled(&self) -> bool {
        self.cancel.is_some_and(|it| it.0.poller.is_some())
    }

    /// Runs the poller of a [`polled_cancel`]. Call it after each sleep, with no lock held.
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

    /// As [`watch`](Self::watch), for a waiter that does not stay in one call.
    pub fn watch_owned(&self, waker: &Waker) -> Option<Watch<'static>> {
        let cancel = self.cancel?;
        let key = cancel.0.wakers.lock().insert(waker.clone());
        Some(Watch { cancel: Cow::Owned(cancel.clone()), key })
    }

    /// Registers a waker for cancellation until the result drops. To avoid a lost wake-up, call
    /// [`check`](Self::check) after this and before sleeping.
    pub fn watch(&self, waker: impl FnOnce() -> Waker) -> Option<Watch<'a>> {
        let cancel = self.cancel?;
        Some(Watch { cancel: Cow::Borrowed(cancel), key: cancel.0.wakers.lock().insert(waker()) })
    }
}

/// Keeps a waker registered with a [`Cancel`].
pub struct Watch<'a> {
    cancel: Cow<'a, Cancel>,
    key: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.cancel.0.wakers.lock().remove(self.key);
    }
}

/// A value that one thread sets once, and others wait for.
pub struct Promise<T> {
    value: OnceLock<T>,
    /// Cancelled to wake the waiters.
    is_set: Cancel,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), is_set: Cancel::new() }
    }
}

impl<T> Promise<T> {
    /// Sets the value to the result of `make`, unless it is already set.
    pub fn keep(&self, make: impl FnOnce() -> T) -> &T {
        let value = self.value.get_or_init(make);
        self.is_set.cancel();
        value
    }

    /// Waits for the value.
    pub fn wait(&self, wait: Wait<'_>) -> Result<&T> {
        let _watches = [wait, Wait::new(None, Some(&self.is_set))].map(|it| it.watch(unparker));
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

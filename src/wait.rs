//! How the calls of one handle wait.

use std::task::{Poll, Waker};
use std::time::Duration;

use tensorlane_base::{Cancel, Result, Wait};
use tensorlane_rendezvous_rdma::{Completion, Subscription};

/// What may end each call made through a handle.
#[derive(Clone, Debug, Default)]
pub struct WaitOptions {
    /// It counts from the start of each call.
    pub timeout: Option<Duration>,
    /// Once it is thrown, every wait fails.
    pub cancel: Option<Cancel>,
}

/// What a future keeps between its polls.
#[derive(Default)]
pub struct Awaiting {
    /// Its deadline counts from the first poll.
    wait: Option<Wait<'static>>,
    subscription: Option<Subscription>,
}

impl Awaiting {
    /// Is ready once the call or its wait has ended, and gives the wait with which to take the result.
    pub fn poll<'a>(
        &mut self,
        completion: &Completion,
        options: &'a WaitOptions,
        waker: &Waker,
    ) -> Poll<Result<Wait<'a>>> {
        let wait = self.wait.get_or_insert_with(|| Wait::new(options.timeout, None));
        let wait = wait.cancelled_by(options.cancel.as_ref());
        let is_over = || completion.has_ended() || wait.check().is_err();
        if !is_over() && !self.subscription.as_ref().is_some_and(|it| it.will_wake(waker)) {
            self.subscription = None;
            self.subscription = Some(completion.subscribe(waker, wait)?);
        }
        if !is_over() {
            return Poll::Pending;
        }
        self.subscription = None;
        Poll::Ready(Ok(wait))
    }
}

impl WaitOptions {
    /// The wait of a call that starts now.
    #[inline]
    pub fn start(&self) -> Wait<'_> {
        Wait::new(self.timeout, self.cancel.as_ref())
    }
}

//! Transfers in progress.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tensorlane_base::Wait;
use tensorlane_rendezvous_rdma::Request;

use crate::wait::{Awaiting, WaitOptions};
use crate::{ErrorKind, Result};

/// A transfer or a collective that goes on while the caller does something else, and ends in a `T`.
///
/// Dropping a receive cancels it. It has then consumed nothing, even if its tensor had arrived: the
/// next receive of that name gets it. A send or a collective goes on.
///
/// It is a [`Future`] too, which any executor can poll. Awaiting it ends as [`wait`](Self::wait) does, with
/// the handle's timeout counted from the first poll.
#[must_use = "dropping a receive cancels it"]
pub struct Pending<T> {
    awaiting: Awaiting,
    pub(crate) transfer: Request<T>,
    pub(crate) wait_options: WaitOptions,
}

impl<T> Pending<T> {
    pub(crate) fn new(transfer: Request<T>, wait_options: &WaitOptions) -> Self {
        Self { awaiting: Awaiting::default(), transfer, wait_options: wait_options.clone() }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.transfer.is_ready()
    }

    /// Waits for the result, with the timeout and the cancellation of the handle that started it.
    pub fn wait(mut self) -> Result<T> {
        self.transfer.conclude(self.wait_options.start())
    }

    /// Waits at most `timeout`. With `None` the transfer is still going on, and nothing is lost.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<T>> {
        match self.transfer.wait(Wait::new(Some(timeout), self.wait_options.cancel.as_ref())) {
            Err(error)
                if error.kind() == ErrorKind::DeadlineExceeded && self.transfer.is_going_on() =>
            {
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Has `callback` take the result when the transfer ends, with no call on the program's part.
    ///
    /// A world runs its callbacks on one thread, in the order in which their transfers end, and with no
    /// lock held. One may make calls, but delays later callbacks while it blocks, and also a
    /// [`close`](crate::World::close) up to its timeout. A panic in it is printed, and ends only that
    /// callback. The handle's timeout and cancellation do not apply: the transfer goes on until it ends,
    /// its peer is lost or the world closes.
    ///
    /// If that thread cannot be started, this fails and a receive is cancelled.
    pub fn on_completion(self, callback: impl FnOnce(Result<T>) + Send + 'static) -> Result<()>
    where
        T: 'static,
    {
        self.transfer.on_completion(callback)
    }

    /// For a binding, whose calls bring their own waits. Not public API.
    #[doc(hidden)]
    pub fn into_request(self) -> Request<T> {
        self.transfer
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { awaiting, transfer, wait_options } = self.get_mut();
        // What has arrived is taken in here, which is quicker than being woken for it.
        transfer.is_ready();
        let wait = ready!(awaiting.poll(transfer.completion(), wait_options, context.waker()))?;
        Poll::Ready(transfer.conclude(wait))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

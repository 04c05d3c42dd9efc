//! Transfers in progress.

use std::fmt;
use std::time::Duration;

use tensorlane_base::Wait;

use crate::{ErrorKind, Patience, Result};

/// A transfer that goes on while the caller does something else, and ends in a `T`.
///
/// Dropping a receive cancels it. It has then consumed nothing, even if its tensor had arrived: the
/// next receive of that name gets it.
#[must_use = "dropping a receive cancels it"]
pub struct Pending<T> {
    pub(crate) transfer: tensorlane_rendezvous_rdma::Pending<T>,
    pub(crate) patience: Patience,
}

impl<T> Pending<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.transfer.is_ready()
    }

    /// Waits for the result, with the timeout and the cancellation of the handle that started it.
    pub fn wait(mut self) -> Result<T> {
        self.transfer.conclude(self.patience.start())
    }

    /// Waits at most `timeout`. With `None` the transfer is still going on, and nothing is lost.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<T>> {
        match self.transfer.wait(Wait::new(Some(timeout), self.patience.cancel.as_ref())) {
            Err(error)
                if error.kind() == ErrorKind::DeadlineExceeded && self.transfer.is_going_on() =>
            {
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

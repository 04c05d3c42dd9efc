//! Waiting for any or all of several pending calls.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use tensorlane_base::{Wait, ensure};
use tensorlane_rendezvous_rdma::Completion;

use crate::wait::WaitOptions;
use crate::{Cancel, ErrorKind, Pending, Result, Started};

/// A [`Pending`] or a [`Started`], whatever its result. Use `&dyn Waitable` to wait for different kinds at once.
pub trait Waitable {
    /// Not public API, and not to be implemented.
    #[doc(hidden)]
    fn watched(&self) -> (&Completion, &WaitOptions);
}

impl<T> Waitable for Pending<T> {
    fn watched(&self) -> (&Completion, &WaitOptions) {
        (self.transfer.completion(), &self.wait_options)
    }
}

impl<T> Waitable for Started<T> {
    fn watched(&self) -> (&Completion, &WaitOptions) {
        (self.work.completion(), &self.wait_options)
    }
}

/// Sleeps until one of these calls has ended, well or not, and gives the index of the one that ended first.
/// Its `wait` then returns at once. They may be of different worlds.
///
/// The shortest timeout of their handles ends the wait, and so does any of their cancellations. The calls
/// then go on.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// let world = tensorlane::World::join()?;
/// let mut receives = vec![world.start_recv(0, "a")?, world.start_recv(0, "b")?];
/// world.send(0, "b", tensorlane::Tensor::scalar(2u8))?;
/// let index = tensorlane::wait_any(&receives)?;
/// assert_eq!(receives.remove(index).wait()?.as_slice::<u8>()?, [2]);
/// # Ok(())
/// # }
/// ```
pub fn wait_any<'a, W: Waitable + ?Sized + 'a>(
    pendings: impl IntoIterator<Item = &'a W>,
) -> Result<usize> {
    wait_for_any(pendings, None)
}

/// As [`wait_any`], for at most `timeout`. With `None`, all are still going on.
pub fn wait_any_timeout<'a, W: Waitable + ?Sized + 'a>(
    pendings: impl IntoIterator<Item = &'a W>,
    timeout: Duration,
) -> Result<Option<usize>> {
    match wait_for_any(pendings, Some(timeout)) {
        Err(error) if error.kind() == ErrorKind::DeadlineExceeded => Ok(None),
        result => result.map(Some),
    }
}

/// Sleeps until all of these calls have ended, and gives their results in order.
///
/// It fails as soon as any one does, or as [`wait_any`] would. The others are then dropped, so their receives
/// have consumed nothing.
pub fn wait_all<T>(pendings: impl IntoIterator<Item = Pending<T>>) -> Result<Vec<T>> {
    let mut pendings = Vec::from_iter(pendings);
    let watched = Vec::from_iter(pendings.iter().map(Waitable::watched));
    if let Some(failed) = wait_on(&watched, None, Completion::wait_all)? {
        // Its error comes before any other's result is taken.
        pendings.swap(0, failed);
    }
    pendings.into_iter().map(Pending::wait).collect()
}

fn wait_for_any<'a, W: Waitable + ?Sized + 'a>(
    pendings: impl IntoIterator<Item = &'a W>,
    timeout: Option<Duration>,
) -> Result<usize> {
    let watched = Vec::from_iter(pendings.into_iter().map(W::watched));
    ensure!(!watched.is_empty(), InvalidArgument, "pendings is empty, so none of them can end");
    wait_on(&watched, timeout, Completion::wait_any)
}

/// Runs `wait_for` with `timeout`, or else the shortest of the handles', and with all their cancellations.
pub fn wait_on<T>(
    watched: &[(&Completion, &WaitOptions)],
    timeout: Option<Duration>,
    wait_for: fn(&[&Completion], Wait<'_>) -> Result<T>,
) -> Result<T> {
    let timeout = timeout.or_else(|| watched.iter().filter_map(|(_, it)| it.timeout).min());
    let cancels = watched.iter().filter_map(|(_, options)| options.cancel.as_ref());
    let any_cancel = cancels.clone().next().map(|_| Cancel::new());
    let mut watches = Vec::new();
    if let Some(any_cancel) = &any_cancel {
        let waker = Waker::from(Arc::new(Canceller(any_cancel.clone())));
        for cancel in cancels {
            watches.push(Wait::new(None, Some(cancel)).watch(|| waker.clone()));
            if cancel.is_cancelled() {
                any_cancel.cancel();
            }
        }
    }
    let completions = Vec::from_iter(watched.iter().map(|(completion, _)| *completion));
    wait_for(&completions, Wait::new(timeout, any_cancel.as_ref()))
}

struct Canceller(Cancel);

impl Wake for Canceller {
    fn wake(self: Arc<Self>) {
        self.0.cancel();
    }
}

//! The caller's handle to one eager call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorlane_base::{Error, Result, Wait, error};

use super::context::EagerContext;
use super::tracker::Progress;

/// An eager call that has been issued. Dropping this does not cancel it.
#[derive(Clone)]
pub struct Call {
    context: Arc<EagerContext>,
    progress: Arc<Progress>,
}

impl Call {
    pub(super) fn new(context: Arc<EagerContext>, progress: Arc<Progress>) -> Self {
        Self { context, progress }
    }

    pub(super) fn context(&self) -> &Arc<EagerContext> {
        &self.context
    }

    pub(super) fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.context.checked_tracker().map_or(true, |tracker| {
            tracker.catch_up();
            self.progress.outcome().is_some()
        })
    }

    /// Waits until the call has finished on all its workers or failed on one. If the wait times out
    /// or is cancelled, the call is aborted.
    pub fn wait(&self, wait: Wait<'_>) -> Result<()> {
        self.context.checked_tracker()?.until(wait, || self.progress.outcome()).unwrap_or_else(
            |error| {
                self.progress.is_observed.store(true, Relaxed);
                let error = self.context.explain(&self.progress, error, wait);
                self.context.abort(self.progress.step, &error, &self.progress.workers);
                Err(error)
            },
        )
    }

    /// Aborts the partitions that have not finished.
    pub fn cancel(&self) {
        let Progress { step, workers, is_observed, .. } = &*self.progress;
        is_observed.store(true, Relaxed);
        self.context.abort(
            *step,
            &self.progress.with_call_site(error!(Cancelled, "cancelled")),
            workers,
        );
    }

    /// Waits for the shape of result `index` of partition `part`.
    pub(super) fn shape(&self, part: usize, index: usize, wait: Wait<'_>) -> Result<Vec<usize>> {
        let outcome =
            self.context.checked_tracker()?.until(wait, || self.progress.outcomes[part].get());
        let shapes = outcome
            .map_err(|error| self.context.explain(&self.progress, error, wait))?
            .as_ref()
            .map_err(Error::clone)?;
        shapes.get(index).cloned().ok_or_else(|| error!(Internal, "a worker gave too few shapes"))
    }
}

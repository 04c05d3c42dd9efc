//! The caller's handle to one eager call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorlane_base::{Error, Result, Wait, error};

use super::context::EagerContext;
use super::tracker::Progress;

/// A call that has been made. It goes on if this drops.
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

    /// Waits for it to end everywhere, or to fail anywhere. If the wait ends first, it is aborted.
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

    /// Has its partitions fail, unless they have ended.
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

//! Leaving the job.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::JoinHandle;

use tensorlane_base::{Error, Result, Wait, cancel_with, complain, error};

use super::gpu::LocalGpu;
use super::handle::Endpoint;
use crate::key::closed;
use crate::machine::{Goal, Machine};

impl Endpoint {
    /// The part of closing that takes no time. Calls fail from now on, and peers are told.
    pub fn begin_close(&self) {
        let Ok(mut state) = self.lock() else { return };
        self.0.engine.is_closing.store(true, Release);
        let Machine { queues, transfers, .. } = &state.machine;
        let stranded = queues.list_stranded(self.rank(), &transfers.requests);
        let stranded = stranded.filter(|_| transfers.context.abort_cause.is_none());
        state.machine.begin_close();
        drop(state);
        if let Some(tensors) = stranded {
            // An error is one line, whatever the names in it hold.
            let rank = self.rank();
            complain(error!(DataLoss, "warning: rank {rank} closes without receiving {tensors}"));
        }
    }

    /// Whether closing has begun.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.engine.is_closing.load(Acquire)
    }

    /// Fails once closing has begun, and in a forked child.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_origin()?;
        if self.is_closed() { Err(closed()) } else { Ok(()) }
    }

    /// Begins to close, and waits until nothing is owed to anyone. If that fails, serving goes on.
    pub fn serve(&self, wait: Wait<'_>) -> Result<()> {
        self.begin_close();
        self.lock()?.wait(Goal::Settled, wait)
    }

    pub(super) fn serve_and_leave(&self, wait: Wait<'_>) -> Result<()> {
        if let Some(report) = self.0.closed.get() {
            return report.clone();
        }
        let served = self.serve(wait);
        let report = self.0.closed.get_or_init(|| self.leave(served.err(), wait)).clone();
        self.0.threads.callbacks.stop();
        self.0.threads.wakers.stop();
        let disowned = self.0.arena.take_disowned(true);
        self.0.threads.disposal.finish();
        drop(disowned);
        report
    }

    fn leave(&self, why: Option<Error>, wait: Wait<'_>) -> Result<()> {
        let mut state = self.0.engine.lock();
        let report = state.machine.finish_close(why);
        let departure = state.stop();
        drop(state);
        departure.finish(wait);
        // A panic there has been printed already, and the report matters more.
        let threads = &self.0.threads;
        let _ = threads.service.lock().take().map(JoinHandle::join);
        cancel_with(&threads.stopping, closed());
        threads.gpu_reads.stop();
        threads.gpu_answers.stop();
        threads.gpu_releases.stop();
        threads.gpu_watches.stop();
        threads.memory.finish();
        threads.connecting.finish();
        drop(threads.copy_permit.lock().take());
        self.0.arena.close();
        let mut state = self.0.engine.lock();
        while state.run_task() {}
        state.close_descriptors();
        let offers = state.machine.take_offers();
        drop(state);
        self.0.gpu.if_open().into_iter().for_each(LocalGpu::close);
        drop(offers);
        report
    }
}

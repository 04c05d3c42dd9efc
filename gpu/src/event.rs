//! Events, which say when queued work has finished.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::{self, CUresult};
use tensorlane_base::{Context, Result, Wait};

use crate::driver::{Handle, Status, call, check, status};
use crate::{Gpu, Stream};

/// What a driver before CUDA 12.5 answers to the calls on a whole context, which it lacks.
const MISSING: Status = CUresult::CUDA_ERROR_NOT_FOUND as Status;

/// Gives up the processor between two polls of a wait that has lasted for `elapsed`. It sleeps only
/// once that adds no more than a few percent to the wait.
pub fn pause(elapsed: Duration) {
    const SPIN: Duration = Duration::from_millis(4);
    const LONGEST_SLEEP: Duration = Duration::from_micros(250);
    if elapsed < SPIN {
        thread::yield_now();
    } else {
        thread::sleep(LONGEST_SLEEP.min(elapsed / 64));
    }
}

fn is_ready(call: &str, result: Status) -> Result<bool> {
    if result == CUresult::CUDA_ERROR_NOT_READY as Status {
        Ok(false)
    } else {
        check(call, result).map(|()| true)
    }
}

/// A CUDA event that has been recorded. Dropping it does not call the driver.
pub struct CudaEvent {
    gpu: Arc<Gpu>,
    event: Handle<sys::CUevent_st>,
}

impl Stream<'_> {
    /// Records an event after the work queued so far, or returns `None` if that has all finished.
    pub fn record(self) -> Result<Option<CudaEvent>> {
        let _context = self.gpu.enter()?;
        // SAFETY: the stream is valid, and so is the event until its GPU drops.
        unsafe {
            if is_ready("cuStreamQuery", status!(cuStreamQuery(self.raw)))? {
                return Ok(None);
            }
            let mark = CudaEvent::new(self.gpu)?;
            call!(cuEventRecord(mark.event.0, self.raw)).map(|()| Some(mark))
        }
    }

    /// Has the work that is queued from now on wait for `event`.
    pub fn wait_for(self, event: &CudaEvent) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the stream and the event are valid.
        unsafe { call!(cuStreamWaitEvent(self.raw, event.event.0, 0)) }
    }
}

impl Gpu {
    /// Records an event after the work queued so far on all streams, whoever made them. An older
    /// driver can only wait for that work.
    pub fn record_all_streams(self: &Arc<Self>) -> Result<Option<CudaEvent>> {
        let _context = self.enter()?;
        let mark = CudaEvent::new(self)?;
        // SAFETY: the context is current, and the event is valid.
        unsafe {
            match status!(cuCtxRecordEvent(self.context.0, mark.event.0)) {
                MISSING => call!(cuCtxSynchronize()).map(|()| None),
                result => check("cuCtxRecordEvent", result).map(|()| Some(mark)),
            }
        }
    }
}

impl CudaEvent {
    /// The GPU's context must be current.
    fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut event = gpu.events.lock().pop().unwrap_or(Handle(ptr::null_mut()));
        if event.0.is_null() {
            let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
            // SAFETY: the driver writes one pointer.
            unsafe { call!(cuEventCreate(&mut event.0, flags as u32))? };
        }
        Ok(Self { gpu: gpu.clone(), event })
    }

    /// Whether the work before it has finished.
    pub fn is_complete(&self) -> Result<bool> {
        let _context = self.gpu.enter()?;
        // SAFETY: the event is valid for as long as its GPU.
        is_ready("cuEventQuery", unsafe { status!(cuEventQuery(self.event.0)) })
    }

    /// Waits for that work. It polls, because the driver's own waits cannot be cancelled.
    pub fn wait(&self, wait: Wait<'_>) -> Result<()> {
        let start = Instant::now();
        let mut polled = start;
        while !self.is_complete()? {
            if polled.elapsed() >= Wait::POLL_EVERY {
                wait.poll();
                polled = Instant::now();
            }
            wait.check().context(|| "waiting for the GPU's kernels")?;
            pause(start.elapsed());
        }
        Ok(())
    }

    /// Has the work that is queued from now on wait for it, on all streams. With an older driver
    /// the caller waits instead.
    pub fn precede_all_streams(&self) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the context and the event are valid.
        match unsafe { status!(cuCtxWaitEvent(self.gpu.context.0, self.event.0)) } {
            MISSING => self.wait(Wait::FOREVER),
            result => check("cuCtxWaitEvent", result),
        }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if !self.gpu.origin.is_inherited() {
            self.gpu.events.lock().push(Handle(self.event.0));
        }
    }
}

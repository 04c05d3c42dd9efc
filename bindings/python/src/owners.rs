//! The Python objects that own registered arrays, kept until the library has let go of those.
//!
//! The library lets go on any thread, under any lock, and perhaps after the interpreter has gone. So
//! it holds no Python object, only a [`Guard`], and a later call releases what that stood for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane_base::{Promise, Wait};
use tensorlane_os::Origin;

use crate::array::Array;

/// The providers let go within a millisecond or so. After this long, a later call releases the owner.
const DEREGISTRATION: Duration = Duration::from_secs(2);

/// Owners whose guards have yet to drop. It is locked only with the GIL, and so never at a fork.
static WAITING: Mutex<Vec<Owner>> = Mutex::new(Vec::new());
/// Whether a guard has dropped since `WAITING` was last searched.
static IS_DUE: AtomicBool = AtomicBool::new(false);

/// What keeps an array where it is. It must end by [`release`](Self::release), not by a drop.
pub struct Owner {
    pub array: Array,
    _pins: Option<Py<PyAny>>,
    is_free: Arc<Promise<()>>,
    origin: Origin,
}

/// The library's hold on an [`Owner`].
pub struct Guard(Arc<Promise<()>>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.keep(|| ());
        IS_DUE.store(true, Release);
    }
}

impl Owner {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<(Self, Guard)> {
        let module = object.py().import("tensorlane._pinning")?;
        // Pinning changes a PyTorch storage for good, so an array that will be refused is left alone.
        let is_contiguous = Array::of(object)?.elements.is_contiguous();
        let pin = || module.call_method1("pin", (object,)).map(Bound::unbind);
        let pins = is_contiguous.then(pin).transpose()?;
        let is_free = Arc::<Promise<()>>::default();
        let guard = Guard(is_free.clone());
        Ok((
            Self { array: Array::of(object)?, _pins: pins, is_free, origin: Origin::here() },
            guard,
        ))
    }

    /// Drops it now if its guard has gone, and otherwise in a later call. If the guard `is_going`,
    /// this first waits for that.
    pub fn release(self, py: Python<'_>, is_going: bool) {
        if is_going && self.is_needed(Duration::ZERO) {
            py.detach(|| self.is_needed(DEREGISTRATION));
        }
        // The search holds the GIL too, so a guard that drops after this check is not missed.
        if self.is_needed(Duration::ZERO) {
            WAITING.lock().push(self);
        }
    }

    /// A forked child has its own copy of the array, which no transfer uses.
    fn is_needed(&self, after: Duration) -> bool {
        !self.origin.is_inherited() && self.is_free.wait(Wait::within(after)).is_err()
    }
}

/// Drops the owners whose guards have gone.
#[inline]
pub fn release_due(_: Python<'_>) {
    if IS_DUE.load(Relaxed) && IS_DUE.swap(false, AcqRel) {
        // They drop after the lock is released, since that may run any Python code.
        let due = Vec::from_iter(WAITING.lock().extract_if(.., |it| !it.is_needed(Duration::ZERO)));
        drop(due);
    }
}

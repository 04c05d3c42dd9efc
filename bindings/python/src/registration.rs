//! `Registration`: a program's own array as registered memory.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::{World, binding};
use tensorlane_base::error;

use crate::errors::OrRaise;
use crate::owners::Owner;

/// Keeps an array in registered memory until this is closed or dropped. It can be passed in place of
/// that array.
#[pyclass(frozen, module = "tensorlane")]
pub struct Registration(Mutex<Option<Live>>);

struct Live {
    /// A call that is given the handle takes this as it is then. If it has moved to other memory, that
    /// call therefore copies the right bytes.
    array: Py<PyAny>,
    registration: binding::Registration,
    owner: Owner,
}

impl Registration {
    pub fn new(world: &World, array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = array.py();
        if let Ok(handle) = array.cast::<Self>() {
            return Self::new(world, handle.get().array(py)?.bind(py));
        }
        world.endpoint().check_open().or_raise()?;
        let (owner, guard) = Owner::new(array)?;
        // SAFETY: the owner keeps the elements in place, and is released only after the guard drops.
        match py.detach(|| unsafe { world.register_array(&owner.array.elements, guard) }) {
            Ok(registration) => {
                let array = array.clone().unbind();
                Ok(Self(Mutex::new(Some(Live { array, registration, owner }))))
            }
            Err(error) => {
                owner.release(py, true);
                Err(error).or_raise()
            }
        }
    }
}

#[pymethods]
impl Registration {
    /// The array that was registered.
    #[getter]
    fn array(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let array = self.0.lock().as_ref().map(|live| live.array.clone_ref(py));
        array
            .ok_or_else(|| error!(FailedPrecondition, "the registration has been closed"))
            .or_raise()
    }

    /// What a call takes when it is given the handle.
    #[getter]
    fn __tensorlane_array__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.array(py)
    }

    /// Whether it has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.0.lock().is_none()
    }

    /// Makes the array an ordinary one again. Transfers and published sets that have it still keep it.
    fn close(&self, py: Python<'_>) {
        let Some(Live { registration, owner, .. }) = self.0.lock().take() else { return };
        let was_last = py.detach(|| registration.end());
        owner.release(py, was_last);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        match &*self.0.lock() {
            Some(live) => format!("<tensorlane.Registration of {}>", live.owner.array.elements),
            None => "<tensorlane.Registration, closed>".into(),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
        // With no interpreter to release it, the array is kept for good.
        std::mem::forget(self.0.get_mut().take());
    }
}

//! `Route` and `Locality`: how a rank is reached, and where it runs.

use pyo3::prelude::*;
use pyo3::types::PyString;

/// The transport between two ranks, and why it is that one.
#[pyclass(frozen, eq, module = "tensorlane")]
#[derive(PartialEq)]
pub struct Route(pub tensorlane::Route);

#[pymethods]
impl Route {
    /// The transport's name, as in TENSORLANE_TRANSPORT.
    #[getter]
    fn transport(&self) -> String {
        self.0.transport.to_string()
    }

    /// Why it was chosen, for a person to read.
    #[getter]
    fn reason(&self) -> &str {
        &self.0.reason
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        show(this, "Route", &["transport", "reason"])
    }
}

/// Where a rank runs, and what it was given there.
#[pyclass(frozen, eq, module = "tensorlane")]
#[derive(PartialEq)]
pub struct Locality(pub tensorlane::Locality);

#[pymethods]
impl Locality {
    /// The host's name.
    #[getter]
    fn host(&self) -> &str {
        &self.0.host
    }

    /// Equal for ranks that share a kernel and a network namespace. Host names are not reliable for that.
    #[getter]
    fn host_id(&self) -> &str {
        &self.0.host_id
    }

    /// The NUMA node for its memory, by the operating system's number.
    #[getter]
    fn numa(&self) -> usize {
        self.0.numa
    }

    /// Its processors, by the operating system's numbers.
    #[getter]
    fn cpus(&self) -> Vec<usize> {
        self.0.cpus.clone()
    }

    /// Its nearest RDMA devices.
    #[getter]
    fn nics(&self) -> Vec<String> {
        self.0.nics.clone()
    }

    /// Its GPU's PCI address, or None.
    #[getter]
    fn gpu(&self) -> Option<&str> {
        self.0.gpu.as_deref()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        show(this, "Locality", &["host", "numa", "cpus", "nics", "gpu"])
    }
}

fn show(object: &Bound<'_, PyAny>, class: &str, fields: &[&str]) -> PyResult<String> {
    let field = |name: &&str| {
        let value: Bound<'_, PyString> = object.getattr(*name)?.repr()?;
        Ok(format!("{name}={value}"))
    };
    let fields = fields.iter().map(field).collect::<PyResult<Vec<_>>>()?;
    Ok(format!("<tensorlane.{class}: {}>", fields.join(", ")))
}

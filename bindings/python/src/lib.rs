//! `tensorlane._native`: the classes of the Python package, whose types and docs are in
//! `tensorlane/_native.pyi`.
//!
//! An [`array::Array`] is anyone's memory, borrowed for a call, and a [`tensor::Tensor`] is ours.
//! [`cuda`] and [`gpu_tensor`] are the same for a GPU's memory.
//! Whatever may wait or copy goes through [`waiting`], which lets go of the interpreter meanwhile.
//!
//! It converts arguments and results for the calls of the `tensorlane` crate, and holds no transfer
//! logic. Nor does it know `torch.distributed`, whose backend is written in Python.

mod arguments;
mod array;
mod callbacks;
mod collective;
mod cuda;
mod dlpack;
mod dtypes;
mod errors;
mod gpu_tensor;
mod graphs;
mod group;
mod join;
mod numbers;
mod owners;
mod pending;
mod placement;
mod published;
mod publishing;
mod receive;
mod received;
mod registration;
mod several;
mod tensor;
mod waiting;
mod world;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::process::ExitCode;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::gpu_tensor::GpuTensor;
    #[pymodule_export]
    use crate::graphs::{Server, Session};
    #[pymodule_export]
    use crate::group::Group;
    #[pymodule_export]
    use crate::join::{
        attach, join, join_for_torch, join_through, launcher, listen, mirrors, root_ip,
        total_restarts,
    };
    #[pymodule_export]
    use crate::pending::Pending;
    #[pymodule_export]
    use crate::placement::{Locality, Route};
    #[pymodule_export]
    use crate::published::{Part, PublishedSet};
    #[pymodule_export]
    use crate::registration::Registration;
    #[pymodule_export]
    use crate::several::{wait_all, wait_any};
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::world::World;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// What `exit` does for us, for a process that will leave by `os._exit`. Gives the status to use.
    #[pyfunction]
    fn close_before_exit(py: Python<'_>, status: i32) -> i32 {
        py.detach(|| tensorlane::binding::close_before_exit(status))
    }

    /// Whether this process was forked, and has not run another program since.
    #[pyfunction]
    fn is_forked_child() -> bool {
        tensorlane_os::is_forked_child()
    }

    /// Runs the command, which `program` starts again and whose files are in `folder`, and gives
    /// its status.
    #[pyfunction]
    fn command(
        py: Python<'_>,
        program: Vec<OsString>,
        folder: PathBuf,
        arguments: Vec<OsString>,
    ) -> u8 {
        let package = tensorlane_cli::Package { program, folder };
        let status = py.detach(|| tensorlane_cli::main(Some(package), arguments));
        (0..=u8::MAX).find(|&it| ExitCode::from(it) == status).unwrap_or(1)
    }
}

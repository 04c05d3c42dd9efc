//! Looking at tensors as a step computes them.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tensorlane_debugger::{self as debugger, Callback};

use crate::{Result, Sample, Server};

/// Where the samples of [watches](crate::Session::with_watch) go. Clones are the same sink.
///
/// A watched node's readers wait until its sinks have its sample. If a sink fails, so does the step.
#[derive(Clone)]
pub struct Sink {
    pub(crate) sink: Arc<dyn debugger::Sink>,
    pub(crate) is_gated: bool,
}

impl Sink {
    /// Calls `take` with each sample: on rank 0, on a thread of the step's own, one after another.
    pub fn callback(take: impl Fn(&Sample) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(Callback::new(take)), is_gated: false }
    }

    /// Writes a file for each sample under `folder`, on rank 0, for `tensorlane dumps` or TensorFlow's
    /// `DebugDumpDir` to read. It must be where [`ServerOptions::files`](crate::ServerOptions) allows.
    pub fn files(server: &Server, folder: impl AsRef<Path>) -> Result<Self> {
        let master = server.master()?;
        Ok(Self {
            sink: master.dump_folder(folder.as_ref(), master.dump_allowance()),
            is_gated: false,
        })
    }

    /// Streams to the TensorFlow debug server at `address`, which is `host:port`. If its watches are
    /// `gated`, each is off until that server switches it on.
    #[cfg(feature = "grpc")]
    pub fn grpc(server: &Server, address: &str, gated: bool) -> Result<Self> {
        let listener = tensorlane_service::Listener::new(server.master()?, address, None)?;
        Ok(Self { sink: Arc::new(listener), is_gated: gated })
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").finish_non_exhaustive()
    }
}

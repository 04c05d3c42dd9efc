//! Running TensorFlow graphs, behind the feature `graphs`.

mod attr;
mod context;
mod custom;
mod eager;
mod graph;
mod handle;
mod server;
mod session;
mod watch;

pub use attr::Attr;
pub use custom::{OpRun, register_op};
pub use eager::{Call, Eager, Function, Op};
pub use graph::{Graph, Node};
pub use handle::Handle;
pub use server::{Server, ServerOptions};
pub use session::{Callable, PartialRun, Session, SessionOptions};
pub use tensorlane_debugger::{DebugOp, NodeTiming, OutputInfo, Sample, Trace, TransferTiming};
pub use tensorlane_graph::ops::Type as OpType;
pub use tensorlane_master::Placement;
#[cfg(feature = "grpc")]
pub use tensorlane_service::ListenOptions;
pub use tensorlane_worker::Files;
pub use watch::Sink;

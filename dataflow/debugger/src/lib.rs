//! The debugger and the profiler. A [`Watch`] selects outputs of nodes, and a [`Sink`] receives a
//! [`Sample`] of each: into files, which [`dumps`] reads back, or into a callback. A [`Trace`]
//! holds a step's timings.
//!
//! This crate does not know how a step runs, or how a sample reaches the master.

mod chrome;
pub mod dumps;
pub mod events;
mod files;
mod layout;
mod op;
mod sink;
mod trace;
mod watch;

pub use files::{Allowance, Folder};
pub use op::DebugOp;
pub use sink::{Callback, Run, Sample, Sink, Stream};
pub use trace::{NodeTiming, OutputInfo, Trace, TransferTiming};
pub use watch::{Selector, Watch};

//! Plans graphs and drives their steps on the job's workers. The master lives on rank 0, which is
//! also a worker.
//!
//! A [`Master`] opens sessions. A [`Session`] partitions its graph once for each set of feeds and
//! fetches, and registers the partitions with the workers as a [`Prepared`] plan. After that, a
//! step is one message to each worker and one back. [`eager`] runs single ops and functions. Any
//! number of sessions and steps may run at once.
//!
//! This crate must not know what an op computes, or how a remote client's requests arrive.

mod cache;
pub mod eager;
mod env;
mod inspect;
mod inspection;
mod jobs;
mod lifetime;
mod master;
mod partial;
mod prepared;
mod registration;
mod restarts;
mod session;
mod session_graph;
mod steps;

pub use cache::Cache;
pub use inspection::{Crossing, Inspect, Inspection};
pub use jobs::Jobs;
pub use master::Master;
pub use partial::PartialRun;
pub use prepared::{Assignment, Prepared, StepResult};
pub use session::{Placement, Session, SessionOptions};
pub use tensorlane_graph::Policy;

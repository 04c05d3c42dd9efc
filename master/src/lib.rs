//! The [`Master`] runs graphs on the job's workers. A [`Session`] plans its graph once for each set
//! of feeds and fetches and registers the partitions; from then on a step is one message to each
//! worker and one back. Any number of steps and sessions may run at once.
//!
//! The master lives on rank 0, which is a worker too. It does not know what an op computes.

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

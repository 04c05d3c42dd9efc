//! Runs one rank's partition of a graph. A [`Worker`] compiles a partition once into a [`Program`],
//! and runs it for each step. [`serve`] does both at the master's request, with the messages in
//! [`protocol`]. On the master's own rank, the calling thread drives its step as a [`Running`].
//!
//! This crate must not know the whole graph, why a node was placed here, or who the master's client
//! is.

mod action;
mod blocking;
mod call_events;
mod collectives;
mod constants;
mod crossing;
mod custom;
mod eager;
mod executor;
mod files;
#[cfg(feature = "fuzz")]
mod fuzz;
mod gpu;
mod iterations;
mod mailbox;
mod ops;
mod pool;
mod probe;
mod program;
pub mod protocol;
mod running;
mod serve;
mod state;
mod step;
mod target;
mod usage;
mod value;
mod worker;

pub use custom::register_op;
pub use files::Files;
#[cfg(feature = "fuzz")]
pub use fuzz::{check as check_message, seeds as message_seeds};
pub use program::Program;
pub use running::Running;
pub use serve::{serve, serve_with};
pub use worker::Worker;

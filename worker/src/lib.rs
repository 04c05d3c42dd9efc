//! Runs one device's share of a graph. A [`Worker`] compiles a partition once into a [`Program`],
//! and runs it for each step. [`serve`] does both on a master's orders, in [`protocol`].
//!
//! A worker does not know the whole graph, or why a node was placed on it.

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

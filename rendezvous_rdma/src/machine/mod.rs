//! The whole protocol as one state machine, with no sockets, threads or clock of its own.
//!
//! Calls and news of other ranks go in, and [`Machine::poll`] moves whatever the providers have ready.
//! Finished requests, signals for the cluster's links and jobs for other threads come out. No call
//! blocks or takes long.

mod direct;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod goal;
pub mod lines;
mod newcomers;
#[cfg(test)]
mod simulator;
mod state;
mod wires;

pub use direct::{
    DIRECT_LIMIT, may_take_directly, poll_any_directly, poll_directly, poll_for_piece,
};
pub use goal::Goal;
pub use state::{Machine, Polled};

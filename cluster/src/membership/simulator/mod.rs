//! Ranks in virtual time, over a model of TCP on a network that fails.

mod faults;
mod job;
mod tcp;
mod turnover;

pub use job::{Job, SECOND, settings};
pub use tcp::Path;

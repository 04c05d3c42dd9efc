//! The machine behind a lock: which thread drives it, how the others wait, and the threads that run
//! what it leaves. It does not know what a caller is waiting for, beyond its goal.

mod direct;
mod engine;
mod queue;
mod service;
mod stall;

pub use engine::{Engine, Locked};
pub use queue::JobQueue;
pub use service::Service;

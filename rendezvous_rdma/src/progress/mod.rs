//! The machine behind a lock: which thread drives it, how the others wait, and the threads that run
//! what it leaves. It does not know what a caller is waiting for, beyond its goal.

mod alarms;
mod direct;
mod engine;
mod news;
mod queue;
mod service;
mod stall;

pub use alarms::AlarmId;
pub use engine::{Engine, Locked};
pub use queue::JobQueue;
pub use service::Service;
pub use stall::{LONG_WAIT, LOOK_EVERY};

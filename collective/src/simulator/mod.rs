//! The real schedules of every member of a group, in virtual time.
//!
//! A message costs its sender and its receiver a little time each, and arrives after a latency. Between
//! hosts it also takes its turn on each host's one link, which is full duplex. Within a host its receiver
//! copies it. Arithmetic is free. `textbook` has the usual algorithms' times in the same model.

mod network;
mod tests;
mod textbook;
mod wire;

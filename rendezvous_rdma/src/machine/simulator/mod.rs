//! Three machines on simulated wires, making random calls from a seed while ranks die, go silent,
//! leave and abort. Jobs run late and in any order. Every tensor's bytes say who sent it and when, and all freed memory is soon reused, so
//! a byte read too late or written too late shows.

mod calls;
mod coordination;
mod ending;
mod flow;
mod gpu;
mod restarts;
mod schedule;
mod streams;
mod tests;
mod world;

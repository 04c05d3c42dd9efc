//! The schedules. Each is what one member does, written as plain sequential code over a [`Wire`], so the
//! same code runs on an endpoint and in the simulator.
//!
//! A [`Plan`] cuts a call into units, and deals them to a few strands that run at once. That overlaps
//! one unit's copies with another's time on the wire. All members go through a strand's units, and the
//! steps of each, in the same order, and a send never waits. So none can wait for another in a circle.

mod binomial;
mod blocks;
mod doubling;
mod exchange;
mod halving;
mod pairwise;
mod plan;
mod ring;
mod scan;
mod strands;
mod team;
mod tree;
mod wire;

pub use blocks::Blocks;
pub use plan::{Pattern, Plan, Traffic, suits_exchange};
pub use strands::{OPENING, Strands};
pub use wire::Wire;

//! Which of a host's cores, memory, NICs and GPUs each rank gets.
//!
//! A [`Machine`] is hwloc's description of a host, as plain data. [`divide`] turns it and each
//! rank's [`Allowance`] into a [`Share`] for each. It is deterministic, so ranks with the same
//! inputs agree without communicating. [`Host`] is the machine that this process runs on, to which
//! it can bind.
//!
//! This crate does not know how ranks learn of each other.

mod describe;
mod divide;
mod fabric;
mod host;
mod locality;
mod machine;
mod objects;

pub use describe::read_xml;
pub use divide::{Share, divide};
pub use host::Host;
pub use locality::{Link, Locality};
pub use machine::{Allowance, Machine, Node, Part, Peripheral, Resource, show_ranges};

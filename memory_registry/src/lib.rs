//! The [`Arena`] and the [`DeviceArena`]: allocators of memory that peers can read.
//!
//! Registering memory and touching it for the first time are slow, so an arena gets it in large
//! chunks, each a `Region`, and recycles it. It does not know which providers register its chunks.

mod adopted;
mod annex;
mod arena;
mod classes;
mod device;
mod limit;
mod pool;
mod rest;
mod space;

pub use arena::{Arena, Home};
pub use device::DeviceArena;
pub use limit::Limit;
pub use pool::MemoryUsage;

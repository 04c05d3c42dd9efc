//! Memory for transfers. An [`Arena`], a [`PinnedArena`] or a [`DeviceArena`] allocates memory that
//! peers can read, and a [`HostArray`] or a [`GpuArray`] is a caller's own.
//! A [`Descriptor`] stands for any of them.
//!
//! Registering memory and touching it for the first time are slow, so an arena gets it in large
//! chunks, each a `Region`, and recycles it. It does not know which providers register its chunks.

mod adopted;
mod annex;
mod arena;
mod chunks;
mod classes;
mod descriptor;
mod device;
mod exported;
mod gaps;
mod gpu_array;
mod gpu_exports;
mod host_array;
mod limit;
mod loan;
mod pinned;
mod pool;
mod quarantine;
mod ranges;
mod registration;
mod space;
mod usage;

pub use arena::{Arena, Commit, Home};
pub use descriptor::{Descriptor, DescriptorMut, OwnedTensor};
pub use device::DeviceArena;
pub use exported::Exported;
pub use gpu_array::GpuArray;
pub use gpu_exports::{GpuExport, GpuExports};
pub use host_array::{HostArray, HostArrayMut, Layout};
pub use limit::Limit;
pub use loan::Loan;
pub use pinned::PinnedArena;
pub use pool::Retired;
pub use registration::Registration;
pub use usage::MemoryUsage;

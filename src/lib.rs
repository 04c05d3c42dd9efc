//! Moves tensors between the processes of a job, by one-sided reads.
//!
//! A tensor is born in registered memory. [`World::send`] only offers it, and the receiver pulls
//! the bytes while the sender's program makes no call. Every call ends in the right bytes or a clear
//! [`Error`]: when a rank dies or goes silent, whatever depends on it fails and names it.
//!
//! ```
//! # fn main() -> tensorlane::Result<()> {
//! let world = tensorlane::World::join()?; // under `tensorlane launch`; alone, a world of one
//! let next = world.rank() + 1;
//! let previous = world.rank() + world.size() - 1;
//!
//! let mut x = world.zeros::<f32>([1024, 1024])?;
//! x.as_mut_slice().fill(1.0);
//! world.send(next % world.size(), "activations", x.freeze())?;
//!
//! let y = world.recv(previous % world.size(), "activations")?;
//! assert_eq!(y.as_slice::<f32>()?[0], 1.0);
//! world.close()
//! # }
//! ```
//!
//! With the default feature `graphs`, the ranks can also run a TensorFlow [`Graph`] between them: each
//! starts a [`Server`], and rank 0 runs steps in a [`Session`], or single ops with [`Eager`]. With the
//! feature `grpc`, TensorFlow's own clients can too.
//!
//! [`f16`](struct@f16) and [`bf16`] are the types of the crate `half` 2, and [`Complex`] is that of
//! `num-complex` 0.4.
//!
//! What this reference shows is kept in every later release. Hidden items and the crates named
//! `tensorlane-*` are not. Set options on a `default()`, since they may gain fields.

mod any_source;
#[doc(hidden)]
pub mod binding;
mod gpu;
#[cfg(feature = "graphs")]
mod graphs;
mod group;
mod join;
mod pending;
mod published;
mod several;
mod shards;
mod slices;
mod turnover;
mod wait;
mod world;

pub use gpu::{Gpu, GpuRoute, GpuTensor};
#[cfg(feature = "graphs")]
pub use graphs::*;
pub use group::{Group, Started};
pub use pending::Pending;
pub use published::{Published, PublishedSet};
pub use several::{Waitable, wait_all, wait_any, wait_any_timeout};
pub use tensorlane_base::{Cancel, Error, ErrorKind, Result, Transport};
pub use tensorlane_collective::Reduce;
pub use tensorlane_memory_registry::MemoryUsage;
pub use tensorlane_rendezvous_rdma::{
    Envelope, GpuPath, Invitation, Part, Route, Shard, Sources, Ticket, Version,
};
pub use tensorlane_tensor::bits::*;
pub use tensorlane_tensor::{Complex, DType, Element, Tensor, TensorMut, bf16, f16};
pub use tensorlane_topology::Locality;
pub use turnover::attach;
pub use world::World;

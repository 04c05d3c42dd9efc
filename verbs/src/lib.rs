//! The provider for RDMA's reliable connections.
//!
//! [`Reliable`] is the protocol: the handshake, rails, credits and the striping of reads.
//! [`ibv::provider`] runs it on the NICs that libibverbs finds, and [`roce::provider`] on our
//! software device. [`ibv::Survey`] reports a host's devices. This crate must not know what its
//! bytes mean, or how addresses reach a peer.

pub mod ibv;
mod rc;
pub mod roce;

pub use rc::Reliable;
#[cfg(feature = "fuzz")]
pub use rc::fuzz::{address_seeds, check_address, check_control, control_seeds};

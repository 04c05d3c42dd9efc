//! Moving bytes between ranks. [`Provider`] is the one interface, shaped like RDMA verbs: register
//! a [`Region`], connect, send small messages, post one-sided [`Read`]s, and poll for [`Event`]s.
//! [`Shm`] implements it within a host, [`Tcp`] on any network, and [`Reliable`] over the RDMA
//! devices that [`ibv`] finds or the software one of [`roce`].
//!
//! A provider does not know what its bytes mean, nor how addresses reach a peer. It trusts its
//! caller to keep offered bytes unchanged while a peer may read them.

pub mod ibv;
mod provider;
mod rc;
mod region;
pub mod roce;
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
pub mod tcp;

pub use provider::{Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Segment, Span};
pub use rc::Reliable;
#[cfg(feature = "fuzz")]
pub use rc::address::check as check_address;
#[cfg(feature = "fuzz")]
pub use rc::fuzz::check as check_control;
pub use region::{DeviceMemory, Region};
#[cfg(feature = "fuzz")]
pub use shm::fuzz::check as check_shm;
pub use shm::{Shm, copy_piece, copy_shared_piece};
pub use tcp::Tcp;
#[cfg(feature = "fuzz")]
pub use {
    rc::fuzz::{address_seeds, seeds as control_seeds},
    roce::fuzz::seeds as packet_seeds,
    shm::fuzz::seeds as shm_seeds,
    tcp::fuzz::seeds as frame_seeds,
};

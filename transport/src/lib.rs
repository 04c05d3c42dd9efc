//! Moving bytes between ranks. [`Provider`] is the one interface, shaped like RDMA verbs: register
//! a [`Region`], connect, send small messages, post one-sided [`Read`]s, and poll for [`Event`]s.
//! [`Shm`] implements it within a host, [`Tcp`] on any network, and [`ofi`] on libfabric. Each states
//! its [`Capabilities`].
//!
//! This crate must not know what its bytes mean, or how addresses reach a peer. A provider trusts
//! its caller to keep offered bytes unchanged while a peer may read them.

mod capabilities;
mod journal;
pub mod ofi;
mod provider;
mod region;
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
pub mod tcp;

pub use capabilities::{Capabilities, Family, NIC_EAGER_LIMIT};
pub use journal::{Journal, JournalEntry};
pub use provider::{
    Event, Line, MAX_MESSAGE, MessageBuffer, Payload, Pinned, Proofs, Provider, Read, Registrar,
    Remains, Segment, Span, Task, ended, not_exposed, not_registered,
};
pub use region::{DeviceMemory, Region};
#[cfg(feature = "fuzz")]
pub use shm::fuzz::{check as check_shm, seeds as shm_seeds};
pub use shm::{PAST_CACHE_FROM, Shm, copy_piece, copy_shared_piece, stage_piece};
pub use tcp::Tcp;
#[cfg(feature = "fuzz")]
pub use tcp::fuzz::seeds as frame_seeds;

//! Handing tensors between ranks under a [`Key`]: the sender offers, the receiver reads, and a
//! release frees the sender's memory.
//!
//! `machine` is the whole protocol, with no threads or clock. An [`Endpoint`] puts it behind a
//! lock, decides which thread drives it, and lets callers wait. Neither knows about graphs, or
//! which transport a provider is.

mod endpoint;
mod key;
mod machine;
mod parcel;
mod part;
mod resolver;
mod wire;

pub use endpoint::{
    Awaited, Backpressure, Delivery, Endpoint, GpuPath, Inbox, Landing, Lease, LocalGpu, Pending,
    Selection, SetLease, Take, Target, close_before_exit,
};
#[cfg(feature = "fuzz")]
pub use endpoint::{check_manifest, manifest_seeds};
pub use key::{Channel, Key, StepId};
#[cfg(feature = "fuzz")]
pub use machine::fuzz::{check as check_machine, offer_seeds, seeds as machine_seeds};
pub use machine::{Receipt, Route};
pub use part::Part;
pub use resolver::Device;
#[cfg(feature = "fuzz")]
pub use wire::check as check_offer;
pub use wire::{INLINE_LIMIT, Version};

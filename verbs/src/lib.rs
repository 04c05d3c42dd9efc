//! [`Reliable`] is the provider for RDMA's reliable connections, over the devices that [`ibv`] finds
//! or the software one of [`roce`]. It does not know what its bytes mean.

pub mod ibv;
mod rc;
pub mod roce;

use tensorlane_transport::{
    DeviceMemory, Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Region, Segment, Span,
};

pub use rc::Reliable;
#[cfg(feature = "fuzz")]
pub use {
    rc::address::check as check_address,
    rc::fuzz::{address_seeds, check as check_control, seeds as control_seeds},
};

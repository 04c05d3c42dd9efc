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
    roce::fuzz::seeds as packet_seeds,
};

/// Whether the host has an RDMA device, even if libibverbs is missing or may not open it.
fn kernel_lists_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some())
}

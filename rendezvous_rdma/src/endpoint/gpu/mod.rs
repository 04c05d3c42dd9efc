//! The parts of a transfer of GPU memory that wait for CUDA, and so run with no lock held.

mod local;
mod paths;
mod remote;
mod serve;
mod staging;
mod transfer;

pub use local::{LazyGpu, LocalGpu, unlisted};
pub use paths::GpuPath;
pub use serve::answer_requests;
pub use staging::read_to_host;
pub use transfer::{Delivery, offer, receive_into};

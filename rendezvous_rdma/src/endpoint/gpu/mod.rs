//! The parts of a transfer of GPU memory that wait for CUDA, and so run with no lock held.

mod choice;
mod delivery;
mod local;
mod offer;
mod paths;
mod recall;
mod receive;
mod remote;
mod serve;
pub mod sets;
mod staging;
mod started;
mod waits;

pub use choice::GpuChoice;
pub use delivery::{Delivery, GpuView};
pub use local::{LazyGpu, LocalGpu};
pub use offer::{offer, offer_array};
pub use paths::GpuPath;
pub use recall::unmap;
pub use receive::{GpuTarget, Landed, header_of, receive_into};
pub use serve::answer_requests;
pub use waits::run_staged_read;

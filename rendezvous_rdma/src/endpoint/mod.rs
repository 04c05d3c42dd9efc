//! The calls that the rest of the runtime makes, from any number of threads. Each takes its memory as
//! a descriptor, and is a request and a wait, with a short cut where that pays.

mod any_source;
mod backpressure;
mod close;
mod completion;
mod conclude;
mod coordination;
mod devices;
mod exit;
mod fetch;
mod gpu;
mod handle;
mod inbox;
mod jobs;
mod join;
mod lease;
mod overlap;
mod receive;
mod request;
mod schedule;
mod send;
mod sets;
mod swap;
mod transports;
mod turnover;
mod windows;

pub use backpressure::Backpressure;
pub use completion::{Completion, Subscription};
pub use exit::close_before_exit;
pub use gpu::{Delivery, GpuPath, GpuTarget, GpuView, Landed, LocalGpu};
pub use handle::Endpoint;
pub use inbox::Inbox;
pub use lease::Lease;
pub use receive::Take;
pub use request::{Fit, Request};
pub use schedule::{Ended, News, Schedule};
pub use sets::{GpuRead, PartRead, SetEntry, SetLease, SetMember, SetTensor};
pub use swap::Swap;
pub use turnover::Invitation;

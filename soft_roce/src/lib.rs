//! A RoCEv2 device on a UDP socket, which needs no driver and no privilege. It has the reliable
//! connection service, with SEND and RDMA READ.
//!
//! [`Device`] is shaped like verbs: register memory, create a queue pair, connect it with
//! [`QpAttributes`], post work requests, and poll for each [`Completion`]. It has no thread, so it
//! makes progress only inside those calls. It must not know of providers, of the protocol that runs
//! over its queue pairs, or of how two ends exchange their addresses.
//!
//! `packet` and `icrc` are the wire format. `machine` is the protocol, with a `requester` and a
//! `responder` for each queue pair. `device` gives it a socket and a clock, and on request passes
//! its packets through `faults` and `capture`.

mod batch;
mod capture;
mod congestion;
mod device;
mod faults;
#[cfg(feature = "fuzz")]
mod fuzz;
mod icrc;
mod machine;
mod memory;
mod packet;
mod requester;
mod responder;
mod shared;
mod socket;
#[cfg(test)]
mod tests;
mod work;

pub use device::Device;
#[cfg(feature = "fuzz")]
pub use fuzz::{check as check_packet, seeds as packet_seeds};
pub use icrc::gid;
pub use packet::PORT;
pub use responder::{MAX_READ, MAX_READS_IN_FLIGHT, RECEIVES};
pub use shared::Counters;
pub use socket::kernel_has_rdma_device;
pub use work::{Completion, NewQp, Outcome, Polled, QpAttributes, ReadRequest, WrId};

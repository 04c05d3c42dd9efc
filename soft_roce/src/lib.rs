//! RoCEv2 on UDP sockets, which needs no driver and no privilege.
//!
//! [`engine`] is a device as a state machine: reliable connections and datagrams, with the objects
//! and the errors of verbs. [`cm`] is connection management. Two faces give them sockets and a
//! clock: [`Device`] is what the `soft-roce` transport needs, and [`adapter`] what stands behind
//! the libibverbs of `tensorlane soft-roce`. Neither has a thread. This crate must not know of
//! providers, of the C interface of verbs, or of the protocols that run over its queue pairs.
//!
//! `packet` and `icrc` are the wire format. On request, the `transmitter` passes packets through
//! `faults` and `capture`.

pub mod adapter;
mod batch;
mod capture;
pub mod cm;
mod device;
pub mod engine;
mod faults;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod icrc;
mod interface;
mod packet;
mod slot;
mod socket;
#[cfg(test)]
mod tests;
mod transmitter;

pub use device::{
    Completion, Device, MAX_READ, MAX_READS_IN_FLIGHT, NewQp, Outcome, Peer, Polled, RECEIVES,
    ReadRequest, WrId,
};
pub use icrc::{Flow, gid};
pub use interface::Interface;
pub use packet::{Atomic, HOPS, MAX_MTU, NUMBER_MASK, PORT};
pub use slot::random_in;
pub use socket::kernel_has_rdma_device;

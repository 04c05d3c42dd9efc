//! A RoCE device as a state machine, with no socket, thread or clock. It has the objects of verbs,
//! and the errors that the specification gives for their misuse.
//!
//! `machine` holds the queue pairs and decides which sends next. A reliable `queue_pair` has a
//! `requester` and a `responder`, and an unreliable one uses `datagram`.

mod checks;
mod chunk;
mod completion_queue;
mod congestion;
mod datagram;
mod machine;
mod memory;
mod queue_pair;
mod receive_queue;
mod requester;
mod responder;
mod response;
mod send_queue;
mod shared;
mod work;

pub use completion_queue::CompletionQueue;
pub use datagram::{GRH_LEN, grh_addresses};
pub use machine::{Machine, ManagementDatagram};
pub use memory::{Access, MemoryRegion};
pub use receive_queue::ReceiveQueue;
pub use responder::MAX_READS_IN_FLIGHT;
pub use shared::{Counters, Shared};
pub use work::{
    Buffer, Destination, Event, Opcode, Operation, PostError, QpAttributes, QpEvent, QpInit,
    QpState, ReceiveRequest, ScatterList, SendRequest, Sender, Sge, Status, Violation,
    WorkCompletion,
};

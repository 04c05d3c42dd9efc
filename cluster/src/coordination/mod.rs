//! What a job's ranks agree on over the cluster's links, with no transport: barriers, the store,
//! group rendezvous, deadlock reports and abort.
//!
//! A [`Coordinator`] is one rank's state machine for all of these, with no sockets or clock. It makes
//! RPCs, and its `server` answers them. [`Blocking`] has the calls that wait for a reply.

mod barrier;
mod blocking;
mod coordinator;
mod deadlock;
mod groups;
mod relays;
mod rpc;
mod server;
mod store;
mod turnover;

pub use blocking::Blocking;
pub use coordinator::{AbortEvent, Coordinator, StallReport};
pub use relays::{ReadDigest, RelayOffer};
pub use rpc::{Blockers, CallId, Enrolment, Message, Rpc, Stall, left};
pub use turnover::{Turnover, not_attached};

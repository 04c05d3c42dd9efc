//! Handing tensors between ranks under a [`Key`]: the sender offers, the receiver reads, and a
//! release frees the sender's memory. An [`Endpoint`] is a rank's end of every transfer.
//!
//! From the bottom up: `connection` has one struct a peer, `protocol` moves one tensor in the way
//! that `select` picks, `matching` pairs tensors with receives, and `publish` answers lookups.
//! `machine` joins those into a state machine with no threads or clock, and `progress` puts that
//! behind a lock. None of them knows about graphs, or which transport a provider is.

mod by_rank;
mod connection;
mod ending;
mod endpoint;
mod held;
mod job;
mod key;
mod limits;
mod machine;
mod matching;
mod parcel;
mod piece;
mod progress;
mod protocol;
mod publish;
mod request;
mod resolver;
mod schedules;
mod sources;
mod streams;
mod wire;

pub use connection::Route;
pub use endpoint::{
    Backpressure, Completion, Delivery, Ended, Endpoint, Fit, GpuPath, GpuRead, GpuTarget, GpuView,
    Inbox, Invitation, Landed, Lease, LocalGpu, News, PartRead, Request, Schedule, SetEntry,
    SetLease, SetMember, SetTensor, Subscription, Swap, Take, close_before_exit,
};
pub use key::{Channel, Key, StepId};
#[cfg(feature = "fuzz")]
pub use machine::fuzz::{check as check_machine, offer_seeds, seeds as machine_seeds};
pub use piece::{CallKey, Claim, Contents, Label, Piece, Unread};
pub use protocol::loan::Loan;
pub use protocol::piece::{Outbound, Sent};
pub use protocol::select::{Memory, Tenure};
pub use publish::block::Shard;
#[cfg(feature = "fuzz")]
pub use publish::manifest::{check as check_manifest, seeds as manifest_seeds};
pub use publish::part::Part;
pub use request::{Receipt, RequestId, ScheduleId};
pub use resolver::Device;
pub use schedules::Awaited;
pub use sources::{Envelope, Sources};
pub use tensorlane_cluster::{Collective, Ticket};
#[cfg(feature = "fuzz")]
pub use wire::check as check_offer;
pub use wire::{INLINE_LIMIT, Version};

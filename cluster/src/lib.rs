//! Joining a job, knowing who is alive, and agreeing on things with no transport.
//!
//! A [`Cluster`] has a thread of its own that keeps an authenticated TCP link to each rank that
//! this one deals with, so heartbeats flow whatever the application does. A link that is reset or
//! stuck is replaced, and no message is lost with it. The links carry the few messages that set up
//! faster connections, and those of [`coordination`]: barriers, the store, group rendezvous and
//! abort. Rank 0 lets in replacements of ranks, and the holders of [`Ticket`]s, while the job runs.
//! This crate knows nothing of providers or tensors.

mod cluster;
pub mod coordination;
mod frame;
#[cfg(feature = "fuzz")]
mod fuzz;
mod handshake;
mod keyring;
pub mod launcher;
mod link;
mod meeting;
mod membership;
mod network;
mod seeker;
mod socket;

pub use cluster::{Answer, Cluster, Departure};
pub use frame::{HostInfo, Place};
#[cfg(feature = "fuzz")]
pub use fuzz::{check_link, link_seeds};
pub use meeting::invitation::new_secret;
pub use meeting::listeners::listen_for_program as listen;
pub use meeting::{Collective, Introduction, Ticket};
pub use membership::{Event, Newcomer};

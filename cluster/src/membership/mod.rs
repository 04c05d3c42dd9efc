//! Tracks which ranks have joined and which are lost, and delivers their messages. This is a state
//! machine with no sockets, threads or clock.
//!
//! A pair of ranks has one link at a time. When that is reset, or nothing has come on it for a
//! while, the rank that dialled it dials another, and both send again what was not acknowledged.
//!
//! Anything on the path can reset a connection or refuse one, so neither shows that a rank has
//! died. These do:
//!
//! - A FIN, since a rank that stays closes a connection only with a reset. A process that dies with
//!   unread data sends a reset too, so ranks on different hosts keep a second connection, the
//!   lifeline, on which nothing is sent.
//! - A refusal on this host.
//! - A refusal from a rank that rank 0, which has a link to every rank, has lost.
//! - A refusal of a pair's first connection, once rank 0 has gone and cannot be asked.
//!
//! Rank 0's `registrar` lets in the processes that come after the job has formed.

mod admission;
mod context;
mod dialer;
mod directory;
mod joining;
mod journal;
mod loss;
mod machine;
mod peer;
mod peers;
mod registrar;
mod roster;
#[cfg(test)]
mod simulator;
#[cfg(test)]
mod tests;
mod timing;

pub use context::{End, Event, LinkId, Newcomer, Output, ROOT_LINK, accepted_link};
pub use machine::Membership;

//! One [`Connection`] a peer, in a table of [`Peers`]. A connection is made of its link, which
//! negotiates and repairs wires, its credits, its backlog and its offers. What all connections share is the [`Context`].
//!
//! A connection does not know what matches a message, or how a tensor is moved.

mod backlog;
mod context;
mod credits;
mod headway;
mod link;
mod negotiation;
mod offers;
mod peer;
mod peers;
mod providers;
mod reads;
mod repair;
mod route;
mod sequence;
mod signal;
mod undelivered;
mod wires;

pub use context::{Config, Context, TICK};
pub use peer::Connection;
pub use peers::Peers;
pub use route::Route;
#[cfg(feature = "fuzz")]
pub use signal::Round;
pub use signal::{Handshake, Signal};

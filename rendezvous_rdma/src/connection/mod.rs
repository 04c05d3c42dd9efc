//! One [`Connection`] a peer, in a table of [`Peers`]. A connection is made of its negotiation, its
//! credits, its backlog and its offers. What all connections share is the [`Context`].
//!
//! A connection does not know what matches a message, or how a tensor is moved.

mod backlog;
mod context;
mod credits;
mod negotiation;
mod offers;
mod peer;
mod peers;
mod providers;
mod reads;
mod signal;

pub use context::{Config, Context};
pub use negotiation::Route;
pub use peer::Connection;
pub use peers::Peers;
pub use signal::{Handshake, Signal};

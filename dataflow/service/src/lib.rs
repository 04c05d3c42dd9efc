//! TensorFlow's MasterService, so that a stock client can drive the [`Master`].
//!
//! `threads` waits for sockets, `connection` turns their bytes into calls, and `service` answers
//! those from the tables in `sessions`. There is no asynchronous runtime: the thread that reads a
//! request runs its step and writes the reply. A [`Listener`] is the one call that goes the other way.

mod access;
mod client;
mod connection;
#[cfg(feature = "fuzz")]
mod fuzz;
mod listener;
mod server;
mod service;
mod sessions;
mod socket;
mod stats;
mod status;
mod threads;
mod watches;
mod wire;

#[cfg(feature = "fuzz")]
pub use self::fuzz::{check as check_request, seeds as request_seeds};
pub use self::listener::Listener;
pub use self::server::{Front, ListenOptions};

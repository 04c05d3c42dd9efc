//! TensorFlow's gRPC services. [`GrpcServer`] serves `MasterService`, so that a stock TensorFlow client
//! can drive a [`Master`](tensorlane_master::Master). [`Listener`] is a client of `EventListener`,
//! which streams watched tensors to a debug server.
//!
//! `threads` polls the sockets, `connection` turns their bytes into calls, and `service` answers
//! them from the tables in `sessions`. There is no async runtime: the thread that reads a request
//! runs its step and writes the reply.
//!
//! This is the only crate that speaks gRPC. It must not know how a graph is partitioned or run, or
//! how tensors move between ranks.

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
pub use self::server::{GrpcServer, ListenOptions};

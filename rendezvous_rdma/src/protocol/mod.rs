//! The ways to move one tensor, a module each, and the pure function that picks one.
//!
//! A protocol acts on [`Transfers`], and is given a receive that has already matched. It does not know
//! about keys' queues, or which transport a provider is.

pub mod cuda_ipc;
pub mod deliver;
pub mod eager;
pub mod loan;
pub mod local;
mod payloads;
pub mod piece;
pub mod pipelined;
pub mod read;
pub mod select;
pub mod staged;
pub mod stream;
mod transfers;
pub mod view;

pub use transfers::Transfers;

//! Published tensors and sets. A lookup is answered with an offer that the reader keeps as a lease,
//! and reads as often as it likes with no further word to the owner.
//!
//! A set is offered as one tensor, its manifest, which says where the others are and keeps them.

pub mod block;
pub mod manifest;
pub mod part;
mod publisher;
pub mod runs;
pub mod set;

pub use publisher::{PRIVATE_NAMES, Publisher};

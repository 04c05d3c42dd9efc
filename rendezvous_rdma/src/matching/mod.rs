//! Pairing tensors with receives. [`Queues`] has the posted and the unexpected queues of every channel,
//! and a [`Receiver`] applies the rules to them. Neither knows how a tensor is moved.

mod any_source;
mod lost;
mod mailboxes;
mod queues;
mod receiver;
mod restarts;
mod rounds;
mod steps;
mod streamed;
mod table;
mod wildcards;

pub use queues::Queues;
pub use receiver::Receiver;

//! What two ranks exchange through a provider. `message` has every message, and `line` is a quicker way to
//! write and to recognise the commonest.

pub mod line;
mod message;
mod names;

pub use message::*;
pub use names::Names;

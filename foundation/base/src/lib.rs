//! What every other crate shares: [`Error`], [`Settings`], and the [`Wait`] that bounds a blocking
//! call with a deadline and a [`Cancel`]. It knows nothing of tensors, sockets or graphs.

mod error;
pub mod settings;
mod show;
mod wait;

pub use error::{Context, Error, ErrorKind, Report, Result, catching, contain, no_thread};
pub use settings::{Settings, Transport};
pub use show::{complain, list_first, list_names, list_ranks};
pub use wait::{Cancel, Promise, Wait, Watch, cancel_with, polled_cancel, unparker};

/// A process's number in its job, from 0.
pub type Rank = usize;

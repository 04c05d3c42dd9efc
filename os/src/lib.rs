//! Linux objects that stay safe across `fork`: [`Private`] descriptors, a [`Bell`] or a [`Timer`] to
//! wake a sleeper, a [`Watcher`] to sleep on, and [`SharedMemory`] with its read-only [`Mapping`] in a
//! peer.
//!
//! It knows nothing of ranks or tensors.
#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("tensorlane needs Linux");

mod bell;
mod exit;
mod fork;
mod memory;
mod timer;
mod watcher;

pub use bell::Bell;
pub use exit::{is_forked_child, on_exit};
pub use fork::{Origin, Private};
pub use memory::{HUGE_PAGE, Mapping, SharedMemory};
pub use timer::Timer;
pub use watcher::Watcher;

//! Linux objects that stay safe across `fork`: [`Private`] descriptors, a [`Bell`] (eventfd), a
//! [`Timer`] (timerfd), a [`Watcher`] (epoll), and [`SharedMemory`] (memfd) with its read-only
//! [`Mapping`] in a peer. A [`Birth`] tells whether a forked child can still read an allocation,
//! and [`limits`] and [`cgroup`] report the process's resource limits.
//!
//! It knows nothing of ranks or tensors.
#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("tensorlane needs Linux");

mod accept;
mod affinity;
mod bell;
mod birth;
pub mod cgroup;
mod children;
mod exit;
mod fork;
pub mod limits;
mod memory;
pub mod procfs;
mod snapshot;
mod snapshot_pages;
mod timer;
mod watcher;

pub use accept::accept_waiting;
pub use affinity::bind_thread;
pub use bell::Bell;
pub use birth::{Birth, Forks};
pub use exit::{is_forked_child, on_exit};
pub use fork::{Origin, Private};
pub use memory::{HUGE_PAGE, Mapping, SharedMemory, core_cache_len};
pub use snapshot::Snapshot;
pub use timer::Timer;
pub use watcher::Watcher;

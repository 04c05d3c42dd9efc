//! The atomics that `ring` is written against. `tests/loom.rs` puts loom's in their place.

pub use std::sync::atomic::{AtomicU64, Ordering, fence};

//! Collective operations. A [`Group`] is some ranks under a name, kept in [`Groups`].
//!
//! Every call opens with the same exchange (`opening`), which compares the members' calls and carries
//! small tensors (`whole`). Larger ones then go in chunks (`pipeline`), and a GPU's by `gpu`. Any error poisons
//! the group everywhere.
//!
//! This crate knows nothing of graphs, and of transports only whether they share memory.

mod arithmetic;
mod call;
#[cfg(feature = "fuzz")]
mod fuzz;
mod gpu;
mod group;
mod groups;
mod layout;
mod opening;
mod pipeline;
mod queue;
mod session;
mod whole;

pub use call::{Kind, Operation, Reduce};
#[cfg(feature = "fuzz")]
pub use fuzz::{check as check_opening, seeds as opening_seeds};
pub use gpu::gpu_programs;
pub use group::Group;
pub use groups::Groups;
pub use layout::digest;
pub use queue::Started;

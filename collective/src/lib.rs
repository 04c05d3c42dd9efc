//! Collective operations. A [`Group`] is some ranks under a name, kept in [`Groups`].
//!
//! A call is a `turn`, which checks its arguments and runs one of the schedules in `algorithms`. A `session`
//! gives that schedule the endpoint, either on its caller's thread or in the `background`. Every call also
//! compares the members' calls, and any error poisons the group everywhere. A GPU's tensors go by `gpu`.
//!
//! This crate knows nothing of graphs, and of transports only whether they share memory.

mod algorithms;
mod arithmetic;
mod background;
mod call;
#[cfg(feature = "fuzz")]
mod fuzz;
mod gpu;
mod group;
mod groups;
mod inbox;
mod layout;
mod member;
mod memory;
mod piece;
mod queue;
mod session;
mod shapes;
mod short_cut;
#[cfg(test)]
mod simulator;
mod subnormals;
mod transfers;
mod turn;
mod workspace;

pub use background::Background;
pub use call::{Kind, Operation, Reduce};
#[cfg(feature = "fuzz")]
pub use fuzz::{check as check_opening, seeds as opening_seeds};
pub use gpu::{GpuArguments, gpu_combine};
pub use group::Group;
pub use groups::Groups;
pub use layout::digest;
pub use queue::Started;
pub use turn::{Arguments, GpuResults, Results};

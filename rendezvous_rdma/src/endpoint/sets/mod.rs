//! Sets of tensors that are published under a version, by one rank or in shards by several.

mod catalog;
mod holding;
mod open;
mod publish;
mod read;
mod relay;

pub use catalog::SetTensor;
pub use open::SetLease;
pub use publish::{SetEntry, SetMember};
pub use read::{GpuRead, PartRead};

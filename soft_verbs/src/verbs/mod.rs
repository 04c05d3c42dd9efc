//! The calls of libibverbs. Posting, polling and the extended calls are inline in its header, and
//! come here through the tables that `context` fills.

pub mod address;
pub mod builder;
pub mod completion;
pub mod context;
mod cursor;
pub mod device;
pub mod memory;
mod names;
pub mod post;
pub mod queue_pair;
pub mod shared_receive;
pub mod transition;
mod unsupported;

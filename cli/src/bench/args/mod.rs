//! The flags of `tensorlane bench`, and the plans that they ask for.

mod conflicts;
mod flags;
mod plans;

pub use self::flags::Args;

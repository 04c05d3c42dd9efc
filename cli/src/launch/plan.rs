//! What job to run, and what to do when its ranks fail.

use std::ffi::OsString;
use std::time::Duration;

/// Whose program the ranks run.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// The user's program. Its output is labelled, and every failure is reported.
    User,
    /// A tensorlane subcommand, which prints its own error before it exits with a status.
    Tensorlane,
}

pub struct Plan<'a> {
    pub ranks: usize,
    pub command: &'a [OsString],
    pub keep_going: bool,
    /// How often each rank may be started again.
    pub restarts: u32,
    pub program: Program,
    /// How long other ranks may keep running after rank 0 exits. `None` means no limit.
    pub linger: Option<Duration>,
}

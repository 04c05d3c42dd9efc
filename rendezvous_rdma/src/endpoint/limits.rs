//! What the limits of the process leave to a rank.

use tensorlane_base::Settings;

/// The most registered memory for one of a host's ranks, or `None` for the machine's memory.
pub fn arena_limit(settings: &Settings, _ranks_on_host: usize) -> Option<usize> {
    settings.arena_limit
}

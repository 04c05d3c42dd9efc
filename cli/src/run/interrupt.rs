//! Removes temporary files when a rank exits or is interrupted in the middle of a write.

use std::thread;

use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tensorlane_base::Result;
use tensorlane_formats::{abandon_writes, track_writes};
use tensorlane_os::procfs;

/// When this drops, writes that other threads have not finished are undone, and no more can start.
pub struct Writes(());

impl Writes {
    /// Also abandons the writes on any of `signals`, and then takes that signal's default action.
    pub fn until(signals: &[i32]) -> Result<Self> {
        track_writes();
        let mut signals = Signals::new(signals.iter().filter(|&&signal| !is_ignored(signal)))?;
        let wait = move || {
            if let Some(signal) = signals.forever().next() {
                abandon_writes();
                let _ = emulate_default_handler(signal);
            }
        };
        let thread = thread::Builder::new().name("tl-signals".into());
        thread.spawn(wait).map_err(tensorlane_base::no_thread)?;
        Ok(Self(()))
    }
}

impl Drop for Writes {
    fn drop(&mut self) {
        abandon_writes();
    }
}

/// Whether this process was started with `signal` ignored, as `nohup` does.
fn is_ignored(signal: i32) -> bool {
    let mask = procfs::status("self", "SigIgn");
    let mask = mask.and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

//! How the calls of one handle wait.

use std::time::Duration;

use tensorlane_base::{Cancel, Wait};

/// What may end each call made through a handle.
#[derive(Clone, Debug, Default)]
pub struct WaitOptions {
    /// It counts from the start of each call.
    pub timeout: Option<Duration>,
    /// Once it is thrown, every wait fails.
    pub cancel: Option<Cancel>,
}

impl WaitOptions {
    /// The wait of a call that starts now.
    #[inline]
    pub fn start(&self) -> Wait<'_> {
        Wait::new(self.timeout, self.cancel.as_ref())
    }
}

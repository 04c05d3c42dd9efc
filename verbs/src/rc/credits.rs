//! Credit-based flow control, which keeps a receive posted for every SEND.
//!
//! A SEND's immediate data gives its kind and returns credits. A SEND that only returns credits
//! costs none. It is sent only when half a window is owed, so at most two can be unread, and the
//! window is two less than the number of posted receives.

use tensorlane_base::{Error, Result, ensure, error};

/// What a SEND holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A message of the caller's.
    Message,
    /// A serialised `Control`.
    Control,
    /// Nothing but the credits in its immediate data.
    Credits,
}

impl Kind {
    #[inline]
    fn cost(self) -> usize {
        usize::from(self != Self::Credits)
    }
}

/// Both directions of one connection. The default allows no SEND that costs a credit.
#[derive(Default)]
pub struct Credits {
    /// How many SENDs we may still post, and the most that this can be.
    available: usize,
    send_window: usize,
    /// How many credits we have yet to return, and the most that this can be.
    owed: usize,
    receive_window: usize,
}

impl Credits {
    /// For ends that keep these many receives posted.
    pub fn new(local_receives: usize, remote_receives: usize) -> Self {
        let send_window = remote_receives - 2;
        Self { available: send_window, send_window, owed: 0, receive_window: local_receives - 2 }
    }

    #[inline]
    pub fn allow(&self, kind: Kind) -> bool {
        self.available >= kind.cost()
    }

    /// Pays for a SEND that they [`allow`](Self::allow), and gives its immediate data.
    #[inline]
    pub fn spend(&mut self, kind: Kind) -> u32 {
        self.available -= kind.cost();
        (kind as u32) << 8 | std::mem::take(&mut self.owed) as u32
    }

    /// Whether so many are owed that they need a SEND of their own.
    #[inline]
    pub fn must_be_returned(&self) -> bool {
        2 * self.owed >= self.receive_window
    }

    /// Accounts for a SEND that has arrived with this immediate data, and gives its kind.
    #[inline]
    pub fn receive(&mut self, immediate: u32) -> Result<Kind> {
        let kinds = [Kind::Message, Kind::Control, Kind::Credits];
        let kind = *kinds.get(immediate as usize >> 8).ok_or_else(malformed)?;
        self.available += immediate as usize & 0xff;
        self.owed += kind.cost();
        let is_valid = self.available <= self.send_window && self.owed <= self.receive_window;
        ensure!(is_valid, Internal, "it has miscounted its credits");
        Ok(kind)
    }
}

/// The error for a SEND that cannot be parsed.
pub fn malformed() -> Error {
    error!(Internal, "it sent a malformed frame")
}

//! How long a caller polls for its own message before it waits like any other.

use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;

use super::engine::{Driver, Locked};
use crate::key::Key;
use crate::machine::{
    Machine, Polled, may_take_directly, may_take_piece, poll_directly, poll_for_piece,
};
use crate::piece::{CallKey, Label};
use crate::wire::Message;

/// A blocking receive polls for this many looks at the clock before it posts itself.
const DIRECT_FACTOR: u32 = 8;

impl Locked<'_> {
    /// Tries the short cut to the next tensor under `key`, as in [`poll_directly`]. If this says
    /// false, post a receive.
    #[inline(always)]
    pub fn take_directly(
        &mut self,
        key: Key<'_>,
        limit: usize,
        mut take: impl FnMut(&Message<'_>, SharedBytes<'_>) -> bool,
    ) -> bool {
        may_take_directly(&self.machine, key)
            && self.poll_briefly(
                #[inline(always)]
                |machine| poll_directly(machine, key, limit, &mut take),
            )
    }

    /// The same for the next piece of `call` from `peer`. If this says false, look in its mailbox.
    #[inline(always)]
    pub fn take_piece(
        &mut self,
        peer: Rank,
        call: CallKey,
        mut take: impl FnMut(&Label, SharedBytes<'_>) -> bool,
    ) -> bool {
        may_take_piece(&self.machine, peer, call)
            && self.poll_briefly(
                #[inline(always)]
                |machine| poll_for_piece(machine, peer, call, &mut take),
            )
    }

    /// Whether a caller may keep the lock while it watches one peer's next line. It counts as a wait.
    #[inline(always)]
    pub fn may_watch_line(&self) -> bool {
        self.note_activity();
        matches!(self.driver, Driver::None) && self.engine.spins_hot && !self.engine.is_contended()
    }

    #[inline(always)]
    fn poll_briefly(&mut self, mut poll: impl FnMut(&mut Machine) -> Polled) -> bool {
        if !matches!(self.driver, Driver::None) {
            return false;
        }
        self.note_activity();
        for _ in 0..DIRECT_FACTOR * self.poll_policy().polls_per_clock {
            match poll(&mut self.machine) {
                Polled::Idle if !self.engine.is_contended() && self.engine.spins_hot => {}
                polled => return polled == Polled::Taken,
            }
        }
        false
    }
}

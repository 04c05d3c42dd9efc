//! How long a caller polls for its own message before it waits like any other.

use std::thread;
use std::time::{Duration, Instant};

use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;

use super::engine::{Driver, Locked};
use crate::key::Key;
use crate::machine::{
    Machine, Polled, may_take_directly, poll_any_directly, poll_directly, poll_for_piece,
};
use crate::piece::{CallKey, Label};
use crate::sources::Ranks;
use crate::wire::Message;

/// A blocking receive polls for this many looks at the clock before it posts itself.
const DIRECT_FACTOR: u32 = 8;
/// A small collective polls for this long before it looks at its deadline and at its members' health.
const LONGEST_FOR_PIECES: Duration = Duration::from_micros(50);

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

    /// The same from any of several ranks, as in [`poll_any_directly`]. Gives the source.
    #[inline(always)]
    pub fn take_any_directly(
        &mut self,
        from: (Ranks<'_>, &str),
        limit: usize,
        mut take: impl FnMut(&Message<'_>, SharedBytes<'_>) -> bool,
    ) -> Option<Rank> {
        let mut source = None;
        let mut take = |peer, message: &Message<'_>, bytes: SharedBytes<'_>| {
            source = Some(peer);
            take(message, bytes)
        };
        let is_taken =
            self.poll_briefly(|machine| poll_any_directly(machine, from, limit, &mut take));
        source.filter(|_| is_taken)
    }

    /// The same for the next `count` pieces of `call`. If this says false, the rest will be in its mailbox.
    #[inline(always)]
    pub fn take_pieces(
        &mut self,
        call: CallKey,
        mut count: usize,
        mut take: impl FnMut(Rank, &Label, SharedBytes<'_>) -> bool,
    ) -> bool {
        self.note_activity();
        let mut began = None;
        let mut polls = 0;
        while matches!(self.driver, Driver::None) && self.machine.queues.mailboxes.is_clear(call) {
            let polled = poll_for_piece(&mut self.machine, call, &mut take);
            count -= usize::from(polled == Polled::Taken);
            if count == 0 {
                return true;
            }
            polls += 1;
            let must_yield = polled == Polled::Idle && !self.engine.spins_hot;
            if must_yield || polls % self.poll_policy().polls_per_clock == 0 {
                let now = Instant::now();
                if now - *began.get_or_insert(now) >= self.engine.spin.min(LONGEST_FOR_PIECES) {
                    break;
                }
            }
            if self.engine.is_contended() {
                break;
            }
            if must_yield {
                self.unlocked(thread::yield_now);
            }
        }
        false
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

//! How long a caller polls for its own tensors before it posts receives and waits like any other.

use std::thread;

use smallvec::SmallVec;
use tensorlane_base::Rank;
use tensorlane_tensor::SharedBytes;

use super::engine::{Driver, Locked};
use crate::key::Key;
use crate::machine::{DIRECT_LIMIT, Polled, may_take_directly, poll_directly};
use crate::wire::Message;

/// A blocking receive polls for this many looks at the clock before it posts itself.
const DIRECT_FACTOR: u32 = 8;
/// On a crowded host it instead yields between polls, and takes this many.
const CROWDED_TURNS: u32 = 64;

/// Some ranks that a caller has yet to hear from.
pub type Awaited = SmallVec<[Rank; 16]>;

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
        if !matches!(self.driver, Driver::None) || !may_take_directly(&self.machine, key) {
            return false;
        }
        self.note_activity();
        for _ in 0..DIRECT_FACTOR * self.poll_policy().polls_per_clock {
            let take = |_, message: &Message<'_>, bytes: SharedBytes<'_>| take(message, bytes);
            match poll_directly(&mut self.machine, |peer| peer == key.peer, key, limit, take) {
                Polled::Idle
                    if !self.engine.is_contended() && !self.engine.hot_spin().is_zero() => {}
                polled => return polled == Polled::Taken,
            }
        }
        false
    }

    /// Tries the short cut to the next tensor under `key` from each of `awaited`, and removes those
    /// whose it has shown to `take`. If any are left, post receives.
    #[inline(always)]
    pub fn take_from_each(
        &mut self,
        key: Key<'_>,
        awaited: &mut Awaited,
        mut take: impl FnMut(Rank, &[u8]),
    ) {
        self.note_activity();
        let mut polled = Polled::Other;
        let is_crowded = self.engine.is_crowded;
        let turns = if is_crowded {
            CROWDED_TURNS
        } else {
            DIRECT_FACTOR * self.poll_policy().polls_per_clock
        };
        for _ in 0..turns * u32::from(!self.engine.spin.is_zero()) {
            if polled == Polled::Idle && is_crowded {
                self.unlocked(thread::yield_now);
                polled = Polled::Other;
            }
            if polled == Polled::Other {
                awaited.retain(|&mut peer| {
                    self.machine
                        .receiver()
                        .take_waiting(Key { peer, ..key })
                        .map(|it| take(peer, &it))
                        .is_none()
                });
                let may_take = |&peer: &Rank| may_take_directly(&self.machine, Key { peer, ..key });
                if awaited.is_empty()
                    || !matches!(self.driver, Driver::None)
                    || !awaited.iter().all(may_take)
                {
                    return;
                }
            }
            let mut sender = None;
            polled = poll_directly(
                &mut self.machine,
                |peer| awaited.contains(&peer),
                key,
                DIRECT_LIMIT,
                |peer, _, bytes| {
                    // SAFETY: the bytes are on offer until this returns, so their owner leaves them.
                    #[allow(unsafe_code)]
                    take(peer, unsafe { bytes.assume_unchanging() });
                    sender.replace(peer).is_none()
                },
            );
            if let Some(sender) = sender {
                awaited.retain(|peer| *peer != sender);
            }
            if awaited.is_empty() || self.engine.is_contended() {
                return;
            }
        }
    }
}

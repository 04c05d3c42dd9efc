//! The attempts to connect to one peer. There are at most two at a time.
//!
//! While SYNs go unanswered, the newer attempt is replaced often, since TCP would send its SYN again
//! only after seconds. The older is kept for longer, in case the path is only slow.
//!
//! An attempt that connects and then hears nothing has reached a stopped rank, or was caught by an
//! outage. It is followed by another, but after ever longer waits: each stays in the stopped rank's
//! accept queue. The waits are short again once the network shows a fault, and just before the peer
//! would be given up.

use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::Rank;

use super::context::{Context, LinkId};
use crate::keyring::Credential;

/// How long the older attempt may take to connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The wait after the first attempt that connects. Each later wait is four times the last.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// For this long before the peer's deadline, the waits do not grow.
const LAST_CHANCE: Duration = Duration::from_secs(2);

struct Attempt {
    link: LinkId,
    since: Duration,
    is_connected: bool,
}

pub struct Dialer {
    rank: Rank,
    pub address: SocketAddr,
    credential: Credential,
    /// The older comes first.
    attempts: Vec<Attempt>,
    last_dial: Option<Duration>,
    /// How many attempts have connected and been waited for in vain, in a row.
    unanswered: u32,
}

impl Dialer {
    pub fn new(rank: Rank, address: SocketAddr, credential: Credential) -> Self {
        Self { rank, address, credential, attempts: Vec::new(), last_dial: None, unanswered: 0 }
    }

    /// Counts `link`, which is being connected, as an attempt.
    pub fn add(&mut self, link: LinkId, now: Duration) {
        self.attempts.push(Attempt { link, since: now, is_connected: false });
        self.last_dial = Some(now);
    }

    pub fn is_idle(&self) -> bool {
        self.attempts.is_empty()
    }

    /// The attempt that was started last, if it has connected and not ended.
    fn awaited(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|it| it.is_connected && Some(it.since) == self.last_dial)
    }

    /// Whether the peer's host accepts connections that its process does not serve.
    pub fn is_ignored(&self, now: Duration) -> bool {
        self.unanswered > 0 && self.awaited().is_some_and(|it| now >= it.since + FIRST_WAIT)
    }

    /// Starts another attempt, if one is due. At `deadline` the pair may be given up.
    pub fn dial(&mut self, deadline: Duration, context: &mut Context) {
        let now = context.now;
        let is_connected = self.awaited().is_some();
        let wait = match is_connected {
            true if now + LAST_CHANCE >= deadline => FIRST_WAIT,
            true => FIRST_WAIT.saturating_mul(4u32.saturating_pow(self.unanswered)),
            false => context.timing.redial,
        };
        if self.last_dial.is_some_and(|last| now - last < wait) {
            return;
        }
        self.unanswered = if is_connected { self.unanswered + 1 } else { 0 };
        if let [older, _] = &self.attempts[..] {
            let keeps_older = older.is_connected || now < older.since + CONNECT_TIMEOUT;
            context.abort(self.attempts.remove(usize::from(keeps_older)).link);
        }
        self.add(context.dial(self.rank, self.address, self.credential), now);
    }

    pub fn handle_connected(&mut self, link: LinkId) {
        self.attempts.iter_mut().for_each(|it| it.is_connected |= it.link == link);
    }

    /// Forgets `link`, and returns whether it was an attempt.
    pub fn take(&mut self, link: LinkId) -> bool {
        let place = self.attempts.iter().position(|it| it.link == link);
        place.map(|place| self.attempts.remove(place)).is_some()
    }

    /// Ends every attempt, since none is needed.
    pub fn cancel(&mut self, context: &mut Context) {
        self.attempts.drain(..).for_each(|it| context.abort(it.link));
        self.unanswered = 0;
    }
}

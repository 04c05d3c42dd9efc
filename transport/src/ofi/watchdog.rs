//! Decides when a wire has broken. It counts ticks and has no clock, so that time in which this
//! process was stopped does not count.

use std::time::Duration;

use tensorlane_base::settings::LINK_TIMEOUT;
use tensorlane_base::{Error, Result, Settings, error};

/// The ticks in a link timeout.
pub const TICKS: u32 = 16;
/// An error may only mean that the peer has left or replaced its endpoint. Word of that comes by
/// another way, and has this long to arrive.
const TICKS_AFTER_ERROR: u32 = 2;
/// The least time that is allowed for the first answer between two endpoints, before which a provider
/// may connect and allocate. A break replaces the endpoint, and so makes every peer's next answer a
/// first one: with too little time, one late answer would keep a busy host's wires breaking.
const FIRST_ANSWER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Timeouts {
    link: Duration,
    /// How long either end may take to replace its endpoint, which registers all its memory again.
    moving: Duration,
}

impl Timeouts {
    pub fn of(settings: &Settings) -> Self {
        let link = settings.link_timeout();
        Self { link, moving: settings.transport_timeout().max(link) }
    }

    pub fn tick(self) -> Duration {
        self.link / TICKS
    }
}

/// What a wire is waiting for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Awaited {
    pub ack: bool,
    pub read: bool,
    pub endpoint: bool,
}

/// The ticks for which each has been awaited in vain. They are apart because a stream of reads must
/// not hide a lost frame.
#[derive(Default)]
pub struct Watchdog {
    ack: u32,
    read: u32,
    endpoint: u32,
    fault: Option<(Error, u32)>,
    is_answered: bool,
}

impl Watchdog {
    #[inline]
    pub fn note_ack(&mut self) {
        self.ack = 0;
        self.is_answered = true;
    }

    #[inline]
    pub fn note_read(&mut self) {
        self.read = 0;
        self.is_answered = true;
    }

    pub fn note_fault(&mut self, error: Error) {
        self.fault.get_or_insert((error, 0));
    }

    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// The error says why the wire has broken.
    pub fn tick(&mut self, awaited: Awaited, timeouts: Timeouts) -> Result<()> {
        let count = |ticks: &mut u32, is_awaited: bool| {
            *ticks = if is_awaited { ticks.saturating_add(1) } else { 0 };
            // The first may come at once.
            timeouts.tick() * ticks.saturating_sub(1)
        };
        if let Some((error, ticks)) = &mut self.fault {
            *ticks += 1;
            return if *ticks < TICKS_AFTER_ERROR { Ok(()) } else { Err(error.clone()) };
        }
        let Timeouts { link, moving } = timeouts;
        let allowed = if self.is_answered { link } else { link.max(FIRST_ANSWER) };
        // It is rounded down as a tick is.
        let limit = allowed / TICKS * TICKS;
        let stalled = |what| error!(Unavailable, "{what} for {allowed:.1?} ({LINK_TIMEOUT})");
        if count(&mut self.ack, awaited.ack) >= limit {
            Err(stalled("it has acknowledged nothing"))
        } else if count(&mut self.read, awaited.read) >= limit {
            Err(stalled("a read has made no progress"))
        } else if count(&mut self.endpoint, awaited.endpoint) >= moving {
            Err(error!(Unavailable, "one end has had no endpoint for {moving:.1?}"))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUTS: Timeouts =
        Timeouts { link: Duration::from_secs(4), moving: Duration::from_secs(31) };

    /// The tick at which a wire breaks, if `between` is done after each.
    fn breaks_at(awaited: Awaited, between: fn(&mut Watchdog)) -> Option<u32> {
        let mut watchdog = Watchdog::default();
        (1..1000)
            .find(|_| watchdog.tick(awaited, TIMEOUTS).map(|()| between(&mut watchdog)).is_err())
    }

    #[test]
    fn only_progress_of_the_awaited_kind_keeps_a_wire_alive() {
        let nothing = Awaited::default();
        let both = Awaited { ack: true, read: true, ..nothing };
        assert_eq!(breaks_at(nothing, |_| {}), None);
        assert_eq!(breaks_at(Awaited { read: true, ..nothing }, Watchdog::note_read), None);
        assert_eq!(breaks_at(both, Watchdog::note_read), Some(TICKS + 1));
        assert_eq!(breaks_at(both, Watchdog::note_ack), Some(TICKS + 1));
        assert_eq!(breaks_at(Awaited { endpoint: true, ..nothing }, |_| {}), Some(31 * 4 + 1));
        assert_eq!(breaks_at(nothing, |it| it.note_fault(error!(Unavailable, "reset"))), Some(3));
    }

    #[test]
    fn a_first_answer_has_a_second_however_short_the_link_timeout_is() {
        let timeouts = Timeouts { link: Duration::from_millis(250), ..TIMEOUTS };
        let awaited = Awaited { ack: true, ..Awaited::default() };
        let breaks_at = |mut it: Watchdog| (1..1000).find(|_| it.tick(awaited, timeouts).is_err());
        assert_eq!(breaks_at(Watchdog::default()), Some(4 * TICKS + 1));
        let mut answered = Watchdog::default();
        answered.note_ack();
        assert_eq!(breaks_at(answered), Some(TICKS + 1));
    }
}

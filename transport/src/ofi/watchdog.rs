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
}

impl Watchdog {
    #[inline]
    pub fn note_ack(&mut self) {
        self.ack = 0;
    }

    #[inline]
    pub fn note_read(&mut self) {
        self.read = 0;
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
        let stalled = |what| error!(Unavailable, "{what} for {link:.1?} ({LINK_TIMEOUT})");
        if count(&mut self.ack, awaited.ack) >= timeouts.tick() * TICKS {
            Err(stalled("it has acknowledged nothing"))
        } else if count(&mut self.read, awaited.read) >= timeouts.tick() * TICKS {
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
}

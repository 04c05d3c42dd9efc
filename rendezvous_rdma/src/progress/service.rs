//! The thread that keeps transfers moving while the application computes.
//!
//! Handing the machine to this thread at the end of every call would cost a system call each time.
//! So while the application keeps calling, this thread just looks in on a timer; when a tick passes
//! with no call, it arms the providers and drives until the application comes back.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Poll, Token};
use tensorlane_memory_registry::Arena;
use tensorlane_os::Private;
use tensorlane_transport::Region;

use super::engine::{Driver, Engine, Locked, State, Watching, watch};
use super::queue::JobQueue;
use crate::connection::TICK as REPAIR_TICK;

const TICK: Duration = Duration::from_millis(1);
/// While the application keeps calling, only one tick in this many takes the lock from it.
const TICKS_PER_LOOK: u32 = 8;

const CONTROL: Token = Token(0);
const WAKE: Token = Token(1);

pub struct Service {
    engine: Arc<Engine>,
    arena: Arena,
    /// Where callers' own buffers are dropped.
    disposal: Arc<JobQueue>,
    next_trim: Option<Instant>,
    /// When the connections that wait for time to pass are next told that it has.
    next_repair_tick: Option<Instant>,
    poll: Private<Poll>,
    wake_fds: Vec<RawFd>,
    watches_providers: bool,
}

/// When the application was last seen to wait.
struct Activity {
    count: u64,
    changed_at: Instant,
}

impl Activity {
    /// Whether it has made no call for a whole tick. A shorter time says nothing: where the two threads
    /// share a core, this one's running is what has stopped it. Arming the providers then would have
    /// its every completion wake this thread, which would again find it stopped.
    fn is_quiet(&mut self, engine: &Engine) -> bool {
        let now = Instant::now();
        if std::mem::replace(&mut self.count, engine.activity()) != self.count {
            self.changed_at = now;
        }
        now - self.changed_at >= TICK
    }
}

impl Service {
    pub fn new(engine: Arc<Engine>, arena: Arena, disposal: Arc<JobQueue>) -> io::Result<Self> {
        let poll = Private::open(Poll::new)?;
        let state = engine.lock();
        for fd in state
            .machine
            .transfers
            .context
            .providers
            .control_fds()
            .into_iter()
            .chain(state.service_fd())
        {
            watch(&poll, fd, CONTROL)?;
        }
        let wake_fds = state.machine.transfers.context.providers.wake_fds();
        drop(state);
        Ok(Self {
            engine,
            arena,
            disposal,
            next_trim: None,
            next_repair_tick: None,
            poll,
            wake_fds,
            watches_providers: false,
        })
    }

    pub fn run(mut self) {
        let engine = self.engine.clone();
        let mut events = Events::with_capacity(8);
        let mut activity = Activity { count: engine.activity(), changed_at: Instant::now() };
        let mut control = true;
        loop {
            let until_trim = self.trim(control);
            // They are taken first, so that the providers hear of each before it is dropped.
            let disowned = if control { self.arena.take_disowned(false) } else { Vec::new() };
            let mut state = engine.lock();
            if state.stopped {
                drop(state);
                return self.dispose(disowned);
            }
            if control {
                state.machine.handle_control();
            }
            if control || state.machine.has_successions() {
                state.attend_to_cluster();
            }
            let until_tick = self.tick_repairs(&mut state);
            let quiet = activity.is_quiet(&engine);
            let State { alarms, machine, .. } = &mut *state;
            let until_alarm = alarms.ring(&mut machine.transfers.context);
            // The thread that drives may be the one to hear of a revocation.
            let until_seat = machine.has_successions().then_some(2 * TICK);
            let until_due =
                [until_trim, until_tick, until_alarm, until_seat].into_iter().flatten().min();
            let timeout = self.work(&mut state, quiet).or(until_due);
            drop(state);
            self.dispose(disowned);
            for _ in 0..TICKS_PER_LOOK {
                // The only error that a valid epoll can give is an interruption.
                let _ = self.poll.poll(&mut events, timeout);
                if timeout != Some(TICK) || !events.is_empty() || activity.is_quiet(&engine) {
                    break;
                }
            }
            control = events.iter().any(|event| event.token() == CONTROL);
        }
    }

    /// Gives the machine a tick if that is due, and says how long until it next is. Ticks that were
    /// missed are not made up for.
    fn tick_repairs(&mut self, state: &mut Locked<'_>) -> Option<Duration> {
        if !state.machine.needs_ticks() {
            self.next_repair_tick = None;
            return None;
        }
        let now = Instant::now();
        let due = self.next_repair_tick.get_or_insert(now + REPAIR_TICK);
        if *due <= now {
            *due = (*due + REPAIR_TICK).max(now + REPAIR_TICK / 2);
            state.machine.handle_tick();
        }
        Some(*due - now)
    }

    fn dispose(&self, regions: Vec<Arc<Region>>) {
        if !regions.is_empty() {
            self.disposal.push(|| drop(regions));
        }
    }

    /// Has the arena give back idle memory if that is due, and says how long until it next is. A small
    /// arena has none to give, and so costs no wake-ups.
    fn trim(&mut self, may_have_grown: bool) -> Option<Duration> {
        let now = Instant::now();
        let is_due = self.next_trim.take_if(|due| *due <= now).is_some();
        if is_due {
            self.arena.trim();
        }
        if self.next_trim.is_none() && (is_due || may_have_grown) && self.arena.is_trimmable() {
            self.next_trim = Some(now + Arena::TRIM_PERIOD);
        }
        self.next_trim.map(|due| due - now)
    }

    /// Drives for a slice if nobody else does, and says how long to sleep.
    fn work(&mut self, state: &mut Locked<'_>, quiet: bool) -> Option<Duration> {
        let driver = state.driver;
        let (watching, timeout) = match driver {
            Driver::Asleep(_) if quiet => (Watching::Nothing, None),
            Driver::Asleep(_) | Driver::Polling => (Watching::Clock, Some(TICK)),
            Driver::None if !state.catch_up() => {
                state.machine.flush();
                (Watching::Clock, Some(Duration::ZERO))
            }
            Driver::None if !quiet || !self.watch_providers(true) => (Watching::Clock, Some(TICK)),
            Driver::None => {
                state.arm();
                match state.poll() {
                    true => (Watching::Clock, Some(Duration::ZERO)),
                    false => (Watching::Providers, None),
                }
            }
        };
        // Otherwise every wake-up meant for the driver would wake this thread too.
        if watching != Watching::Providers && timeout != Some(Duration::ZERO) {
            self.watch_providers(false);
        }
        state.service = watching;
        timeout
    }

    /// Says false if the kernel refused, in which case the timer has to do.
    fn watch_providers(&mut self, on: bool) -> bool {
        if self.watches_providers != on {
            let done = self.wake_fds.iter().filter(|&fd| match on {
                true => watch(&self.poll, *fd, WAKE).is_ok(),
                false => self.poll.registry().deregister(&mut SourceFd(fd)).is_ok(),
            });
            self.watches_providers = (done.count() == self.wake_fds.len()) && on;
        }
        self.watches_providers == on
    }
}

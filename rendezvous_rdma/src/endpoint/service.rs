//! The thread that keeps transfers moving while the application computes.
//!
//! Handing the machine to this thread at the end of every call would cost a system call each time.
//! So while the application keeps calling, this thread just looks in on a timer; when a tick passes
//! with no call, it arms the providers and drives until the application comes back.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Poll, Token};
use tensorlane_base::error;
use tensorlane_cluster::Event;
use tensorlane_memory_registry::Arena;
use tensorlane_os::Private;

use super::progress::{Driver, Engine, Locked, Watching, watch};

const TICK: Duration = Duration::from_millis(1);
/// While the application keeps calling, only one tick in this many takes the lock from it.
const TICKS_PER_LOOK: u32 = 8;

const CONTROL: Token = Token(0);
const WAKE: Token = Token(1);

pub struct Service {
    engine: Arc<Engine>,
    arena: Arena,
    poll: Private<Poll>,
    wake_fds: Vec<RawFd>,
    watches_providers: bool,
}

impl Service {
    pub fn new(engine: Arc<Engine>, arena: Arena) -> io::Result<Self> {
        let poll = Private::open(Poll::new)?;
        let state = engine.lock();
        for fd in state.machine.control_fds().into_iter().chain(state.service_fd()) {
            watch(&poll, fd, CONTROL)?;
        }
        let wake_fds = state.machine.wake_fds();
        drop(state);
        Ok(Self { engine, arena, poll, wake_fds, watches_providers: false })
    }

    pub fn run(mut self) {
        let engine = self.engine.clone();
        let mut events = Events::with_capacity(8);
        let mut seen = engine.activity();
        let mut control = true;
        let mut disowned = Vec::new();
        loop {
            if control {
                disowned.extend(self.arena.take_disowned(false));
            }
            let mut state = engine.lock();
            if state.stopped {
                drop(state);
                return engine.disposal.hand_over(&mut disowned);
            }
            if control {
                attend_to_control(&mut state);
            }
            let quiet = std::mem::replace(&mut seen, engine.activity()) == seen;
            let timeout = self.work(&mut state, quiet);
            drop(state);
            engine.disposal.hand_over(&mut disowned);
            for _ in 0..TICKS_PER_LOOK {
                // The only error that a valid epoll can give is an interruption.
                let _ = self.poll.poll(&mut events, timeout);
                if timeout != Some(TICK) || !events.is_empty() || engine.activity() == seen {
                    break;
                }
                seen = engine.activity();
            }
            control = events.iter().any(|event| event.token() == CONTROL);
        }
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
                state.machine.arm();
                match state.machine.poll() {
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

fn attend_to_control(state: &mut Locked<'_>) {
    state.machine.handle_control();
    while let Some(event) = state.cluster.poll_event() {
        match event {
            Event::Down(rank, error) => state.machine.handle_down(rank, error),
            Event::Message(rank, bytes) => match postcard::from_bytes(&bytes) {
                Ok(signal) => state.machine.handle_signal(rank, signal),
                Err(_) => state.machine.drop_peer(rank, error!(Internal, "a signal is malformed")),
            },
        }
    }
}

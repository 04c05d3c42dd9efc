//! Which thread drives the machine, and how the others wait.
//!
//! The first thread to wait becomes the driver. It polls with the lock held, stepping aside for any
//! thread that wants it; then it yields its core between polls; then it arms the providers and
//! sleeps. Later threads park until the driver meets their goal or leaves. With no driver, the
//! service thread takes over.
//!
//! Whoever changes the machine wakes those who need to know as it unlocks, in [`Locked::wake`].

mod direct;
mod stall;

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tensorlane_base::{Result, Wait, unparker};
use tensorlane_cluster::Cluster;
use tensorlane_os::{Bell, Private};

pub use self::direct::Awaited;
use self::stall::Stall;
use super::disposal::Disposal;
use super::gpu::Porters;
use crate::machine::{Goal, Machine};

/// The most events handled by a thread that is not waiting for any.
const SLICE: usize = 64;

/// How a driver waits.
struct Gait {
    /// It looks at the clock once in this many polls.
    polls_per_clock: u32,
    /// It yields between polls for this many times its spin, before it sleeps.
    yield_factor: u32,
}

const ON_MEMORY: Gait = Gait { polls_per_clock: 64, yield_factor: 4 };
/// A poll is a system call, and a peer takes longer to answer.
const ON_SOCKETS: Gait = Gait { polls_per_clock: 4, yield_factor: 20 };

#[derive(Clone, Copy)]
pub enum Driver {
    None,
    Polling,
    Asleep(Goal),
}

/// What will next wake the service thread, besides its bell and the control descriptors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watching {
    /// Its timer.
    Clock,
    /// The providers, which it has armed.
    Providers,
    /// Nothing: it counts on the driver.
    Nothing,
}

pub struct State {
    pub machine: Machine,
    pub cluster: Cluster,
    pub driver: Driver,
    pub service: Watching,
    pub stopped: bool,
    followers: Slab<(Goal, Waker)>,
    /// `None` once the world is closed.
    descriptors: Option<Arc<Descriptors>>,
}

struct Descriptors {
    /// Where the driver sleeps, and what wakes it from this process.
    bed: Mutex<(Private<Poll>, Events)>,
    driver_bell: Arc<Bell>,
    service_bell: Arc<Bell>,
}

impl State {
    pub fn service_fd(&self) -> Option<RawFd> {
        self.descriptors.as_ref().map(|it| it.service_bell.as_raw_fd())
    }

    /// Call it once the service thread has ended. A thread that still waits parks from now on.
    pub fn close_descriptors(&mut self) {
        self.descriptors.take().inspect(|it| it.driver_bell.ring());
    }
}

pub struct Engine {
    state: Mutex<State>,
    /// Threads that are waiting for the lock.
    contenders: AtomicUsize,
    /// Changes whenever an application thread waits. Written only under the lock.
    activity: AtomicU64,
    spin: Duration,
    /// The host has more ranks than processors, so the rank waited for may need this one.
    is_crowded: bool,
    pub porters: Porters,
    pub disposal: Disposal,
    /// Whether the machine has begun to close, for callers who do not hold the lock.
    pub is_closing: AtomicBool,
}

pub fn watch(poll: &Poll, fd: RawFd, token: Token) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&fd), token, Interest::READABLE)
}

impl Engine {
    pub fn new(
        machine: Machine,
        cluster: Cluster,
        service_bell: Arc<Bell>,
        spin: Duration,
        is_crowded: bool,
    ) -> io::Result<Self> {
        let poll = Private::open(Poll::new)?;
        let driver_bell = Arc::new(Bell::new()?);
        for fd in machine.wake_fds().into_iter().chain([driver_bell.as_raw_fd()]) {
            watch(&poll, fd, Token(0))?;
        }
        let driver = Driver::None;
        let service = Watching::Clock;
        let followers = Slab::new();
        let bed = Mutex::new((poll, Events::with_capacity(8)));
        Ok(Self {
            state: Mutex::new(State {
                machine,
                cluster,
                driver,
                service,
                stopped: false,
                followers,
                descriptors: Some(Arc::new(Descriptors { bed, driver_bell, service_bell })),
            }),
            contenders: AtomicUsize::new(0),
            activity: AtomicU64::new(0),
            spin,
            is_crowded,
            porters: Porters::default(),
            disposal: Disposal::default(),
            is_closing: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { engine: self, state: self.state.try_lock().unwrap_or_else(|| self.contend()) }
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State> {
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    #[inline]
    fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) != 0
    }

    /// How long a driver polls without yielding.
    #[inline]
    fn hot_spin(&self) -> Duration {
        if self.is_crowded { Duration::ZERO } else { self.spin }
    }

    pub fn activity(&self) -> u64 {
        self.activity.load(Relaxed)
    }
}

pub struct Locked<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
}

impl Locked<'_> {
    /// Returns once `goal` is met, or with an error if `wait` ends first. The lock is given up
    /// meanwhile.
    #[inline]
    pub fn wait(&mut self, goal: Goal, wait: Wait<'_>) -> Result<()> {
        self.note_activity();
        let mut stall = Stall::Fresh;
        let waited = self.wait_watched(goal, wait, &mut stall);
        if let Stall::Reported(..) = stall {
            self.end_stall(stall);
        }
        waited
    }

    #[inline(always)]
    fn wait_watched(&mut self, goal: Goal, wait: Wait<'_>, stall: &mut Stall) -> Result<()> {
        while !self.machine.is_met(goal) {
            let waited = if let Driver::None = self.driver {
                self.driver = Driver::Polling;
                let waited = self.drive(goal, wait, stall);
                self.driver = Driver::None;
                waited
            } else {
                self.follow(goal, wait, stall)
            };
            if waited.is_ok() || !self.machine.is_met(goal) {
                waited?;
            }
            if wait.is_polled() && !self.machine.is_met(goal) {
                // This thread is not the driver now, so the poller may make calls of its own.
                self.unlocked(|| wait.poll());
            }
        }
        Ok(())
    }

    /// Handles what is ready without waiting, unless another thread is doing so. Says false if it
    /// stopped with work left.
    pub fn catch_up(&mut self) -> bool {
        if !matches!(self.driver, Driver::None) {
            return true;
        }
        for _ in 0..SLICE {
            if !self.machine.poll() {
                return true;
            }
            if self.engine.is_contended() {
                break;
            }
        }
        false
    }

    /// Says goodbye to the job, and has the service thread end.
    pub fn stop(&mut self) {
        self.cluster.leave(None);
        self.stopped = true;
        self.descriptors.iter().for_each(|it| it.service_bell.ring());
    }

    #[inline]
    fn gait(&self) -> Gait {
        if self.machine.polls_sockets() { ON_SOCKETS } else { ON_MEMORY }
    }

    #[inline]
    fn note_activity(&self) {
        self.engine.activity.store(self.engine.activity().wrapping_add(1), Relaxed);
    }

    #[inline]
    fn drive(&mut self, goal: Goal, wait: Wait<'_>, stall: &mut Stall) -> Result<()> {
        let mut polls = 0;
        let mut idle_since = None;
        let mut began = None;
        loop {
            let is_idle = !self.machine.poll();
            if !is_idle {
                if self.machine.is_met(goal) {
                    return Ok(());
                }
                self.wake();
                idle_since = None;
            } else if idle_since.is_some() {
                // This has been a while, and the peer may be copying on the same core's other half.
                std::hint::spin_loop();
            }
            polls += 1;
            let is_due =
                polls >= self.gait().polls_per_clock || (is_idle && self.engine.is_crowded);
            if is_due || self.engine.is_contended() {
                if !self.pause(goal, wait, &mut idle_since, stall)? {
                    polls = 0;
                }
                let mut is_long =
                    || began.get_or_insert_with(Instant::now).elapsed() >= Wait::POLL_EVERY;
                if self.machine.is_met(goal) || (wait.is_polled() && is_long()) {
                    return Ok(());
                }
            }
        }
    }

    /// Does what the driver need not do on every poll. Says whether it has stopped spinning.
    fn pause(
        &mut self,
        goal: Goal,
        wait: Wait<'_>,
        idle_since: &mut Option<Instant>,
        stall: &mut Stall,
    ) -> Result<bool> {
        let engine = self.engine;
        wait.check()?;
        // A busy wire must not keep notices and backlogs waiting for an idle moment.
        self.machine.flush();
        let now = Instant::now();
        let next_look = self.watch_stall(goal, stall, now);
        let idle = now - *idle_since.get_or_insert(now);
        if engine.is_contended() {
            self.unlocked(|| {
                (0..100).take_while(|_| engine.is_contended()).for_each(|_| thread::yield_now());
            });
        } else if idle < engine.hot_spin() {
            self.wake();
            return Ok(false);
        } else if idle < engine.spin * self.gait().yield_factor {
            self.unlocked(thread::yield_now);
        } else {
            self.machine.arm();
            if self.machine.poll() || self.machine.is_met(goal) {
                *idle_since = None;
            } else {
                self.sleep(goal, wait, next_look)?;
            }
        }
        Ok(idle_since.is_some() && idle >= engine.hot_spin())
    }

    fn sleep(&mut self, goal: Goal, wait: Wait<'_>, most: Option<Duration>) -> Result<()> {
        let Some(descriptors) = self.descriptors.clone() else {
            return self.follow(goal, wait, &mut Stall::Unwatched);
        };
        let _watch = wait.watch(|| descriptors.driver_bell.clone().into());
        let timeout = wait.check()?.into_iter().chain(most).min();
        self.driver = Driver::Asleep(goal);
        self.unlocked(|| {
            let (poll, events) = &mut *descriptors.bed.lock();
            // The only error that a valid epoll can give is an interruption.
            let _ = poll.poll(events, timeout);
        });
        self.driver = Driver::Polling;
        self.note_activity();
        Ok(())
    }

    #[cold]
    fn follow(&mut self, goal: Goal, wait: Wait<'_>, stall: &mut Stall) -> Result<()> {
        let next_look = self.watch_stall(goal, stall, Instant::now());
        // The lock may have been given up meanwhile.
        if self.machine.is_met(goal) || matches!(self.driver, Driver::None) {
            return Ok(());
        }
        let waker = unparker();
        let _watch = wait.watch(|| waker.clone());
        let timeout = wait.check()?.into_iter().chain(next_look).min().unwrap_or(Duration::MAX);
        let seat = self.followers.insert((goal, waker));
        self.unlocked(|| thread::park_timeout(timeout));
        self.followers.remove(seat);
        Ok(())
    }

    fn unlocked(&mut self, action: impl FnOnce()) {
        self.wake();
        let contenders = &self.engine.contenders;
        MutexGuard::unlocked(&mut self.state, || {
            action();
            contenders.fetch_add(1, Relaxed);
        });
        contenders.fetch_sub(1, Relaxed);
    }

    /// Sends the machine's signals, and wakes each thread that has something to do.
    #[inline(always)]
    fn wake(&mut self) {
        let is_quiet = matches!(
            (self.driver, self.service),
            (Driver::Polling, _) | (Driver::None, Watching::Clock)
        );
        if !is_quiet || !self.followers.is_empty() || self.machine.has_work_for_others() {
            self.wake_others();
        }
    }

    #[inline(never)]
    fn wake_others(&mut self) {
        let engine = self.engine;
        let state = &mut *self.state;
        while let Some((rank, signal)) = state.machine.poll_signal() {
            state.cluster.send(rank, postcard::to_stdvec(&signal).expect("signals serialise"));
        }
        if !(state.machine.gpu.errands.is_empty() && state.machine.gpu.jobs.is_empty()) {
            engine.porters.take_work(&mut state.machine);
        }
        if !state.followers.is_empty() {
            let mut vacant = matches!(state.driver, Driver::None);
            for (_, (goal, follower)) in &state.followers {
                if state.machine.is_met(*goal) || std::mem::take(&mut vacant) {
                    follower.wake_by_ref();
                }
            }
        }
        match (state.driver, state.service) {
            (Driver::Polling, _) | (Driver::None, Watching::Clock) => {}
            (Driver::Asleep(goal), _) => {
                if state.machine.take_stirred() || state.machine.is_met(goal) {
                    state.driver = Driver::Polling;
                    state.descriptors.iter().for_each(|it| it.driver_bell.ring());
                }
            }
            (Driver::None, watching) => {
                if state.machine.take_stirred() || watching == Watching::Nothing {
                    state.service = Watching::Clock;
                    state.descriptors.iter().for_each(|it| it.service_bell.ring());
                }
            }
        }
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.wake();
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

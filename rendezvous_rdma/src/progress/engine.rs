//! Which thread drives the machine, and how the others wait.
//!
//! The first thread to wait becomes the driver. It polls with the lock held, stepping aside for any
//! thread that wants it; then it yields its core between polls; then it arms the providers and
//! sleeps. Later threads park until the driver meets their goal or leaves. With no driver, the
//! service thread takes over.
//!
//! Whoever changes the machine wakes those who need to know as it unlocks, in [`Locked::wake`].

use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{self, Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tensorlane_base::{Result, Wait, catching, complain, unparker};
use tensorlane_cluster::coordination::{Blocking, CallId, Coordinator};
use tensorlane_cluster::{Cluster, Departure};
use tensorlane_os::{Bell, Private};

use super::alarms::Alarms;
use super::stall::StallTimer;
use crate::job::Job;
use crate::machine::{Goal, Machine};
use crate::request::Outcome;
use crate::schedules::Task;

/// The most events handled by a thread that is not waiting for any.
const SLICE: usize = 64;

/// How a driver waits.
pub struct PollPolicy {
    /// It looks at the clock once in this many polls.
    pub polls_per_clock: u32,
    /// It yields between polls for this many times its spin, before it sleeps.
    yield_factor: u32,
}

const ON_MEMORY: PollPolicy = PollPolicy { polls_per_clock: 64, yield_factor: 4 };
/// A poll is a system call, and a peer takes longer to answer.
const ON_SOCKETS: PollPolicy = PollPolicy { polls_per_clock: 4, yield_factor: 20 };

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
    pub alarms: Alarms,
    followers: Slab<(Goal, Waker)>,
    /// `None` once the world is closed.
    descriptors: Option<Arc<Descriptors>>,
}

struct Descriptors {
    /// The epoll in which the driver sleeps.
    poller: Mutex<(Private<Poll>, Events)>,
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

/// Hands a job to the thread that is to run it. It is called under the lock.
type Dispatcher = Box<dyn Fn(Job, &mut Machine) + Send + Sync>;

pub struct Engine {
    state: Mutex<State>,
    /// Threads that are waiting for the lock.
    contenders: AtomicUsize,
    /// Changes whenever an application thread waits. Written only under the lock.
    activity: AtomicU64,
    pub(super) spin: Duration,
    /// The host has more ranks than processors, so the rank waited for may need this one.
    pub(super) is_crowded: bool,
    /// Whether a caller polls at all before it yields.
    pub(super) spins_hot: bool,
    dispatcher: OnceLock<Dispatcher>,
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
        for fd in machine
            .transfers
            .context
            .providers
            .wake_fds()
            .into_iter()
            .chain([driver_bell.as_raw_fd()])
        {
            watch(&poll, fd, Token(0))?;
        }
        let driver = Driver::None;
        let service = Watching::Clock;
        let followers = Slab::new();
        let poller = Mutex::new((poll, Events::with_capacity(8)));
        Ok(Self {
            state: Mutex::new(State {
                machine,
                cluster,
                driver,
                service,
                stopped: false,
                alarms: Alarms::default(),
                followers,
                descriptors: Some(Arc::new(Descriptors { poller, driver_bell, service_bell })),
            }),
            contenders: AtomicUsize::new(0),
            activity: AtomicU64::new(0),
            spin,
            is_crowded,
            spins_hot: !is_crowded && !spin.is_zero(),
            dispatcher: OnceLock::new(),
            is_closing: AtomicBool::new(false),
        })
    }

    pub fn set_dispatcher(&self, dispatcher: impl Fn(Job, &mut Machine) + Send + Sync + 'static) {
        self.dispatcher.get_or_init(|| Box::new(dispatcher));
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
    pub(super) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) != 0
    }

    /// How long a driver polls without yielding.
    #[inline]
    pub(super) fn hot_spin(&self) -> Duration {
        if self.is_crowded { Duration::ZERO } else { self.spin }
    }

    pub fn activity(&self) -> u64 {
        self.activity.load(Relaxed)
    }
}

pub struct Locked<'a> {
    pub(super) engine: &'a Engine,
    state: MutexGuard<'a, State>,
}

impl Locked<'_> {
    /// Returns once `goal` is met, or with an error if `wait` ends first. The lock is given up
    /// meanwhile.
    #[inline]
    pub fn wait(&mut self, goal: Goal, wait: Wait<'_>) -> Result<()> {
        self.note_activity();
        let mut stall = StallTimer::Fresh;
        let waited = self.wait_watched(goal, wait, &mut stall);
        stall.end(&mut self.machine);
        waited
    }

    #[inline(always)]
    fn wait_watched(&mut self, goal: Goal, wait: Wait<'_>, stall: &mut StallTimer) -> Result<()> {
        // It outlasts the naps of a polled wait, which would otherwise spin again after each.
        let mut idle_since = None;
        while !goal.is_met(&self.machine) {
            let waited = if let Driver::None = self.driver {
                self.driver = Driver::Polling;
                let waited = self.drive(goal, wait, &mut idle_since, stall);
                self.driver = Driver::None;
                waited
            } else {
                self.follow(goal, wait, stall)
            };
            if waited.is_ok() || !goal.is_met(&self.machine) {
                waited?;
            }
            if wait.is_polled() && !goal.is_met(&self.machine) {
                // This thread is not the driver now, so the poller may make calls of its own.
                self.unlocked(|| wait.poll());
            }
        }
        Ok(())
    }

    /// Handles what is ready without waiting, unless another thread is doing so. Says false if it
    /// stopped with work left.
    pub fn catch_up(&mut self) -> bool {
        self.catch_up_by(Self::poll)
    }

    /// The same, but it runs no schedule, and so never gives up the lock.
    pub fn catch_up_on_wire(&mut self) -> bool {
        self.catch_up_by(|state| state.machine.poll())
    }

    fn catch_up_by(&mut self, poll: impl Fn(&mut Self) -> bool) -> bool {
        for _ in 0..SLICE {
            if !matches!(self.driver, Driver::None) || !poll(self) {
                return true;
            }
            if self.engine.is_contended() {
                break;
            }
        }
        false
    }

    /// Does a bounded amount of work, and says whether there was any. It may give up the lock.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        self.machine.poll() | self.run_task()
    }

    /// Gives a turn to the next schedule in the background that has news, and says whether one had.
    #[inline(always)]
    pub fn run_task(&mut self) -> bool {
        self.machine.transfers.schedules.next_runnable().map(|task| self.run(task)).is_some()
    }

    /// Gives a task a turn.
    #[inline(never)]
    pub fn run(&mut self, mut task: Task) {
        let request = task.request;
        let turn = self.unlocked(move || {
            let context = &mut Context::from_waker(Waker::noop());
            match catching("a schedule", || Ok(task.work.as_mut().poll(context))) {
                Ok(task::Poll::Pending) => Continue(task),
                Ok(task::Poll::Ready(result)) => Break(result),
                Err(panic) => Break(Err(panic)),
            }
        });
        let transfers = &mut self.machine.transfers;
        match turn {
            Continue(task) => transfers.schedules.park(task),
            Break(Ok(())) => transfers.finish(request, Outcome::Released),
            Break(Err(error)) => transfers.finish(request, Outcome::Failed(error, None)),
        }
        // Whoever drove meanwhile may have found nothing to do, and gone to sleep.
        transfers.context.needs_poll = true;
        while self.stopped && self.run_task() {}
    }

    /// Has the providers announce their next event. Poll once more before sleeping.
    pub(super) fn arm(&mut self) {
        let context = &mut self.machine.transfers.context;
        context.needs_poll = false;
        context.providers.each(|provider| provider.arm());
    }

    /// Pins a region for a provider with the lock given up, if registering it would be slow.
    pub fn pin(&mut self, provider: usize, region: u64) {
        if let Some(job) = self.machine.transfers.context.providers.pin_job(provider, region) {
            let pin = self.unlocked(|| job.run());
            self.machine.transfers.keep_pins([pin]);
        }
    }

    /// Reports a long wait if that is due, and gives how long it may sleep before more is.
    #[inline]
    fn watch_stall(
        &mut self,
        goal: Goal,
        stall: &mut StallTimer,
        now: Instant,
    ) -> Option<Duration> {
        if let Some(warning) = stall.look(&mut self.machine, goal, now) {
            self.unlocked(|| complain(warning));
        }
        stall.next_look(now)
    }

    /// Says goodbye to the job, and has the service thread end.
    pub fn stop(&mut self) -> Departure {
        self.stopped = true;
        self.descriptors.iter().for_each(|it| it.service_bell.ring());
        self.cluster.depart(None)
    }

    #[inline]
    pub(super) fn poll_policy(&self) -> PollPolicy {
        if self.machine.transfers.context.providers.polls_by_system_call() {
            ON_SOCKETS
        } else {
            ON_MEMORY
        }
    }

    #[inline]
    pub(super) fn note_activity(&self) {
        self.engine.activity.store(self.engine.activity().wrapping_add(1), Relaxed);
    }

    #[inline]
    fn drive(
        &mut self,
        goal: Goal,
        wait: Wait<'_>,
        idle_since: &mut Option<Instant>,
        stall: &mut StallTimer,
    ) -> Result<()> {
        let mut polls = 0;
        let mut began = None;
        loop {
            let is_idle = !self.poll();
            if !is_idle {
                if goal.is_met(&self.machine) {
                    return Ok(());
                }
                self.wake();
                *idle_since = None;
            } else if idle_since.is_some() {
                // The peer may be copying on the other hyperthread of this core.
                std::hint::spin_loop();
            }
            polls += 1;
            let is_due =
                polls >= self.poll_policy().polls_per_clock || (is_idle && self.engine.is_crowded);
            if is_due || self.engine.is_contended() {
                if !self.pause(goal, wait, idle_since, stall)? {
                    polls = 0;
                }
                let mut is_long =
                    || began.get_or_insert_with(Instant::now).elapsed() >= Wait::POLL_EVERY;
                if goal.is_met(&self.machine) || (wait.is_polled() && is_long()) {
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
        stall: &mut StallTimer,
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
        } else if idle < engine.spin * self.poll_policy().yield_factor {
            self.unlocked(thread::yield_now);
        } else {
            self.arm();
            if self.poll() || goal.is_met(&self.machine) {
                *idle_since = None;
            } else {
                self.sleep(goal, wait, next_look)?;
            }
        }
        Ok(idle_since.is_some() && idle >= engine.hot_spin())
    }

    fn sleep(&mut self, goal: Goal, wait: Wait<'_>, most: Option<Duration>) -> Result<()> {
        let Some(descriptors) = self.descriptors.clone() else {
            return self.follow(goal, wait, &mut StallTimer::Unwatched);
        };
        let _watch = wait.watch(|| descriptors.driver_bell.clone().into());
        let timeout = wait.check()?.into_iter().chain(most).min();
        self.driver = Driver::Asleep(goal);
        self.unlocked(|| {
            let (poll, events) = &mut *descriptors.poller.lock();
            // The only error that a valid epoll can give is an interruption.
            let _ = poll.poll(events, timeout);
        });
        self.driver = Driver::Polling;
        self.note_activity();
        Ok(())
    }

    #[cold]
    fn follow(&mut self, goal: Goal, wait: Wait<'_>, stall: &mut StallTimer) -> Result<()> {
        let next_look = self.watch_stall(goal, stall, Instant::now());
        // The lock may have been given up meanwhile.
        if goal.is_met(&self.machine) || matches!(self.driver, Driver::None) {
            return Ok(());
        }
        let waker = unparker();
        let _watch = wait.watch(|| waker.clone());
        let timeout = wait.check()?.into_iter().chain(next_look).min().unwrap_or(Duration::MAX);
        let slot = self.followers.insert((goal, waker));
        self.unlocked(|| thread::park_timeout(timeout));
        self.followers.remove(slot);
        Ok(())
    }

    pub(super) fn unlocked<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.wake();
        let contenders = &self.engine.contenders;
        let result = MutexGuard::unlocked(&mut self.state, || {
            let result = action();
            contenders.fetch_add(1, Relaxed);
            result
        });
        contenders.fetch_sub(1, Relaxed);
        result
    }

    /// Sends the machine's signals, hands out its jobs, and wakes each thread that has something to do.
    #[inline(always)]
    fn wake(&mut self) {
        let is_quiet = matches!(
            (self.driver, self.service),
            (Driver::Polling, _) | (Driver::None, Watching::Clock)
        );
        let context = &self.machine.transfers.context;
        let waiting = self.followers.len() | context.signals.len() | context.jobs.len();
        if !is_quiet || waiting != 0 || context.needs_timer {
            self.wake_others();
        }
    }

    #[inline(never)]
    fn wake_others(&mut self) {
        let engine = self.engine;
        let state = &mut *self.state;
        while let Some(dispatch) = engine.dispatcher.get()
            && let Some(job) = state.machine.transfers.context.jobs.pop_front()
        {
            dispatch(job, &mut state.machine);
        }
        while let Some((rank, signal)) = state.machine.transfers.context.signals.pop_front() {
            state.cluster.send(rank, postcard::to_stdvec(&signal).expect("signals serialise"));
        }
        if std::mem::take(&mut state.machine.transfers.context.needs_timer) {
            state.descriptors.iter().for_each(|it| it.service_bell.ring());
        }
        if !state.followers.is_empty() {
            let mut vacant = matches!(state.driver, Driver::None);
            for (_, (goal, follower)) in &state.followers {
                if goal.is_met(&state.machine) || std::mem::take(&mut vacant) {
                    follower.wake_by_ref();
                }
            }
        }
        match (state.driver, state.service) {
            (Driver::Polling, _) | (Driver::None, Watching::Clock) => {}
            (Driver::Asleep(goal), _) => {
                if std::mem::take(&mut state.machine.transfers.context.needs_poll)
                    || goal.is_met(&state.machine)
                {
                    state.driver = Driver::Polling;
                    state.descriptors.iter().for_each(|it| it.driver_bell.ring());
                }
            }
            (Driver::None, watching) => {
                if std::mem::take(&mut state.machine.transfers.context.needs_poll)
                    || watching == Watching::Nothing
                {
                    state.service = Watching::Clock;
                    state.descriptors.iter().for_each(|it| it.service_bell.ring());
                }
            }
        }
    }
}

impl Blocking for Locked<'_> {
    fn coordinate<T>(&mut self, action: impl FnOnce(&mut Coordinator) -> T) -> T {
        self.machine.coordinate(action)
    }

    fn await_reply(&mut self, call: CallId, wait: Wait<'_>) -> Result<()> {
        self.wait(Goal::Reply(call), wait)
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

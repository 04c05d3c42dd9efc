//! Sharing a large copy or reduction with helper threads on the rank's other cores.
//!
//! The caller posts its pieces and takes them from the front, while helpers take them from the back.
//! It waits only for pieces that a helper has claimed, so a helper that comes late costs nothing.
//! That is why this is not rayon, whose scopes wait until a worker has run every task.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr, slice};

use tensorlane_os::Origin;

const PAGE: usize = 4096;
/// Below this, handing work over costs more than it saves.
const SHARED_FROM: usize = 256 << 10;
/// A shorter call is over before a sleeping helper arrives, so it wakes one only in a run of calls.
const WAKES_FROM: usize = 1 << 20;
/// Small pieces shorten the wait for the last one, and large ones need fewer claims.
const SMALLEST_PIECE: usize = 32 << 10;
const MOST_PIECES: usize = 64;
/// How long a helper polls for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(100);
/// A thread that polls yields once in this many turns, in case it shares its core after all.
const SPINS_PER_YIELD: u32 = 64;

/// How many threads a large copy may use now, with its caller. It is 1 if there is no other core.
#[inline]
pub fn copy_threads() -> usize {
    Pool::get().map_or(1, |pool| pool.threads.load(Relaxed))
}

/// Calls `work` with the offset and the bytes of each piece of `into`, on this thread and on helpers.
///
/// Offsets are multiples of 4096. The whole is one piece on this thread if it is small, if there is
/// no other core, or if another call has the helpers. A panic in `work` reaches the caller.
#[inline]
pub fn in_parallel(into: &mut [u8], work: impl Fn(usize, &mut [u8]) + Sync) {
    if into.len() < SHARED_FROM || !Pool::get().is_some_and(|pool| pool.try_run(into, &work)) {
        work(0, into);
    }
}

/// A world's permission for [`in_parallel`] to use helpers, which start on first use. The lowest
/// count of a process's permits applies, and dropping the last one ends the helpers.
pub struct CopyPermit {
    pool: &'static Pool,
    grant: Arc<Grant>,
}

struct Grant {
    threads: usize,
    cpus: Vec<usize>,
}

impl CopyPermit {
    /// Allows `threads` threads, with the caller, and keeps the helpers to the processors `cpus`.
    pub fn new(threads: usize, cpus: Vec<usize>) -> Self {
        let pool = Pool::get_or_create();
        let grant = Arc::new(Grant { threads: threads.max(1), cpus });
        pool.change_grants(|grants| grants.push(grant.clone()));
        Self { pool, grant }
    }
}

impl Drop for CopyPermit {
    fn drop(&mut self) {
        if !self.pool.origin.is_inherited() {
            self.pool.change_grants(|grants| grants.retain(|it| !Arc::ptr_eq(it, &self.grant)));
        }
    }
}

/// Null, or a pool that is never freed. A forked child replaces it, since its lock may be held.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

struct Pool {
    origin: Origin,
    threads: AtomicUsize,
    /// The caller whose job is posted holds this until the job has ended.
    crew: Mutex<Crew>,
    board: Board,
}

#[derive(Default)]
struct Crew {
    grants: Vec<Arc<Grant>>,
    /// `None` until first use. There are fewer than were allowed if the process is at its limit.
    helpers: Option<Vec<JoinHandle<()>>>,
    last_job_ended: Option<Instant>,
}

/// What helpers poll. It has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The range of pieces that nobody has claimed: its start in the high half, its end in the low.
    unclaimed: AtomicU64,
    /// How many pieces helpers have finished.
    finished: AtomicUsize,
    /// Valid from a claim until that piece is counted as finished.
    job: AtomicPtr<Job<'static>>,
    is_stopping: AtomicBool,
}

type Work<'a> = &'a (dyn Fn(usize, &mut [u8]) + Sync);

struct Job<'a> {
    start: *mut u8,
    len: usize,
    piece: usize,
    work: Work<'a>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    #[inline]
    fn get() -> Option<&'static Self> {
        // SAFETY: a pool is never freed.
        unsafe { POOL.load(Acquire).as_ref() }.filter(|pool| !pool.origin.is_inherited())
    }

    fn get_or_create() -> &'static Self {
        loop {
            let old = POOL.load(Acquire);
            if let Some(pool) = Self::get() {
                return pool;
            }
            let new = Box::leak(Box::new(Self {
                origin: Origin::here(),
                threads: AtomicUsize::new(1),
                crew: Mutex::default(),
                board: Board::default(),
            }));
            // If another thread was first, the next turn finds its pool.
            let _ = POOL.compare_exchange(old, new, AcqRel, Acquire);
        }
    }

    /// Also ends the helpers, so that the next job starts as many as are then allowed.
    fn change_grants(&self, change: impl FnOnce(&mut Vec<Arc<Grant>>)) {
        let mut crew = lock(&self.crew);
        change(&mut crew.grants);
        self.threads.store(crew.grants.iter().map(|it| it.threads).min().unwrap_or(1), Relaxed);
        self.board.is_stopping.store(true, Relaxed);
        for helper in crew.helpers.take().into_iter().flatten() {
            helper.thread().unpark();
            // A helper catches the panics of what it runs.
            let _ = helper.join();
        }
        self.board.is_stopping.store(false, Relaxed);
    }

    /// Says false, having done nothing, if there are no helpers or they are taken.
    #[inline(never)]
    fn try_run(&'static self, into: &mut [u8], work: Work<'_>) -> bool {
        if self.threads.load(Relaxed) == 1 {
            return false;
        }
        let Ok(mut crew) = self.crew.try_lock() else { return false };
        let Crew { grants, helpers, last_job_ended } = &mut *crew;
        let helpers = helpers.get_or_insert_with(|| self.start_helpers(grants));
        if helpers.is_empty() {
            return false;
        }
        let len = into.len();
        let piece = len.div_ceil(MOST_PIECES).next_multiple_of(PAGE).max(SMALLEST_PIECE);
        let job = Job { start: into.as_mut_ptr(), len, piece, work, panic: Mutex::default() };
        let wakes = len >= WAKES_FROM || last_job_ended.is_some_and(|it| it.elapsed() < LINGER);
        self.board.run(&job, if wakes { helpers } else { &[] });
        *last_job_ended = Some(Instant::now());
        drop(crew);
        if let Some(panic) = lock(&job.panic).take() {
            resume_unwind(panic);
        }
        true
    }

    #[cold]
    fn start_helpers(&'static self, grants: &[Arc<Grant>]) -> Vec<JoinHandle<()>> {
        let Some(grant) = grants.iter().min_by_key(|it| it.threads) else { return Vec::new() };
        let start = |_| {
            let grant = grant.clone();
            let help = move || {
                // It would otherwise inherit the mask of a caller that may be pinned to one core.
                tensorlane_os::bind_thread(&grant.cpus);
                self.board.help();
            };
            thread::Builder::new().name("tl-copy".into()).spawn(help).ok()
        };
        (1..grant.threads).map_while(start).collect()
    }
}

impl Board {
    const FRONT: u64 = 1 << 32;

    /// Returns once every piece is done. Only the holder of the crew's lock calls it.
    fn run(&self, job: &Job<'_>, to_wake: &[JoinHandle<()>]) {
        let pieces = job.len.div_ceil(job.piece);
        self.job.store(ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.finished.store(0, Relaxed);
        self.unclaimed.store(pieces as u64, Release);
        // This is a system call only for a helper that sleeps.
        to_wake.iter().for_each(|helper| helper.thread().unpark());
        let mut own = 0;
        while self.claim(|range| range + Self::FRONT).is_some() {
            // SAFETY: the claim was of the first piece that was left, and only this thread takes those.
            unsafe { job.run_piece(own) };
            own += 1;
        }
        poll_until(|| self.finished.load(Acquire) == pieces - own);
    }

    /// Shrinks the unclaimed range by one piece, unless it is empty, and gives the end that it had.
    fn claim(&self, shrink: impl Fn(u64) -> u64) -> Option<usize> {
        let mut range = self.unclaimed.load(Relaxed);
        while range / Self::FRONT < range % Self::FRONT {
            match self.unclaimed.compare_exchange_weak(range, shrink(range), Acquire, Relaxed) {
                Ok(_) => return Some((range % Self::FRONT) as usize),
                Err(now) => range = now,
            }
        }
        None
    }

    fn help(&self) {
        while !self.is_stopping.load(Relaxed) {
            let since = Instant::now();
            let mut end = None;
            poll_until(|| {
                end = self.claim(|range| range - 1);
                end.is_some() || since.elapsed() > LINGER
            });
            let Some(end) = end else {
                thread::park();
                continue;
            };
            // SAFETY: the job is read after the claim, so it is the one that the claim is of. Its
            // caller keeps it until the piece is counted below, and no other claim has this piece.
            unsafe { (*self.job.load(Relaxed)).run_piece(end - 1) };
            self.finished.fetch_add(1, Release);
        }
    }
}

impl Job<'_> {
    /// It does not unwind, since other threads may still be using the job.
    ///
    /// # Safety
    ///
    /// The caller must have claimed the piece with this index.
    unsafe fn run_piece(&self, index: usize) {
        let offset = index * self.piece;
        let len = self.piece.min(self.len - offset);
        // SAFETY: the piece lies in bytes that the job has borrowed mutably, and is claimed only once.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.add(offset), len) };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(offset, bytes))) {
            lock(&self.panic).get_or_insert(panic);
        }
    }
}

fn poll_until(mut is_over: impl FnMut() -> bool) {
    loop {
        for _ in 0..SPINS_PER_YIELD {
            if is_over() {
                return;
            }
            hint::spin_loop();
        }
        thread::yield_now();
    }
}

/// Nothing that can panic runs under either lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Permits apply to the whole process, so these tests take turns.
    static TURN: Mutex<()> = Mutex::new(());

    fn helper_threads() -> usize {
        let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
        let names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
        names.filter(|name| name.trim() == "tl-copy").count()
    }

    fn count_pieces(len: usize) -> usize {
        let pieces = AtomicUsize::new(0);
        let mut bytes = vec![0; len];
        in_parallel(&mut bytes, |offset, piece| {
            assert_eq!(offset % PAGE, 0);
            pieces.fetch_add(1, Relaxed);
            piece.iter_mut().zip(offset..).for_each(|(byte, at)| *byte += (at % 251) as u8 + 1);
        });
        assert!(bytes.iter().enumerate().all(|(at, &byte)| byte == (at % 251) as u8 + 1));
        pieces.into_inner()
    }

    /// Has a helper call `on_helper`, by holding the caller up until one has claimed a piece.
    fn with_a_helper(on_helper: impl Fn() + Sync) {
        let caller = thread::current().id();
        let is_helped = AtomicBool::new(false);
        in_parallel(&mut vec![0; WAKES_FROM], |_, _| {
            if thread::current().id() == caller {
                return poll_until(|| is_helped.load(Relaxed));
            }
            is_helped.store(true, Relaxed);
            on_helper();
        });
    }

    #[test]
    fn every_byte_is_given_out_once_whoever_else_is_calling() {
        let _turn = lock(&TURN);
        let _permit = CopyPermit::new(4, Vec::new());
        assert_eq!(count_pieces(0), 1);
        assert_eq!(count_pieces(SHARED_FROM - 1), 1);
        assert_eq!(count_pieces(SHARED_FROM + 1), SHARED_FROM / SMALLEST_PIECE + 1);
        let call = || (0..20).for_each(|turn| _ = count_pieces(SHARED_FROM + turn * 123_457));
        thread::scope(|scope| {
            scope.spawn(call);
            scope.spawn(|| (0..50).for_each(|_| drop(CopyPermit::new(2, Vec::new()))));
            call();
        });
        with_a_helper(|| assert_eq!(count_pieces(SHARED_FROM), 1));
    }

    #[test]
    fn the_lowest_permit_applies_and_helpers_end_with_the_last() {
        let _turn = lock(&TURN);
        let three = CopyPermit::new(3, Vec::new());
        let one = CopyPermit::new(1, Vec::new());
        assert_eq!(copy_threads(), 1);
        assert_eq!(count_pieces(WAKES_FROM), 1);
        drop(one);
        assert_eq!(copy_threads(), 3);
        with_a_helper(|| ());
        poll_until(|| helper_threads() == 2);
        drop(three);
        assert_eq!(copy_threads(), 1);
        poll_until(|| helper_threads() == 0);
    }

    #[test]
    fn a_caller_does_not_wait_for_helpers_that_never_come() {
        let mut bytes = vec![0; 3 * PAGE];
        let work = |_: usize, piece: &mut [u8]| piece.fill(1);
        let start = bytes.as_mut_ptr();
        let job = Job { start, len: 3 * PAGE, piece: PAGE, work: &work, panic: Mutex::default() };
        Board::default().run(&job, &[]);
        assert_eq!(bytes, [1; 3 * PAGE]);
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller() {
        let _turn = lock(&TURN);
        let _permit = CopyPermit::new(2, Vec::new());
        assert!(catch_unwind(|| with_a_helper(|| panic!("on purpose"))).is_err());
        with_a_helper(|| ());
    }
}

//! Sharing one op's work among the processors that this process may use.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::thread;

/// The nanoseconds of work that justify starting a thread.
pub const MIN_NANOS_PER_THREAD: u64 = 300_000;

/// How many more helper threads may start. Concurrent ops share this budget.
static THREAD_BUDGET: LazyLock<AtomicUsize> =
    LazyLock::new(|| (thread::available_parallelism().map_or(1, NonZero::get) - 1).into());

/// Calls `job` with the index and the elements of each chunk of `out`, on several threads if
/// `nanos`, the estimated total time, is large enough. The caller fixes the chunks, so results do
/// not depend on the number of threads.
pub fn split<T: Send>(
    out: &mut [T],
    chunk: usize,
    nanos: u64,
    job: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let wanted =
        out.len().div_ceil(chunk).min((nanos / MIN_NANOS_PER_THREAD) as usize).saturating_sub(1);
    let chunks = Mutex::new(out.chunks_mut(chunk).enumerate());
    let next = || chunks.lock().ok()?.next();
    share(wanted, &|| std::iter::from_fn(next).for_each(|(number, out)| job(number, out)));
}

/// Runs `work` on this thread and on up to `wanted` others.
fn share(wanted: usize, work: &(dyn Fn() + Sync)) {
    if wanted == 0 {
        return work();
    }
    let spare =
        THREAD_BUDGET.fetch_update(Relaxed, Relaxed, |spare| Some(spare.saturating_sub(wanted)));
    let helpers = spare.unwrap_or(0).min(wanted);
    thread::scope(|scope| {
        for _ in 0..helpers {
            // If a thread cannot start, the others do its share.
            drop(thread::Builder::new().name("tensorlane-op".into()).spawn_scoped(scope, work));
        }
        work();
    });
    THREAD_BUDGET.fetch_add(helpers, Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_chunk_is_done_once_on_one_thread_or_many() {
        for nanos in [0, u64::MAX] {
            let mut out = vec![0; 1000];
            split(&mut out, 7, nanos, &|number, out| out.iter_mut().for_each(|x| *x += number + 1));
            assert!(out.into_iter().eq((0..1000).map(|at| at / 7 + 1)));
        }
    }
}

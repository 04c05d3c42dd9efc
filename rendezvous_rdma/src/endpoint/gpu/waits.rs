//! Handing the copy thread a read only once it needs to wait for no kernel, so that it holds up no other.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tensorlane_base::Wait;
use tensorlane_gpu::CudaEvent;
use tensorlane_memory_registry::Commit;

use super::staging::read_to_host;
use crate::endpoint::completion::Completion;
use crate::endpoint::handle::Endpoint;
use crate::job::StagedRead;
use crate::key::Key;
use crate::parcel::{Location, RemoteOffer};
use crate::request::{Outcome, RequestId, Want};

/// How often the thread that watches events looks at them.
const POLL: Duration = Duration::from_micros(50);

/// A job for the copy thread, which waking hands over.
struct Due(Endpoint, Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Due {
    fn wake(self: Arc<Self>) {
        let job = self.1.lock().take();
        job.into_iter().for_each(|job| self.0.0.threads.gpu_reads.push(job));
    }
}

fn waker_of(endpoint: &Endpoint, job: impl FnOnce() + Send + 'static) -> Waker {
    Arc::new(Due(endpoint.clone(), Mutex::new(Some(Box::new(job))))).into()
}

/// Has the copy thread run `job` once a request has ended or been given up.
pub fn after_request(endpoint: &Endpoint, id: RequestId, job: impl FnOnce() + Send + 'static) {
    Completion::of_request(endpoint, Some(id)).wake_on_end(waker_of(endpoint, job));
}

/// The same once an event has passed, or the world has begun to close.
pub fn after_event(
    endpoint: &Endpoint,
    event: Arc<CudaEvent>,
    job: impl FnOnce() + Send + 'static,
) {
    let threads = &endpoint.0.threads;
    threads.gpu_events.lock().push((event, waker_of(endpoint, job)));
    let endpoint = endpoint.clone();
    threads.gpu_watches.push_or_run(move || watch_events(&endpoint));
}

fn watch_events(endpoint: &Endpoint) {
    let mut watched = Vec::new();
    loop {
        watched.append(&mut endpoint.0.threads.gpu_events.lock());
        let is_due = |it: &mut (Arc<CudaEvent>, Waker)| {
            endpoint.is_closed() || it.0.is_complete() != Ok(false)
        };
        watched.extract_if(.., is_due).for_each(|(_, waker)| waker.wake());
        if watched.is_empty() {
            return;
        }
        thread::sleep(POLL);
    }
}

/// A staging request whose only purpose is that its answer comes once the offer is written.
#[derive(Clone, Copy)]
pub struct WrittenQuery {
    key: Key<'static>,
    pub id: RequestId,
}

impl WrittenQuery {
    /// `None` if the offer was written when it was made.
    pub fn start(endpoint: &Endpoint, remote: &RemoteOffer, range: Range<usize>) -> Option<Self> {
        (remote.offer.location == Location::GpuUnfinished).then(|| {
            let mut state = endpoint.0.engine.lock();
            let (key, id) = state.machine.receiver().request_chunk(remote, range, Want::Copy);
            Self { key, id }
        })
    }

    /// Ends it, and says whether the answer had come. If it has failed, the read will meet the same error.
    pub fn finish(self, endpoint: &Endpoint) -> bool {
        let mut state = endpoint.0.engine.lock();
        let transfers = &mut state.machine.transfers;
        if !transfers.requests.is_done(self.id) {
            state.machine.receiver().abandon(self.key, self.id);
            return false;
        }
        let outcome = transfers.requests.take(self.id);
        let is_written = !matches!(outcome, Outcome::Failed(..));
        transfers.dispose(outcome);
        is_written
    }
}

/// Fills a receive on the host from an offer of GPU memory. The caller is the copy thread.
pub fn run_staged_read(endpoint: Endpoint, mut read: StagedRead) {
    // A request for no bytes would also open a direct path, which a host cannot use.
    let query = WrittenQuery::start(&endpoint, &read.from, 0..1);
    let reader = endpoint.clone();
    let run = move || {
        query.map(|query| query.finish(&reader));
        read.commit.take().into_iter().for_each(Commit::run);
        let wait = Wait::new(None, Some(&reader.0.threads.stopping));
        let result = read_to_host(&reader, &read.from, &mut read.into, wait);
        reader.0.engine.lock().machine.handle_staged_read(read, result);
    };
    match query {
        Some(query) => after_request(&endpoint, query.id, run),
        None => run(),
    }
}

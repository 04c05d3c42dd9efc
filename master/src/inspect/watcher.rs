//! The thread that forwards a step's watched tensors from the workers to the sinks.
//!
//! The step's own thread only waits for this one, so a blocked sink cannot hold it past its
//! deadline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tensorlane_base::{
    Cancel, Context, Error, ErrorKind, Promise, Rank, Result, Wait, catching, error,
};
use tensorlane_debugger::{Run, Sample, Sink, Stream, Watch};
use tensorlane_graph::Signature;
use tensorlane_rendezvous_rdma::{Endpoint, Inbox, StepId, Take};
use tensorlane_worker::protocol::{self, SampleReady};

use super::taps::{Tapped, Taps};
use crate::inspection::Inspect;
use crate::prepared::Prepared;

/// A handle to the thread. Dropping it cancels the thread.
pub struct Watcher(Arc<Shared>);

struct Shared {
    /// Poked when the step is over.
    inbox: Inbox,
    given_up: Cancel,
    /// The sink that the thread is blocked on and what for, to name in a timeout.
    in_use: Mutex<Option<String>>,
    opened: Promise<Result<()>>,
    finished: Promise<Result<()>>,
}

struct Work {
    shared: Arc<Shared>,
    endpoint: Endpoint,
    step: StepId,
    workers: Arc<[Rank]>,
    taps: Taps,
    watches: Vec<Watch>,
    sinks: Vec<Arc<dyn Sink>>,
    /// For each watch, the index of its sink.
    sink_of: Vec<usize>,
}

/// A strictly increasing timestamp, so that dumps sort in the order they were taken.
fn stamp() -> SystemTime {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_max(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64, Relaxed);
    UNIX_EPOCH + Duration::from_micros(LAST.fetch_add(1, Relaxed))
}

impl Watcher {
    /// Returns once the sinks are open.
    pub fn start(
        prepared: &Prepared,
        asked: &Inspect,
        taps: Taps,
        step: StepId,
        wait: Wait<'_>,
    ) -> Result<Self> {
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let endpoint = prepared.lifetime.env.endpoint().clone();
        let Signature { feeds, fetches, targets } = prepared.signature.clone();
        let run = Run {
            index: RUNS.fetch_add(1, Relaxed),
            global_step: asked.global_step.unwrap_or(-1),
            names: [feeds, fetches, targets],
            graphs: taps.annotate(prepared.partition_graphs()),
        };
        let mut sinks = Vec::<Arc<dyn Sink>>::new();
        let index = |Watch { sink, .. }: &Watch| {
            sinks.iter().position(|it| Arc::ptr_eq(it, sink)).unwrap_or_else(|| {
                sinks.push(sink.clone());
                sinks.len() - 1
            })
        };
        let sink_of = asked.watches.iter().map(index).collect();
        let watcher = Self(Arc::new(Shared {
            inbox: endpoint.inbox()?,
            given_up: Cancel::default(),
            in_use: Mutex::default(),
            opened: Promise::default(),
            finished: Promise::default(),
        }));
        let shared = watcher.0.clone();
        let workers = prepared.workers().clone();
        let watches = asked.watches.clone();
        let work = Work { shared, endpoint, step, workers, taps, watches, sinks, sink_of };
        let thread = thread::Builder::new().name("tl-watcher".into());
        thread.spawn(move || work.run_or_fail(run)).map_err(tensorlane_base::no_thread)?;
        watcher.0.opened.wait(wait).map_err(|error| watcher.explain(error))?.clone()?;
        Ok(watcher)
    }

    /// If `error` is a timeout and a sink is blocking the step, names that sink.
    pub fn explain(&self, error: Error) -> Error {
        match self
            .0
            .in_use
            .lock()
            .as_ref()
            .filter(|_| error.kind() == ErrorKind::DeadlineExceeded && error.rank().is_none())
        {
            Some(sink) => error.context(format_args!("waiting for {sink}")),
            None => error,
        }
    }

    /// Waits for the sinks to finish. Call it after every node has run, when all samples are
    /// written.
    pub fn finish(self, wait: Wait<'_>) -> Result<()> {
        self.0.inbox.poke();
        self.0.finished.wait(wait).map_err(|error| self.explain(error))?.clone()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.given_up.cancel();
    }
}

impl Work {
    /// Catches a panic in a sink, which must fail the step and not leave it waiting.
    fn run_or_fail(self, run: Run) {
        let work = || {
            self.run(run);
            Ok(())
        };
        if let Err(error) = catching("a sink", work) {
            self.endpoint.abort_step(self.step, error.clone(), &self.workers);
            self.shared.opened.keep(|| Err(error.clone()));
            self.shared.finished.keep(|| Err(error));
        }
    }

    fn run(&self, run: Run) {
        let wait = Wait::new(None, Some(&self.shared.given_up));
        let gated = self.watches.iter().zip(&self.sink_of).filter(|it| it.0.is_gated);
        let gated = BTreeSet::from_iter(gated.map(|it| *it.1));
        let open = |(index, sink): (_, &Arc<dyn Sink>)| {
            self.note_use(index, || " to open".into());
            sink.clone().open(&run, gated.contains(&index), wait)
        };
        let streams = self.sinks.iter().enumerate().map(open).collect::<Result<Vec<_>>>();
        drop((run, self.shared.in_use.lock().take()));
        self.shared.opened.keep(|| streams.as_ref().map(drop).map_err(Clone::clone));
        let Ok(mut streams) = streams else { return };
        let served = self.serve(&mut streams, wait);
        if let Err(error) = &served {
            self.shared.in_use.lock().take();
            self.endpoint.abort_step(self.step, error.clone(), &self.workers);
        }
        let finished = served.and_then(|()| {
            streams.iter_mut().enumerate().try_for_each(|(index, it)| {
                self.note_use(index, || " to finish".into());
                it.finish(wait)
            })
        });
        self.shared.finished.keep(|| finished);
    }

    fn serve(&self, streams: &mut [Box<dyn Stream>], wait: Wait<'_>) -> Result<()> {
        let inbox = &self.shared.inbox;
        let parts = &self.taps.0;
        let receive = |index: usize| (index, SampleReady::key(parts[index].rank, self.step));
        inbox.post(
            Take::Copy,
            (0..parts.len()).filter(|&it| !parts[it].taps.is_empty()).map(receive),
        )?;
        while let Some((index, delivery)) = inbox.next(wait)? {
            let SampleReady(tap) = protocol::parse(parts[index].rank, &delivery?.on_host(wait)?)?;
            self.take(&parts[index], tap, streams, wait)?;
            inbox.post(Take::Copy, [receive(index)].into_iter())?;
        }
        Ok(())
    }

    fn take(
        &self,
        part: &Tapped,
        tap: usize,
        streams: &mut [Box<dyn Stream>],
        wait: Wait<'_>,
    ) -> Result<()> {
        let rank = part.rank;
        let endpoint = &self.endpoint;
        let unknown = || error!(Internal, "rank {rank} showed a tensor that nobody watches");
        let (tap, (node, slot), watches) = part.taps.get(tap).ok_or_else(unknown)?;
        let key = (&**node, *slot, tap.op);
        let what = || format!("watching '{node}:{slot}' on rank {rank}");
        let answer =
            |yes: bool| protocol::send(endpoint, SampleReady::answer_key(rank, self.step), &yes);
        let mut wanted = Vec::new();
        for &watch in watches {
            if !self.watches[watch].is_gated
                || streams[self.sink_of[watch]].wants(key, wait).context(what)?
            {
                wanted.push(watch);
            }
        }
        if tap.is_gated {
            answer(!wanted.is_empty())?;
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let tensor = endpoint.recv(SampleReady::key(rank, self.step), Take::Copy, wait)?;
        wanted.retain(|&watch| !self.watches[watch].mutes(&tensor));
        let sample = Sample::new(key, part.device.clone(), stamp(), tensor);
        for sink in BTreeSet::from_iter(wanted.into_iter().map(|watch| self.sink_of[watch])) {
            self.note_use(sink, || format!(" to take '{node}:{slot}'"));
            streams[sink].write(&sample, wait).context(what)?;
        }
        self.shared.in_use.lock().take();
        answer(true)
    }

    fn note_use(&self, sink: usize, purpose: impl FnOnce() -> String) {
        *self.shared.in_use.lock() = Some(self.sinks[sink].title() + &purpose());
    }
}

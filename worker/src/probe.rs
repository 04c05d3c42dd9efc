//! Collects what the master asks about one step: bytes received, node timings and watched outputs.
//!
//! A probe is part of the request to run a step, so probing does not change the plan.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tensorlane_base::{Result, Wait, bail};
use tensorlane_kernels::debug::NonFinite;
use tensorlane_rendezvous_rdma::{Endpoint, StepId, Take};
use tensorlane_tensor::{Tensor, raw};

use crate::crossing::CrossEdge;
use crate::iterations::TaggedNode;
use crate::protocol::{self, Arrival, MASTER, Probe, ProbeReport, SampleReady, Tap, Timing, clock};
use crate::value::Value;

/// The most node executions that a worker times in one step.
const MAX_TIMINGS: usize = 1 << 20;

pub struct StepProbe {
    pub asked: Probe,
    /// What has been received so far, by edge index.
    arrivals: Mutex<BTreeMap<usize, Arrival>>,
    timings: Mutex<Timings>,
    /// Watched outputs that are waiting to be sent to the master. `None` when no thread is sending.
    held: Mutex<Option<VecDeque<Outputs>>>,
}

type Outputs = (TaggedNode, Vec<Value>);

#[derive(Default)]
struct Timings {
    running: BTreeMap<TaggedNode, Timing>,
    report: ProbeReport,
}

fn thread_number() -> u32 {
    static THREADS: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NUMBER: u32 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|&it| it)
}

/// The tensor in `value`. `None` for a resource, a variant or an uninitialized variable.
fn tensor_of(value: &Value) -> Result<Option<Tensor>> {
    match value.clone().read() {
        Ok(value @ (Value::Tensor(_) | Value::Gpu(_))) => value.tensor().map(Some),
        _ => Ok(None),
    }
}

pub fn check_numerics(outputs: &[Value]) -> Result<()> {
    for (slot, output) in outputs.iter().enumerate() {
        let Some(tensor) = tensor_of(output)? else { continue };
        if let Some(NonFinite { nans, infinities, first }) = NonFinite::of(&tensor) {
            bail!(
                InvalidArgument,
                "output {slot}, {}{}, has {nans} NaN and {infinities} infinite; the first is element {first}",
                tensor.dtype(),
                raw::shape(&tensor)
            );
        }
    }
    Ok(())
}

impl StepProbe {
    pub fn new(asked: Probe) -> Box<Self> {
        Box::new(Self {
            asked,
            arrivals: Mutex::default(),
            timings: Mutex::default(),
            held: Mutex::default(),
        })
    }

    #[cold]
    pub fn note_arrival(&self, endpoint: &Endpoint, from: &CrossEdge, bytes: usize) -> Result<()> {
        let transport = endpoint.route(from.peer, Wait::FOREVER)?.transport.to_string();
        let first = Arrival { edge: from.edge, bytes: 0, transport };
        self.arrivals.lock().entry(from.edge).or_insert(first).bytes += bytes;
        Ok(())
    }

    pub fn note_start(&self, tagged: TaggedNode) {
        if self.asked.trace {
            let node = tagged.key.node;
            let thread = thread_number();
            let now = clock();
            let first = Timing {
                node,
                path: String::new(),
                thread,
                ready: now,
                start: now,
                end: now,
                outputs: Vec::new(),
            };
            let mut timings = self.timings.lock();
            let timing = timings.running.entry(tagged).or_insert(first);
            timing.thread = thread;
            timing.start = now;
        }
    }

    /// Records the end of a node. A dead node has no `outputs`, and is not recorded.
    pub fn note_end(&self, tagged: TaggedNode, path: String, outputs: Option<&Vec<Value>>) {
        let end = clock();
        let Timings { running, report } = &mut *self.timings.lock();
        let Some((timing, outputs)) = running.remove(&tagged).zip(outputs) else { return };
        if report.timings.len() == MAX_TIMINGS {
            return report.untimed += 1;
        }
        let describe = |(slot, value): (usize, &Value)| match value {
            Value::Tensor(it) => {
                Some((slot, it.dtype() as i32, value.dims(), raw::buffer(it).len()))
            }
            Value::Gpu(it) => Some((slot, it.dtype() as i32, value.dims(), it.buffer().len())),
            _ => None,
        };
        let outputs = outputs.iter().enumerate().filter_map(describe).collect();
        report.timings.push(Timing { path, end, outputs, ..timing });
    }

    pub fn take_report(&self) -> ProbeReport {
        let arrivals = std::mem::take(&mut *self.arrivals.lock()).into_values().collect();
        ProbeReport { arrivals, ..std::mem::take(&mut self.timings.lock().report) }
    }

    /// The taps on `node`, each with its index among all taps.
    fn taps_of(&self, node: usize) -> impl Iterator<Item = (usize, &Tap)> {
        let first = self.asked.taps.partition_point(|tap| tap.node < node);
        (first..).zip(&self.asked.taps[first..]).take_while(move |(_, tap)| tap.node == node)
    }

    pub fn is_tapped(&self, node: usize) -> bool {
        self.taps_of(node).next().is_some()
    }

    /// Queues outputs to be sent to the master. Returns true if the caller must start a thread to
    /// send them.
    pub fn hold(&self, tagged: TaggedNode, outputs: Vec<Value>) -> bool {
        let mut held = self.held.lock();
        let is_first = held.is_none();
        held.get_or_insert_default().push_back((tagged, outputs));
        is_first
    }

    pub fn next_held(&self) -> Option<(TaggedNode, Vec<Value>)> {
        let mut held = self.held.lock();
        held.take_if(|all| all.is_empty());
        held.as_mut()?.pop_front()
    }

    /// Applies each tap's debug op to the node's outputs, sends the results to the master, and
    /// waits until its sinks have them.
    pub fn send_samples(
        &self,
        endpoint: &Endpoint,
        step: StepId,
        node: usize,
        outputs: &[Value],
        wait: Wait<'_>,
    ) -> Result<()> {
        let key = SampleReady::key(MASTER, step);
        let answer = || {
            let answer = endpoint.recv(SampleReady::answer_key(MASTER, step), Take::Copy, wait);
            protocol::parse::<bool>(MASTER, &answer?)
        };
        for (index, tap) in self.taps_of(node) {
            let Some(tensor) = outputs.get(tap.slot).map_or(Ok(None), tensor_of)? else { continue };
            protocol::send(endpoint, key, &SampleReady(index))?;
            if !tap.is_gated || answer()? {
                endpoint.send(key, &tap.op.apply(tensor)?, Wait::FOREVER)?;
                answer()?;
            }
        }
        Ok(())
    }
}

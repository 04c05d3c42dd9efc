//! The two threads that do what the machine leaves: one answers peers' requests, and one runs the
//! errands of host receives. They are two because an errand waits for a peer's answers. Each starts
//! when it first has work.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensorlane_base::settings::GPU_PATH;
use tensorlane_base::{Cancel, Error, Result, Transport, Wait, cancel_with};
use tensorlane_gpu::GpuBuffer;
use tensorlane_tensor::{Allocator, Buffer, BufferMut, Heap};

use super::paths::Access;
use super::staging;
use crate::endpoint::{Endpoint, Shared};
use crate::machine::gpu::{Errand, Job};
use crate::machine::{Machine, closed};

/// Work that waits for kernels is looked at all the time for this long, and then between naps.
const SPIN: Duration = Duration::from_micros(500);
const NAP: Duration = Duration::from_micros(50);

trait Work: Send + 'static {
    const THREAD: &str;

    /// Until it is, later work goes first.
    fn is_ready(&self) -> bool {
        true
    }

    fn run(self, endpoint: &Endpoint, wait: Wait<'_>);
}

#[derive(Default)]
pub struct Porters {
    endpoint: OnceLock<Weak<Shared>>,
    errands: Mutex<Option<Sender<Errand>>>,
    jobs: Mutex<Option<Sender<Job>>>,
    stopping: Cancel,
}

impl Porters {
    pub(in crate::endpoint) fn serve(&self, endpoint: &Arc<Shared>) {
        self.endpoint.get_or_init(|| Arc::downgrade(endpoint));
    }

    /// Has the threads end.
    pub fn stop(&self) {
        cancel_with(&self.stopping, closed());
        drop((self.errands.lock().take(), self.jobs.lock().take()));
    }

    #[cold]
    pub fn take_work(&self, machine: &mut Machine) {
        while let Some(errand) = machine.gpu.errands.pop_front() {
            if let Err((errand, error)) = self.hand(&self.errands, errand) {
                machine.end_errand(errand, Err(error));
            }
        }
        while let Some(job) = machine.gpu.jobs.pop_front() {
            if let Err((job, error)) = self.hand(&self.jobs, job) {
                machine.answer(job.reader, job.token, Err(error));
            }
        }
    }

    fn hand<T: Work>(&self, queue: &Mutex<Option<Sender<T>>>, work: T) -> Result<(), (T, Error)> {
        let start = || {
            let endpoint = self.endpoint.get().cloned().unwrap_or_default();
            let stopping = self.stopping.clone();
            let (sender, all) = mpsc::channel();
            let serve = move || work_through(&all, &endpoint, Wait::new(None, Some(&stopping)));
            let started = thread::Builder::new().name(T::THREAD.into()).spawn(serve);
            started.map_err(tensorlane_base::no_thread).map(|_| sender)
        };
        let mut queue = queue.lock();
        match queue.take().map_or_else(start, Ok) {
            Ok(sender) => queue.insert(sender).send(work).map_err(|unsent| (unsent.0, closed())),
            Err(error) => Err((work, error)),
        }
    }
}

fn work_through<T: Work>(all: &Receiver<T>, endpoint: &Weak<Shared>, wait: Wait<'_>) {
    let mut pending = Vec::new();
    let mut latest = Instant::now();
    loop {
        let next = match pending.is_empty() {
            true => all.recv().map_err(RecvTimeoutError::from),
            false => all.recv_timeout(if latest.elapsed() < SPIN { Duration::ZERO } else { NAP }),
        };
        match next {
            Ok(work) => {
                pending.push(work);
                latest = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => thread::yield_now(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for work in pending.extract_if(.., |it| it.is_ready()) {
            let Some(shared) = endpoint.upgrade() else { return };
            work.run(&Endpoint(shared), wait);
        }
    }
}

impl Work for Errand {
    const THREAD: &str = "tl-gpu-read";

    fn run(mut self, endpoint: &Endpoint, wait: Wait<'_>) {
        let result = staging::to_host(endpoint, (self.from, self.offer), &mut self.into, wait);
        endpoint.0.engine.lock().machine.end_errand(self, result);
    }
}

impl Work for Job {
    const THREAD: &str = "tl-gpu-serve";

    fn is_ready(&self) -> bool {
        // An error is met again, and answered, when the job runs.
        self.offer.written.as_ref().is_none_or(|mark| mark.is_passed().unwrap_or(true))
    }

    fn run(self, endpoint: &Endpoint, wait: Wait<'_>) {
        let Self { reader, token, offer, range } = self;
        let bytes = || -> Result<Buffer> {
            offer.written.as_ref().map_or(Ok(()), |mark| mark.wait(wait))?;
            if range.is_empty() {
                let access = postcard::to_stdvec(&grant(endpoint, reader, &offer.buffer));
                return Ok(BufferMut::copy_of(&Heap, &access.expect("it serialises"))?.freeze());
            }
            let mut piece = endpoint.gpu()?.pinned.allocate(range.len())?;
            offer.buffer.slice(range)?.read(&mut piece).map(|()| piece.freeze())
        };
        let rank = endpoint.rank();
        let bytes =
            bytes().map_err(|it| it.context(format_args!("on rank {rank}")).caused_by(rank));
        // The reader's release may free the memory as soon as it has the answer.
        drop(offer);
        endpoint.0.engine.lock().machine.answer(reader, token, bytes);
    }
}

/// Probes the direct path that goes with the transport to `reader`.
fn grant(endpoint: &Endpoint, reader: usize, buffer: &GpuBuffer) -> Access {
    let engine = &endpoint.0.engine;
    let rank = endpoint.rank();
    let refused = |path, error: Error| {
        Access::Neither(format!("not {path}, because on rank {rank}, {:.500}", error.to_string()))
    };
    let transport = engine.lock().machine.transport(reader);
    match transport {
        _ if endpoint.settings().stages_gpu => {
            Access::Neither(format!("{GPU_PATH} says so on rank {rank}"))
        }
        Some(Transport::Shm) => match buffer.allocation().export() {
            Ok(handle) => Access::Ipc(handle.into()),
            Err(error) => refused("ipc", error),
        },
        Some(Transport::Verbs) => {
            let exposed = engine.lock().machine.register_gpu(reader, buffer.place().region, true);
            exposed.map_or_else(|error| refused("gpudirect", error), |()| Access::Exposed)
        }
        _ => Access::Neither("only shm and verbs can reach a GPU's memory".into()),
    }
}

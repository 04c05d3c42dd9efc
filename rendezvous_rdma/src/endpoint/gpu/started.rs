//! Receives to the GPU that go on in the background.
//!
//! The machine only matches such a receive. A copy thread then lands the tensor, and ends a second request,
//! which is the one that the caller has.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use tensorlane_base::{Cancel, ErrorKind, Result, Wait, error};
use tensorlane_gpu::GpuTensor;
use tensorlane_memory_registry::Descriptor;

use super::receive::{GpuTarget, Landed, Lander};
use super::remote::forget_the_departed;
use crate::endpoint::completion::{Completion, Subscription};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::request::Request;
use crate::key::Key;
use crate::request::{Outcome, Owner, RequestId, Stage};
use crate::sources::{OwnedSources, Sources};

struct Receive {
    endpoint: Endpoint,
    sources: OwnedSources,
    name: Box<str>,
    key_peer: usize,
    target: GpuTarget,
    /// The caller's request.
    request: RequestId,
    given_up: Cancel,
    /// The copy thread holds this while it lands the tensor.
    progress: Mutex<Progress>,
}

enum Progress {
    Posted(RequestId, #[expect(dead_code, reason = "it is kept to be dropped")] Subscription),
    Landed(Landed),
    Ended,
}

/// Hands a receive that has matched to the copy thread.
struct OnMatch(Weak<Receive>);

impl Wake for OnMatch {
    fn wake(self: Arc<Self>) {
        if let Some(receive) = self.0.upgrade() {
            let shared = receive.endpoint.0.clone();
            shared.threads.gpu_reads.push_or_run(move || receive.land());
        }
    }
}

/// The caller's hold. Dropping it gives the receive up, which has then consumed nothing.
struct Hold(Arc<Receive>);

impl Endpoint {
    /// Starts [`recv_to_gpu`](Self::recv_to_gpu). It ends when the bytes are all in their place.
    pub fn start_recv_to_gpu(
        &self,
        sources: Sources<'_>,
        name: &str,
        target: GpuTarget,
    ) -> Result<Request<Landed>> {
        let key = sources.key(name);
        target.check(self.gpu()?).map_err(|error| self.receive_error(key, error))?;
        self.0.threads.wakers.start()?;
        let stage = Stage::Delegated(None);
        let request =
            self.lock()?.machine.transfers.requests.insert(key.peer, Owner::Caller, stage);
        let receive = Arc::new(Receive {
            endpoint: self.clone(),
            sources: sources.into(),
            name: name.into(),
            key_peer: key.peer,
            target,
            request,
            given_up: Cancel::new(),
            progress: Mutex::new(Progress::Ended),
        });
        let mut progress = receive.progress.lock();
        *progress = receive.post().unwrap_or_else(|error| receive.end(Err(error)));
        drop(progress);
        let hold = Hold(receive);
        Ok(self.delegated_receive(key, request, move || hold.take()))
    }
}

impl Receive {
    fn key(&self) -> Key<'_> {
        Key::user(self.key_peer, &self.name)
    }

    fn sources(&self) -> Sources<'_> {
        if self.key_peer == Key::ANY_PEER { self.sources.get() } else { self.key_peer.into() }
    }

    /// The caller must hold `progress`, and store the result there.
    fn post(self: &Arc<Self>) -> Result<Progress> {
        let mut state = self.endpoint.lock_for_wildcard()?;
        let id =
            state.machine.receiver().start_from(self.sources(), &self.name, self.target.want());
        state.machine.transfers.requests[self.request].stage = Stage::Delegated(Some(id));
        drop(state);
        let waker = Waker::from(Arc::new(OnMatch(Arc::downgrade(self))));
        let matched = Completion::of_request(&self.endpoint, Some(id));
        let subscription = matched.subscribe(&waker, Wait::FOREVER)?;
        if matched.has_ended() {
            let receive = self.clone();
            self.endpoint.0.threads.gpu_reads.push(move || receive.land());
        }
        Ok(Progress::Posted(id, subscription))
    }

    fn land(self: Arc<Self>) {
        let mut progress = self.progress.lock();
        let Progress::Posted(id, _) = *progress else { return };
        let mut state = self.endpoint.0.engine.lock();
        if !state.machine.transfers.requests.is_done(id) {
            return;
        }
        state.machine.transfers.requests[self.request].stage = Stage::Delegated(None);
        let matched = state.machine.receiver().collect(self.key(), id);
        drop(state);
        let wait = Wait::new(None, Some(&self.given_up));
        let landed =
            self.target.land(&self.endpoint, self.key(), matched, Lander::Background, wait);
        *progress = match landed {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                forget_the_departed(&self.endpoint);
                let is_passed_over = error.rank().is_some_and(|rank| self.pass_over(rank));
                let posted = if is_passed_over { self.post() } else { Err(error) };
                posted.unwrap_or_else(|error| self.end(Err(error)))
            }
            landed => self.end(landed),
        };
    }

    /// Whether a wildcard receive goes on without a sender that was lost.
    fn pass_over(&self, rank: usize) -> bool {
        let mut state = self.endpoint.0.engine.lock();
        self.key_peer == Key::ANY_PEER
            && state.machine.receiver().pass_over(self.sources(), &self.name, rank)
    }

    /// Ends the caller's request.
    fn end(&self, landed: Result<Landed>) -> Progress {
        let (outcome, progress) = match landed {
            Ok(landed) => (Outcome::Released, Progress::Landed(landed)),
            Err(error) => (Outcome::Failed(error, None), Progress::Ended),
        };
        self.endpoint.0.engine.lock().machine.transfers.finish(self.request, outcome);
        progress
    }

    /// The tensor that has landed, wherever that is.
    fn tensor_of(&self, landed: &Landed) -> Result<GpuTensor> {
        let header = &landed.envelope.header;
        let bytes = match (&self.target, &landed.tensor) {
            (_, Some(tensor)) => tensor.clone(),
            (GpuTarget::Array(array, _), None) => {
                array.load(&self.endpoint.gpu()?.arena, Wait::FOREVER)?
            }
            (GpuTarget::New, None) => return Err(error!(Internal, "nothing has landed")),
        };
        GpuTensor::new(header.dtype, &header.shape, |len| bytes.buffer().slice(0..len))
    }
}

impl Hold {
    fn take(&self) -> Result<Landed> {
        match std::mem::replace(&mut *self.0.progress.lock(), Progress::Ended) {
            Progress::Landed(landed) => Ok(landed),
            _ => Err(error!(Internal, "nothing has landed")),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let receive = &self.0;
        if receive.endpoint.is_inherited() {
            return;
        }
        receive.given_up.cancel();
        let progress = std::mem::replace(&mut *receive.progress.lock(), Progress::Ended);
        match progress {
            Progress::Posted(id, _) => {
                let mut state = receive.endpoint.0.engine.lock();
                state.machine.receiver().abandon(receive.key(), id);
                state.machine.transfers.finish(receive.request, Outcome::Released);
            }
            Progress::Landed(landed) => {
                let tensor = receive.tensor_of(&landed);
                let tensor = tensor.as_ref().map(Descriptor::Gpu).map_err(Clone::clone);
                receive.endpoint.give_back_or_fail(&receive.name, landed.receipt, tensor);
            }
            Progress::Ended => {}
        }
    }
}

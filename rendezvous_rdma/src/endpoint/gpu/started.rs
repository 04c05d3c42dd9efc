//! Receives to the GPU that go on in the background.
//!
//! The machine only matches such a receive. Once no kernel is in the way, a copy thread lands the tensor and ends
//! a second request, which is the one that the caller has.

use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Cancel, ErrorKind, Result, Wait, error};
use tensorlane_gpu::GpuTensor;
use tensorlane_memory_registry::Descriptor;

use super::receive::{GpuTarget, Landed, Lander};
use super::remote::forget_the_departed;
use super::waits::{WrittenQuery, after_event, after_request};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::request::Request;
use crate::key::{Key, closed};
use crate::parcel::Location;
use crate::request::{Outcome, Owner, Receipt, RequestId, Stage};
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
    Posted(RequestId),
    /// It waits for any such query, and then for the work that its caller had queued.
    Matched((Outcome, Receipt), Option<WrittenQuery>),
    Landed(Landed),
    Ended,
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
        self.0.threads.gpu_reads.start()?;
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
        Ok(self.request_giving(key, Some(request), move || hold.take()))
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
        after_request(&self.endpoint, id, self.next_step());
        Ok(Progress::Posted(id))
    }

    /// A job that goes on from `progress`, whose wait has ended by then. It does not keep the receive.
    fn next_step(self: &Arc<Self>) -> impl FnOnce() + Send + use<> {
        let receive = Arc::downgrade(self);
        move || {
            let Some(receive) = receive.upgrade() else { return };
            let mut progress = receive.progress.lock();
            *progress = receive.advance(std::mem::replace(&mut *progress, Progress::Ended));
        }
    }

    fn advance(self: &Arc<Self>, progress: Progress) -> Progress {
        let endpoint = &self.endpoint;
        match progress {
            Progress::Posted(id) => {
                let mut state = endpoint.0.engine.lock();
                state.machine.transfers.requests[self.request].stage = Stage::Delegated(None);
                let matched = state.machine.receiver().collect(self.key(), id);
                drop(state);
                let query = match &matched.0 {
                    Outcome::Leased(_, remote) => WrittenQuery::start(endpoint, remote, 0..0),
                    _ => None,
                };
                let Some(query) = query else { return self.land_when_ready(matched) };
                after_request(endpoint, query.id, self.next_step());
                Progress::Matched(matched, Some(query))
            }
            Progress::Matched(mut matched, query) => {
                if query.is_some_and(|query| query.finish(endpoint))
                    && let Outcome::Leased(_, remote) = &mut matched.0
                {
                    remote.offer.location = Location::Gpu;
                }
                self.land_when_ready(matched)
            }
            ended => ended,
        }
    }

    fn land_when_ready(self: &Arc<Self>, matched: (Outcome, Receipt)) -> Progress {
        if let GpuTarget::Array(array, _) = &self.target
            && !matches!(matched.0, Outcome::Failed(..))
            && let Some(event) = array.ready().filter(|it| it.is_complete() == Ok(false))
        {
            if self.endpoint.is_closed() {
                self.put_back(matched);
                return self.end(Err(closed()));
            }
            after_event(&self.endpoint, event.clone(), self.next_step());
            return Progress::Matched(matched, None);
        }
        let wait = Wait::new(None, Some(&self.given_up));
        match self.target.land(&self.endpoint, self.key(), matched, Lander::Background, wait) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                forget_the_departed(&self.endpoint);
                let is_passed_over = error.rank().is_some_and(|rank| self.pass_over(rank));
                let posted = if is_passed_over { self.post() } else { Err(error) };
                posted.unwrap_or_else(|error| self.end(Err(error)))
            }
            landed => self.end(landed),
        }
    }

    /// Leaves what it has matched for the next receive.
    fn put_back(&self, (outcome, receipt): (Outcome, Receipt)) {
        self.endpoint.0.engine.lock().machine.receiver().give_back(self.key(), receipt, outcome);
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
                array.load(&self.endpoint.gpu()?.memory(Wait::FOREVER), Wait::FOREVER)?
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
            Progress::Matched(matched, query) => {
                query.map(|query| query.finish(&receive.endpoint));
                receive.put_back(matched);
                receive.end(Err(error!(Cancelled, "the receive was dropped")));
            }
            Progress::Posted(id) => {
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

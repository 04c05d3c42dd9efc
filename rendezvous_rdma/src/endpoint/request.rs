//! Transfers that go on after the call that started them.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tensorlane_base::{Error, Rank, Result, Wait, error};
use tensorlane_memory_registry::{Descriptor, GpuArray, HostArray, HostArrayMut};
use tensorlane_tensor::{BufferMut, Element, OrHeap, Tensor, TensorMut, raw};

use super::completion::Completion;
use super::conclude::{Reclaim, conclude, failure, give_up, into_tensor_under};
use super::gpu;
use super::handle::Endpoint;
use super::receive::{Take, put_together, take_apart};
use crate::key::{Channel, Key, OwnedKey, StepId};
use crate::machine::Goal;
use crate::parcel::{Destination, Header, Parcel};
use crate::request::{Outcome, Owner, Receipt, RequestId, Stage, Want};
use crate::sources::{Envelope, Sources};

/// Turns an outcome into what the caller asked for. The key has the rank that a wildcard has matched.
type Finish<T> = Box<dyn FnOnce(&Endpoint, Key<'_>, Outcome) -> Result<T> + Send + Sync>;

/// A transfer that will end in a `T`. Dropping a receive gives it up, and it has then consumed
/// nothing. A send or a schedule goes on.
pub struct Request<T> {
    // It drops first, since `finish` may hold a loan, which waits for the destination to come back.
    started: Started,
    /// `None` once the result has been taken.
    finish: Option<Finish<T>>,
    receipt: Option<Receipt>,
    completion: OnceLock<Completion>,
}

struct Started {
    endpoint: Endpoint,
    key: OwnedKey,
    /// `None` for a send that needed no request, and once the result has been taken.
    id: Option<RequestId>,
    kind: Kind,
    reclaim: Reclaim,
}

enum Kind {
    Receive,
    Send,
    /// With what makes it fail, given the reason why its caller will wait no longer.
    Schedule(Box<dyn Fn(Error) + Send + Sync>),
}

/// How a tensor must fit a caller's array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// It has the array's dtype and shape.
    Exact,
    /// It has the array's dtype, and fills its first elements in row-major order.
    Prefix,
}

impl Endpoint {
    /// As [`send`](Self::send). The request ends when the memory that was offered is no longer needed.
    pub fn start_send<'a>(
        &self,
        key: Key<'_>,
        source: impl Into<Descriptor<'a>>,
        wait: Wait<'_>,
    ) -> Result<Request<()>> {
        Ok(self.request_of_send(key, self.offer(key, source.into(), wait, true)?))
    }

    /// As [`send_gpu_array`](Self::send_gpu_array), with a request as [`start_send`](Self::start_send) gives.
    /// If it `may_share`, an array in the GPU's arena is read where it is.
    pub fn start_send_gpu_array(
        &self,
        key: Key<'_>,
        array: &GpuArray,
        may_share: bool,
        wait: Wait<'_>,
    ) -> Result<Request<()>> {
        Ok(self.request_of_send(key, gpu::offer_array(self, key, (array, may_share), wait, true)?))
    }

    fn request_of_send(&self, key: Key<'_>, id: Option<RequestId>) -> Request<()> {
        let mut request = self.request_giving(key, id, || Ok(()));
        request.started.kind = Kind::Send;
        request
    }

    /// Posts a receive.
    pub fn start_recv(&self, key: Key<'_>, take: Take) -> Result<Request<Tensor>> {
        let id = self.lock()?.machine.receiver().post(key, take.into(), Owner::Caller);
        Ok(self.request(key, Some(id), into_tensor_under))
    }

    /// Posts a receive of the user's, which also gives its source.
    pub fn start_recv_from(
        &self,
        sources: Sources<'_>,
        name: &str,
    ) -> Result<Request<(Rank, Tensor)>> {
        let id = self.lock_for_wildcard()?.machine.receiver().start_from(sources, name, Want::Copy);
        Ok(self.request(sources.key(name), Some(id), |endpoint, key, outcome| {
            Ok((key.peer, into_tensor_under(endpoint, key, outcome)?))
        }))
    }

    /// Posts a receive that owns `into` until it ends.
    pub fn start_recv_into<T: Element>(
        &self,
        key: Key<'_>,
        mut into: TensorMut<T>,
    ) -> Result<Request<TensorMut<T>>> {
        let want = Want::Into(take_apart(&mut into));
        let id = self.lock()?.machine.receiver().post(key, want, Owner::Caller);
        Ok(self.request(key, Some(id), move |_, _, outcome| {
            put_together(&mut into, outcome).map(|()| into)
        }))
    }

    /// Waits for the user's next tensor from `sources`, and fills the start of an array with it.
    pub fn recv_prefix(
        &self,
        sources: Sources<'_>,
        name: &str,
        into: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<(Envelope, Receipt)> {
        wait.check_cancel().map_err(|error| self.receive_error(sources.key(name), error))?;
        let attempt = || {
            // SAFETY: the array is borrowed until this returns, by when the request has been dropped.
            #[allow(unsafe_code)]
            let alias = unsafe { into.alias() };
            let mut request = self.start_recv_borrowed(sources, name, alias, Fit::Prefix, wait)?;
            let envelope = request.conclude(wait)?;
            Ok((envelope, request.receipt.expect("a receive that has ended has one")))
        };
        attempt().or_else(|error| self.retry_with_room(error, wait, attempt))
    }

    /// Posts a receive of the user's into an array, which it writes to until it ends or is dropped.
    /// `wait` bounds only the wait for room in the arena.
    pub fn start_recv_borrowed(
        &self,
        sources: Sources<'_>,
        name: &str,
        mut into: HostArray<'static>,
        fit: Fit,
        wait: Wait<'_>,
    ) -> Result<Request<Envelope>> {
        self.check_origin()?;
        let (lent, loan) = into.lend(&self.0.arena)?.unzip();
        // It does not take a view, since its caller may first wait for something that the sender does
        // only after the release. What fills the arena may be this very tensor, given back.
        let bounce = || {
            self.make_room(into.byte_len(), wait);
            BufferMut::new(&OrHeap(self), into.byte_len())
        };
        let header = Header { dtype: into.dtype(), shape: into.shape().clone() };
        let buffer = lent.map_or_else(bounce, Ok)?;
        let destination = Destination { header, buffer, is_borrowed: loan.is_some() };
        let want = match fit {
            Fit::Exact => Want::Into(destination),
            Fit::Prefix => Want::IntoStart(destination),
        };
        let id = self.lock_for_wildcard()?.machine.receiver().start_from(sources, name, want);
        let reclaim = if loan.is_some() { Reclaim::SameMemory } else { Reclaim::Nothing };
        let mut request = self.request(sources.key(name), Some(id), move |_, key, outcome| {
            let has_landed = loan.is_some() && matches!(outcome, Outcome::Filled(_));
            let (header, bytes) = match outcome {
                Outcome::Filled(into) => (into.header, into.buffer.freeze()),
                Outcome::Received(parcel) => (parcel.header, parcel.buffer),
                outcome => return Err(failure(outcome)),
            };
            let checked = raw::check_bools(header.dtype, &bytes);
            let bounced = (!has_landed).then_some(bytes);
            let mut array = into.as_mut()?;
            bounced.inspect(|bytes| array.unpack_part(0, bytes));
            checked.map(|()| Envelope { source: key.peer, header })
        });
        request.started.reclaim = reclaim;
        Ok(request)
    }

    /// The request of a schedule that goes on in the background, and whose result `take` then gives.
    pub(super) fn request_of_schedule<T>(
        &self,
        step: StepId,
        id: RequestId,
        take: impl FnOnce() -> Result<T> + Send + Sync + 'static,
        give_up: impl Fn(Error) + Send + Sync + 'static,
    ) -> Request<T> {
        let key = Key { peer: self.rank(), channel: Channel::Step(step), name: "" };
        let mut request = self.request_giving(key, Some(id), take);
        request.started.kind = Kind::Schedule(Box::new(give_up));
        request
    }

    /// A request whose outcome says only whether it has failed. If it has not, `take` gives its result.
    pub(super) fn request_giving<T>(
        &self,
        key: Key<'_>,
        id: Option<RequestId>,
        take: impl FnOnce() -> Result<T> + Send + Sync + 'static,
    ) -> Request<T> {
        self.request(key, id, |_, _, outcome| match outcome {
            Outcome::Released => take(),
            outcome => Err(failure(outcome)),
        })
    }

    /// A request for `step` that any thread can end, with the function that this gives.
    pub fn start_delegated<T: Send + 'static>(
        &self,
        step: StepId,
        give_up: Box<dyn Fn(Error) + Send + Sync>,
    ) -> Result<(Request<T>, impl FnOnce(Result<T>) + Send + use<T>)> {
        let stage = Stage::Delegated(None);
        let id = self.lock()?.machine.transfers.requests.insert(self.rank(), Owner::Caller, stage);
        let result = Arc::new(Mutex::new(None));
        let slot = result.clone();
        let endpoint = self.clone();
        let end = move |ended: Result<T>| {
            let outcome = match ended {
                Ok(value) => {
                    *slot.lock() = Some(value);
                    Outcome::Released
                }
                Err(error) => Outcome::Failed(error, None),
            };
            endpoint.0.engine.lock().machine.transfers.finish(id, outcome);
        };
        let take = move || result.lock().take().ok_or_else(|| error!(Internal, "it gave nothing"));
        Ok((self.request_of_schedule(step, id, take, give_up), end))
    }

    fn request<T>(
        &self,
        key: Key<'_>,
        id: Option<RequestId>,
        finish: impl FnOnce(&Endpoint, Key<'_>, Outcome) -> Result<T> + Send + Sync + 'static,
    ) -> Request<T> {
        let endpoint = self.clone();
        let key = (&key).into();
        let started = Started { endpoint, key, id, kind: Kind::Receive, reclaim: Reclaim::Nothing };
        Request {
            started,
            finish: Some(Box::new(finish)),
            receipt: None,
            completion: OnceLock::new(),
        }
    }
}

impl<T> Request<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        let (Some(id), Ok(mut state)) = (self.started.id, self.started.endpoint.lock()) else {
            return true;
        };
        if !state.machine.transfers.requests.is_done(id) {
            state.catch_up();
        }
        state.machine.transfers.requests.is_done(id)
    }

    /// What says when it has ended.
    pub fn completion(&self) -> &Completion {
        self.completion
            .get_or_init(|| Completion::of_request(&self.started.endpoint, self.started.id))
    }

    /// That of the tensor that a receive has given.
    pub fn receipt(&self) -> Option<Receipt> {
        self.receipt
    }

    /// Whether the result has yet to be taken.
    pub fn is_going_on(&self) -> bool {
        self.finish.is_some()
    }

    /// Waits for the result. If `wait` ends first the transfer goes on, and can be waited for again.
    pub fn wait(&mut self, wait: Wait<'_>) -> Result<T> {
        if let Some(id) = self.started.id {
            let mut state = self.started.endpoint.lock()?;
            if let Kind::Send = self.started.kind {
                // In an exchange the peer waits for our releases too, and this may be the last call before a long
                // computation.
                state.machine.flush();
            }
            let waited = state.wait(Goal::Request(id), wait);
            drop(state);
            waited.map_err(|error| self.started.explain(error))?;
        }
        self.take(Wait::FOREVER)
    }

    /// Waits for the result. If `wait` ends first, a receive is given up and a schedule fails.
    pub fn conclude(&mut self, wait: Wait<'_>) -> Result<T> {
        match (&self.started.kind, self.started.id) {
            (Kind::Receive, _) => self.take(wait),
            (Kind::Schedule(give_up), Some(id)) => {
                let waited = self.started.endpoint.lock()?.wait(Goal::Request(id), wait);
                waited.unwrap_or_else(give_up);
                self.take(Wait::FOREVER)
            }
            _ => self.wait(wait),
        }
    }

    fn take(&mut self, wait: Wait<'_>) -> Result<T> {
        let started = &mut self.started;
        let ended = || started.explain(error!(FailedPrecondition, "it has ended already"));
        let finish = self.finish.take().ok_or_else(ended)?;
        let outcome = match started.id.take() {
            Some(id) => {
                let (outcome, receipt) = conclude(
                    started.endpoint.lock()?,
                    started.key.get(),
                    id,
                    wait,
                    started.reclaim,
                );
                self.receipt = matches!(started.kind, Kind::Receive).then_some(receipt);
                outcome
            }
            None => Outcome::Released,
        };
        let key = started.key.get();
        let peer = self.receipt.map_or(key.peer, |receipt| receipt.source);
        finish(&started.endpoint, Key { peer, ..key }, outcome)
            .map_err(|error| started.explain(error))
    }
}

impl<T: 'static> Request<T> {
    /// The same transfer, with `convert` applied to its result.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U + Send + Sync + 'static) -> Request<U> {
        let Self { started, finish, receipt, completion } = self;
        let then = |finish: Finish<T>| -> Finish<U> {
            Box::new(move |endpoint, key, outcome| finish(endpoint, key, outcome).map(convert))
        };
        Request { started, finish: finish.map(then), receipt, completion }
    }

    /// Has `callback` take the result, on the world's thread for callbacks. If there cannot be such a
    /// thread, this fails and the transfer is given up.
    pub fn on_completion(
        mut self,
        callback: impl FnOnce(Result<T>) + Send + 'static,
    ) -> Result<()> {
        let endpoint = self.started.endpoint.clone();
        endpoint.check_origin()?;
        endpoint.0.threads.callbacks.start()?;
        let id = self.started.id;
        let run = Box::new(move || callback(self.take(Wait::FOREVER)));
        endpoint.0.engine.lock().machine.transfers.on_completion(id, run);
        Ok(())
    }
}

impl Started {
    fn explain(&self, error: Error) -> Error {
        match self.kind {
            Kind::Receive => self.endpoint.receive_error(self.key.get(), error),
            Kind::Send => self.endpoint.send_error(self.key.get(), error),
            Kind::Schedule(_) => self.endpoint.blame(error),
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let Ok(mut state) = self.endpoint.lock() else { return };
        let key = self.key.get();
        if self.reclaim == Reclaim::Nothing {
            return drop(state.machine.receiver().abandon(key, id));
        }
        let dropped = error!(Cancelled, "the receive was dropped");
        if let (Outcome::Filled(into), receipt) = give_up(state, key, id, self.reclaim, dropped)
            && let Ok(landed) =
                (Parcel { header: into.header, buffer: into.buffer.freeze() }).into_tensor()
        {
            self.endpoint.give_back(key.name, receipt, (&landed).into());
        }
    }
}

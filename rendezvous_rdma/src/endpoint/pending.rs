//! Transfers that go on after the call that started them.

use tensorlane_base::{Error, Rank, Result, Wait, error};
use tensorlane_tensor::{BufferMut, DType, Element, OrHeap, Shape, Tensor, TensorMut, raw};

use super::conclude::{Tenure, conclude_with, give_up};
use super::transfer::{Take, failure, put_together, take_apart};
use super::{Delivery, Endpoint};
use crate::key::{Key, OwnedKey};
use crate::machine::request::{Outcome, Owner, RequestId, Want};
use crate::machine::{Goal, Machine, Receipt};
use crate::parcel::{Destination, Header};

/// Turns an outcome into what the caller asked for.
type Finish<T> = fn(&Endpoint, Key<'_>, Outcome, Option<Receipt>) -> Result<T>;

/// A transfer that will end in a `T`. Dropping it gives the transfer up, and a receive then
/// consumes nothing.
pub struct Pending<T> {
    endpoint: Endpoint,
    key: OwnedKey,
    sending: bool,
    stage: Stage,
    finish: Finish<T>,
    tenure: Tenure,
    receipt: Option<Receipt>,
}

/// Registered memory for a receive to land in.
pub struct Landing {
    /// What the tensor must have.
    pub dtype: DType,
    /// The same.
    pub shape: Shape,
    /// It has the size that those imply.
    pub buffer: BufferMut,
    /// Whether the caller must have it back if the receive is given up. That may then wait for a read.
    pub is_borrowed: bool,
}

enum Stage {
    Started(RequestId),
    /// A send that needed no request.
    Sent,
    Taken,
}

impl Endpoint {
    /// As [`send`](Self::send). The result ends when the tensor's memory is no longer needed.
    pub fn start_send(&self, key: Key<'_>, tensor: &Tensor, wait: Wait<'_>) -> Result<Pending<()>> {
        let stage = self.offer(key, tensor, wait, true)?.map_or(Stage::Sent, Stage::Started);
        let finish: Finish<()> = |_, _, outcome, _| match outcome {
            Outcome::Released => Ok(()),
            outcome => Err(failure(outcome)),
        };
        let mut pending = self.pending(key, stage, finish);
        pending.sending = true;
        Ok(pending)
    }

    /// Posts a receive.
    pub fn start_recv(&self, key: Key<'_>, take: Take) -> Result<Pending<Tensor>> {
        self.start(key, take.into(), |endpoint, key, outcome, _| {
            endpoint.tensor_under(key, outcome)
        })
    }

    /// Posts a receive that owns `into` until it ends.
    pub fn start_recv_into<T: Element>(
        &self,
        key: Key<'_>,
        mut into: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        self.start(key, Want::Into(take_apart(&mut into)), |endpoint, _, outcome, _| {
            let mut tensor = raw::scratch(endpoint, &[0])?;
            put_together(&mut tensor, outcome).map(|()| tensor)
        })
    }

    /// Posts a receive of a tensor with this dtype and shape, which is a view where it can be.
    pub fn start_recv_like(
        &self,
        key: Key<'_>,
        dtype: DType,
        shape: Shape,
    ) -> Result<Pending<Delivery>> {
        let want = Want::Anywhere(Some(Box::new(Header { dtype, shape })));
        self.start(key, want, |endpoint, key, outcome, receipt| {
            endpoint.delivery_from(key.peer, outcome, receipt.map(|it| (key, it)))
        })
    }

    /// Posts a receive that holds its landing until nothing more can land there.
    pub fn start_recv_over(&self, key: Key<'_>, landing: Landing) -> Result<Pending<BufferMut>> {
        self.start_landing(key, landing, |machine, want| machine.receive(key, want, Owner::Caller))
    }

    /// As [`start_recv_over`](Self::start_recv_over), of the user's next tensor from any of `sources`.
    /// It fails for a rank that has gone only if that was the last of them.
    pub fn start_recv_any(
        &self,
        sources: &[Rank],
        name: &str,
        landing: Landing,
    ) -> Result<Pending<BufferMut>> {
        let key = Key::user(Key::ANY_PEER, name);
        self.start_landing(key, landing, |machine, want| machine.receive_any(sources, name, want))
    }

    fn start_landing(
        &self,
        key: Key<'_>,
        Landing { dtype, shape, buffer, is_borrowed }: Landing,
        post: impl FnOnce(&mut Machine, Want) -> RequestId,
    ) -> Result<Pending<BufferMut>> {
        let want = Want::Into(Destination { header: Header { dtype, shape }, buffer });
        let id = post(&mut self.lock()?.machine, want);
        let mut pending = self.pending(key, Stage::Started(id), |_, _, outcome, _| match outcome {
            Outcome::Filled(into) => Ok(into.buffer),
            outcome => Err(failure(outcome)),
        });
        if is_borrowed {
            pending.tenure = Tenure::Borrowed;
        }
        Ok(pending)
    }

    fn start<T>(&self, key: Key<'_>, want: Want, finish: Finish<T>) -> Result<Pending<T>> {
        let id = self.lock()?.machine.receive(key, want, Owner::Caller);
        Ok(self.pending(key, Stage::Started(id), finish))
    }

    fn pending<T>(&self, key: Key<'_>, stage: Stage, finish: Finish<T>) -> Pending<T> {
        Pending {
            endpoint: self.clone(),
            key: (&key).into(),
            sending: false,
            stage,
            finish,
            tenure: Tenure::Given,
            receipt: None,
        }
    }

    /// A copy of what has landed in borrowed memory.
    fn keep_landed(&self, Destination { header, buffer }: Destination) -> Result<Tensor> {
        let copy = BufferMut::copy_of(&OrHeap(self), &buffer)?;
        raw::from_parts(header.dtype, header.shape, copy.freeze())
    }
}

impl<T> Pending<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        let (Stage::Started(id), Ok(mut state)) = (&self.stage, self.endpoint.lock()) else {
            return true;
        };
        if !state.machine.requests.is_done(*id) {
            state.catch_up();
        }
        state.machine.requests.is_done(*id)
    }

    /// That of the tensor that a receive has given.
    pub fn receipt(&self) -> Option<Receipt> {
        self.receipt
    }

    /// Whether the result has yet to be taken.
    pub fn is_going_on(&self) -> bool {
        !matches!(self.stage, Stage::Taken)
    }

    /// Waits for the result. If `wait` ends first the transfer goes on, and can be waited for again.
    pub fn wait(&mut self, wait: Wait<'_>) -> Result<T> {
        if let Stage::Started(id) = self.stage {
            let waited = self.endpoint.lock()?.wait(Goal::Request(id), wait);
            waited.map_err(|error| self.explain(error))?;
        }
        self.take(Wait::FOREVER)
    }

    /// Waits for the result. If `wait` ends first the transfer is given up.
    pub fn conclude(&mut self, wait: Wait<'_>) -> Result<T> {
        if self.sending { self.wait(wait) } else { self.take(wait) }
    }

    fn take(&mut self, wait: Wait<'_>) -> Result<T> {
        let outcome = match std::mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Started(id) => {
                let state = self.endpoint.lock()?;
                let (outcome, receipt) =
                    conclude_with(state, self.key.get(), id, wait, self.tenure);
                self.receipt = (!self.sending).then_some(receipt);
                outcome
            }
            Stage::Sent => Outcome::Released,
            Stage::Taken => {
                Outcome::Failed(error!(FailedPrecondition, "it has ended already"), None)
            }
        };
        (self.finish)(&self.endpoint, self.key.get(), outcome, self.receipt)
            .map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let explain = if self.sending { Endpoint::send_error } else { Endpoint::receive_error };
        explain(&self.endpoint, self.key.get(), error)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let Stage::Started(id) = self.stage else { return };
        let Ok(mut state) = self.endpoint.lock() else { return };
        let key = self.key.get();
        if self.tenure == Tenure::Given {
            return drop(state.machine.abandon(key, id));
        }
        let dropped = error!(Cancelled, "the receive was dropped");
        if let (Outcome::Filled(into), receipt) = give_up(state, key, id, self.tenure, dropped) {
            self.endpoint.give_back(key.name, receipt, self.endpoint.keep_landed(into));
        }
    }
}

//! Transfers that go on after the call that started them.

use tensorlane_base::{Error, Result, Wait, error};
use tensorlane_tensor::{BufferMut, DType, Element, Shape, Tensor, TensorMut, raw};

use super::transfer::{Take, conclude, failure, put_together, take_apart};
use super::{Delivery, Endpoint};
use crate::key::{Key, OwnedKey};
use crate::machine::Goal;
use crate::machine::request::{Outcome, Owner, RequestId, Want};
use crate::parcel::{Destination, Header};

/// Turns an outcome into what the caller asked for.
type Finish<T> = fn(&Endpoint, Key<'_>, Outcome) -> Result<T>;

/// A transfer that will end in a `T`. Dropping it gives the transfer up.
pub struct Pending<T> {
    endpoint: Endpoint,
    key: OwnedKey,
    sending: bool,
    stage: Stage,
    finish: Finish<T>,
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
        let finish: Finish<()> = |_, _, outcome| match outcome {
            Outcome::Released => Ok(()),
            outcome => Err(failure(outcome)),
        };
        Ok(Pending { endpoint: self.clone(), key: (&key).into(), sending: true, stage, finish })
    }

    /// Posts a receive.
    pub fn start_recv(&self, key: Key<'_>, take: Take) -> Result<Pending<Tensor>> {
        self.start(key, take.into(), |endpoint, key, outcome| {
            endpoint.tensor_from(key.peer, outcome)
        })
    }

    /// Posts a receive that owns `into` until it ends.
    pub fn start_recv_into<T: Element>(
        &self,
        key: Key<'_>,
        mut into: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        self.start(key, Want::Into(take_apart(&mut into)), |endpoint, _, outcome| {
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
        self.start(key, want, |endpoint, key, outcome| endpoint.delivery_from(key.peer, outcome))
    }

    /// Posts a receive into registered memory, and holds that until nothing more can land in it.
    pub fn start_recv_over(
        &self,
        key: Key<'_>,
        dtype: DType,
        shape: Shape,
        buffer: BufferMut,
    ) -> Result<Pending<BufferMut>> {
        let want = Want::Into(Destination { header: Header { dtype, shape }, buffer });
        self.start(key, want, |_, _, outcome| match outcome {
            Outcome::Filled(into) => Ok(into.buffer),
            outcome => Err(failure(outcome)),
        })
    }

    fn start<T>(&self, key: Key<'_>, want: Want, finish: Finish<T>) -> Result<Pending<T>> {
        let stage = Stage::Started(self.lock()?.machine.receive(key, want, Owner::Caller));
        Ok(Pending { endpoint: self.clone(), key: (&key).into(), sending: false, stage, finish })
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
            Stage::Started(id) => conclude(self.endpoint.lock()?, self.key.get(), id, wait),
            Stage::Sent => Outcome::Released,
            Stage::Taken => {
                Outcome::Failed(error!(FailedPrecondition, "it has ended already"), None)
            }
        };
        (self.finish)(&self.endpoint, self.key.get(), outcome).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let explain = if self.sending { Endpoint::send_error } else { Endpoint::receive_error };
        explain(&self.endpoint, self.key.get(), error)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let Stage::Started(id) = self.stage else { return };
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.abandon(self.key.get(), id);
        }
    }
}

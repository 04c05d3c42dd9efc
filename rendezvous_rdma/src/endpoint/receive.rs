//! Blocking receives, into new memory or any descriptor.

use tensorlane_base::{Error, Result, Wait, error};
use tensorlane_memory_registry::{Descriptor, DescriptorMut, HostArrayMut, OwnedTensor};
use tensorlane_tensor::{BufferMut, DType, OrHeap, Shape, SharedBytes, Tensor, raw};

use super::conclude::{Reclaim, conclude, failure, into_tensor_under};
use super::gpu::{self, Delivery};
use super::handle::Endpoint;
use super::send::copy_of;
use crate::key::{Channel, Key};
use crate::machine::{DIRECT_LIMIT, Machine, lines};
use crate::parcel::{Destination, Header};
use crate::progress::Locked;
use crate::protocol::select::{Memory, is_windowed};
use crate::request::{Inflow, Outcome, Owner, Receipt, RequestId, Sink, Want};
use crate::wire::Message;

/// How to take a tensor that the receiver has no place ready for.
#[derive(Clone, Copy, Debug)]
pub enum Take {
    /// Read it into this rank's registered memory.
    Copy,
    /// Borrow the sender's bytes if the transport can map them, and otherwise copy.
    View,
    /// As a view, but leave it where it is if that is a GPU. Only an inbox can give the result.
    Anywhere,
}

impl From<Take> for Want {
    #[inline]
    fn from(take: Take) -> Self {
        match take {
            Take::Copy => Self::Copy,
            Take::View => Self::View,
            Take::Anywhere => Self::Anywhere(None),
        }
    }
}

impl Endpoint {
    /// Waits for the next tensor under `key`.
    #[inline]
    pub fn recv(&self, key: Key<'_>, take: Take, wait: Wait<'_>) -> Result<Tensor> {
        self.recv_with_receipt(key, take, wait).map(|(tensor, _)| tensor)
    }

    /// As [`recv`](Self::recv), for a caller who may have to [`give_back`](Self::give_back).
    #[inline(always)]
    pub fn recv_with_receipt(
        &self,
        key: Key<'_>,
        take: Take,
        wait: Wait<'_>,
    ) -> Result<(Tensor, Receipt)> {
        self.recv_once(key, take, wait).or_else(|error| self.recv_with_room(key, take, wait, error))
    }

    /// A receive that found no memory has consumed nothing, and so can wait for some.
    #[cold]
    #[inline(never)]
    fn recv_with_room(
        &self,
        key: Key<'_>,
        take: Take,
        wait: Wait<'_>,
        error: Error,
    ) -> Result<(Tensor, Receipt)> {
        match key.channel {
            Channel::User => self.retry_with_room(error, wait, || self.recv_once(key, take, wait)),
            _ => Err(error),
        }
    }

    #[inline(always)]
    fn recv_once(&self, key: Key<'_>, take: Take, wait: Wait<'_>) -> Result<(Tensor, Receipt)> {
        wait.check_cancel().map_err(|error| self.receive_error(key, error))?;
        let mut state = self.lock()?;
        let limit = if let Take::Copy = take { DIRECT_LIMIT } else { 0 };
        let mut tensor = None;
        state.take_directly(key, limit, |message, bytes| {
            tensor = self.copy_of_message(message, bytes);
            tensor.is_some()
        });
        if let Some(tensor) = tensor {
            return Ok((tensor, state.machine.queues.direct_receipt(key.peer)));
        }
        let id = state.machine.receiver().post(key, take.into(), Owner::Caller);
        let (outcome, receipt) = conclude(state, key, id, wait, Reclaim::Nothing);
        let tensor = into_tensor_under(self, key, outcome);
        tensor.map(|tensor| (tensor, receipt)).map_err(|error| self.receive_error(key, error))
    }

    #[inline(always)]
    pub(super) fn copy_of_message(
        &self,
        message: &Message<'_>,
        bytes: SharedBytes<'_>,
    ) -> Option<Tensor> {
        let Header { dtype, shape } = message.header(bytes.len())?;
        let copy = BufferMut::copy_of_shared(&self.0.arena, bytes).ok()?;
        raw::from_parts(dtype, shape, copy.freeze()).ok()
    }

    /// Waits for the next tensor under `key`, which must have the dtype and shape of `into`.
    #[inline(always)]
    pub fn recv_into<'a>(
        &self,
        key: Key<'_>,
        into: impl Into<DescriptorMut<'a>>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        let mut into = into.into();
        if let DescriptorMut::Gpu(tensor) = into {
            return gpu::receive_into(self, key, tensor, wait);
        }
        wait.check_cancel().map_err(|error| self.receive_error(key, error))?;
        let mut state = self.lock()?;
        let mut dims = [0; 2];
        let dims = dims.get_mut(..into.dims().len()).filter(|_| state.may_watch_line());
        if let Some(dims) = dims {
            dims.iter_mut().zip(into.dims()).for_each(|(to, dim)| *to = *dim);
            let header = (into.dtype(), &*dims);
            if lines::take_tensor(
                &mut state.machine,
                key,
                header,
                #[inline(always)]
                |bytes| into.overwrite(bytes),
            ) {
                return Ok(state.machine.queues.direct_receipt(key.peer));
            }
        }
        self.recv_any_message(state, key, into, wait)
    }

    #[inline(never)]
    fn recv_any_message(
        &self,
        mut state: Locked<'_>,
        key: Key<'_>,
        mut into: DescriptorMut<'_>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        if state.take_directly(
            key,
            DIRECT_LIMIT,
            #[inline(always)]
            |message: &Message<'_>, bytes: SharedBytes<'_>| {
                message.is(into.dtype(), into.dims()) && into.overwrite(bytes)
            },
        ) {
            return Ok(state.machine.queues.direct_receipt(key.peer));
        }
        match into {
            DescriptorMut::Borrowed(array) => self.recv_borrowed(state, key, array, wait),
            into => self.post_and_fill(state, key, into, wait),
        }
    }

    /// This may need a bounce buffer, and waits for room as `recv` does.
    #[inline(never)]
    fn recv_borrowed(
        &self,
        state: Locked<'_>,
        key: Key<'_>,
        mut array: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        let mut attempt = |state| self.post_and_fill(state, key, array.reborrow().into(), wait);
        attempt(state).or_else(|error| match key.channel {
            Channel::User => self.retry_with_room(error, wait, || attempt(self.lock()?)),
            _ => Err(error),
        })
    }

    #[inline(always)]
    fn post_and_fill(
        &self,
        state: Locked<'_>,
        key: Key<'_>,
        into: DescriptorMut<'_>,
        wait: Wait<'_>,
    ) -> Result<Receipt> {
        self.fill(state, key, into, wait, |machine, want| {
            machine.receiver().post(key, want, Owner::Caller)
        })
    }

    /// Lends host memory to the request that `start` makes, and waits for that.
    #[inline(always)]
    pub(super) fn fill(
        &self,
        state: Locked<'_>,
        key: Key<'_>,
        into: DescriptorMut<'_>,
        wait: Wait<'_>,
        start: impl FnOnce(&mut Machine, Want) -> RequestId,
    ) -> Result<Receipt> {
        let filled = match into {
            DescriptorMut::Owned(tensor) => self.fill_owned(state, key, tensor, wait, start),
            DescriptorMut::Borrowed(array) => self.fill_borrowed(state, key, array, wait, start),
            DescriptorMut::Gpu(_) => {
                drop(state);
                Err(error!(Unimplemented, "the destination must be on the host"))
            }
        };
        filled.map_err(|error| self.receive_error(key, error))
    }

    #[inline(never)]
    fn fill_owned(
        &self,
        mut state: Locked<'_>,
        key: Key<'_>,
        tensor: &mut dyn OwnedTensor,
        wait: Wait<'_>,
        start: impl FnOnce(&mut Machine, Want) -> RequestId,
    ) -> Result<Receipt> {
        let destination = take_apart(tensor);
        let shape = destination.header.shape.clone();
        let id = start(&mut state.machine, Want::Into(destination));
        let (outcome, receipt) = conclude(state, key, id, wait, Reclaim::AnyBuffer);
        // The old buffer went with the providers, when the world closed.
        let Outcome::Failed(error, None) = outcome else {
            return put_together(tensor, outcome).map(|()| receipt);
        };
        match self.replace_buffer(tensor, shape) {
            Ok(()) => Err(error),
            Err(_) => Err(error.context("the destination is now empty, for want of memory")),
        }
    }

    /// Gives a tensor that has been taken apart a new buffer, of unspecified elements.
    #[cold]
    pub(super) fn replace_buffer(&self, tensor: &mut dyn OwnedTensor, shape: Shape) -> Result<()> {
        let mut buffer = BufferMut::new(self, shape.bytes(tensor.dtype())?)?;
        if tensor.dtype() == DType::Bool {
            buffer.fill(0);
        }
        tensor.restore(shape, buffer)
    }

    #[inline(never)]
    fn fill_borrowed(
        &self,
        mut state: Locked<'_>,
        key: Key<'_>,
        mut array: HostArrayMut<'_>,
        wait: Wait<'_>,
        start: impl FnOnce(&mut Machine, Want) -> RequestId,
    ) -> Result<Receipt> {
        let header = Header { dtype: array.dtype(), shape: array.shape().clone() };
        let peer = state.machine.transfers.peers.of_rank(key.peer);
        let capabilities = peer.and_then(|it| it.capabilities());
        let needs_window = is_windowed(Memory::Unregistered, array.byte_len(), capabilities)
            && !array.is_registered(&self.0.arena);
        let (bounced, receipt) = if array.is_contiguous() && !needs_window {
            let receive = |buffer| {
                let id = start(
                    &mut state.machine,
                    Want::Into(Destination { header, buffer, is_borrowed: true }),
                );
                match conclude(state, key, id, wait, Reclaim::SameMemory) {
                    (Outcome::Filled(_), receipt) => Ok((None, receipt)),
                    (Outcome::Received(parcel), receipt) => {
                        Ok((Some(parcel.into_tensor()?), receipt))
                    }
                    (outcome, _) => Err(failure(outcome)),
                }
            };
            array.lend(&self.0.arena, receive).expect("it is contiguous")?
        } else {
            let id = start(&mut state.machine, Want::ForArray(header.into()));
            // SAFETY: only a posted receive writes there, and `conclude` leaves none.
            #[allow(unsafe_code)]
            let sink = Sink::Array(unsafe { array.alias() });
            state.machine.transfers.requests[id].inflow =
                Some(Inflow { sink, ..Inflow::default() }.into());
            match conclude(state, key, id, wait, Reclaim::Nothing) {
                (Outcome::Released, receipt) => (None, receipt),
                (Outcome::Leased(header, remote), receipt) if !remote.offer.is_on_gpu() => {
                    self.read_in_windows((key, receipt), header, remote, array.reborrow(), wait)?;
                    (None, receipt)
                }
                (outcome, receipt) => (
                    Some(Delivery::new(self, outcome, Some((key, receipt)))?.on_host(wait)?),
                    receipt,
                ),
            }
        };
        match bounced {
            Some(tensor) => array.unpack(raw::buffer(&tensor)),
            None => array.check_elements()?,
        }
        Ok(receipt)
    }

    /// Puts a copy of a tensor of the user's back where that was received from, for the next receive of
    /// `name`. If there is no memory for a copy, that receive gets an error.
    #[cold]
    pub fn give_back(&self, name: &str, receipt: Receipt, tensor: Descriptor<'_>) {
        self.give_back_or_fail(name, receipt, Ok(tensor));
    }

    /// The same for a tensor that may not be had.
    #[cold]
    pub fn give_back_or_fail(&self, name: &str, receipt: Receipt, tensor: Result<Descriptor<'_>>) {
        let outcome = match tensor.and_then(|it| copy_of(it, &OrHeap(self), Wait::FOREVER)) {
            Ok(tensor) => Outcome::Received(tensor.into()),
            Err(error) => Outcome::Failed(
                error!(DataLoss, "an earlier receive could not keep it: {error}"),
                None,
            ),
        };
        if let Ok(mut state) = self.lock() {
            state.machine.receiver().give_back(Key::user(receipt.source, name), receipt, outcome);
        }
    }
}

#[inline]
pub fn take_apart(tensor: &mut dyn OwnedTensor) -> Destination {
    let (shape, buffer) = tensor.take();
    Destination::owned(Header { dtype: tensor.dtype(), shape }, buffer)
}

#[inline]
pub fn put_together(tensor: &mut dyn OwnedTensor, outcome: Outcome) -> Result<()> {
    match outcome {
        Outcome::Filled(into) => tensor.restore(into.header.shape, into.buffer),
        Outcome::Failed(error, Some(into)) => {
            let _ = tensor.restore(into.header.shape, into.buffer);
            Err(error)
        }
        outcome => Err(failure(outcome)),
    }
}

//! Sending and receiving, and turning the machine's outcomes into tensors.

use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait, error};
use tensorlane_memory_registry::Home;
use tensorlane_tensor::{
    Allocator, Buffer, BufferMut, DType, Element, SharedBytes, Tensor, TensorMut, raw,
};
use tensorlane_transport::copy_piece;

use super::conclude::{Tenure, conclude_with};
use super::progress::Locked;
use super::{Backpressure, Endpoint};
use crate::key::{Channel, Key};
use crate::machine::request::{Outcome, Owner, RequestId, Want};
use crate::machine::{DIRECT_LIMIT, Machine, Receipt};
use crate::parcel::{Destination, Header, OfferId, Parcel};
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

/// Releases a view's offer when the view drops, which therefore never happens under the lock.
struct Release {
    endpoint: Endpoint,
    owner: Rank,
    offer: OfferId,
    len: usize,
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.release(self.owner, self.offer, self.len);
        }
    }
}

impl Endpoint {
    /// Offers `tensor` and returns. Only on the user's channel does it wait, and only while the
    /// wire is full; if that wait fails, nothing has been sent.
    #[inline]
    pub fn send(&self, key: Key<'_>, tensor: &Tensor, wait: Wait<'_>) -> Result<()> {
        self.offer(key, tensor, wait, false).map(drop)
    }

    #[inline]
    pub(super) fn offer(
        &self,
        key: Key<'_>,
        tensor: &Tensor,
        wait: Wait<'_>,
        track: bool,
    ) -> Result<Option<RequestId>> {
        let attempt = || {
            let mut state = self.lock()?;
            let mut tensor = tensor;
            let copy = &mut None;
            let buffer = raw::buffer(tensor);
            if !state.machine.is_fit_for(key.peer, buffer) {
                let should_draft = state.machine.should_draft(key, buffer.len());
                drop(state);
                if self.needs_copy(key, buffer, wait)? {
                    if should_draft {
                        return self.offer_by_drafts(key, tensor, wait, track);
                    }
                    tensor = copy.insert(self.copy(tensor, &self.allocator(key, wait))?);
                }
                state = self.0.engine.lock();
            }
            self.await_room(&mut state, key, wait)?;
            state.machine.send(key, tensor, track)
        };
        attempt().map_err(|error| self.send_error(key, error))
    }

    /// The runtime's own sends never wait for memory.
    fn allocator<'a>(&'a self, key: Key<'_>, wait: Wait<'a>) -> Backpressure<'a> {
        let is_users = key.channel == Channel::User;
        self.with_backpressure(if is_users { wait } else { Wait::within(Duration::ZERO) })
    }

    #[inline(never)]
    fn needs_copy(&self, key: Key<'_>, buffer: &Buffer, wait: Wait<'_>) -> Result<bool> {
        Ok(match self.0.arena.home(buffer.place()) {
            _ if key.peer == self.rank() => buffer.is_lent(),
            Some(Home::Adopted) => !self.reads_private_memory(key, wait)?,
            home => home.is_none(),
        })
    }

    /// Offers a copy, which the receiver may start on while it is being made.
    #[inline(never)]
    fn offer_by_drafts(
        &self,
        key: Key<'_>,
        tensor: &Tensor,
        wait: Wait<'_>,
        track: bool,
    ) -> Result<Option<RequestId>> {
        let bytes = raw::buffer(tensor);
        let engine = &self.0.engine;
        let header = Header { dtype: tensor.dtype(), shape: raw::shape(tensor).clone() };
        let mut copy = self.allocator(key, wait).allocate(bytes.len())?;
        let place = copy.place().expect("the arena's buffers have places");
        let mut state = engine.lock();
        self.await_room(&mut state, key, wait)?;
        let draft = state.machine.begin_draft(key, header, place, bytes.len())?;
        drop(state);
        let pieces = copy.chunks_mut(draft.piece()).zip(bytes.chunks(draft.piece()));
        for (index, (to, from)) in pieces.enumerate() {
            if index > 0 {
                engine.lock().machine.show_draft(&draft, index * draft.piece());
            }
            copy_piece(to, from, bytes.len());
        }
        engine.lock().machine.finish_draft(draft, copy.freeze(), track)
    }

    /// A user's send waits to learn the transport, which is quicker than a copy made in case.
    fn reads_private_memory(&self, key: Key<'_>, wait: Wait<'_>) -> Result<bool> {
        if key.channel == Channel::User {
            self.route(key.peer, wait)?;
        }
        Ok(self.0.engine.lock().machine.reads_private_memory(key.peer))
    }

    #[cold]
    pub(super) fn send_error(&self, key: Key<'_>, error: Error) -> Error {
        self.explain(key, format_args!("sending '{:.80}' to rank {}", key.name, key.peer), error)
    }

    #[cold]
    pub(super) fn receive_error(&self, key: Key<'_>, error: Error) -> Error {
        self.explain(key, key, self.with_unreceived(key, error))
    }

    /// The usual cause of a tensor that never comes is a misspelt name.
    fn with_unreceived(&self, key: Key<'_>, error: Error) -> Error {
        let never_came =
            matches!(error.kind(), ErrorKind::DeadlineExceeded | ErrorKind::Unavailable);
        let may_list = never_came && key.channel == Channel::User;
        let list = || self.lock().ok()?.machine.list_unreceived(key);
        let Some(names) = may_list.then(list).flatten() else { return error };
        let sender = if key.peer == Key::ANY_PEER { "ranks have" } else { "that rank has" };
        error.with_note(format_args!("{sender} sent {names}, which nobody has received"))
    }

    /// The runtime's own names mean nothing to a user, so its errors stay as they are.
    fn explain(&self, key: Key<'_>, what: impl std::fmt::Display, error: Error) -> Error {
        let users = matches!(key.channel, Channel::User | Channel::Publish(_));
        self.blame(if users { error.context(what) } else { error })
    }

    /// A copy in registered memory.
    pub(super) fn copy(&self, tensor: &Tensor, memory: &impl Allocator) -> Result<Tensor> {
        let bytes = raw::buffer(tensor);
        let mut buffer = memory.allocate(bytes.len())?;
        copy_piece(&mut buffer, bytes, bytes.len());
        raw::from_parts(tensor.dtype(), raw::shape(tensor).clone(), buffer.freeze())
    }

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
            tensor = message.header(bytes.len()).and_then(|Header { dtype, shape }| {
                let copy = BufferMut::copy_of_shared(&self.0.arena, bytes).ok()?;
                raw::from_parts(dtype, shape, copy.freeze()).ok()
            });
            tensor.is_some()
        });
        if let Some(tensor) = tensor {
            return Ok((tensor, state.machine.direct_receipt(key.peer)));
        }
        let id = state.machine.receive(key, take.into(), Owner::Caller);
        let (outcome, receipt) = conclude_with(state, key, id, wait, Tenure::Given);
        let tensor = self.tensor_under(key, outcome);
        tensor.map(|tensor| (tensor, receipt)).map_err(|error| self.receive_error(key, error))
    }

    /// As `tensor_from`. A view that the user holds is one that a forked child may read.
    #[inline]
    pub(super) fn tensor_under(&self, key: Key<'_>, outcome: Outcome) -> Result<Tensor> {
        let is_users_view = matches!((&outcome, key.channel), (Outcome::Viewed(..), Channel::User));
        let tensor = self.tensor_from(key.peer, outcome)?;
        Ok(if is_users_view { raw::copied_on_fork(tensor) } else { tensor })
    }

    /// Puts a tensor of the user's back where it was received from, for the next receive of `name`.
    /// That gets the error if the tensor could not be kept. It must not be a view.
    #[cold]
    pub fn give_back(&self, name: &str, receipt: Receipt, tensor: Result<Tensor>) {
        let outcome = match tensor {
            Ok(tensor) => Outcome::Received(tensor.into()),
            Err(error) => Outcome::Failed(
                error!(DataLoss, "an earlier receive could not keep it: {error}"),
                None,
            ),
        };
        if let Ok(mut state) = self.lock() {
            state.machine.give_back(Key::user(receipt.source, name), receipt, outcome);
        }
    }

    /// Waits for the next tensor under `key`, which must have the dtype and shape of `into`.
    #[inline]
    pub fn recv_into<T: Element>(
        &self,
        key: Key<'_>,
        into: &mut TensorMut<T>,
        wait: Wait<'_>,
    ) -> Result<()> {
        wait.check_cancel().map_err(|error| self.receive_error(key, error))?;
        let mut state = self.lock()?;
        let copy = |message: &Message<'_>, bytes: SharedBytes<'_>| {
            message.is(T::DTYPE, into.shape()) && raw::overwrite(into, bytes)
        };
        if state.take_directly(key, DIRECT_LIMIT, copy) {
            return Ok(());
        }
        self.fill(state, key, into, wait, |machine, want| machine.receive(key, want, Owner::Caller))
    }

    /// Polls for a moment for the next tensor under `key`, and copies it over `into` if it has this
    /// dtype and shape and is at hand. If this gives `None`, post a receive.
    #[inline]
    pub fn try_recv_over(
        &self,
        key: Key<'_>,
        dtype: DType,
        dims: &[usize],
        into: &mut [u8],
    ) -> Result<Option<Receipt>> {
        let mut state = self.lock()?;
        let is_taken = state.take_directly(key, DIRECT_LIMIT, |message, bytes| {
            let fits = message.is(dtype, dims) && bytes.len() == into.len();
            fits.then(|| bytes.copy_to(into)).is_some()
        });
        Ok(is_taken.then(|| state.machine.direct_receipt(key.peer)))
    }

    /// Lends `into` to the request that `start` makes, and waits for it.
    #[inline(never)]
    pub(super) fn fill<T: Element>(
        &self,
        mut state: Locked<'_>,
        key: Key<'_>,
        into: &mut TensorMut<T>,
        wait: Wait<'_>,
        start: impl FnOnce(&mut Machine, Want) -> RequestId,
    ) -> Result<()> {
        let destination = take_apart(into);
        let shape = destination.header.shape.clone();
        let id = start(&mut state.machine, Want::Into(destination));
        let filled = match conclude_with(state, key, id, wait, Tenure::Replaceable).0 {
            // The old buffer went with the providers, when the world closed.
            Outcome::Failed(error, None) => {
                let buffer = shape.bytes(T::DTYPE).and_then(|len| BufferMut::new(self, len));
                match buffer.and_then(|buffer| raw::scratch_in(shape, buffer)) {
                    Ok(replacement) => {
                        *into = replacement;
                        Err(error)
                    }
                    Err(_) => {
                        Err(error.context("the destination is now empty, for want of memory"))
                    }
                }
            }
            outcome => put_together(into, outcome),
        };
        filled.map_err(|error| self.receive_error(key, error))
    }

    /// Checks what arrived from `owner`. This reads every byte of a bool or string tensor, so it is
    /// done outside the lock.
    #[inline]
    pub(super) fn tensor_from(&self, owner: Rank, outcome: Outcome) -> Result<Tensor> {
        match outcome {
            Outcome::Received(parcel) => parcel.into_tensor(),
            Outcome::Viewed(Parcel { header, buffer }, offer) => {
                let release = Release { endpoint: self.clone(), owner, offer, len: buffer.len() };
                Parcel { header, buffer: buffer.guarded(release) }.into_tensor()
            }
            outcome => Err(failure(outcome)),
        }
    }
}

#[inline]
pub fn take_apart<T: Element>(tensor: &mut TensorMut<T>) -> Destination {
    let (shape, buffer) = raw::take(tensor);
    Destination { header: Header { dtype: T::DTYPE, shape }, buffer }
}

#[inline]
pub fn put_together<T: Element>(tensor: &mut TensorMut<T>, outcome: Outcome) -> Result<()> {
    match outcome {
        Outcome::Filled(into) => raw::restore(tensor, into.header.shape, into.buffer),
        Outcome::Failed(error, Some(into)) => {
            let _ = raw::restore(tensor, into.header.shape, into.buffer);
            Err(error)
        }
        outcome => Err(failure(outcome)),
    }
}

/// The error in an outcome that is not the kind asked for.
#[cold]
pub fn failure(outcome: Outcome) -> Error {
    match outcome {
        Outcome::Failed(error, _) => error,
        _ => error!(Internal, "the answer is of the wrong kind"),
    }
}

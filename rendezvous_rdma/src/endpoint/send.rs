//! Sending any descriptor.

use std::time::Duration;

use tensorlane_base::{Rank, Result, Wait};
use tensorlane_memory_registry::Descriptor;
use tensorlane_tensor::{Allocator, Tensor, raw};
use tensorlane_transport::{Capabilities, copy_piece};

use super::backpressure::Backpressure;
use super::gpu;
use super::handle::Endpoint;
use crate::key::{Channel, Key};
use crate::parcel::Header;
use crate::protocol::pipelined::Pipeline;
use crate::protocol::select::{Memory, Protocol, Target, depends_on_provider, select};
use crate::request::RequestId;

impl Endpoint {
    /// Offers a tensor and returns, having copied it if it is borrowed. Only on the user's channel does
    /// it wait, and only while the wire or the arena is full; if that wait fails, nothing has been sent.
    #[inline(always)]
    pub fn send<'a>(
        &self,
        key: Key<'_>,
        source: impl Into<Descriptor<'a>>,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.offer(key, source.into(), wait, false).map(drop)
    }

    /// If it `is_tracked` and memory is still needed, gives a request that ends when it no longer is.
    #[inline(always)]
    pub(super) fn offer(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        // The eager protocol is chosen by size alone, whatever the host memory and the provider.
        let is_eager = |bytes: &&[u8]| {
            select(Memory::Unregistered, Target::Unknown, bytes.len(), None) == Protocol::Eager
        };
        let sent = match (source.bytes().filter(is_eager), source) {
            _ if key.peer == self.rank() => self.offer_by_choice(key, source, wait, is_tracked),
            (Some(bytes), _) => self.send_eager(key, source, bytes, wait).map(|()| None),
            (None, Descriptor::Owned(tensor)) if raw::buffer(tensor).place().is_some() => {
                self.offer_if_exposed(key, tensor, wait, is_tracked)
            }
            (None, _) => self.offer_by_choice(key, source, wait, is_tracked),
        };
        sent.map_err(|error| self.send_error(key, error))
    }

    #[inline(always)]
    fn send_eager(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        bytes: &[u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        if let Descriptor::Borrowed(array) = source {
            raw::check_bools(array.dtype(), bytes)?;
        }
        let mut state = self.lock()?;
        self.await_room(&mut state, key, wait)?;
        state.machine.send_eager(key, source.dtype(), source.shape(), bytes)
    }

    /// The short cut for a tensor in a region that the peer can read already.
    fn offer_if_exposed(
        &self,
        key: Key<'_>,
        tensor: &Tensor,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let mut state = self.lock()?;
        let found =
            state.machine.transfers.peers.of_rank(key.peer).zip(raw::buffer(tensor).place());
        if found.is_some_and(|(connection, place)| connection.is_exposed(place.region)) {
            self.await_room(&mut state, key, wait)?;
            return state.machine.send_tensor(key, tensor, is_tracked);
        }
        drop(state);
        self.offer_by_choice(key, tensor.into(), wait, is_tracked)
    }

    #[inline(never)]
    fn offer_by_choice(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        self.check_origin()?;
        let memory = self.allocator(key, wait);
        match (self.choose(key, source, wait)?, source) {
            (Protocol::Read, Descriptor::Gpu(tensor)) => {
                gpu::offer(self, key, tensor, wait, is_tracked)
            }
            (Protocol::Read, Descriptor::Owned(tensor)) => {
                self.offer_tensor(key, tensor, wait, is_tracked)
            }
            (Protocol::Pipelined, _) => self.offer_pipelined(key, source, wait, is_tracked),
            (Protocol::Eager, _) => {
                let copy = copy_of(source, &memory, wait)?;
                self.send_eager(key, (&copy).into(), raw::buffer(&copy), wait).map(|()| None)
            }
            _ => self.offer_tensor(key, &copy_of(source, &memory, wait)?, wait, is_tracked),
        }
    }

    fn choose(&self, key: Key<'_>, source: Descriptor<'_>, wait: Wait<'_>) -> Result<Protocol> {
        let is_local = key.peer == self.rank();
        let memory = match source {
            // This rank takes its own tensor as it is, unless somebody is waiting to have that back.
            Descriptor::Owned(tensor) if is_local && !raw::buffer(tensor).is_lent() => {
                return Ok(Protocol::Read);
            }
            _ if is_local => return Ok(Protocol::Bounced),
            Descriptor::Owned(tensor) => {
                Memory::of_home(self.0.arena.home(raw::buffer(tensor).place()))
            }
            Descriptor::Borrowed(array) if array.is_contiguous() => Memory::Unregistered,
            Descriptor::Borrowed(_) => Memory::Strided,
            Descriptor::Gpu(_) if source.byte_len() == 0 => Memory::Strided,
            Descriptor::Gpu(_) => Memory::Gpu,
        };
        // A user's send waits to learn the provider, which is quicker than a copy made in case.
        if memory == Memory::Registered && key.channel == Channel::User {
            self.route(key.peer, wait)?;
        }
        let len = source.byte_len();
        let capabilities = match depends_on_provider(memory, len) {
            true => self.capabilities(key.peer)?,
            false => None,
        };
        Ok(match select(memory, Target::Unknown, len, capabilities.as_ref()) {
            // Only a user's receive waits with a destination.
            Protocol::Pipelined if key.channel != Channel::User => Protocol::Bounced,
            protocol => protocol,
        })
    }

    /// Those of the provider that has connected to `peer`, if one has.
    fn capabilities(&self, peer: Rank) -> Result<Option<Capabilities>> {
        let state = self.lock()?;
        Ok(state.machine.transfers.peers.of_rank(peer).and_then(|it| it.capabilities()).copied())
    }

    fn offer_tensor(
        &self,
        key: Key<'_>,
        tensor: &Tensor,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let mut state = self.lock()?;
        if let Some(connection) = state.machine.transfers.peers.of_rank(key.peer)
            && let Some(place) = raw::buffer(tensor).place()
            && connection.capabilities().is_some()
            && !connection.is_exposed(place.region)
        {
            let provider = connection.provider();
            state.pin(provider, place.region);
        }
        self.await_room(&mut state, key, wait)?;
        state.machine.send_tensor(key, tensor, is_tracked)
    }

    /// Offers a copy, which the receiver may start on while it is being made.
    fn offer_pipelined(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let bytes = source.bytes().expect("only contiguous host memory is pipelined");
        if let Descriptor::Borrowed(array) = source {
            raw::check_bools(array.dtype(), bytes)?;
        }
        let header = Header { dtype: source.dtype(), shape: source.shape().clone() };
        let mut bounce = self.allocator(key, wait).allocate(bytes.len())?;
        let engine = &self.0.engine;
        let mut state = engine.lock();
        self.await_room(&mut state, key, wait)?;
        let pipeline = Pipeline::begin(&mut state.machine.transfers, key, header, &bounce)?;
        drop(state);
        let step = pipeline.fragment_len();
        for (index, (to, from)) in bounce.chunks_mut(step).zip(bytes.chunks(step)).enumerate() {
            if index > 0 {
                pipeline.announce(&mut engine.lock().machine.transfers, index * step);
            }
            copy_piece(to, from, bytes.len());
        }
        pipeline.finish(&mut engine.lock().machine.transfers, bounce.freeze(), is_tracked)
    }

    /// The runtime's own sends never wait for memory.
    fn allocator<'a>(&'a self, key: Key<'_>, wait: Wait<'a>) -> Backpressure<'a> {
        let is_users = key.channel == Channel::User;
        self.with_backpressure(if is_users { wait } else { Wait::within(Duration::ZERO) })
    }
}

/// A copy of any descriptor's elements, in row-major order.
pub fn copy_of(source: Descriptor<'_>, memory: &impl Allocator, wait: Wait<'_>) -> Result<Tensor> {
    match source {
        Descriptor::Owned(tensor) => {
            let bytes = raw::buffer(tensor);
            let mut buffer = memory.allocate(bytes.len())?;
            copy_piece(&mut buffer, bytes, bytes.len());
            raw::from_parts(tensor.dtype(), raw::shape(tensor).clone(), buffer.freeze())
        }
        Descriptor::Borrowed(array) => array.to_tensor(memory),
        Descriptor::Gpu(tensor) => tensor.download(memory, wait),
    }
}

//! Sending any descriptor.

use std::time::Duration;

use tensorlane_base::{Rank, Result, Wait};
use tensorlane_memory_registry::{Descriptor, GpuArray};
use tensorlane_tensor::{Allocator, DType, Tensor, raw};
use tensorlane_transport::{Capabilities, copy_piece, stage_piece};

use super::backpressure::Backpressure;
use super::gpu;
use super::handle::Endpoint;
use crate::key::{Channel, Key};
use crate::machine::lines;
use crate::progress::Locked;
use crate::protocol::select::{
    Memory, PIPELINE_FROM, Protocol, STREAM_FROM, Target, depends_on_provider, select,
};
use crate::request::RequestId;
use crate::wire::INLINE_LIMIT;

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

    /// The same for a caller's GPU array. The copy is queued on the caller's stream, and is not waited for.
    pub fn send_gpu_array(&self, key: Key<'_>, array: &GpuArray, wait: Wait<'_>) -> Result<()> {
        gpu::offer_array(self, key, (array, false), wait, false).map(drop)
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
            (None, Descriptor::Owned(tensor)) => {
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
        if lines::send_bytes(&mut state.machine, key, source.dtype(), source.shape(), bytes) {
            return Ok(());
        }
        self.post_eager(state, key, source, bytes, wait)
    }

    #[inline(never)]
    fn post_eager(
        &self,
        mut state: Locked<'_>,
        key: Key<'_>,
        source: Descriptor<'_>,
        bytes: &[u8],
        wait: Wait<'_>,
    ) -> Result<()> {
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
        if !is_tracked && lines::send_offer(&mut state.machine, key, tensor) {
            return Ok(None);
        }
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
        match (self.choose(key, source, wait)?, source) {
            (Protocol::Read, Descriptor::Gpu(tensor)) => {
                gpu::offer(self, key, tensor, wait, is_tracked)
            }
            (Protocol::Read, Descriptor::Owned(tensor)) => {
                self.offer_tensor(key, tensor, wait, is_tracked)
            }
            (Protocol::Pipelined, _) => self.offer_pipelined(key, source, wait, is_tracked),
            (Protocol::Streamed, _) => self.offer_streamed(key, source, wait, is_tracked),
            // A caller that does not wait for the receiver would not wait for the wire either.
            (Protocol::Lent, _) if !is_tracked => self.offer_lent(key, source, wait).map(|()| None),
            (Protocol::Eager, Descriptor::Borrowed(array)) => {
                let packed = &mut [0; INLINE_LIMIT][..array.byte_len()];
                array.pack_part(0, packed);
                self.send_eager(key, source, packed, wait).map(|()| None)
            }
            (Protocol::Eager, _) => {
                let copy = copy_of(source, &self.allocator(key, wait), wait)?;
                self.send_eager(key, (&copy).into(), raw::buffer(&copy), wait).map(|()| None)
            }
            _ => self.offer_bounced(key, source, wait, is_tracked),
        }
    }

    pub(super) fn offer_bounced(
        &self,
        key: Key<'_>,
        source: Descriptor<'_>,
        wait: Wait<'_>,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        let memory = self.allocator(key, wait);
        let copy = match source.bytes().filter(|it| (1..PIPELINE_FROM).contains(&it.len())) {
            Some(bytes) => {
                let mut bounce = memory.allocate(bytes.len())?;
                stage_piece(&mut bounce, bytes);
                raw::from_parts(source.dtype(), source.shape().clone(), bounce.freeze())?
            }
            None => copy_of(source, &memory, wait)?,
        };
        self.offer_tensor(key, &copy, wait, is_tracked)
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
        let len = source.byte_len();
        let is_large = depends_on_provider(memory, len) && len >= STREAM_FROM;
        if key.channel == Channel::User && memory == Memory::Registered {
            self.route(key.peer, wait)?;
        } else if key.channel == Channel::User && is_large {
            // A peer that is slow to connect is not waiting for this tensor.
            let _ = self.route(key.peer, wait.at_most(self.patience(len, copy_time(len))));
        }
        let capabilities = match depends_on_provider(memory, len) {
            true => self.capabilities(key.peer)?,
            false => None,
        };
        let is_on_host = !matches!(source, Descriptor::Gpu(_));
        let is_plain =
            key.channel == Channel::User && is_on_host && source.dtype() != DType::String;
        Ok(match select(memory, Target::Unknown, len, capabilities.as_ref()) {
            // Only a user's receive waits with a destination.
            Protocol::Pipelined | Protocol::Streamed | Protocol::Lent if !is_plain => {
                Protocol::Bounced
            }
            protocol => protocol,
        })
    }

    /// How long to wait for a receiver before leaving it a copy of `len` bytes: the `usual` time, unless there is
    /// no room for that.
    pub(super) fn patience(&self, len: usize, usual: Duration) -> Duration {
        if self.0.arena.available() < len { self.settings().peer_timeout } else { usual }
    }

    /// Those of the provider that has connected to `peer`, if one has.
    pub(super) fn capabilities(&self, peer: Rank) -> Result<Option<Capabilities>> {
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
        if !is_tracked && lines::send_offer(&mut state.machine, key, tensor) {
            return Ok(None);
        }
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

    /// The runtime's own sends never wait for memory.
    pub(super) fn allocator<'a>(&'a self, key: Key<'_>, wait: Wait<'a>) -> Backpressure<'a> {
        let is_users = key.channel == Channel::User;
        self.with_backpressure(if is_users { wait } else { Wait::within(Duration::ZERO) })
    }
}

/// About how long it takes to copy `len` bytes that are not in the cache.
pub fn copy_time(len: usize) -> Duration {
    Duration::from_nanos(len as u64 / 8)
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

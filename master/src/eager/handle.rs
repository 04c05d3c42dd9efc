//! The inputs and the results of eager calls.

use std::sync::{Arc, OnceLock};

use tensorlane_base::{Rank, Result, Wait, bail, ensure};
use tensorlane_graph::TypeCode;
use tensorlane_graph::eager::{Argument, Reach};
use tensorlane_rendezvous_rdma::{Endpoint, INLINE_LIMIT};
use tensorlane_tensor::{BufferMut, DeviceName, Tensor, raw};
use tensorlane_worker::protocol::{HandleId, MASTER};

use super::call::Call;

/// A rank's CPU or its GPU.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceId {
    pub rank: Rank,
    pub is_gpu: bool,
}

impl DeviceId {
    pub const CALLER: Self = Self { rank: MASTER, is_gpu: false };

    pub fn device(self, by_rank: &[DeviceName]) -> DeviceName {
        if self.is_gpu { by_rank[self.rank].gpu() } else { by_rank[self.rank].clone() }
    }
}

/// A reference to a value on some rank, which may not have been computed yet. That rank frees the
/// value when the last clone drops.
#[derive(Clone)]
pub struct Handle(Arc<Kind>);

enum Kind {
    /// The caller's own tensor, and its copy in registered memory if one was needed. All calls that
    /// take the tensor share that copy.
    Local(Tensor, OnceLock<Tensor>),
    Remote(RemoteResult),
    /// Values of one type, each on a different rank.
    Packed(Vec<Handle>),
}

pub struct RemoteResult {
    pub call: Call,
    pub code: TypeCode,
    pub home: DeviceId,
    /// The partition of the call that computes it.
    pub partition: usize,
    /// Its index among that partition's results.
    pub index: usize,
}

impl RemoteResult {
    pub fn id(&self) -> HandleId {
        (self.call.progress().step, self.index)
    }

    fn fetch(&self, wait: Wait<'_>) -> Result<Tensor> {
        self.call.context().fetch(self.call.progress(), self.home.rank, self.id(), wait)
    }
}

impl Drop for RemoteResult {
    fn drop(&mut self) {
        self.call.context().forget(self.home.rank, self.id());
    }
}

#[doc(hidden)]
impl From<Tensor> for Handle {
    fn from(tensor: Tensor) -> Self {
        Self(Arc::new(Kind::Local(tensor, OnceLock::new())))
    }
}

impl From<RemoteResult> for Handle {
    fn from(held: RemoteResult) -> Self {
        Self(Arc::new(Kind::Remote(held)))
    }
}

impl Handle {
    /// Packs `parts` into one handle, which on each of their devices means the part that is there.
    pub fn pack(parts: Vec<Self>) -> Result<Self> {
        ensure!(!parts.is_empty(), InvalidArgument, "there is nothing to pack");
        let code = parts[0].code();
        let mut ranks = foldhash::HashSet::default();
        for (index, part) in parts.iter().enumerate() {
            let Some(DeviceId { rank, .. }) = part.home() else {
                bail!(InvalidArgument, "part {index} is packed already");
            };
            let other = part.code();
            ensure!(
                other == code,
                InvalidArgument,
                "part 0 is {code}, but part {index} is {other}"
            );
            ensure!(ranks.insert(rank), InvalidArgument, "two parts are on rank {rank}");
        }
        Ok(Self(Arc::new(Kind::Packed(parts))))
    }

    /// The parts of a packed handle. Empty for any other.
    pub fn parts(&self) -> &[Self] {
        if let Kind::Packed(parts) = &*self.0 { parts } else { &[] }
    }

    /// The value's type.
    pub fn code(&self) -> TypeCode {
        match &*self.0 {
            Kind::Local(tensor, _) => tensor.dtype().into(),
            Kind::Remote(held) => held.code,
            Kind::Packed(parts) => parts[0].code(),
        }
    }

    /// The device that holds a call's result. `None` for a packed handle or the caller's own
    /// tensor.
    pub fn device(&self) -> Option<DeviceName> {
        self.held().map(|it| it.home.device(&it.call.context().env().devices))
    }

    /// Waits for the value's shape, without fetching its data.
    pub fn shape(&self, wait: Wait<'_>) -> Result<Vec<usize>> {
        match self.as_tensor()? {
            Ok(tensor) => Ok(tensor.shape().to_vec()),
            Err(held) => held.call.shape(held.partition, held.index, wait),
        }
    }

    /// Waits for the value, and reads it into this rank's memory.
    pub fn tensor(&self, wait: Wait<'_>) -> Result<Tensor> {
        self.as_tensor()?.cloned().or_else(|held| held.fetch(wait))
    }

    fn as_tensor(&self) -> Result<Result<&Tensor, &RemoteResult>> {
        match &*self.0 {
            Kind::Local(tensor, _) => Ok(Ok(tensor)),
            Kind::Remote(held) if !held.code.is_opaque() => Ok(Err(held)),
            Kind::Remote(held) => bail!(InvalidArgument, "this is a {}, not a tensor", held.code),
            Kind::Packed(_) => {
                bail!(InvalidArgument, "this handle is packed; use one of its parts")
            }
        }
    }

    pub(super) fn local_tensor(&self) -> Option<&Tensor> {
        if let Kind::Local(tensor, _) = &*self.0 { Some(tensor) } else { None }
    }

    /// If this is the caller's own tensor, returns it in memory that other ranks can read.
    pub(super) fn to_send(&self, endpoint: &Endpoint) -> Result<Option<&Tensor>> {
        let Kind::Local(tensor, copy) = &*self.0 else { return Ok(None) };
        let bytes = raw::buffer(tensor);
        if copy.get().is_none() && bytes.len() > INLINE_LIMIT && bytes.place().is_none() {
            let buffer = BufferMut::copy_of(endpoint, bytes)?.freeze();
            let _ = copy.set(raw::from_parts(tensor.dtype(), raw::shape(tensor).clone(), buffer)?);
        }
        Ok(Some(copy.get().unwrap_or(tensor)))
    }

    pub(super) fn held(&self) -> Option<&RemoteResult> {
        if let Kind::Remote(held) = &*self.0 { Some(held) } else { None }
    }

    pub(super) fn home(&self) -> Option<DeviceId> {
        self.held().map(|it| it.home).or(self.local_tensor().map(|_| DeviceId::CALLER))
    }

    /// The value that a call on `rank` would use: this handle, or its part on that rank.
    pub(super) fn part_for(&self, rank: Rank) -> Option<&Self> {
        let Kind::Packed(parts) = &*self.0 else { return Some(self) };
        parts.iter().find(|part| part.home().is_some_and(|it| it.rank == rank))
    }

    pub(super) fn as_argument(&self) -> Argument {
        let reach = match &*self.0 {
            Kind::Packed(_) => Reach::Packed,
            Kind::Remote(held) if held.code == TypeCode::RESOURCE => Reach::Only(held.home.rank),
            _ => Reach::Anywhere,
        };
        Argument { code: self.code(), reach }
    }
}

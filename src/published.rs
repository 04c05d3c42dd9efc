//! Reading what another rank has published.

use std::fmt;

use tensorlane_rendezvous_rdma::{Lease, PartRead, SetLease};

use crate::wait::WaitOptions;
use crate::{DType, Element, Part, Result, Tensor, TensorMut};

/// A hold on one published tensor, from [`World::open`](crate::World::open).
///
/// Every read gives the same elements, whatever is published later, and is one-sided: the owner is
/// not told. Reads fail once the owner has left the job.
pub struct Published {
    pub(crate) lease: Lease,
    pub(crate) wait_options: WaitOptions,
}

impl Published {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.lease.dtype()
    }

    /// The dimensions.
    pub fn shape(&self) -> &[usize] {
        self.lease.shape()
    }

    /// Reads the tensor into this rank's registered memory.
    pub fn read(&self) -> Result<Tensor> {
        self.lease.read(self.wait_options.start())
    }

    /// Reads the tensor into one of the same dtype and shape. After an error the elements of
    /// `into` are unspecified.
    #[inline]
    pub fn read_into<T: Element>(&self, into: &mut TensorMut<T>) -> Result<()> {
        self.lease.read_into(into, self.wait_options.start())
    }
}

impl fmt::Debug for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Published({}{:?})", self.dtype(), self.shape())
    }
}

/// A hold on one version of a published set, from [`World::open_set`](crate::World::open_set).
///
/// Every read is of that version, whatever is published later, and is one-sided: the owner is not
/// told. The owner keeps the version until this drops. Reads fail once it has left the job.
pub struct PublishedSet {
    pub(crate) set: SetLease,
    pub(crate) wait_options: WaitOptions,
}

impl PublishedSet {
    /// Which version it is.
    pub fn version(&self) -> u64 {
        self.set.version
    }

    /// The same set, whose reads share their work with other readers that call this.
    ///
    /// Those that read the same parts in one call form a chain, and each passes the bytes on as they come. So a
    /// publisher's link carries them once. It costs a copy in registered memory, which is served until the
    /// set drops. Readers trust each other's bytes, and one that goes costs the others nothing.
    #[must_use]
    pub fn relaying(mut self) -> Self {
        self.set.start_relaying();
        self
    }

    /// Each tensor's name, dtype and shape, in the order in which they were published. A sharded tensor has
    /// the shape of the whole.
    pub fn list(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.set.tensors().iter().map(|it| (it.name(), it.dtype(), &it.shape()[..]))
    }

    /// Reads every tensor into this rank's registered memory, in the order of [`list`](Self::list).
    pub fn read_all(&self) -> Result<Vec<Tensor>> {
        self.read(self.list().map(|it| (it.0, Part::all())))
    }

    /// Reads parts of tensors into this rank's registered memory. Their reads overlap.
    pub fn read<'a>(
        &self,
        parts: impl IntoIterator<Item = (&'a str, Part)>,
    ) -> Result<Vec<Tensor>> {
        let reads = parts.into_iter().map(|(name, part)| PartRead { name, part, into: None });
        self.set.read(reads.collect(), self.wait_options.start())
    }

    /// Reads parts of tensors into the caller's own, which must have their dtype and shapes.
    ///
    /// If any does not fit, nothing is read. After another error the destinations' elements are
    /// unspecified: one in which a read may still land gets a new buffer, or none if there is no memory.
    pub fn read_into<'a, T: Element>(
        &self,
        parts: impl IntoIterator<Item = (&'a str, Part, &'a mut TensorMut<T>)>,
    ) -> Result<()> {
        let read = |(name, part, into): (_, _, &'a mut TensorMut<T>)| PartRead {
            name,
            part,
            into: Some(into.into()),
        };
        self.set.read(parts.into_iter().map(read).collect(), self.wait_options.start()).map(drop)
    }
}

impl fmt::Debug for PublishedSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishedSet")
            .field("version", &self.version())
            .field("tensors", &self.list().len())
            .finish()
    }
}

//! Tensors in transit, whose bytes are not yet known to be valid elements.

use std::fmt;

use tensorlane_base::{Error, Rank, Result, ensure};
use tensorlane_tensor::{Buffer, BufferMut, DType, Fields, Shape, Tensor, raw};
use tensorlane_transport::Span;

/// Names an offer to the rank that made it.
pub type OfferId = u32;

/// One connection's peer. A rank is only a name: once its peer has been removed, an id that is still
/// held somewhere finds nothing, even if another process has taken that rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId {
    pub rank: Rank,
    pub generation: u32,
}

/// Which kind of memory an offer is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Host,
    Gpu,
    /// A GPU's, which kernels were still writing when it was offered.
    GpuUnfinished,
}

/// Bytes that their owner keeps unchanged until the reader releases or declines them.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub id: OfferId,
    pub span: Span,
    pub location: Location,
}

impl Offer {
    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.location != Location::Host
    }
}

/// Tells one streamed tensor from the others that its sender's process has sent.
pub type StreamId = u64;

/// Some of a tensor that is being streamed, from byte `start`.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub stream: StreamId,
    pub start: usize,
    pub offer: Offer,
}

/// A peer's offer that a receive has matched.
#[derive(Clone, Copy, Debug)]
pub struct RemoteOffer {
    pub owner: PeerId,
    pub offer: Offer,
}

/// As much of a [`RemoteOffer`] as it takes to release it.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub owner: PeerId,
    pub id: OfferId,
    pub len: usize,
}

impl From<RemoteOffer> for Release {
    #[inline]
    fn from(RemoteOffer { owner, offer }: RemoteOffer) -> Self {
        Self { owner, id: offer.id, len: offer.span.len }
    }
}

/// A dtype and a shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub dtype: DType,
    pub shape: Shape,
}

impl Header {
    /// That of a vector of `len` bytes.
    pub fn of_bytes(len: usize) -> Result<Self> {
        Ok(Self { dtype: DType::U8, shape: Shape::new(&[len])? })
    }

    /// Fails unless a destination with this header can hold `tensor`.
    #[inline]
    pub fn check_fit(&self, tensor: &Self) -> Result<()> {
        if self == tensor { Ok(()) } else { self.check_unequal_fit(tensor) }
    }

    /// Records fit if one end has not described their fields.
    #[cold]
    fn check_unequal_fit(&self, tensor: &Self) -> Result<()> {
        Fields::check_fit(tensor.shape.fields(), self.shape.fields())?;
        let fits = self.dtype == tensor.dtype && *self.shape == *tensor.shape;
        ensure!(fits, InvalidArgument, "it is {tensor}, but the destination is {self}");
        Ok(())
    }

    /// Fails unless the start of a destination with this header can hold `tensor`, and gives its bytes.
    pub fn check_start_fit(&self, tensor: &Self) -> Result<usize> {
        Fields::check_fit(tensor.shape.fields(), self.shape.fields())?;
        let is_alike = self.dtype == tensor.dtype
            && (self.dtype != DType::Record || self.shape.last() == tensor.shape.last());
        ensure!(is_alike, InvalidArgument, "it is {tensor}, but the destination is {self}");
        ensure!(
            tensor.shape.elements() <= self.shape.elements(),
            InvalidArgument,
            "it is {tensor}, which is more than the destination of {self} holds"
        );
        tensor.shape.bytes(tensor.dtype)
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

/// What came under a key.
pub enum Item<'a> {
    Tensor(Header, Body<'a>),
    Error(Error),
    /// What the request with this id had matched when it was given up. It never comes off the wire.
    GivenBack(usize),
}

/// Where an item's bytes are.
pub enum Body<'a> {
    /// In the message being handled.
    Inline(&'a [u8]),
    Here(Buffer),
    /// In the sender's memory, until we release them.
    Offered(Offer),
}

impl Body<'_> {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Here(buffer) => buffer.len(),
            Self::Offered(offer) => offer.span.len,
        }
    }
}

/// Bytes and what they are said to be.
#[derive(Clone)]
pub struct Parcel {
    pub header: Header,
    pub buffer: Buffer,
}

impl Parcel {
    /// Checks the bytes against the header.
    #[inline]
    pub fn into_tensor(self) -> Result<Tensor> {
        raw::from_parts(self.header.dtype, self.header.shape, self.buffer)
    }
}

#[doc(hidden)]
impl From<Tensor> for Parcel {
    fn from(tensor: Tensor) -> Self {
        let (dtype, shape, buffer) = raw::into_parts(tensor);
        Self { header: Header { dtype, shape }, buffer }
    }
}

/// A caller's memory, which a request has while a receive writes to it.
pub struct Destination {
    pub header: Header,
    pub buffer: BufferMut,
    /// Whether the caller needs this very memory filled. Otherwise another buffer may take its place.
    pub is_borrowed: bool,
}

impl Destination {
    #[inline]
    pub fn owned(header: Header, buffer: BufferMut) -> Self {
        Self { header, buffer, is_borrowed: false }
    }
}

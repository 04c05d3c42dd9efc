//! Tensors in transit, whose bytes are not yet known to be valid elements.

use std::fmt;

use tensorlane_base::{Error, Result};
use tensorlane_tensor::{Buffer, BufferMut, DType, Shape, Tensor, raw};
use tensorlane_transport::Span;

/// Names an offer to the rank that made it.
pub type OfferId = u32;

/// A dtype and a shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub dtype: DType,
    pub shape: Shape,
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
    Offered(OfferId, Span),
}

impl Body<'_> {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Here(buffer) => buffer.len(),
            Self::Offered(_, span) => span.len,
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

/// A caller's tensor, taken apart while a receive writes to it.
pub struct Destination {
    pub header: Header,
    pub buffer: BufferMut,
}

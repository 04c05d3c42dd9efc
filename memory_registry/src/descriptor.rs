//! One descriptor for every kind of memory, in a form to read and a form to write.

use std::fmt;

use tensorlane_base::Result;
use tensorlane_gpu::GpuTensor;
use tensorlane_tensor::{
    BufferMut, DType, Element, Fields, Shape, SharedBytes, Tensor, TensorMut, raw,
};

use crate::host_array::{HostArray, HostArrayMut};

/// The input of an operation.
#[derive(Clone, Copy)]
pub enum Descriptor<'a> {
    /// Counted host memory, usually a block of an arena. An operation may keep it past the call.
    Owned(&'a Tensor),
    /// A caller's host memory, which is read only during the call.
    Borrowed(&'a HostArray<'a>),
    /// GPU memory, which is ready once the kernels that are in its stream at the call have finished.
    Gpu(&'a GpuTensor),
}

/// The destination of an operation.
pub enum DescriptorMut<'a> {
    /// A tensor that owns its buffer. It may be given another, so that the call need not wait for a
    /// read that it has given up.
    Owned(&'a mut dyn OwnedTensor),
    /// A caller's host memory, which is written only during the call.
    Borrowed(HostArrayMut<'a>),
    /// GPU memory. Whatever else holds it must expect the write.
    Gpu(&'a GpuTensor),
}

/// A [`TensorMut`] of any element type. The methods are those of [`raw`].
#[allow(missing_docs)]
pub trait OwnedTensor: Send {
    fn dtype(&self) -> DType;
    fn dims(&self) -> &[usize];
    fn overwrite(&mut self, bytes: SharedBytes<'_>) -> bool;
    fn take(&mut self) -> (Shape, BufferMut);
    fn restore(&mut self, shape: Shape, buffer: BufferMut) -> Result<()>;
}

impl<T: Element> OwnedTensor for TensorMut<T> {
    #[inline(always)]
    fn dtype(&self) -> DType {
        T::DTYPE
    }

    #[inline(always)]
    fn dims(&self) -> &[usize] {
        self.shape()
    }

    #[inline(always)]
    fn overwrite(&mut self, bytes: SharedBytes<'_>) -> bool {
        raw::overwrite(self, bytes)
    }

    #[inline]
    fn take(&mut self) -> (Shape, BufferMut) {
        raw::take(self)
    }

    #[inline]
    fn restore(&mut self, shape: Shape, buffer: BufferMut) -> Result<()> {
        raw::restore(self, shape, buffer)
    }
}

impl<'a> Descriptor<'a> {
    /// The type of the elements.
    #[inline(always)]
    pub fn dtype(self) -> DType {
        match self {
            Self::Owned(tensor) => tensor.dtype(),
            Self::Borrowed(array) => array.dtype(),
            Self::Gpu(tensor) => tensor.dtype(),
        }
    }

    /// The dimensions.
    #[inline(always)]
    pub fn shape(self) -> &'a Shape {
        match self {
            Self::Owned(tensor) => raw::shape(tensor),
            Self::Borrowed(array) => array.shape(),
            Self::Gpu(tensor) => tensor.shape(),
        }
    }

    /// The size of the elements together.
    #[inline(always)]
    pub fn byte_len(self) -> usize {
        match self {
            Self::Owned(tensor) => raw::buffer(tensor).len(),
            Self::Borrowed(array) => array.byte_len(),
            Self::Gpu(tensor) => tensor.buffer().len(),
        }
    }

    /// The bytes, if they are contiguous and on the host.
    #[inline(always)]
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::Owned(tensor) => Some(raw::buffer(tensor)),
            Self::Borrowed(array) => array.bytes(),
            Self::Gpu(_) => None,
        }
    }
}

impl DescriptorMut<'_> {
    /// The type of the elements.
    #[inline(always)]
    pub fn dtype(&self) -> DType {
        match self {
            Self::Owned(tensor) => tensor.dtype(),
            Self::Borrowed(array) => array.dtype(),
            Self::Gpu(tensor) => tensor.dtype(),
        }
    }

    /// The dimensions.
    #[inline(always)]
    pub fn dims(&self) -> &[usize] {
        match self {
            Self::Owned(tensor) => tensor.dims(),
            Self::Borrowed(array) => array.shape(),
            Self::Gpu(tensor) => tensor.shape(),
        }
    }

    /// Those of its records, if it describes them.
    #[inline]
    pub fn fields(&self) -> Option<&Fields> {
        if let Self::Borrowed(array) = self { array.shape().fields() } else { None }
    }

    /// Copies `bytes` over the elements, if they are that many valid ones and the memory is on the
    /// host. Says whether it did.
    #[inline(always)]
    pub fn overwrite(&mut self, bytes: SharedBytes<'_>) -> bool {
        match self {
            Self::Owned(tensor) => tensor.overwrite(bytes),
            Self::Borrowed(array) if array.byte_len() == bytes.len() => {
                array.overwrite(bytes);
                array.check_elements().is_ok()
            }
            Self::Borrowed(_) | Self::Gpu(_) => false,
        }
    }
}

impl<'a> From<&'a Tensor> for Descriptor<'a> {
    #[inline(always)]
    fn from(tensor: &'a Tensor) -> Self {
        Self::Owned(tensor)
    }
}

impl<'a> From<&'a HostArray<'a>> for Descriptor<'a> {
    #[inline(always)]
    fn from(array: &'a HostArray<'a>) -> Self {
        Self::Borrowed(array)
    }
}

impl<'a> From<&'a GpuTensor> for Descriptor<'a> {
    #[inline(always)]
    fn from(tensor: &'a GpuTensor) -> Self {
        Self::Gpu(tensor)
    }
}

impl<'a, T: Element> From<&'a mut TensorMut<T>> for DescriptorMut<'a> {
    #[inline(always)]
    fn from(tensor: &'a mut TensorMut<T>) -> Self {
        Self::Owned(tensor)
    }
}

impl<'a> From<HostArrayMut<'a>> for DescriptorMut<'a> {
    #[inline(always)]
    fn from(array: HostArrayMut<'a>) -> Self {
        Self::Borrowed(array)
    }
}

/// The dtype and shape, as in `float32[2, 3]`.
impl fmt::Display for Descriptor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype(), self.shape())
    }
}

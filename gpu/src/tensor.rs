//! A tensor in a GPU's memory.

use std::fmt;

use tensorlane_base::{Result, Wait, ensure};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use crate::{GpuAllocator, GpuBuffer};

/// An array of numbers or bools in a GPU's memory, in row-major order. Clones share it.
#[derive(Clone)]
pub struct GpuTensor {
    dtype: DType,
    shape: Shape,
    buffer: GpuBuffer,
}

fn bytes(dtype: DType, shape: &Shape) -> Result<usize> {
    ensure!(dtype != DType::String, InvalidArgument, "a GPU cannot hold strings");
    shape.bytes(dtype)
}

impl GpuTensor {
    /// A tensor of unspecified elements, in the buffer that `allocate` gives for their size.
    pub fn new(
        dtype: DType,
        dims: &[usize],
        allocate: impl FnOnce(usize) -> Result<GpuBuffer>,
    ) -> Result<Self> {
        let shape = Shape::new(dims)?;
        let buffer = allocate(bytes(dtype, &shape)?)?;
        Self::of_parts(dtype, shape, buffer)
    }

    /// A tensor of unspecified elements, for kernels to write.
    pub fn scratch(memory: &dyn GpuAllocator, dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::new(dtype, dims, |len| memory.allocate(len))
    }

    /// A tensor in `buffer`, which must have its size.
    pub fn of_parts(dtype: DType, shape: Shape, buffer: GpuBuffer) -> Result<Self> {
        let fits = buffer.len() == bytes(dtype, &shape)?;
        ensure!(fits, Internal, "{dtype}{shape} is given {} bytes", buffer.len());
        Ok(Self { dtype, shape, buffer })
    }

    /// A copy of `tensor`.
    pub fn upload(memory: &dyn GpuAllocator, tensor: &Tensor) -> Result<Self> {
        let copy = Self::new(tensor.dtype(), tensor.shape(), |len| memory.allocate_idle(len))?;
        copy.buffer.write(raw::buffer(tensor)).map(|()| copy)
    }

    /// A copy on the host, once the kernels that have been launched have finished.
    pub fn download(&self, memory: &dyn Allocator, wait: Wait<'_>) -> Result<Tensor> {
        let mut copy = BufferMut::new(memory, self.buffer.len())?;
        self.buffer.gpu().finish(wait)?;
        self.buffer.read(&mut copy)?;
        raw::from_parts(self.dtype, self.shape.clone(), copy.freeze())
    }

    /// Copies the elements to new memory if the buffer is shared.
    pub fn unshare(&mut self, memory: &dyn GpuAllocator) -> Result<()> {
        if !self.buffer.is_unique() {
            let copy = memory.allocate(self.buffer.len())?;
            copy.enqueue_copy_from(&self.buffer)?;
            self.buffer = copy;
        }
        Ok(())
    }

    /// Replaces a shared buffer with a new one of unspecified elements. If allocation fails, the
    /// tensor is left empty.
    pub fn detach(&mut self, memory: &dyn GpuAllocator) -> Result<()> {
        if !self.buffer.is_unique() {
            let empty = Self::new(self.dtype, &[0], |_| self.buffer.slice(0..0))?;
            let old = std::mem::replace(self, empty);
            *self = Self::scratch(memory, old.dtype, &old.shape)?;
        }
        Ok(())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The elements' bytes.
    pub fn buffer(&self) -> &GpuBuffer {
        &self.buffer
    }

    /// The same elements under another shape.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        let shape = Shape::new(dims)?;
        let fits = shape.elements() == self.shape.elements();
        ensure!(fits, InvalidArgument, "{self:?} cannot take the shape {shape}");
        Ok(Self { shape, ..self.clone() })
    }
}

/// The dtype and shape, as for a host tensor.
impl fmt::Debug for GpuTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

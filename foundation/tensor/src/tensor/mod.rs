//! The frozen and the writable tensor.
//!
//! Both keep one invariant, set up by [`check`]: the buffer is aligned for the dtype and holds
//! exactly the shape's number of valid elements.
#![allow(unsafe_code)]

mod construct;
pub mod raw;

use std::marker::PhantomData;
use std::{fmt, slice};

use tensorlane_base::{Result, ensure};

use crate::{Allocator, Buffer, BufferMut, DType, Element, Fields, Shape, strings};

/// A frozen array of any dtype, in row-major order. Clones share the elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    buffer: Buffer,
}

impl Tensor {
    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, outermost first; none for a scalar.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// In a tensor of records, its maker's description of their fields. NumPy's is JSON.
    pub fn fields(&self) -> Option<&str> {
        self.shape.fields().map(Fields::as_str)
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.elements()
    }

    /// Whether some dimension is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements. Fails if they are not of type `T`.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DTYPE)?;
        let len = self.buffer.len() / size_of::<T>();
        // SAFETY: by the module's invariant the buffer holds `len` valid, aligned `T`s.
        Ok(unsafe { slice::from_raw_parts(self.buffer.as_ptr().cast(), len) })
    }

    /// The elements' little-endian bytes. Fails for a string tensor.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.shape.bytes(self.dtype).map(|_| &*self.buffer)
    }

    /// The elements of a string tensor. Fails for any other.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &[u8]> + Clone> {
        self.expect(DType::String)?;
        Ok(strings::unpack(&self.buffer, self.len()))
    }

    /// The same elements under another shape, with no copy.
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape_for(shape.as_ref(), self.len())?;
        let fields = self.shape.fields().filter(|_| shape.last() == self.shape.last());
        Ok(Self { shape: shape.with_fields(fields), ..self })
    }

    /// Makes the tensor writable again. There is no copy, unless a forked child can still read it.
    ///
    /// Returns the tensor unchanged if its elements are not of type `T`, if it is a view, or if
    /// anything else holds it: a clone, or a send that its receiver has not finished with.
    #[inline]
    pub fn thaw<T: Element>(self) -> Result<TensorMut<T>, Self> {
        if self.dtype != T::DTYPE {
            return Err(self);
        }
        let Self { dtype, shape, buffer } = self;
        match buffer.thaw() {
            Ok(buffer) => Ok(TensorMut { shape, buffer, element: PhantomData }),
            Err(buffer) => Err(Self { dtype, shape, buffer }),
        }
    }

    #[inline]
    fn expect(&self, dtype: DType) -> Result<()> {
        ensure!(self.dtype == dtype, InvalidArgument, "expected {dtype}, but got {self:?}");
        Ok(())
    }
}

/// Tensors are equal if their dtypes, shapes and bits are: a NaN equals itself, and 0 is not -0.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && *self.buffer == *other.buffer
    }
}

impl Eq for Tensor {}

/// The dtype and shape, as in `float32[2, 3]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

/// A writable array of `T`, in row-major order. [`freeze`](Self::freeze) it to send it.
pub struct TensorMut<T> {
    shape: Shape,
    buffer: BufferMut,
    element: PhantomData<T>,
}

impl<T: Element> TensorMut<T> {
    /// The dimensions, outermost first; none for a scalar.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        let len = self.buffer.len() / size_of::<T>();
        // SAFETY: by the module's invariant the buffer holds `len` valid, aligned `T`s.
        unsafe { slice::from_raw_parts(self.buffer.as_ptr().cast(), len) }
    }

    /// The elements, to write to.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        let len = self.buffer.len() / size_of::<T>();
        // SAFETY: as in `as_slice`; and a `T` has no padding, so the bytes stay initialised.
        unsafe { slice::from_raw_parts_mut(self.buffer.as_mut_ptr().cast(), len) }
    }

    /// Gives up writing, so that the tensor can be shared and sent. Nothing is copied.
    #[inline]
    pub fn freeze(self) -> Tensor {
        Tensor { dtype: T::DTYPE, shape: self.shape, buffer: self.buffer.freeze() }
    }
}

impl<T: Element> fmt::Debug for TensorMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", T::DTYPE, self.shape)
    }
}

fn shape_for(dims: &[usize], elements: usize) -> Result<Shape> {
    let shape = Shape::new(dims)?;
    let fits = shape.elements() == elements;
    ensure!(fits, InvalidArgument, "{elements} elements do not make the shape {shape}");
    Ok(shape)
}

fn are_bools(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) <= 1
}

#[inline]
fn check(dtype: DType, shape: &Shape, bytes: &[u8]) -> Result<()> {
    let aligned = bytes.as_ptr().addr() & (dtype.align() - 1) == 0;
    ensure!(aligned, InvalidArgument, "the bytes of a {dtype} tensor are not aligned");
    if dtype == DType::String {
        return strings::check(bytes, shape.elements());
    }
    let want = shape.bytes(dtype)?;
    let got = bytes.len();
    ensure!(want == got, InvalidArgument, "{dtype}{shape} takes {want} bytes, but has {got}");
    let valid = dtype != DType::Bool || are_bools(bytes);
    ensure!(valid, InvalidArgument, "a bool tensor holds a byte that is neither 0 nor 1");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Heap;

    fn from_bytes(dtype: DType, dims: &[usize], bytes: &[u8]) -> Result<Tensor> {
        raw::from_parts(dtype, Shape::new(dims)?, BufferMut::copy_of(&Heap, bytes)?.freeze())
    }

    #[test]
    fn elements_come_back_only_as_their_own_type() {
        let tensor = Tensor::from_slice([2, 2], &[1.0f32, 2.0, 3.0, 4.0]).unwrap();
        assert_eq!(tensor.as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0]);
        let message = tensor.as_slice::<i32>().unwrap_err().to_string();
        assert_eq!(message, "expected int32, but got float32[2, 2]");
        assert!(tensor.clone().thaw::<u32>().is_err() && tensor.strings().is_err());
        assert!(tensor.clone().reshape([3]).is_err());
        assert_eq!(tensor.reshape([4, 1]).unwrap().shape(), [4, 1]);
    }

    #[test]
    fn strings_keep_every_byte() {
        let strings: [&[u8]; 4] = [b"", b"a\0b", &[0xff; 300], b""];
        let tensor = Tensor::from_strings([2, 2], &strings).unwrap();
        assert!(tensor.strings().unwrap().eq(strings) && tensor.as_bytes().is_err());
        assert_eq!(Tensor::from_strings([3, 0], &[""; 0]).unwrap().strings().unwrap().len(), 0);
    }

    #[test]
    fn bytes_that_are_not_valid_elements_are_refused() {
        assert!(from_bytes(DType::Bool, &[2], &[1, 0]).is_ok());
        assert!(from_bytes(DType::Bool, &[2], &[1, 2]).is_err());
        assert!(from_bytes(DType::F32, &[2], &[0; 7]).is_err());
        assert!(from_bytes(DType::String, &[1 << 62], &[0; 8]).is_err());
        let ends = |ends: [u64; 2]| [bytemuck::bytes_of(&ends), b"ab"].concat();
        assert!(from_bytes(DType::String, &[2], &ends([1, 2])).is_ok());
        assert!(from_bytes(DType::String, &[2], &ends([3, 2])).is_err());
        assert!(from_bytes(DType::String, &[2], &ends([1, 3])).is_err());
        let odd = Heap.allocate(101).unwrap().freeze().slice(1..101).unwrap();
        assert!(raw::from_parts(DType::F32, Shape::new(&[25]).unwrap(), odd).is_err());
    }

    #[test]
    fn a_destination_never_keeps_an_invalid_bool() {
        let mut flags = raw::scratch::<bool>(&Heap, &[40]).unwrap();
        let (shape, mut buffer) = raw::take(&mut flags);
        buffer.fill(2);
        assert!(raw::restore(&mut flags, shape, buffer).is_err());
        assert_eq!(flags.as_slice(), [false; 40]);
        assert!(raw::overwrite(&mut flags, &[1; 40]) && !raw::overwrite(&mut flags, &[2; 40]));
        assert_eq!(flags.as_slice(), [false; 40]);
    }
}

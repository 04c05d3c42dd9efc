//! Building tensors in a chosen allocator and taking them apart. Not public API.

use super::*;
use crate::SharedBytes;

/// A tensor of these bytes, after checking that they fit the dtype and shape.
#[inline]
pub fn from_parts(dtype: DType, shape: Shape, buffer: Buffer) -> Result<Tensor> {
    check(dtype, &shape, &buffer)?;
    Ok(Tensor { dtype, shape, buffer })
}

/// Fails if `bytes` are said to be bools and are not. Any bytes are valid numbers.
#[inline]
pub fn check_bools(dtype: DType, bytes: &[u8]) -> Result<()> {
    if dtype == DType::Bool { check(dtype, &Shape::vector(bytes.len()), bytes) } else { Ok(()) }
}

/// The inverse of [`from_parts`].
#[inline]
pub fn into_parts(tensor: Tensor) -> (DType, Shape, Buffer) {
    (tensor.dtype, tensor.shape, tensor.buffer)
}

/// A tensor's bytes, whatever its dtype.
#[inline]
pub fn buffer(tensor: &Tensor) -> &Buffer {
    &tensor.buffer
}

/// A tensor's checked shape.
#[inline]
pub fn shape(tensor: &Tensor) -> &Shape {
    &tensor.shape
}

/// A tensor whose elements are valid but unspecified, for a caller who will write them all.
#[inline]
pub fn scratch<T: Element>(allocator: &dyn Allocator, dims: &[usize]) -> Result<TensorMut<T>> {
    let shape = Shape::new(dims)?;
    let buffer = BufferMut::new(allocator, shape.bytes(T::DTYPE)?)?;
    scratch_in(shape, buffer)
}

/// As [`scratch`], in a buffer of the right length that the caller brings.
#[inline]
pub fn scratch_in<T: Element>(shape: Shape, mut buffer: BufferMut) -> Result<TensorMut<T>> {
    if T::DTYPE == DType::Bool {
        buffer.fill(0);
    }
    in_place(shape, buffer)
}

/// A tensor of the elements that `buffer` holds.
#[inline]
pub fn in_place<T: Element>(shape: Shape, buffer: BufferMut) -> Result<TensorMut<T>> {
    check(T::DTYPE, &shape, &buffer)?;
    Ok(TensorMut { shape, buffer, element: PhantomData })
}

/// A copy of `values`.
pub fn from_slice<T: Element>(
    allocator: &dyn Allocator,
    dims: &[usize],
    values: &[T],
) -> Result<Tensor> {
    let shape = shape_for(dims, values.len())?;
    let buffer = BufferMut::copy_of(allocator, bytemuck::cast_slice(values))?;
    from_parts(T::DTYPE, shape, buffer.freeze())
}

/// A copy of `strings`.
pub fn from_strings(
    allocator: &dyn Allocator,
    dims: &[usize],
    strings: &[impl AsRef<[u8]>],
) -> Result<Tensor> {
    let shape = shape_for(dims, strings.len())?;
    from_parts(DType::String, shape, strings::pack(allocator, strings)?)
}

/// `tensor` itself or, if its bytes are borrowed, a copy that can be kept.
#[inline]
pub fn to_owned(allocator: &dyn Allocator, tensor: Tensor) -> Result<Tensor> {
    if !tensor.buffer.is_lent() {
        return Ok(tensor);
    }
    let copy = BufferMut::copy_of(allocator, &tensor.buffer)?;
    from_parts(tensor.dtype, tensor.shape, copy.freeze())
}

/// See [`Buffer::copied_on_fork`].
pub fn copied_on_fork(tensor: Tensor) -> Tensor {
    Tensor { buffer: tensor.buffer.copied_on_fork(), ..tensor }
}

/// Copies `bytes` over the elements. Returns false if the length differs or they are not valid
/// elements.
#[inline]
pub fn overwrite<'a, T: Element>(
    tensor: &mut TensorMut<T>,
    bytes: impl Into<SharedBytes<'a>>,
) -> bool {
    let bytes = bytes.into();
    let fits = tensor.buffer.len() == bytes.len() && tensor.buffer.leave_to_children();
    if fits {
        bytes.copy_to(&mut tensor.buffer);
    }
    // The copy is what is checked, since `bytes` may be in another process's memory.
    let valid = T::DTYPE != DType::Bool || are_bools(&tensor.buffer);
    if !valid {
        tensor.buffer.fill(0);
    }
    fits && valid
}

/// Takes the shape and the buffer out of `tensor`, which is left empty. If a forked child can read
/// the buffer it is copied first, memory permitting.
#[inline]
pub fn take<T: Element>(tensor: &mut TensorMut<T>) -> (Shape, BufferMut) {
    tensor.buffer.leave_to_children();
    (std::mem::replace(&mut tensor.shape, Shape::vector(0)), std::mem::take(&mut tensor.buffer))
}

/// The inverse of [`take`]. If the bytes are no longer valid elements, they become zeros and
/// the call fails.
#[inline]
pub fn restore<T: Element>(
    tensor: &mut TensorMut<T>,
    shape: Shape,
    buffer: BufferMut,
) -> Result<()> {
    let checked = check(T::DTYPE, &shape, &buffer);
    *tensor = match checked {
        Ok(()) => TensorMut { shape, buffer, element: PhantomData },
        Err(_) => scratch_in(shape, buffer)?,
    };
    checked
}

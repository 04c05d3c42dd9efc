//! A caller's own host memory, contiguous or strided, borrowed for a call.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::{fmt, ptr, slice};

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::{
    Allocator, Buffer, BufferMut, DType, Element, Fields, Shape, SharedBytes, Tensor, copy_bytes,
    raw,
};
use tensorlane_transport::copy_piece;

use crate::arena::Arena;
use crate::exported::Share;
use crate::gaps::{self, Gaps};
use crate::loan::Loan;

/// So many bytes of a strided array pass through the stack at a time.
const BLOCK: usize = 4096;

/// Where an array's elements are, as another language describes that.
pub struct Layout<'a> {
    /// The address of the element whose indexes are all 0.
    pub first: *mut u8,
    /// Never a string.
    pub dtype: DType,
    /// The dimensions, outermost first.
    pub dims: &'a [isize],
    /// In units of `unit` bytes. With none, the array is in row-major order.
    pub strides: Option<&'a [isize]>,
    /// See `strides`.
    pub unit: usize,
    /// Whether the elements may be written.
    pub is_writable: bool,
}

/// An array in memory that the caller keeps for `'a`.
pub struct HostArray<'a> {
    dtype: DType,
    shape: Shape,
    /// The bytes of its elements.
    len: usize,
    first: *mut u8,
    gaps: Option<Gaps>,
    is_writable: bool,
    borrow: PhantomData<&'a [u8]>,
}

/// A [`HostArray`] to write to. Its bools are valid again when this drops, whatever has been written.
pub struct HostArrayMut<'a>(&'a HostArray<'a>);

// SAFETY: it stands for a reference to plain numbers, and writing needs a mutable borrow of it.
unsafe impl Send for HostArray<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostArray<'_> {}

impl<'a> HostArray<'a> {
    /// The elements of a slice, under a shape that has as many.
    #[inline(always)]
    pub fn of_slice<T: Element>(dims: &[usize], values: &'a [T]) -> Result<Self> {
        Self::contiguous(dims, values.as_ptr().cast_mut(), values.len(), false)
    }

    /// The same, to be [written](Self::as_mut) too.
    #[inline(always)]
    pub fn of_mut_slice<T: Element>(dims: &[usize], values: &'a mut [T]) -> Result<Self> {
        Self::contiguous(dims, values.as_mut_ptr(), values.len(), true)
    }

    #[inline(always)]
    fn contiguous<T: Element>(
        dims: &[usize],
        first: *mut T,
        count: usize,
        is_writable: bool,
    ) -> Result<Self> {
        let shape = Shape::new(dims)?;
        let fits = shape.elements() == count;
        ensure!(fits, InvalidArgument, "{count} elements do not make the shape {shape}");
        Ok(Self {
            dtype: T::DTYPE,
            shape,
            len: count * size_of::<T>(),
            first: first.cast(),
            gaps: None,
            is_writable,
            borrow: PhantomData,
        })
    }

    /// Another language's array.
    ///
    /// # Safety
    ///
    /// Every element that `layout` describes must stay readable for `'a`, and writable if it says so.
    /// Nothing else may use an element while a call may write to it, or write to one that a call reads.
    #[inline]
    pub unsafe fn of_layout(layout: Layout<'_>) -> Result<Self> {
        let Layout { first, dtype, dims, strides, unit, is_writable } = layout;
        let shape = Shape::from_fn(dims.len(), |axis| dims[axis] as usize)?;
        let len = shape.bytes(dtype)?;
        let gaps = match strides {
            Some(strides) if len > 0 => Gaps::of(dtype, dims, strides, unit)?,
            _ => None,
        };
        let first = if len == 0 { ptr::dangling_mut::<u64>().cast() } else { first };
        Ok(Self { dtype, shape, len, first, gaps, is_writable, borrow: PhantomData })
    }

    /// The same for a writable, contiguous vector, or with no `count` a scalar. It needs no checks, and so can be
    /// made in the place where it is used.
    ///
    /// # Safety
    ///
    /// As for [`of_layout`](Self::of_layout).
    #[inline(always)]
    pub unsafe fn of_vector(first: NonNull<u8>, dtype: DType, count: Option<NonZeroU32>) -> Self {
        let count = count.map(NonZeroU32::get);
        Self {
            dtype,
            shape: Shape::of_vector(count),
            len: count.unwrap_or(1) as usize * dtype.size().unwrap_or(0),
            first: first.as_ptr(),
            gaps: None,
            is_writable: true,
            borrow: PhantomData,
        }
    }

    /// The same array, of records with these fields.
    #[must_use]
    pub fn with_fields(self, fields: Option<&Fields>) -> Self {
        Self { shape: self.shape.with_fields(fields), ..self }
    }

    /// A second description of the same elements, for a transfer that outlasts the call.
    ///
    /// # Safety
    ///
    /// As for [`of_layout`](Self::of_layout), for as long as the result lives.
    pub unsafe fn alias(&self) -> HostArray<'static> {
        let Self { dtype, len, first, is_writable, .. } = *self;
        let shape = self.shape.clone();
        let gaps = self.gaps.clone();
        HostArray { dtype, shape, len, first, gaps, is_writable, borrow: PhantomData }
    }

    /// The array as a destination, or why it cannot be one.
    #[inline]
    pub fn as_mut(&mut self) -> Result<HostArrayMut<'_>> {
        self.check_destination().map(|()| HostArrayMut(self))
    }

    /// Fails as [`as_mut`](Self::as_mut) would.
    #[inline]
    pub fn check_destination(&self) -> Result<()> {
        gaps::check_destination(self.is_writable, self.gaps.as_ref())
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The size of its elements together.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len
    }

    /// Whether the elements are contiguous and aligned.
    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        let alignment = self.dtype.size().unwrap_or(1).min(8);
        self.gaps.is_none() && self.first.addr() & (alignment - 1) == 0
    }

    /// Its bytes, if it [`is_contiguous`](Self::is_contiguous).
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: every constructor has `len` bytes there, which a write would need `self` for.
        self.is_contiguous().then(|| unsafe { slice::from_raw_parts(self.first, self.len) })
    }

    /// The same with no reference made, for arrays that share memory. Only a destination may be written.
    #[inline]
    pub fn as_ptr(&self) -> Option<NonNull<[u8]>> {
        let first = NonNull::new(self.first).filter(|_| self.is_contiguous())?;
        Some(NonNull::slice_from_raw_parts(first, self.len))
    }

    /// The addresses among which its elements are.
    pub fn extent(&self) -> Range<usize> {
        let first = self.first.addr();
        self.gaps.as_ref().map_or(first..first + self.len, |gaps| gaps.extent(first))
    }

    /// Whether any of its elements may be among these addresses.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let extent = self.extent();
        extent.start < addresses.end && addresses.start < extent.end
    }

    /// A copy of its elements in row-major order.
    #[inline]
    pub fn pack(&self, memory: &dyn Allocator) -> Result<BufferMut> {
        let mut packed = BufferMut::new(memory, self.len)?;
        match self.bytes() {
            Some(bytes) => copy_piece(&mut packed, bytes, self.len),
            None => self.pack_part(0, &mut packed),
        }
        Ok(packed)
    }

    /// Fills `packed` with its elements from byte `start` in row-major order.
    ///
    /// # Panics
    ///
    /// If it has too few.
    #[inline]
    pub fn pack_part(&self, start: usize, packed: &mut [u8]) {
        assert!(start <= self.len && packed.len() <= self.len - start);
        match self.bytes() {
            Some(bytes) => copy_bytes(packed, &bytes[start..][..packed.len()]),
            // SAFETY: the range is checked, and the array is only read.
            None => unsafe { self.copy::<true>(start, packed.as_mut_ptr(), packed.len()) },
        }
    }

    /// Fails if it has a bool that is neither 0 nor 1, as a peer or another language may have written.
    #[inline]
    pub fn check_elements(&self) -> Result<()> {
        match self.bytes() {
            _ if self.dtype != DType::Bool => Ok(()),
            Some(bytes) => raw::check_bools(self.dtype, bytes),
            None => self.check_strided_bools(),
        }
    }

    #[cold]
    fn check_strided_bools(&self) -> Result<()> {
        let mut block = [0; BLOCK];
        (0..self.len).step_by(block.len()).try_for_each(|start| {
            let len = block.len().min(self.len - start);
            self.pack_part(start, &mut block[..len]);
            raw::check_bools(self.dtype, &block[..len])
        })
    }

    /// A tensor with a copy of its elements.
    #[inline]
    pub fn to_tensor(&self, memory: &dyn Allocator) -> Result<Tensor> {
        self.tensor_of(self.pack(memory)?.freeze())
    }

    /// A tensor of its elements in place, if they are in a block that `arena` has
    /// [exported](crate::Exported) and that no receive is writing to.
    pub fn share(&self, arena: &Arena) -> Option<Result<Tensor>> {
        Some(self.tensor_of(self.find_in(arena)?.offer()?))
    }

    fn tensor_of(&self, buffer: Buffer) -> Result<Tensor> {
        raw::from_parts(self.dtype, self.shape.clone(), buffer)
    }

    /// Whether it is contiguous, and in memory that is registered with this arena.
    pub fn is_registered(&self, arena: &Arena) -> bool {
        self.find_in(arena).is_some()
    }

    fn find_in(&self, arena: &Arena) -> Option<Share> {
        Share::find(arena, self.bytes()?.as_ptr().addr(), self.len)
    }

    /// Copies `len` bytes of its elements, from byte `start` in row-major order, to `packed` if `OUT` and
    /// otherwise from there.
    ///
    /// # Safety
    ///
    /// The array must have those bytes, `packed` must point to as many, and whichever is written must
    /// allow that.
    unsafe fn copy<const OUT: bool>(&self, start: usize, packed: *mut u8, len: usize) {
        // SAFETY: this function's contract, and `gaps` are those of the elements at `first`.
        unsafe { gaps::copy::<OUT>(self.first, self.gaps.as_ref(), start, packed, len) }
    }
}

impl HostArray<'static> {
    /// Its bytes as a buffer for a receive that outlasts the call, if it is contiguous and no other transfer
    /// has them. It is registered memory where that is possible. Drop the buffer before the loan, and the
    /// loan before the array.
    pub fn lend(&mut self, arena: &Arena) -> Result<Option<(BufferMut, Loan)>> {
        self.check_destination()?;
        Ok(match self.find_in(arena) {
            Some(share) => share.lend(),
            // SAFETY: whoever made the array leaves its elements to the transfers that it is given to.
            None => self.as_ptr().map(|bytes| unsafe { Loan::of(bytes) }),
        })
    }
}

impl HostArrayMut<'_> {
    /// The same destination, for one call of several.
    #[inline]
    pub fn reborrow(&mut self) -> HostArrayMut<'_> {
        HostArrayMut(self.0)
    }

    /// Its bytes, if it [`is_contiguous`](HostArray::is_contiguous).
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the array is writable and mutably borrowed. Any bytes are valid elements but for
        // bools, which are mended before that borrow ends.
        self.is_contiguous().then(|| unsafe { slice::from_raw_parts_mut(self.first, self.len) })
    }

    /// Overwrites the elements with as many in row-major order.
    pub fn unpack(&mut self, packed: &[u8]) {
        assert_eq!(packed.len(), self.len);
        self.unpack_part(0, packed);
    }

    /// The same from bytes that can only be copied.
    #[inline(always)]
    pub fn overwrite(&mut self, packed: SharedBytes<'_>) {
        match self.bytes_mut() {
            Some(into) => packed.copy_to(into),
            // Clearing a whole block would cost a small array as much as its copy.
            None if packed.len() <= BLOCK / 4 => self.overwrite_in_blocks::<{ BLOCK / 4 }>(packed),
            None => self.overwrite_in_blocks::<BLOCK>(packed),
        }
    }

    #[inline(never)]
    fn overwrite_in_blocks<const LEN: usize>(&mut self, packed: SharedBytes<'_>) {
        assert_eq!(packed.len(), self.len);
        let mut block = [0; LEN];
        for start in (0..self.len).step_by(LEN) {
            let block = &mut block[..LEN.min(self.len - start)];
            packed.part(start..start + block.len()).copy_to(block);
            // SAFETY: it is mutably borrowed.
            unsafe { self.unpack_shared(start, block) };
        }
    }

    /// Overwrites the elements from byte `start` in row-major order.
    ///
    /// # Panics
    ///
    /// If it has too few.
    pub fn unpack_part(&mut self, start: usize, packed: &[u8]) {
        let total = self.len;
        assert!(start <= total && packed.len() <= total - start);
        let source = packed.as_ptr_range();
        let is_apart = !self.overlaps(&(source.start.addr()..source.end.addr()));
        match is_apart.then(|| self.bytes_mut()).flatten() {
            Some(bytes) => copy_piece(&mut bytes[start..][..packed.len()], packed, total),
            // SAFETY: it is mutably borrowed.
            None => unsafe { self.unpack_shared(start, packed) },
        }
    }

    /// As [`unpack_part`](Self::unpack_part), for a holder that shares it.
    ///
    /// # Safety
    ///
    /// Nothing else may be using those elements.
    pub unsafe fn unpack_shared(&self, start: usize, packed: &[u8]) {
        assert!(start <= self.len && packed.len() <= self.len - start);
        // SAFETY: the array is writable, the range is checked, and `packed` is only read.
        unsafe { self.copy::<false>(start, packed.as_ptr().cast_mut(), packed.len()) }
    }

    #[cold]
    fn mend_bools(&mut self) {
        if self.is_contiguous() && self.check_elements().is_err() {
            self.bytes_mut().into_iter().flatten().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }

    /// Its bytes as registered memory, if they are in a block that `arena` has
    /// [exported](crate::Exported) and that no other transfer has. Drop the buffer before the loan.
    #[inline]
    pub fn lend_registered(&mut self, arena: &Arena) -> Option<(BufferMut, Loan)> {
        self.find_in(arena)?.lend()
    }

    /// Gives `receive` a buffer of its bytes, if it is contiguous, and does not return before that
    /// buffer has been dropped. It is registered memory where that is possible.
    pub fn lend<T>(&mut self, arena: &Arena, receive: impl FnOnce(BufferMut) -> T) -> Option<T> {
        match self.lend_registered(arena) {
            Some((buffer, _loan)) => Some(receive(buffer)),
            None => Some(Loan::scoped(self.bytes_mut()?, receive)),
        }
    }
}

impl<'a> Deref for HostArrayMut<'a> {
    type Target = HostArray<'a>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl Drop for HostArrayMut<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.dtype == DType::Bool {
            self.mend_bools();
        }
    }
}

impl fmt::Display for HostArray<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_tensor::Heap;

    use super::*;

    #[test]
    fn a_strided_array_is_packed_and_unpacked_in_row_major_order() {
        let mut values = Vec::from_iter(0..12u8);
        let first = values.as_mut_ptr().wrapping_add(3);
        let strides = Some(&[-2, 4][..]);
        let layout =
            Layout { first, dtype: DType::U8, dims: &[2, 3], strides, unit: 1, is_writable: true };
        // SAFETY: the offsets are 1 to 11, and `values` is left alone until the array has gone.
        let mut array = unsafe { HostArray::of_layout(layout) }.unwrap();
        assert_eq!(*array.pack(&Heap).unwrap(), [3, 7, 11, 1, 5, 9]);
        assert_eq!(array.extent().len(), 11);
        array.as_mut().unwrap().unpack(&[20, 21, 22, 23, 24, 25]);
        assert_eq!(values, [0, 23, 2, 20, 4, 24, 6, 21, 8, 25, 10, 22]);
    }

    #[test]
    fn any_part_of_a_strided_array_is_that_part_of_the_whole() {
        let mut values = Vec::from_iter(0..=255u8);
        for (dims, strides) in [([2, 3, 5], [100, 20, 1]), ([4, 2, 3], [2, 100, 9])] {
            let first = values.as_mut_ptr();
            let strides = Some(&strides[..]);
            let layout = Layout {
                first,
                dtype: DType::U8,
                dims: &dims,
                strides,
                unit: 1,
                is_writable: true,
            };
            // SAFETY: every offset is below 256, and `values` is left alone until the array has gone.
            let mut array = unsafe { HostArray::of_layout(layout) }.unwrap();
            for end in 0..=array.byte_len() {
                for start in 0..=end {
                    let mut whole = array.pack(&Heap).unwrap();
                    let mut part = vec![0; end - start];
                    array.pack_part(start, &mut part);
                    assert_eq!(part, whole[start..end]);
                    whole[start..end].iter_mut().for_each(|byte| *byte = !*byte);
                    array.as_mut().unwrap().unpack_part(start, &whole[start..end]);
                    assert_eq!(*array.pack(&Heap).unwrap(), *whole);
                }
            }
        }
    }

    #[test]
    fn a_slice_of_bools_is_valid_whatever_was_written() {
        let mut values = [false; 3];
        let mut array = HostArray::of_mut_slice(&[3], &mut values).unwrap();
        let mut destination = array.as_mut().unwrap();
        destination.unpack(&[0, 1, 200]);
        assert!(destination.check_elements().is_err());
        drop(destination);
        assert_eq!(values.map(u8::from), [0, 1, 1]);
        assert!(HostArray::of_slice(&[3], &values).unwrap().as_mut().is_err());
    }
}

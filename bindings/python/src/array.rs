//! Any array of Python's, borrowed through the buffer protocol or DLPack.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ops::Range;
use std::{fmt, ptr, slice};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use smallvec::SmallVec;
use tensorlane_base::{Result, Wait};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, raw};
use tensorlane_transport::copy_piece;

use crate::errors::{OrRaise, invalid};
use crate::memory::{Loan, Share};
use crate::tensor::Tensor;
use crate::{dlpack, dtypes};

/// Where an array's elements are.
pub struct Layout<'a> {
    pub first: *mut u8,
    pub dtype: DType,
    pub dims: &'a [isize],
    /// In units of `unit` bytes. With none, it is in row-major order.
    pub strides: Option<&'a [isize]>,
    pub unit: usize,
    pub is_writable: bool,
}

pub struct Array {
    pub dtype: DType,
    pub shape: Shape,
    /// The bytes of its elements.
    pub len: usize,
    first: *mut u8,
    /// Unless its elements lie in a row: the length and the step in bytes of each dimension that has
    /// gaps, from the innermost; and the bytes between those gaps.
    gaps: Option<(Vec<(usize, isize)>, usize)>,
    is_writable: bool,
    _keeper: Keeper,
}

/// What keeps the elements where they are.
enum Keeper {
    View(#[expect(dead_code, reason = "it is kept to be dropped")] View),
    Object(#[expect(dead_code, reason = "it is kept to be dropped")] Py<PyAny>),
}

/// Boxed, since an exporter may point into it.
struct View(Box<ffi::Py_buffer>);

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view was filled, is released once, and the thread is attached.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

// SAFETY: the keeper holds the memory for any thread, and attaches to let go of it. Like any
// extension that releases the GIL, we count on other threads not to use an array during its call.
unsafe impl Send for Array {}
// SAFETY: as for `Send`.
unsafe impl Sync for Array {}

impl Array {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(tensor) = object.cast_exact::<Tensor>() {
            return Self::new(tensor.get().layout(), || Keeper::Object(object.clone().unbind()));
        }
        // SAFETY: the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 1 {
            return Self::of_buffer(object)
                .or_else(|error| Self::of_bfloat16(object).unwrap_or(Err(error)));
        }
        if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array, with the buffer protocol or DLPack, but got {kind}"
            )));
        }
        let capsule = dlpack::capsule_of(object)?;
        Self::new(dlpack::layout(&capsule)?, || Keeper::Object(capsule.clone().into_any().unbind()))
    }

    /// One that will be written.
    #[inline]
    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Self::of(object)?;
        if !array.is_writable {
            return Err(invalid!("the destination is read-only"));
        }
        if array.gaps.iter().flat_map(|it| &it.0).any(|&(_, step)| step == 0) {
            return Err(invalid!(
                "the destination is broadcast, so that its elements share memory"
            ));
        }
        Ok(array)
    }

    #[inline]
    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the view is ours to fill.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) }
            != 0
        {
            // This is how NumPy refuses dates and the like.
            let error = PyErr::fetch(object.py());
            let is_of_dtype =
                error.is_instance_of::<PyValueError>(object.py()) && object.hasattr("dtype")?;
            return Err(if is_of_dtype {
                dtypes::unsupported_dtype(&object.getattr("dtype")?)
            } else {
                error
            });
        }
        let view = View(view);
        let ffi::Py_buffer { buf, readonly, itemsize, ndim, format, shape, strides, .. } = *view.0;
        // SAFETY: each pointer is null, or to a string or to `ndim` numbers that last as the view does.
        let (format, [dims, strides]) = unsafe {
            let numbers =
                |at: *mut isize| (!at.is_null()).then(|| slice::from_raw_parts(at, ndim as usize));
            (
                if format.is_null() { c"B" } else { CStr::from_ptr(format) },
                [numbers(shape), numbers(strides)],
            )
        };
        let dtype = dtypes::of_format(format, itemsize as usize)?;
        let dims = dims.unwrap_or_default();
        Self::new(
            Layout { first: buf.cast(), dtype, dims, strides, unit: 1, is_writable: readonly == 0 },
            || Keeper::View(view),
        )
    }

    /// NumPy has that dtype from ml_dtypes, and exports it by neither protocol.
    #[cold]
    fn of_bfloat16(object: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        let dtype =
            dtypes::named(&object.getattr("dtype").ok()?).ok().filter(|&it| it == DType::BF16)?;
        let bits = object.call_method1("view", ("uint16",));
        Some(bits.and_then(|it| Self::of_buffer(&it)).map(|it| Self { dtype, ..it }))
    }

    #[inline]
    fn new(layout: Layout<'_>, keeper: impl FnOnce() -> Keeper) -> PyResult<Self> {
        let Layout { first, dtype, dims, strides, unit, is_writable } = layout;
        let shape = Shape::new(&SmallVec::<[_; 8]>::from_iter(dims.iter().map(|&it| it as usize)))
            .or_raise()?;
        let len = shape.bytes(dtype).or_raise()?;
        let mut run = dtypes::width(dtype);
        let mut steps = Vec::new();
        for (&count, &stride) in
            shape.iter().zip(strides.unwrap_or_default()).rev().filter(|it| *it.0 > 1 && len > 0)
        {
            match stride.wrapping_mul(unit as isize) {
                step if steps.is_empty() && step == run as isize => run *= count,
                step => steps.push((count, step)),
            }
        }
        let first = if len == 0 { ptr::dangling_mut::<u64>().cast() } else { first };
        let gaps = (!steps.is_empty()).then_some((steps, run));
        Ok(Self { dtype, shape, len, first, gaps, is_writable, _keeper: keeper() })
    }

    #[inline]
    fn is_plain(&self) -> bool {
        self.gaps.is_none() && self.first.addr().is_multiple_of(dtypes::width(self.dtype).min(8))
    }

    /// Its bytes, if they are in a row and aligned.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the exporter has so many bytes there, which the keeper holds.
        self.is_plain().then(|| unsafe { slice::from_raw_parts(self.first, self.len) })
    }

    /// The same of a [`destination`](Self::destination), which must not overlap another array in use.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `bytes`, and the exporter lets them be written.
        (self.is_writable && self.is_plain())
            .then(|| unsafe { slice::from_raw_parts_mut(self.first, self.len) })
    }

    /// The addresses among which its elements are.
    pub fn extent(&self) -> Range<usize> {
        let (steps, run) = self.gaps.as_ref().map_or((&[][..], self.len), |it| (&it.0, it.1));
        steps.iter().fold(self.first.addr()..self.first.addr() + run, |all, &(count, step)| {
            let reach = step.wrapping_mul(count as isize - 1);
            all.start.wrapping_add_signed(reach.min(0))..all.end.wrapping_add_signed(reach.max(0))
        })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ours = self.extent();
        let theirs = other.extent();
        ours.start < theirs.end && theirs.start < ours.end
    }

    #[inline]
    fn share(&self, endpoint: &Endpoint) -> Option<Share> {
        Share::find(endpoint, self.bytes()?.as_ptr().addr(), self.len)
    }

    /// Its bytes, if reads can land in them.
    #[inline]
    pub fn lend(&self, endpoint: &Endpoint) -> Option<(BufferMut, Loan)> {
        self.share(endpoint)?.lend()
    }

    /// A copy of its elements in row-major order.
    #[inline]
    pub fn packed(&self, memory: &dyn Allocator) -> Result<BufferMut> {
        let mut packed = BufferMut::new(memory, self.len)?;
        match self.bytes() {
            Some(bytes) => copy_piece(&mut packed, bytes, self.len),
            // SAFETY: the buffer has room for them all.
            None => unsafe { self.copy::<true>(packed.as_mut_ptr()) },
        }
        Ok(packed)
    }

    /// A tensor of its elements: a copy, unless they `may_stay` and can. For the copy it waits as a send does.
    #[inline]
    pub fn to_tensor(
        &self,
        endpoint: &Endpoint,
        may_stay: bool,
        wait: Wait<'_>,
    ) -> Result<tensorlane::Tensor> {
        let buffer = match may_stay.then(|| self.share(endpoint)?.offer()).flatten() {
            Some(buffer) => buffer,
            None => self.packed(&endpoint.with_backpressure(wait))?.freeze(),
        };
        raw::from_parts(self.dtype, self.shape.clone(), buffer)
    }

    /// Overwrites a [`destination`](Self::destination) with as many elements in row-major order.
    pub fn unpack(&mut self, packed: &[u8]) {
        assert!(self.is_writable && packed.len() == self.len);
        let ours = self.extent();
        let theirs = packed.as_ptr_range();
        let is_apart = theirs.end.addr() <= ours.start || ours.end <= theirs.start.addr();
        match is_apart.then(|| self.bytes_mut()).flatten() {
            Some(bytes) => copy_piece(bytes, packed, packed.len()),
            // SAFETY: both are checked above, and `packed` is only read.
            None => unsafe { self.copy::<false>(packed.as_ptr().cast_mut()) },
        }
    }

    /// Copies its elements to `packed` if `OUT`, and otherwise from there.
    ///
    /// # Safety
    ///
    /// `packed` must point to `len` bytes, and whichever is written must allow that.
    unsafe fn copy<const OUT: bool>(&self, mut packed: *mut u8) {
        let (steps, run) = self.gaps.as_ref().map_or((&[(1, 0)][..], self.len), |it| (&it.0, it.1));
        let (count, step) = steps[0];
        let outer = &steps[1..];
        for row in 0..outer.iter().map(|it| it.0).product() {
            let place = |(rest, at): (usize, *mut u8), &(count, step): &(usize, isize)| {
                (rest / count, at.wrapping_offset((rest % count) as isize * step))
            };
            let start = outer.iter().fold((row, self.first), place).1;
            let mut each = |run: usize| {
                for index in 0..count as isize {
                    let at = start.wrapping_offset(index * step);
                    // SAFETY: `at` is a run of the array's, and `packed` moves through `len` bytes in all.
                    unsafe {
                        if OUT { ptr::copy(at, packed, run) } else { ptr::copy(packed, at, run) }
                    };
                    packed = packed.wrapping_add(run);
                }
            };
            // With a constant, the copy of an element is one instruction.
            match run {
                2 => each(2),
                4 => each(4),
                8 => each(8),
                _ => each(run),
            }
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

//! The public constructors of [`Tensor`], which allocate on the heap.

use tensorlane_base::Result;

use super::{Tensor, raw};
use crate::{Element, Heap};

impl Tensor {
    /// A copy of `values` in ordinary memory.
    pub fn from_slice<T: Element>(shape: impl AsRef<[usize]>, values: &[T]) -> Result<Self> {
        raw::from_slice(&Heap, shape.as_ref(), values)
    }

    /// A string tensor in ordinary memory. Its strings are bytes, and need not be UTF-8.
    pub fn from_strings(shape: impl AsRef<[usize]>, strings: &[impl AsRef<[u8]>]) -> Result<Self> {
        raw::from_strings(&Heap, shape.as_ref(), strings)
    }

    /// A tensor with no dimensions and one element.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_slice([], &[value]).expect("one element is stored inline")
    }
}

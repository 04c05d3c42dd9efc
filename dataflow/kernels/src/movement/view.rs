//! Strided views of a tensor's elements, and copying to and from them.

use tensorlane_base::Result;
use tensorlane_tensor::{Allocator, Shape, Tensor, raw};

use super::by_width;
use crate::args::PerDim;
use crate::kernel::{bytes, produce, width};
use crate::walk::{Axis, Walk, row_major};

/// A strided view of a tensor's elements.
#[derive(Clone, Default)]
pub struct View {
    pub start: usize,
    pub dims: PerDim<usize>,
    pub strides: PerDim<isize>,
}

impl View {
    /// All the elements of a tensor of `dims`.
    pub fn whole(dims: &[usize]) -> Self {
        Self { start: 0, dims: PerDim::from_slice(dims), strides: row_major(dims) }
    }

    /// Keeps only `len` positions along `axis`, from `first` on.
    pub fn narrow(mut self, axis: usize, first: usize, len: usize) -> Self {
        self.start = self.start.wrapping_add_signed(first as isize * self.strides[axis]);
        self.dims[axis] = len;
        self
    }

    pub fn reverse(self, axis: usize) -> Self {
        let len = self.dims[axis];
        let mut view = self.narrow(axis, len.saturating_sub(1), len);
        view.strides[axis] *= -1;
        view
    }

    /// A view with only `axes`, in that order.
    pub fn permute(&self, axes: &[usize]) -> Self {
        let mut view = Self { start: self.start, ..Self::default() };
        axes.iter().for_each(|&axis| view.push(self.dims[axis], self.strides[axis]));
        view
    }

    pub fn push(&mut self, len: usize, stride: isize) {
        self.dims.push(len);
        self.strides.push(stride);
    }

    /// The viewed elements as a tensor, which shares the input's buffer if they are contiguous.
    pub fn read(&self, input: &Tensor, memory: &dyn Allocator) -> Result<Tensor> {
        self.read_as(input, &self.dims, memory)
    }

    /// As [`read`](Self::read), under other `dims` with as many elements.
    pub fn read_as(
        &self,
        input: &Tensor,
        dims: &[usize],
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let shape = Shape::new(dims)?;
        let size = width(input.dtype());
        let in_order = || {
            (self.dims.iter().zip(&self.strides).zip(row_major(&self.dims)))
                .all(|((&len, &stride), dense)| len == 1 || stride == dense)
        };
        // A small slice is copied even if contiguous, or it would keep all of a large input alive.
        if shape.elements() > input.len() / 4 && in_order() {
            let range = self.start * size..(self.start + shape.elements()) * size;
            if let Some(shared) = raw::buffer(input).slice(range) {
                return raw::from_parts(input.dtype(), shape, shared);
            }
        }
        produce(memory, input.dtype(), &shape, |out| {
            self.copy(bytes(input), size, &Self::whole(&self.dims), out);
            Ok(())
        })
    }

    /// Sets the viewed elements of `out` to those in `from`, in order. Each is `size` bytes.
    pub fn write(&self, from: &[u8], size: usize, out: &mut [u8]) {
        if !from.is_empty() {
            Self::whole(&self.dims).copy(from, size, self, out);
        }
    }

    /// Copies the viewed elements of `from` to those of `out` in `target`, of the same dimensions.
    pub fn copy(&self, from: &[u8], size: usize, target: &Self, out: &mut [u8]) {
        if !self.dims.contains(&0) {
            let walk = Walk::new(&self.dims, [&self.strides, &target.strides]);
            by_width!(size, copy(walk, [self.start, target.start], from, out));
        }
    }
}

fn copy<const W: usize>(mut walk: Walk<2>, starts: [usize; 2], from: &[u8], out: &mut [u8]) {
    // Strided rows are copied in tiles, so that a transpose uses all of each cache line it loads.
    const TILE: usize = 16;
    const SHORT: usize = 4;
    let from = from.as_chunks::<W>().0;
    let out = out.as_chunks_mut::<W>().0;
    let mut columns = walk.pop();
    let mut rows = walk.pop();
    // Starting a row costs more than copying a short one, so the loop goes down the columns.
    if columns.len <= SHORT && rows.len > columns.len {
        std::mem::swap(&mut rows, &mut columns);
    }
    let step = |[i, j]: [usize; 2], axis: Axis<2>, turns: usize| {
        let [di, dj] = axis.strides.map(|stride| stride * turns as isize);
        [i.wrapping_add_signed(di), j.wrapping_add_signed(dj)]
    };
    let (band, span) = match columns.strides {
        [0 | 1, 1] => (rows.len, columns.len),
        _ => (TILE, TILE * TILE / rows.len.min(TILE)),
    };
    for corner in walk.offsets(starts) {
        for top in (0..rows.len).step_by(band) {
            for left in (0..columns.len).step_by(span) {
                let corner = step(corner, columns, left);
                let len = span.min(columns.len - left);
                for row in top..rows.len.min(top + band) {
                    let [mut i, mut j] = step(corner, rows, row);
                    match columns.strides {
                        [1, 1] => out[j..][..len].copy_from_slice(&from[i..][..len]),
                        [0, 1] => out[j..][..len].fill(from[i]),
                        [di, dj] => {
                            for _ in 0..len {
                                out[j] = from[i];
                                i = i.wrapping_add_signed(di);
                                j = j.wrapping_add_signed(dj);
                            }
                        }
                    }
                }
            }
        }
    }
}

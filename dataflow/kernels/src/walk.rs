//! Stepping through several strided arrays at once, for broadcasting, reducing and copying.

use tensorlane_base::{Result, bail};
use tensorlane_tensor::rules::common_dims;
use tensorlane_tensor::{Shape, Tensor};

use crate::args::PerDim;

/// One loop of a [`Walk`]: its length, and the stride of each of `N` arrays.
#[derive(Clone, Copy)]
pub struct Axis<const N: usize> {
    pub len: usize,
    pub strides: [isize; N],
}

/// Nested loops, outermost first. Strides and offsets count elements.
pub struct Walk<const N: usize>(PerDim<Axis<N>>);

impl<const N: usize> Walk<N> {
    /// Loops over `dims`, none of them zero, merged where possible to make the last one long.
    pub fn new(dims: &[usize], strides: [&[isize]; N]) -> Self {
        let mut axes = PerDim::<Axis<N>>::new();
        for (at, &len) in dims.iter().enumerate().filter(|&(_, &len)| len != 1) {
            let strides = strides.map(|strides| strides[at]);
            match axes.last_mut() {
                Some(outer) if outer.strides == strides.map(|stride| stride * len as isize) => {
                    *outer = Axis { len: outer.len * len, strides };
                }
                _ => axes.push(Axis { len, strides }),
            }
        }
        Self(axes)
    }

    /// Loops over `dims` in row-major order, through arrays of `shapes` that broadcast to it.
    pub fn broadcast(dims: &[usize], shapes: [&[usize]; N]) -> Self {
        let strides = shapes.map(|shape| {
            let mut padded = PerDim::from_elem(0, dims.len() - shape.len());
            let own = shape.iter().zip(row_major(shape));
            padded.extend(own.map(|(&len, stride)| if len == 1 { 0 } else { stride }));
            padded
        });
        Self::new(dims, strides.each_ref().map(|strides| &strides[..]))
    }

    /// Removes the innermost loop, for the caller to run itself.
    pub fn pop(&mut self) -> Axis<N> {
        self.0.pop().unwrap_or(Axis { len: 1, strides: [0; N] })
    }

    /// The offset of each array in each iteration, beginning at `start`.
    pub fn offsets(self, start: [usize; N]) -> Offsets<N> {
        let left = self.0.iter().map(|axis| axis.len).product();
        Offsets { axes: self.0.into_iter().map(|axis| (0, axis)).collect(), next: start, left }
    }
}

pub struct Offsets<const N: usize> {
    /// Each loop, with its current index.
    axes: PerDim<(usize, Axis<N>)>,
    next: [usize; N],
    left: usize,
}

impl<const N: usize> Iterator for Offsets<N> {
    type Item = [usize; N];

    #[inline]
    fn next(&mut self) -> Option<[usize; N]> {
        self.left = self.left.checked_sub(1)?;
        let current = self.next;
        for (index, axis) in self.axes.iter_mut().rev() {
            let more = *index + 1 < axis.len;
            let steps = if more { 1 } else { -(*index as isize) };
            *index = index.wrapping_add_signed(steps);
            for (offset, stride) in self.next.iter_mut().zip(axis.strides) {
                *offset = offset.wrapping_add_signed(steps * stride);
            }
            if more {
                break;
            }
        }
        Some(current)
    }
}

/// The strides of a contiguous array of a checked shape.
pub fn row_major(dims: &[usize]) -> PerDim<isize> {
    let mut strides = PerDim::from_elem(1, dims.len());
    for at in (1..dims.len()).rev() {
        strides[at - 1] = strides[at] * dims[at] as isize;
    }
    strides
}

/// The shape that all of `tensors` broadcast to.
pub fn common_shape(tensors: &[Tensor]) -> Result<Shape> {
    match common_dims(tensors.iter().map(Tensor::shape)) {
        Some(dims) => Shape::new(&dims),
        None => bail!(InvalidArgument, "the shapes of {tensors:?} do not broadcast together"),
    }
}

/// The cost of a kernel that takes about a nanosecond for each element of its broadcast inputs.
#[inline]
pub fn broadcast_cost(inputs: &[Tensor]) -> u64 {
    if inputs.iter().all(|input| input.shape().is_empty()) {
        return 1;
    }
    let dims = common_dims(inputs.iter().map(Tensor::shape));
    dims.map_or(0, |dims| dims.iter().fold(1, |count, &len| count.saturating_mul(len as u64)))
}

//! Ops that read their input with other strides: transposes and slices.

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use super::strings;
pub use super::view::View;
use crate::args::{self, PerDim};
use crate::arithmetic::{complex, unary};
use crate::kernel::{Built, bytes, elements, per_element, produce, single, sized, width};
use crate::walk::row_major;

pub fn transpose(node: &Node) -> Built {
    strings::allow(node.output_dtype(0)?, single(per_element(2), permute))
}

pub fn conjugate_transpose(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    let Ok(conjugate) = complex::conjugator(dtype) else { return transpose(node) };
    single(per_element(3), move |inputs, memory| {
        unary::apply_in_place(conjugate, &mut permute(inputs, memory)?, dtype, memory)
    })
}

fn permute(inputs: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let input = &inputs[0];
    let order = args::vector(&inputs[1], "the permutation")?;
    let rank = input.shape().len();
    let axes: PerDim<_> = order.iter().filter_map(|&axis| args::index(axis, rank)).collect();
    let whole = order.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(whole, InvalidArgument, "{order:?} is not an order for the axes of {input:?}");
    View::whole(input.shape()).permute(&axes).read(input, memory)
}

pub fn reverse(node: &Node) -> Built {
    let kernel = single(per_element(1), |inputs, memory| {
        let input = &inputs[0];
        let mut view = View::whole(inputs[0].shape());
        let mut reversed = PerDim::new();
        for axis in args::list(&inputs[1], "the axes")? {
            let axis = args::axis(axis, input)?;
            ensure!(!reversed.contains(&axis), InvalidArgument, "axis {axis} is listed twice");
            reversed.push(axis);
            view = view.reverse(axis);
        }
        view.read(input, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// The kernel that reads the view which `find` makes of the first input.
fn viewing(
    node: &Node,
    find: impl Fn(&[Tensor]) -> Result<View> + Copy + Send + Sync + 'static,
) -> Built {
    // A small input's length is a good enough estimate, and avoids computing the view twice.
    let cost = move |x: &[Tensor]| match x[0].len() {
        len @ ..1000 => len as u64,
        _ => elements(find(x).map(|view| view.dims)),
    };
    let kernel = single(cost, move |inputs, memory| find(inputs)?.read(&inputs[0], memory));
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn slice(node: &Node) -> Built {
    viewing(node, |inputs| {
        let input = &inputs[0];
        let mut view = View::whole(inputs[0].shape());
        let begins = args::list(&inputs[1], "begin")?;
        let sizes = args::list(&inputs[2], "size")?;
        let outside =
            || error!(InvalidArgument, "{input:?} has no slice of {sizes:?} at {begins:?}");
        if begins.len() != view.dims.len() || sizes.len() != view.dims.len() {
            return Err(outside());
        }
        for (axis, &len) in input.shape().iter().enumerate() {
            let begin = begins[axis] as usize;
            let left = len.checked_sub(begin).ok_or_else(outside)?;
            let size = if sizes[axis] == -1 { left } else { sizes[axis] as usize };
            view = view.narrow(axis, begin, (size <= left).then_some(size).ok_or_else(outside)?);
        }
        Ok(view)
    })
}

pub fn strided_slice(node: &Node) -> Built {
    let masks = Masks::of(node)?;
    viewing(node, move |inputs| masks.view(inputs[0].shape(), &inputs[1..]))
}

pub fn strided_slice_grad(node: &Node) -> Built {
    let masks = Masks::of(node)?;
    let dims = |x: &[Tensor]| args::rank(&x[0], 1, "shape").and(args::dims(&x[0], "the shape"));
    let kernel = sized(dims, move |inputs, dims, memory| {
        let view = masks.view(dims, &inputs[1..])?;
        let part = &inputs[4];
        let fits = part.shape() == &view.dims[..];
        ensure!(fits, InvalidArgument, "the slice is {:?}, but its gradient {part:?}", view.dims);
        produce(memory, part.dtype(), dims, |out| {
            out.fill(0);
            view.write(bytes(part), width(part.dtype()), out);
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// A bit for each entry of a slice.
#[derive(Clone, Copy)]
struct Mask(u64);

impl Mask {
    fn has(self, entry: usize) -> bool {
        self.0 >> entry & 1 == 1
    }
}

/// Which entries of a slice are, in Python's terms, `:end`, `begin:`, `...`, `None` and an index.
#[derive(Clone, Copy)]
pub struct Masks {
    begin: Mask,
    end: Mask,
    ellipsis: Mask,
    new_axis: Mask,
    shrink: Mask,
}

impl Masks {
    pub fn of(node: &Node) -> Result<Self> {
        let mask = |name| node.attrs.get_or(name, 0i64).map(|mask| Mask(mask as u64));
        let ellipsis = mask("ellipsis_mask")?;
        ensure!(ellipsis.0.count_ones() <= 1, InvalidArgument, "a slice has two ellipses");
        Ok(Self {
            begin: mask("begin_mask")?,
            end: mask("end_mask")?,
            ellipsis,
            new_axis: mask("new_axis_mask")?,
            shrink: mask("shrink_axis_mask")?,
        })
    }

    /// The view that `bounds` (begin, end and strides) selects from a tensor of the checked shape
    /// `dims`.
    pub fn view(self, dims: &[usize], bounds: &[Tensor]) -> Result<View> {
        let begins = args::vector(&bounds[0], "begin")?;
        let ends = args::vector(&bounds[1], "end")?;
        let steps = args::vector(&bounds[2], "strides")?;
        let same = begins.len() == ends.len() && ends.len() == steps.len();
        ensure!(
            same,
            InvalidArgument,
            "begin, end and strides differ in length: {:?}",
            &bounds[..3]
        );

        let indexes = |&entry: &usize| !self.ellipsis.has(entry) && !self.new_axis.has(entry);
        let indexed = (0..begins.len()).filter(indexes).count();
        let too_many = || error!(InvalidArgument, "cannot slice {indexed} axes of {dims:?}");
        let skipped = dims.len().checked_sub(indexed).ok_or_else(too_many)?;

        let mut axes = dims.iter().copied().zip(row_major(dims));
        let mut view = View::default();
        for (entry, &step) in steps.iter().enumerate() {
            if self.ellipsis.has(entry) {
                axes.by_ref().take(skipped).for_each(|(len, stride)| view.push(len, stride));
                continue;
            }
            if self.new_axis.has(entry) {
                view.push(1, 0);
                continue;
            }
            let (len, stride) = axes.next().ok_or_else(too_many)?;
            let begin = begins[entry];
            let end = ends[entry];
            let first = if self.shrink.has(entry) {
                ensure!(step > 0, InvalidArgument, "an index has the stride {step}, not 1");
                args::index(begin, len).ok_or_else(|| {
                    error!(InvalidArgument, "index {begin} is outside an axis of {len} in {dims:?}")
                })?
            } else {
                ensure!(step != 0, InvalidArgument, "entry {entry} of the slice has a stride of 0");
                let given = |mask: Mask, bound| (!mask.has(entry)).then_some(bound);
                let (first, count) =
                    span(given(self.begin, begin), given(self.end, end), step, len);
                // With at most one element the step is unused, and multiplying it could overflow.
                view.push(count, if count > 1 { stride * step as isize } else { 0 });
                first
            };
            view.start += first * stride as usize;
        }
        axes.for_each(|(len, stride)| view.push(len, stride));
        Ok(view)
    }
}

/// The first index and the number of indexes in Python's `begin:end:step`, over `len` elements.
fn span(begin: Option<i64>, end: Option<i64>, step: i64, len: usize) -> (usize, usize) {
    let len = len as i64;
    let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
    let resolve = |bound: i64| (if bound < 0 { bound + len } else { bound }).clamp(low, high);
    let (from, to) = if step > 0 { (low, high) } else { (high, low) };
    let from = begin.map_or(from, resolve);
    let to = end.map_or(to, resolve);
    match (to - from) * step.signum() {
        distance @ 1.. => (from as usize, (distance as u64).div_ceil(step.unsigned_abs()) as usize),
        _ => (0, 0),
    }
}

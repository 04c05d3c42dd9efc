//! Reading and writing the slices of a tensor that lists of coordinates name.

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor};

use super::fill::repeat;
use super::strings;
use crate::args::{self, Ints, PerDim, product};
use crate::arithmetic::combine::{Combine, Update};
use crate::kernel::{
    Built, Writable, bytes, consuming, elements, per_element, produce, single, sized, take, width,
};

/// Lists of `depth` coordinates along the first axes of a tensor of `dims`.
struct Coordinates<'a> {
    values: Ints<'a>,
    depth: usize,
    /// The indices' leading dimensions, with one list at each position.
    outer: &'a [usize],
    dims: &'a [usize],
}

impl<'a> Coordinates<'a> {
    fn new(
        indices: &'a Tensor,
        outer: &'a [usize],
        depth: usize,
        dims: &'a [usize],
    ) -> Result<Self> {
        ensure!(depth <= dims.len(), InvalidArgument, "{dims:?} has no {depth} axes to index");
        Ok(Self { values: Ints::of(indices, "the indices")?, depth, outer, dims })
    }

    /// The coordinate lists along the last axis of `indices`.
    fn of(indices: &'a Tensor, dims: &'a [usize]) -> Result<Self> {
        let Some((&depth, outer)) = indices.shape().split_last() else {
            bail!(InvalidArgument, "the indices must not be a scalar");
        };
        Self::new(indices, outer, depth, dims)
    }

    /// The dimensions of all the named slices together.
    fn slices(&self) -> PerDim<usize> {
        args::chain([self.outer, &self.dims[self.depth..]])
    }

    /// The flat index of the slice that list number `at` names, or `None` if it is out of range.
    #[inline]
    fn find(&self, at: usize) -> Option<usize> {
        self.dims[..self.depth].iter().enumerate().try_fold(0, |slice, (axis, &len)| {
            let index = self.values.get(at * self.depth + axis) as usize;
            (index < len).then(|| slice * len + index)
        })
    }

    fn outside(&self, at: usize) -> tensorlane_base::Error {
        let list = PerDim::from_iter((0..self.depth).map(|i| self.values.get(at * self.depth + i)));
        error!(
            InvalidArgument,
            "index {list:?}, at position {at}, is not in the shape {:?}", self.dims
        )
    }
}

/// Whether the node ignores out-of-range coordinates instead of failing.
fn is_lenient(node: &Node) -> Result<bool> {
    match node.attrs.get_or("bad_indices_policy", "")? {
        "" | "DEFAULT" | "ERROR" => Ok(false),
        "IGNORE" => Ok(true),
        other => bail!(InvalidArgument, "bad_indices_policy is '{other}', not ERROR or IGNORE"),
    }
}

pub fn gather_nd(node: &Node) -> Built {
    let lenient = is_lenient(node)?;
    let cost = |x: &[Tensor]| {
        let dims = Coordinates::of(&x[1], x[0].shape()).map(|lists| lists.slices());
        elements(dims).saturating_add(5 * x[1].len() as u64)
    };
    let kernel = single(cost, move |inputs, memory| {
        let source = &inputs[0];
        let lists = Coordinates::of(&inputs[1], inputs[0].shape())?;
        let fits = !source.shape().is_empty() && (!source.is_empty() || lists.outer.contains(&0));
        ensure!(fits, InvalidArgument, "there is nothing to gather from {source:?}");
        produce(memory, source.dtype(), &lists.slices(), |out| {
            let slice = out.len() / product(lists.outer);
            for (at, out) in out.chunks_exact_mut(slice).enumerate() {
                match lists.find(at) {
                    Some(found) => out.copy_from_slice(&bytes(source)[found * slice..][..slice]),
                    None if lenient => out.fill(0),
                    None => return Err(lists.outside(at)),
                }
            }
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

#[derive(Clone, Copy)]
pub struct Scatter {
    update: Update,
    lenient: bool,
}

impl Scatter {
    pub fn new(node: &Node, combine: Combine) -> Result<Self> {
        let update = match (combine, node.attrs.get("T")?) {
            (Combine::Add, DType::Bool) => Combine::Max.of(DType::U8),
            (_, dtype) => combine.of(dtype),
        };
        Ok(Self { update: update?, lenient: is_lenient(node)? })
    }

    fn check<'a>(
        indices: &'a Tensor,
        updates: &Tensor,
        dims: &'a [usize],
    ) -> Result<Coordinates<'a>> {
        let lists = Coordinates::of(indices, dims)?;
        let nothing = indices.is_empty() && updates.is_empty();
        let fits = nothing || (*lists.slices() == *updates.shape() && !dims.contains(&0));
        let fits = fits && !dims.is_empty() && !updates.shape().is_empty();
        ensure!(
            fits,
            InvalidArgument,
            "cannot put {updates:?} at {indices:?} in the shape {dims:?}"
        );
        Ok(lists)
    }

    /// Updates a variable in place. Every coordinate is checked before anything is written.
    pub fn change(self, inputs: &mut [Tensor], memory: &dyn Allocator) -> Result<()> {
        let (target, rest) = inputs.split_at_mut(1);
        let dims = PerDim::from_slice(target[0].shape());
        let lists = Self::check(&rest[0], &rest[1], &dims)?;
        if !self.lenient
            && !rest[1].is_empty()
            && let Some(at) = (0..product(lists.outer)).find(|&at| lists.find(at).is_none())
        {
            return Err(lists.outside(at));
        }
        self.apply(&lists, &rest[1], &mut Writable::new(&mut target[0], memory)?)
    }

    fn apply(self, lists: &Coordinates, updates: &Tensor, out: &mut [u8]) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        let slice = bytes(updates).len() / product(lists.outer);
        for (at, from) in bytes(updates).chunks_exact(slice).enumerate() {
            match lists.find(at) {
                Some(found) => (self.update)(&mut out[found * slice..][..slice], from),
                None if self.lenient => {}
                None => return Err(lists.outside(at)),
            }
        }
        Ok(())
    }
}

pub fn scatter_nd(node: &Node) -> Built {
    let scatter = Scatter::new(node, Combine::Add)?;
    let dims = |x: &[Tensor]| args::rank(&x[2], 1, "shape").and(args::dims(&x[2], "the shape"));
    sized(dims, move |inputs, dims, memory| {
        let lists = Scatter::check(&inputs[0], &inputs[1], dims)?;
        produce(memory, inputs[1].dtype(), dims, |out| {
            out.fill(0);
            scatter.apply(&lists, &inputs[1], out)
        })
    })
}

/// TensorScatterUpdate, TensorScatterAdd and their like.
pub fn tensor_scatter(node: &Node) -> Built {
    let scatter = Scatter::new(node, Combine::named(&node.op))?;
    let kernel = consuming(per_element(2), move |inputs, memory| {
        scatter.change(inputs, memory).map(|()| take(&mut inputs[0]))
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn sparse_to_dense(node: &Node) -> Built {
    let validate = node.attrs.get_or("validate_indices", true)?;
    let dims = |x: &[Tensor]| args::rank(&x[1], 1, "shape").and(args::dims(&x[1], "the shape"));
    let kernel = sized(dims, move |inputs, dims, memory| {
        let indices = &inputs[0];
        let values = &inputs[2];
        let size = width(inputs[2].dtype());
        let count = indices.shape().first().copied().unwrap_or(1);
        let depth = indices.shape().get(1).copied().unwrap_or(1);
        let fits = indices.shape().len() <= 2 && depth == dims.len() && depth > 0;
        let fits = fits && (values.shape().is_empty() || values.shape() == [count]);
        ensure!(
            fits,
            InvalidArgument,
            "cannot put {values:?} at {indices:?} in the shape {dims:?}"
        );
        args::rank(&inputs[3], 0, "the default")?;
        let lists = Coordinates::new(indices, &[], depth, dims)?;
        let mut last = None;
        for at in 0..count {
            let found = Some(lists.find(at).ok_or_else(|| lists.outside(at))?);
            ensure!(
                !validate || found > last,
                InvalidArgument,
                "index {at} is repeated or out of order"
            );
            last = found;
        }
        produce(memory, values.dtype(), dims, |out| {
            repeat(bytes(&inputs[3]), out);
            let found = (0..count).filter_map(|at| lists.find(at));
            for (found, value) in found.zip(bytes(values).chunks_exact(size).cycle()) {
                out[found * size..][..size].copy_from_slice(value);
            }
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

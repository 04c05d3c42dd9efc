//! Adding to a variable, counting with it, reading it, and assigning to a slice of it.

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::scatter::{self, Combine};
use super::{dtype, updating};
use crate::args::{self, PerDim};
use crate::kernel::{Built, Kernel, Writable, bytes, consuming, per_element, single, width};
use crate::movement::strided::Masks;
use crate::movement::{self, gather};
use crate::walk::{Walk, row_major};

pub fn add(node: &Node) -> Built {
    combining(scatter::adder(dtype(node)?)?)
}

pub fn subtract(node: &Node) -> Built {
    combining(scatter::subtracter(dtype(node)?)?)
}

fn combining(combine: Combine) -> Built {
    updating(
        |x| x[1].len() as u64 / 2,
        move |x, memory| {
            let same = x[0].shape() == x[1].shape();
            ensure!(same, InvalidArgument, "cannot update a variable of {:?} by {:?}", x[0], x[1]);
            let (variable, rest) = x.split_at_mut(1);
            if !rest[0].is_empty() {
                combine(&mut Writable::new(&mut variable[0], memory)?, bytes(&rest[0]));
            }
            Ok(())
        },
    )
}

fn integers(
    dtype: DType,
    dims: &[usize],
    values: &[i64],
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let narrow = |&value: &i64| {
        i32::try_from(value).map_err(|_| error!(InvalidArgument, "{value} does not fit in int32"))
    };
    match dtype {
        DType::I64 => raw::from_slice(memory, dims, values),
        DType::I32 => raw::from_slice(
            memory,
            dims,
            &values.iter().map(narrow).collect::<Result<PerDim<_>>>()?,
        ),
        _ => bail!(InvalidArgument, "this op gives int32 or int64, not {dtype}"),
    }
}

pub fn count_up_to(node: &Node) -> Built {
    let limit: i64 = node.attrs.get("limit")?;
    consuming(per_element(0), move |x, memory| {
        let scalar = x[0].shape().is_empty();
        ensure!(scalar, InvalidArgument, "a counter must be a scalar, but is {:?}", x[0]);
        let count = args::scalar(&x[0], "a counter")?;
        ensure!(count < limit, OutOfRange, "reached the limit of {limit}");
        let next = integers(x[0].dtype(), &[], &[count + 1], memory)?;
        Ok(std::mem::replace(&mut x[0], next))
    })
}

pub fn shape(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    single(per_element(0), move |x, memory| {
        let dims: PerDim<_> = x[0].shape().iter().map(|&len| len as i64).collect();
        integers(dtype, &[dims.len()], &dims, memory)
    })
}

pub fn gather(node: &Node) -> Built {
    let axis = node.attrs.get_or("batch_dims", 0i64)?;
    ensure!(axis >= 0, InvalidArgument, "batch_dims must not be negative, but is {axis}");
    Ok(Box::new(Gather { axis, inner: gather::gather(node)? }))
}

pub fn gather_nd(node: &Node) -> Built {
    Ok(Box::new(Gather { axis: 0, inner: movement::scatter::gather_nd(node)? }))
}

/// Gathers along the first axis after the batch dimensions, without consuming the variable's value.
struct Gather {
    axis: i64,
    inner: Box<dyn Kernel>,
}

impl Gather {
    fn inputs(&self, x: &[Tensor]) -> [Tensor; 3] {
        [x[0].clone(), x[1].clone(), Tensor::scalar(self.axis)]
    }
}

impl Kernel for Gather {
    fn run(&self, x: &mut [Tensor], memory: &dyn Allocator, out: &mut Vec<Tensor>) -> Result<()> {
        self.inner.run(&mut self.inputs(x), memory, out)
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        self.inner.cost(&self.inputs(inputs))
    }
}

pub fn assign_slice(node: &Node) -> Built {
    let masks = Masks::of(node)?;
    let cost = move |x: &[Tensor]| {
        masks.view(x[0].shape(), &x[1..4]).map_or(0, |view| args::product(&view.dims) as u64)
    };
    updating(cost, move |x, memory| {
        let (variable, rest) = x.split_at_mut(1);
        let variable = &mut variable[0];
        let value = &rest[3];
        let view = masks.view(variable.shape(), &rest[..3])?;
        if view.dims.contains(&0) {
            return Ok(());
        }
        // The value's extra leading dimensions must be 1, and are ignored.
        let extra = value.shape().len().saturating_sub(view.dims.len());
        let (front, own) = value.shape().split_at(extra);
        let fits = |(&own, &len): (&usize, &usize)| own == len || own == 1;
        ensure!(
            args::product(front) == 1 && own.iter().rev().zip(view.dims.iter().rev()).all(fits),
            InvalidArgument,
            "cannot broadcast {value:?} to a slice of {:?}",
            view.dims
        );
        let mut strides = PerDim::from_elem(0, view.dims.len() - own.len());
        let dense = own.iter().zip(row_major(own));
        strides.extend(dense.map(|(&len, stride)| if len == 1 { 0 } else { stride }));
        let mut walk = Walk::new(&view.dims, [&view.strides, &strides]);
        if value.dtype() == DType::String {
            return scatter::replace_strings(
                variable,
                value,
                walk.offsets([view.start, 0]),
                memory,
            );
        }
        let size = width(value.dtype());
        let last = walk.pop();
        let (turns, run) =
            if last.strides == [1, 1] { (1, last.len * size) } else { (last.len, size) };
        let mut target = Writable::new(variable, memory)?;
        for starts in walk.offsets([view.start, 0]) {
            for turn in 0..turns as isize {
                let to = starts[0].wrapping_add_signed(turn * last.strides[0]);
                let from = starts[1].wrapping_add_signed(turn * last.strides[1]);
                target[to * size..][..run].copy_from_slice(&bytes(value)[from * size..][..run]);
            }
        }
        Ok(())
    })
}

//! Ops that repeat elements.

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::Tensor;

use super::view::View;
use super::{by_width, strings};
use crate::args::{self, Ints, PerDim, product};
use crate::arithmetic::combine::Combine;
use crate::kernel::{Built, bytes, per_element, produce, single, sized};
use crate::number::numeric;
use crate::tensors::zeros;
use crate::walk::row_major;

/// Fills `out` with copies of one element.
pub fn repeat(element: &[u8], out: &mut [u8]) {
    fn fill<const W: usize>(element: &[u8], out: &mut [u8]) {
        out.as_chunks_mut::<W>().0.fill(element.as_chunks().0[0]);
    }
    by_width!(element.len(), fill(element, out));
}

pub fn fill(node: &Node) -> Built {
    let dims = |inputs: &[Tensor]| {
        let one = inputs[1].len() == 1 && inputs[1].shape().len() <= 1;
        ensure!(one, InvalidArgument, "the value must be a scalar, but is {:?}", inputs[1]);
        args::dims(&inputs[0], "the shape")
    };
    let kernel = sized(dims, |inputs, dims, memory| {
        produce(memory, inputs[1].dtype(), dims, |out| {
            repeat(bytes(&inputs[1]), out);
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// Zeroes the tensor even without `init`, or it would expose its memory's previous contents.
pub fn empty(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    let dims = |x: &[Tensor]| args::rank(&x[0], 1, "shape").and(args::dims(&x[0], "the shape"));
    sized(dims, move |_, dims, memory| zeros(dtype, dims, memory))
}

pub fn zeros_like(_: &Node) -> Built {
    single(per_element(1), |inputs, memory| zeros(inputs[0].dtype(), inputs[0].shape(), memory))
}

pub fn ones_like(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    let one = Combine::Mul.start(numeric(dtype))?;
    single(per_element(1), move |inputs, memory| {
        produce(memory, dtype, inputs[0].shape(), |out| {
            repeat(&one, out);
            Ok(())
        })
    })
}

pub fn tile(node: &Node) -> Built {
    let dims = |inputs: &[Tensor]| {
        let input = &inputs[0];
        let counts = args::list(&inputs[1], "multiples")?;
        let fits = counts.len() == input.shape().len();
        ensure!(fits, InvalidArgument, "{input:?} needs a multiple for each axis, not {counts:?}");
        let times = |(&len, count)| Ok(args::whole(count, "multiples")?.saturating_mul(len));
        input.shape().iter().zip(counts).map(times).collect()
    };
    let kernel = sized(dims, |inputs, dims, memory| {
        let input = &inputs[0];
        let mut view = View::default();
        for ((&len, stride), &whole) in input.shape().iter().zip(row_major(input.shape())).zip(dims)
        {
            view.push(whole / len.max(1), 0);
            view.push(len, stride);
        }
        view.read_as(input, dims, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn broadcast_to(node: &Node) -> Built {
    let kernel = sized(
        |x| args::dims(&x[1], "the shape"),
        |inputs, dims, memory| {
            let input = &inputs[0];
            let mut view = View::default();
            let mut own = input.shape().iter().zip(row_major(input.shape())).rev();
            for &whole in dims.iter().rev() {
                match own.next() {
                    None | Some((1, _)) => view.push(whole, 0),
                    Some((&len, stride)) if len == whole => view.push(whole, stride),
                    _ => bail!(InvalidArgument, "cannot broadcast {input:?} to {dims:?}"),
                }
            }
            ensure!(own.len() == 0, InvalidArgument, "cannot broadcast {input:?} to {dims:?}");
            view.dims.reverse();
            view.strides.reverse();
            view.read(input, memory)
        },
    );
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn one_hot(node: &Node) -> Built {
    let axis = node.attrs.get_or("axis", -1)?;
    let place = move |indices: &Tensor| -> Result<usize> {
        match args::index(axis, indices.shape().len() + 1) {
            Some(place) if axis >= -1 => Ok(place),
            _ => bail!(InvalidArgument, "cannot give {indices:?} an axis {axis}"),
        }
    };
    let dims = move |inputs: &[Tensor]| {
        inputs[1..].iter().try_for_each(|it| args::rank(it, 0, "the depth, like each value,"))?;
        let depth = args::whole(args::scalar(&inputs[1], "the depth")?, "the depth")?;
        let mut dims = PerDim::from_slice(inputs[0].shape());
        dims.insert(place(&inputs[0])?, depth);
        Ok(dims)
    };
    let kernel = sized(dims, move |inputs, dims, memory| {
        let indices = Ints::of(&inputs[0], "the indices")?;
        let axis = place(&inputs[0])?;
        let on = bytes(&inputs[2]);
        let depth = dims[axis];
        let inner = product(&dims[axis + 1..]);
        produce(memory, inputs[2].dtype(), dims, |out| {
            repeat(bytes(&inputs[3]), out);
            for at in 0..inputs[0].len() {
                let index = indices.get(at) as usize;
                if index < depth {
                    let hot = (at / inner * depth + index) * inner + at % inner;
                    out[hot * on.len()..][..on.len()].copy_from_slice(on);
                }
            }
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

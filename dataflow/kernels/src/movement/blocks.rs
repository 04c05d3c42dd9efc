//! Moving blocks of space into the batch or the channels, and back.

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Shape, Tensor};

use super::view::View;
use super::{pad, strings};
use crate::args::{self, PerDim};
use crate::kernel::{Built, bytes, per_element, produce, single, sized, width};

/// The block's shape, and the padding or crop of every axis.
fn block(inputs: &[Tensor]) -> Result<(PerDim<usize>, PerDim<[usize; 2]>)> {
    args::rank(&inputs[1], 1, "the block's shape")?;
    let input = &inputs[0];
    let block = args::dims(&inputs[1], "the block's shape")?;
    let fits = block.len() < input.shape().len() && !block.contains(&0);
    ensure!(fits, InvalidArgument, "{input:?} has no blocks of {block:?}");
    let mut margins = args::margins(&inputs[2], block.len(), "the margins")?;
    margins.insert(0, [0, 0]);
    margins.resize(input.shape().len(), [0, 0]);
    Ok((block, margins))
}

/// A view of a tensor of `dims` whose outer axes are the position within a block.
fn by_place(dims: &[usize], block: &[usize]) -> View {
    let mut view = View::default();
    let mut blocks = View::whole(dims);
    for (axis, &len) in (1..).zip(block) {
        view.push(len, blocks.strides[axis]);
        blocks.dims[axis] /= len;
        // The product overflows only if there are no elements to reach.
        blocks.strides[axis] = blocks.strides[axis].wrapping_mul(len as isize);
    }
    blocks.dims.into_iter().zip(blocks.strides).for_each(|(len, stride)| view.push(len, stride));
    view
}

pub fn space_to_batch(node: &Node) -> Built {
    let dims = |inputs: &[Tensor]| {
        let (block, margins) = block(inputs)?;
        let mut dims = pad::widened(inputs[0].shape(), &margins);
        for (axis, len) in (1..).zip(block) {
            let whole = dims[axis];
            let even = dims[axis].is_multiple_of(len);
            ensure!(even, InvalidArgument, "an axis of {whole} has no whole blocks of {len}");
            dims[0] = dims[0].saturating_mul(len);
            dims[axis] = whole / len;
        }
        Ok(dims)
    };
    let kernel = sized(dims, |inputs, dims, memory| {
        let (block, margins) = block(inputs)?;
        let padded = pad::surround(&inputs[0], &margins, &[0], memory)?;
        by_place(padded.shape(), &block).read_as(&padded, dims, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn batch_to_space(node: &Node) -> Built {
    let kernel = single(per_element(3), |inputs, memory| {
        let input = &inputs[0];
        let (block, crops) = block(inputs)?;
        let mut dims = PerDim::from_slice(input.shape());
        for (axis, &len) in (1..).zip(&block) {
            let even = dims[0].is_multiple_of(len);
            ensure!(
                even,
                InvalidArgument,
                "the batch of {input:?} has no whole blocks of {block:?}"
            );
            dims[0] /= len;
            dims[axis] = dims[axis].saturating_mul(len);
        }
        let fits = dims.iter().zip(&crops).all(|(&len, [before, after])| before + after <= len);
        ensure!(fits, InvalidArgument, "cannot crop {crops:?} from {dims:?}");
        let whole = produce(memory, input.dtype(), &dims, |out| {
            by_place(&dims, &block).write(bytes(input), width(input.dtype()), out);
            Ok(())
        })?;
        pad::interior(&dims, &crops).read(&whole, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// SpaceToDepth and DepthToSpace.
pub fn depth(node: &Node) -> Built {
    let side = node.attrs.get::<usize>("block_size")?;
    let deepens = node.op == "SpaceToDepth";
    ensure!((2..1 << 31).contains(&side), InvalidArgument, "block_size cannot be {side}");
    let format = node.attrs.get_or("data_format", "NHWC")?;
    ensure!(format == "NHWC", InvalidArgument, "data_format is '{format}', but must be NHWC");
    let kernel = single(per_element(1), move |inputs, memory| {
        let input = &inputs[0];
        let area = side * side;
        let (parts, dims) = match *input.shape() {
            [n, h, w, c] if deepens && h.is_multiple_of(side) && w.is_multiple_of(side) => {
                let h = h / side;
                let w = w / side;
                ([n, h, side, w, side, c], [n, h, w, c.saturating_mul(area)])
            }
            [n, h, w, c] if !deepens && c.is_multiple_of(area) => {
                let c = c / area;
                ([n, h, w, side, side, c], [n, h.saturating_mul(side), w.saturating_mul(side), c])
            }
            _ => bail!(InvalidArgument, "{input:?} has no whole blocks of {side} by {side}"),
        };
        View::whole(&Shape::new(&parts)?).permute(&[0, 1, 3, 2, 4, 5]).read_as(input, &dims, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn reverse_sequence(node: &Node) -> Built {
    let time: usize = node.attrs.get("seq_dim")?;
    let batch: usize = node.attrs.get_or("batch_dim", 0)?;
    let kernel = single(per_element(2), move |inputs, memory| {
        let input = &inputs[0];
        let dims = inputs[0].shape();
        let lens = &inputs[1];
        let fits = time != batch && time.max(batch) < dims.len() && lens.shape() == [dims[batch]];
        ensure!(
            fits,
            InvalidArgument,
            "axis {batch} of {input:?} has no {lens:?} along axis {time}"
        );
        let ints = args::Ints::of(lens, "the lengths")?;
        (0..lens.len())
            .try_for_each(|at| args::within(ints.get(at), at, dims[time] + 1).map(drop))?;
        produce(memory, input.dtype(), dims, |out| {
            out.copy_from_slice(bytes(input));
            for at in 0..lens.len() {
                let len = ints.get(at) as usize;
                let part = View::whole(dims).narrow(batch, at, 1).narrow(time, 0, len);
                part.clone().reverse(time).copy(bytes(input), width(input.dtype()), &part, out);
            }
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

//! DynamicPartition and DynamicStitch.

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{BufferMut, Shape, Tensor, raw};

use super::strings;
use crate::args::{self, product};
use crate::kernel::{Built, bytes, multiple, per_element, produce, sized, width};

/// The shape of the part of `data` that belongs to each element of `indices`.
fn row_dims<'a>(data: &'a Tensor, indices: &Tensor) -> Result<&'a [usize]> {
    data.shape().strip_prefix(indices.shape()).ok_or_else(|| {
        error!(InvalidArgument, "the shape of {data:?} must start with that of {indices:?}")
    })
}

pub fn partition(node: &Node) -> Built {
    let ways = node.output_count();
    let kernel = multiple(node, per_element(2), move |inputs, memory, outputs| {
        let data = &inputs[0];
        let ids = inputs[1].as_slice::<i32>()?;
        let dims = row_dims(data, &inputs[1])?;
        let mut counts = vec![0; ways];
        for (at, &id) in ids.iter().enumerate() {
            counts[args::within(id.into(), at, ways)?] += 1;
        }
        let row = bytes(data).len().checked_div(ids.len()).unwrap_or(0);
        let parts = counts.iter().map(|count| Ok((0, BufferMut::new(memory, count * row)?)));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        for (at, &id) in ids.iter().enumerate() {
            let (filled, part) = &mut parts[id as usize];
            part[*filled..][..row].copy_from_slice(&bytes(data)[at * row..][..row]);
            *filled += row;
        }
        for ((_, part), count) in parts.into_iter().zip(counts) {
            let shape = Shape::new(&args::chain([&[count], dims]))?;
            outputs.push(raw::from_parts(data.dtype(), shape, part.freeze())?);
        }
        Ok(())
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// If an index repeats, its last row wins. A row that no index names is zero.
pub fn stitch(node: &Node) -> Built {
    let dims = |inputs: &[Tensor]| {
        let (indices, parts) = inputs.split_at(inputs.len() / 2);
        let dims = row_dims(&parts[0], &indices[0])?;
        let mut count = 0;
        for (indices, part) in indices.iter().zip(parts) {
            let fits = row_dims(part, indices)? == dims;
            ensure!(fits, InvalidArgument, "the rows of {part:?} are not of shape {dims:?}");
            for &index in indices.as_slice::<i32>()? {
                count = count.max(args::whole(index.into(), "the indices")? + 1);
            }
        }
        Ok(args::chain([&[count], dims]))
    };
    let kernel = sized(dims, |inputs, dims, memory| {
        let (indices, parts) = inputs.split_at(inputs.len() / 2);
        produce(memory, parts[0].dtype(), dims, |out| {
            out.fill(0);
            let row = product(&dims[1..]) * width(parts[0].dtype());
            for (indices, part) in indices.iter().zip(parts) {
                for (&index, from) in indices.as_slice::<i32>()?.iter().zip(bytes(part).chunks(row))
                {
                    out[index as usize * row..][..row].copy_from_slice(from);
                }
            }
            Ok(())
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

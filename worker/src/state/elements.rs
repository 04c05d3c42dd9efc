//! Helpers that lists, TensorArrays and queues share, for splitting tensors into elements and
//! joining them.

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::PartialShape;
use tensorlane_kernels::tensors;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

/// The most elements in one collection.
pub const MAX_ELEMENTS: usize = 1 << 22;

/// Checks that `number` is a valid element count.
pub fn count(number: i64) -> Result<usize> {
    let count = usize::try_from(number)
        .map_err(|_| error!(InvalidArgument, "there cannot be {number} elements"))?;
    ensure!(
        count <= MAX_ELEMENTS,
        ResourceExhausted,
        "{count} elements are more than the {MAX_ELEMENTS} allowed"
    );
    Ok(count)
}

/// Checks that `index` is in `0..len`.
pub fn index(index: i64, len: usize) -> Result<usize> {
    let place = usize::try_from(index).ok().filter(|&it| it < len);
    place.ok_or_else(|| error!(InvalidArgument, "there is no element {index} among {len}"))
}

pub fn merge(one: &PartialShape, other: &PartialShape) -> Result<PartialShape> {
    one.merge(other)
        .ok_or_else(|| error!(InvalidArgument, "elements cannot be both {one} and {other}"))
}

pub fn exactly(dims: &[usize]) -> PartialShape {
    dims.iter().copied().map(Some).collect()
}

/// The zeros that are read for an element that was never written.
pub fn zeros(dtype: DType, shape: &PartialShape, memory: &dyn Allocator) -> Result<Tensor> {
    let unknown = || {
        error!(
            InvalidArgument,
            "an element was never written, and its shape {shape} is not fully known"
        )
    };
    tensors::zeros(dtype, &shape.whole().ok_or_else(unknown)?, memory)
}

pub fn unstack(tensor: &Tensor, memory: &dyn Allocator) -> Result<Vec<Tensor>> {
    let scalar = || error!(InvalidArgument, "{tensor:?} has no axis to take apart");
    let (&rows, dims) = tensor.shape().split_first().ok_or_else(scalar)?;
    (0..count(rows as i64)?)
        .map(|row| tensors::rows(tensor, row..row + 1, memory)?.reshape(dims))
        .collect()
}

/// Cuts the first axis into parts of these lengths.
pub fn split(tensor: &Tensor, lengths: &[i64], memory: &dyn Allocator) -> Result<Vec<Tensor>> {
    count(lengths.len() as i64)?;
    let total = lengths.iter().try_fold(0usize, |sum, &it| sum.checked_add(it.try_into().ok()?));
    let fits = total.is_some() && total.as_ref() == tensor.shape().first();
    ensure!(
        fits,
        InvalidArgument,
        "the lengths do not add up to the first dimension of {tensor:?}"
    );
    let mut end = 0;
    let part = |&len: &i64| {
        end += len as usize;
        tensors::rows(tensor, end - len as usize..end, memory)
    };
    lengths.iter().map(part).collect()
}

/// Stacks elements of this dtype and shape, of which any that are `None` are zeros.
pub fn stack(
    elements: Vec<Option<Tensor>>,
    dtype: DType,
    shape: &PartialShape,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let shape = elements
        .iter()
        .flatten()
        .next()
        .map_or(Ok(shape.clone()), |it| merge(shape, &exactly(it.shape())))?;
    if elements.is_empty() {
        let dims = shape.whole().ok_or_else(|| {
            error!(
                InvalidArgument,
                "there are no elements, and their shape {shape} is not fully known"
            )
        })?;
        return tensors::zeros(dtype, &[vec![0], dims].concat(), memory);
    }
    let filler = elements.contains(&None).then(|| zeros(dtype, &shape, memory)).transpose()?;
    tensors::stack(
        &Vec::from_iter(elements.into_iter().filter_map(|it| it.or_else(|| filler.clone()))),
        memory,
    )
}

/// Concatenates elements along their first axis, and also returns their lengths. `rest` is their
/// shape after that axis.
pub fn concat(
    elements: &[Tensor],
    dtype: DType,
    rest: &PartialShape,
    memory: &dyn Allocator,
) -> Result<[Tensor; 2]> {
    let whole = if elements.is_empty() {
        stack(Vec::new(), dtype, rest, memory)?
    } else {
        tensors::concat(elements, memory)?
    };
    let lengths: Vec<_> =
        elements.iter().map(|it| it.shape().first().map_or(0, |&it| it as i64)).collect();
    Ok([whole, raw::from_slice(memory, &[lengths.len()], &lengths)?])
}

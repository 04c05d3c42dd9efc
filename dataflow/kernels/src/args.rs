//! Parsing the inputs that parameterise an op: axes, indices and shapes.

use tensorlane_base::{Result, bail, ensure, error};
pub use tensorlane_tensor::rules::PerDim;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor};

use crate::kernel::{produce, width};

/// The elements of an index tensor, whichever their width.
#[derive(Clone, Copy)]
pub enum Ints<'a> {
    I8(&'a [i8]),
    U8(&'a [u8]),
    I16(&'a [i16]),
    U16(&'a [u16]),
    I32(&'a [i32]),
    I64(&'a [i64]),
}

impl<'a> Ints<'a> {
    pub fn of(tensor: &'a Tensor, what: &str) -> Result<Self> {
        match tensor.dtype() {
            DType::I8 => tensor.as_slice().map(Self::I8),
            DType::U8 => tensor.as_slice().map(Self::U8),
            DType::U16 => tensor.as_slice().map(Self::U16),
            DType::I16 => tensor.as_slice().map(Self::I16),
            DType::I32 => tensor.as_slice().map(Self::I32),
            DType::I64 => tensor.as_slice().map(Self::I64),
            _ => bail!(InvalidArgument, "{what} must be int32 or int64, but is {tensor:?}"),
        }
    }

    #[inline]
    pub fn get(self, i: usize) -> i64 {
        match self {
            Self::I8(values) => values[i].into(),
            Self::U8(values) => values[i].into(),
            Self::U16(values) => values[i].into(),
            Self::I16(values) => values[i].into(),
            Self::I32(values) => values[i].into(),
            Self::I64(values) => values[i],
        }
    }
}

/// A tensor's one integer.
pub fn scalar(tensor: &Tensor, what: &str) -> Result<i64> {
    ensure!(tensor.len() == 1, InvalidArgument, "{what} must be one number, but is {tensor:?}");
    Ok(Ints::of(tensor, what)?.get(0))
}

/// A list with at most [`Shape::MAX_DIMS`] entries. A scalar counts as a list of one.
pub fn vector(tensor: &Tensor, what: &str) -> Result<PerDim<i64>> {
    let most = Shape::MAX_DIMS;
    let fits = tensor.shape().len() <= 1 && tensor.len() <= most;
    ensure!(fits, InvalidArgument, "{what} must be a list of up to {most}, but is {tensor:?}");
    let ints = Ints::of(tensor, what)?;
    Ok((0..tensor.len()).map(|i| ints.get(i)).collect())
}

/// As [`vector`], but rejects a scalar.
pub fn list(tensor: &Tensor, what: &str) -> Result<PerDim<i64>> {
    rank(tensor, 1, what)?;
    vector(tensor, what)
}

/// The dimensions that a vector lists. They make a valid shape.
pub fn dims(tensor: &Tensor, what: &str) -> Result<PerDim<usize>> {
    let dims = vector(tensor, what)?.into_iter().map(|len| whole(len, what));
    let dims = dims.collect::<Result<PerDim<_>>>()?;
    Shape::new(&dims).map(|_| dims)
}

/// The padding before and after each of `count` axes.
pub fn margins(tensor: &Tensor, count: usize, what: &str) -> Result<PerDim<[usize; 2]>> {
    let fits = tensor.shape() == [count, 2];
    ensure!(fits, InvalidArgument, "{what} must be of shape [{count}, 2], but is {tensor:?}");
    let ints = Ints::of(tensor, what)?;
    let get = |i| whole(ints.get(i), what);
    (0..count).map(|axis| Ok([get(2 * axis)?, get(2 * axis + 1)?])).collect()
}

pub fn whole(value: i64, what: &str) -> Result<usize> {
    value.try_into().map_err(|_| error!(InvalidArgument, "{what} cannot hold the negative {value}"))
}

/// Fails unless `tensor` has `rank` dimensions.
pub fn rank(tensor: &Tensor, rank: usize, what: &str) -> Result<()> {
    let fits = tensor.shape().len() == rank;
    ensure!(fits, InvalidArgument, "{what} must have {rank} dimensions, but is {tensor:?}");
    Ok(())
}

/// Checks that `index` is below `len`. `at` is its position among the indices, for the error.
#[inline]
pub fn within(index: i64, at: usize, len: usize) -> Result<usize> {
    let fits = (index as usize) < len;
    ensure!(fits, InvalidArgument, "index {index}, at position {at}, is not in [0, {len})");
    Ok(index as usize)
}

/// A tensor of an integer `dtype` that holds `values`, one for each element.
pub fn output(
    dtype: DType,
    dims: &[usize],
    values: impl IntoIterator<Item = usize>,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let most = match dtype {
        DType::I16 => i16::MAX as usize,
        DType::U16 => u16::MAX as usize,
        DType::I32 => i32::MAX as usize,
        DType::I64 => i64::MAX as usize,
        _ => bail!(InvalidArgument, "an index must be int32 or int64, not {dtype}"),
    };
    produce(memory, dtype, dims, |out| {
        for (out, value) in out.chunks_exact_mut(width(dtype)).zip(values) {
            ensure!(value <= most, InvalidArgument, "{value} is too large for {dtype}");
            out.iter_mut().zip(value.to_le_bytes()).for_each(|(out, byte)| *out = byte);
        }
        Ok(())
    })
}

/// Resolves an axis of `tensor`. A negative one counts from the end.
pub fn axis(axis: i64, tensor: &Tensor) -> Result<usize> {
    index(axis, tensor.shape().len())
        .ok_or_else(|| error!(InvalidArgument, "{tensor:?} has no axis {axis}"))
}

/// Resolves a position among `len`. A negative one counts from the end.
pub fn index(index: i64, len: usize) -> Option<usize> {
    let from_start = if index < 0 { index + len as i64 } else { index };
    usize::try_from(from_start).ok().filter(|&index| index < len)
}

/// The product of some dimensions of a checked shape, which cannot overflow.
#[inline]
pub fn product(dims: &[usize]) -> usize {
    dims.iter().product()
}

/// The concatenation of `parts`.
pub fn chain<const N: usize>(parts: [&[usize]; N]) -> PerDim<usize> {
    parts.into_iter().flatten().copied().collect()
}

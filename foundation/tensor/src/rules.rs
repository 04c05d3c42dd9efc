//! Dtype promotion and broadcasting, shared by the CPU and GPU kernels.

use smallvec::SmallVec;

use crate::DType;

/// One value for each dimension of a tensor, on the stack for all usual ranks.
pub type PerDim<T> = SmallVec<[T; 6]>;

/// The dtype in which elements of `dtype` are computed.
#[inline]
pub fn compute_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// The shape that all of `shapes` broadcast to, or `None` if they are incompatible.
pub fn common_dims<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Option<PerDim<usize>> {
    let mut reversed = PerDim::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), 1);
        for (common, &len) in reversed.iter_mut().zip(shape.iter().rev()) {
            match (*common, len) {
                (1, _) => *common = len,
                (common, _) if len == common || len == 1 => {}
                _ => return None,
            }
        }
    }
    reversed.reverse();
    Some(reversed)
}

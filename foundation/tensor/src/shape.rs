//! Dimensions whose product is known not to overflow.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorlane_base::{Result, ensure, error};

use crate::DType;

/// A tensor's dimensions, outermost first. No product of any of them exceeds `i64::MAX`.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Shape {
    dims: SmallVec<[usize; 4]>,
    /// In a tensor of records, what the last axis holds, if its maker has said.
    fields: Option<Fields>,
}

/// The text that describes a record's fields. It is compared and carried, and only a binding reads it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fields(Arc<String>);

impl Fields {
    /// The most bytes of text.
    pub const MAX_LEN: usize = 256 << 10;

    /// `None` for an empty text.
    pub fn new(text: &str) -> Result<Option<Self>> {
        let len = text.len();
        let most = Self::MAX_LEN;
        ensure!(
            len <= most,
            InvalidArgument,
            "describing a record's fields takes {len} bytes; the most is {most}"
        );
        Ok((len > 0).then(|| Self(Arc::new(text.into()))))
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Fails if both a tensor and its destination describe their fields, and differ.
    pub fn check_fit(tensor: Option<&Self>, destination: Option<&Self>) -> Result<()> {
        let Some((tensor, destination)) = tensor.zip(destination) else { return Ok(()) };
        ensure!(
            tensor == destination,
            InvalidArgument,
            "its records have the fields {:.400}, but the destination's have {:.400}",
            tensor.0,
            destination.0
        );
        Ok(())
    }
}

impl Shape {
    /// The most dimensions, as in NumPy.
    pub const MAX_DIMS: usize = 64;

    /// Checks `dims` and keeps them.
    #[inline]
    pub fn new(dims: &[usize]) -> Result<Self> {
        Self::from_fn(dims.len(), |at| dims[at])
    }

    /// That of a vector, or with no length that of a scalar.
    #[inline(always)]
    pub fn of_vector(len: Option<u32>) -> Self {
        let padded = [len.unwrap_or(0) as usize, 0, 0, 0];
        Self { dims: SmallVec::from_buf_and_len(padded, len.is_some().into()), fields: None }
    }

    /// As [`new`](Self::new), with `count` dimensions from `dim`.
    #[inline(always)]
    pub fn from_fn(count: usize, dim: impl Fn(usize) -> usize) -> Result<Self> {
        let max = Self::MAX_DIMS;
        ensure!(count <= max, InvalidArgument, "a shape has {count} dimensions; the most is {max}");
        // Zeros are skipped so that the strides of an empty tensor cannot overflow either.
        let product =
            (0..count).try_fold(1usize, |product, at| product.checked_mul(dim(at).max(1)));
        let fits = product.is_some_and(|product| i64::try_from(product).is_ok());
        ensure!(
            fits,
            InvalidArgument,
            "the shape {} has too many elements",
            Self::unchecked(count, dim)
        );
        Ok(Self::unchecked(count, dim))
    }

    #[inline(always)]
    fn unchecked(count: usize, dim: impl Fn(usize) -> usize) -> Self {
        if count > 4 {
            return Self { dims: (0..count).map(dim).collect(), fields: None };
        }
        // A fixed-size copy: `from_slice` calls memcpy, which costs as much as a small send.
        let padded = std::array::from_fn(|at| if at < count { dim(at) } else { 0 });
        Self { dims: SmallVec::from_buf_and_len(padded, count), fields: None }
    }

    /// The same dimensions, of records with these fields.
    #[inline]
    #[must_use]
    pub fn with_fields(mut self, fields: Option<&Fields>) -> Self {
        self.fields = fields.cloned();
        self
    }

    /// What the last axis of a tensor of records holds.
    #[inline]
    pub fn fields(&self) -> Option<&Fields> {
        self.fields.as_ref()
    }

    /// A vector's shape. `len` must be the length of something in memory, so it needs no check.
    pub(crate) fn vector(len: usize) -> Self {
        Self::unchecked(1, |_| len)
    }

    /// The number of elements: 1 for a scalar.
    #[inline]
    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    /// The bytes in a tensor of this shape. Fails for strings, which have no fixed size.
    #[inline(always)]
    pub fn bytes(&self, dtype: DType) -> Result<usize> {
        let size = dtype
            .size()
            .ok_or_else(|| error!(InvalidArgument, "a string tensor has no fixed element size"))?;
        let bytes = self.elements().checked_mul(size).filter(|&n| isize::try_from(n).is_ok());
        bytes.ok_or_else(|| error!(InvalidArgument, "a {dtype}{self} tensor has too many bytes"))
    }
}

impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        Self::unchecked(self.len(), |at| self[at]).with_fields(self.fields())
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.dims
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self.dims[..])
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_empties_and_sizes_past_4_gib() {
        assert_eq!(Shape::new(&[]).unwrap().bytes(DType::Complex128), Ok(16));
        assert_eq!(Shape::new(&[3, 0, 2]).unwrap().bytes(DType::F32), Ok(0));
        assert_eq!(
            Shape::new(&[1 << 16, 1 << 16, 1, 1, 3]).unwrap().bytes(DType::F16),
            Ok(6 << 32)
        );
    }

    #[test]
    fn overflow_is_refused_even_beside_a_zero() {
        assert!(Shape::new(&[1 << 32, 1 << 31]).is_err());
        assert!(Shape::new(&[0, 1 << 40, 1 << 40]).is_err());
        assert!(Shape::new(&[1 << 62]).unwrap().bytes(DType::F32).is_err());
        assert!(Shape::new(&[1; 65]).is_err());
    }
}

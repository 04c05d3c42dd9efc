//! Rectangular parts of a tensor.

use std::fmt;
use std::ops::Range;

use tensorlane_base::{Context, Result, ensure, error};
use tensorlane_tensor::Shape;

use crate::proto::TensorSliceProto;
use crate::proto::tensor_slice_proto::Extent;

/// A range of each dimension of a tensor, with the shape of the whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    whole: Shape,
    /// Kept as given, since `-` and `0,N` make different keys. Each is within `whole`.
    extents: Vec<Extent>,
}

impl Slice {
    /// Parses one of an op's `shape_and_slices`: `4 5 2,2:-` is the last two rows of a 4 by 5
    /// tensor. An empty one means the whole of any tensor, and gives `None`.
    pub fn parse(text: &[u8]) -> Result<Option<Self>> {
        if text.is_empty() {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(text);
        let extent = |extent: &str| match extent.split_once(',') {
            Some((start, length)) => Some(Extent {
                start: start.parse().ok()?,
                length: Some(length.parse().ok().filter(|&length| length > 0)?),
            }),
            None => (extent == "-").then(Extent::default),
        };
        let parts = || {
            let most = Shape::MAX_DIMS + 1;
            let (dims, extents) = text.rsplit_once(' ')?;
            let dims: Option<Vec<_>> = dims.split(' ').take(most).map(|n| n.parse().ok()).collect();
            dims.zip(extents.split(':').take(most).map(extent).collect())
        };
        parts()
            .ok_or_else(|| error!(InvalidArgument, "expected a shape and a slice like '4 5 2,2:-'"))
            .and_then(|(dims, extents)| Self::new(Shape::new(&dims)?, extents).map(Some))
            .context(|| format!("the slice '{text:.200}'"))
    }

    pub(super) fn new(whole: Shape, extents: Vec<Extent>) -> Result<Self> {
        let count = extents.len();
        let fits = count == whole.len();
        ensure!(fits, InvalidArgument, "{count} ranges do not fit the shape {whole}");
        for (axis, (&Extent { start, length }, &dim)) in extents.iter().zip(&*whole).enumerate() {
            let inside = length.map_or(start == 0, |length| {
                start >= 0 && (0..=dim as i64 - start).contains(&length)
            });
            ensure!(inside, InvalidArgument, "the range of axis {axis} is outside {whole}");
        }
        Ok(Self { whole, extents })
    }

    pub(super) fn all(whole: Shape) -> Self {
        Self { extents: vec![Extent::default(); whole.len()], whole }
    }

    pub(super) fn whole(&self) -> &Shape {
        &self.whole
    }

    fn range(&self, axis: usize) -> Range<usize> {
        let Extent { start, length } = self.extents[axis];
        start as usize..length.map_or(self.whole[axis], |length| (start + length) as usize)
    }

    /// The shape of the part.
    pub(super) fn dims(&self) -> Vec<usize> {
        (0..self.whole.len()).map(|axis| self.range(axis).len()).collect()
    }

    pub(super) fn to_proto(&self) -> TensorSliceProto {
        TensorSliceProto { extent: self.extents.clone() }
    }

    fn common<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Range<usize>> + 'a {
        let ranges = (0..self.whole.len()).map(|axis| (self.range(axis), other.range(axis)));
        ranges.map(|(a, b)| a.start.max(b.start)..a.end.min(b.end))
    }

    /// Whether two slices of one tensor have an element in common.
    pub(super) fn intersects(&self, other: &Self) -> bool {
        self.common(other).all(|range| !range.is_empty())
    }

    /// How many elements two slices of one tensor have in common.
    pub(super) fn overlap(&self, other: &Self) -> usize {
        self.common(other).map(|range| range.len()).product()
    }

    /// Calls `visit`, in order, for each run of elements that is contiguous in both slices, with
    /// its offset in `self`, its offset in `other` and its length.
    pub(super) fn runs(
        &self,
        other: &Self,
        visit: &mut dyn FnMut(usize, usize, usize) -> Result<()>,
    ) -> Result<()> {
        if !self.intersects(other) {
            return Ok(());
        }
        let common: Vec<_> = self.common(other).collect();
        // A run spans the last axis on which the slices differ, and all later axes.
        let outer = (0..common.len()).rfind(|&axis| self.range(axis) != other.range(axis));
        let outer = outer.unwrap_or(0);
        let len = common[outer..].iter().map(Range::len).product();
        let mut index: Vec<_> = common.iter().map(|range| range.start).collect();
        loop {
            visit(self.position(&index), other.position(&index), len)?;
            let Some(axis) = (0..outer).rfind(|&axis| index[axis] + 1 < common[axis].end) else {
                return Ok(());
            };
            index[axis] += 1;
            (axis + 1..outer).for_each(|inner| index[inner] = common[inner].start);
        }
    }

    fn position(&self, index: &[usize]) -> usize {
        index.iter().enumerate().fold(0, |position, (axis, at)| {
            let range = self.range(axis);
            position * range.len() + (at - range.start)
        })
    }

    /// The index key of this slice of the tensor `name`, in TensorFlow's OrderedCode.
    pub(super) fn key(&self, name: &[u8]) -> Vec<u8> {
        let mut key = vec![0];
        for &byte in name {
            key.push(byte);
            if matches!(byte, 0 | u8::MAX) {
                key.push(!byte);
            }
        }
        key.extend([0, 1]);
        match self.extents.len() {
            0 => key.push(0),
            rank => key.extend([1, rank as u8]),
        }
        for number in self.extents.iter().flat_map(|it| [it.start, it.length.unwrap_or(-1)]) {
            // A signed OrderedCode number: big-endian, seven bits a byte, with the length in unary
            // in the leading bits.
            let len = (i64::BITS - number.max(!number).leading_zeros()) as usize / 7 + 1;
            let code = i128::from(number) ^ (((1 << len) - 1) << (7 * len));
            key.extend(&code.to_be_bytes()[size_of::<i128>() - len..]);
        }
        key
    }
}

/// As in `[2:4, 0:5] of [4, 5]`.
impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = (0..self.whole.len()).map(|axis| self.range(axis));
        let ranges: Vec<_> = ranges.map(|range| format!("{}:{}", range.start, range.end)).collect();
        write!(f, "[{}] of {}", ranges.join(", "), self.whole)
    }
}

//! Shapes that are only partly known.

use std::fmt;

use tensorlane_formats::proto::TensorShapeProto;

/// The shapes that a placeholder takes. The default takes any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartialShape(Option<Vec<Option<usize>>>);

impl PartialShape {
    /// The dimensions, each `None` if it is unknown; or `None` if the rank is unknown.
    pub fn dims(&self) -> Option<&[Option<usize>]> {
        self.0.as_deref()
    }

    /// The shape, if it is fully defined.
    pub fn whole(&self) -> Option<Vec<usize>> {
        self.dims()?.iter().copied().collect()
    }

    /// The most general shape that satisfies both, or `None` if they are incompatible.
    pub fn merge(&self, other: &Self) -> Option<Self> {
        let (Some(ours), Some(theirs)) = (self.dims(), other.dims()) else {
            return Some(Self(self.0.clone().or_else(|| other.0.clone())));
        };
        let both =
            |(a, b): (&Option<usize>, &Option<usize>)| (a.or(*b) == b.or(*a)).then_some(a.or(*b));
        let dims = ours.iter().zip(theirs).map(both).collect::<Option<_>>()?;
        (ours.len() == theirs.len()).then_some(Self(Some(dims)))
    }

    /// Whether `shape` is one of these shapes.
    pub fn admits(&self, shape: &[usize]) -> bool {
        self.dims().is_none_or(|dims| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(want, &got)| want.is_none_or(|want| want == got))
        })
    }
}

impl FromIterator<Option<usize>> for PartialShape {
    fn from_iter<I: IntoIterator<Item = Option<usize>>>(dims: I) -> Self {
        Self(Some(dims.into_iter().collect()))
    }
}

impl From<&TensorShapeProto> for PartialShape {
    fn from(proto: &TensorShapeProto) -> Self {
        let dims = proto.dim.iter().map(|dim| dim.size.try_into().ok());
        Self((!proto.unknown_rank).then(|| dims.collect()))
    }
}

/// As `[?, 64]`, or `[...]` for any shape.
impl fmt::Display for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = self.dims() else { return f.pad("[...]") };
        let dims: Vec<_> =
            dims.iter().map(|dim| dim.map_or("?".into(), |n| n.to_string())).collect();
        f.pad(&format!("[{}]", dims.join(", ")))
    }
}

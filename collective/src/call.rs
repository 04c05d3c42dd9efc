//! What a member asks for, which all must agree on.

use std::fmt;
use std::ops::Range;

use tensorlane_tensor::DType;

/// How the members' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Integers wrap around.
    Sum,
    /// Integers wrap around.
    Product,
    /// NaN if any is. Of bools, whether all are true. Not for complex numbers.
    Min,
    /// NaN if any is. Of bools, whether any is true. Not for complex numbers.
    Max,
    /// The sum over the number of members. Not for integers.
    Mean,
}

/// Which operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    /// What comes before a broadcast whose root is not known.
    FindSource,
    GpuAllReduce,
    GpuBroadcast,
    /// The turn of a call whose arguments a binding has refused.
    Refused,
}

const KINDS: [&str; 11] = [
    "barrier",
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "all_to_all",
    "broadcast",
    "all_reduce_gpu",
    "broadcast_gpu",
    "a call with a wrong argument",
];
const REDUCES: [&str; 5] = ["sum", "product", "min", "max", "mean"];

/// A call without its memory.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// Which operation.
    pub kind: Kind,
    /// How it combines elements, if it does.
    pub reduce: Option<Reduce>,
    /// A member's place in the group, or 0 if it has no root.
    pub root: usize,
}

impl Operation {
    /// One that only moves elements.
    #[inline]
    pub fn moving(kind: Kind, root: usize) -> Self {
        Self { kind, reduce: None, root }
    }

    /// One that combines them.
    #[inline]
    pub fn reducing(kind: Kind, reduce: Reduce, root: usize) -> Self {
        Self { kind, reduce: Some(reduce), root }
    }

    /// Whether the member at `index` gets a result.
    #[inline]
    pub fn has_result(&self, index: usize) -> bool {
        match self.kind {
            Kind::Reduce => index == self.root,
            Kind::Broadcast => index != self.root,
            _ => true,
        }
    }

    #[inline]
    pub(crate) fn on(self, dtype: DType, len: usize) -> Call {
        Call { kind: self.kind, reduce: self.reduce, dtype, len, root: self.root }
    }
}

/// What the members must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Which operation.
    pub kind: Kind,
    /// How it combines elements, if it does.
    pub reduce: Option<Reduce>,
    /// Never a string.
    pub dtype: DType,
    /// The elements that each member gives.
    pub len: usize,
    /// A member's place in the group.
    pub root: usize,
}

impl Call {
    #[inline]
    pub(crate) fn width(&self) -> usize {
        self.dtype.size().unwrap_or(1)
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.len * self.width()
    }

    /// The bytes that are `member`'s when the elements are shared as equally as can be.
    pub fn part(&self, member: usize, members: usize) -> Range<usize> {
        let start = |member: usize| {
            (self.len as u128 * member as u128 / members as u128) as usize * self.width()
        };
        start(member)..start(member + 1)
    }

    #[inline]
    pub(crate) fn sign(&self, layout: u32, terms: u32) -> Signature {
        let what = self.kind as u8 | self.reduce.map_or(0, |it| it as u8 + 1) << 4;
        let mut bytes = [what, self.dtype as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        bytes[2..4].copy_from_slice(&(self.root as u16).to_le_bytes());
        bytes[4..10].copy_from_slice(&(self.len as u64).to_le_bytes()[..6]);
        bytes[10..13].copy_from_slice(&layout.to_le_bytes()[..3]);
        bytes[13..].copy_from_slice(&terms.to_le_bytes()[..3]);
        Signature(bytes)
    }
}

/// A call, with hashes of its group's layout and terms, as they travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature(pub [u8; Self::LEN]);

impl Signature {
    pub const LEN: usize = 16;

    pub fn has_call_of(&self, other: &Self) -> bool {
        self.0[..10] == other.0[..10]
    }

    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.0[10..13] == other.0[10..13]
    }
}

/// As `reduce(sum, 8 of float32, root 2)`. A peer's may hold anything.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [what, dtype, low, high, rest @ ..] = self.0;
        let len = rest[..6].iter().rfold(0, |len, &byte| len << 8 | u64::from(byte));
        let kind = usize::from(what & 15);
        let reduce = usize::from(what >> 4);
        if kind == Kind::Refused as usize {
            return f.write_str(KINDS[kind]);
        }
        write!(f, "{}(", KINDS.get(kind).unwrap_or(&"unknown"))?;
        if let Some(reduce) = reduce.checked_sub(1).and_then(|it| REDUCES.get(it)) {
            write!(f, "{reduce}, ")?;
        }
        if kind != Kind::Barrier as usize {
            let dtype = DType::from_code(dtype.into()).map_or("unknown", DType::name);
            write!(f, "{len} of {dtype}")?;
        }
        if [Kind::Reduce, Kind::Broadcast, Kind::GpuBroadcast].iter().any(|&it| it as usize == kind)
        {
            write!(f, ", root {}", u16::from_le_bytes([low, high]))?;
        }
        f.write_str(")")
    }
}

//! What a member asks for, which all must agree on.

use std::fmt;

use tensorlane_base::{Error, ErrorKind, Rank};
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
    /// The bits that are set in all. For integers and bools.
    BitAnd,
    /// The bits that are set in any. For integers and bools.
    BitOr,
    /// The bits that are set in an odd number. For integers and bools.
    BitXor,
}

const REDUCES: [&str; 8] = ["sum", "product", "min", "max", "mean", "band", "bor", "bxor"];

/// Which operation. Those that end in `V` have a number of rows for each member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    AllReduce,
    /// The least or the greatest of each element, with its location.
    AllReduceLoc,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Scan,
    ExclusiveScan,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    GatherV,
    Scatter,
    ScatterV,
    AllToAll,
    AllToAllV,
    Split,
    /// What comes before a broadcast whose root is not known.
    FindSource,
    /// The turn of a call whose arguments a binding has refused.
    Refused,
}

impl Kind {
    /// Whether each member has its own number of rows.
    #[inline]
    pub fn has_counts(self) -> bool {
        use Kind::*;
        matches!(self, ReduceScatterV | AllGatherV | GatherV | ScatterV | AllToAllV)
    }
}

/// What a description of a call says after its name.
#[derive(Clone, Copy, PartialEq)]
enum Size {
    None,
    Elements,
    Rows,
}

/// By kind: its name, its size, and whether it has a root.
const KINDS: [(&str, Size, bool); 20] = [
    ("barrier", Size::None, false),
    ("all_reduce", Size::Elements, false),
    ("all_reduce_loc", Size::Elements, false),
    ("reduce", Size::Elements, true),
    ("reduce_scatter", Size::Elements, false),
    ("reduce_scatterv", Size::Elements, false),
    ("scan", Size::Elements, false),
    ("exclusive_scan", Size::Elements, false),
    ("broadcast", Size::Elements, true),
    ("all_gather", Size::Elements, false),
    ("all_gatherv", Size::Rows, false),
    ("gather", Size::Elements, true),
    ("gatherv", Size::Rows, true),
    ("scatter", Size::Elements, true),
    ("scatterv", Size::Rows, true),
    ("all_to_all", Size::Elements, false),
    ("all_to_allv", Size::Rows, false),
    ("split", Size::None, false),
    ("broadcast", Size::Elements, false),
    ("a call with a wrong argument", Size::None, false),
];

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
            Kind::Barrier | Kind::Refused => false,
            Kind::Reduce | Kind::Gather | Kind::GatherV => index == self.root,
            Kind::Broadcast => index != self.root,
            _ => true,
        }
    }

    /// How it travels, for `len` elements, and with the hashes of its group's layout and of anything
    /// else that the members must agree on.
    #[inline]
    pub(crate) fn sign(self, dtype: DType, len: usize, layout: u32, terms: u32) -> Signature {
        let reduce = self.reduce.map_or(0, |it| it as u64 + 1);
        let what = self.kind as u64 | reduce << 8 | (dtype as u64) << 16;
        let low = what | (len as u64) << 24;
        let hashes = u64::from(layout & 0xff_ffff) << 16 | u64::from(terms & 0xff_ffff) << 40;
        let high = u64::from(self.root as u16) | hashes;
        Signature((u128::from(low) | u128::from(high) << 64).to_le_bytes())
    }
}

/// A call as it travels: its kind, reduction and dtype in a byte each, its length in 5, its root in 2,
/// and two hashes in 3 each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature(pub [u8; 16]);

/// The bit of a signature's kind that says that the call's memory is on the GPU.
const ON_GPU: u8 = 0x80;

impl Signature {
    /// The same call on GPU memory, which does not match one on the host.
    pub fn on_gpu(mut self) -> Self {
        self.0[0] |= ON_GPU;
        self
    }

    /// The error of rank `me`, whose call this is, for another's.
    #[cold]
    pub fn mismatch(self, me: Rank, other: Rank, theirs: Self) -> Error {
        let why = if self.0[10..13] != theirs.0[10..13] {
            format!(
                "rank {me} and rank {other} differ on its members, their order or the transport"
            )
        } else if self.0[..10] != theirs.0[..10] {
            format!("rank {me} called {self}, but rank {other} called {theirs}")
        } else if self.0[0] & !ON_GPU == Kind::ReduceScatterV as u8 {
            format!("rank {me} and rank {other} called {self} with different counts")
        } else {
            format!("rank {other} called {theirs} too, but with another shape, record or final_op")
        };
        Error::new(ErrorKind::InvalidArgument, why)
    }
}

/// As `reduce(sum, 8 of float32, root 2)`. A peer's may hold anything.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, reduce, dtype, rest @ ..] = self.0;
        let place = if kind & ON_GPU == 0 { "" } else { "_gpu" };
        let kind = kind & !ON_GPU;
        let len = rest[..5].iter().rfold(0, |len, &byte| len << 8 | u64::from(byte));
        let unknown = ("unknown", Size::None, false);
        let (name, size, has_root) = KINDS.get(usize::from(kind)).copied().unwrap_or(unknown);
        if kind == Kind::Refused as u8 {
            return f.write_str(name);
        }
        write!(f, "{name}{place}(")?;
        if let Some(reduce) = usize::from(reduce).checked_sub(1).and_then(|it| REDUCES.get(it)) {
            write!(f, "{reduce}, ")?;
        }
        let dtype = DType::from_number(dtype.into()).map_or("unknown", DType::name);
        match size {
            Size::None => {}
            Size::Elements => write!(f, "{len} of {dtype}")?,
            Size::Rows => write!(f, "rows of {len} {dtype}")?,
        }
        if has_root {
            write!(f, ", root {}", u16::from_le_bytes([rest[5], rest[6]]))?;
        }
        f.write_str(")")
    }
}

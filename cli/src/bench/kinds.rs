//! The benchmarks, and the choices that they take.

use clap::ValueEnum;
use tensorlane::binding::Kind;
use tensorlane::{DType, Reduce};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Bench {
    /// Everything that a new cluster needs, ending with a report
    Accept,
    /// Latency and bandwidth between all pairs of hosts, each rail apart
    Links,
    /// Print, plot or compare the files that --json wrote, and run nothing
    Show,
    /// Half a round trip
    Latency,
    /// One of a stream of tensors
    Bandwidth,
    /// The same for small tensors, between all pairs at once
    Rate,
    /// One read of a published tensor
    Get,
    /// One tensor from every rank to one
    Incast,
    /// One tensor from each rank to the next, in a ring
    Sendrecv,
    /// Connecting a pair, and its first round trip
    Connect,
    /// Forming a new world of all ranks
    Join,
    /// Registering a buffer with the devices of a connection
    Register,
    /// One barrier
    Barrier,
    /// One reduction, for all ranks
    Allreduce,
    /// One minimum or maximum with its location, for all ranks
    Allreduceloc,
    /// One reduction, for the root
    Reduce,
    /// One reduce-scatter, whose input has the given size
    Reducescatter,
    /// One inclusive scan
    Scan,
    /// One exclusive scan
    Exscan,
    /// One broadcast
    Broadcast,
    /// One all-gather, whose result has the given size
    Allgather,
    /// One gather, whose result has the given size
    Gather,
    /// One scatter, whose input has the given size
    Scatter,
    /// One all-to-all, whose input has the given size
    Alltoall,
    /// As reducescatter, with a count for each rank
    Reducescatterv,
    /// As allgather, with a count for each rank
    Allgatherv,
    /// As gather, with a count for each rank
    Gatherv,
    /// As scatter, with a count for each rank
    Scatterv,
    /// As alltoall, with a count for each rank
    Alltoallv,
    /// One graph step in which a tensor hops 100 times between two workers
    Step,
    /// One eager op on another worker, with its input sent and its result read back
    Eager,
    /// The same for a remote function
    Function,
}

impl Bench {
    pub fn collective(self) -> Option<Kind> {
        Some(match self {
            Self::Barrier => Kind::Barrier,
            Self::Allreduce => Kind::AllReduce,
            Self::Allreduceloc => Kind::AllReduceLoc,
            Self::Reduce => Kind::Reduce,
            Self::Reducescatter => Kind::ReduceScatter,
            Self::Scan => Kind::Scan,
            Self::Exscan => Kind::ExclusiveScan,
            Self::Broadcast => Kind::Broadcast,
            Self::Allgather => Kind::AllGather,
            Self::Gather => Kind::Gather,
            Self::Scatter => Kind::Scatter,
            Self::Alltoall => Kind::AllToAll,
            Self::Reducescatterv => Kind::ReduceScatterV,
            Self::Allgatherv => Kind::AllGatherV,
            Self::Gatherv => Kind::GatherV,
            Self::Scatterv => Kind::ScatterV,
            Self::Alltoallv => Kind::AllToAllV,
            _ => return None,
        })
    }

    /// The same benchmark without counts.
    pub fn with_equal_parts(self) -> Self {
        match self {
            Self::Reducescatterv => Self::Reducescatter,
            Self::Allgatherv => Self::Allgather,
            Self::Gatherv => Self::Gather,
            Self::Scatterv => Self::Scatter,
            Self::Alltoallv => Self::Alltoall,
            other => other,
        }
    }

    /// Whether it is one sweep over sizes.
    pub fn is_sweep(self) -> bool {
        !matches!(self, Self::Accept | Self::Links | Self::Show)
    }

    /// Whether it is between two ranks.
    pub fn has_pair(self) -> bool {
        self.has_many_pairs()
            || self.runs_graphs()
            || matches!(self, Self::Connect | Self::Register)
    }

    /// Whether many pairs can run it at once.
    pub fn has_many_pairs(self) -> bool {
        matches!(self, Self::Latency | Self::Bandwidth | Self::Rate | Self::Get)
    }

    /// Whether senders go on without waiting for each tensor to arrive.
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Bandwidth | Self::Rate | Self::Incast | Self::Sendrecv)
    }

    /// Whether it moves tensors by the calls of a world or of a group.
    pub fn moves_tensors(self) -> bool {
        self.has_many_pairs() || self.is_stream() || self.has_dtype()
    }

    pub fn has_size(self) -> bool {
        !matches!(self, Self::Barrier | Self::Connect | Self::Join | Self::Show)
    }

    pub fn has_dtype(self) -> bool {
        self.collective().is_some() && self != Self::Barrier
    }

    pub fn reduces(self) -> bool {
        use Bench::*;
        matches!(
            self.with_equal_parts(),
            Allreduce | Allreduceloc | Reduce | Reducescatter | Scan | Exscan
        )
    }

    pub fn has_root(self) -> bool {
        matches!(
            self.with_equal_parts(),
            Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter
        )
    }

    /// Whether a tensor is divided among the ranks.
    pub fn has_parts(self) -> bool {
        use Bench::*;
        matches!(self.with_equal_parts(), Reducescatter | Allgather | Gather | Scatter | Alltoall)
    }

    /// Whether every rank is a worker that runs graphs.
    pub fn runs_graphs(self) -> bool {
        matches!(self, Self::Step | Self::Eager | Self::Function)
    }

    /// Bus bandwidth over bandwidth among `ranks` ranks, as nccl-tests define it: what the busiest link
    /// must carry for each byte of the size.
    pub fn bus_factor(self, ranks: usize) -> Option<f64> {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce | Self::Allreduceloc => Some(2.0 * others),
            _ if self.has_parts() => Some(others),
            _ => (self.has_dtype() || self == Self::Sendrecv).then_some(1.0),
        }
    }

    /// The bytes by which the size goes up, among `ranks` ranks. Any other is rounded up.
    pub fn grain(self, dtype: Number, ranks: usize) -> usize {
        match self {
            _ if self.has_parts() => dtype.width() * ranks,
            _ if self.has_dtype() || self.runs_graphs() => dtype.width(),
            _ => 1,
        }
    }

    pub fn default_dtype(self) -> Number {
        if self == Self::Broadcast { Number::Uint8 } else { Number::Float32 }
    }

    pub fn default_op(self) -> Op {
        if self == Self::Allreduceloc { Op::Max } else { Op::Sum }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// From registered memory into the receiver's own tensor
    Copy,
    /// Read in place; always timed with --touch
    View,
    /// From and to ordinary heap memory, by the calls on slices
    Foreign,
}

/// The dtypes, with the names of nccl-tests as aliases.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Number {
    #[value(alias = "half")]
    Float16,
    Bfloat16,
    #[value(alias = "float")]
    Float32,
    #[value(alias = "double")]
    Float64,
    Int8,
    Int16,
    #[value(alias = "int")]
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
}

impl Number {
    pub fn dtype(self) -> DType {
        match self {
            Self::Float16 => DType::F16,
            Self::Bfloat16 => DType::BF16,
            Self::Float32 => DType::F32,
            Self::Float64 => DType::F64,
            Self::Int8 => DType::I8,
            Self::Int16 => DType::I16,
            Self::Int32 => DType::I32,
            Self::Int64 => DType::I64,
            Self::Uint8 => DType::U8,
            Self::Uint16 => DType::U16,
            Self::Uint32 => DType::U32,
            Self::Uint64 => DType::U64,
        }
    }

    pub fn width(self) -> usize {
        self.dtype().size().expect("a number has a size")
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float16 | Self::Bfloat16 | Self::Float32 | Self::Float64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Op {
    Sum,
    #[value(alias = "prod")]
    Product,
    Min,
    Max,
    #[value(alias = "avg")]
    Mean,
    Band,
    Bor,
    Bxor,
}

impl Op {
    pub fn reduce(self) -> Reduce {
        match self {
            Self::Sum => Reduce::Sum,
            Self::Product => Reduce::Product,
            Self::Min => Reduce::Min,
            Self::Max => Reduce::Max,
            Self::Mean => Reduce::Mean,
            Self::Band => Reduce::BitAnd,
            Self::Bor => Reduce::BitOr,
            Self::Bxor => Reduce::BitXor,
        }
    }

    /// Whether `bench` can do it on such numbers.
    pub fn suits(self, bench: Bench, number: Number) -> bool {
        match self {
            Self::Min | Self::Max => true,
            _ if bench == Bench::Allreduceloc => false,
            Self::Sum | Self::Product => true,
            Self::Mean => number.is_float() && !matches!(bench, Bench::Scan | Bench::Exscan),
            Self::Band | Self::Bor | Self::Bxor => !number.is_float(),
        }
    }
}

/// What a choice is called in flags and results.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
}

//! What a benchmark measures, and the loop that times it.

use std::time::Instant;

use clap::ValueEnum;
use serde::Serialize;
use tensorlane_base::Result;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Bench {
    /// Half a round trip
    Latency,
    /// One of a stream of tensors
    Bandwidth,
    /// One read of a published tensor
    Get,
    /// One float32 sum over all ranks
    Allreduce,
    /// One broadcast to all ranks, from each in turn
    Broadcast,
    /// One all-gather, whose result has the given size
    Allgather,
    /// One float32 reduce-scatter, whose input has the given size
    Reducescatter,
    /// One all-to-all, whose input has the given size
    Alltoall,
    /// One graph step in which a tensor hops 100 times between two workers
    Step,
    /// One eager op on another worker, with its input sent and its result read back
    Eager,
    /// The same for a remote function
    Function,
}

impl Bench {
    /// Whether every rank takes part in each operation.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Allreduce | Self::Broadcast) || self.has_parts()
    }

    /// Whether a tensor is divided among the ranks.
    pub fn has_parts(self) -> bool {
        matches!(self, Self::Allgather | Self::Reducescatter | Self::Alltoall)
    }

    /// Whether every rank is a worker that runs graphs.
    pub fn runs_graphs(self) -> bool {
        matches!(self, Self::Step | Self::Eager | Self::Function)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// From registered memory into the receiver's own tensor
    Copy,
    /// Read in place; always timed with --touch
    View,
    /// From and to ordinary heap memory, by the calls on slices
    Foreign,
}

/// One size of one benchmark.
#[derive(Clone, Copy)]
pub struct Case {
    pub bytes: usize,
    pub mode: Mode,
    pub touch: bool,
    pub huge_pages: bool,
    pub samples: Option<usize>,
}

impl Case {
    /// How many round trips or reads make one sample. Small ones are batched, because reading the
    /// clock would be a large part of their time.
    pub fn batch(&self) -> usize {
        if self.bytes <= 4 << 10 { 16 } else { 1 }
    }

    /// Calls `round`, which does `operations` transfers, to warm up and then to time. Gives the
    /// microseconds for one transfer in each timed round.
    ///
    /// `round` calls its second argument once, at the same point each time. The samples are the
    /// times between those calls, so they add up to the whole run.
    pub fn time(
        &self,
        operations: usize,
        mut round: impl FnMut(u64, &mut dyn FnMut()) -> Result<()>,
    ) -> Result<Vec<f64>> {
        let cost = self.bytes.max(8 << 10).saturating_mul(operations);
        let samples = self.samples.unwrap_or(((1 << 30) / cost).max(10));
        let rounds = samples + samples / 10 + 3;
        let mut stamps = vec![Instant::now(); rounds];
        for (number, stamp) in (1..).zip(&mut stamps) {
            round(number, &mut || *stamp = Instant::now())?;
        }
        let micros = |pair: &[Instant]| (pair[1] - pair[0]).as_secs_f64() * 1e6 / operations as f64;
        Ok(stamps[rounds - samples - 1..].windows(2).map(micros).collect())
    }
}

//! An arena's figures.

/// How much registered memory a rank has. All figures but the counts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by tensors, including those that a peer has yet to release or a forked child can read.
    pub in_use: usize,
    /// The most that was ever in use.
    pub peak: usize,
    /// In chunks, whether in use or kept for reuse.
    pub reserved: usize,
    /// The part of `reserved` that the kernel has backed with huge pages.
    #[doc(hidden)]
    pub huge: usize,
    /// The most that may be reserved.
    pub limit: usize,
    /// The number of chunks.
    #[doc(hidden)]
    pub chunks: usize,
    /// The number of chunks ever made. It stands still once a program is warm.
    #[doc(hidden)]
    pub chunks_made: usize,
}

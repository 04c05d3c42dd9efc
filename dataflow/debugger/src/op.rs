//! TensorFlow's debug ops, which turn a watched tensor into a sample.

use std::fmt;

use serde::{Deserialize, Serialize};
use tensorlane_base::Result;
use tensorlane_kernels::debug::{nan_count, numeric_summary};
use tensorlane_tensor::{DType, Tensor};

/// What a watch computes from a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DebugOp {
    /// The tensor itself.
    Identity,
    /// The number of NaNs in it, as a vector of one int64.
    NanCount,
    /// A vector of float64 with its counts of each class of number, its range, mean and variance.
    NumericSummary,
}

#[doc(hidden)]
impl DebugOp {
    /// Looks up an op by its name in TensorFlow.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Identity, Self::NanCount, Self::NumericSummary]
            .into_iter()
            .find(|it| it.to_string() == name)
    }

    #[doc(hidden)]
    pub fn takes(self, dtype: DType) -> bool {
        use DType::{Complex64, Complex128, String};
        self != Self::NumericSummary || !matches!(dtype, Complex64 | Complex128 | String)
    }

    #[doc(hidden)]
    pub fn apply(self, tensor: Tensor) -> Result<Tensor> {
        match self {
            Self::Identity => Ok(tensor),
            Self::NanCount => Ok(nan_count(&tensor)),
            Self::NumericSummary => numeric_summary(&tensor),
        }
    }
}

/// TensorFlow's name for it, such as `DebugIdentity`.
impl fmt::Display for DebugOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Debug{self:?}")
    }
}

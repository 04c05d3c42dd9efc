//! The provider on libfabric, which this build does not have yet.

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Result, Settings, error};

use crate::Provider;

/// Describes the fabric that would be used, or says why there is none.
pub fn survey(_settings: &Settings) -> Result<Vec<String>> {
    Err(error!(Unimplemented, "this build has no ofi transport"))
}

/// The `ofi` provider of `rank`, which its peers reach at `addresses`.
pub fn provider(
    _rank: Rank,
    _addresses: Addresses,
    _settings: &Settings,
) -> Result<Box<dyn Provider>> {
    Err(error!(Unimplemented, "this build has no ofi transport"))
}

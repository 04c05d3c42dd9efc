//! The ops that we know, each with the number and dtypes of its inputs and outputs.

mod array;
mod attributes;
mod files;
pub mod gpu;
mod infer;
mod math;
mod names;
mod nn;
mod registry;
mod runtime;
pub(crate) mod signature;
mod training;

use tensorlane_base::{Result, error, list_first};
use tensorlane_tensor::{DeviceName, Tensor};

pub use self::attributes::check_spelling;
pub(crate) use self::attributes::{attributes_of, check_attributes};
pub(crate) use self::infer::infer_attrs;
pub use self::names::*;
pub use self::registry::{Type, pure, register, supported};
pub(crate) use self::registry::{find, is_public};

/// The index of the first of `devices` that a remote call's `target` names.
pub fn find_target(target: &Tensor, caller: &DeviceName, devices: &[DeviceName]) -> Result<usize> {
    let text = target.strings().ok().filter(|_| target.len() == 1).and_then(|mut all| all.next());
    let text = text.and_then(|bytes| str::from_utf8(bytes).ok());
    let wrong = || error!(InvalidArgument, "its target must be a device's name, but is {target:?}");
    find_device(text.ok_or_else(wrong)?, caller, devices)
}

/// The index of the first of `devices` that matches `name`. A name with no job or task refers to
/// the task of `near`.
pub fn find_device(name: &str, near: &DeviceName, devices: &[DeviceName]) -> Result<usize> {
    let found = name.parse().ok().and_then(|mut requested: DeviceName| {
        if requested.job.is_none() && requested.task.is_none() {
            requested = DeviceName { kind: requested.kind, index: requested.index, ..near.clone() };
        }
        devices.iter().position(|device| requested.matches(device))
    });
    found.ok_or_else(|| {
        let all = list_first(devices, 16);
        error!(InvalidArgument, "there is no device '{name:.200}'; the workers are {all}")
    })
}

//! The ops that we know, each with the number and dtypes of its inputs and outputs.

mod array;
mod attributes;
mod custom;
mod files;
pub mod gpu;
mod infer;
mod math;
mod nn;
mod runtime;
pub(crate) mod signature;
mod training;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tensorlane_base::{Result, error, list_first};
use tensorlane_tensor::{DeviceName, Tensor};

pub use self::attributes::check_spelling;
pub(crate) use self::attributes::{attributes_of, check_attributes};
pub use self::custom::{Type, register};
pub(crate) use self::infer::infer_attrs;
use self::signature::Op;

/// Gives its partition's feed number `index`.
pub const ARG: &str = "_Arg";
/// Takes its partition's fetch number `index`.
pub const RETVAL: &str = "_Retval";
/// The attribute of those two that numbers them among all of an eager call's partitions.
pub const OVERALL: &str = "overall";
/// Gives the index among `devices` of the target that its input names.
pub const TARGET: &str = "_Target";
/// Sends its input along edge number `edge` to the device `peer`. On a control edge it has a
/// control input and no other.
pub const SEND: &str = "_Send";
/// Gives what the device `peer` sent along edge number `edge`. On a control edge nothing reads
/// its output, and nodes take it as a control input.
pub const RECV: &str = "_Recv";
/// Calls the function `f` when it runs. Planning leaves only a function's calls to itself so.
pub const CALL: &str = "_Call";
/// As `Switch`, with `num_outs` outputs. An index that is out of range picks the last.
pub const SWITCH_N: &str = "_SwitchN";
/// Copies its input from the host to its rank's GPU.
pub const TO_GPU: &str = "_ToGpu";
/// Copies its input from its rank's GPU to the host.
pub const TO_HOST: &str = "_ToHost";
/// The attribute in which planning lists the devices of a collective op's group that are in its step.
pub const MEMBERS: &str = "_members";
/// The `shared_name` by which TensorFlow asks for a new variable or queue each time.
pub const ANONYMOUS: &str = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
/// Stands for a tensor that must be fed. It is never in a partition.
pub const PLACEHOLDER: &str = "Placeholder";
/// Stands for a tensor that may be fed, and otherwise passes on its input.
pub const PLACEHOLDER_WITH_DEFAULT: &str = "PlaceholderWithDefault";

const FAMILIES: [&[Op]; 6] =
    [array::OPS, files::OPS, math::OPS, nn::OPS, runtime::OPS, training::OPS];

static OPS: LazyLock<BTreeMap<&str, &Op>> =
    LazyLock::new(|| FAMILIES.into_iter().flatten().map(|op| (op.name, op)).collect());

/// The names of the ops that a user's graph may run, in order.
pub fn supported() -> impl Iterator<Item = &'static str> {
    OPS.keys().copied().filter(|name| is_public(name))
}

/// The names of the ops whose outputs follow from their inputs and attributes alone.
pub fn pure() -> impl Iterator<Item = &'static str> {
    let draws = |op: &str| ["Random", "Normal", "Multinomial"].iter().any(|it| op.contains(it));
    let ops = [array::OPS, math::OPS, nn::OPS].into_iter().flatten();
    ops.map(|op| op.name).filter(move |op| !draws(op))
}

/// False for the ops that only planning may add, whose names are reserved as in TensorFlow.
pub(crate) fn is_public(op: &str) -> bool {
    !op.starts_with('_')
}

pub(crate) fn find(name: &str) -> Option<&'static Op> {
    OPS.get(name).copied().or_else(|| custom::find(name))
}

/// The index of the first of `devices` that a remote call's `target` names.
pub fn find_target(target: &Tensor, caller: &DeviceName, devices: &[DeviceName]) -> Result<usize> {
    let text = target.strings().ok().filter(|_| target.len() == 1).and_then(|mut all| all.next());
    let text = text.and_then(|bytes| str::from_utf8(bytes).ok());
    let wrong = || error!(InvalidArgument, "its target must be a device's name, but is {target:?}");
    find_device(text.ok_or_else(wrong)?, caller, devices)
}

/// The index of the first of `devices` that matches `name`. A name with no job or task means `near`'s.
pub fn find_device(name: &str, near: &DeviceName, devices: &[DeviceName]) -> Result<usize> {
    let found = name.parse().ok().and_then(|mut wants: DeviceName| {
        if wants.job.is_none() && wants.task.is_none() {
            wants = DeviceName { kind: wants.kind, index: wants.index, ..near.clone() };
        }
        devices.iter().position(|device| wants.matches(device))
    });
    found.ok_or_else(|| {
        let all = list_first(devices, 16);
        error!(InvalidArgument, "there is no device '{name:.200}'; the workers are {all}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_op_is_listed_twice() {
        assert_eq!(OPS.len(), FAMILIES.into_iter().flatten().count());
    }
}

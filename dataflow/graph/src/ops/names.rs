//! The names of the ops and attributes that planning and the worker treat specially.

/// Outputs the partition's feed number `index`.
pub const ARG: &str = "_Arg";
/// Takes the partition's fetch number `index`.
pub const RETVAL: &str = "_Retval";
/// The attribute of `_Arg` and `_Retval` that numbers them across all of an eager call's
/// partitions.
pub const OVERALL: &str = "overall";
/// Outputs the index in `devices` of the `RemoteCall` target that its input names.
pub const TARGET: &str = "_Target";
/// Sends its input along edge number `edge` to the device `peer`. On a control edge it has a
/// control input and no other.
pub const SEND: &str = "_Send";
/// Outputs what the device `peer` sent along edge number `edge`. On a control edge nothing reads
/// its output, and nodes take it as a control input.
pub const RECV: &str = "_Recv";
/// Calls the function `f` at run time. Planning inlines every call but recursive ones, which become
/// this op.
pub const CALL: &str = "_Call";
/// As `Switch`, with `num_outs` outputs. An index that is out of range picks the last.
pub const SWITCH_N: &str = "_SwitchN";
/// Copies its input from the host to its rank's GPU.
pub const TO_GPU: &str = "_ToGpu";
/// Copies its input from its rank's GPU to the host.
pub const TO_HOST: &str = "_ToHost";
/// The attribute in which planning lists the devices of a collective op's group that take part in
/// the same step.
pub const MEMBERS: &str = "_members";
/// The `shared_name` by which TensorFlow asks for a new variable or queue each time.
pub const ANONYMOUS: &str = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
/// Stands for a tensor that must be fed. It is never in a partition.
pub const PLACEHOLDER: &str = "Placeholder";
/// Stands for a tensor that may be fed, and otherwise passes on its input.
pub const PLACEHOLDER_WITH_DEFAULT: &str = "PlaceholderWithDefault";

//! Which ops can run on a GPU. A GPU node's float tensors are in device memory. All its other
//! tensors, such as axes, shapes and conditions, stay on the host.

use tensorlane_tensor::DType;

use crate::{Node, Role, TypeCode};

/// The ops with a kernel for floats.
#[rustfmt::skip]
pub const KERNELS: &[&str] = &[
    "Abs", "Add", "AddN", "AddV2", "BatchMatMul", "BatchMatMulV2", "BiasAdd", "BiasAddGrad", "Cast",
    "Ceil", "Cos", "Div", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "LogSoftmax", "MatMul",
    "Max", "Maximum", "Mean", "Min", "Minimum", "Mul", "Neg", "OnesLike", "Pow", "Prod", "RealDiv",
    "Reciprocal", "Relu", "Relu6", "ReluGrad", "Reshape", "Rsqrt", "Shape", "Sigmoid", "SigmoidGrad",
    "Sign", "Sin", "Softmax", "Softplus", "Sqrt", "Square", "SquaredDifference", "Sub", "Sum", "Tanh",
    "TanhGrad", "ZerosLike",
];

/// The ops that update a float variable in place.
#[rustfmt::skip]
pub const UPDATES: &[&str] = &[
    "ApplyGradientDescent", "AssignAdd", "AssignAddVariableOp", "AssignSub", "AssignSubVariableOp",
    "ResourceApplyGradientDescent",
];

/// The ops that only store or forward a value, in either kind of memory.
#[rustfmt::skip]
const PASS_THROUGH: &[&str] = &[
    "Assign", "AssignVariableOp", "Const", "ControlTrigger", "Identity", "IsVariableInitialized",
    "LoopCond", "NoOp", "Placeholder", "PlaceholderWithDefault", "ReadVariableOp", "RefIdentity",
    "StopGradient", "VarHandleOp", "VarIsInitializedOp", "Variable", "VariableV2",
];

/// Whether a GPU node keeps a tensor of this type in device memory.
pub fn resides(code: Option<TypeCode>) -> bool {
    let dtype = code.and_then(|code| DType::from_code(code.0));
    matches!(dtype, Some(DType::F16 | DType::BF16 | DType::F32 | DType::F64))
}

/// Whether a node only stores or forwards values.
pub(crate) fn is_pass_through(node: &Node) -> bool {
    node.role() != Role::Plain || PASS_THROUGH.contains(&&*node.op)
}

/// Whether a node can be on a GPU.
pub(crate) fn can_run(node: &Node) -> bool {
    let has = |attr| resides(node.attrs.find(attr).ok().flatten());
    match &*node.op {
        "Cast" => has("SrcT") && has("DstT") && node.attrs.get_or("Truncate", false) == Ok(false),
        op if KERNELS.contains(&op) || UPDATES.contains(&op) => has("T") || has("dtype"),
        _ => is_pass_through(node),
    }
}

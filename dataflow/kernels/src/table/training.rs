//! Ops that compute with a variable's value.

use crate::kernel::Build;
use crate::random;
use crate::training::{optimizer, scatter, variable};

pub fn find(op: &str) -> Option<Build> {
    Some(match op {
        "ApplyAdadelta"
        | "ResourceApplyAdadelta"
        | "ResourceSparseApplyAdadelta"
        | "SparseApplyAdadelta" => optimizer::adadelta,
        "ApplyAdagrad"
        | "ResourceApplyAdagrad"
        | "ResourceSparseApplyAdagrad"
        | "SparseApplyAdagrad" => optimizer::adagrad,
        "ApplyAdagradV2"
        | "ResourceApplyAdagradV2"
        | "ResourceSparseApplyAdagradV2"
        | "SparseApplyAdagradV2" => optimizer::adagrad_v2,
        "ApplyAdam" | "ResourceApplyAdam" => optimizer::adam,
        "ApplyCenteredRMSProp"
        | "ResourceApplyCenteredRMSProp"
        | "ResourceSparseApplyCenteredRMSProp"
        | "SparseApplyCenteredRMSProp" => optimizer::centered_rms_prop,
        "ApplyFtrl"
        | "ApplyFtrlV2"
        | "ResourceApplyFtrl"
        | "ResourceApplyFtrlV2"
        | "ResourceSparseApplyFtrl"
        | "ResourceSparseApplyFtrlV2"
        | "SparseApplyFtrl"
        | "SparseApplyFtrlV2" => optimizer::ftrl,
        "ApplyGradientDescent" | "ResourceApplyGradientDescent" => optimizer::gradient_descent,
        "ApplyMomentum"
        | "ResourceApplyMomentum"
        | "ResourceSparseApplyMomentum"
        | "SparseApplyMomentum" => optimizer::momentum,
        "ApplyRMSProp"
        | "ResourceApplyRMSProp"
        | "ResourceSparseApplyRMSProp"
        | "SparseApplyRMSProp" => optimizer::rms_prop,
        "AssignAdd" | "AssignAddVariableOp" => variable::add,
        "AssignSub" | "AssignSubVariableOp" => variable::subtract,
        "CountUpTo" | "ResourceCountUpTo" => variable::count_up_to,
        "ResourceApplyKerasMomentum" | "ResourceSparseApplyKerasMomentum" => {
            optimizer::keras_momentum
        }
        "ResourceGather" => variable::gather,
        "ResourceGatherNd" => variable::gather_nd,
        "ResourceScatterAdd" | "ScatterAdd" => scatter::add,
        "ResourceScatterDiv" | "ScatterDiv" => scatter::divide,
        "ResourceScatterMax" | "ScatterMax" => scatter::max,
        "ResourceScatterMin" | "ScatterMin" => scatter::min,
        "ResourceScatterMul" | "ScatterMul" => scatter::multiply,
        "ResourceScatterNdAdd"
        | "ResourceScatterNdMax"
        | "ResourceScatterNdMin"
        | "ResourceScatterNdSub"
        | "ResourceScatterNdUpdate"
        | "ScatterNdAdd"
        | "ScatterNdMax"
        | "ScatterNdMin"
        | "ScatterNdSub"
        | "ScatterNdUpdate" => scatter::by_coordinates,
        "ResourceScatterSub" | "ScatterSub" => scatter::subtract,
        "ResourceScatterUpdate" | "ScatterUpdate" => scatter::update,
        "ResourceStridedSliceAssign" | "StridedSliceAssign" => variable::assign_slice,
        "RngReadAndSkip" => random::read_and_skip,
        "VariableShape" => variable::shape,
        _ => return None,
    })
}

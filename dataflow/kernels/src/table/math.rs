//! Elementwise ops, comparisons and reductions.

use crate::arithmetic::{
    binary, cast, checks, compare, complex, elementary, operators, range, reduce, scan, search,
    segments, unary,
};
use crate::kernel::Build;

pub fn find(op: &str) -> Option<Build> {
    Some(match op {
        "Abs" => unary::abs,
        "Add" | "AddV2" => operators::add,
        "AddN" => binary::add_n,
        "All" => reduce::all,
        "Angle" | "ComplexAbs" | "Imag" | "Real" => complex::part,
        "Any" => reduce::any,
        "ApproximateEqual" => compare::approximate_equal,
        "ArgMax" | "ArgMin" => search::arg_extreme,
        "Assert" => checks::assert,
        "Atan2" | "Xlog1py" | "Xlogy" => elementary::binary,
        "BitwiseAnd" => operators::bitwise_and,
        "BitwiseOr" => operators::bitwise_or,
        "BitwiseXor" => operators::bitwise_xor,
        "Cast" => cast::cast,
        "CheckNumerics" => checks::check_numerics,
        "ClipByValue" => operators::clip_by_value,
        "Complex" => complex::complex,
        "Conj" => complex::conj,
        "Cumprod" | "Cumsum" => scan::scan,
        "DebugIdentity" | "DebugNanCount" | "DebugNumericSummary" => crate::debug::kernel,
        "Div" => operators::div,
        "DivNoNan" => operators::div_no_nan,
        "Equal" | "NotEqual" => compare::equality,
        "FloorDiv" => operators::floor_div,
        "FloorMod" => operators::floor_mod,
        "Greater" | "GreaterEqual" | "Less" | "LessEqual" => compare::order,
        "InTopKV2" => search::in_top_k,
        "Inv" | "Reciprocal" => unary::reciprocal,
        "InvGrad" | "ReciprocalGrad" => operators::reciprocal_grad,
        "Invert" => unary::invert,
        "IsFinite" => unary::is_finite,
        "IsInf" => unary::is_inf,
        "IsNan" => unary::is_nan,
        "LeftShift" => operators::left_shift,
        "LinSpace" => range::lin_space,
        "LogicalAnd" => operators::logical_and,
        "LogicalNot" => unary::logical_not,
        "LogicalOr" => operators::logical_or,
        "Max" => reduce::max,
        "Maximum" => operators::maximum,
        "Mean" => reduce::mean,
        "Min" => reduce::min,
        "Minimum" => operators::minimum,
        "Mod" | "TruncateMod" => operators::truncate_mod,
        "Mul" => operators::mul,
        "MulNoNan" => operators::mul_no_nan,
        "Neg" => unary::neg,
        "PopulationCount" => unary::population_count,
        "Pow" => operators::pow,
        "Prod" => reduce::prod,
        "Range" => range::range,
        "RealDiv" => operators::real_div,
        "RightShift" => operators::right_shift,
        "Round" => elementary::round,
        "RsqrtGrad" => operators::rsqrt_grad,
        "SegmentMax" | "SegmentMean" | "SegmentMin" | "SegmentProd" | "SegmentSum"
        | "SparseSegmentMean" | "SparseSegmentSqrtN" | "SparseSegmentSum" => segments::sorted,
        "SparseSegmentMeanGrad"
        | "SparseSegmentMeanGradV2"
        | "SparseSegmentSqrtNGrad"
        | "SparseSegmentSqrtNGradV2"
        | "SparseSegmentSumGrad"
        | "SparseSegmentSumGradV2" => segments::sparse_gradient,
        "SigmoidGrad" => operators::sigmoid_grad,
        "Sign" => elementary::sign,
        "SqrtGrad" => operators::sqrt_grad,
        "Square" => unary::square,
        "SquaredDifference" => operators::squared_difference,
        "Sub" => operators::sub,
        "Sum" => reduce::sum,
        "TanhGrad" => operators::tanh_grad,
        "TopKV2" => search::top_k,
        "TruncateDiv" => operators::truncate_div,
        "UnsortedSegmentMax"
        | "UnsortedSegmentMin"
        | "UnsortedSegmentProd"
        | "UnsortedSegmentSum" => segments::unsorted,
        "Where" => search::non_zero,
        "Xdivy" => operators::x_div_y,
        _ if elementary::of_one(op).is_some() => elementary::unary,
        _ => return None,
    })
}

//! Ops that make, move and describe elements.

use crate::kernel::Build;
use crate::movement::{
    blocks, concat, diagonals, fill, gather, pad, partition, scatter, select, sets, shapes, share,
    strided,
};

pub fn find(op: &str) -> Option<Build> {
    Some(match op {
        "BatchToSpaceND" => blocks::batch_to_space,
        "Bitcast" => share::bitcast,
        "BroadcastArgs" => shapes::broadcast_args,
        "BroadcastGradientArgs" => shapes::broadcast_gradient_args,
        "BroadcastTo" => fill::broadcast_to,
        "Concat" | "ConcatV2" => concat::concat,
        "ConcatOffset" => shapes::concat_offset,
        "ConjugateTranspose" => strided::conjugate_transpose,
        "DepthToSpace" | "SpaceToDepth" => blocks::depth,
        "Diag" => diagonals::spread,
        "DiagPart" => diagonals::collect,
        "DynamicPartition" => partition::partition,
        "DynamicStitch" | "ParallelDynamicStitch" => partition::stitch,
        "Empty" => fill::empty,
        "EnsureShape" => share::ensure_shape,
        "ExpandDims" => share::expand_dims,
        "Fill" => fill::fill,
        "Gather" | "GatherV2" => gather::gather,
        "GatherNd" => scatter::gather_nd,
        "Identity" | "PlaceholderWithDefault" | "PreventGradient" | "Snapshot" | "StopGradient" => {
            share::identity
        }
        "InvertPermutation" => shapes::invert_permutation,
        "ListDiff" => sets::list_diff,
        "MatrixBandPart" => diagonals::band_part,
        "MatrixDiagPartV3" => diagonals::diag_part,
        "MatrixDiagV3" => diagonals::diag,
        "MatrixSetDiagV3" => diagonals::set_diag,
        "MirrorPad" => pad::mirror_pad,
        "MirrorPadGrad" => pad::mirror_pad_grad,
        "NoOp" => share::no_op,
        "OneHot" => fill::one_hot,
        "OnesLike" => fill::ones_like,
        "Pack" => concat::pack,
        "Pad" | "PadV2" => pad::pad,
        "Rank" => shapes::rank,
        "Reshape" => share::reshape,
        "ReverseSequence" => blocks::reverse_sequence,
        "ReverseV2" => strided::reverse,
        "Roll" => concat::roll,
        "ScatterNd" => scatter::scatter_nd,
        "Select" => select::select_rows,
        "SelectV2" => select::select,
        "Shape" | "ShapeN" => shapes::shape,
        "Size" => shapes::size,
        "Slice" => strided::slice,
        "SpaceToBatchND" => blocks::space_to_batch,
        "SparseToDense" => scatter::sparse_to_dense,
        "Split" => concat::split,
        "SplitV" => concat::split_v,
        "Squeeze" => share::squeeze,
        "StridedSlice" => strided::strided_slice,
        "StridedSliceGrad" => strided::strided_slice_grad,
        "TensorScatterAdd"
        | "TensorScatterMax"
        | "TensorScatterMin"
        | "TensorScatterSub"
        | "TensorScatterUpdate" => scatter::tensor_scatter,
        "Tile" => fill::tile,
        "Transpose" => strided::transpose,
        "Unique" | "UniqueWithCounts" => sets::unique,
        "Unpack" => concat::unpack,
        "ZerosLike" => fill::zeros_like,
        _ => return None,
    })
}

//! The cost model: each node's run time and output size, estimated before any tensor exists.
//!
//! A wrong estimate only costs speed, so nothing here fails. Where a shape cannot be inferred, that
//! of the largest input is used.

use tensorlane_formats::proto::TensorProto;
use tensorlane_tensor::{DType, Heap};

use super::Feed;
use super::request::Request;
use crate::{Graph, Node, NodeId, Output, PartialShape, Role};

type Dims = Vec<usize>;

/// The length assumed for a placeholder's unknown dimension.
const UNKNOWN_DIM: usize = 64;
const MAX_DIMS: usize = 16;
/// More than any memory holds, but small enough that sums of counts stay exact in an `f64`.
const MAX_ELEMENTS: f64 = 1e12;
const CALL_NANOS: f64 = 100.0;
const MULTIPLY_ADDS_PER_NANO: f64 = 16.0;

pub struct Estimates<'a> {
    graph: &'a Graph,
    request: &'a Request<'a>,
    feeds: Vec<Dims>,
    /// Each node's output shape. All of a node's outputs are assumed to have the same one.
    dims: Vec<Dims>,
    /// For each node, the `Const` whose value it outputs, if any.
    constants: Vec<Option<NodeId>>,
    pub nanos: Vec<f64>,
}

fn elements(dims: &[usize]) -> f64 {
    dims.iter().fold(1.0, |count, &dim| MAX_ELEMENTS.min(count * dim as f64))
}

fn guess(shape: &PartialShape) -> Dims {
    let dims = shape.dims().unwrap_or(&[None; 2]);
    dims.iter().take(MAX_DIMS).map(|dim| dim.unwrap_or(UNKNOWN_DIM)).collect()
}

fn broadcast(one: &[usize], other: &[usize]) -> Dims {
    let (long, short) = if one.len() < other.len() { (other, one) } else { (one, other) };
    let mut dims = long.to_vec();
    dims.iter_mut().rev().zip(short.iter().rev()).for_each(|(dim, &it)| *dim = it.max(*dim));
    dims
}

/// Resolves an axis. A negative one counts from the end.
fn axis(axis: i64, dims: &[usize]) -> Option<usize> {
    let axis = if axis < 0 { axis + dims.len() as i64 } else { axis };
    usize::try_from(axis).ok().filter(|&axis| axis < dims.len())
}

impl<'a> Estimates<'a> {
    /// `shapes` are those of the feeds, as far as they are known.
    pub fn new(
        request: &'a Request<'a>,
        order: &[NodeId],
        feeds: &[Feed],
        shapes: &[Dims],
    ) -> Self {
        let graph = request.graph;
        let count = request.graph.nodes().len();
        let dims = |(index, feed): (usize, &Feed)| {
            shapes.get(index).cloned().unwrap_or_else(|| guess(&feed.shape))
        };
        let mut all = Self {
            graph,
            request,
            feeds: feeds.iter().enumerate().map(dims).collect(),
            dims: vec![Dims::new(); count],
            constants: vec![None; count],
            nanos: vec![0.0; count],
        };
        for &id in order {
            let node = &graph.nodes()[id];
            let inputs = || node.inputs.iter().map(|&input| all.dims_of(input));
            let largest = || inputs().max_by_key(|dims| elements(dims) as u64).map(<[_]>::to_vec);
            let mut dims = all.infer(node).or_else(largest).unwrap_or_default();
            dims.truncate(MAX_DIMS);
            all.nanos[id] = CALL_NANOS + all.work(node, &dims);
            all.dims[id] = dims;
            all.constants[id] = match (&*node.op, &node.inputs[..]) {
                ("Const", _) => Some(id),
                ("Identity", &[input]) => all.constant(input),
                _ => None,
            };
        }
        all
    }

    pub fn bytes(&self, tensor: Output) -> f64 {
        let dtype = self.graph.nodes()[tensor.node].output_dtype(tensor.slot).ok();
        elements(self.dims_of(tensor)) * dtype.and_then(DType::size).unwrap_or(16) as f64
    }

    fn dims_of(&self, tensor: Output) -> &[usize] {
        self.request.feed_of(tensor).map_or(&self.dims[tensor.node], |feed| &self.feeds[feed])
    }

    fn constant(&self, tensor: Output) -> Option<NodeId> {
        self.constants[tensor.node].filter(|_| self.request.feed_of(tensor).is_none())
    }

    /// The value of an input that is a short constant list of integers.
    pub fn ints(&self, tensor: &Output) -> Option<Vec<i64>> {
        let id =
            self.constant(*tensor).filter(|&id| elements(&self.dims[id]) <= MAX_DIMS as f64)?;
        let attrs = &self.graph.nodes()[id].attrs;
        let dims = attrs.get::<&TensorProto>("value").ok()?.tensor_shape.as_ref();
        let is_list = dims.is_none_or(|shape| shape.dim.len() <= 1);
        let value = is_list.then(|| attrs.tensor("value", &Heap).ok())??;
        let narrow = value.as_slice::<i32>().map(|all| all.iter().map(|&it| it.into()).collect());
        narrow.or_else(|_| value.as_slice::<i64>().map(<[_]>::to_vec)).ok()
    }

    fn work(&self, node: &Node, dims: &[usize]) -> f64 {
        let read: f64 = node.inputs.iter().map(|&input| elements(self.dims_of(input))).sum();
        match &*node.op {
            "Const"
            | "ExpandDims"
            | "Identity"
            | "PlaceholderWithDefault"
            | "ReadVariableOp"
            | "Reshape"
            | "Shape"
            | "Squeeze"
            | "StopGradient" => 0.0,
            _ if node.role() != Role::Plain => 0.0,
            "Conv2D" | "DepthwiseConv2dNative" => {
                let filter = node.inputs.get(1).map_or(&[][..], |&it| self.dims_of(it));
                let taps = filter.iter().take(if node.op == "Conv2D" { 3 } else { 2 }).copied();
                elements(dims) * elements(&Vec::from_iter(taps)) / MULTIPLY_ADDS_PER_NANO
                    + read / 2.0
            }
            "MatMul" | "BatchMatMulV2" => {
                let depth = self.matrix(node, 0).map_or(1, |(.., depth)| depth) as f64;
                elements(dims) * depth.min(MAX_ELEMENTS) / MULTIPLY_ADDS_PER_NANO + read / 2.0
            }
            "GatherV2" | "StridedSlice" => elements(dims),
            "Erf" | "Exp" | "Log" | "Pow" | "Rsqrt" | "Sigmoid" | "Softmax" | "Tanh" => 2.0 * read,
            _ => read.max(elements(dims)) / 2.0,
        }
    }

    /// A matmul operand's batch dimensions, rows and columns, after any transposition.
    fn matrix(&self, node: &Node, input: usize) -> Option<(&[usize], usize, usize)> {
        let (batch, &[rows, columns]) =
            self.dims_of(*node.inputs.get(input)?).split_last_chunk()?;
        let names = [["transpose_a", "adj_x"], ["transpose_b", "adj_y"]][input];
        let is_transposed = names.iter().any(|name| node.attrs.get(name) == Ok(true));
        Some(if is_transposed { (batch, columns, rows) } else { (batch, rows, columns) })
    }

    fn infer(&self, node: &Node) -> Option<Dims> {
        let input = |index: usize| Some(self.dims_of(*node.inputs.get(index)?).to_vec());
        let ints = |index: usize| self.ints(node.inputs.get(index)?);
        let int = |index| ints(index)?.first().copied();
        Some(match &*node.op {
            "Const" => {
                let shape = node.attrs.get::<&TensorProto>("value").ok()?.tensor_shape.as_ref();
                shape.map(|shape| guess(&shape.into())).unwrap_or_default()
            }
            "MatMul" | "BatchMatMulV2" => {
                let left = self.matrix(node, 0)?;
                let right = self.matrix(node, 1)?;
                [broadcast(left.0, right.0), vec![left.1, right.2]].concat()
            }
            "VarHandleOp" | "Variable" | "VariableV2" => guess(&node.attrs.get("shape").ok()?),
            "Shape" => vec![input(0)?.len()],
            "Fill" => ints(0)?.into_iter().map(|it| it.try_into().ok()).collect::<Option<_>>()?,
            "Pack" => [vec![node.inputs.len()], input(0)?].concat(),
            "ExpandDims" => {
                let mut dims = [input(0)?, vec![1]].concat();
                let at = axis(int(1)?, &dims)?;
                dims[at..].rotate_right(1);
                dims
            }
            "Squeeze" => {
                let dims = input(0)?;
                let named = node.attrs.get_or::<&[i64]>("squeeze_dims", &[]).ok()?;
                let goes = |at, dim| {
                    dim == 1
                        && (named.is_empty() || named.iter().any(|&it| axis(it, &dims) == Some(at)))
                };
                dims.iter()
                    .enumerate()
                    .filter(|&(at, &dim)| !goes(at, dim))
                    .map(|(_, &dim)| dim)
                    .collect()
            }
            "MirrorPad" | "Pad" | "PadV2" => input(0)?,
            // Assumes SAME padding and NHWC.
            "AvgPool" | "Conv2D" | "MaxPool" => {
                let strides = node.attrs.get::<&[i64]>("strides").ok()?.iter();
                let mut dims: Dims = input(0)?
                    .iter()
                    .zip(strides)
                    .map(|(dim, &it)| dim.div_ceil(it.max(1) as usize))
                    .collect();
                *dims.last_mut()? = *input(1).as_ref().unwrap_or(&dims).last()?;
                dims
            }
            "DepthwiseConv2dNative" | "FusedBatchNormV3" => input(0)?,
            "All" | "Any" | "ArgMax" | "ArgMin" | "Max" | "Mean" | "Min" | "Prod" | "Sum" => {
                let dims = input(0)?;
                let keep = node.attrs.get("keep_dims") == Ok(true);
                let axes: Vec<_> = ints(1)?.into_iter().map(|it| axis(it, &dims)).collect();
                let after = |(at, dim)| {
                    if axes.contains(&Some(at)) { keep.then_some(1) } else { Some(dim) }
                };
                dims.into_iter().enumerate().filter_map(after).collect()
            }
            "Reshape" => {
                let wanted: Vec<_> =
                    ints(1)?.into_iter().map(|it| usize::try_from(it).ok()).collect();
                let given: Dims = wanted.iter().flatten().copied().collect();
                let rest = (elements(&input(0)?) / elements(&given).max(1.0)) as usize;
                wanted.into_iter().map(|dim| dim.unwrap_or(rest)).collect()
            }
            "Transpose" => {
                let dims = input(0)?;
                ints(1)?
                    .into_iter()
                    .map(|it| Some(dims[axis(it, &dims)?]))
                    .collect::<Option<_>>()?
            }
            "ConcatV2" => {
                let mut dims = input(0)?;
                let (last, parts) = node.inputs.split_last()?;
                let at = axis(*self.ints(last)?.first()?, &dims)?;
                let lengths = parts.iter().filter_map(|&part| self.dims_of(part).get(at).copied());
                dims[at] = lengths.fold(0, usize::saturating_add);
                dims
            }
            "Split" => {
                let mut dims = input(1)?;
                let at = axis(int(0)?, &dims)?;
                dims[at] = dims[at].checked_div(node.output_count())?;
                dims
            }
            "GatherV2" => {
                let dims = input(0)?;
                let indices = input(1)?;
                let at = axis(int(2)?, &dims)?;
                let batch = node.attrs.get("batch_dims").unwrap_or(0);
                [&dims[..at], indices.get(batch..)?, &dims[at + 1..]].concat()
            }
            "Range" => {
                vec![int(1)?.abs_diff(int(0)?).checked_div(int(2)?.unsigned_abs())? as usize]
            }
            "StridedSlice" => slice(node, input(0)?, [ints(1)?, ints(2)?, ints(3)?])?,
            _ => {
                node.inputs.iter().fold(Dims::new(), |dims, &it| broadcast(&dims, self.dims_of(it)))
            }
        })
    }
}

/// The output shape of a `StridedSlice`, or `None` if it has an ellipsis or a new axis.
fn slice(node: &Node, dims: Dims, [begins, ends, strides]: [Vec<i64>; 3]) -> Option<Dims> {
    let mask = |name| node.attrs.get::<i64>(name).unwrap_or(0);
    let after = |(at, dim): (usize, usize)| {
        let has = |name| at < MAX_DIMS && mask(name) >> at & 1 == 1;
        let bound = |list: &[i64], open| {
            let it = *list.get(at).filter(|_| !has(open))?;
            Some(if it < 0 {
                dim.saturating_sub(it.unsigned_abs() as usize)
            } else {
                dim.min(it as usize)
            })
        };
        let begin = bound(&begins, "begin_mask");
        let end = bound(&ends, "end_mask");
        let stride = strides.get(at).map_or(1, |it| it.unsigned_abs().max(1) as usize);
        let length = end.unwrap_or(dim).abs_diff(begin.unwrap_or(0)).div_ceil(stride);
        (!has("shrink_axis_mask")).then_some(length)
    };
    let is_plain = mask("ellipsis_mask") | mask("new_axis_mask") == 0;
    is_plain.then(|| dims.into_iter().enumerate().filter_map(after).collect())
}

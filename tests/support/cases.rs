//! Cases that were recorded from TensorFlow: their tensors, their graphs, and what counts as a match.

use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, AttrValue, GraphDef, NodeDef};
use tensorlane_tensor::{DType, Heap, Tensor, bf16, f16, raw};

/// Takes out the tensors that were recorded in an attribute.
pub fn tensors(node: &mut NodeDef, attr: &str) -> Vec<Tensor> {
    let Some(Value::List(list)) = node.attr.remove(attr).and_then(|it| it.value) else {
        return Vec::new();
    };
    list.tensor.iter().map(|it| proto::tensor_from_proto(it, &Heap).unwrap()).collect()
}

pub fn typed(dtype: DType) -> AttrValue {
    AttrValue { value: Some(Value::Type(dtype as i32)) }
}

/// The node, named `case`, after a source of `op` for each input.
pub fn graph_of<'a>(node: &NodeDef, sources: impl Iterator<Item = (&'a str, DType)>) -> GraphDef {
    let source = |(at, (op, dtype)): (usize, (&str, DType))| NodeDef {
        name: format!("input{at}"),
        op: op.into(),
        attr: [("dtype".into(), typed(dtype))].into(),
        ..NodeDef::default()
    };
    let mut all: Vec<_> = sources.enumerate().map(source).collect();
    let input = all.iter().map(|it| it.name.clone()).collect();
    all.push(NodeDef { name: "case".into(), input, ..node.clone() });
    GraphDef { node: all, ..GraphDef::default() }
}

/// The parts of an inexact tensor, and how far each may be from TensorFlow's.
pub fn floats(tensor: &Tensor) -> Option<(Vec<f64>, f64)> {
    fn parts<T: Into<f64>, const N: usize>(tensor: &Tensor, read: fn([u8; N]) -> T) -> Vec<f64> {
        raw::buffer(tensor).as_chunks().0.iter().map(|&it| read(it).into()).collect()
    }
    // TensorFlow rounds to half precision after each step of an op, and we only after the last.
    match tensor.dtype() {
        DType::F16 => Some((parts(tensor, f16::from_le_bytes), 2e-3)),
        DType::BF16 => Some((parts(tensor, bf16::from_le_bytes), 2e-2)),
        DType::F32 | DType::Complex64 => Some((parts(tensor, f32::from_le_bytes), 1e-5)),
        DType::F64 | DType::Complex128 => Some((parts(tensor, f64::from_le_bytes), 1e-12)),
        _ => None,
    }
}

/// Whether two tensors agree, to within what their dtype allows unless they must be `exact`.
pub fn agree(got: &Tensor, want: &Tensor, exact: bool) -> bool {
    let (Some((ours, _)), Some((theirs, tolerance))) = (floats(got), floats(want)) else {
        return got == want;
    };
    let tolerance = if exact { 0.0 } else { tolerance };
    let close = |(a, b): (f64, f64)| {
        let near = b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0);
        near || a == b || (a.is_nan() && b.is_nan())
    };
    (got.dtype(), got.shape()) == (want.dtype(), want.shape())
        && ours.into_iter().zip(theirs).all(close)
}

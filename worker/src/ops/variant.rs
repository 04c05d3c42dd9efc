//! The ops on optionals, gradient arithmetic on optionals and lists, and the helper ops of
//! functional control flow.

use std::mem::take;

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::{Node, PartialShape, TypeCode};
use tensorlane_kernels::tensors;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::operation::{Found, bulk, quick, variadic};
use crate::state::{Scope, elements};
use crate::value::{List, Optional, Value};

/// An element that was never written, or an empty optional, counts as zero.
fn is_zero(value: &Value) -> bool {
    value.is_dead() || matches!(value, Value::Optional(it) if it.held.is_none())
}

fn add(one: &Value, other: &Value, memory: &dyn Allocator) -> Result<Value> {
    let each = |ours: &[Value], theirs: &[Value]| {
        let left = ours.len();
        let right = theirs.len();
        ensure!(left == right, InvalidArgument, "cannot add {left} elements to {right}");
        ours.iter().zip(theirs).map(|(a, b)| add(a, b, memory)).collect::<Result<Vec<_>>>()
    };
    match (one, other) {
        (zero, it) | (it, zero) if is_zero(zero) => Ok(it.clone()),
        (Value::List(a), Value::List(b)) => {
            ensure!(a.dtype == b.dtype, InvalidArgument, "cannot add lists of different dtypes");
            let items = each(&a.items, &b.items)?;
            let depth = a.depth.max(b.depth);
            Ok(List { items, depth, ..List::new(a.dtype, elements::merge(&a.shape, &b.shape)?) }
                .into())
        }
        (Value::Optional(a), Value::Optional(b)) => Optional::of(Some(each(
            a.held.as_deref().unwrap_or_default(),
            b.held.as_deref().unwrap_or_default(),
        )?)),
        _ => tensors::add(&one.clone().tensor()?, &other.clone().tensor()?, memory)
            .map(Value::Tensor),
    }
}

fn zeros_like(value: &Value, memory: &dyn Allocator) -> Result<Value> {
    let each =
        |all: &[Value]| all.iter().map(|it| zeros_like(it, memory)).collect::<Result<Vec<_>>>();
    match value {
        Value::Tensor(it) => tensors::zeros(it.dtype(), it.shape(), memory).map(Value::Tensor),
        Value::List(it) => {
            Ok(List { items: each(&it.items)?, shape: it.shape.clone(), ..**it }.into())
        }
        Value::Optional(it) => Optional::of(it.held.as_deref().map(each).transpose()?),
        _ => Ok(value.clone()),
    }
}

/// As Python's `bool`: a scalar by its value, and any other tensor by whether it has elements.
fn truth(tensor: &Tensor) -> Result<bool> {
    if !tensor.shape().is_empty() {
        return Ok(!tensor.is_empty());
    }
    let bytes: &[u8] = raw::buffer(tensor);
    let part = match tensor.dtype() {
        DType::String => return Ok(tensor.strings()?.any(|it| !it.is_empty())),
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => bytes.len(),
        DType::Complex64 | DType::Complex128 => bytes.len() / 2,
        _ => usize::MAX,
    };
    // Ignore a float's sign, the top bit of its last byte, so that -0.0 is false.
    Ok(bytes
        .iter()
        .zip(1..)
        .any(|(byte, at)| if at % part == 0 { byte & 0x7f != 0 } else { *byte != 0 }))
}

pub fn find(node: &Node, _: &Scope) -> Found {
    let is_variant = node.input_code(0) == Some(TypeCode::VARIANT);
    match node.op.as_str() {
        "ToBool" => quick(|[it], _| Ok([Value::scalar(truth(&it.tensor()?)?)])),
        "OptionalNone" => quick(|[], _| Ok([Optional::of(None)?])),
        "OptionalHasValue" => quick(|[it], _| Ok([Value::scalar(it.optional()?.held.is_some())])),
        "OptionalFromValue" => variadic(false, |inputs, _, outputs| {
            let held =
                inputs.iter_mut().map(|it| take(it).into_host_value()).collect::<Result<_>>()?;
            outputs.push(Optional::of(Some(held))?);
            Ok(())
        }),
        "OptionalGetValue" => {
            let codes: Vec<TypeCode> = node.attrs.get("output_types")?;
            variadic(false, move |inputs, _, outputs| {
                let optional = take(&mut inputs[0]).optional()?;
                let held = optional
                    .held
                    .as_ref()
                    .ok_or_else(|| error!(InvalidArgument, "the optional is empty"))?;
                let suits = |(it, code): (&Value, &TypeCode)| !matches!(it, Value::Tensor(it) if *code != it.dtype().into());
                let fits = held.len() == codes.len() && held.iter().zip(&codes).all(suits);
                ensure!(fits, InvalidArgument, "the optional holds other dtypes");
                outputs.extend_from_slice(held);
                Ok(())
            })
        }
        // `FakeParam` is a placeholder for a branch output that nothing reads.
        "FakeParam" if node.output_code(0).is_some_and(TypeCode::is_opaque) => {
            quick(|[], _| Ok([Optional::of(None)?]))
        }
        "FakeParam" => {
            let dtype = node.output_dtype(0)?;
            let shape = node.attrs.get_or("shape", PartialShape::default())?;
            quick(move |[], memory| {
                Ok([tensors::zeros(dtype, &shape.whole().unwrap_or(vec![0]), memory)?.into()])
            })
        }
        "ZerosLike" if is_variant => bulk(|[it], memory| Ok([zeros_like(&it, memory)?])),
        "AddN" if is_variant => variadic(true, |inputs, memory, outputs| {
            outputs.push(inputs.iter().try_fold(Value::Dead, |sum, it| add(&sum, it, memory))?);
            Ok(())
        }),
        "Shape" if node.input_code(0).is_some_and(TypeCode::is_opaque) => {
            let dtype = node.output_dtype(0)?;
            quick(move |[_], memory| Ok([tensors::zeros(dtype, &[0], memory)?.into()]))
        }
        "StopGradient" | "PreventGradient" | "Snapshot"
            if node.input_code(0).is_some_and(TypeCode::is_opaque) =>
        {
            quick(|it: [_; 1], _| Ok(it))
        }
        _ => Ok(None),
    }
}

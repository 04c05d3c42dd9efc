//! The TensorArray ops.

use tensorlane_base::Result;
use tensorlane_graph::{Node, PartialShape};

use super::operation::{Found, bulk, quick};
use crate::state::array::ArraySpec;
use crate::state::elements::{self, count, merge};
use crate::state::{Array, Scope};
use crate::value::Value;

pub fn find(node: &Node, _: &Scope) -> Found {
    let attrs = &node.attrs;
    let any = PartialShape::default;
    match node.op.as_str() {
        "TensorArrayV3" => {
            let spec = ArraySpec {
                dtype: attrs.get("dtype")?,
                shape: attrs.get_or("element_shape", any())?,
                is_uniform: attrs.get_or("identical_element_shapes", false)?,
                grows: attrs.get_or("dynamic_size", false)?,
                clears: attrs.get_or("clear_after_read", true)?,
                sums: false,
            };
            quick(move |[size], _| {
                let len = count(size.int()?.into())?;
                Ok([Value::Array(Array::new(spec.clone(), len)), Value::scalar(0f32)])
            })
        }
        "TensorArrayGradV3" => {
            let source = attrs.get::<&[u8]>("source")?.to_vec();
            quick(move |[it, flow], _| {
                Ok([Value::Array(it.array()?.lock().gradient(&source)), flow])
            })
        }
        "TensorArrayWriteV3" => quick(|[it, at, value, flow], memory| {
            it.array()?.lock().write(at.int()?.into(), value.tensor()?, memory).map(|()| [flow])
        }),
        "TensorArrayReadV3" => {
            let dtype = attrs.get("dtype")?;
            quick(move |[it, at, _], memory| {
                Ok([it.array()?.lock().read(at.int()?.into(), dtype, &any(), memory)?.into()])
            })
        }
        "TensorArrayScatterV3" => bulk(|[it, places, value, flow], memory| {
            let parts = elements::unstack(&value.tensor()?, memory)?;
            it.array()?.lock().write_all(places.ints()?, parts, memory).map(|()| [flow])
        }),
        "TensorArraySplitV3" => bulk(|[it, value, lengths, flow], memory| {
            let parts = elements::split(&value.tensor()?, &lengths.ints()?, memory)?;
            it.array()?
                .lock()
                .write_all((0..parts.len() as i64).collect(), parts, memory)
                .map(|()| [flow])
        }),
        "TensorArrayGatherV3" => {
            let dtype = attrs.get("dtype")?;
            let hint = attrs.get_or("element_shape", any())?;
            bulk(move |[it, places, _], memory| {
                let it = it.array()?;
                let places = places.ints()?;
                count(places.len() as i64)?;
                let mut state = it.lock();
                let parts =
                    places.into_iter().map(|at| state.read(at, dtype, &hint, memory).map(Some));
                let parts = parts.collect::<Result<_>>()?;
                Ok([elements::stack(parts, dtype, &merge(state.element_shape(), &hint)?, memory)?
                    .into()])
            })
        }
        "TensorArrayConcatV3" => {
            let dtype = attrs.get("dtype")?;
            let rest = attrs.get_or("element_shape_except0", any())?;
            bulk(move |[it, _], memory| {
                let it = it.array()?;
                let mut state = it.lock();
                let parts = (0..state.len() as i64).map(|at| state.read(at, dtype, &any(), memory));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                Ok(elements::concat(&parts, dtype, &rest, memory)?.map(Value::Tensor))
            })
        }
        "TensorArraySizeV3" => {
            quick(|[it, _], _| Ok([Value::scalar(it.array()?.lock().len() as i32)]))
        }
        "TensorArrayCloseV3" => quick(|[it], _| {
            it.array()?.lock().clear();
            Ok([])
        }),
        _ => Ok(None),
    }
}

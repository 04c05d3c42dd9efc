//! The TensorList ops.

use std::sync::Arc;

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_formats::proto::{dtype_from_proto, dtype_name};
use tensorlane_graph::{Node, PartialShape, TypeCode};
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::operation::{Found, bulk, quick};
use crate::state::Scope;
use crate::state::elements::{self, MAX_ELEMENTS, count, index, merge};
use crate::value::{List, Optional, Value};

impl List {
    fn grow(&mut self, len: i64) -> Result<()> {
        if len > self.items.len() as i64 {
            self.items.resize(count(len)?, Value::Dead);
        }
        Ok(())
    }

    fn scatter(mut self, places: Vec<i64>, parts: Vec<Tensor>) -> Result<[Value; 1]> {
        let wanted = places.len();
        let given = parts.len();
        ensure!(
            wanted == given,
            InvalidArgument,
            "{given} elements were given for {wanted} places"
        );
        for (at, part) in places.into_iter().zip(parts) {
            self.grow(at.saturating_add(1))?;
            self.set(index(at, self.items.len())?, part.into())?;
        }
        Ok([self.into()])
    }

    fn of_parts(dtype: TypeCode, shape: Value, parts: Vec<Tensor>) -> Result<[Value; 1]> {
        Self::new(dtype, shape.shape()?).scatter((0..parts.len() as i64).collect(), parts)
    }

    /// Returns `item`, or zeros if it was never written. `hint` is the element shape that the op
    /// was given.
    fn readable(&self, item: Value, hint: Value, memory: &dyn Allocator) -> Result<Value> {
        if !item.is_dead() {
            return Ok(item);
        } else if self.dtype == TypeCode::VARIANT {
            return Optional::of(None);
        }
        let mut shape = merge(&self.shape, &hint.shape()?)?;
        if shape.whole().is_none()
            && let Some(Value::Tensor(other)) = self.items.iter().find(|it| !it.is_dead())
        {
            shape = merge(&shape, &elements::exactly(other.shape()))?;
        }
        elements::zeros(dtype_from_proto(self.dtype.0)?, &shape, memory).map(Value::Tensor)
    }

    fn gather(
        &self,
        places: impl Iterator<Item = i64>,
        hint: Value,
        memory: &dyn Allocator,
    ) -> Result<[Value; 1]> {
        let part = |at| {
            let item = &self.items[index(at, self.items.len())?];
            (!item.is_dead()).then(|| item.clone().tensor()).transpose()
        };
        let parts = places.map(part).collect::<Result<_>>()?;
        let shape = merge(&self.shape, &hint.shape()?)?;
        Ok([elements::stack(parts, dtype_from_proto(self.dtype.0)?, &shape, memory)?.into()])
    }

    /// `lengths` are the first dimensions of the elements that were never written.
    fn concat(&self, hint: Value, lengths: &[i64], memory: &dyn Allocator) -> Result<[Value; 2]> {
        let dtype = dtype_from_proto(self.dtype.0)?;
        let after_first = |it: &PartialShape| {
            it.dims()
                .map_or_else(PartialShape::default, |dims| dims.iter().skip(1).copied().collect())
        };
        let shape = merge(&self.shape, &hint.shape()?)?;
        let written = self.items.iter().find_map(|it| it.clone().tensor().ok());
        let rest = after_first(&written.map_or(shape.clone(), |it| elements::exactly(it.shape())));
        let part = |(at, item): (usize, &Value)| {
            if !item.is_dead() {
                return item.clone().tensor();
            }
            let first = shape
                .dims()
                .and_then(|it| *it.first()?)
                .or_else(|| (*lengths.get(at)?).try_into().ok());
            let dims = rest.dims().map(|rest| [first].iter().chain(rest).copied().collect());
            elements::zeros(dtype, &dims.unwrap_or_default(), memory)
        };
        let parts = self.items.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?;
        Ok(elements::concat(&parts, dtype, &rest, memory)?.map(Value::Tensor))
    }
}

fn of_dtype(value: Value, dtype: TypeCode) -> Result<Arc<List>> {
    let list = value.list()?;
    let held = dtype_name(list.dtype.0);
    let wanted = dtype_name(dtype.0);
    ensure!(list.dtype == dtype, InvalidArgument, "the list holds {held}, not {wanted}");
    Ok(list)
}

pub fn find(node: &Node, _: &Scope) -> Found {
    let Some(op) =
        node.op.strip_prefix("TensorList").or((node.op == "EmptyTensorList").then_some("Empty"))
    else {
        return Ok(None);
    };
    let dtype = node.attrs.get_or("element_dtype", TypeCode(0))?;
    let own = move |it| of_dtype(it, dtype).map(Arc::unwrap_or_clone);
    match op {
        "Empty" => quick(move |[shape, max_len], _| {
            let max_len = MAX_ELEMENTS.min(max_len.int()?.try_into().unwrap_or(MAX_ELEMENTS));
            Ok([List { max_len, ..List::new(dtype, shape.shape()?) }.into()])
        }),
        "Reserve" => quick(move |[shape, len], _| {
            let items = vec![Value::Dead; count(len.int()?.into())?];
            Ok([List { items, ..List::new(dtype, shape.shape()?) }.into()])
        }),
        "Resize" => quick(|[it, len], _| {
            let mut list = Arc::unwrap_or_clone(it.list()?);
            list.items.resize(count(len.int()?.into())?, Value::Dead);
            Ok([list.into()])
        }),
        "Length" => quick(|[it], _| Ok([Value::scalar(it.list()?.items.len() as i32)])),
        "ElementShape" => {
            let is_long = node.output_dtype(0)? == DType::I64;
            quick(move |[it], memory| {
                let list = it.list()?;
                let dims: Vec<_> = list
                    .shape
                    .dims()
                    .unwrap_or(&[None])
                    .iter()
                    .map(|it| it.map_or(-1, |it| it as i64))
                    .collect();
                let shape = Vec::from_iter(list.shape.dims().map(<[_]>::len));
                Ok([Value::Tensor(match is_long {
                    true => raw::from_slice(memory, &shape, &dims)?,
                    false => raw::from_slice(
                        memory,
                        &shape,
                        &Vec::from_iter(dims.iter().map(|&it| it as i32)),
                    )?,
                })])
            })
        }
        "PushBack" => quick(move |[it, item], _| {
            let mut list = own(it)?;
            list.push(item).map(|()| [list.into()])
        }),
        "PopBack" => quick(move |[it, hint], memory| {
            let mut list = own(it)?;
            let last =
                list.items.pop().ok_or_else(|| error!(InvalidArgument, "the list is empty"))?;
            let last = list.readable(last, hint, memory)?;
            Ok([list.into(), last])
        }),
        "GetItem" => quick(move |[it, at, hint], memory| {
            let list = of_dtype(it, dtype)?;
            Ok([list.readable(
                list.items[index(at.int()?.into(), list.items.len())?].clone(),
                hint,
                memory,
            )?])
        }),
        "SetItem" => {
            let grows = node.attrs.get_or("resize_if_index_out_of_bounds", false)?;
            quick(move |[it, at, item], _| {
                let mut list = own(it)?;
                let at = i64::from(at.int()?);
                list.grow(if grows { at + 1 } else { 0 })?;
                list.set(index(at, list.items.len())?, item).map(|()| [list.into()])
            })
        }
        "Stack" => {
            let wanted: i64 = node.attrs.get_or("num_elements", -1)?;
            bulk(move |[it, hint], memory| {
                let list = of_dtype(it, dtype)?;
                let len = list.items.len() as i64;
                ensure!(
                    wanted == -1 || wanted == len,
                    InvalidArgument,
                    "the list has {len} elements, not {wanted}"
                );
                list.gather(0..len, hint, memory)
            })
        }
        "Gather" => bulk(move |[it, places, hint], memory| {
            let places = places.ints()?;
            count(places.len() as i64)?;
            of_dtype(it, dtype)?.gather(places.into_iter(), hint, memory)
        }),
        "ConcatV2" => bulk(move |[it, hint, lengths], memory| {
            of_dtype(it, dtype)?.concat(hint, &lengths.ints()?, memory)
        }),
        "FromTensor" => bulk(move |[whole, shape], memory| {
            List::of_parts(dtype, shape, elements::unstack(&whole.tensor()?, memory)?)
        }),
        "Split" => bulk(move |[whole, shape, lengths], memory| {
            List::of_parts(
                dtype,
                shape,
                elements::split(&whole.tensor()?, &lengths.ints()?, memory)?,
            )
        }),
        "ScatterV2" => bulk(move |[whole, places, shape, len], memory| {
            let mut list = List::new(dtype, shape.shape()?);
            let places = places.ints()?;
            let len = i64::from(len.int()?);
            if let Some(at) = places.iter().find(|&&at| len >= 0 && at >= len) {
                bail!(InvalidArgument, "there is no element {at} among {len}");
            }
            list.grow(len)?;
            list.scatter(places, elements::unstack(&whole.tensor()?, memory)?)
        }),
        "ScatterIntoExistingList" => bulk(move |[it, whole, places], memory| {
            own(it)?.scatter(places.ints()?, elements::unstack(&whole.tensor()?, memory)?)
        }),
        _ => Ok(None),
    }
}

//! TensorArrays: elements that are each written once, behind a handle.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::{Node, PartialShape};
use tensorlane_kernels::tensors;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};

use super::elements::{self, count, exactly, index, merge};
use super::{Found, Scope, bulk, quick};
use crate::value::Value;

pub struct Array(Mutex<State>);

#[derive(Clone)]
struct Form {
    dtype: DType,
    shape: PartialShape,
    /// The first element fixes the shape of all.
    is_uniform: bool,
    grows: bool,
    clears: bool,
    /// It is a gradient, so writes to one element add up.
    sums: bool,
}

struct State {
    form: Form,
    slots: Vec<Slot>,
    /// By the name of the computation that they are for.
    gradients: BTreeMap<Vec<u8>, Arc<Array>>,
}

#[derive(Clone)]
enum Slot {
    /// With its shape, if that is known from the array that this is the gradient of.
    Empty(Option<Shape>),
    Full(Tensor),
    Cleared(Shape),
}

impl Array {
    fn new(form: Form, slots: Vec<Slot>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { form, slots, gradients: BTreeMap::new() })))
    }

    pub fn copy_nanos(&self) -> u64 {
        let bytes =
            |slot: &Slot| if let Slot::Full(it) = slot { raw::buffer(it).len() as u64 } else { 0 };
        self.0.lock().slots.iter().map(|slot| 50 + bytes(slot) / 8).sum()
    }
}

impl State {
    fn write(&mut self, at: i64, tensor: Tensor, memory: &dyn Allocator) -> Result<()> {
        let form = &mut self.form;
        let fits = tensor.dtype() == form.dtype && form.shape.admits(tensor.shape());
        ensure!(
            fits,
            InvalidArgument,
            "cannot write {tensor:?} to a TensorArray of {}{}",
            form.dtype,
            form.shape
        );
        if form.is_uniform {
            form.shape = exactly(tensor.shape());
        }
        if form.grows && at >= self.slots.len() as i64 {
            self.slots.resize(count(at + 1)?, Slot::Empty(None));
        }
        let at = index(at, self.slots.len())?;
        self.slots[at] = Slot::Full(match &self.slots[at] {
            Slot::Empty(_) => tensor,
            Slot::Full(sum) if form.sums && sum.shape() == tensor.shape() => {
                tensors::add(sum, &tensor, memory)?
            }
            _ => bail!(InvalidArgument, "element {at} of the TensorArray has already been written"),
        });
        Ok(())
    }

    fn read(
        &mut self,
        at: i64,
        dtype: DType,
        hint: &PartialShape,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        ensure!(
            dtype == self.form.dtype,
            InvalidArgument,
            "the TensorArray holds {}, not {dtype}",
            self.form.dtype
        );
        let at = index(at, self.slots.len())?;
        let tensor = match &self.slots[at] {
            Slot::Full(tensor) => tensor.clone(),
            Slot::Empty(Some(shape)) => tensors::zeros(dtype, shape, memory)?,
            Slot::Empty(None) => elements::zeros(dtype, &merge(&self.form.shape, hint)?, memory)?,
            Slot::Cleared(_) => bail!(
                InvalidArgument,
                "element {at} of the TensorArray was read twice; set clear_after_read to false"
            ),
        };
        if self.form.clears {
            self.slots[at] = Slot::Cleared(raw::shape(&tensor).clone());
        }
        Ok(tensor)
    }

    fn write_all(
        &mut self,
        places: Vec<i64>,
        parts: Vec<Tensor>,
        memory: &dyn Allocator,
    ) -> Result<()> {
        let wanted = places.len();
        let given = parts.len();
        ensure!(
            wanted == given,
            InvalidArgument,
            "{given} elements were given for {wanted} places"
        );
        places.into_iter().zip(parts).try_for_each(|(at, part)| self.write(at, part, memory))
    }

    fn gradient(&mut self, source: &[u8]) -> Arc<Array> {
        self.form.grows = false;
        let like = |slot: &Slot| match slot {
            Slot::Empty(shape) => Slot::Empty(shape.clone()),
            Slot::Full(tensor) => Slot::Empty(Some(raw::shape(tensor).clone())),
            Slot::Cleared(shape) => Slot::Empty(Some(shape.clone())),
        };
        let new = || {
            Array::new(
                Form { sums: true, clears: true, ..self.form.clone() },
                self.slots.iter().map(like).collect(),
            )
        };
        self.gradients.entry(source.into()).or_insert_with(new).clone()
    }
}

pub fn find(node: &Node, _: &Scope) -> Found {
    let attrs = &node.attrs;
    let any = PartialShape::default;
    match node.op.as_str() {
        "TensorArrayV3" => {
            let form = Form {
                dtype: attrs.get("dtype")?,
                shape: attrs.get_or("element_shape", any())?,
                is_uniform: attrs.get_or("identical_element_shapes", false)?,
                grows: attrs.get_or("dynamic_size", false)?,
                clears: attrs.get_or("clear_after_read", true)?,
                sums: false,
            };
            quick(move |[size], _| {
                let slots = vec![Slot::Empty(None); count(size.int()?.into())?];
                Ok([Value::Array(Array::new(form.clone(), slots)), Value::scalar(0f32)])
            })
        }
        "TensorArrayGradV3" => {
            let source = attrs.get::<&[u8]>("source")?.to_vec();
            quick(move |[it, flow], _| {
                Ok([Value::Array(it.array()?.0.lock().gradient(&source)), flow])
            })
        }
        "TensorArrayWriteV3" => quick(|[it, at, value, flow], memory| {
            it.array()?.0.lock().write(at.int()?.into(), value.tensor()?, memory).map(|()| [flow])
        }),
        "TensorArrayReadV3" => {
            let dtype = attrs.get("dtype")?;
            quick(move |[it, at, _], memory| {
                Ok([it.array()?.0.lock().read(at.int()?.into(), dtype, &any(), memory)?.into()])
            })
        }
        "TensorArrayScatterV3" => bulk(|[it, places, value, flow], memory| {
            let parts = elements::unstack(&value.tensor()?, memory)?;
            it.array()?.0.lock().write_all(places.ints()?, parts, memory).map(|()| [flow])
        }),
        "TensorArraySplitV3" => bulk(|[it, value, lengths, flow], memory| {
            let parts = elements::split(&value.tensor()?, &lengths.ints()?, memory)?;
            it.array()?
                .0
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
                let mut state = it.0.lock();
                let parts =
                    places.into_iter().map(|at| state.read(at, dtype, &hint, memory).map(Some));
                let parts = parts.collect::<Result<_>>()?;
                Ok([elements::stack(parts, dtype, &merge(&state.form.shape, &hint)?, memory)?
                    .into()])
            })
        }
        "TensorArrayConcatV3" => {
            let dtype = attrs.get("dtype")?;
            let rest = attrs.get_or("element_shape_except0", any())?;
            bulk(move |[it, _], memory| {
                let it = it.array()?;
                let mut state = it.0.lock();
                let parts =
                    (0..state.slots.len() as i64).map(|at| state.read(at, dtype, &any(), memory));
                elements::concat(&parts.collect::<Result<Vec<_>>>()?, dtype, &rest, memory)
            })
        }
        "TensorArraySizeV3" => {
            quick(|[it, _], _| Ok([Value::scalar(it.array()?.0.lock().slots.len() as i32)]))
        }
        "TensorArrayCloseV3" => quick(|[it], _| {
            it.array()?.0.lock().slots.clear();
            Ok([])
        }),
        _ => Ok(None),
    }
}

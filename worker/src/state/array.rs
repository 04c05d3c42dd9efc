//! TensorArrays: elements that are each written once, behind a handle.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::PartialShape;
use tensorlane_kernels::tensors;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};

use super::elements::{self, count, exactly, index, merge};

pub struct Array(Mutex<State>);

#[derive(Clone)]
pub struct ArraySpec {
    pub dtype: DType,
    pub shape: PartialShape,
    /// The first element fixes the shape of all.
    pub is_uniform: bool,
    pub grows: bool,
    pub clears: bool,
    /// True for a gradient array, where writes to one element accumulate.
    pub sums: bool,
}

pub struct State {
    spec: ArraySpec,
    slots: Vec<Slot>,
    /// The gradient arrays, by the `source` attribute of the op that created them.
    gradients: BTreeMap<Vec<u8>, Arc<Array>>,
}

#[derive(Clone)]
enum Slot {
    /// Not written yet. In a gradient array, this holds the shape of the forward element if that is
    /// known.
    Empty(Option<Shape>),
    Full(Tensor),
    Cleared(Shape),
}

impl Array {
    /// An array of `len` unwritten elements.
    pub fn new(spec: ArraySpec, len: usize) -> Arc<Self> {
        Self::with_slots(spec, vec![Slot::Empty(None); len])
    }

    fn with_slots(spec: ArraySpec, slots: Vec<Slot>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { spec, slots, gradients: BTreeMap::new() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn copy_nanos(&self) -> u64 {
        let bytes =
            |slot: &Slot| if let Slot::Full(it) = slot { raw::buffer(it).len() as u64 } else { 0 };
        self.0.lock().slots.iter().map(|slot| 50 + bytes(slot) / 8).sum()
    }
}

impl State {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn element_shape(&self) -> &PartialShape {
        &self.spec.shape
    }

    pub fn clear(&mut self) {
        self.slots.clear();
    }

    pub fn write(&mut self, at: i64, tensor: Tensor, memory: &dyn Allocator) -> Result<()> {
        let spec = &mut self.spec;
        let fits = tensor.dtype() == spec.dtype && spec.shape.admits(tensor.shape());
        ensure!(
            fits,
            InvalidArgument,
            "cannot write {tensor:?} to a TensorArray of {}{}",
            spec.dtype,
            spec.shape
        );
        if spec.is_uniform {
            spec.shape = exactly(tensor.shape());
        }
        if spec.grows && at >= self.slots.len() as i64 {
            self.slots.resize(count(at + 1)?, Slot::Empty(None));
        }
        let at = index(at, self.slots.len())?;
        self.slots[at] = Slot::Full(match &self.slots[at] {
            Slot::Empty(_) => tensor,
            Slot::Full(sum) if spec.sums && sum.shape() == tensor.shape() => {
                tensors::add(sum, &tensor, memory)?
            }
            _ => bail!(InvalidArgument, "element {at} of the TensorArray has already been written"),
        });
        Ok(())
    }

    pub fn read(
        &mut self,
        at: i64,
        dtype: DType,
        hint: &PartialShape,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        ensure!(
            dtype == self.spec.dtype,
            InvalidArgument,
            "the TensorArray holds {}, not {dtype}",
            self.spec.dtype
        );
        let at = index(at, self.slots.len())?;
        let tensor = match &self.slots[at] {
            Slot::Full(tensor) => tensor.clone(),
            Slot::Empty(Some(shape)) => tensors::zeros(dtype, shape, memory)?,
            Slot::Empty(None) => elements::zeros(dtype, &merge(&self.spec.shape, hint)?, memory)?,
            Slot::Cleared(_) => bail!(
                InvalidArgument,
                "element {at} of the TensorArray was read twice; set clear_after_read to false"
            ),
        };
        if self.spec.clears {
            self.slots[at] = Slot::Cleared(raw::shape(&tensor).clone());
        }
        Ok(tensor)
    }

    pub fn write_all(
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

    pub fn gradient(&mut self, source: &[u8]) -> Arc<Array> {
        self.spec.grows = false;
        let like = |slot: &Slot| match slot {
            Slot::Empty(shape) => Slot::Empty(shape.clone()),
            Slot::Full(tensor) => Slot::Empty(Some(raw::shape(tensor).clone())),
            Slot::Cleared(shape) => Slot::Empty(Some(shape.clone())),
        };
        let new = || {
            Array::with_slots(
                ArraySpec { sums: true, clears: true, ..self.spec.clone() },
                self.slots.iter().map(like).collect(),
            )
        };
        self.gradients.entry(source.into()).or_insert_with(new).clone()
    }
}

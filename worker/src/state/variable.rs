//! The storage behind reference variables and resource variables.
//!
//! A read shares the variable's buffer. An update works in place, or on a copy if something else
//! still holds the buffer, such as a reader on another rank.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, Wait, ensure, error};
use tensorlane_gpu::{GpuAllocator, GpuTensor};
use tensorlane_graph::PartialShape;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};

/// A tensor in host or GPU memory.
#[derive(Clone)]
pub enum DeviceTensor {
    Host(Tensor),
    Gpu(GpuTensor),
}

impl DeviceTensor {
    pub fn dtype_and_shape(&self) -> (DType, &Shape) {
        match self {
            Self::Host(it) => (it.dtype(), raw::shape(it)),
            Self::Gpu(it) => (it.dtype(), it.shape()),
        }
    }
}

pub struct Variable {
    name: String,
    /// The shape that a reference variable's first value must match.
    declared: PartialShape,
    /// `None` until it is initialized. The tensor stays on the device that last wrote it.
    value: Mutex<Option<DeviceTensor>>,
}

impl Variable {
    pub fn new(name: &str, declared: PartialShape) -> Self {
        Self { name: name.into(), declared, value: Mutex::default() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_initialized(&self) -> bool {
        self.value.lock().is_some()
    }

    pub fn clear(&self) {
        *self.value.lock() = None;
    }

    /// The value, unless the variable is locked or uninitialized.
    pub fn try_read(&self) -> Option<DeviceTensor> {
        self.value.try_lock()?.clone()
    }

    #[inline]
    pub fn read(&self) -> Result<DeviceTensor> {
        self.value.lock().clone().ok_or_else(|| self.uninitialized())
    }

    /// Clients match on the word "uninitialized", so it is spelled as in TensorFlow.
    #[cold]
    fn uninitialized(&self) -> Error {
        error!(
            FailedPrecondition,
            "the variable '{}' is uninitialized: run its initializer, or restore it", self.name
        )
    }

    pub fn assign(&self, new: DeviceTensor, keeps_shape: bool) -> Result<()> {
        let name = &self.name;
        let (dtype, shape) = new.dtype_and_shape();
        let mut value = self.value.lock();
        match value.as_ref().map(DeviceTensor::dtype_and_shape) {
            Some((held, dims)) => ensure!(
                held == dtype && (!keeps_shape || dims == shape),
                InvalidArgument,
                "cannot assign {dtype}{shape} to the variable '{name}', which is {held}{dims}"
            ),
            None => ensure!(
                !keeps_shape || self.declared.admits(shape),
                InvalidArgument,
                "cannot assign {dtype}{shape} to the variable '{name}' of shape {}",
                self.declared
            ),
        }
        *value = Some(new);
        Ok(())
    }

    /// Moves the value to the GPU if necessary, and calls `change` on it there.
    pub fn change_on_gpu(
        &self,
        memory: &dyn GpuAllocator,
        change: impl FnOnce(&mut GpuTensor) -> Result<()>,
    ) -> Result<()> {
        let mut value = self.value.lock();
        let value = value.as_mut().ok_or_else(|| self.uninitialized())?;
        if let DeviceTensor::Host(tensor) = value {
            *value = DeviceTensor::Gpu(GpuTensor::upload(memory, tensor)?);
        }
        let DeviceTensor::Gpu(tensor) = value else { unreachable!("it was just uploaded") };
        change(tensor)
    }
}

pub type Operands = SmallVec<[Tensor; 4]>;

/// Swaps the values back into their variables on drop, even after a panic.
struct LockedOperands<'a> {
    operands: Operands,
    guards: SmallVec<[(usize, MutexGuard<'a, Option<DeviceTensor>>); 3]>,
}

impl LockedOperands<'_> {
    fn swap(&mut self) {
        for (index, value) in &mut self.guards {
            if let Some(DeviceTensor::Host(tensor)) = &mut **value {
                std::mem::swap(tensor, &mut self.operands[*index]);
            }
        }
    }
}

impl Drop for LockedOperands<'_> {
    fn drop(&mut self) {
        self.swap();
    }
}

/// Locks `variables`, moves each one's value to the operand whose index it is paired with, and calls
/// `run`, which may change the values in place.
#[inline]
pub fn update_in_place(
    variables: &mut [(usize, Arc<Variable>)],
    operands: Operands,
    memory: &dyn Allocator,
    run: impl FnOnce(&mut [Tensor]) -> Result<()>,
) -> Result<()> {
    // Lock in address order, to avoid deadlock.
    variables.sort_unstable_by_key(|(_, it)| Arc::as_ptr(it));
    let twice = variables.windows(2).find(|pair| Arc::ptr_eq(&pair[0].1, &pair[1].1));
    twice.map_or(Ok(()), |pair| {
        Err(error!(InvalidArgument, "it is given '{}' twice", pair[0].1.name))
    })?;
    let mut guards = SmallVec::new();
    for (index, variable) in &*variables {
        let mut value = variable.value.lock();
        if let DeviceTensor::Gpu(tensor) = value.as_ref().ok_or_else(|| variable.uninitialized())? {
            *value = Some(DeviceTensor::Host(tensor.download(memory, Wait::FOREVER)?));
        }
        guards.push((*index, value));
    }
    let mut locked = LockedOperands { operands, guards };
    locked.swap();
    run(&mut locked.operands)
}

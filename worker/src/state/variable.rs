//! Variables, whether by reference or by handle.
//!
//! A read shares the variable's bytes. An update works in place unless something still holds them,
//! such as a reader on another rank, and then on a copy.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, Wait, ensure, error};
use tensorlane_gpu::{GpuAllocator, GpuTensor};
use tensorlane_graph::{Node, PartialShape, ops};
use tensorlane_kernels::Kernel;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};

use super::{Found, Operation, Scope, quick};
use crate::value::Value;

pub struct Variable {
    name: String,
    /// What a reference's first value must fit.
    declared: PartialShape,
    /// A tensor, on the host or on the GPU: wherever it was last written.
    value: Mutex<Option<Value>>,
}

/// The dtype and dimensions of a tensor, wherever it is.
fn describe(tensor: &Value) -> Result<(DType, &Shape)> {
    match tensor {
        Value::Tensor(it) => Ok((it.dtype(), raw::shape(it))),
        Value::Gpu(it) => Ok((it.dtype(), it.shape())),
        _ => Err(error!(InvalidArgument, "a variable holds only a tensor")),
    }
}

/// A reference variable and a resource variable of one name are not the same.
struct Referenced(Arc<Variable>, DType);

impl Variable {
    fn new(name: &str, declared: PartialShape) -> Self {
        Self { name: name.into(), declared, value: Mutex::default() }
    }

    #[inline]
    pub fn read(&self) -> Result<Value> {
        self.value.lock().clone().ok_or_else(|| self.unset())
    }

    /// Clients look for TensorFlow's spelling.
    #[cold]
    fn unset(&self) -> Error {
        error!(
            FailedPrecondition,
            "the variable '{}' is uninitialized: run its initializer, or restore it", self.name
        )
    }

    fn assign(&self, new: Value, keeps_shape: bool, memory: &dyn Allocator) -> Result<()> {
        let new = match new.read()? {
            Value::Tensor(tensor) => raw::to_owned(memory, tensor)?.into(),
            other => other,
        };
        let name = &self.name;
        let (dtype, shape) = describe(&new)?;
        let mut value = self.value.lock();
        match value.as_ref().map(describe).transpose()? {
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

    /// Has `change` work on its value, which stays on the GPU from then on.
    pub fn change_on_gpu(
        &self,
        memory: &dyn GpuAllocator,
        change: impl FnOnce(&mut GpuTensor) -> Result<()>,
    ) -> Result<()> {
        let mut value = self.value.lock();
        let value = value.as_mut().ok_or_else(|| self.unset())?;
        if let Value::Tensor(tensor) = value {
            *value = Value::Gpu(GpuTensor::upload(memory, tensor)?);
        }
        let Value::Gpu(tensor) = value else { unreachable!("a variable holds only a tensor") };
        change(tensor)
    }
}

pub fn find(node: &Node, scope: &Scope) -> Found {
    let attrs = &node.attrs;
    let name = node.name.clone();
    match node.op.as_str() {
        "Variable" | "VariableV2" => {
            let shape: PartialShape = attrs.get_or("shape", PartialShape::default())?;
            // The old op cannot tell a scalar from any shape.
            let shape = Some(shape)
                .filter(|it| node.op != "Variable" || !it.admits(&[]))
                .unwrap_or_default();
            let dtype = node.output_dtype(0)?;
            let new = |name: &str| Referenced(Variable::new(name, shape).into(), dtype);
            let it = scope.state(node, true, new)?;
            ensure!(
                it.1 == dtype,
                InvalidArgument,
                "it is {dtype}, but another session made '{}' as {}: rename it, or reset the server",
                it.0.name,
                it.1
            );
            quick(move |[], _| Ok([Value::Ref(it.0.clone())]))
        }
        "VarHandleOp" if attrs.get_or("shared_name", "")? == ops::ANONYMOUS => {
            quick(move |[], _| {
                Ok([Value::Variable(Variable::new(&name, PartialShape::default()).into())])
            })
        }
        "VarHandleOp" => {
            let it =
                scope.state(node, true, |name| Variable::new(name, PartialShape::default()))?;
            quick(move |[], _| Ok([Value::Variable(it.clone())]))
        }
        "TemporaryVariable" => quick(move |[], _| {
            Ok([Value::Ref(Variable::new(&name, PartialShape::default()).into())])
        }),
        "Assign" => {
            let keeps_shape = attrs.get_or("validate_shape", true)?;
            quick(move |[it, new], memory| {
                it.clone().variable()?.assign(new, keeps_shape, memory).map(|()| [it])
            })
        }
        "AssignVariableOp" => {
            let keeps_shape = attrs.get_or("validate_shape", false)?;
            quick(move |[it, new], memory| {
                it.variable()?.assign(new, keeps_shape, memory).map(|()| [])
            })
        }
        "ReadVariableOp" | "DestroyTemporaryVariable" => {
            let dtype = node.output_dtype(0)?;
            quick(move |[it], _| {
                let (value, it) = it.variable().and_then(|it| Ok((it.read()?, it)))?;
                let (held, dims) = describe(&value)?;
                ensure!(
                    held == dtype,
                    InvalidArgument,
                    "cannot read '{}', which is {held}{dims}, as {dtype}",
                    it.name
                );
                Ok([value])
            })
        }
        "IsVariableInitialized" | "VarIsInitializedOp" => {
            quick(|[it], _| Ok([Value::scalar(it.variable()?.value.lock().is_some())]))
        }
        "DestroyResourceOp" => quick(|[it], _| {
            it.variable().iter().for_each(|it| *it.value.lock() = None);
            Ok([])
        }),
        "DisableCopyOnRead" => quick(|[_], _| Ok([])),
        _ => Ok(None),
    }
}

/// Runs a kernel with its variables locked, and their values as its inputs.
pub fn update(node: &Node, kernel: Arc<dyn Kernel>) -> Box<dyn Operation> {
    let is_variable = (0..node.inputs.len()).map(|index| node.input_is_state(index)).collect();
    Box::new(Update { kernel, is_variable, gives_reference: node.output_is_ref(0) })
}

struct Update {
    kernel: Arc<dyn Kernel>,
    /// By input.
    is_variable: Vec<bool>,
    gives_reference: bool,
}

type Operands = SmallVec<[Tensor; 4]>;

/// Puts the values back, even after a panic.
struct Loan<'a> {
    operands: Operands,
    lenders: SmallVec<[(usize, MutexGuard<'a, Option<Value>>); 3]>,
}

impl Loan<'_> {
    fn swap(&mut self) {
        for (index, value) in &mut self.lenders {
            if let Some(Value::Tensor(tensor)) = &mut **value {
                std::mem::swap(tensor, &mut self.operands[*index]);
            }
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.swap();
    }
}

impl Operation for Update {
    fn run(
        &self,
        inputs: &mut [Value],
        memory: &dyn Allocator,
        outputs: &mut Vec<Value>,
    ) -> Result<()> {
        outputs.extend(inputs.first().filter(|_| self.gives_reference).cloned());
        let mut operands = Operands::new();
        let mut variables = SmallVec::<[_; 3]>::new();
        for (index, input) in inputs.iter_mut().map(std::mem::take).enumerate() {
            if self.is_variable[index] {
                variables.push((index, input.variable()?));
                operands.push(Tensor::scalar(false));
            } else {
                operands.push(input.tensor()?);
            }
        }
        // Every thread locks them in the same order.
        variables.sort_unstable_by_key(|(_, it)| Arc::as_ptr(it));
        let twice = variables.windows(2).find(|pair| Arc::ptr_eq(&pair[0].1, &pair[1].1));
        twice.map_or(Ok(()), |pair| {
            Err(error!(InvalidArgument, "it is given '{}' twice", pair[0].1.name))
        })?;
        let mut lenders = SmallVec::new();
        for (index, variable) in &variables {
            let mut value = variable.value.lock();
            if let Value::Gpu(tensor) = value.as_ref().ok_or_else(|| variable.unset())? {
                *value = Some(tensor.download(memory, Wait::FOREVER)?.into());
            }
            lenders.push((*index, value));
        }
        let mut loan = Loan { operands, lenders };
        let mut results = Vec::new();
        loan.swap();
        self.kernel.run(&mut loan.operands, memory, &mut results)?;
        outputs.extend(results.into_iter().map(Value::Tensor));
        Ok(())
    }

    fn cost(&self, inputs: &[Value]) -> u64 {
        let peek = |input: &Value| {
            let value = match input {
                Value::Ref(it) | Value::Variable(it) => it.value.try_lock()?.clone()?,
                other => other.clone(),
            };
            if let Value::Tensor(tensor) = value { Some(tensor) } else { None }
        };
        // A variable that is locked may stay so for long, and one on a GPU has to be copied.
        let operands: Option<Operands> = inputs.iter().map(peek).collect();
        operands.map_or(tensorlane_graph::COSTLY_NANOS, |operands| self.kernel.cost(&operands))
    }
}

//! The ops on reference variables and resource variables.

use std::sync::Arc;

use smallvec::SmallVec;
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::{Node, PartialShape, ops};
use tensorlane_kernels::Kernel;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::operation::{Found, Operation, quick};
use crate::state::variable::{Operands, update_in_place};
use crate::state::{DeviceTensor, Scope, Variable};
use crate::value::Value;

/// A reference variable and its dtype. The separate type keeps it distinct from a resource variable
/// of the same name.
struct Referenced(Arc<Variable>, DType);

/// Converts `value` to what a variable stores. A view of another rank's memory is copied.
fn to_stored(value: Value, memory: &dyn Allocator) -> Result<DeviceTensor> {
    match value.read()? {
        Value::Tensor(tensor) => raw::to_owned(memory, tensor).map(DeviceTensor::Host),
        Value::Gpu(tensor) => Ok(DeviceTensor::Gpu(tensor)),
        _ => bail!(InvalidArgument, "a variable holds only a tensor"),
    }
}

pub fn find(node: &Node, scope: &Scope) -> Found {
    let attrs = &node.attrs;
    let name = node.name.clone();
    match node.op.as_str() {
        "Variable" | "VariableV2" => {
            let shape: PartialShape = attrs.get_or("shape", PartialShape::default())?;
            // The legacy `Variable` op writes a scalar shape and an unknown shape the same way.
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
                it.0.name(),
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
                it.clone().variable()?.assign(to_stored(new, memory)?, keeps_shape).map(|()| [it])
            })
        }
        "AssignVariableOp" => {
            let keeps_shape = attrs.get_or("validate_shape", false)?;
            quick(move |[it, new], memory| {
                it.variable()?.assign(to_stored(new, memory)?, keeps_shape).map(|()| [])
            })
        }
        "ReadVariableOp" | "DestroyTemporaryVariable" => {
            let dtype = node.output_dtype(0)?;
            quick(move |[it], _| {
                let variable = it.variable()?;
                let value = variable.read()?;
                let (held, dims) = value.dtype_and_shape();
                ensure!(
                    held == dtype,
                    InvalidArgument,
                    "cannot read '{}', which is {held}{dims}, as {dtype}",
                    variable.name()
                );
                Ok([value.into()])
            })
        }
        "IsVariableInitialized" | "VarIsInitializedOp" => {
            quick(|[it], _| Ok([Value::scalar(it.variable()?.is_initialized())]))
        }
        "DestroyResourceOp" => quick(|[it], _| {
            it.variable().iter().for_each(|it| it.clear());
            Ok([])
        }),
        "DisableCopyOnRead" => quick(|[_], _| Ok([])),
        _ => Ok(None),
    }
}

/// Builds an operation that runs `kernel` with the node's variables locked and their values as
/// inputs.
pub fn update(node: &Node, kernel: Arc<dyn Kernel>) -> Box<dyn Operation> {
    let is_variable = (0..node.inputs.len()).map(|index| node.input_is_state(index)).collect();
    Box::new(Update { kernel, is_variable, gives_reference: node.output_is_ref(0) })
}

struct Update {
    kernel: Arc<dyn Kernel>,
    /// For each input, whether it is a variable.
    is_variable: Vec<bool>,
    gives_reference: bool,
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
        let mut results = Vec::new();
        update_in_place(&mut variables, operands, memory, |operands| {
            self.kernel.run(operands, memory, &mut results)
        })?;
        outputs.extend(results.into_iter().map(Value::Tensor));
        Ok(())
    }

    fn cost(&self, inputs: &[Value]) -> u64 {
        let peek = |input: &Value| {
            let value = match input {
                Value::Ref(it) | Value::Variable(it) => it.try_read()?.into(),
                other => other.clone(),
            };
            if let Value::Tensor(tensor) = value { Some(tensor) } else { None }
        };
        // Count as costly if a variable is locked, which may last long, or must be copied from a
        // GPU.
        let operands: Option<Operands> = inputs.iter().map(peek).collect();
        operands.map_or(tensorlane_graph::COSTLY_NANOS, |operands| self.kernel.cost(&operands))
    }
}

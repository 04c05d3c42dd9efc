//! The values that flow along a graph's edges. Lists, optionals and stacks are defined here,
//! because they hold values themselves.

use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Error, Result, Wait, bail, ensure, error};
use tensorlane_formats::proto::dtype_name;
use tensorlane_gpu::{GpuAllocator, GpuTensor};
use tensorlane_graph::{PartialShape, TypeCode};
use tensorlane_tensor::{Element, Heap, Shape, Tensor};

use crate::state::elements::MAX_ELEMENTS;
use crate::state::{Array, DeviceTensor, Queue, Variable};

/// The value on an edge. Resource handles and references never leave their device.
#[derive(Clone, Default)]
pub enum Value {
    /// The output of a branch that was not taken. A node that reads it is dead too.
    #[default]
    Dead,
    Tensor(Tensor),
    /// A tensor in GPU memory. Planning inserts copies to the host, and `tensor` copies on demand
    /// in the cases that planning cannot foresee.
    Gpu(GpuTensor),
    /// A reference variable. It is read only when a node computes with it, so an `Identity` of it
    /// sees later updates, as in TensorFlow.
    Ref(Arc<Variable>),
    Variable(Arc<Variable>),
    Queue(Arc<Queue>),
    Stack(Arc<Stack>),
    Array(Arc<Array>),
    List(Arc<List>),
    Optional(Arc<Optional>),
}

#[doc(hidden)]
impl From<Tensor> for Value {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<DeviceTensor> for Value {
    #[inline]
    fn from(tensor: DeviceTensor) -> Self {
        match tensor {
            DeviceTensor::Host(tensor) => Self::Tensor(tensor),
            DeviceTensor::Gpu(tensor) => Self::Gpu(tensor),
        }
    }
}

macro_rules! accessors {
    ($($name:ident, $type:ty, $what:literal, $pattern:pat => $it:ident;)+) => {$(
        pub fn $name(self) -> Result<Arc<$type>> {
            if let $pattern = self { Ok($it) } else { Err(self.is_not($what)) }
        }
    )+};
}

impl Value {
    pub fn scalar(value: impl Element) -> Self {
        Tensor::scalar(value).into()
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        matches!(self, Self::Dead)
    }

    #[cold]
    fn is_not(&self, wanted: &str) -> Error {
        let got = match self {
            Self::Dead => "a tensor of a branch that was not taken",
            Self::Tensor(_) | Self::Gpu(_) => "a tensor",
            Self::Ref(_) | Self::Variable(_) => "a variable",
            Self::Queue(_) => "a queue",
            Self::Stack(_) => "a stack",
            Self::Array(_) => "a TensorArray",
            Self::List(_) => "a list",
            Self::Optional(_) => "an optional",
        };
        error!(InvalidArgument, "expected {wanted}, but got {got}")
    }

    #[inline]
    pub fn tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Gpu(tensor) => tensor.download(&Heap, Wait::FOREVER),
            Self::Ref(variable) => Self::from(variable.read()?).tensor(),
            _ => Err(self.is_not("a tensor")),
        }
    }

    /// Reads a reference variable. Any other value is returned unchanged.
    #[inline]
    pub fn read(self) -> Result<Self> {
        if let Self::Ref(variable) = self { variable.read().map(Self::from) } else { Ok(self) }
    }

    /// Reads a reference variable, and copies a GPU tensor to the host. Any other value is returned
    /// unchanged.
    pub fn into_host_value(self) -> Result<Self> {
        if let Self::Ref(_) | Self::Gpu(_) = self {
            self.tensor().map(Self::Tensor)
        } else {
            Ok(self)
        }
    }

    /// The dimensions of a host or GPU tensor. Empty for any other value.
    pub fn dims(&self) -> Vec<usize> {
        match self {
            Self::Tensor(tensor) => tensor.shape().to_vec(),
            Self::Gpu(tensor) => tensor.shape().to_vec(),
            _ => Vec::new(),
        }
    }

    /// Returns the tensor in GPU memory, copying it there if necessary.
    pub fn on_gpu(self, memory: &dyn GpuAllocator) -> Result<GpuTensor> {
        match self.read()? {
            Self::Gpu(tensor) => Ok(tensor),
            other => GpuTensor::upload(memory, &other.tensor()?),
        }
    }

    accessors! {
        variable, Variable, "a variable", Self::Ref(it) | Self::Variable(it) => it;
        queue, Queue, "a queue", Self::Queue(it) => it;
        stack, Stack, "a stack", Self::Stack(it) => it;
        array, Array, "a TensorArray", Self::Array(it) => it;
        list, List, "a list", Self::List(it) => it;
        optional, Optional, "an optional", Self::Optional(it) => it;
    }

    /// The elements of an int32 or int64 tensor.
    pub fn ints(self) -> Result<Vec<i64>> {
        let tensor = self.tensor()?;
        ensure!(tensor.shape().len() <= 1, InvalidArgument, "expected a list, but got {tensor:?}");
        match tensor.as_slice::<i64>() {
            Ok(all) => Ok(all.to_vec()),
            Err(_) => Ok(tensor.as_slice::<i32>()?.iter().map(|&it| it.into()).collect()),
        }
    }

    /// The one element of an int32 tensor.
    pub fn int(self) -> Result<i32> {
        let tensor = self.tensor()?;
        let &[number] = tensor.as_slice()? else {
            return Err(error!(InvalidArgument, "expected one number, but got {tensor:?}"));
        };
        Ok(number)
    }

    /// Reads the tensor as a shape, where -1 is an unknown dimension. A scalar means an unknown
    /// rank.
    pub fn shape(self) -> Result<PartialShape> {
        let tensor = self.tensor()?;
        ensure!(
            tensor.len() <= Shape::MAX_DIMS,
            InvalidArgument,
            "{tensor:?} is too long for a shape"
        );
        if tensor.shape().is_empty() {
            return Ok(PartialShape::default());
        }
        Ok(Self::Tensor(tensor).ints()?.into_iter().map(|dim| dim.try_into().ok()).collect())
    }
}

/// A TensorList. An op changes it in place when nothing else holds it, and otherwise copies it.
#[derive(Clone)]
pub struct List {
    pub dtype: TypeCode,
    pub shape: PartialShape,
    /// An item that was never written is dead, and reads as zeros.
    pub items: Vec<Value>,
    pub max_len: usize,
    /// An upper bound on the nesting depth of lists and optionals.
    pub depth: usize,
}

impl From<List> for Value {
    fn from(list: List) -> Self {
        Self::List(Arc::new(list))
    }
}

impl List {
    pub fn new(dtype: TypeCode, shape: PartialShape) -> Self {
        Self { dtype, shape, items: Vec::new(), max_len: MAX_ELEMENTS, depth: 1 }
    }

    pub fn push(&mut self, item: Value) -> Result<()> {
        ensure!(
            self.items.len() < self.max_len,
            InvalidArgument,
            "the list is full, with {} elements",
            self.max_len
        );
        self.items.push(Value::Dead);
        self.set(self.items.len() - 1, item)
    }

    pub fn set(&mut self, at: usize, item: Value) -> Result<()> {
        let item = item.into_host_value()?;
        if let Value::Tensor(it) = &item {
            let fits = self.dtype == it.dtype().into() && self.shape.admits(it.shape());
            let dtype = self.dtype.0;
            ensure!(
                fits,
                InvalidArgument,
                "cannot put {it:?} in a list of {}{}",
                dtype_name(dtype),
                self.shape
            );
        }
        self.depth = self.depth.max(enclosing_depth(&item)?);
        self.items[at] = item;
        Ok(())
    }
}

/// The deepest that lists and optionals may be nested.
pub const MAX_NESTING: usize = 32;

pub struct Optional {
    pub held: Option<Vec<Value>>,
    depth: usize,
}

impl Optional {
    pub fn of(held: Option<Vec<Value>>) -> Result<Value> {
        let depth = held
            .iter()
            .flatten()
            .try_fold(1, |max_len: usize, it| Result::<_>::Ok(max_len.max(enclosing_depth(it)?)))?;
        Ok(Value::Optional(Arc::new(Self { held, depth })))
    }
}

/// The nesting depth of a list or an optional that holds `value`.
fn enclosing_depth(value: &Value) -> Result<usize> {
    let depth = match value {
        Value::List(it) => it.depth,
        Value::Optional(it) => it.depth,
        Value::Stack(_) => bail!(InvalidArgument, "a list or an optional cannot hold a stack"),
        _ => 0,
    };
    ensure!(
        depth < MAX_NESTING,
        InvalidArgument,
        "lists and optionals are nested more than {MAX_NESTING} deep"
    );
    Ok(depth + 1)
}

/// A stack, in which a v1 while loop saves the values that its gradient needs.
pub struct Stack {
    max_len: usize,
    values: Mutex<Vec<Value>>,
}

impl Stack {
    pub fn new(max_len: usize) -> Self {
        Self { max_len, values: Mutex::default() }
    }

    pub fn push(&self, value: &Value) -> Result<()> {
        ensure!(!matches!(value, Value::Stack(_)), InvalidArgument, "a stack cannot hold a stack");
        let mut values = self.values.lock();
        ensure!(
            values.len() < self.max_len,
            InvalidArgument,
            "the stack is full, with {} elements",
            self.max_len
        );
        values.push(value.clone());
        Ok(())
    }

    pub fn pop(&self) -> Result<Value> {
        self.values.lock().pop().ok_or_else(|| error!(InvalidArgument, "the stack is empty"))
    }

    pub fn clear(&self) {
        self.values.lock().clear();
    }
}

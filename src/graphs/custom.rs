//! Ops that the program adds.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_graph::ops::check_spelling;
use tensorlane_graph::{Attrs, FromAttr};
use tensorlane_tensor::{Allocator, raw};

use crate::{DType, Element, OpType, Result, Tensor, TensorMut};

/// Adds an op, for graphs and eager calls to use by its name: a word that starts with a capital.
///
/// Rank 0 must add it to plan it, and so must each rank that runs it. `compute` runs on a thread
/// that may block, and several runs may overlap. If it fails, panics, or gives other dtypes than
/// `outputs`, its step or call fails. So it does if `compute` looks in vain for an attribute and leaves
/// unread one with nearly that name.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// use tensorlane::{DType, Op, OpType, Server, Tensor, World};
///
/// let float = [OpType::Is(DType::F32)];
/// tensorlane::register_op("Scale", &float, &float, |run| {
///     let x = &run.inputs()[0];
///     let by = run.float("by")?;
///     let mut y = run.zeros::<f32>(x.shape())?;
///     y.as_mut_slice().iter_mut().zip(x.as_slice::<f32>()?).for_each(|(y, x)| *y = x * by);
///     Ok(vec![y.freeze()])
/// })?;
///
/// let eager = Server::start(&World::join()?, &Default::default())?.eager()?;
/// let y = eager.run(&Op::new("Scale").attr("by", 3f32), &[&Tensor::scalar(2f32).into()])?;
/// assert_eq!(y[0].tensor()?, Tensor::scalar(6f32));
/// # Ok(())
/// # }
/// ```
pub fn register_op(
    name: &str,
    inputs: &[OpType],
    outputs: &[OpType],
    compute: impl Fn(&OpRun<'_>) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<()> {
    let dtype_attr = |port: &OpType| if let OpType::Attr(name) = *port { Some(name) } else { None };
    let dtype_attrs = Vec::from_iter(inputs.iter().chain(outputs).filter_map(dtype_attr));
    let compute = move |inputs: &[Tensor], attrs: &Attrs, memory: &dyn Allocator| {
        let run = OpRun { inputs, attrs, memory, asked: Mutex::default() };
        let outputs = compute(&run);
        // It declares no attributes, and may have fallen back on a default for one that is misspelt.
        let asked = run.asked.into_inner();
        let known = asked.iter().map(String::as_str).chain(dtype_attrs.iter().copied());
        check_spelling(attrs, known).and(outputs)
    };
    tensorlane_worker::register_op(name, inputs, outputs, Arc::new(compute))
}

/// One run of an op that was [registered](register_op). Reading an attribute that is missing, or of
/// another kind, is an error.
pub struct OpRun<'a> {
    inputs: &'a [Tensor],
    attrs: &'a Attrs,
    memory: &'a dyn Allocator,
    /// The attributes that the op has looked for.
    asked: Mutex<BTreeSet<String>>,
}

impl OpRun<'_> {
    fn attr<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.asked.lock().insert(name.into());
        self.attrs.get(name)
    }

    /// One for each input that the op was registered with.
    pub fn inputs(&self) -> &[Tensor] {
        self.inputs
    }

    /// A tensor in registered memory, so that an output needs no copy to be sent.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<TensorMut<T>> {
        let mut tensor = raw::scratch(self.memory, shape.as_ref())?;
        tensor.as_mut_slice().fill(T::default());
        Ok(tensor)
    }

    /// An attribute that is an integer.
    pub fn int(&self, name: &str) -> Result<i64> {
        self.attr(name)
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<&[i64]> {
        self.attr(name)
    }

    /// An attribute that is a float.
    pub fn float(&self, name: &str) -> Result<f32> {
        self.attr(name)
    }

    /// An attribute that is a bool.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.attr(name)
    }

    /// An attribute that is a string.
    pub fn text(&self, name: &str) -> Result<&str> {
        self.attr(name)
    }

    /// An attribute that is a dtype.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        self.attr(name)
    }
}

impl fmt::Debug for OpRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpRun").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}

//! The interface of an op on [`Value`]s, and builders that make one from a closure.

use tensorlane_base::{Result, error};
use tensorlane_tensor::{Allocator, raw};

use crate::value::Value;

/// Like a `Kernel`, but on any kind of [`Value`].
pub trait Operation: Send + Sync {
    /// Runs the op, which may move values out of `inputs`.
    fn run(
        &self,
        inputs: &mut [Value],
        memory: &dyn Allocator,
        outputs: &mut Vec<Value>,
    ) -> Result<()>;

    /// Roughly how many nanoseconds `run` would take.
    fn cost(&self, inputs: &[Value]) -> u64;
}

/// The result of looking up an op in one module: `None` if that module does not implement it.
pub type Found = Result<Option<Box<dyn Operation>>>;

struct Closure<R> {
    run: R,
    is_bulk: bool,
}

impl<R> Operation for Closure<R>
where
    R: Fn(&mut [Value], &dyn Allocator, &mut Vec<Value>) -> Result<()> + Send + Sync,
{
    fn run(
        &self,
        inputs: &mut [Value],
        memory: &dyn Allocator,
        outputs: &mut Vec<Value>,
    ) -> Result<()> {
        (self.run)(inputs, memory, outputs)
    }

    fn cost(&self, inputs: &[Value]) -> u64 {
        let nanos = |input: &Value| match input {
            // An op that keeps a view of another rank's memory has to copy it.
            Value::Tensor(it) if raw::buffer(it).is_lent() => raw::buffer(it).len() as u64 / 8,
            _ if !self.is_bulk => 0,
            Value::Tensor(it) => 50 * it.shape().first().copied().unwrap_or(0).min(it.len()) as u64,
            Value::List(list) => copy_nanos(&list.items),
            Value::Array(array) => array.copy_nanos(),
            _ => 0,
        };
        inputs.iter().map(nanos).sum()
    }
}

/// Builds an operation with any number of inputs and outputs. If `is_bulk`, its cost grows with the
/// size of the collection.
pub fn variadic(
    is_bulk: bool,
    run: impl Fn(&mut [Value], &dyn Allocator, &mut Vec<Value>) -> Result<()> + Send + Sync + 'static,
) -> Found {
    Ok(Some(Box::new(Closure { run, is_bulk })))
}

fn fixed<const N: usize, const M: usize>(
    is_bulk: bool,
    run: impl Fn([Value; N], &dyn Allocator) -> Result<[Value; M]> + Send + Sync + 'static,
) -> Found {
    variadic(is_bulk, move |inputs, memory, outputs| {
        let inputs = <&mut [Value; N]>::try_from(inputs)
            .map_err(|_| error!(Internal, "it needs {N} inputs"))?;
        outputs.extend(run(inputs.each_mut().map(std::mem::take), memory)?);
        Ok(())
    })
}

pub fn quick<const N: usize, const M: usize>(
    run: impl Fn([Value; N], &dyn Allocator) -> Result<[Value; M]> + Send + Sync + 'static,
) -> Found {
    fixed(false, run)
}

pub fn bulk<const N: usize, const M: usize>(
    run: impl Fn([Value; N], &dyn Allocator) -> Result<[Value; M]> + Send + Sync + 'static,
) -> Found {
    fixed(true, run)
}

/// Estimates the time to copy `elements` into one tensor.
fn copy_nanos<'a>(elements: impl IntoIterator<Item = &'a Value>) -> u64 {
    let bytes =
        |it: &Value| if let Value::Tensor(it) = it { raw::buffer(it).len() as u64 } else { 0 };
    elements.into_iter().map(|it| 50 + bytes(it) / 8).sum()
}

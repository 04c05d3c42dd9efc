//! Running one op or one function at a time.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_formats::proto::AttrValue;
use tensorlane_master::eager::{self, Caller, Instance};

use super::context::Context;
use crate::{Attr, Cancel, Graph, Handle, Result, Server};

/// An op or a function, with its attributes and its device, for an [`Eager`] to run.
#[derive(Clone, Debug)]
#[must_use]
pub struct Op(eager::Op);

impl Op {
    /// The op, or the [defined](Eager::define) function, with this name.
    pub fn new(name: &str) -> Self {
        let mut op = eager::Op::default();
        op.def_mut().op = name.into();
        Self(op)
    }

    /// Sets an attribute. Those of an op that follow from its inputs, such as `T` and `N`, need none.
    /// One that the op does not have fails its calls.
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.0.def_mut().attr.insert(name.into(), AttrValue { value: Some(value.into().0) });
        self
    }

    /// Asks for a device, by its whole name or a part such as `/task:1`. A function's nodes go there
    /// unless they name their own.
    ///
    /// With none it runs beside its first packed input, or else its first variable or queue, or else
    /// its first input that a call made, or else on the caller's device.
    pub fn device(mut self, device: &str) -> Self {
        self.0.def_mut().device = device.into();
        self
    }

    /// Has its results land on the caller's device, and not where they are made.
    pub fn outputs_here(mut self) -> Self {
        self.0.gather();
        self
    }
}

/// Runs ops and functions on any device of the job, as they are called. It is from [`Server::eager`].
///
/// Results are [`Handle`]s to tensors that stay where they were made. Clones share the context, and
/// any number of threads may use it. It ends, and cancels its calls, when its last clone and the
/// last of its handles, calls and functions have dropped.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// use tensorlane::{Handle, Op, Server, Tensor, World};
///
/// let eager = Server::start(&World::join()?, &Default::default())?.eager()?;
/// let x = Handle::from(Tensor::scalar(3));
/// let square = eager.start(&Op::new("Square").device("/task:0"), &[&x])?; // does not wait
/// let sum = eager.run(&Op::new("AddV2"), &[&square.outputs()[0], &x])?;
/// assert_eq!(sum[0].tensor()?, Tensor::scalar(12));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Eager(Context);

impl Server {
    /// Opens a context for eager calls, on rank 0. It counts as a session.
    pub fn eager(&self) -> Result<Eager> {
        let calls = eager::Eager::new(self.master()?)?;
        Ok(Eager(Context {
            calls,
            wait_options: self.wait_options().clone(),
            _server: self.clone(),
        }))
    }
}

impl Eager {
    /// The same context, in which each wait fails with
    /// [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded) after `timeout`. So do the waits of
    /// the calls, handles and functions that it makes.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let mut eager = self.clone();
        eager.0.wait_options.timeout = Some(timeout);
        eager
    }

    /// The same context, in which those waits, and new calls, fail with
    /// [`Cancelled`](crate::ErrorKind::Cancelled) once `cancel` is thrown.
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        let mut eager = self.clone();
        eager.0.wait_options.cancel = Some(cancel.clone());
        eager
    }

    /// Lets the functions of `graph` be called by name. Nothing is sent until one is.
    pub fn define(&self, graph: Graph) -> Result<()> {
        self.0.calls.define(graph.0)
    }

    /// Runs `op` and waits for it. If the wait ends first, the call is cancelled.
    #[track_caller]
    pub fn run(&self, op: &Op, inputs: &[&Handle]) -> Result<Vec<Handle>> {
        let call = self.call(true, inputs, |all, caller| self.0.calls.start(&op.0, all, caller));
        call.map(|it| it.outputs)
    }

    /// Starts `op`, which runs once its inputs are there. If one of those fails, it fails alike.
    #[track_caller]
    pub fn start(&self, op: &Op, inputs: &[&Handle]) -> Result<Call> {
        self.call(false, inputs, |all, caller| self.0.calls.start(&op.0, all, caller))
    }

    /// Sends a [defined](Self::define) function to its device now, to run many times.
    #[track_caller]
    pub fn instantiate(&self, function: &Op) -> Result<Function> {
        let instance = self.0.calls.instantiate(&function.0, self.caller(true))?;
        Ok(Function { instance: Arc::new(instance), eager: self.clone() })
    }

    /// Waits for every call that has been started. Fails with the earliest of them that has failed
    /// since the last time, unless that was cancelled.
    pub fn finish(&self) -> Result<()> {
        self.0.calls.finish(self.0.wait_options.start())
    }

    #[track_caller]
    fn caller(&self, awaits: bool) -> Caller<'_> {
        Caller { origin: Location::caller(), awaits, wait: self.0.wait_options.start() }
    }

    #[track_caller]
    fn call(
        &self,
        awaits: bool,
        inputs: &[&Handle],
        start: impl FnOnce(&[&eager::Handle], Caller<'_>) -> Result<(eager::Call, Vec<eager::Handle>)>,
    ) -> Result<Call> {
        let caller = self.caller(awaits);
        let (call, results) = start(&Vec::from_iter(inputs.iter().map(|it| &it.value)), caller)?;
        if awaits {
            call.wait(caller.wait)?;
        }
        let outputs =
            results.into_iter().map(|value| Handle { value, context: Some(self.0.clone()) });
        Ok(Call { call, outputs: outputs.collect(), eager: self.clone() })
    }
}

/// A call that has been started. It goes on if this drops.
#[must_use = "a call can fail; wait for it, use its outputs, or call `Eager::finish`"]
pub struct Call {
    call: eager::Call,
    outputs: Vec<Handle>,
    eager: Eager,
}

impl Call {
    /// Its results, which other calls can take at once.
    pub fn outputs(&self) -> &[Handle] {
        &self.outputs
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.call.is_done()
    }

    /// Waits for it to end, and gives its results. If the wait ends first, the call is cancelled.
    pub fn wait(self) -> Result<Vec<Handle>> {
        self.call.wait(self.eager.0.wait_options.start()).map(|()| self.outputs)
    }

    /// Has it fail with [`Cancelled`](crate::ErrorKind::Cancelled), as will the calls that take its
    /// results, unless it has ended. What it has done to variables and queues stays done.
    pub fn cancel(&self) {
        self.call.cancel();
    }
}

/// A function that its workers have, from [`Eager::instantiate`]. They forget it when the last clone
/// drops; its calls go on.
#[derive(Clone)]
pub struct Function {
    instance: Arc<Instance>,
    eager: Eager,
}

impl Function {
    /// As [`Eager::run`]. A list among its arguments or results is its tensors in a row.
    #[track_caller]
    pub fn run(&self, inputs: &[&Handle]) -> Result<Vec<Handle>> {
        self.call(true, inputs).map(|it| it.outputs)
    }

    /// As [`Eager::start`].
    #[track_caller]
    pub fn start(&self, inputs: &[&Handle]) -> Result<Call> {
        self.call(false, inputs)
    }

    #[track_caller]
    fn call(&self, awaits: bool, inputs: &[&Handle]) -> Result<Call> {
        let Self { instance, eager } = self;
        eager
            .call(awaits, inputs, |all, caller| eager.0.calls.start_instance(instance, all, caller))
    }
}

impl fmt::Debug for Eager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Eager").finish_non_exhaustive()
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").finish_non_exhaustive()
    }
}

//! Eager calls and remote functions, through the public API.

mod failures;
mod functions;
mod ops;
mod order;
mod panics;

pub use tensorlane::{Attr, DType, Eager, Graph, Handle, Node, Op, Server};

use crate::harness::*;
use crate::serving::lead_on_rank_0;

/// Runs `lead` on rank 0, while the others serve.
pub fn with_eager(job: Job, lead: impl FnOnce(&World, &Server, &Eager) -> Result<()>) {
    job.run(|world| serve(world, lead));
}

pub fn serve(world: World, lead: impl FnOnce(&World, &Server, &Eager) -> Result<()>) -> Result<()> {
    lead_on_rank_0(&world, |server| lead(&world, server, &server.eager()?))?;
    world.close()
}

pub fn on(task: usize, op: &str) -> Op {
    Op::new(op).device(&format!("/task:{task}"))
}

pub fn device(task: usize) -> Option<String> {
    Some(format!("/job:worker/replica:0/task:{task}/device:CPU:0"))
}

pub fn int(value: i32) -> Handle {
    Tensor::scalar(value).into()
}

pub fn ints(values: &[i32]) -> Handle {
    Tensor::from_slice([values.len()], values).unwrap().into()
}

#[track_caller]
pub fn values(handle: &Handle) -> Vec<i32> {
    handle.tensor().unwrap().as_slice().unwrap().to_vec()
}

/// The first result of a call that is not waited for.
#[track_caller]
pub fn start(eager: &Eager, op: &Op, inputs: &[&Handle]) -> Handle {
    eager.start(op, inputs).unwrap().outputs()[0].clone()
}

/// A result that is pending until the test lets it be.
struct Gate {
    queue: Handle,
}

impl Gate {
    fn new(eager: &Eager, task: usize) -> Self {
        let queue = on(task, "FIFOQueueV2").attr("component_types", [DType::I32]);
        Self { queue: start(eager, &queue, &[]) }
    }

    fn take() -> Op {
        Op::new("QueueDequeueV2").attr("component_types", [DType::I32])
    }

    #[track_caller]
    fn pending(&self, eager: &Eager) -> Handle {
        start(eager, &Self::take(), &[&self.queue])
    }

    fn open(&self, eager: &Eager, value: i32) {
        eager.run(&Op::new("QueueEnqueueV2"), &[&self.queue, &int(value)]).unwrap();
    }
}

fn variable(eager: &Eager, task: usize, value: i32) -> Handle {
    let op = on(task, "VarHandleOp").attr("dtype", DType::I32).attr("shape", Attr::shape(&[]));
    let handle = start(eager, &op, &[]);
    let _ = eager.start(&Op::new("AssignVariableOp"), &[&handle, &int(value)]).unwrap();
    handle
}

fn read(eager: &Eager, variable: &Handle) -> Handle {
    start(eager, &Op::new("ReadVariableOp").attr("dtype", DType::I32), &[variable])
}

/// Adds the op `Figure`, which gives one of its own rank's counters, or else its private memory.
fn register_figure(world: &World) -> Result<()> {
    let world = world.clone();
    tensorlane::register_op("Figure", &[], &[tensorlane::OpType::Is(DType::U64)], move |run| {
        let figure = world.counters().get(run.text("name")?).copied();
        Ok(vec![Tensor::scalar(figure.unwrap_or_else(|| kilobytes("status", "RssAnon:") as u64))])
    })
}

fn figure(eager: &Eager, task: usize, name: &str) -> usize {
    let figure = start(eager, &on(task, "Figure").attr("name", name), &[]).tensor().unwrap();
    figure.as_slice::<u64>().unwrap()[0] as usize
}

fn with_figures(size: usize, lead: impl FnOnce(&World, &Eager) -> Result<()>) {
    Job::of(size).run(|world| {
        register_figure(&world)?;
        serve(world, |world, _, eager| lead(world, eager))
    });
}

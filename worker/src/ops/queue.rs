//! The ops on queues.

use std::collections::VecDeque;

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::{Node, PartialShape};
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::operation::{Found, quick};
use crate::state::Scope;
use crate::state::elements::{MAX_ELEMENTS, count, unstack};
use crate::state::queue::{DequeueCount, Element, End, Queue, QueueNode, QueueSpec};
use crate::value::Value;

/// The queue ops that can block.
pub enum QueueOp {
    Enqueue,
    EnqueueMany,
    /// The expected dtypes and, for an op with a count input, how to interpret the count.
    Dequeue(Vec<DType>, Option<fn(usize) -> DequeueCount>),
}

pub fn find(node: &Node, scope: &Scope) -> Found {
    match node.op.as_str() {
        "FIFOQueueV2" => {
            let spec = QueueSpec {
                dtypes: node.attrs.get("component_types")?,
                shapes: node.attrs.get_or("shapes", Vec::new())?,
                capacity: node
                    .attrs
                    .get_or("capacity", -1i64)?
                    .try_into()
                    .ok()
                    .filter(|&it| it < MAX_ELEMENTS),
            };
            let fits = spec.shapes.is_empty() || spec.shapes.len() == spec.dtypes.len();
            ensure!(
                fits && !spec.dtypes.is_empty(),
                InvalidArgument,
                "it needs components, and a shape for each or for none"
            );
            if node.attrs.get_or("shared_name", "")? == tensorlane_graph::ops::ANONYMOUS {
                let name = node.name.clone();
                return quick(move |[], _| {
                    Ok([Value::Queue(Queue::new(&name, spec.clone()).into())])
                });
            }
            let queue = scope.state(node, false, |name| Queue::new(name, spec.clone()))?;
            ensure!(
                queue.spec == spec,
                InvalidArgument,
                "the shared queue '{}' has other dtypes, shapes or capacity",
                queue.name
            );
            quick(move |[], _| Ok([Value::Queue(queue.clone())]))
        }
        "QueueCloseV2" => {
            let cancels = node.attrs.get_or("cancel_pending_enqueues", false)?;
            quick(move |[it], _| it.queue()?.close(cancels).map(|()| []))
        }
        "QueueIsClosedV2" => quick(|[it], _| Ok([Value::scalar(it.queue()?.is_closed())])),
        "QueueSizeV2" => quick(|[it], _| Ok([Value::scalar(it.queue()?.len() as i32)])),
        _ => Ok(None),
    }
}

impl QueueOp {
    pub fn of(node: &Node) -> Option<Result<Self>> {
        let dequeue =
            |want| node.attrs.get("component_types").map(|dtypes| Self::Dequeue(dtypes, want));
        Some(match node.op.as_str() {
            "QueueEnqueueV2" => Ok(Self::Enqueue),
            "QueueEnqueueManyV2" => Ok(Self::EnqueueMany),
            "QueueDequeueV2" => dequeue(None),
            "QueueDequeueManyV2" => dequeue(Some(DequeueCount::Exactly)),
            "QueueDequeueUpToV2" => dequeue(Some(DequeueCount::UpTo)),
            _ => return None,
        })
    }

    /// The end of the queue at which it may block.
    pub fn end(&self) -> End {
        if matches!(self, Self::Dequeue(..)) { End::GrpcServer } else { End::Back }
    }

    /// Returns the node's outputs, or `None` if it has blocked and the queue will complete it.
    /// `inputs` are those after the queue's handle.
    pub fn start(
        &self,
        queue: &Queue,
        mut inputs: impl Iterator<Item = Value>,
        node: Box<dyn QueueNode>,
        memory: &dyn Allocator,
    ) -> Result<Option<Vec<Tensor>>> {
        let name = &queue.name;
        let QueueSpec { dtypes, shapes, .. } = &queue.spec;
        if let Self::Dequeue(wanted, many) = self {
            ensure!(
                wanted == dtypes,
                InvalidArgument,
                "the queue '{name}' holds {dtypes:?}, not {wanted:?}"
            );
            let Some(want) = many else { return queue.dequeue(node, DequeueCount::One) };
            ensure!(
                !shapes.is_empty(),
                InvalidArgument,
                "the queue '{name}' needs shapes to give several elements"
            );
            return queue
                .dequeue(node, want(count(inputs.next().unwrap_or_default().int()?.into())?));
        }
        let given =
            inputs.map(|it| raw::to_owned(memory, it.tensor()?)).collect::<Result<Vec<_>>>()?;
        let skipped = usize::from(matches!(self, Self::EnqueueMany));
        let admits = |(shape, it): (&PartialShape, &Tensor)| {
            it.shape().get(skipped..).is_some_and(|it| shape.admits(it))
        };
        let fits = given.iter().map(Tensor::dtype).eq(dtypes.iter().copied())
            && shapes.iter().zip(&given).all(admits);
        if !fits {
            let spec = dtypes
                .iter()
                .enumerate()
                .map(|(at, it)| format!("{it}{}", shapes.get(at).cloned().unwrap_or_default()));
            return Err(error!(
                InvalidArgument,
                "the queue '{name}' holds [{}], but was given {given:?}",
                Vec::from_iter(spec).join(", ")
            ));
        }
        queue.enqueue(node, if skipped == 0 { [given].into() } else { split(&given, memory)? })
    }
}

fn split(batch: &[Tensor], memory: &dyn Allocator) -> Result<VecDeque<Element>> {
    let is_even = batch.iter().all(|it| it.shape().first() == batch[0].shape().first());
    ensure!(is_even, InvalidArgument, "the components {batch:?} differ in their first dimension");
    let mut elements = VecDeque::new();
    for component in batch {
        let rows = unstack(component, memory)?;
        elements.resize(rows.len(), Element::new());
        elements.iter_mut().zip(rows).for_each(|(element, row)| element.push(row));
    }
    Ok(elements)
}

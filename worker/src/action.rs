//! Maps each node's op to the action that the executor performs for it.

use std::sync::Arc;

use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::NameAttrList;
use tensorlane_graph::{Node, Role, ops};
use tensorlane_kernels::{Kernel, instantiate};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::Tensor;

use crate::collectives::Collective;
use crate::constants::Constants;
use crate::crossing::CrossEdge;
use crate::files::Files;
use crate::ops::{Operation, QueueOp, operation, update};
use crate::state::Scope;
use crate::target::Target;
use crate::{custom, files, gpu};

/// The parts of a worker that building a node's action needs.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub endpoint: &'a Endpoint,
    pub files: &'a Files,
    pub constants: &'a Constants,
}

pub enum Action {
    /// Passes its inputs through, whatever their kind.
    Forward,
    Constant(Arc<Tensor>),
    Compute(Arc<dyn Kernel>),
    Operate(Box<dyn Operation>),
    /// Forwards its input to one of this many outputs.
    Switch(usize),
    Merge,
    Feed(usize, CrossEdge),
    Fetch(usize),
    Send(CrossEdge),
    Receive(CrossEdge),
    /// Copies to the GPU if true, and to the host if false.
    Copy(bool),
    Queue(QueueOp),
    Collective(Collective),
    Call(NameAttrList),
}

impl Action {
    pub fn of(node: &Node, context: BuildContext<'_>, scope: &Scope) -> Result<Self> {
        match node.role() {
            Role::Switch => return Ok(Self::Switch(node.output_count())),
            Role::Merge => return Ok(Self::Merge),
            Role::Enter | Role::Exit | Role::Next => return Ok(Self::Forward),
            Role::Plain => {}
        }
        if node.device.is_gpu() {
            if let Some(operation) = gpu::operation(node, context.endpoint)? {
                return Ok(Self::Operate(operation));
            } else if matches!(&*node.op, "PlaceholderWithDefault" | "StopGradient") {
                return Ok(Self::Forward);
            }
        }
        Ok(match node.op.as_str() {
            "ControlTrigger" | "Identity" | "LoopCond" | "NoOp" | "RefIdentity" => Self::Forward,
            "Const" => {
                let value = node.attrs.tensor("value", context.endpoint)?;
                let dtype = node.output_dtype(0)?;
                ensure!(
                    value.dtype() == dtype,
                    InvalidArgument,
                    "a {dtype} constant holds {value:?}"
                );
                Self::Constant(context.constants.share(value))
            }
            ops::ARG => Self::Feed(node.attrs.get("index")?, CrossEdge::of_argument(node)?),
            ops::RETVAL => Self::Fetch(node.attrs.get("index")?),
            ops::SEND => Self::Send(CrossEdge::of(node)?),
            ops::RECV => Self::Receive(CrossEdge::of(node)?),
            ops::TO_GPU | ops::TO_HOST => Self::Copy(node.op == ops::TO_GPU),
            ops::CALL => Self::Call(node.attrs.get::<&NameAttrList>("f")?.clone()),
            ops::TARGET => Self::Compute(Arc::new(Target::of(node)?)),
            op if op.starts_with("Collective") => Self::Collective(Collective::of(node)?),
            _ => {
                if let Some(op) = QueueOp::of(node) {
                    Self::Queue(op?)
                } else if let Some(operation) = operation(node, scope)? {
                    Self::Operate(operation)
                } else if let Some(kernel) = custom::kernel(node) {
                    Self::Compute(kernel?)
                } else if let Some(kernel) = files::kernel(node, context.files) {
                    Self::Compute(kernel?.into())
                } else {
                    let kernel = scope.kernel(node, || instantiate(node, context.endpoint))?;
                    match (0..node.inputs.len()).any(|index| node.input_is_state(index)) {
                        true => Self::Operate(update(node, kernel)),
                        false => Self::Compute(kernel),
                    }
                }
            }
        })
    }
}

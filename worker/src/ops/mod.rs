//! The ops whose inputs or outputs are not plain tensors: those on variables, queues, stacks,
//! TensorArrays, lists and optionals.

mod array;
mod list;
mod operation;
mod queue;
mod stack;
mod variable;
mod variant;

use tensorlane_graph::Node;

use self::operation::Found;
pub use self::operation::Operation;
pub use self::queue::QueueOp;
pub use self::variable::update;
use crate::state::Scope;

/// Builds the operation for `node`, if it is one of these ops and never blocks.
pub fn operation(node: &Node, scope: &Scope) -> Found {
    let families =
        [variable::find, queue::find, stack::find, array::find, list::find, variant::find];
    families.iter().find_map(|find| find(node, scope).transpose()).transpose()
}

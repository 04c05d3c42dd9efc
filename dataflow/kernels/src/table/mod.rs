//! Which function builds each op's kernel.

mod array;
mod math;
mod nn;
mod training;

use tensorlane_base::{Result, error};
use tensorlane_graph::Node;
use tensorlane_tensor::Allocator;

use crate::kernel::{Checked, Kernel};
use crate::movement::share;

/// Builds the kernel of `node`, checking its attributes and dtypes.
///
/// The ops of control flow, state and communication have none: a worker runs those itself.
pub fn instantiate(node: &Node, memory: &dyn Allocator) -> Result<Box<dyn Kernel>> {
    let op = node.op.as_str();
    let kernel = if op == "Const" {
        share::constant(node, memory)
    } else {
        let build =
            [array::find, math::find, nn::find, training::find].iter().find_map(|it| it(op));
        build.ok_or_else(|| {
            error!(NotFound, "the op {op} has no kernel here; is it registered on this rank?")
        })?(node)
    };
    Ok(Box::new(Checked::new(node, kernel?)?))
}

//! Lowering `RemoteCall`, by inlining its function on the target device.
//!
//! If the target is known only at run time, every device gets a copy, as one branch of a `Case`.

use tensorlane_base::Result;
use tensorlane_formats::proto::TensorProto;
use tensorlane_tensor::{DType, DeviceName, Heap};

use super::constructs::typed_inputs;
use super::lowerer::{Lowerer, Outcome, Scope};
use crate::attrs::text_list;
use crate::{Node, Output, ops};

/// How many `Identity` nodes are followed to find a constant target.
const MAX_IDENTITIES: usize = 256;

impl Lowerer {
    pub(super) fn remote_call(&mut self, node: &Node, scope: Scope) -> Result<Outcome> {
        let function = self.function(node, "f")?;
        let (inputs, scope) = self.gate_inputs(node, typed_inputs(node), scope)?;
        if self.devices.is_empty() {
            return self.call_with(&function, node, &inputs[1..], scope);
        }
        let on = |device: &DeviceName| Node { device: device.clone(), ..node.clone() };
        if let Some(constant) = self.constant(node.inputs[0]) {
            let target = constant.attrs.tensor("value", &Heap)?;
            let there = on(&self.devices[ops::find_target(&target, &node.device, &self.devices)?]);
            return self.call_with(&function, &there, &inputs[1..], scope);
        }
        let attrs = [("devices", text_list(&self.devices))];

        let index =
            self.add(format!("{}/target", node.name), ops::TARGET, attrs, &[inputs[0].0], &[])?;
        self.graph.node_mut(index).device =
            DeviceName { kind: None, index: None, ..node.device.clone() };
        let callers: Vec<_> = self.devices.iter().map(on).collect();
        let branches: Vec<_> = callers.iter().map(|caller| (&function, caller)).collect();
        let selector = (Output { node: index, slot: 0 }, DType::I32.into());
        self.branch(node, &branches, selector, &inputs[1..], scope)
    }

    /// The scalar `Const` that `tensor` comes from, if it does and is not fed.
    fn constant(&self, mut tensor: Output) -> Option<&Node> {
        let is_scalar = |it: &TensorProto| it.tensor_shape.iter().all(|shape| shape.dim.is_empty());
        for _ in 0..MAX_IDENTITIES {
            let node =
                Some(&self.graph.nodes()[tensor.node]).filter(|_| !self.fed.contains(&tensor))?;
            match &*node.op {
                "Const" => return node.attrs.get("value").is_ok_and(is_scalar).then_some(node),
                "Identity" => tensor = *node.inputs.first()?,
                _ => break,
            }
        }
        None
    }
}

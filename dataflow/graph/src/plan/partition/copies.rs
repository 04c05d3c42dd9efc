//! Copies between a task's host memory and its GPU.

use tensorlane_base::Result;

use super::{Location, Partitioner};
use crate::ops::gpu::{is_pass_through, resides};
use crate::{Node, Output, ops};

impl Partitioner<'_> {
    /// Whether a tensor of a partition is in the GPU's memory.
    pub(super) fn is_resident(&self, device: usize, tensor: Output) -> bool {
        let node = &self.parts[&device].0.nodes()[tensor.node];
        node.device.is_gpu() && resides(node.output_code(tensor.slot))
    }

    pub(super) fn move_to_gpu_if(&mut self, is_on_gpu: bool, Location { device, node }: Location) {
        if is_on_gpu {
            self.parts.entry(device).or_default().0.node_mut(node).device =
                self.devices[device].gpu();
        }
    }

    /// Copies a node's inputs to the memory that it needs them in, and returns whether it runs on
    /// the GPU. A pass-through node that requests no device type stays with its input.
    pub(super) fn add_copies(
        &mut self,
        node: &mut Node,
        back_edges: &[usize],
        device: usize,
        is_placed_on_gpu: bool,
    ) -> Result<bool> {
        if self.on_gpu.is_empty() {
            return Ok(false);
        }
        let data = |index: &usize| !back_edges.contains(index) && !node.input_is_state(*index);
        let data: Vec<_> = (0..node.inputs.len()).filter(data).collect();
        let follows = node.device.kind.is_none()
            && is_pass_through(node)
            && !node.op.starts_with("Assign")
            && data.iter().any(|&index| self.is_resident(device, node.inputs[index]));
        for index in data {
            node.inputs[index] =
                self.copied(node.inputs[index], device, is_placed_on_gpu || follows)?;
        }
        Ok(is_placed_on_gpu || follows)
    }

    /// Returns `tensor` in GPU memory if `to_gpu`, or else in host memory, adding a copy if needed.
    /// A reference variable is not copied, since its consumer must read it as late as possible.
    pub(super) fn copied(&mut self, tensor: Output, device: usize, to_gpu: bool) -> Result<Output> {
        let code = self.code(device, tensor);
        let source = &self.parts[&device].0.nodes()[tensor.node];
        if !resides(code) || source.device.is_gpu() == to_gpu || source.output_is_ref(tensor.slot) {
            return Ok(tensor);
        }
        if let Some(&node) = self.copies.get(&(device, tensor)) {
            return Ok(Output { node, slot: 0 });
        }
        let op = if to_gpu { ops::TO_GPU } else { ops::TO_HOST };
        let copy = Node {
            inputs: vec![tensor],
            ..self.generate(op, &[("copy", self.copies.len())], code)?
        };
        let node = self.push(device, copy, self.slack);
        self.move_to_gpu_if(to_gpu, Location { device, node });
        self.copies.insert((device, tensor), node);
        Ok(Output { node, slot: 0 })
    }
}

//! Loops that span devices.
//!
//! As in TensorFlow, each device runs a control loop: an empty copy of the loop, driven by the real
//! condition, which triggers that device's receives. It also signals each iteration to the
//! condition's device, so that a fast device cannot flood a slow one with tensors.

use std::collections::BTreeSet;

use tensorlane_base::{Result, error};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::{DType, DeviceName};

use super::{Location, Partitioner, Source};
use crate::attrs::flag_attrs;
use crate::{Attrs, Edge, Node, NodeId, Output};

impl Partitioner<'_> {
    /// The device's own copy of an `Enter`. This recurses as deep as loops are nested.
    pub(super) fn enter(&mut self, id: NodeId, device: usize) -> Result<NodeId> {
        if let Some(&copy) = self.enters.get(&(id, device)) {
            return Ok(copy);
        }
        let copy = self.copy(id, device)?.node;
        self.enters.insert((id, device), copy);
        Ok(copy)
    }

    /// The control loop's `Merge` on this device, which runs once in each iteration and is never
    /// dead.
    pub(super) fn pivot(&mut self, frame: usize, device: usize) -> Result<Option<NodeId>> {
        let known = self.pivots.get(&(frame, device)).copied();
        if frame == 0 || known.is_some() {
            return Ok(known);
        }

        let original = &self.frames.all[frame];
        let outer = self.pivot(original.parent, device)?;
        let start = self.add_to_loop(frame, device, "Const", &flag_attrs(), &[], outer)?;
        let attrs = [
            ("frame_name", Value::S(original.name.clone().into())),
            ("parallel_iterations", Value::I(original.window as i64)),
        ];
        let enter = self.add_to_loop(frame, device, "Enter", &attrs, &[start], None)?;
        let merge =
            self.add_to_loop(frame, device, "Merge", &[("N", Value::I(2))], &[enter; 2], None)?;
        self.pivots.insert((frame, device), merge.node);
        Ok(Some(merge.node))
    }

    fn add_to_loop(
        &mut self,
        frame: usize,
        device: usize,
        op: &str,
        attrs: &[(&str, Value)],
        inputs: &[Output],
        control: Option<NodeId>,
    ) -> Result<Output> {
        let name = self.request.graph.free_name(format!("_Loop_{frame}/{op}"));
        let attrs = attrs.iter().cloned().chain([("T", Value::Type(DType::Bool as i32))]);
        let node = Node::new(name, op.into(), DeviceName::default(), Attrs::from_values(attrs))?;
        let node = Node { inputs: inputs.into(), controls: control.into_iter().collect(), ..node };
        Ok(Output { node: self.push(device, node, 0), slot: 0 })
    }

    /// Adds each loop's back edges.
    pub(super) fn close_loops(&mut self) -> Result<()> {
        for (merge, index) in std::mem::take(&mut self.back_edges) {
            let original = self.input_mut(merge, index).node;
            self.input_mut(merge, index).node = self.locations[&original].node;
        }
        self.slack = 0;
        // Closing one control loop may create another, on a condition's device that had none yet.
        let mut closed = BTreeSet::new();
        while closed.len() < self.pivots.len() {
            for (frame, device) in self.pivots.keys().copied().collect::<Vec<_>>() {
                if closed.insert((frame, device)) {
                    self.close_loop(frame, device)?;
                }
            }
        }
        Ok(())
    }

    fn close_loop(&mut self, frame: usize, device: usize) -> Result<()> {
        let original = &self.frames.all[frame];
        let merge = self.pivots[&(frame, device)];
        if !original.repeats {
            return Ok(());
        }
        let no_condition = || {
            error!(
                InvalidArgument,
                "the loop '{}' spans devices, but has no LoopCond", original.name
            )
        };
        let condition = original.condition.ok_or_else(no_condition)?;
        let predicate = self.import(Source::Tensor(Output { node: condition, slot: 0 }), device)?;
        let switch = self.add_to_loop(
            frame,
            device,
            "Switch",
            &[],
            &[Output { node: merge, slot: 0 }, predicate],
            None,
        )?;
        let next = self.add_to_loop(
            frame,
            device,
            "NextIteration",
            &[],
            &[Output { slot: 1, ..switch }],
            None,
        )?;
        *self.input_mut(Location { device, node: merge }, 1) = next;
        let to = self.locations[&condition].device;
        if to != device {
            let name = self.parts[&device].0.control_name(merge);
            self.add_send_recv(Edge { name, from: device, to }, merge, None, frame, 0)?;
        }
        Ok(())
    }

    fn input_mut(&mut self, location: Location, index: usize) -> &mut Output {
        &mut self.parts.entry(location.device).or_default().0.node_mut(location.node).inputs[index]
    }
}

//! Colocation groups: which nodes must share a device, and each group's requested device.

use std::rc::Rc;

use tensorlane_base::{Context, Result, bail};
use tensorlane_tensor::DeviceName;

use super::Target;
use super::request::Request;
use crate::{Node, NodeId, Role};

pub struct ColocationGroups {
    /// Each node's parent in a union-find forest. A root is its own parent.
    parents: Vec<NodeId>,
    /// Each group's requested device, indexed by its root. Copies of the placer share the names.
    pub requested: Vec<Rc<DeviceName>>,
    /// The variable or queue, if any, that pins each group to its device. Indexed by root.
    anchors: Vec<Option<NodeId>>,
}

impl ColocationGroups {
    pub fn new(request: &Request<'_>, order: &[NodeId], target: &Target<'_>) -> Result<Self> {
        let graph = request.graph;
        let nodes = request.graph.nodes();
        let requested = std::iter::repeat_n(Rc::default(), nodes.len()).collect();
        let mut groups = Self {
            parents: (0..nodes.len()).collect(),
            requested,
            anchors: vec![None; nodes.len()],
        };
        for (id, node) in nodes.iter().enumerate() {
            let classes: Vec<&str> = node.attrs.get_or("_class", Vec::new()).context(|| node)?;
            // Freezing a graph leaves behind references to the nodes that it removed.
            for other in classes.iter().filter_map(|class| graph.find(class.strip_prefix("loc:@")?))
            {
                let ours = groups.of(id);
                groups.parents[ours] = groups.of(other);
            }
        }
        groups.merge_requests(nodes, order, target)?;
        order
            .iter()
            .filter(|&&id| nodes[id].is_persistent())
            .for_each(|&id| groups.anchor(id, &nodes[id], target));
        for &id in order {
            for (index, &input) in nodes[id].inputs.iter().enumerate() {
                if nodes[input.node].role() == Role::Next {
                    groups.merge_groups(id, input.node, nodes)?;
                } else if nodes[id].input_is_state(index) && request.feed_of(input).is_none() {
                    groups.merge_groups(input.node, id, nodes)?;
                }
            }
        }
        Ok(groups)
    }

    /// The root of the group of `node`.
    pub fn of(&mut self, mut node: NodeId) -> NodeId {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }

    /// Merges each node's requested device into its group's. Pruned nodes count too, so that a
    /// node's device is the same in every plan.
    fn merge_requests(
        &mut self,
        nodes: &[Node],
        order: &[NodeId],
        target: &Target<'_>,
    ) -> Result<()> {
        let mut running = vec![false; nodes.len()];
        order.iter().for_each(|&id| running[self.of(id)] = true);
        for (id, node) in
            nodes.iter().enumerate().filter(|(_, it)| it.device != DeviceName::default())
        {
            let group = self.of(id);
            let own = target.requested_device(node);
            let requested = &mut self.requested[group];
            match requested.merge(&own) {
                Some(merged) if merged != **requested => *requested = merged.into(),
                None if running[group] && !target.soft => bail!(
                    InvalidArgument,
                    "{node} asks for the device {own}, but is colocated with a node on {requested}"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    /// Pins a variable or queue to the device that an earlier plan chose. Its first placement
    /// ignores its consumers, so that other sessions choose the same device.
    fn anchor(&mut self, id: NodeId, node: &Node, target: &Target<'_>) {
        let group = self.of(id);
        let pinned = target.pinned.and_then(|all| all.get(&node.name));
        if let Some(device) = pinned.copied().or_else(|| target.first_match(&self.requested[group]))
        {
            let cpu = &target.devices[device];
            let requested = &self.requested[group];
            let name = if requested.is_gpu() && target.suits(requested, device) {
                cpu.gpu()
            } else {
                cpu.clone()
            };
            self.requested[group] = name.into();
            self.anchors[group] = Some(id);
        }
    }

    /// Merges two groups. If their requests conflict, a pinned group wins, or else that of
    /// `leader`.
    fn merge_groups(&mut self, leader: NodeId, follower: NodeId, nodes: &[Node]) -> Result<()> {
        let mut kept = self.of(leader);
        let mut joined = self.of(follower);
        match (
            self.requested[kept].merge(&self.requested[joined]),
            self.anchors[kept],
            self.anchors[joined],
        ) {
            (Some(merged), ..) if merged != *self.requested[kept] => {
                self.requested[kept] = merged.into()
            }
            (None, Some(one), Some(other)) => {
                let node = &nodes[follower];
                let one = &nodes[one];
                let other = &nodes[other];
                bail!(
                    InvalidArgument,
                    "{node} needs both {one} and {other}, which are on different devices"
                );
            }
            (None, None, Some(_)) => std::mem::swap(&mut kept, &mut joined),
            _ => {}
        }
        self.anchors[kept] = self.anchors[kept].or(self.anchors[joined]);
        self.parents[joined] = kept;
        Ok(())
    }
}

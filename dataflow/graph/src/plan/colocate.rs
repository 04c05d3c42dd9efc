//! Which nodes must share a device, and which devices each such group would accept.

use std::rc::Rc;

use tensorlane_base::{Context, Result, bail, error, list_first};
use tensorlane_tensor::DeviceName;

use super::Target;
use super::request::Request;
use crate::{Node, NodeId, Role};

pub struct Groups {
    /// By node, another of its group or, if it stands for the group, itself.
    parents: Vec<NodeId>,
    /// By the node that stands for a group. Shared with the placer's copies.
    pub wants: Vec<Rc<DeviceName>>,
    /// By the same, the node of lasting state that holds the group where it is.
    anchors: Vec<Option<NodeId>>,
}

impl Target<'_> {
    /// The devices that a node would accept. Soft placement gives up a kind of device that is not there.
    fn wish(&self, node: &Node) -> DeviceName {
        let wants = node.device.clone();
        match self.soft && wants.kind.is_some() && self.first_match(&wants).is_none() {
            true => DeviceName { kind: None, index: None, ..wants },
            false => wants,
        }
    }

    /// The client's device if that matches, or else the first that does. Filters say which a client
    /// takes for its own.
    pub(super) fn first_match(&self, wants: &DeviceName) -> Option<usize> {
        let home = self.filters.and_then(|it| it.home(self.devices)).unwrap_or(self.client);
        [home].into_iter().chain(0..self.devices.len()).find(|&it| self.suits(wants, it))
    }

    /// Whether a node that `wants` this may go to the device or, if it asks for a GPU, the one beside it.
    pub(super) fn suits(&self, wants: &DeviceName, device: usize) -> bool {
        // TensorFlow never filters out the master's own task. Here all clients have one master, so
        // its task comes last, or they would all meet there.
        let is_last_resort = || {
            device == self.client
                && (0..self.devices.len()).all(|other| self.admits(wants, other) != Some(true))
        };
        self.admits(wants, device).is_some_and(|is_admitted| is_admitted || is_last_resort())
    }

    /// Whether the filters pass the device or its GPU, if `wants` matches that.
    fn admits(&self, wants: &DeviceName, device: usize) -> Option<bool> {
        let judge = |name: &DeviceName| wants.matches(name).then(|| self.passes(name));
        match wants.is_gpu() {
            true if self.gpus.get(device) == Some(&true) => judge(&self.devices[device].gpu()),
            true => None,
            false => judge(&self.devices[device]),
        }
    }

    fn passes(&self, device: &DeviceName) -> bool {
        self.filters.is_none_or(|filters| filters.admit(device))
    }

    /// The devices that the filters pass, then their GPUs, and then what is left of the client's.
    pub fn all_devices(&self) -> impl Iterator<Item = DeviceName> {
        let gpus = self.devices.iter().zip(self.gpus).enumerate().filter(|(_, it)| *it.1);
        let gpus = gpus.map(|(index, (cpu, _))| (index, cpu.gpu()));
        let all = self.devices.iter().cloned().enumerate().chain(gpus);
        let (passed, others): (Vec<_>, Vec<_>) = all.partition(|(_, name)| self.passes(name));
        let clients = others.into_iter().filter(|(index, _)| *index == self.client);
        passed.into_iter().chain(clients).map(|(_, name)| name)
    }

    pub(super) fn no_match(&self, node: &Node, wants: &DeviceName) -> tensorlane_base::Error {
        let have = list_first(self.all_devices(), 8);
        if (0..self.devices.len()).any(|device| self.admits(wants, device).is_some()) {
            return error!(
                InvalidArgument,
                "{node} asks for the device {wants}, but the session's device_filters leave only {have}"
            );
        }
        let lacks_task =
            wants.task.is_some() && self.devices.iter().all(|it| it.task != wants.task);
        let advice = if lacks_task { "; each rank is one task, so start more ranks" } else { "" };
        error!(
            InvalidArgument,
            "{node} asks for the device {wants}, but the devices are {have}{advice}"
        )
    }

    /// Fails if no device suits `node`, whatever it is colocated with.
    pub fn check_device(&self, node: &Node) -> Result<()> {
        let wants = self.wish(node);
        self.first_match(&wants).map(drop).ok_or_else(|| self.no_match(node, &wants))
    }
}

impl Groups {
    pub fn new(request: &Request<'_>, order: &[NodeId], target: &Target<'_>) -> Result<Self> {
        let graph = request.graph;
        let nodes = request.graph.nodes();
        let wants = std::iter::repeat_n(Rc::default(), nodes.len()).collect();
        let mut groups =
            Self { parents: (0..nodes.len()).collect(), wants, anchors: vec![None; nodes.len()] };
        for (id, node) in nodes.iter().enumerate() {
            let classes: Vec<&str> = node.attrs.get_or("_class", Vec::new()).context(|| node)?;
            // Freezing a graph leaves behind references to the nodes that it removed.
            for other in classes.iter().filter_map(|class| graph.find(class.strip_prefix("loc:@")?))
            {
                let ours = groups.of(id);
                groups.parents[ours] = groups.of(other);
            }
        }
        groups.gather_wishes(nodes, order, target)?;
        order
            .iter()
            .filter(|&&id| nodes[id].is_lasting())
            .for_each(|&id| groups.anchor(id, &nodes[id], target));
        for &id in order {
            for (index, &input) in nodes[id].inputs.iter().enumerate() {
                if nodes[input.node].role() == Role::Next {
                    groups.tie(id, input.node, nodes)?;
                } else if nodes[id].input_is_state(index) && request.feed_of(input).is_none() {
                    groups.tie(input.node, id, nodes)?;
                }
            }
        }
        Ok(groups)
    }

    /// The node that stands for the group of `node`.
    pub fn of(&mut self, mut node: NodeId) -> NodeId {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }

    /// Members that were pruned count too, so that a node's device is the same in every plan.
    fn gather_wishes(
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
            let own = target.wish(node);
            let wants = &mut self.wants[group];
            match wants.merge(&own) {
                Some(merged) if merged != **wants => *wants = merged.into(),
                None if running[group] && !target.soft => bail!(
                    InvalidArgument,
                    "{node} asks for the device {own}, but is colocated with a node on {wants}"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    /// Lasting state is where an earlier plan put it. Its first place depends on no reader, so
    /// that other sessions find it too.
    fn anchor(&mut self, id: NodeId, node: &Node, target: &Target<'_>) {
        let group = self.of(id);
        let pinned = target.pinned.and_then(|all| all.get(&node.name));
        if let Some(device) = pinned.copied().or_else(|| target.first_match(&self.wants[group])) {
            let cpu = &target.devices[device];
            let wants = &self.wants[group];
            let name =
                if wants.is_gpu() && target.suits(wants, device) { cpu.gpu() } else { cpu.clone() };
            self.wants[group] = name.into();
            self.anchors[group] = Some(id);
        }
    }

    /// Joins two groups. If they disagree, lasting state decides, or else `leader`.
    fn tie(&mut self, leader: NodeId, follower: NodeId, nodes: &[Node]) -> Result<()> {
        let mut kept = self.of(leader);
        let mut joined = self.of(follower);
        match (
            self.wants[kept].merge(&self.wants[joined]),
            self.anchors[kept],
            self.anchors[joined],
        ) {
            (Some(merged), ..) if merged != *self.wants[kept] => self.wants[kept] = merged.into(),
            (None, Some(one), Some(other)) => {
                let [node, one, other] = [follower, one, other].map(|id| &nodes[id]);
                bail!(
                    InvalidArgument,
                    "{node} needs both {one} and {other}, which are on different devices"
                );
            }
            (None, None, Some(_)) => (kept, joined) = (joined, kept),
            _ => {}
        }
        self.anchors[kept] = self.anchors[kept].or(self.anchors[joined]);
        self.parents[joined] = kept;
        Ok(())
    }
}

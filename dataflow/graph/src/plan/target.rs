//! The devices that a graph is to run on, and which of them match a node's requested device.

use foldhash::HashMap;
use tensorlane_base::{Result, error, list_first};
use tensorlane_tensor::DeviceName;

use super::cost_graph::Site;
use super::filters::DeviceFilters;
use crate::Node;

/// How to place nodes that request no particular device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// With their inputs, or else with their consumers.
    #[default]
    Follow,
    /// On the client's device, as in TensorFlow. Nodes that compute nothing still go with their
    /// neighbours.
    Client,
    /// Wherever the step is estimated to be quickest.
    Spread,
}

/// What a graph is to run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    /// The devices' full names.
    pub devices: &'a [DeviceName],
    /// Whether each device's task has a GPU, whose nodes share that device's partition. Missing
    /// entries are false.
    pub gpus: &'a [bool],
    /// Each device's location. Missing entries count as sharing one NUMA node.
    pub sites: &'a [Site],
    /// The index of the device at which feeds enter and fetches leave.
    pub client: usize,
    /// The devices that may have nodes. The client's device also takes the nodes that match none of
    /// them.
    pub filters: Option<&'a DeviceFilters>,
    /// How to place nodes that request no particular device.
    pub policy: Policy,
    /// TensorFlow's `allow_soft_placement`: a node may request a device type that does not exist,
    /// or a device that conflicts with its colocation group.
    pub soft: bool,
    /// The devices that earlier plans gave in [`Plan::pinned`](crate::Plan::pinned).
    pub pinned: Option<&'a HashMap<String, usize>>,
    /// The usual shapes of the feeds, if known. They only improve the cost estimates.
    pub shapes: &'a [Vec<usize>],
}

impl Target<'_> {
    /// A node's requested device. Soft placement drops the device type if no such device exists.
    pub(super) fn requested_device(&self, node: &Node) -> DeviceName {
        let requested = node.device.clone();
        match self.soft && requested.kind.is_some() && self.first_match(&requested).is_none() {
            true => DeviceName { kind: None, index: None, ..requested },
            false => requested,
        }
    }

    /// The client's device if that matches, or else the first that does. With device filters, the
    /// client's device is inferred from them.
    pub(super) fn first_match(&self, requested: &DeviceName) -> Option<usize> {
        let home = self.filters.and_then(|it| it.home(self.devices)).unwrap_or(self.client);
        [home].into_iter().chain(0..self.devices.len()).find(|&it| self.suits(requested, it))
    }

    /// Whether `device` satisfies `requested`. A request for a GPU is matched against the GPU of
    /// the same task.
    pub(super) fn suits(&self, requested: &DeviceName, device: usize) -> bool {
        // TensorFlow never filters out the master's own task. Here all clients share one master, so
        // its task is the last resort, or every client's nodes would land on it.
        let is_last_resort = || {
            device == self.client
                && (0..self.devices.len()).all(|other| self.admits(requested, other) != Some(true))
        };
        self.admits(requested, device).is_some_and(|is_admitted| is_admitted || is_last_resort())
    }

    /// `None` if `requested` matches neither the device nor its GPU. Otherwise, whether the filters
    /// allow the match.
    fn admits(&self, requested: &DeviceName, device: usize) -> Option<bool> {
        let judge = |name: &DeviceName| requested.matches(name).then(|| self.passes(name));
        match requested.is_gpu() {
            true if self.gpus.get(device) == Some(&true) => judge(&self.devices[device].gpu()),
            true => None,
            false => judge(&self.devices[device]),
        }
    }

    fn passes(&self, device: &DeviceName) -> bool {
        self.filters.is_none_or(|filters| filters.admit(device))
    }

    /// The CPUs that the filters allow, then the allowed GPUs, then the client's remaining devices.
    pub fn all_devices(&self) -> impl Iterator<Item = DeviceName> {
        let gpus = self.devices.iter().zip(self.gpus).enumerate().filter(|(_, it)| *it.1);
        let gpus = gpus.map(|(index, (cpu, _))| (index, cpu.gpu()));
        let all = self.devices.iter().cloned().enumerate().chain(gpus);
        let (passed, others): (Vec<_>, Vec<_>) = all.partition(|(_, name)| self.passes(name));
        let clients = others.into_iter().filter(|(index, _)| *index == self.client);
        passed.into_iter().chain(clients).map(|(_, name)| name)
    }

    pub(super) fn no_match(&self, node: &Node, requested: &DeviceName) -> tensorlane_base::Error {
        let have = list_first(self.all_devices(), 8);
        if (0..self.devices.len()).any(|device| self.admits(requested, device).is_some()) {
            return error!(
                InvalidArgument,
                "{node} asks for the device {requested}, but the session's device_filters leave only {have}"
            );
        }
        let lacks_task =
            requested.task.is_some() && self.devices.iter().all(|it| it.task != requested.task);
        let advice = if lacks_task { "; each rank is one task, so start more ranks" } else { "" };
        error!(
            InvalidArgument,
            "{node} asks for the device {requested}, but the devices are {have}{advice}"
        )
    }

    /// Fails if no device suits `node`, whatever it is colocated with.
    pub fn check_device(&self, node: &Node) -> Result<()> {
        let requested = self.requested_device(node);
        self.first_match(&requested).map(drop).ok_or_else(|| self.no_match(node, &requested))
    }
}

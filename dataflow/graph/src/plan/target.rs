//! The devices that a graph is to run on, and which of them match a node's requested device.

use foldhash::HashMap;
use tensorlane_base::{Result, error, list_first};
use tensorlane_tensor::DeviceName;

use super::filters::DeviceFilters;
use super::flow::Site;
use crate::Node;

/// Where nodes go whose device is left open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Beside their inputs, or else their readers.
    #[default]
    Follow,
    /// On the client's device, as in TensorFlow. Those that compute nothing still follow.
    Client,
    /// Wherever the step is estimated to be quickest.
    Spread,
}

/// What a graph is to run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    /// The devices' whole names.
    pub devices: &'a [DeviceName],
    /// Whether each has a GPU beside it, whose nodes are in its partition. Any that are left out have none.
    pub gpus: &'a [bool],
    /// Where each is. Any that are left out count as sharing a NUMA node.
    pub sites: &'a [Site],
    /// The index of the device at which feeds enter and fetches leave.
    pub client: usize,
    /// Which devices may have nodes. The client's also takes those that suit none of them.
    pub filters: Option<&'a DeviceFilters>,
    /// Where nodes go whose device is left open.
    pub policy: Policy,
    /// Whether a node may ask for a kind of device that is not there, or for another device than a
    /// node that it is colocated with.
    pub soft: bool,
    /// The devices that earlier plans gave in [`Plan::pinned`](crate::Plan::pinned).
    pub pinned: Option<&'a HashMap<String, usize>>,
    /// The usual shapes of the feeds, if known. They only sharpen the estimates.
    pub shapes: &'a [Vec<usize>],
}

impl Target<'_> {
    /// The devices that a node would accept. Soft placement gives up a kind of device that is not there.
    pub(super) fn wish(&self, node: &Node) -> DeviceName {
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

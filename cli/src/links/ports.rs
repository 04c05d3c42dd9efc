//! The RDMA ports of this rank's host, and worlds that use only one of them.

use std::net::Ipv6Addr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tensorlane::World;
use tensorlane_base::settings::SOFT_ROCE_DEVICE;
use tensorlane_base::{Result, Settings, Transport, Wait};
use tensorlane_transport::ofi;
use tensorlane_verbs::ibv::{DeviceInfo, Link, Survey, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub device: String,
    /// The port's number and the GID's index. A NIC of libfabric's has neither.
    pub verbs: Option<(u8, u8)>,
    /// Its IP address, if it is RoCE.
    pub address: Option<Ipv6Addr>,
    pub mbit_per_s: Option<u32>,
    pub is_software: bool,
    /// A job would leave it out, as it is so much slower than the host's others.
    pub is_spare: bool,
}

impl Port {
    /// As routes have it, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        match self.verbs {
            Some((number, _)) => format!("{}:{number}", self.device),
            None => self.device.clone(),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ports {
    pub usable: Vec<Port>,
    /// Each other device, and what is wrong with it.
    pub unusable: Vec<(String, String)>,
}

impl Ports {
    /// Those of the whole host that the settings allow, and not only this rank's share.
    pub fn survey(settings: &Settings) -> Self {
        let may_use = |transport| settings.transport.is_none_or(|it| it == transport);
        let mut settings = settings.clone();
        settings.rdma.nearest.clear();
        let mut ports =
            if may_use(Transport::Verbs) { on_verbs(&settings) } else { Self::default() };
        if ports.usable.is_empty() && may_use(Transport::Ofi) {
            let named = &settings.rdma.devices;
            let mut nics = ofi::nics();
            nics.retain(|it| named.is_empty() || named.contains(it));
            nics.sort();
            ports.usable.extend(nics.into_iter().map(|device| Port { device, ..Port::default() }));
        }
        ports
    }
}

fn on_verbs(settings: &Settings) -> Ports {
    let mut ports = Ports::default();
    let mut spares = settings.clone();
    spares.rdma.devices.clear();
    for (device, verdict) in Survey::take(settings).devices {
        match &verdict {
            Verdict::Used(_) => ports.usable.extend(port_of(&device, &verdict, settings)),
            Verdict::Spare(_) if settings.rdma.devices.is_empty() => {
                spares.rdma.devices.push(device.name);
            }
            Verdict::Spare(_) => {}
            Verdict::Unusable(problem) => ports.unusable.push((device.name, problem.what.clone())),
        }
    }
    // A port that has trained at a lower speed is a spare, and is just what we are looking for.
    if !spares.rdma.devices.is_empty() {
        let devices = Survey::take(&spares).devices;
        let named =
            devices.iter().filter_map(|(device, verdict)| port_of(device, verdict, settings));
        ports.usable.extend(named.map(|port| Port { is_spare: true, ..port }));
    }
    ports.usable.sort_by(|a, b| a.device.cmp(&b.device));
    ports
}

fn port_of(device: &DeviceInfo, verdict: &Verdict, settings: &Settings) -> Option<Port> {
    let Verdict::Used(choice) = verdict else { return None };
    let port = device.ports.iter().find(|it| it.number == choice.port)?;
    // Only the kernel's software devices have a parent interface.
    let has_parent = Path::new("/sys/class/infiniband").join(&device.name).join("parent").exists();
    Some(Port {
        device: device.name.clone(),
        verbs: Some((choice.port, choice.gid.index)),
        address: (port.link == Link::Ethernet).then_some(choice.gid.address),
        mbit_per_s: Some(port.mbit_per_s).filter(|&it| it > 0),
        is_software: has_parent || settings.given.contains(SOFT_ROCE_DEVICE),
        is_spare: false,
    })
}

/// A duplicate of `world` in which this rank uses only `port`. Every rank must call it, and one that
/// will make no transfers gives no port.
pub fn world_on(world: &World, port: Option<&Port>) -> Result<World> {
    let mut settings = world.endpoint().settings().clone();
    settings.rdma.devices = Vec::from_iter(port.map(|it| it.device.clone()));
    settings.transport = Some(match port {
        Some(Port { verbs: Some(_), .. }) => Transport::Verbs,
        Some(_) => Transport::Ofi,
        None => Transport::Tcp,
    });
    world.endpoint().duplicate_with(settings, Wait::FOREVER).map(World::of_endpoint)
}

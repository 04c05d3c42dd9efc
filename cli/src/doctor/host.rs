//! Checks the local host's transports, RDMA devices and limits.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Error, Settings, Transport};
use tensorlane_transport::{Shm, ofi};
use tensorlane_verbs::ibv::{self, PortInfo, Problem, Survey, Verdict};

#[derive(Serialize, Deserialize)]
pub struct Host {
    pub host: String,
    /// In bytes.
    pub locked_memory_limit: Option<usize>,
    pub transports: Vec<TransportState>,
    pub devices: Vec<Device>,
    /// Lines that describe what libfabric would use.
    pub fabric: Vec<String>,
    pub gpu: Option<String>,
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
pub struct TransportState {
    pub name: String,
    pub usable: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// The port and the GID's index, if it is used.
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    /// How it is used, or why it is not.
    pub note: String,
    pub ports: Vec<PortInfo>,
}

impl Host {
    pub fn examine(settings: &Settings) -> Self {
        let Survey { devices, obstacle, .. } = Survey::take(settings);
        let locked_memory_limit = ibv::locked_memory_limit();
        let mut problems = Vec::new();
        if let (None, Some(limit)) = (&obstacle, locked_memory_limit)
            && settings.arena_limit.is_none_or(|arena| arena > limit)
        {
            let what = format_args!("verbs can register only {} of memory", show_bytes(limit));
            problems.push(Problem::new(what, ibv::MEMLOCK_REMEDY));
        }
        let describe = |(device, verdict): (ibv::DeviceInfo, Verdict)| {
            let note = match &verdict {
                Verdict::Used(it) => format!("port {}, GID {}", it.port, it.gid),
                Verdict::Spare(why) => why.clone(),
                Verdict::Unusable(Problem { what, remedy }) => {
                    let problem = Problem::new(format_args!("{}: {what}", device.name), remedy);
                    problems.extend(obstacle.is_none().then_some(problem));
                    what.clone()
                }
            };
            let used = if let Verdict::Used(it) = verdict { Some(it) } else { None };
            let (port, gid_index) = used.map(|it| (it.port, it.gid.index)).unzip();
            Device { name: device.name, port, gid_index, note, ports: device.ports }
        };
        let devices = devices.into_iter().map(describe).collect();
        let sockets = |error| Problem::new(error, "let the job make sockets and descriptors");
        let local = (Ipv4Addr::LOCALHOST, 0);
        let remedy = "put the site's libfabric.so.1 on the library path, and check `fi_info`";
        let fabric = ofi::survey(settings).map_err(|error| Problem::new(error, remedy));
        // A host has verbs' NICs or libfabric's, and is not at fault for lacking the other kind.
        let is_on_ofi = settings.transport == Some(Transport::Ofi)
            || (settings.transport.is_none() && !ofi::nics().is_empty());
        let unwanted = if is_on_ofi { Transport::Verbs } else { Transport::Ofi };
        let states = [
            (Transport::Shm, Shm::new(0, 1).err().map(sockets)),
            (Transport::Verbs, obstacle),
            (Transport::Ofi, fabric.clone().err()),
            (Transport::Tcp, TcpListener::bind(local).err().map(Error::from).map(sockets)),
            (Transport::SoftRoce, UdpSocket::bind(local).err().map(Error::from).map(sockets)),
        ];
        let state = |(transport, obstacle): (Transport, Option<Problem>)| {
            let usable = obstacle.is_none();
            problems.extend(obstacle.filter(|_| transport != unwanted).map(
                |Problem { what, remedy }| {
                    Problem::new(format_args!("{transport} cannot be used: {what}"), remedy)
                },
            ));
            TransportState { name: transport.to_string(), usable }
        };
        let transports = states.into_iter().map(state).collect();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let fabric = fabric.unwrap_or_default();
        Self { host, locked_memory_limit, transports, devices, fabric, gpu: None, problems }
    }
}

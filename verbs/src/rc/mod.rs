//! The provider for RDMA's reliable connections: one protocol over any kind of [`Device`].
//!
//! A message is a SEND, and a read is as many READs as the devices need. Destroying a queue pair is
//! the fence in both directions. An idle queue pair does not notice that its peer has gone, so the
//! caller must say so.

pub mod address;
#[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
mod checked;
mod connection;
pub mod device;
#[cfg(any(test, feature = "fuzz"))]
mod double;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod messages;
mod rail;
mod reads;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Context, Rank, Result, Transport, error};
use tensorlane_os::Watcher;
use tensorlane_soft_roce::kernel_has_rdma_device;

use self::connection::Connection;
use self::device::{Device, RemoteKey};
use self::messages::{Control, Kind, Window};
use crate::{Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Region};
use tensorlane_transport::{Capabilities, ended, not_registered};

/// Open devices, at least one, and for each that was left out a line that says why.
pub type Opened = (Vec<Box<dyn Device>>, Vec<String>);

/// A provider of reliable connections. It opens its devices when it first needs them, so that a
/// job on one host never pays for that.
pub struct Reliable {
    transport: Transport,
    opener: Box<dyn FnMut() -> Result<Opened> + Send>,
    left_out: Vec<String>,
    wake: Watcher,
    control: Watcher,
    connections: HashMap<Rank, Box<Connection>>,
    hardware: Hardware,
    turn: usize,
}

/// What the connections share.
pub struct Hardware {
    rank: Rank,
    max_read: usize,
    devices: Vec<Box<dyn Device>>,
    regions: HashMap<u64, Registered>,
    /// The region that probes read and land in.
    doormat: u64,
    closing: bool,
    events: VecDeque<Event>,
    counters: Counters,
}

struct Registered {
    is_on_device: bool,
    len: usize,
    /// By device.
    keys: Vec<RemoteKey>,
}

/// Work requests posted.
#[derive(Default)]
struct Counters {
    sends: u64,
    credit_sends: u64,
    reads: u64,
}

impl Reliable {
    pub(crate) fn new(
        transport: Transport,
        rank: Rank,
        max_read: usize,
        opener: impl FnMut() -> Result<Opened> + Send + 'static,
    ) -> Result<Self> {
        Ok(Self {
            transport,
            opener: Box::new(opener),
            left_out: Vec::new(),
            wake: Watcher::new()?,
            control: Watcher::new()?,
            connections: HashMap::default(),
            hardware: Hardware {
                rank,
                max_read,
                devices: Vec::new(),
                regions: HashMap::default(),
                doormat: 0,
                closing: false,
                events: VecDeque::new(),
                counters: Counters::default(),
            },
            turn: 0,
        })
    }

    fn start(&mut self) -> Result<()> {
        if !self.hardware.devices.is_empty() {
            return Ok(());
        }
        let (devices, left_out) = (self.opener)()?;
        #[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
        let devices = checked::wrap(devices);
        for device in &devices {
            device.wake_fds().into_iter().try_for_each(|fd| self.wake.watch(fd))?;
            device.control_fd().into_iter().try_for_each(|fd| self.control.watch(fd))?;
        }
        let doormat = Arc::new(Region::private(2 * reads::PROBE)?);
        self.hardware.devices = devices;
        self.hardware.doormat = doormat.id();
        self.left_out = left_out;
        self.register(&doormat).inspect_err(|_| self.hardware.devices.clear())
    }

    /// Applies `action` to the connection to `peer`, and ends that if it fails.
    #[inline]
    fn with<T: Default>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Connection, &mut Hardware) -> Result<T>,
    ) -> T {
        let Some(connection) = self.connections.get_mut(&peer) else { return T::default() };
        let outcome = action(connection, &mut self.hardware).unwrap_or_else(|error| {
            connection.end(&mut self.hardware, Some(error));
            T::default()
        });
        if connection.conclude(&mut self.hardware) {
            self.connections.remove(&peer);
        }
        outcome
    }

    fn peers(&self) -> Vec<Rank> {
        self.connections.keys().copied().collect()
    }
}

impl Provider for Reliable {
    fn transport(&self) -> Transport {
        self.transport
    }

    fn capabilities(&self) -> Capabilities {
        let is_software = self.transport == Transport::SoftRoce;
        Capabilities {
            reaches_gpu: !is_software,
            polls_by_system_call: is_software,
            ..Capabilities::NIC
        }
    }

    fn has_rdma_device(&self) -> bool {
        self.transport == Transport::Verbs
            && (!self.hardware.devices.is_empty() || kernel_has_rdma_device())
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        self.start()?;
        let (connection, address) = Connection::open(&mut self.hardware, peer, proofs)?;
        self.connections.insert(peer, Box::new(connection));
        Ok(address)
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        let connection = self.connections.get_mut(&peer).ok_or_else(ended)?;
        connection.connect(&mut self.hardware, address)
    }

    fn greet(&mut self, peer: Rank) {
        self.with(peer, Connection::greet);
    }

    fn describe(&self, peer: Rank) -> Vec<String> {
        let rails = self.connections.get(&peer).map(|it| it.describe(&self.hardware));
        rails.into_iter().flatten().chain(self.left_out.iter().cloned()).collect()
    }

    fn troubles(&self, peer: Rank) -> Option<Vec<String>> {
        self.connections.get(&peer).map_or(Some(Vec::new()), |connection| connection.troubles())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.with(peer, |connection, hardware| {
            connection.end(hardware, None);
            Ok(())
        });
    }

    fn hang_up(&mut self, peer: Rank) {
        self.with::<()>(peer, |_, _| Err(error!(Unavailable, "it has gone")));
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.start()?;
        let devices = &mut self.hardware.devices;
        let mut keys = Vec::new();
        let registered = devices.iter_mut().try_for_each(|device| {
            keys.push(device.register(region).context(|| device.port().name.clone())?);
            Ok(())
        });
        if registered.is_ok() {
            let len = region.extent().1;
            let is_on_device = region.device().is_some();
            self.hardware.regions.insert(region.id(), Registered { len, keys, is_on_device });
        } else {
            devices[..keys.len()].iter_mut().for_each(|device| device.deregister(region.id()));
        }
        registered
    }

    fn deregister(&mut self, region: u64) {
        if self.hardware.regions.remove(&region).is_none() {
            return;
        }
        self.hardware.devices.iter_mut().for_each(|device| device.deregister(region));
        for peer in self.peers() {
            self.with(peer, |connection, hardware| {
                connection.retired.extend(connection.exposed.take(&region));
                connection.advance(hardware)
            });
        }
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        self.hardware.regions.get(&region).ok_or_else(|| not_registered(region))?;
        Ok(self.with(peer, |connection, hardware| {
            let Registered { len, keys, .. } = &hardware.regions[&region];
            let keys = connection.rails.iter().map(|rail| keys[rail.device]).collect();
            let control = Control::Expose(region, Window { len: *len, keys });
            let sent = connection.send_control(hardware, &control)?;
            connection.exposed.extend(sent.then_some(region));
            Ok(sent)
        }))
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        self.with(peer, |connection, hardware| connection.send(hardware, Kind::Message, message))
    }

    fn begin_close(&mut self) {
        self.hardware.closing = true;
        self.peers().into_iter().for_each(|peer| self.with(peer, Connection::advance));
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        self.connections.get(&peer).is_none_or(|connection| connection.is_flushed())
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        match self.connections.get_mut(&peer) {
            None => self.hardware.complete(read, Err(ended())),
            Some(connection) if !connection.has_room_to_read() => return Err(read),
            Some(connection) => {
                connection.queue_read(&mut self.hardware, read);
                self.with(peer, Connection::advance);
            }
        }
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        if let Some(event) = self.hardware.events.pop_front() {
            return Some(event);
        }
        let count = self.hardware.devices.len();
        let (peer, completion) = (0..count).find_map(|_| {
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            self.hardware.devices[self.turn].poll(message)
        })?;
        let len = if let device::Completion::Message { len, .. } = completion { len } else { 0 };
        let device = self.turn;
        let mut delivered = false;
        self.with(peer, |connection, hardware| {
            delivered = connection.handle(hardware, device, completion, message)?;
            connection.advance(hardware)
        });
        let message = delivered.then_some(Event::Message { peer, len });
        message.or_else(|| self.hardware.events.pop_front()).or(Some(Event::Busy))
    }

    fn arm(&mut self) {
        self.hardware.devices.iter_mut().for_each(|device| device.arm());
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.wake.fd())
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.control.fd())
    }

    fn handle_control(&mut self) {
        self.hardware.devices.iter_mut().for_each(|device| device.handle_control());
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { sends, credit_sends, reads } = self.hardware.counters;
        let own = [("sends", sends), ("credit_sends", credit_sends), ("reads", reads)];
        own.into_iter().chain(self.hardware.devices.iter().flat_map(|it| it.counters())).collect()
    }
}

impl Drop for Reliable {
    /// No destination may be freed before the queue pair that writes to it.
    fn drop(&mut self) {
        for connection in self.connections.values_mut() {
            connection.end(&mut self.hardware, None);
            connection.fail_reads(&mut self.hardware, &ended());
        }
    }
}

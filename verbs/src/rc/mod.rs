//! The provider for RDMA's reliable connections: one protocol over any kind of [`Device`].
//!
//! A message is a SEND, and a read is as many READs as the devices need. Destroying a queue pair
//! revokes access in both directions. An idle queue pair does not notice that its peer has gone, so
//! the caller must call `hang_up`.

mod address;
#[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
mod checked;
mod connection;
mod credits;
pub mod device;
#[cfg(feature = "fuzz")]
pub mod fuzz;
#[cfg(any(test, feature = "fuzz"))]
mod mock;
pub mod path;
mod rail;
mod reads;
mod regions;
mod shared;
#[cfg(test)]
mod tests;

use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Rank, Result, Transport, error};
use tensorlane_os::Watcher;
use tensorlane_soft_roce::kernel_has_rdma_device;
use tensorlane_transport::{
    Capabilities, Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Region, Registrar,
    ended, not_registered,
};

use self::connection::Connection;
use self::credits::Kind;
use self::device::{Completion, Device};
use self::shared::{Counters, Devices, Shared};

/// What a provider's builder knows of its devices before they are open.
#[derive(Clone, Copy)]
pub struct Profile {
    pub transport: Transport,
    pub capabilities: Capabilities,
    /// They are the host's RDMA devices, which are slow to open.
    pub is_hardware: bool,
}

/// The outcome of opening a provider's devices.
#[derive(Default)]
pub struct Opened {
    /// At least one.
    pub devices: Vec<Box<dyn Device>>,
    /// For each device that cannot be used, a line that says why.
    pub left_out: Vec<String>,
    pub registrar: Option<Arc<dyn Registrar>>,
}

/// A provider of reliable connections. It opens its devices in `open_devices` or when it first
/// needs them, so that a job on one host never pays for that.
pub struct Reliable {
    profile: Profile,
    opener: Box<dyn FnMut() -> Result<Opened> + Send>,
    left_out: Vec<String>,
    registrar: Option<Arc<dyn Registrar>>,
    wake: Watcher,
    control: Watcher,
    connections: HashMap<Rank, Box<Connection>>,
    shared: Shared,
    /// The device that was polled last.
    turn: usize,
}

impl Reliable {
    pub(crate) fn new(
        profile: Profile,
        rank: Rank,
        max_read: usize,
        opener: impl FnMut() -> Result<Opened> + Send + 'static,
    ) -> Result<Self> {
        Ok(Self {
            profile,
            opener: Box::new(opener),
            left_out: Vec::new(),
            registrar: None,
            wake: Watcher::new()?,
            control: Watcher::new()?,
            connections: HashMap::default(),
            shared: Shared::new(rank, max_read),
            turn: 0,
        })
    }

    /// Opens the devices, unless they are open.
    fn start(&mut self) -> Result<()> {
        if !self.shared.devices.all().is_empty() {
            return Ok(());
        }
        let Opened { devices, left_out, registrar } = (self.opener)()?;
        #[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
        let devices = checked::wrap(devices);
        for device in &devices {
            device.wake_fds().into_iter().try_for_each(|fd| self.wake.watch(fd))?;
            device.control_fd().into_iter().try_for_each(|fd| self.control.watch(fd))?;
        }
        self.shared.devices = Devices::new(devices)?;
        self.left_out = left_out;
        self.registrar = registrar;
        Ok(())
    }

    /// Applies `action` to the connection to `peer`, and ends the connection if that fails.
    #[inline]
    fn with<T: Default>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Connection, &mut Shared) -> Result<T>,
    ) -> T {
        let Some(connection) = self.connections.get_mut(&peer) else { return T::default() };
        let outcome = action(connection, &mut self.shared).unwrap_or_else(|error| {
            connection.end(&mut self.shared, Some(error));
            T::default()
        });
        if connection.try_finish(&mut self.shared) {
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
        self.profile.transport
    }

    fn capabilities(&self) -> Capabilities {
        self.profile.capabilities
    }

    fn open_devices(&mut self) {
        if self.profile.is_hardware {
            // The next call that needs a device tries again, and reports the error.
            let _ = self.start();
        }
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.registrar.clone()
    }

    fn has_rdma_device(&self) -> bool {
        self.profile.is_hardware
            && (!self.shared.devices.all().is_empty() || kernel_has_rdma_device())
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        self.start()?;
        let (connection, address) = Connection::open(&mut self.shared, peer, proofs)?;
        self.connections.insert(peer, Box::new(connection));
        Ok(address)
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        let connection = self.connections.get_mut(&peer).ok_or_else(ended)?;
        connection.connect(&mut self.shared, address)
    }

    fn greet(&mut self, peer: Rank) {
        self.with(peer, Connection::probe_rails);
    }

    fn describe(&self, peer: Rank) -> Vec<String> {
        let rails = self.connections.get(&peer).map(|it| it.describe(&self.shared));
        rails.into_iter().flatten().chain(self.left_out.iter().cloned()).collect()
    }

    fn troubles(&self, peer: Rank) -> Option<Vec<String>> {
        self.connections
            .get(&peer)
            .map_or(Some(Vec::new()), |connection| connection.rail_failures())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.with(peer, |connection, shared| {
            connection.end(shared, None);
            Ok(())
        });
    }

    fn hang_up(&mut self, peer: Rank) {
        self.with::<()>(peer, |_, _| Err(error!(Unavailable, "it has gone")));
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.start()?;
        self.shared.devices.register(region)
    }

    fn deregister(&mut self, region: u64) {
        if self.shared.devices.deregister(region) {
            for peer in self.peers() {
                self.with(peer, |connection, shared| connection.retire(shared, region));
            }
        }
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        self.shared.devices.region(region).ok_or_else(|| not_registered(region))?;
        Ok(self.with(peer, |connection, shared| connection.expose(shared, region)))
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        self.with(peer, |connection, shared| connection.send(shared, Kind::Message, message))
    }

    fn begin_close(&mut self) {
        self.shared.closing = true;
        self.peers().into_iter().for_each(|peer| self.with(peer, Connection::advance));
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        self.connections.get(&peer).is_none_or(|connection| connection.is_flushed())
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        match self.connections.get_mut(&peer) {
            None => self.shared.complete(read, Err(ended())),
            Some(connection) if !connection.has_room_to_read() => return Err(read),
            Some(connection) => {
                connection.queue_read(&mut self.shared, read);
                self.with(peer, Connection::advance);
            }
        }
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        if let Some(event) = self.shared.events.pop_front() {
            return Some(event);
        }
        let count = self.shared.devices.all().len();
        let (peer, completion) = (0..count).find_map(|_| {
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            self.shared.devices.get(self.turn).poll(message)
        })?;
        let len = if let Completion::Message { len, .. } = completion { len } else { 0 };
        let device = self.turn;
        let mut delivered = false;
        self.with(peer, |connection, shared| {
            delivered = connection.handle(shared, device, completion, message)?;
            connection.advance(shared)
        });
        let message = delivered.then_some(Event::Message { peer, len });
        message.or_else(|| self.shared.events.pop_front()).or(Some(Event::Busy))
    }

    fn arm(&mut self) {
        self.shared.devices.all_mut().for_each(|device| device.arm());
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.wake.fd())
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.control.fd())
    }

    fn handle_control(&mut self) {
        self.shared.devices.all_mut().for_each(|device| device.handle_control());
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { sends, credit_sends, reads } = self.shared.counters;
        let own = [("sends", sends), ("credit_sends", credit_sends), ("reads", reads)];
        own.into_iter()
            .chain(self.shared.devices.all().iter().flat_map(|it| it.counters()))
            .collect()
    }
}

impl Drop for Reliable {
    /// Destroys the queue pairs before any destination that they write to is freed.
    fn drop(&mut self) {
        for connection in self.connections.values_mut() {
            connection.abort(&mut self.shared);
        }
    }
}

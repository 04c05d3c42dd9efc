//! The provider for RDMA's reliable connections: one protocol over any kind of [`Device`].
//!
//! A message is a SEND, and a read is as many READs as the devices need. Destroying a queue pair
//! revokes access in both directions. An idle queue pair does not notice that its peer has gone, so
//! the caller must call `hang_up`.

mod address;
mod channel;
#[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
mod checked;
mod connection;
pub mod device;
mod devices;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod lane;
mod pairing;
pub mod path;
mod plan;
mod rail;
mod rails;
mod reads;
mod regions;
mod shared;
#[cfg(any(test, feature = "fuzz"))]
mod simulator;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tensorlane_base::{Rank, Result, Settings, Transport, error};
use tensorlane_os::{Bell, Timer, Watcher};
use tensorlane_soft_roce::kernel_has_rdma_device;
use tensorlane_transport::{
    Capabilities, Event, MAX_MESSAGE, MessageBuffer, Payload, Proofs, Provider, Read, Region,
    Registrar, ended, not_registered,
};

use self::channel::Kind;
use self::connection::{Connection, Ending};
use self::device::{Completion, Device, MAX_FRAME};
use self::devices::Devices;
use self::shared::{Owner, Shared};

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
    /// At least one of them is near.
    pub devices: Vec<Box<dyn Device>>,
    /// For each device that cannot be used, a line that says why.
    pub left_out: Vec<String>,
}

/// A provider of reliable connections. It opens its devices in `open_devices` or when it first
/// needs them, so that a job on one host never pays for that.
pub struct Reliable {
    profile: Profile,
    opener: Box<dyn FnMut() -> Result<Opened> + Send>,
    left_out: Vec<String>,
    wake: Watcher,
    control: Watcher,
    /// There is none until it has started.
    timer: Option<Timer>,
    /// When the timer expires, and the tick that has then passed.
    tick: Option<(Instant, Duration)>,
    connections: HashMap<Rank, Box<Connection>>,
    shared: Shared,
    /// Which of the active devices was polled last.
    turn: usize,
    /// The device that has the message which the last poll gave, and that message's length.
    last_message: Option<(usize, usize)>,
}

impl Reliable {
    pub(crate) fn new(
        mut profile: Profile,
        rank: Rank,
        settings: &Settings,
        opener: impl FnMut() -> Result<Opened> + Send + 'static,
    ) -> Result<Self> {
        profile.capabilities.eager_limit = profile.capabilities.eager_limit.min(settings.max_read);
        Ok(Self {
            profile,
            opener: Box::new(opener),
            left_out: Vec::new(),
            wake: Watcher::new()?,
            control: Watcher::new()?,
            timer: None,
            tick: None,
            connections: HashMap::default(),
            shared: Shared::new(rank, settings),
            turn: 0,
            last_message: None,
        })
    }

    /// Opens the devices, unless they are open.
    fn start(&mut self) -> Result<()> {
        if !self.shared.devices.all().is_empty() {
            return Ok(());
        }
        let Opened { devices, left_out } = (self.opener)()?;
        #[cfg(any(test, all(feature = "check-usage", debug_assertions)))]
        let devices = checked::wrap(devices);
        for device in &devices {
            device.wake_fds().into_iter().try_for_each(|fd| self.wake.watch(fd))?;
            device.control_fd().into_iter().try_for_each(|fd| self.control.watch(fd))?;
        }
        self.control.watch(self.timer.insert(Timer::new()?).as_raw_fd())?;
        self.control.watch(self.shared.bell.insert(Arc::new(Bell::new()?)).as_raw_fd())?;
        self.shared.devices = Devices::new(devices)?;
        self.left_out = left_out;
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
            connection.end(&mut self.shared, Ending::Failed(error));
            T::default()
        });
        if connection.is_finished() {
            self.finish(peer);
        }
        outcome
    }

    #[cold]
    fn finish(&mut self, peer: Rank) {
        self.connections.remove(&peer).into_iter().for_each(|it| it.finish(&mut self.shared));
    }

    /// As `with`, for what may change a connection's rails.
    #[cold]
    fn change(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Connection, &mut Shared) -> Result<()>,
    ) {
        self.review(peer, action);
        self.collect_outcomes();
    }

    /// Goes on with each rail whose step has ended.
    fn collect_outcomes(&mut self) {
        while let Some((id, result)) = self.shared.next_outcome() {
            let Owner { peer, rail, .. } = self.shared.owners[id];
            self.review(peer, |connection, shared| {
                if connection.rails.is_present(rail, id) {
                    connection.rails.handle_progress(shared, rail, result);
                }
                Ok(())
            });
        }
    }

    fn review(
        &mut self,
        peer: Rank,
        action: impl FnOnce(&mut Connection, &mut Shared) -> Result<()>,
    ) {
        let tick = self.with(peer, |connection, shared| {
            if !connection.is_ending() {
                action(connection, shared)?;
            }
            connection.review(shared).map(|()| connection.tick(shared))
        });
        if let Some(tick) = tick.filter(|&tick| self.tick.is_none_or(|(_, set)| tick < set)) {
            self.tick = Some((Instant::now() + tick, tick));
            self.timer.iter().for_each(|timer| timer.set(tick));
        }
    }

    /// Tells the connections that wait for it that `tick` has passed. Counting those, and not reading
    /// a clock, lets a job that is stopped as a whole survive.
    fn handle_tick(&mut self, tick: Duration) {
        let waiting = self.connections.iter().filter(|it| it.1.tick(&self.shared).is_some());
        for peer in Vec::from_iter(waiting.map(|it| *it.0)) {
            self.change(peer, |connection, _| {
                connection.rails.handle_tick(tick);
                Ok(())
            });
        }
    }

    fn end(&mut self, peer: Rank, ending: Ending) {
        self.with(peer, |connection, shared| {
            connection.end(shared, ending);
            Ok(())
        });
    }

    fn peers(&self) -> Vec<Rank> {
        self.connections.keys().copied().collect()
    }

    #[cold]
    fn handle_rare(&mut self, device: usize, completion: Completion) {
        match completion {
            Completion::Failed { rail: id, error, is_fatal } => {
                let Owner { peer, rail, .. } = self.shared.owners[id];
                self.change(peer, |connection, shared| {
                    match connection.rails.is_present(rail, id) {
                        true if is_fatal => {
                            let name = connection.rails.all[rail].name(shared);
                            Err(error.context(format_args!("from {name}")))
                        }
                        true => connection.fail_rail(shared, rail, error),
                        false => Ok(()),
                    }
                });
            }
            Completion::Destroyed(id) => {
                let Owner { peer, .. } = self.shared.owners.remove(id);
                self.with(peer, |connection, shared| {
                    connection.handle_destroyed(shared, id);
                    Ok(())
                });
                self.change(peer, |_, _| Ok(()));
            }
            Completion::PortDown => {
                for peer in self.peers() {
                    self.change(peer, |connection, shared| {
                        connection.rails.handle_port_down(shared, device);
                        Ok(())
                    });
                }
            }
            Completion::Message { .. } | Completion::Done { .. } | Completion::Busy => {}
        }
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
        self.shared.devices.registrar()
    }

    fn has_rdma_device(&self) -> bool {
        self.profile.is_hardware
            && (!self.shared.devices.all().is_empty() || kernel_has_rdma_device())
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        self.start()?;
        self.connections.insert(peer, Box::new(Connection::new(peer, proofs)));
        Ok(pairing::local_address(&self.shared, &proofs).emit())
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        self.connections.get_mut(&peer).ok_or_else(ended)?.connect(&self.shared, address)?;
        self.change(peer, |_, _| Ok(()));
        Ok(())
    }

    fn handle_signal(&mut self, peer: Rank, bytes: &[u8]) {
        self.change(peer, |connection, shared| connection.rails.handle_signal(shared, bytes));
    }

    fn why_not_gpu(&self, peer: Rank) -> Option<String> {
        self.connections.get(&peer)?.why_not_gpu(&self.shared)
    }

    fn nics(&self, peer: Rank) -> Vec<String> {
        let connection = self.connections.get(&peer).filter(|_| self.profile.is_hardware);
        let working = connection.iter().flat_map(|it| &it.rails.all).filter(|it| it.is_working());
        working.map(|rail| self.shared.devices.name(rail.device).into()).collect()
    }

    fn describe(&self, peer: Rank) -> Vec<String> {
        let rails = self.connections.get(&peer).map(|it| it.rails.describe(&self.shared));
        rails.into_iter().flatten().chain(self.left_out.iter().cloned()).collect()
    }

    fn troubles(&self, peer: Rank) -> Option<Vec<String>> {
        self.connections.get(&peer).map_or(Some(Vec::new()), |it| it.rails.troubles())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.end(peer, Ending::Disconnected);
    }

    fn cut(&mut self, peer: Rank) {
        self.end(peer, Ending::Broken(error!(Unavailable, "it was cut")));
    }

    fn hang_up(&mut self, peer: Rank) {
        self.end(peer, Ending::Failed(error!(Unavailable, "it has gone")));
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
        self.with(peer, |it, shared| it.send(shared, Kind::Message, message, Payload::default()))
    }

    fn send_with_payload(&mut self, peer: Rank, message: &[u8], payload: Payload<'_>) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        let room = self.profile.capabilities.eager_limit.min(MAX_FRAME - message.len());
        let payload = if payload.bytes.len() <= room { payload } else { Payload::default() };
        self.with(peer, |connection, shared| {
            connection.send(shared, Kind::Message, message, payload)
        })
    }

    fn eager_payload(&self) -> &[u8] {
        let payload =
            |(device, len): (usize, usize)| &self.shared.devices.all()[device].received()[len..];
        self.last_message.map_or(&[], payload)
    }

    fn begin_close(&mut self) {
        self.shared.closing = true;
        self.peers().into_iter().for_each(|peer| self.with(peer, Connection::advance));
    }

    fn is_flushed(&self, peer: Rank) -> bool {
        self.connections.get(&peer).is_some_and(|connection| connection.is_flushed())
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        let mut refused = Some(read);
        self.with(peer, |connection, shared| {
            let read = refused.take_if(|_| connection.has_room_to_read());
            read.map_or(Ok(()), |read| connection.read(shared, read))
        });
        refused.map_or(Ok(()), Err)
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        self.last_message = None;
        if let Some(event) = self.shared.events.pop_front() {
            return Some(event);
        }
        let count = self.shared.devices.active().len();
        let (device, completion) = (0..count).find_map(|_| {
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            let device = self.shared.devices.active()[self.turn];
            Some((device, self.shared.devices.get(device).poll()?))
        })?;
        match completion {
            Completion::Message { rail: id, immediate } => {
                let Owner { peer, rail, .. } = self.shared.owners[id];
                let mut arrived = None;
                self.with(peer, |connection, shared| {
                    arrived =
                        connection.handle_frame(shared, device, (rail, id), immediate, message)?;
                    connection.advance(shared)
                });
                if let Some(len) = arrived {
                    self.last_message = Some((device, len));
                    return Some(Event::Message { peer, len });
                }
            }
            Completion::Done { rail: id, lane, id: wr_id } => {
                let Owner { peer, rail, .. } = self.shared.owners[id];
                let has_passed = self.with(peer, |connection, shared| {
                    let has_passed = connection.handle_done(shared, (rail, id), lane, wr_id);
                    connection.advance(shared).map(|()| has_passed)
                });
                if has_passed {
                    self.change(peer, |_, _| Ok(()));
                }
            }
            rare => self.handle_rare(device, rare),
        }
        self.shared.events.pop_front().or(Some(Event::Busy))
    }

    fn arm(&mut self) {
        for turn in 0..self.shared.devices.active().len() {
            let device = self.shared.devices.active()[turn];
            self.shared.devices.get(device).arm();
        }
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.wake.fd())
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.control.fd())
    }

    fn handle_control(&mut self) {
        self.shared.devices.all_mut().for_each(|device| device.handle_control());
        self.collect_outcomes();
        if let Some((_, tick)) = self.tick.take_if(|(due, _)| *due <= Instant::now()) {
            self.handle_tick(tick);
        }
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let of_devices = self.shared.devices.all().iter().flat_map(|it| it.counters());
        self.shared.counters.named().into_iter().chain(of_devices).collect()
    }
}

impl Drop for Reliable {
    /// Destroys the queue pairs before any destination that they write to is freed.
    fn drop(&mut self) {
        for (_, mut connection) in self.connections.drain() {
            connection.end(&mut self.shared, Ending::Disconnected);
            connection.finish(&mut self.shared);
        }
    }
}

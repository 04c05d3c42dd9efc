//! An established connection to one peer: its rings, its doorbell, and its regions as mapped here.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tensorlane_base::{Context, Error, ErrorKind, Result, bail, error};
use tensorlane_os::limits::out_of_descriptors;
use tensorlane_os::{Bell, Mapping, Private, SharedMemory};

use super::ring::{self, Rings, Wake};
use super::socket::{Packet, Received, Socket};
use super::window::{Window, Words};
use crate::{Line, MessageBuffer, Region};

/// 64 KiB each way: a thousand small messages, or fifty of 1 KiB.
const RING_LINES: usize = 1024;
const RING_WORDS: usize = ring::words(RING_LINES);

const CANNOT_MAP: &str = "this rank cannot map the sender's memory";

/// Stands for our access to the peer's memory. An owner cannot revoke a mapping, so the reader
/// gives it up: when its link and every view have been dropped, this shuts down its half of the
/// socket. If the reader dies, the kernel does the same.
struct AccessGuard(Arc<Socket>);

impl Drop for AccessGuard {
    fn drop(&mut self) {
        self.0.shut_down();
    }
}

pub struct Link {
    rings: Rings<Words<RING_WORDS>, RING_LINES>,
    bell: Bell,
    access: Arc<AccessGuard>,
    /// Sorted by region id. An arena has few regions.
    windows: Vec<(u64, Arc<Window>)>,
    /// Regions that a limit of this process kept from being mapped. Each use tries again.
    unmapped: HashMap<u64, Private<OwnedFd>>,
    /// The next packet in the socket passes a region, and this process has no free descriptor for
    /// it. Each use tries again.
    is_stalled: bool,
    exposed: HashSet<u64>,
    /// Deregistered regions that the peer has yet to be told of, because the socket was full.
    retired: Vec<u64>,
    /// `Ok` once the peer has closed the socket, or the error if it failed or carried a bad packet.
    broken: Option<Result<()>>,
}

/// Makes our ring, passes it to the peer in a hello, and gives it.
pub fn send_hello(socket: &Socket, proof: [u8; 32], bell: &Bell) -> io::Result<SharedMemory> {
    let ring = SharedMemory::new("tensorlane-ring", RING_WORDS * 8)?;
    let sent = socket.send(Packet::Hello { proof, ring: ring.as_fd(), bell: bell.as_fd() })?;
    if sent { Ok(ring) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

impl Link {
    pub fn new(
        socket: Arc<Socket>,
        ours: SharedMemory,
        theirs: OwnedFd,
        bell: OwnedFd,
    ) -> io::Result<Self> {
        let rings = Words::ours(ours).zip(Words::theirs(Mapping::of_peer(theirs)?));
        let (ours, theirs) =
            rings.ok_or_else(|| io::Error::other("its ring has the wrong size"))?;
        Ok(Self {
            rings: Rings::new(ours, theirs),
            bell: Bell::from_fd(bell)?,
            access: Arc::new(AccessGuard(socket)),
            windows: Vec::new(),
            unmapped: HashMap::default(),
            is_stalled: false,
            exposed: HashSet::default(),
            retired: Vec::new(),
            broken: None,
        })
    }

    #[inline]
    pub fn send(&mut self, message: &[u8]) -> bool {
        self.rings.send(message).map(|wake| self.wake(wake)).is_some()
    }

    #[inline(always)]
    pub fn send_line(&mut self, line: &Line, len: usize) -> bool {
        self.rings.send_line(line, len).map(|wake| self.wake(wake)).is_some()
    }

    #[inline(always)]
    pub fn peek_line(&self, polls: u32, line: &mut Line) -> Option<usize> {
        self.rings.peek_line(polls, line)
    }

    #[inline(always)]
    pub fn take_line(&mut self) {
        let wake = self.rings.take_line();
        self.wake(wake);
    }

    /// The next message's length. A broken socket is reported only once the ring is empty.
    #[inline(always)]
    pub fn receive(&mut self, message: &mut MessageBuffer) -> Result<Option<usize>> {
        match (self.rings.receive(message), &self.broken) {
            (Ok(Some((len, wake))), _) => {
                self.wake(wake);
                Ok(Some(len))
            }
            (Ok(None), None) => Ok(None),
            (Ok(None), Some(Ok(()))) => bail!(Unavailable, "it has died or has dropped this rank"),
            (Ok(None), Some(Err(error))) => Err(error.clone()),
            (Err(ring::Corrupt), _) => bail!(Internal, "its ring is corrupt"),
        }
    }

    #[inline]
    fn wake(&self, Wake(wake): Wake) {
        if wake {
            self.bell.ring();
        }
    }

    pub fn hang_up(&mut self) {
        self.handle_socket();
        self.broken.get_or_insert(Ok(()));
    }

    pub fn arm(&mut self) {
        self.rings.arm();
    }

    pub fn expose(&mut self, region: &Region) -> Result<bool> {
        let memory = region.shared().ok_or_else(|| error!(Internal, "a region is private"))?;
        let packet = Packet::Expose { region: region.id(), memory: memory.as_fd() };
        let sent = self.access.0.send(packet).context(|| "cannot pass a region's descriptor")?;
        if sent {
            self.exposed.insert(region.id());
        }
        Ok(sent)
    }

    pub fn retire(&mut self, region: u64) {
        if self.exposed.remove(&region) {
            self.retired.push(region);
            self.send_retirements();
        }
    }

    fn send_retirements(&mut self) {
        while let Some(&region) = self.retired.last() {
            if !matches!(self.access.0.send(Packet::Retire { region }), Ok(true)) {
                break;
            }
            self.retired.pop();
        }
    }

    /// The peer passes a region's descriptor before it names the region, so one that we lack is
    /// waiting in the socket.
    #[inline(always)]
    pub fn window(&mut self, region: u64) -> Result<&Arc<Window>> {
        let index = self.find(region).or_else(|_| self.await_window(region))?;
        Ok(&self.windows[index].1)
    }

    #[inline(always)]
    fn find(&self, region: u64) -> Result<usize, usize> {
        self.windows.binary_search_by_key(&region, |it| it.0)
    }

    #[cold]
    fn await_window(&mut self, region: u64) -> Result<usize> {
        self.handle_socket();
        if let Some(memory) = self.unmapped.remove(&region) {
            self.map(region, memory)?;
        }
        self.find(region).map_err(|_| match &self.broken {
            Some(Err(error)) => error.clone(),
            _ if self.is_stalled => Error::from(out_of_descriptors()).context(CANNOT_MAP),
            _ => crate::provider::not_exposed(region),
        })
    }

    pub fn handle_socket(&mut self) {
        self.send_retirements();
        while self.broken.is_none() {
            let received = self.access.0.receive();
            self.is_stalled = matches!(received, Ok(Received::NoDescriptor(_)));
            self.broken = match received {
                Ok(Received::Nothing | Received::NoDescriptor(_)) => break,
                Ok(Received::End) => Some(Ok(())),
                Ok(Received::Packet(packet)) => self.handle_packet(packet).err().map(Err),
                Err(error) => Some(Err(error.into())),
            };
        }
    }

    fn handle_packet(&mut self, packet: Packet<OwnedFd>) -> Result<()> {
        match packet {
            Packet::Hello { .. } => bail!(Internal, "it greeted this rank twice"),
            Packet::Expose { region, memory } => {
                match self.map(region, Private::open(|| Ok(memory))?) {
                    Err(error) if error.kind() == ErrorKind::ResourceExhausted => {}
                    mapped => mapped?,
                }
            }
            Packet::Retire { region } => {
                self.windows.retain(|it| it.0 != region);
                self.unmapped.remove(&region);
            }
        }
        Ok(())
    }

    fn map(&mut self, region: u64, memory: Private<OwnedFd>) -> Result<()> {
        let mapping = Mapping::of_peer(&*memory).context(|| CANNOT_MAP);
        let mapping = mapping.inspect_err(|_| drop(self.unmapped.insert(region, memory)))?;
        let window = Arc::new(Window::new(mapping, self.access.clone()));
        match self.find(region) {
            Ok(index) => self.windows[index].1 = window,
            Err(index) => self.windows.insert(index, (region, window)),
        }
        Ok(())
    }
}

//! The provider for ranks on one host. Messages go through rings in shared memory, and a read is a
//! copy from the owner's region, mapped here. While both ends poll, neither enters the kernel.

mod atomic;
mod connector;
mod copy;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod link;
mod ring;
mod socket;
mod stage;
pub(crate) mod window;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Context, Rank, Result, Transport};
use tensorlane_tensor::{Buffer, BufferMut, SharedBytes};

use self::connector::{Connector, Outcome};
pub use self::copy::{PAST_CACHE_FROM, copy as copy_piece, copy_shared as copy_shared_piece};
use self::link::Link;
pub use self::stage::stage as stage_piece;
use crate::provider::{ended, not_registered};
use crate::{
    Capabilities, Event, Line, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Read, Region, Segment,
    Span,
};

/// Once this many reads are in flight, only a peer with none may get another.
const READ_DEPTH: usize = 256;
/// The most bytes copied in one poll, so that messages and other threads get their turn.
const MAX_COPY: usize = 1 << 20;
/// While reads are in flight, one poll in this many checks for messages first.
const READS_IN_A_ROW: u32 = 8;

/// The shared-memory provider.
pub struct Shm {
    connector: Connector,
    /// Indexed by rank, up to the highest that has connected.
    links: Vec<Option<Box<Link>>>,
    /// The ranks with links, and the index of the one that was polled last.
    linked: Vec<Rank>,
    turn: usize,
    regions: HashMap<u64, Arc<Region>>,
    reads: VecDeque<PendingRead>,
    reads_in_a_row: u32,
    max_read: usize,
    events: VecDeque<Event>,
}

/// A read, and how far it has got.
struct PendingRead {
    peer: Rank,
    read: Read,
    segment: usize,
    copied: usize,
}

impl Shm {
    /// A provider for `rank` that copies at most `max_read` bytes at a time.
    pub fn new(rank: Rank, max_read: usize) -> Result<Self> {
        Ok(Self {
            connector: Connector::new(rank).context(|| "cannot listen on a Unix socket")?,
            links: Vec::new(),
            linked: Vec::new(),
            turn: 0,
            regions: HashMap::default(),
            reads: VecDeque::new(),
            reads_in_a_row: 0,
            max_read: max_read.clamp(1, MAX_COPY),
            events: VecDeque::new(),
        })
    }

    #[inline]
    fn link(links: &mut [Option<Box<Link>>], peer: Rank) -> Result<&mut Link> {
        let link = links.get_mut(peer).and_then(Option::as_deref_mut);
        link.ok_or_else(ended)
    }

    #[inline(never)]
    fn poll_busy(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        if !self.events.is_empty() {
            return self.events.pop_front();
        }
        self.reads_in_a_row = (self.reads_in_a_row + 1) % READS_IN_A_ROW;
        let event = if self.reads_in_a_row == 0 { self.poll_rings(message) } else { None };
        event.or_else(|| self.poll_reads())
    }

    #[inline]
    fn poll_reads(&mut self) -> Option<Event> {
        let pending = self.reads.front_mut()?;
        let result = match pending.advance(&mut self.links, self.max_read) {
            Ok(false) => return Some(Event::Busy),
            ended => ended.map(drop),
        };
        Some(self.reads.pop_front()?.read.end(result))
    }

    #[inline(always)]
    fn poll_rings(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        for _ in 0..self.linked.len() {
            self.turn = if self.turn + 1 < self.linked.len() { self.turn + 1 } else { 0 };
            let peer = self.linked[self.turn];
            match self.links[peer].as_mut()?.receive(message) {
                Ok(None) => {}
                Ok(Some(len)) => return Some(Event::Message { peer, len }),
                Err(error) => {
                    self.disconnect(peer);
                    return Some(Event::Failed { peer, error });
                }
            }
        }
        None
    }
}

impl PendingRead {
    /// Copies up to `budget` bytes, and says whether that was all.
    #[inline]
    fn advance(&mut self, links: &mut [Option<Box<Link>>], mut budget: usize) -> Result<bool> {
        let link = Shm::link(links, self.peer)?;
        let total = self.read.into.len();
        while let Some(&segment @ Segment { from, .. }) = self.read.segments.get(self.segment) {
            let source = link.window(from.region)?.get(from)?;
            let into = &mut self.read.into[segment.within(total)?];
            let part = self.copied..from.len.min(self.copied + budget);
            copy::copy_shared(&mut into[part.clone()], source.part(part.clone()), total);
            budget -= part.len();
            self.copied = part.end;
            if self.copied < from.len {
                return Ok(false);
            }
            self.segment += 1;
            self.copied = 0;
        }
        Ok(true)
    }
}

impl Provider for Shm {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::SHM
    }

    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>> {
        Ok(self.connector.open(peer, proofs))
    }

    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        self.connector.connect(peer, address)
    }

    fn disconnect(&mut self, peer: Rank) {
        self.links.get_mut(peer).and_then(Option::take);
        self.linked.retain(|&linked| linked != peer);
        if self.connector.close(peer) {
            self.events.push_back(Event::Revoked { peer });
        }
    }

    fn hang_up(&mut self, peer: Rank) {
        Self::link(&mut self.links, peer).into_iter().for_each(Link::hang_up);
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.regions.insert(region.id(), region.clone());
        Ok(())
    }

    fn deregister(&mut self, region: u64) {
        self.regions.remove(&region);
        self.links.iter_mut().flatten().for_each(|link| link.retire(region));
    }

    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool> {
        let region = self.regions.get(&region).ok_or_else(|| not_registered(region))?;
        Self::link(&mut self.links, peer).map_or(Ok(false), |link| link.expose(region))
    }

    fn send(&mut self, peer: Rank, message: &[u8]) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        Self::link(&mut self.links, peer).is_ok_and(|link| link.send(message))
    }

    fn send_line(&mut self, peer: Rank, line: &Line, len: usize) -> bool {
        assert!(len <= size_of::<Line>());
        self.links.get_mut(peer).and_then(Option::as_mut).is_some_and(|it| it.send_line(line, len))
    }

    fn peek_line(&mut self, peer: Rank, polls: u32, line: &mut Line) -> Option<usize> {
        let link = self.links.get(peer)?.as_ref()?;
        (self.events.is_empty() && self.reads.is_empty()).then(|| link.peek_line(polls, line))?
    }

    fn take_line(&mut self, peer: Rank) {
        self.links.get_mut(peer).into_iter().flatten().for_each(|link| link.take_line());
    }

    fn is_flushed(&self, _: Rank) -> bool {
        // The peer's mapping keeps our ring alive after we have exited.
        true
    }

    fn destination(&mut self, _: Rank, token: usize) -> Option<&mut BufferMut> {
        let mut reads = self.reads.iter_mut().map(|it| &mut it.read);
        reads.find(|read| read.token == token).map(|read| &mut read.into)
    }

    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read> {
        if self.reads.len() >= READ_DEPTH && self.reads.iter().any(|it| it.peer == peer) {
            return Err(read);
        }
        self.reads.push_back(PendingRead { peer, read, segment: 0, copied: 0 });
        Ok(())
    }

    #[allow(unsafe_code)]
    unsafe fn view(&mut self, peer: Rank, span: Span) -> Option<Result<Buffer>> {
        let window = Self::link(&mut self.links, peer).and_then(|link| link.window(span.region));
        // SAFETY: the caller's promise is passed on.
        Some(window.and_then(|window| unsafe { window.view(span) }))
    }

    fn peek(&mut self, peer: Rank, span: Span) -> Option<SharedBytes<'_>> {
        let window = self.links.get_mut(peer)?.as_mut()?.window(span.region).ok()?;
        window.get(span).ok().filter(|bytes| bytes.len() <= self.max_read)
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event> {
        if self.events.is_empty() && self.reads.is_empty() {
            return self.poll_rings(message);
        }
        self.poll_busy(message)
    }

    fn arm(&mut self) {
        for &peer in &self.linked {
            self.links[peer].iter_mut().for_each(|link| link.arm());
        }
    }

    fn wake_fd(&self) -> Option<RawFd> {
        Some(self.connector.wake_fd())
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.connector.control_fd())
    }

    fn handle_control(&mut self) {
        for (peer, outcome) in self.connector.poll() {
            match outcome {
                Outcome::Connected(link) => {
                    self.links.resize_with(self.links.len().max(peer + 1), || None);
                    self.links[peer].insert(link).handle_socket();
                    self.linked.push(peer);
                    self.events.push_back(Event::Connected { peer });
                }
                Outcome::Failed(error) => self.events.push_back(Event::Failed { peer, error }),
                Outcome::Revoked => self.events.push_back(Event::Revoked { peer }),
                Outcome::Ready => {
                    Self::link(&mut self.links, peer).into_iter().for_each(Link::handle_socket);
                }
            }
        }
    }
}

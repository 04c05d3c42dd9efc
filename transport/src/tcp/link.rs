//! An established connection: sending and receiving frames, and responding to the peer's reads.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, ensure};
use tensorlane_tensor::{BufferMut, SharedBytes};

use super::frame::{Frame, MAX_FRAME, SMALL, STREAMS, StreamKind, response_head};
use super::reads::Reads;
use super::shared::{MAX_BULK_BYTES, MAX_IOVECS, MAX_REQUESTS, Shared};
use super::stream::Stream;
use crate::{Event, MessageBuffer, Read, Region};

/// After this many turns of the control stream in a row, the bulk stream has one.
const MAX_STREAK: u32 = 16;
/// Joining the parts of a frame this short costs less than having the kernel gather them.
const MAX_COPIED: usize = 2048;

/// The outcome of a connection's turn.
pub enum Turn {
    Idle,
    Busy,
    /// A message of this length is in the caller's buffer.
    Message(usize),
}

pub struct Link {
    control: Stream,
    bulk: Stream,
    reads: Reads,
    /// Our regions that the peer may read.
    exposed: HashSet<u64>,
    /// Bytes from the control stream, and the part of them that has not been parsed yet.
    inbox: Box<[u8]>,
    unread: Range<usize>,
    /// The length of the eager payload that ends where `unread` starts.
    payload_len: usize,
    /// What the control stream had no room for.
    unsent: Vec<u8>,
    /// By stream: the bytes that the peer's reads have requested and we have not sent yet.
    requested: [VecDeque<(Arc<Region>, Range<usize>)>; 2],
    streak: u32,
    /// Why the connection ends, once the messages that have arrived are delivered.
    ending: Option<Error>,
}

impl Link {
    pub fn new([control, bulk]: [Stream; 2]) -> Self {
        Self {
            control,
            bulk,
            reads: Reads::default(),
            exposed: HashSet::default(),
            inbox: vec![0; MAX_FRAME].into(),
            unread: 0..0,
            payload_len: 0,
            unsent: Vec::new(),
            requested: Default::default(),
            streak: 0,
            ending: None,
        }
    }

    /// The local and the remote address.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        self.control.addresses()
    }

    #[inline]
    pub fn handle_event(&mut self, kind: StreamKind, event: &mio::event::Event) {
        match kind {
            StreamKind::Control => self.control.handle_event(event),
            StreamKind::Bulk => self.bulk.handle_event(event),
        }
    }

    /// Makes the next turn read the stream on which bytes are likeliest, without waiting for epoll.
    #[inline]
    pub fn expect_bytes(&mut self) {
        let stream = if self.reads.awaits_bulk() { &mut self.bulk } else { &mut self.control };
        stream.expect_bytes();
    }

    pub fn expose(&mut self, region: u64) {
        self.exposed.insert(region);
    }

    pub fn retire(&mut self, region: u64) {
        self.exposed.remove(&region);
    }

    pub fn has_room_to_read(&self) -> bool {
        self.reads.has_room()
    }

    /// Queues a batch, and sends as many of its requests as there is room for.
    #[inline]
    pub fn read(&mut self, shared: &mut Shared, read: Read) {
        shared.events.extend(self.reads.add(read));
        self.send_requests(shared);
    }

    pub fn destination(&mut self, token: usize) -> Option<&mut BufferMut> {
        self.reads.destination(token)
    }

    /// Closes the sockets, and gives the completion of every read that is left.
    pub fn fail_reads(self, error: &Error) -> impl Iterator<Item = Event> {
        self.reads.fail(error)
    }

    /// Ends the connection with `error`, once the messages that have arrived are delivered.
    #[cold]
    pub fn hang_up(&mut self, error: Error) {
        self.ending.get_or_insert(error);
        self.control.expect_end();
    }

    #[inline]
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Whether part of a frame has come, or one that is malformed.
    pub fn is_mid_frame(&self) -> bool {
        !self.unread.is_empty()
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && self.control.has_delivered()
    }

    #[inline]
    pub fn eager_payload(&self) -> &[u8] {
        &self.inbox[self.unread.start - self.payload_len..self.unread.start]
    }

    /// Says false, having sent nothing, if there is no room.
    #[inline]
    pub fn send(&mut self, frame: Frame<'_>) -> bool {
        frame.emit(|parts| self.send_parts(&parts.map(SharedBytes::from)))
    }

    #[inline]
    fn send_parts(&mut self, parts: &[SharedBytes<'_>]) -> bool {
        if self.unsent.len() >= SMALL || self.is_ending() {
            return false;
        }
        let mut written = 0;
        let is_long = parts.iter().map(|part| part.len()).sum::<usize>() > MAX_COPIED;
        if is_long && self.unsent.is_empty() && self.control.is_writable() {
            match self.control.write(parts) {
                Ok(len) => written = len,
                Err(error) => self.hang_up(error),
            }
        }
        for part in parts {
            part.part(written.min(part.len())..part.len()).append_to(&mut self.unsent);
            written = written.saturating_sub(part.len());
        }
        self.flush();
        !self.is_ending()
    }

    /// Sends the read requests that there is room for, in one write.
    #[inline]
    fn send_requests(&mut self, shared: &mut Shared) {
        for kind in STREAMS {
            while let Some(span) = self.reads.next_request(kind, shared.max_read) {
                Frame::ReadRequest(kind, span)
                    .emit(|parts| self.unsent.extend(parts.into_iter().flatten()));
                shared.counters.reads += 1;
            }
        }
        self.flush();
    }

    /// Writes what it can of `unsent`, and says whether that was anything.
    #[inline]
    fn flush(&mut self) -> bool {
        let before = self.unsent.len();
        while !self.unsent.is_empty() && self.control.is_writable() && !self.is_ending() {
            match self.control.write(&[SharedBytes::from(&self.unsent)]) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) => self.hang_up(error),
            }
        }
        self.unsent.len() < before
    }

    /// Does a bounded amount of work. After an error the connection must be ended.
    #[inline]
    pub fn turn(&mut self, shared: &mut Shared, message: &mut MessageBuffer) -> Result<Turn> {
        self.streak += 1;
        if self.streak < MAX_STREAK {
            match self.receive(shared, message)? {
                Turn::Idle => {}
                turn => return Ok(turn),
            }
        }
        let is_due = std::mem::take(&mut self.streak) == MAX_STREAK;
        if !self.is_ending() {
            match self.serve(shared) {
                Ok(true) => return Ok(Turn::Busy),
                Ok(false) => {}
                Err(error) => self.hang_up(error),
            }
        }
        if is_due || self.is_ending() { self.receive(shared, message) } else { Ok(Turn::Idle) }
    }

    /// Handles frames up to the next message, reading at most once.
    #[inline]
    fn receive(&mut self, shared: &mut Shared, message: &mut MessageBuffer) -> Result<Turn> {
        let mut has_read = false;
        loop {
            while let Some((frame, len)) = Frame::parse(&self.inbox[self.unread.clone()])? {
                self.unread.start += len;
                match frame {
                    Frame::Message { body, payload } => {
                        message[..body.len()].copy_from_slice(body);
                        self.payload_len = payload.len();
                        return Ok(Turn::Message(body.len()));
                    }
                    Frame::ReadResponse(bytes) => {
                        self.reads.handle_response(bytes, &mut shared.events)?
                    }
                    Frame::ReadRequest(kind, span) => {
                        let region = self.exposed.get(&span.region).map(|id| &shared.regions[id]);
                        let region =
                            region.ok_or_else(|| span.not_exposed()).map_err(wrong_read)?;
                        let range = span.within(region.bytes().len()).map_err(wrong_read)?;
                        let requested = &mut self.requested[kind as usize];
                        ensure!(
                            requested.len() < MAX_REQUESTS,
                            Internal,
                            "it has over {MAX_REQUESTS} reads waiting"
                        );
                        requested.push_back((region.clone(), range));
                    }
                }
            }
            if has_read || !self.control.is_readable() || !self.fill()? {
                // After `Idle` this link has no turn until epoll reports it, so no work may be
                // left.
                let is_busy = has_read || !shared.events.is_empty();
                return Ok(if is_busy { Turn::Busy } else { Turn::Idle });
            }
            has_read = true;
        }
    }

    /// Reads more of the control stream, and says whether there was any.
    #[inline]
    fn fill(&mut self) -> Result<bool> {
        if self.unread.start > 0 {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.payload_len = 0;
        }
        let read = self.control.read(&mut [IoSliceMut::new(&mut self.inbox[self.unread.end..])]);
        match (read, &self.ending) {
            (Ok(len @ 1..), _) => self.unread.end += len,
            (Ok(_), None) => return Ok(false),
            (_, Some(error)) => return Err(error.clone()),
            (Err(error), None) => return Err(error),
        }
        Ok(true)
    }

    /// Advances reads in both directions, and says whether any made progress.
    #[inline]
    fn serve(&mut self, shared: &mut Shared) -> Result<bool> {
        let mut moved = self.flush();
        while let Some((region, range)) = self.requested[StreamKind::Control as usize].pop_front() {
            let head = response_head(range.len());
            if !self.send_parts(&[SharedBytes::from(&head), region.asked_for(range.clone())]) {
                self.requested[StreamKind::Control as usize].push_front((region, range));
                break;
            }
            moved = true;
        }
        if self.bulk.is_writable() && !self.requested[StreamKind::Bulk as usize].is_empty() {
            moved |= self.respond_in_bulk()?;
        }
        if self.bulk.is_readable() {
            moved |= self.reads.receive(&mut self.bulk, &mut shared.events)?;
        }
        self.send_requests(shared);
        Ok(moved)
    }

    fn respond_in_bulk(&mut self) -> Result<bool> {
        let requested = &mut self.requested[StreamKind::Bulk as usize];
        let mut room = MAX_BULK_BYTES;
        let parts = requested.iter().take(MAX_IOVECS).map_while(|(region, range)| {
            let len = range.len().min(room);
            room -= len;
            (len > 0).then(|| region.asked_for(range.start..range.start + len))
        });
        let written = self.bulk.write(&parts.collect::<SmallVec<[_; 4]>>())?;
        let mut left = written;
        while let (1.., Some((_, range))) = (left, requested.front_mut()) {
            let part = range.len().min(left);
            range.start += part;
            left -= part;
            if range.start == range.end {
                requested.pop_front();
            }
        }
        Ok(written > 0)
    }

    /// Fails once either stream has gone unacknowledged for longer than `timeout`.
    pub fn handle_tick(&mut self, tick: Duration, timeout: Duration) -> Result<()> {
        let unacknowledged_for = self.control.handle_tick(tick).max(self.bulk.handle_tick(tick));
        ensure!(
            unacknowledged_for <= timeout,
            Unavailable,
            "nothing sent to it was acknowledged for {timeout:?}; check the network and its MTU"
        );
        Ok(())
    }
}

fn wrong_read(error: Error) -> Error {
    error.context("its read is refused")
}

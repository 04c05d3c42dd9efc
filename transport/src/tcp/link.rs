//! An established connection: sending and receiving frames, and responding to the peer's reads.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use tensorlane_base::{Error, Result, ensure};
use tensorlane_tensor::{BufferMut, SharedBytes};

use super::control::Control;
use super::frame::{Frame, MAX_FRAME, STREAMS, StreamKind, acknowledgement, response_head};
use super::messages::Messages;
use super::reads::Reads;
use super::responses::{Loans, Responses};
use super::shared::Shared;
use super::stream::Stream;
use crate::{MessageBuffer, Payload, Read, Remains};

/// After this many turns of the control stream in a row, the bulk stream has one.
const MAX_STREAK: u32 = 16;

/// The outcome of a connection's turn.
pub enum Turn {
    Idle,
    Busy,
    /// A message of this length is in the caller's buffer.
    Message(usize),
}

pub struct Link {
    control: Control,
    bulk: Stream,
    messages: Messages,
    reads: Reads,
    pub responses: Responses,
    /// Bytes from the control stream, and the part of them that has not been parsed yet.
    inbox: Box<[u8]>,
    unread: Range<usize>,
    /// The length of the eager payload that ends where `unread` starts.
    payload_len: usize,
    streak: u32,
}

impl Link {
    pub fn new([control, bulk]: [Stream; 2], loans: Loans) -> Self {
        Self {
            control: Control::new(control),
            bulk,
            messages: Messages::default(),
            reads: Reads::default(),
            responses: Responses::new(loans),
            inbox: vec![0; MAX_FRAME].into(),
            unread: 0..0,
            payload_len: 0,
            streak: 0,
        }
    }

    /// The local and the remote address.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        self.control.stream.addresses()
    }

    #[inline]
    pub fn handle_event(&mut self, kind: StreamKind, event: &mio::event::Event) {
        match kind {
            StreamKind::Control => self.control.stream.handle_event(event),
            StreamKind::Bulk => self.bulk.handle_event(event),
        }
    }

    /// Makes the next turn read the stream on which bytes are likeliest, without waiting for epoll.
    #[inline]
    pub fn expect_bytes(&mut self) {
        let stream =
            if self.reads.awaits_bulk() { &mut self.bulk } else { &mut self.control.stream };
        stream.expect_bytes();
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

    /// Closes the sockets, and gives what outlives them.
    pub fn close(self) -> (Remains, Loans) {
        (self.messages.into_remains(self.reads.into_rest()), self.responses.loans)
    }

    /// Ends the connection with `error`, once the messages that have arrived are delivered.
    #[cold]
    pub fn hang_up(&mut self, error: Error) {
        self.control.hang_up(error);
    }

    #[inline]
    pub fn is_ending(&self) -> bool {
        self.control.ending.is_some()
    }

    pub fn is_flushed(&self) -> bool {
        !self.is_ending() && self.control.unsent.is_empty() && self.control.stream.has_delivered()
    }

    #[inline]
    pub fn eager_payload(&self) -> &[u8] {
        &self.inbox[self.unread.start - self.payload_len..self.unread.start]
    }

    /// Says false, having sent nothing, if there is no room.
    #[inline]
    pub fn send(&mut self, body: &[u8], payload: Payload<'_>) -> bool {
        if !self.messages.has_room() {
            return false;
        }
        let owed = self.messages.owed();
        let acknowledgement = acknowledgement(owed);
        let acknowledgement: &[u8] = if owed == 0 { &[] } else { &acknowledgement };
        let is_sent =
            Frame::Message { body, payload: payload.bytes }.emit(|[head, body, bytes]| {
                self.control.send(&[acknowledgement, head, body, bytes].map(SharedBytes::from))
            });
        if is_sent {
            self.messages.note_acknowledged();
            self.messages.note_sent(body, payload);
        }
        is_sent
    }

    /// Sends the read requests that there is room for, in one write.
    #[inline]
    fn send_requests(&mut self, shared: &mut Shared) {
        for kind in STREAMS {
            while let Some(span) = self.reads.next_request(kind, shared.max_read) {
                Frame::ReadRequest(kind, span)
                    .emit(|parts| parts.into_iter().for_each(|it| self.control.unsent.extend(it)));
                shared.counters.reads += 1;
            }
        }
        self.control.flush();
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
        let start = self.unread.start;
        loop {
            while let Some((frame, len)) = Frame::parse(&self.inbox[self.unread.clone()])? {
                self.unread.start += len;
                match frame {
                    Frame::Message { body, payload } => {
                        message[..body.len()].copy_from_slice(body);
                        self.payload_len = payload.len();
                        self.messages.note_received(body.len() + payload.len());
                        return Ok(Turn::Message(body.len()));
                    }
                    Frame::Acknowledgement(count) => self.messages.handle_acknowledgement(count)?,
                    Frame::ReadResponse(bytes) => {
                        self.reads.handle_response(bytes, &mut shared.events)?
                    }
                    Frame::ReadRequest(kind, span) => {
                        let queued = self.responses.handle_request(shared, kind, span);
                        queued.map_err(|error| error.context("its read is refused"))?;
                    }
                }
            }
            if has_read || !self.control.stream.is_readable() || !self.fill()? {
                // After `Idle` this link has no turn until epoll reports it, so no work may be
                // left.
                let is_busy = has_read || self.unread.start != start || !shared.events.is_empty();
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
        let read =
            self.control.stream.read(&mut [IoSliceMut::new(&mut self.inbox[self.unread.end..])]);
        match (read, &self.control.ending) {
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
        if self.messages.must_acknowledge() {
            self.control.unsent.extend(acknowledgement(self.messages.owed()));
            self.messages.note_acknowledged();
        }
        let mut moved = self.control.flush();
        while let Some(bytes) = self.responses.next_small().transpose()? {
            let len = bytes.len();
            if !self.control.send(&[SharedBytes::from(&response_head(len)), bytes]) {
                break;
            }
            self.responses.sent(StreamKind::Control, len);
            moved = true;
        }
        moved |= self.responses.send_bulk(&mut self.bulk)?;
        if self.bulk.is_readable() {
            moved |= self.reads.receive(&mut self.bulk, &mut shared.events)?;
        }
        self.send_requests(shared);
        Ok(moved)
    }

    /// Fails once either stream has gone unacknowledged for longer than `timeout`.
    pub fn handle_tick(&mut self, tick: Duration, timeout: Duration) -> Result<()> {
        let unacknowledged_for =
            self.control.stream.handle_tick(tick).max(self.bulk.handle_tick(tick));
        ensure!(
            unacknowledged_for <= timeout,
            Unavailable,
            "nothing sent to it was acknowledged for {timeout:?}; check the network and its MTU"
        );
        Ok(())
    }
}

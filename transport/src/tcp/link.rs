//! A connection that has been made: frames in and out, and answering the peer's reads.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, ensure};
use tensorlane_tensor::SharedBytes;

use super::frame::{Frame, MAX_FRAME, SMALL, WAYS, Way, answer_head};
use super::reads::Reads;
use super::stream::Stream;
use super::{Common, DEPTH, GATHER, SLICE};
use crate::{MessageBuffer, Region};

/// After this many turns of the quick stream in a row, the bulk stream has one.
const STREAK: u32 = 16;
/// Joining the parts of a frame this short costs less than having the kernel gather them.
const COPIED: usize = 2048;

/// What a turn came to.
pub enum Turn {
    Idle,
    Busy,
    /// A message of this length is in the caller's buffer.
    Message(usize),
}

pub struct Link {
    pub quick: Stream,
    pub bulk: Stream,
    pub reads: Reads,
    pub exposed: HashSet<u64>,
    /// What has come on the quick stream, and the part of it that is yet to be handled.
    inbox: Box<[u8]>,
    unread: Range<usize>,
    /// The length of the enclosure that ends where `unread` starts.
    enclosed: usize,
    /// What the quick stream had no room for.
    unsent: Vec<u8>,
    /// By way: what the peer has asked for and is yet to be sent.
    asked: [VecDeque<(Arc<Region>, Range<usize>)>; 2],
    streak: u32,
    /// Why the connection ends, once the messages that have arrived are delivered.
    ending: Option<Error>,
}

impl Link {
    pub fn new([quick, bulk]: [Stream; 2]) -> Self {
        let inbox = vec![0; MAX_FRAME].into();
        let (reads, exposed, unread, enclosed, unsent, asked, streak, ending) = Default::default();
        Self { quick, bulk, reads, exposed, inbox, unread, enclosed, unsent, asked, streak, ending }
    }

    /// Has the connection end with `error`, after what has arrived.
    #[cold]
    pub fn hang_up(&mut self, error: Error) {
        self.ending.get_or_insert(error);
        self.quick.expect_end();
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
        self.unsent.is_empty() && self.quick.has_delivered()
    }

    #[inline]
    pub fn eager_payload(&self) -> &[u8] {
        &self.inbox[self.unread.start - self.enclosed..self.unread.start]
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
        let is_long = parts.iter().map(|part| part.len()).sum::<usize>() > COPIED;
        if is_long && self.unsent.is_empty() && self.quick.is_writable() {
            match self.quick.write(parts) {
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

    /// Makes the requests that there is room for, in one write.
    #[inline]
    pub fn ask(&mut self, common: &mut Common) {
        for way in WAYS {
            while let Some(span) = self.reads.next_request(way, common.max_read) {
                Frame::Request(way, span)
                    .emit(|parts| self.unsent.extend(parts.into_iter().flatten()));
                common.counters.reads += 1;
            }
        }
        self.flush();
    }

    /// Says whether anything went.
    #[inline]
    fn flush(&mut self) -> bool {
        let before = self.unsent.len();
        while !self.unsent.is_empty() && self.quick.is_writable() && !self.is_ending() {
            match self.quick.write(&[SharedBytes::from(&self.unsent)]) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) => self.hang_up(error),
            }
        }
        self.unsent.len() < before
    }

    /// Does a bounded amount of work. After an error the connection must be ended.
    #[inline]
    pub fn turn(&mut self, common: &mut Common, message: &mut MessageBuffer) -> Result<Turn> {
        self.streak += 1;
        if self.streak < STREAK {
            match self.receive(common, message)? {
                Turn::Idle => {}
                turn => return Ok(turn),
            }
        }
        let is_due = std::mem::take(&mut self.streak) == STREAK;
        if !self.is_ending() {
            match self.serve(common) {
                Ok(true) => return Ok(Turn::Busy),
                Ok(false) => {}
                Err(error) => self.hang_up(error),
            }
        }
        if is_due || self.is_ending() { self.receive(common, message) } else { Ok(Turn::Idle) }
    }

    /// Handles frames up to the next message, reading at most once.
    #[inline]
    fn receive(&mut self, common: &mut Common, message: &mut MessageBuffer) -> Result<Turn> {
        let mut has_read = false;
        loop {
            while let Some((frame, len)) = Frame::parse(&self.inbox[self.unread.clone()])? {
                self.unread.start += len;
                match frame {
                    Frame::Message { body, enclosure } => {
                        message[..body.len()].copy_from_slice(body);
                        self.enclosed = enclosure.len();
                        return Ok(Turn::Message(body.len()));
                    }
                    Frame::Answer(bytes) => self.reads.handle_answer(bytes, &mut common.events)?,
                    Frame::Request(way, span) => {
                        let region = self.exposed.get(&span.region).map(|id| &common.regions[id]);
                        let region =
                            region.ok_or_else(|| span.not_exposed()).map_err(wrong_read)?;
                        let range = span.within(region.bytes().len()).map_err(wrong_read)?;
                        let asked = &mut self.asked[way as usize];
                        ensure!(asked.len() < DEPTH, Internal, "it has over {DEPTH} reads waiting");
                        asked.push_back((region.clone(), range));
                    }
                }
            }
            if has_read || !self.quick.is_readable() || !self.fill()? {
                // The caller may never hear of this again, so nothing must be left to do.
                let is_busy = has_read || !common.events.is_empty();
                return Ok(if is_busy { Turn::Busy } else { Turn::Idle });
            }
            has_read = true;
        }
    }

    /// Reads more of the quick stream, and says whether there was any.
    #[inline]
    fn fill(&mut self) -> Result<bool> {
        if self.unread.start > 0 {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.enclosed = 0;
        }
        let read = self.quick.read(&mut [IoSliceMut::new(&mut self.inbox[self.unread.end..])]);
        match (read, &self.ending) {
            (Ok(len @ 1..), _) => self.unread.end += len,
            (Ok(_), None) => return Ok(false),
            (_, Some(error)) => return Err(error.clone()),
            (Err(error), None) => return Err(error),
        }
        Ok(true)
    }

    /// Moves reads on in both directions, and says whether any did move.
    #[inline]
    fn serve(&mut self, common: &mut Common) -> Result<bool> {
        let mut moved = self.flush();
        while let Some((region, range)) = self.asked[Way::Quick as usize].pop_front() {
            let head = answer_head(range.len());
            if !self.send_parts(&[SharedBytes::from(&head), region.asked_for(range.clone())]) {
                self.asked[Way::Quick as usize].push_front((region, range));
                break;
            }
            moved = true;
        }
        if self.bulk.is_writable() && !self.asked[Way::Bulk as usize].is_empty() {
            moved |= self.answer_in_bulk()?;
        }
        if self.bulk.is_readable() {
            moved |= self.reads.receive(&mut self.bulk, &mut common.events)?;
        }
        self.ask(common);
        Ok(moved)
    }

    fn answer_in_bulk(&mut self) -> Result<bool> {
        let asked = &mut self.asked[Way::Bulk as usize];
        let mut room = SLICE;
        let parts = asked.iter().take(GATHER).map_while(|(region, range)| {
            let len = range.len().min(room);
            room -= len;
            (len > 0).then(|| region.asked_for(range.start..range.start + len))
        });
        let written = self.bulk.write(&parts.collect::<SmallVec<[_; 4]>>())?;
        let mut left = written;
        while let (1.., Some((_, range))) = (left, asked.front_mut()) {
            let part = range.len().min(left);
            range.start += part;
            left -= part;
            if range.start == range.end {
                asked.pop_front();
            }
        }
        Ok(written > 0)
    }

    /// Fails once either stream has gone unanswered for longer than `patience`.
    pub fn handle_tick(&mut self, tick: Duration, patience: Duration) -> Result<()> {
        let unanswered = self.quick.handle_tick(tick).max(self.bulk.handle_tick(tick));
        ensure!(
            unanswered <= patience,
            Unavailable,
            "nothing sent to it was acknowledged for {patience:?}; check the network and its MTU"
        );
        Ok(())
    }
}

fn wrong_read(error: Error) -> Error {
    error.context("its read is refused")
}

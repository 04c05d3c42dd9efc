//! The owner's side of reads: what the peer may read, and what it has asked for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::{Buffer, SharedBytes};

use super::frame::StreamKind;
use super::shared::{MAX_BULK_BYTES, MAX_IOVECS, MAX_REQUESTS, Shared};
use super::stream::Stream;
use crate::provider::not_exposed;
use crate::{Region, Span};

#[derive(Default)]
pub struct Responses {
    /// Our regions that the peer may read.
    exposed: HashSet<u64>,
    pub loans: Loans,
    /// By stream: the bytes that the peer's reads have requested and we have not sent yet.
    requested: [VecDeque<Requested>; 2],
}

/// What is on loan to one peer. It passes from each wire to the next.
#[derive(Default)]
pub struct Loans(HashMap<u64, Loan>);

struct Loan {
    bytes: Buffer,
    /// `None` until the peer has asked for some.
    served: Option<usize>,
}

pub struct Requested {
    source: Source,
    range: Range<usize>,
}

enum Source {
    Region(Arc<Region>),
    /// It is looked up for each write, since its bytes may have been replaced.
    Loan(u64),
}

impl Loans {
    pub fn lend(&mut self, loan: u64, bytes: Buffer) {
        let served = self.served(loan);
        self.0.insert(loan, Loan { bytes, served });
    }

    pub fn served(&self, loan: u64) -> Option<usize> {
        self.0.get(&loan)?.served
    }

    pub fn end(&mut self, loan: u64) {
        self.0.remove(&loan);
    }
}

impl Responses {
    pub fn new(loans: Loans) -> Self {
        Self { loans, ..Self::default() }
    }

    pub fn expose(&mut self, region: u64) {
        self.exposed.insert(region);
    }

    pub fn retire(&mut self, region: u64) {
        self.exposed.remove(&region);
    }

    /// Queues the response to a read request, or says why the peer may not make that.
    pub fn handle_request(&mut self, shared: &Shared, kind: StreamKind, span: Span) -> Result<()> {
        let (source, len) = if let Some(loan) = self.loans.0.get_mut(&span.region) {
            loan.served.get_or_insert(0);
            (Source::Loan(span.region), loan.bytes.len())
        } else {
            let region = self.exposed.get(&span.region).ok_or_else(|| span.not_exposed())?;
            let region = &shared.regions[region];
            (Source::Region(region.clone()), region.bytes().len())
        };
        let range = span.within(len)?;
        let requested = &mut self.requested[kind as usize];
        let has_room = requested.len() < MAX_REQUESTS;
        ensure!(has_room, Internal, "it has over {MAX_REQUESTS} reads waiting");
        requested.push_back(Requested { source, range });
        Ok(())
    }

    /// The bytes of the next response on the control stream. Call [`sent`](Self::sent) once they have gone.
    #[inline]
    pub fn next_small(&self) -> Option<Result<SharedBytes<'_>>> {
        self.requested[StreamKind::Control as usize].front().map(|it| self.bytes_of(it))
    }

    /// Writes responses to the bulk stream, and says whether any bytes went.
    #[inline]
    pub fn send_bulk(&mut self, bulk: &mut Stream) -> Result<bool> {
        let requested = &self.requested[StreamKind::Bulk as usize];
        if requested.is_empty() || !bulk.is_writable() {
            return Ok(false);
        }
        let mut room = MAX_BULK_BYTES;
        let mut parts = SmallVec::<[_; 4]>::new();
        for request in requested.iter().take(MAX_IOVECS) {
            let len = request.range.len().min(room);
            parts.push(self.bytes_of(request)?.part(0..len));
            room -= len;
            if room == 0 {
                break;
            }
        }
        let written = bulk.write(&parts)?;
        drop(parts);
        self.sent(StreamKind::Bulk, written);
        Ok(written > 0)
    }

    /// Counts the next `len` bytes that were requested on a stream as sent.
    pub fn sent(&mut self, kind: StreamKind, mut len: usize) {
        let requested = &mut self.requested[kind as usize];
        while let (1.., Some(Requested { source, range })) = (len, requested.front_mut()) {
            let part = range.len().min(len);
            range.start += part;
            len -= part;
            if let Source::Loan(loan) = source
                && let Some(Loan { served: Some(served), .. }) = self.loans.0.get_mut(loan)
            {
                *served = served.saturating_add(part);
            }
            if range.start == range.end {
                requested.pop_front();
            }
        }
    }

    fn bytes_of<'a>(&'a self, request: &'a Requested) -> Result<SharedBytes<'a>> {
        let range = request.range.clone();
        match request.source {
            Source::Region(ref region) => Ok(region.asked_for(range)),
            Source::Loan(id) => {
                let bytes = self.loans.0.get(&id).and_then(|loan| loan.bytes.get(range));
                bytes.map(SharedBytes::from).ok_or_else(|| not_exposed(id))
            }
        }
    }
}

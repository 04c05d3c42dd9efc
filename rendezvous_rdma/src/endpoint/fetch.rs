//! Reading parts of many leased tensors at once.
//!
//! What can be mapped is copied with no lock held. The rest is posted in batches, a window of them
//! at a time, so that the wire stays busy and no list grows with the number of runs.

use std::collections::VecDeque;
use std::time::Instant;

use smallvec::SmallVec;
use tensorlane_base::{Result, Wait, ensure};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, copy_bytes, raw};
use tensorlane_transport::{Segment, Span, copy_piece};

use super::Endpoint;
use super::conclude::{Tenure, conclude_with, give_up};
use super::lease::{Lease, Source};
use super::transfer::failure;
use crate::machine::request::{Outcome, RequestId};
use crate::parcel::{Destination, Header};
use crate::part::{Part, Run, Runs};

/// The most runs in a batch, and batches in flight.
const BATCH: usize = 4096;
const WINDOW: usize = 16;
/// The bytes of a batch that has to be staged. The window of them stays in the cache.
const STAGED: usize = 256 << 10;
/// The bytes that are copied between looks at the deadline, counting a cache line more for each run.
const SLICE: usize = 4 << 20;

/// Where a part goes.
pub enum Target<'a> {
    /// Reads land in it if it is registered memory. After an error it is replaced if they still may.
    Owned(BufferMut),
    /// It is written only during the call.
    Borrowed(&'a mut [u8]),
}

/// A part of a leased tensor, checked against it.
pub struct Selection<'a> {
    lease: &'a Lease,
    /// That of the destination.
    pub shape: Shape,
    /// Its size.
    pub bytes: usize,
    runs: Runs,
}

struct Batch {
    id: RequestId,
    read: usize,
    /// Where its runs go, if it is staged.
    staged: Option<Vec<Run>>,
}

impl Batch {
    fn tenure(&self) -> Tenure {
        if self.staged.is_some() { Tenure::Given } else { Tenure::Replaceable }
    }
}

/// A wait that is looked at every so often, by work that may never sleep.
struct Pace<'a> {
    wait: Wait<'a>,
    spent: usize,
    polled: Option<Instant>,
}

impl Pace<'_> {
    #[inline]
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes;
        if self.spent < SLICE {
            return Ok(());
        }
        self.spent = 0;
        if self.polled.get_or_insert_with(Instant::now).elapsed() >= Wait::POLL_EVERY {
            self.wait.poll();
            self.polled = None;
        }
        self.wait.check().map(drop)
    }
}

impl Lease {
    fn len(&self) -> usize {
        match &self.source {
            Source::Remote(_, span) => span.len,
            Source::Local(parcel) => parcel.buffer.len(),
        }
    }

    /// Checks `part` against the tensor, and against the dtype and the shape of any destination.
    pub fn select(&self, part: &Part, into: Option<(DType, &[usize])>) -> Result<Selection<'_>> {
        let dtype = self.dtype();
        let len = self.len();
        let select = || {
            let other = into.map_or(dtype, |it| it.0);
            ensure!(
                other == dtype,
                InvalidArgument,
                "it is {dtype}, but the destination is {other}"
            );
            let (shape, runs) =
                part.lay_out((dtype, &self.header.shape, len), into.map(|it| it.1))?;
            let bytes = if dtype == DType::String { len } else { shape.bytes(dtype)? };
            Ok(Selection { lease: self, shape, bytes, runs })
        };
        select().map_err(|error| self.explain(error))
    }

    fn explain(&self, error: tensorlane_base::Error) -> tensorlane_base::Error {
        self.endpoint.receive_error(self.key.get(), error)
    }
}

impl Target<'_> {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Borrowed(bytes) => bytes,
        }
    }

    /// The buffer that it was given, or else an empty one.
    pub fn into_buffer(self) -> BufferMut {
        if let Self::Owned(buffer) = self { buffer } else { BufferMut::default() }
    }
}

impl Endpoint {
    /// Reads parts into new tensors in registered memory.
    pub fn fetch_new(&self, parts: Vec<Selection<'_>>, wait: Wait<'_>) -> Result<Vec<Tensor>> {
        let mut reads = Vec::with_capacity(parts.len());
        for part in parts {
            let room = Target::Owned(self.with_backpressure(wait).allocate(part.bytes)?);
            reads.push((part, room));
        }
        self.fetch(&mut reads, wait)?;
        let tensor = |(part, into): (Selection<'_>, Target<'_>)| {
            raw::from_parts(part.lease.dtype(), part.shape, into.into_buffer().freeze())
                .map_err(|it| part.lease.explain(it))
        };
        reads.into_iter().map(tensor).collect()
    }

    /// Reads each part into its target, which must have its size.
    pub fn fetch(&self, reads: &mut [(Selection<'_>, Target<'_>)], wait: Wait<'_>) -> Result<()> {
        let total = reads.iter().fold(0usize, |sum, it| sum.saturating_add(it.0.bytes));
        let mut unmapped = VecDeque::new();
        let pace = &mut Pace { wait, spent: 0, polled: None };
        for (index, (part, into)) in reads.iter_mut().enumerate() {
            assert_eq!(part.bytes, into.bytes().len());
            let copied = self.copy_if_mapped(part, into.bytes(), total, pace);
            unmapped.extend((!copied.map_err(|error| part.lease.explain(error))?).then_some(index));
        }
        let mut flying = VecDeque::new();
        let outcome = self.read_in_batches(reads, unmapped, &mut flying, pace);
        let Err(error) = outcome else { return Ok(()) };
        for batch in flying {
            let (part, into) = &mut reads[batch.read];
            let key = part.lease.key.get();
            let (outcome, _) = give_up(self.lock()?, key, batch.id, batch.tenure(), error.clone());
            if let (None, Outcome::Filled(it) | Outcome::Failed(_, Some(it))) =
                (batch.staged, outcome)
            {
                *into = Target::Owned(it.buffer);
            }
        }
        Err(error)
    }

    fn copy_if_mapped(
        &self,
        part: &mut Selection<'_>,
        into: &mut [u8],
        total: usize,
        pace: &mut Pace<'_>,
    ) -> Result<bool> {
        let (owner, mapped) = match &part.lease.source {
            Source::Local(parcel) => (self.rank(), Some(parcel.buffer.clone())),
            Source::Remote(hold, span) => {
                (hold.offer.0, self.lock()?.machine.view_lease(hold.offer.0, *span)?)
            }
        };
        let Some(from) = mapped else { return Ok(false) };
        while let Some(Run { from: start, to, len }) = part.runs.next_within(SLICE) {
            // Stores that pass the cache by are worth their fence only in a long run.
            copy_piece(
                &mut into[to..][..len],
                &from[start..][..len],
                if len < 4096 { 0 } else { total },
            );
            pace.spend(len + 64)?;
        }
        // The bytes were right only if the lease has lasted.
        self.lock()?.machine.check_lease(owner).map(|()| true)
    }

    fn read_in_batches(
        &self,
        reads: &mut [(Selection<'_>, Target<'_>)],
        mut due: VecDeque<usize>,
        flying: &mut VecDeque<Batch>,
        pace: &mut Pace<'_>,
    ) -> Result<()> {
        loop {
            while let Some(read) = due.pop_front() {
                let (part, into) = &mut reads[read];
                let batch =
                    self.post_batch(read, part, into).map_err(|error| part.lease.explain(error))?;
                // One that lands in its target has that until it ends.
                due.extend(batch.as_ref().filter(|it| it.staged.is_some()).map(|_| read));
                flying.extend(batch);
                if flying.len() >= WINDOW {
                    break;
                }
            }
            let Some(batch) = flying.pop_front() else { return Ok(()) };
            let tenure = batch.tenure();
            let Batch { id, read, staged } = batch;
            let (Selection { lease, .. }, into) = &mut reads[read];
            let (ended, _) = conclude_with(self.lock()?, lease.key.get(), id, pace.wait, tenure);
            let (landed, outcome) = match ended {
                Outcome::Filled(it) => (Some(it.buffer), Ok(())),
                Outcome::Failed(error, it) => (it.map(|it| it.buffer), Err(error)),
                other => (None, Err(failure(other))),
            };
            match (landed, staged) {
                (Some(stage), Some(runs)) if outcome.is_ok() => {
                    runs.iter().for_each(|it| {
                        copy_bytes(
                            &mut into.bytes()[it.to..][..it.len],
                            &stage[it.from..][..it.len],
                        )
                    });
                }
                (Some(buffer), None) => {
                    *into = Target::Owned(buffer);
                    due.push_front(read);
                }
                _ => {}
            }
            outcome.and_then(|()| pace.spend(STAGED)).map_err(|error| lease.explain(error))?;
        }
    }

    /// `None` if the part has been posted to its end.
    fn post_batch(
        &self,
        read: usize,
        part: &mut Selection<'_>,
        into: &mut Target<'_>,
    ) -> Result<Option<Batch>> {
        let Source::Remote(hold, whole) = &part.lease.source else { return Ok(None) };
        let is_direct =
            matches!(into, Target::Owned(it) if self.0.arena.home(it.place()).is_some());
        let room = if is_direct { usize::MAX } else { STAGED };
        let mut used = 0;
        let mut segments = SmallVec::new();
        let mut staged = Vec::new();
        while let Some(run) = (segments.len() < BATCH && used < room)
            .then(|| part.runs.next_within(room - used))
            .flatten()
        {
            let from =
                Span { offset: whole.offset.saturating_add(run.from), len: run.len, ..*whole };
            segments.push(Segment { from, at: if is_direct { run.to } else { used } });
            staged.extend((!is_direct).then_some(Run { from: used, ..run }));
            used += run.len;
        }
        let buffer = match into {
            _ if segments.is_empty() => return Ok(None),
            Target::Owned(buffer) if is_direct => std::mem::take(buffer),
            _ => self.allocate(used)?,
        };
        let header = Header { dtype: DType::U8, shape: Shape::new(&[buffer.len()])? };
        let id = self.lock()?.machine.read_segments(
            hold.offer,
            segments,
            Destination { header, buffer },
        );
        Ok(Some(Batch { id, read, staged: (!is_direct).then_some(staged) }))
    }
}

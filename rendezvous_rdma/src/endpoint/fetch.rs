//! Reading parts of many leased tensors at once.
//!
//! What can be mapped is copied with no lock held. The rest is posted in batches, a window of them
//! at a time, so that the wire stays busy and no list grows with the number of runs.

use std::collections::VecDeque;
use std::time::Instant;

use smallvec::SmallVec;
use tensorlane_base::{Result, Wait, bail, ensure};
use tensorlane_memory_registry::HostArrayMut;
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape};
use tensorlane_transport::{Segment, Span, copy_piece};

use super::conclude::{Reclaim, conclude, failure, give_up};
use super::handle::Endpoint;
use super::lease::{Lease, LeasedBytes};
use crate::parcel::{Destination, Header};
use crate::protocol::{read, view};
use crate::publish::part::Part;
use crate::publish::runs::{Run, Runs};
use crate::request::{Outcome, RequestId};

/// The most runs in a batch, and batches in flight.
const BATCH: usize = 4096;
const WINDOW: usize = 16;
/// The bytes of a batch that has to be bounced. The window of them stays in the cache.
const BOUNCED: usize = 256 << 10;
/// The bytes that are copied between looks at the deadline, counting a cache line more for each run.
const SLICE: usize = 4 << 20;

/// Where a part goes.
pub enum Target<'a> {
    /// Reads land in it if it is registered memory. After an error it is replaced if they still may.
    Owned(BufferMut),
    /// It is written only during the call.
    Borrowed(&'a mut [u8]),
    /// The same, with any strides.
    Array(HostArrayMut<'a>),
}

/// What one leased tensor gives to a destination.
pub struct ShardRead<'a> {
    pub lease: &'a Lease,
    pub runs: Runs,
}

/// A part of a published tensor, checked against it.
pub struct Selection<'a> {
    /// Names the tensor in errors, and has its dtype.
    pub lease: &'a Lease,
    pub part: Part,
    /// That of the destination.
    pub shape: Shape,
    /// Its size.
    pub bytes: usize,
    /// One, unless the tensor is sharded.
    pub shards: SmallVec<[ShardRead<'a>; 1]>,
}

/// The index of a read, and that of one of its shards.
type Cursor = (usize, usize);

struct Batch {
    id: RequestId,
    cursor: Cursor,
    /// Where its runs go, if it is bounced.
    bounced: Option<Vec<Run>>,
}

impl Batch {
    fn reclaim(&self) -> Reclaim {
        if self.bounced.is_some() { Reclaim::Nothing } else { Reclaim::AnyBuffer }
    }
}

/// A wait that is looked at every so often, by work that may never sleep.
pub struct DeadlineChecks<'a> {
    wait: Wait<'a>,
    spent: usize,
    polled: Option<Instant>,
}

impl<'a> DeadlineChecks<'a> {
    pub fn new(wait: Wait<'a>) -> Self {
        Self { wait, spent: 0, polled: None }
    }

    #[inline]
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes;
        if self.spent < SLICE {
            return Ok(());
        }
        self.spent = 0;
        self.look()
    }

    /// Fails if the wait has ended, or has been interrupted.
    pub fn look(&mut self) -> Result<()> {
        if self.polled.get_or_insert_with(Instant::now).elapsed() >= Wait::POLL_EVERY {
            self.wait.poll();
            self.polled = None;
        }
        self.wait.check().map(drop)
    }
}

impl Lease {
    fn len(&self) -> usize {
        match &self.bytes {
            LeasedBytes::Local(parcel) => parcel.buffer.len(),
            _ => self.span().map_or(0, |it| it.len),
        }
    }

    /// Checks `part` against the tensor, and against the dtype and the shape of any destination.
    pub(super) fn select(
        &self,
        part: &Part,
        into: Option<(DType, &[usize])>,
    ) -> Result<Selection<'_>> {
        let select = || {
            let len = self.len();
            let shape = shape_of(part, &self.header, into)?;
            let bytes =
                if self.dtype() == DType::String { len } else { shape.bytes(self.dtype())? };
            let runs = part.runs(self.shape(), len, &shape)?;
            let shards = [ShardRead { lease: self, runs }].into();
            Ok(Selection { lease: self, part: part.clone(), shape, bytes, shards })
        };
        select().map_err(|error| self.explain(error))
    }

    /// Whether its bytes can be copied where they are, with no transfer.
    pub(super) fn is_mapped(&self) -> Result<bool> {
        let LeasedBytes::Remote(hold, span) = &self.bytes else { return Ok(true) };
        let transfers = &mut self.endpoint.lock()?.machine.transfers;
        Ok(view::of_lease(transfers, &hold.of(*span))?.is_some())
    }
}

/// Checks `part` against a tensor, and against the dtype and the shape of any destination. Gives its shape.
pub fn shape_of(part: &Part, whole: &Header, into: Option<(DType, &[usize])>) -> Result<Shape> {
    let dtype = whole.dtype;
    let other = into.map_or(dtype, |it| it.0);
    ensure!(other == dtype, InvalidArgument, "it is {dtype}, but the destination is {other}");
    part.shape_in(dtype, &whole.shape, into.map(|it| it.1))
}

impl Target<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Owned(buffer) => buffer.len(),
            Self::Borrowed(bytes) => bytes.len(),
            Self::Array(array) => array.byte_len(),
        }
    }

    /// Writes one run of a fetch of `total` bytes.
    #[inline]
    pub fn write(&mut self, at: usize, run: &[u8], total: usize) {
        let bytes: &mut [u8] = match self {
            Self::Owned(buffer) => buffer,
            Self::Borrowed(bytes) => bytes,
            Self::Array(array) => return array.unpack_part(at, run),
        };
        // Non-temporal stores are worth their fence only in a long run.
        copy_piece(&mut bytes[at..][..run.len()], run, if run.len() < 4096 { 0 } else { total });
    }

    /// The buffer that it was given, or else an empty one.
    pub fn into_buffer(self) -> BufferMut {
        if let Self::Owned(buffer) = self { buffer } else { BufferMut::default() }
    }
}

impl Endpoint {
    /// Reads each part into its target, which must have its size.
    pub(super) fn fetch(
        &self,
        reads: &mut [(Selection<'_>, Target<'_>)],
        wait: Wait<'_>,
    ) -> Result<()> {
        let total = reads.iter().fold(0usize, |sum, it| sum.saturating_add(it.0.bytes));
        let mut unmapped = VecDeque::new();
        let checks = &mut DeadlineChecks::new(wait);
        for (index, (part, into)) in reads.iter_mut().enumerate() {
            assert_eq!(part.bytes, into.len());
            let mut first_unmapped = None;
            for (place, shard) in part.shards.iter_mut().enumerate() {
                let copied = self.copy_if_mapped(shard, into, total, checks);
                if !copied.map_err(|error| shard.lease.explain(error))? {
                    first_unmapped.get_or_insert((index, place));
                }
            }
            unmapped.extend(first_unmapped);
        }
        let mut in_flight = VecDeque::new();
        let outcome = self.read_in_batches(reads, unmapped, &mut in_flight, checks);
        let Err(error) = outcome else { return Ok(()) };
        for batch in in_flight {
            let (part, into) = &mut reads[batch.cursor.0];
            let key = part.shards[batch.cursor.1].lease.key.get();
            let (outcome, _) = give_up(self.lock()?, key, batch.id, batch.reclaim(), error.clone());
            if let (None, Outcome::Filled(it) | Outcome::Failed(_, Some(it))) =
                (batch.bounced, outcome)
            {
                *into = Target::Owned(it.buffer);
            }
        }
        Err(error)
    }

    fn copy_if_mapped(
        &self,
        part: &mut ShardRead<'_>,
        into: &mut Target<'_>,
        total: usize,
        checks: &mut DeadlineChecks<'_>,
    ) -> Result<bool> {
        let (lease, mapped) = match &part.lease.bytes {
            LeasedBytes::Local(parcel) => (None, Some(parcel.buffer.clone())),
            LeasedBytes::OnGpu(_) => bail!(Internal, "it is in a GPU's memory"),
            LeasedBytes::Remote(hold, span) => {
                let lease = hold.of(*span);
                let transfers = &mut self.lock()?.machine.transfers;
                part.lease.check_owner(transfers, lease.owner)?;
                (Some(lease), view::of_lease(transfers, &lease)?)
            }
        };
        let Some(from) = mapped else { return Ok(false) };
        while let Some(Run { from: start, to, len }) = part.runs.next_within(SLICE) {
            into.write(to, &from[start..][..len], total);
            checks.spend(len + 64)?;
        }
        // The bytes were right only if the lease has lasted.
        let transfers = &mut self.lock()?.machine.transfers;
        transfers.check_rank(self.rank())?;
        lease.map_or(Ok(()), |it| part.lease.check_owner(transfers, it.owner)).map(|()| true)
    }

    fn read_in_batches(
        &self,
        reads: &mut [(Selection<'_>, Target<'_>)],
        mut due: VecDeque<Cursor>,
        in_flight: &mut VecDeque<Batch>,
        checks: &mut DeadlineChecks<'_>,
    ) -> Result<()> {
        loop {
            while let Some(cursor) = due.pop_front() {
                let (part, into) = &mut reads[cursor.0];
                let Some(shard) = part.shards.get_mut(cursor.1) else { continue };
                let batch = self.post_batch(cursor, shard, into);
                let Some(batch) = batch.map_err(|error| shard.lease.explain(error))? else {
                    due.push_front((cursor.0, cursor.1 + 1));
                    continue;
                };
                // A batch that lands in its target holds that, so the next one must wait for it.
                due.extend(batch.bounced.is_some().then_some(cursor));
                in_flight.push_back(batch);
                if in_flight.len() >= WINDOW || self.0.arena.available() < 2 * BOUNCED {
                    break;
                }
            }
            let Some(batch) = in_flight.pop_front() else { return Ok(()) };
            let reclaim = batch.reclaim();
            let Batch { id, cursor, bounced } = batch;
            let (part, into) = &mut reads[cursor.0];
            let lease = part.shards[cursor.1].lease;
            let (ended, _) = conclude(self.lock()?, lease.key.get(), id, checks.wait, reclaim);
            let (landed, outcome) = match ended {
                Outcome::Filled(it) => (Some(it.buffer), Ok(())),
                Outcome::Failed(error, it) => (it.map(|it| it.buffer), Err(error)),
                other => (None, Err(failure(other))),
            };
            match (landed, bounced) {
                (Some(bounce), Some(runs)) if outcome.is_ok() => {
                    runs.iter().for_each(|it| into.write(it.to, &bounce[it.from..][..it.len], 0));
                }
                (Some(buffer), None) => {
                    *into = Target::Owned(buffer);
                    due.push_front(cursor);
                }
                _ => {}
            }
            outcome.and_then(|()| checks.spend(BOUNCED)).map_err(|error| lease.explain(error))?;
        }
    }

    /// `None` if the shard has been posted to its end.
    fn post_batch(
        &self,
        cursor: Cursor,
        part: &mut ShardRead<'_>,
        into: &mut Target<'_>,
    ) -> Result<Option<Batch>> {
        let LeasedBytes::Remote(hold, whole) = &part.lease.bytes else { return Ok(None) };
        let is_direct =
            matches!(into, Target::Owned(it) if self.0.arena.home(it.place()).is_some());
        let room = if is_direct { usize::MAX } else { BOUNCED };
        let mut used = 0;
        let mut segments = SmallVec::new();
        let mut bounced = Vec::<Run>::new();
        while let Some(run) = (segments.len() < BATCH && used < room)
            .then(|| part.runs.next_within(room - used))
            .flatten()
        {
            let from =
                Span { offset: whole.offset.saturating_add(run.from), len: run.len, ..*whole };
            segments.push(Segment { from, at: if is_direct { run.to } else { used } });
            let onward = Run { from: used, ..run };
            if !is_direct && !bounced.last_mut().is_some_and(|last| last.absorb(onward)) {
                bounced.push(onward);
            }
            used += run.len;
        }
        if segments.is_empty() {
            return Ok(None);
        }
        let bounce = (!is_direct).then(|| self.allocate(used)).transpose()?;
        let lease = hold.of(*whole);
        let transfers = &mut self.lock()?.machine.transfers;
        part.lease.check_owner(transfers, lease.owner)?;
        let buffer = match into {
            Target::Owned(buffer) if is_direct => std::mem::take(buffer),
            _ => bounce.unwrap_or_default(),
        };
        let destination = Destination::owned(Header::of_bytes(buffer.len())?, buffer);
        let id = read::start_segments(transfers, lease, segments, destination);
        Ok(Some(Batch { id, cursor, bounced: (!is_direct).then_some(bounced) }))
    }
}

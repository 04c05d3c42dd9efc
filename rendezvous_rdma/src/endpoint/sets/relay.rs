//! Readers that pass on what they read, so that a publisher's link carries it only once.
//!
//! Readers that ask for the same parts of the same version form a chain, in the order in which they enlist at
//! the first publisher. What they read is one stream of bytes, cut into chunks. Each reader publishes the chunks
//! that it has as a set of its own, whose version is their number, and the next one follows it a chunk behind.
//! A reader whose leader goes or gives up turns to an earlier one, and at last to the publishers.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;
use tensorlane_base::{Context, Rank, Result, Wait, ensure, error};
use tensorlane_cluster::coordination::{Blocking, ReadDigest, RelayOffer};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use super::holding::Holding;
use super::publish::{SetEntry, SetMember};
use crate::endpoint::fetch::{DeadlineChecks, Selection, Target};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::lease::Lease;
use crate::publish::PRIVATE_NAMES;
use crate::publish::part::Part;
use crate::wire::Wanted;

/// Each reader in a chain adds the time of a chunk or two, so chunks are as small as is efficient.
const MIN_CHUNK: usize = 256 << 10;
const MAX_CHUNKS: usize = 256;

type Reads<'a, 'b> = [(Selection<'a>, Target<'b>)];

/// What one open set passes on. That ends when it drops.
pub struct Relay {
    endpoint: Endpoint,
    /// The rank that keeps the order of the readers.
    registrar: Rank,
    /// The id of each offer.
    offered: Mutex<BTreeMap<ReadDigest, u64>>,
}

fn name_of(id: u64) -> String {
    format!("{PRIVATE_NAMES}relay {id:x}")
}

fn digest_of(ids: &[u64], reads: &Reads<'_, '_>) -> ReadDigest {
    let mut hash = Sha256::new_with_prefix(format!("{ids:?}"));
    reads.iter().for_each(|(it, _)| hash.update(format!("{:?}{:?}", it.lease.name(), it.part)));
    *hash.finalize().first_chunk().expect("a digest has 32 bytes")
}

impl Relay {
    pub fn new(manifest: &Lease) -> Self {
        let registrar = manifest.key.get().peer;
        Self { endpoint: manifest.endpoint.clone(), registrar, offered: Mutex::default() }
    }

    /// As [`Endpoint::fetch`]. `ids` are those of the publications that are read.
    pub fn fetch(&self, ids: &[u64], reads: &mut Reads<'_, '_>, wait: Wait<'_>) -> Result<()> {
        let endpoint = &self.endpoint;
        let Some(buffers) = self.chunk_buffers(reads) else { return endpoint.fetch(reads, wait) };
        let digest = digest_of(ids, reads);
        let id = getrandom::u64().map_err(io::Error::from)?;
        // An open set offers the same bytes only once.
        if *self.offered.lock().entry(digest).or_insert(id) != id {
            drop(buffers);
            return endpoint.fetch(reads, wait);
        }
        let name = name_of(id);
        // A follower must find the set. If this fails, reading from the publishers says why.
        let leaders = endpoint
            .publish_set(&name, 0, 1, &[], wait)
            .and_then(|()| endpoint.lock()?.enlist(self.registrar, digest, id, wait))
            .unwrap_or_default();
        let mut chain = Chain { endpoint, name, leaders, holding: None, chunks: Vec::new() };
        chain.run(buffers, reads, wait).inspect_err(|_| self.withdraw(digest, id))
    }

    /// Memory for every chunk, unless relaying would gain nothing or take most of what the arena has left.
    fn chunk_buffers(&self, reads: &Reads<'_, '_>) -> Option<Vec<BufferMut>> {
        let total = reads.iter().try_fold(0usize, |sum, it| sum.checked_add(it.0.bytes))?;
        let mut shards = reads.iter().flat_map(|it| &it.0.shards);
        let is_worthwhile = (MIN_CHUNK..=self.endpoint.0.arena.available() / 2).contains(&total)
            && !reads.iter().any(|it| it.0.part.is_placed())
            && shards.any(|it| it.lease.is_mapped() == Ok(false));
        let chunk = total.div_ceil(MAX_CHUNKS).next_multiple_of(MIN_CHUNK);
        let allocate = |start| self.endpoint.allocate(chunk.min(total - start)).ok();
        is_worthwhile.then(|| (0..total).step_by(chunk).map(allocate).collect())?
    }

    fn withdraw(&self, digest: ReadDigest, id: u64) {
        self.offered.lock().remove(&digest);
        // Either fails only if the world has closed, which ends the offer too.
        let _ = self.endpoint.withdraw(&name_of(id));
        let _ = self.endpoint.lock().map(|mut it| it.unlist(self.registrar, digest, id));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        for (digest, id) in std::mem::take(self.offered.get_mut()) {
            self.withdraw(digest, id);
        }
    }
}

/// The bytes of one read's destination that are in a chunk, and where they start there.
struct Cut {
    read: usize,
    range: Range<usize>,
    start: usize,
}

/// The next `len` bytes of the stream. `position` is a read, and a place in its destination.
fn next_cuts(reads: &Reads<'_, '_>, position: &mut (usize, usize), len: usize) -> Vec<Cut> {
    let mut cuts = Vec::new();
    let mut start = 0;
    while start < len {
        let (read, at) = *position;
        let bytes = reads[read].0.bytes;
        let end = bytes.min(at + len - start);
        cuts.push(Cut { read, range: at..end, start });
        start += end - at;
        *position = if end == bytes { (read + 1, 0) } else { (read, end) };
    }
    cuts
}

/// One reader's place in a chain.
struct Chain<'a> {
    endpoint: &'a Endpoint,
    name: String,
    /// Readers that came earlier. The last one is followed.
    leaders: Vec<RelayOffer>,
    /// The chunks that it was last known to have.
    holding: Option<Holding>,
    /// Those that this reader has, each with its name.
    chunks: Vec<(String, Tensor)>,
}

impl Chain<'_> {
    fn run(
        &mut self,
        buffers: Vec<BufferMut>,
        reads: &mut Reads<'_, '_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let total = buffers.iter().map(|it| it.len()).sum();
        let mut position = (0usize, 0);
        let mut checks = DeadlineChecks::new(wait);
        for buffer in buffers {
            // No one chunk's wait may be long enough to look for an interrupt.
            checks
                .look()
                .context(|| format!("fetching '{:.80}'", reads[position.0].0.lease.name()))?;
            let len = buffer.len();
            let cuts = next_cuts(reads, &mut position, len);
            let buffer = self.read_chunk(buffer, reads, &cuts, wait)?;
            let chunk = raw::from_parts(DType::U8, Shape::new(&[len])?, buffer.freeze())?;
            self.pass_on(chunk.clone(), wait)?;
            for Cut { read, range, start } in cuts {
                reads[read].1.write(
                    range.start,
                    &raw::buffer(&chunk)[start..][..range.len()],
                    total,
                );
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, chunk: Tensor, wait: Wait<'_>) -> Result<()> {
        self.chunks.push((self.chunks.len().to_string(), chunk));
        let entries =
            self.chunks.iter().map(|(name, it)| SetEntry::new(name, SetMember::Host(it.into())));
        self.endpoint.publish_set(
            &self.name,
            self.chunks.len() as u64,
            1,
            &Vec::from_iter(entries),
            wait,
        )
    }

    fn read_chunk(
        &mut self,
        mut buffer: BufferMut,
        reads: &mut Reads<'_, '_>,
        cuts: &[Cut],
        wait: Wait<'_>,
    ) -> Result<BufferMut> {
        let len = buffer.len();
        while let Some(&leader) = self.leaders.last() {
            match self.read_from_leader(leader, buffer, wait) {
                Ok(buffer) => return Ok(buffer),
                Err(error) => tracing::debug!(leader.rank, %error, "a relay has ended"),
            }
            wait.check().map_err(|error| {
                let name = reads[cuts[0].read].0.lease.name();
                let rank = leader.rank;
                let what = format_args!("fetching '{name:.80}' from rank {rank}, which relays it");
                error.context(what).caused_by(rank)
            })?;
            self.leaders.pop();
            self.holding = None;
            // A read that was given up may still land in the last one.
            buffer = self.endpoint.with_backpressure(wait).allocate(len)?;
        }
        self.read_from_publishers(buffer, reads, cuts, wait)
    }

    fn read_from_leader(
        &mut self,
        leader: RelayOffer,
        buffer: BufferMut,
        wait: Wait<'_>,
    ) -> Result<BufferMut> {
        let index = self.chunks.len();
        ensure!(leader.rank != self.endpoint.rank(), Internal, "a reader cannot follow itself");
        if self.holding.as_ref().is_none_or(|it| it.listings.len() <= index) {
            let wanted = Wanted::Progress(index as u64 + 1);
            self.holding =
                Some(self.endpoint.hold_set(leader.rank, &name_of(leader.id), wanted, wait)?);
        }
        let listing = self.holding.as_ref().and_then(|it| it.listings.get(index));
        let lease = &listing.ok_or_else(|| error!(Internal, "it lacks chunk {index}"))?.lease;
        let selection = lease.select(&Part::all(), Some((DType::U8, &[buffer.len()])))?;
        let mut read = [(selection, Target::Owned(buffer))];
        self.endpoint.fetch(&mut read, wait)?;
        let [(_, target)] = read;
        Ok(target.into_buffer())
    }

    fn read_from_publishers(
        &self,
        buffer: BufferMut,
        reads: &mut Reads<'_, '_>,
        cuts: &[Cut],
        wait: Wait<'_>,
    ) -> Result<BufferMut> {
        let mut shards = SmallVec::new();
        let mut counts = Vec::new();
        for Cut { read, range, start } in cuts {
            let of_read = &mut reads[*read].0.shards;
            of_read.iter_mut().for_each(|it| it.runs.confine(range.clone(), *start));
            counts.push(of_read.len());
            shards.append(of_read);
        }
        let bytes = buffer.len();
        let lease = reads[cuts[0].read].0.lease;
        let selection =
            Selection { lease, part: Part::all(), shape: Shape::new(&[bytes])?, bytes, shards };
        let mut read = [(selection, Target::Owned(buffer))];
        self.endpoint.fetch(&mut read, wait)?;
        // The next chunk takes up their runs where this one has left them.
        let [(selection, target)] = read;
        let mut shards = selection.shards.into_iter();
        for (cut, count) in cuts.iter().zip(counts) {
            reads[cut.read].0.shards.extend(shards.by_ref().take(count));
        }
        Ok(target.into_buffer())
    }
}

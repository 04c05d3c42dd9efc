//! All that the machine knows of one other rank.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use slab::Slab;
use tensorlane_base::{Error, Rank, Result, error};
use tensorlane_tensor::Buffer;
use tensorlane_transport::Read;

use super::connect::Refusals;
use super::gpu::GpuOffer;
use super::publish::Set;
use super::request::RequestId;
use crate::parcel::OfferId;
use crate::wire::{Names, Notice};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Unknown,
    /// Trying the peer's `lane`. Each flag says that one end has seen it connect.
    Trying {
        ours: bool,
        theirs: bool,
    },
    Ready,
    Down,
}

/// Memory that a peer may be reading. Only a release, a decline or a fence frees it.
pub struct Offered {
    pub buffer: Buffer,
    /// What is on offer in place of `buffer`, if anything.
    pub gpu: Option<Arc<GpuOffer>>,
    /// The tensors that `buffer` lists, if it is a set's manifest.
    pub set: Option<Arc<Set>>,
    /// Whether closing waits for it: the peer has neither received it nor only leased it.
    pub owed: bool,
    /// Its name, if the user should hear of it never being received.
    pub name: Option<CompactString>,
    pub request: Option<RequestId>,
}

/// Something that waits for room on the wire.
pub enum Queued {
    Expose(u64),
    /// With its name, if it holds a whole tensor of the user's.
    Message(Box<[u8]>, Option<CompactString>),
}

#[derive(Default)]
pub struct Peer {
    pub stage: Stage,
    pub lane: usize,
    /// Why earlier lanes were passed over.
    pub refusals: Refusals,
    /// Why the peer has gone or is going. The first cause is kept.
    pub cause: Option<Error>,
    /// Every item that it will ever send has arrived.
    pub ended: bool,
    /// It has been sent our `Closing`.
    pub knows_of_closing: bool,

    pub names: Names,
    pub backlog: VecDeque<Queued>,
    pub notices: Vec<Notice>,
    /// It is in the machine's `unflushed` list.
    pub listed: bool,
    pub exposed: HashSet<u64>,
    pub offers: Slab<Offered>,
    /// How many of `offers` are `owed`.
    pub owed: usize,
    /// Items sent that are not known to have left its table.
    pub unconsumed: usize,

    /// Its items in our tables.
    pub unmatched: usize,
    /// Its items that have left our tables since we last told it.
    pub consumed: usize,
    pub reading: usize,
    /// Those of its reads that a full provider gave back.
    pub waiting_reads: VecDeque<Read>,
    /// Its offers that we hold as leases, each with the count of the lease and its reads.
    pub leases: HashMap<OfferId, usize>,
}

impl Peer {
    /// Fails if the peer has gone or is going.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.cause.clone().map_or(Ok(()), Err)
    }
}

/// Peers by rank. One that is never used costs a pointer.
pub struct Peers {
    known: Vec<Option<Box<Peer>>>,
    unknown: Peer,
}

impl Peers {
    pub fn new(size: usize) -> Self {
        Self { known: (0..size).map(|_| None).collect(), unknown: Peer::default() }
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.known.len()).filter(|&rank| self.known[rank].is_some())
    }

    pub fn lanes_in_use(&self) -> Vec<usize> {
        let ready = self.known.iter().flatten().filter(|peer| peer.stage == Stage::Ready);
        ready.map(|peer| peer.lane).collect()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.known.iter_mut().flatten().map(Box::as_mut)
    }
}

impl Index<Rank> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, rank: Rank) -> &Peer {
        self.known.get(rank).and_then(Option::as_deref).unwrap_or(&self.unknown)
    }
}

impl IndexMut<Rank> for Peers {
    #[inline]
    fn index_mut(&mut self, rank: Rank) -> &mut Peer {
        #[cold]
        fn new() -> Box<Peer> {
            Box::default()
        }
        self.known[rank].get_or_insert_with(new)
    }
}

/// The user's tensors that were sent and will never be received.
#[derive(Default)]
pub struct Undelivered {
    count: usize,
    first: Option<Error>,
}

impl Undelivered {
    pub fn add(&mut self, name: &str, rank: Rank, why: &Error) {
        self.count += 1;
        let what = format_args!("'{name:.80}' to rank {rank}");
        self.first.get_or_insert_with(|| why.clone().context(what));
    }

    pub fn report(&mut self) -> Result<()> {
        let Self { count, first: Some(first) } = std::mem::take(self) else { return Ok(()) };
        Err(match count {
            1 => first.context("a tensor was not delivered"),
            _ => first.context(format_args!("{count} tensors were not delivered; the first")),
        })
    }
}

pub fn left(rank: Rank) -> Error {
    error!(Unavailable, "rank {rank} has left the job").caused_by(rank)
}

//! The exchange that opens every call, whose pattern depends only on the size of the group.
//!
//! Up to 16 members each simply tell every other, in [`exchange`]. More use Bruck's all-gather with that
//! radix, in [`bruck`], where a member passes on only what agreed with its own call, so that after the
//! last round it knows that all agree.
//!
//! A message is a signature and the payloads that its sender has so far. Those follow in a message of
//! their own if they are large enough to be worth reading in place.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::{SmallVec, smallvec};
use tensorlane_base::{Error, ErrorKind, Rank, Result, error, list_ranks};
use tensorlane_rendezvous_rdma::{Awaited, INLINE_LIMIT};
use tensorlane_tensor::{Buffer, BufferMut, Heap};

use crate::call::Signature;
use crate::layout::Layout;
use crate::session::Wire;

pub const RADIX: usize = 16;
pub const INLINE: usize = INLINE_LIMIT - Signature::LEN;
/// Over a network, copying this much costs less than a second message.
const JOINED: usize = 16 << 10;

/// The messages of a [`exchange`], by member, at one distance from each other. A group keeps it from call to call.
#[derive(Default)]
pub struct Openings {
    words: Vec<u64>,
    stride: usize,
}

impl Openings {
    /// Makes room for payloads of `len`, and gives this member's message.
    #[inline(always)]
    pub fn open(&mut self, layout: &Layout, len: usize, ours: Signature, own: &[u8]) -> &[u8] {
        self.stride = (Signature::LEN + len).next_multiple_of(16);
        if self.words.len() < layout.size() * self.stride / 8 {
            self.words.resize(layout.size() * self.stride / 8, 0);
        }
        let message = self.row(layout.me, own.len());
        message[..Signature::LEN].copy_from_slice(&ours.0);
        message[Signature::LEN..].copy_from_slice(own);
        message
    }

    #[inline]
    fn row(&mut self, member: usize, len: usize) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[member * self.stride..][..Signature::LEN + len]
    }

    /// Keeps the message of `member`, who is `rank` and owes a payload of `len`.
    #[inline(always)]
    pub fn store(&mut self, member: usize, len: usize, rank: Rank, message: &[u8]) -> Result<()> {
        let row = self.row(member, len);
        if row.len() != message.len() {
            return Err(wrong_length(rank));
        }
        row.copy_from_slice(message);
        Ok(())
    }

    #[inline]
    pub fn payload(&self, member: usize, len: usize) -> &[u8] {
        &cast_slice(&self.words)[member * self.stride + Signature::LEN..][..len]
    }
}

/// Whether a payload of this size goes in one message with its signature.
#[inline]
pub fn is_joined(wire: &Wire<'_>, len: usize) -> bool {
    len <= if wire.layout.hosts.len() > 1 { JOINED } else { INLINE }
}

/// Leaves in `openings` each member's payload, which is `len` long or else empty. `then` runs between
/// sending and receiving.
#[inline(always)]
pub fn exchange(
    wire: &mut Wire<'_>,
    ours: Signature,
    (openings, own): (&mut Openings, &[u8]),
    (len, gives): (usize, impl Fn(usize) -> bool),
    then: impl FnOnce(&mut Wire<'_>) -> Result<()>,
) -> Result<()> {
    let layout = wire.layout;
    let me = wire.layout.me;
    let message = openings.open(layout, len, ours, own);
    wire.endpoint.send_to_each(wire.key(me), layout.others.iter().copied(), message)?;
    then(wire)?;
    fill(wire, ours, openings, (len, gives))
}

/// The second half of a [`exchange`], which receives the other members' rows.
#[inline(always)]
pub fn fill(
    wire: &Wire<'_>,
    ours: Signature,
    openings: &mut Openings,
    (len, gives): (usize, impl Fn(usize) -> bool),
) -> Result<()> {
    let layout = wire.layout;
    let me = wire.layout.me;
    receive_openings(
        wire,
        &mut Awaited::from_slice(&layout.others),
        ours,
        false,
        |rank, message| {
            let member = layout.ranks.iter().position(|&it| it == rank).unwrap_or(me);
            openings.store(member, if gives(member) { len } else { 0 }, rank, message)
        },
    )
}

/// By member.
pub type Payloads = SmallVec<[Buffer; 4]>;

#[inline]
fn join<'a>(wire: &Wire<'_>, parts: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Buffer> {
    let mut joined = BufferMut::new(wire.endpoint, parts.clone().map(<[u8]>::len).sum())?;
    parts.fold(0, |at, part| {
        joined[at..][..part.len()].copy_from_slice(part);
        at + part.len()
    });
    Ok(joined.freeze())
}

/// Gives every member's payload, in a group of any size. `len` is the size of each, which follows from the signature.
pub fn bruck(
    wire: &mut Wire<'_>,
    ours: Signature,
    payload: Buffer,
    len: impl Fn(usize) -> usize,
) -> Result<Payloads> {
    let me = wire.layout.me;
    let size = wire.layout.size();
    let before = |member: usize, back: usize| {
        if back > member { member + size - back } else { member - back }
    };
    let mut payloads: Payloads = smallvec![Buffer::default(); size];
    payloads[me] = payload;
    // This member has the payloads of so many, from itself backwards.
    let mut known = 1;
    while known < size {
        let distances = (1..RADIX).map(|it| it * known).take_while(|&it| it < size);
        let carried = |sender, distance: usize| {
            (0..known.min(size - distance)).map(move |it| before(sender, it))
        };
        for distance in distances.clone() {
            let to = before(me, size - distance);
            let parts = carried(me, distance).map(|it| &*payloads[it]);
            if carried(me, distance).map(&len).sum::<usize>() <= INLINE {
                wire.send(to, &join(wire, [&ours.0[..]].into_iter().chain(parts))?)?;
            } else {
                wire.send(to, &join(wire, [&ours.0[..]].into_iter())?)?;
                wire.send(to, &if known == 1 { payloads[me].clone() } else { join(wire, parts)? })?;
            }
        }
        let senders: Vec<_> = distances.map(|it| before(me, it)).collect();
        let mut awaited: Awaited = senders.iter().map(|&it| wire.layout.ranks[it]).collect();
        let mut heads = BTreeMap::new();
        receive_openings(wire, &mut awaited, ours, known > 1, |rank, head| {
            heads.insert(rank, BufferMut::copy_of(&Heap, head)?.freeze());
            Ok(())
        })?;
        for sender in senders {
            let head = heads.remove(&wire.layout.ranks[sender]).unwrap_or_default();
            let members = carried(sender, before(me, sender));
            let (body, start) = match members.clone().map(&len).sum() {
                total if total <= INLINE => (head, Signature::LEN),
                total => (wire.receive(sender, total)?, 0),
            };
            let parts = members.map(|member| (member, len(member)));
            split((wire.layout.ranks[sender], &body), start, parts, &mut payloads)?;
        }
        known *= RADIX;
    }
    Ok(payloads)
}

/// Cuts a rank's message, from byte `at` on, into the payloads of some members, each with its length.
pub fn split(
    (rank, body): (Rank, &Buffer),
    mut at: usize,
    parts: impl Iterator<Item = (usize, usize)>,
    payloads: &mut [Buffer],
) -> Result<()> {
    for (member, len) in parts {
        payloads[member] = body.slice(at..at + len).ok_or_else(|| wrong_length(rank))?;
        at += len;
    }
    if at == body.len() { Ok(()) } else { Err(wrong_length(rank)) }
}

#[cold]
fn wrong_length(rank: Rank) -> Error {
    error!(Internal, "rank {rank}'s message has the wrong length")
}

/// Fails unless the `message` of `rank` opens the same call as ours.
#[inline(always)]
pub fn agree((me, ours): (Rank, Signature), rank: Rank, message: &[u8]) -> Result<()> {
    match Signature(message.first_chunk().copied().unwrap_or([u8::MAX; Signature::LEN])) {
        theirs if theirs == ours => Ok(()),
        theirs => Err(mismatch((me, ours), (rank, theirs))),
    }
}

/// Shows `take` the message of each of `awaited` whose call is the same as ours.
#[inline(always)]
fn receive_openings(
    wire: &Wire<'_>,
    awaited: &mut Awaited,
    ours: Signature,
    is_relayed: bool,
    mut take: impl FnMut(Rank, &[u8]) -> Result<()>,
) -> Result<()> {
    let heard = wire.endpoint.take_from_each(
        wire.key(wire.layout.me),
        awaited,
        wire.wait,
        |rank, message| {
            agree((wire.endpoint.rank(), ours), rank, message)?;
            take(rank, message)
        },
    );
    heard.map_err(|error| name_the_late(error, awaited.to_vec(), is_relayed))
}

#[cold]
fn name_the_late(error: Error, mut ranks: Vec<usize>, is_relayed: bool) -> Error {
    // One that names a rank is another member's, and has been through here.
    if error.kind() != ErrorKind::DeadlineExceeded || error.rank().is_some() {
        return error;
    }
    ranks.sort_unstable();
    let behind = if is_relayed { ", or for ranks that they wait for" } else { "" };
    let error = error!(DeadlineExceeded, "{error} waiting for {}{behind}", list_ranks(&ranks));
    ranks.into_iter().fold(error, Error::caused_by)
}

#[cold]
fn mismatch((me, ours): (Rank, Signature), (other, theirs): (Rank, Signature)) -> Error {
    let why = if !ours.has_layout_of(&theirs) {
        format!("rank {me} and rank {other} differ on its members, their order or the transport")
    } else if ours.has_call_of(&theirs) {
        format!("rank {other} called {theirs} too, but with another shape or final_op")
    } else {
        format!("rank {me} called {ours}, but rank {other} called {theirs}")
    };
    Error::new(ErrorKind::InvalidArgument, why)
}

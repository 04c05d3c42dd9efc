//! One call on one member: its memory, and its messages to the others.

use std::collections::VecDeque;
use std::ops::Range;

use tensorlane_base::{ErrorKind, Rank, Result, Wait, ensure};
use tensorlane_rendezvous_rdma::{Awaited, Channel, Endpoint, Key, Request, StepId, Take};
use tensorlane_tensor::{Buffer, BufferMut, DType, Heap, Shape, Tensor, raw};

use crate::arithmetic::Arithmetic;
use crate::call::{Call, Signature};
use crate::layout::Layout;

/// How much that it has offered a member may leave unread. Only this bounds its scratch memory.
const WINDOW: usize = 8 << 20;

pub struct Session<'a> {
    pub wire: Wire<'a>,
    pub call: Call,
    pub arithmetic: Option<Arithmetic>,
    /// `None` if it is what `output` holds at the start.
    pub input: Option<&'a [u8]>,
    /// The same bytes, if they may be kept past the call.
    pub shared: Option<&'a Buffer>,
    pub output: &'a mut [u8],
}

impl Session<'_> {
    #[inline]
    pub fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    /// Some of the input, where others can read it and nothing will overwrite it.
    #[inline]
    pub fn lend(&self, range: Range<usize>) -> Result<Buffer> {
        let shared =
            self.shared.filter(|it| it.place().is_some()).and_then(|it| it.slice(range.clone()));
        shared.map_or_else(
            || Ok(BufferMut::copy_of(self.wire.endpoint, &self.input()[range])?.freeze()),
            Ok,
        )
    }
}

/// Messages between two members arrive in order, so each is known by its turn.
pub struct Wire<'a> {
    pub endpoint: &'a Endpoint,
    pub layout: &'a Layout,
    channel: StepId,
    subject: &'a str,
    terms: u32,
    pub wait: Wait<'a>,
    /// The offers of each batch that has not been waited for, and their bytes.
    unread: VecDeque<(Vec<Request<()>>, usize)>,
}

fn wrap(bytes: Buffer) -> Result<Tensor> {
    raw::from_parts(DType::U8, Shape::new(&[bytes.len()])?, bytes)
}

impl<'a> Wire<'a> {
    #[inline]
    pub fn new(
        endpoint: &'a Endpoint,
        layout: &'a Layout,
        channel: StepId,
        subject: &'a str,
        terms: u32,
        wait: Wait<'a>,
    ) -> Self {
        Self { endpoint, layout, channel, subject, terms, wait, unread: VecDeque::new() }
    }

    #[inline]
    pub fn sign(&self, call: Call) -> Signature {
        call.sign(self.layout.hash, self.terms)
    }

    #[inline]
    pub fn key(&self, member: usize) -> Key<'a> {
        Key {
            peer: self.layout.ranks[member],
            channel: Channel::Step(self.channel),
            name: self.subject,
        }
    }

    /// Never waits.
    #[inline]
    pub fn send(&mut self, to: usize, bytes: &Buffer) -> Result<()> {
        let key = self.key(to);
        let tensor = wrap(bytes.clone())?;
        let Some((offers, total)) = self.unread.back_mut() else {
            return self.endpoint.send(key, &tensor, self.wait);
        };
        offers.push(self.endpoint.start_send(key, &tensor, self.wait)?);
        *total += bytes.len();
        Ok(())
    }

    /// Waits until earlier batches have been read, if they fill the window. The others can always
    /// finish a batch without this member's next.
    pub fn start_batch(&mut self) -> Result<()> {
        while self.unread.iter().map(|batch| batch.1).sum::<usize>() > WINDOW {
            for mut offer in self.unread.pop_front().into_iter().flat_map(|batch| batch.0) {
                match offer.wait(self.wait) {
                    // Either the group is poisoned and the cause is on its way, or the reader has
                    // gone.
                    Err(error) if error.kind() == ErrorKind::Unavailable => {}
                    outcome => outcome?,
                }
            }
        }
        self.unread.push_back(Default::default());
        Ok(())
    }

    /// The next message from a member, in place if it can be. It must hold `len` bytes.
    #[inline]
    pub fn receive(&self, from: usize, len: usize) -> Result<Buffer> {
        self.check(from, len, self.endpoint.recv(self.key(from), Take::View, self.wait)?)
    }

    /// As `receive`, for a caller who is done with the bytes at once, and does not use the endpoint.
    #[inline]
    pub fn receive_with(&self, from: usize, len: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        let mut awaited = Awaited::from_slice(&[self.layout.ranks[from]]);
        self.endpoint.take_from_each(self.key(from), &mut awaited, self.wait, |rank, bytes| {
            match is_usable(rank, bytes, len)? {
                true => take(bytes),
                false => take(&BufferMut::copy_of(&Heap, bytes)?),
            }
            Ok(())
        })
    }

    /// Starts each read at once, so that they overlap with the work on the first.
    pub fn receive_all(&self, wanted: impl Iterator<Item = (usize, usize)>) -> Result<Arrivals> {
        let start =
            |(from, len)| Ok((from, len, self.endpoint.start_recv(self.key(from), Take::View)?));
        wanted.map(start).collect::<Result<_>>().map(Arrivals)
    }

    #[inline]
    fn check(&self, from: usize, len: usize, message: Tensor) -> Result<Buffer> {
        let bytes = raw::into_parts(message).2;
        let rank = self.layout.ranks[from];
        match is_usable(rank, &bytes, len)? {
            true => Ok(bytes),
            false => Ok(BufferMut::copy_of(self.endpoint, &bytes)?.freeze()),
        }
    }
}

/// Fails unless a message has `len` bytes, and says whether they are aligned.
#[inline]
fn is_usable(rank: Rank, bytes: &[u8], len: usize) -> Result<bool> {
    ensure!(
        bytes.len() == len,
        Internal,
        "rank {rank} sent {} bytes in place of {len}",
        bytes.len()
    );
    // Elements need an alignment of at most 8, and one that divides their total size.
    Ok(bytes.as_ptr().addr().is_multiple_of(1 << len.trailing_zeros().min(3)))
}

pub struct Arrivals(VecDeque<(usize, usize, Request<Tensor>)>);

impl Arrivals {
    pub fn next(&mut self, wire: &Wire<'_>) -> Result<Buffer> {
        let (from, len, mut receive) =
            self.0.pop_front().expect("only what was asked for is taken");
        wire.check(from, len, receive.conclude(wire.wait)?)
    }
}

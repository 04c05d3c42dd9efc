//! The messages that two ranks exchange through a provider.
//!
//! ```text
//! message = head [notice:u32* padding] [scope] [len name padding] dim* body
//! head    = kind:u8 notices:u8 channel:u8 dtype:u8 rank:u8 location:u8 slot:u16
//! body    = INLINE: bytes    REMOTE: offer region offset len    ERROR, ABORT: report
//!           REQUEST: offer start end    FRAGMENT: region offset len    RESUME: count
//!           CHUNK: stream start offer region offset len    REPEAT: stream offer region offset len
//!           FIELDS: start total bytes
//!           PIECE: call signature:16 bytes, and then bytes, nothing, or offer region offset len
//! ```
//!
//! Integers are little-endian, and one 64-bit word unless marked. Everything starts on a word, since
//! a processor stalls when it loads a word that was just stored in pieces. `slot` picks a known
//! name, or with its top bit says that a new one follows. A piece has its strand in place of a dtype,
//! and its location says which of the three bodies it has. A tensor of records has the fields that were last
//! described, which takes as many messages as the text needs.
//!
//! A tensor of up to 40 bytes, or the offer of a vector with one release piggybacked, takes at most 56
//! bytes: one cache line of a shared-memory ring.

use std::ops::Range;

use compact_str::CompactString;
use tensorlane_base::{Error, Rank, Report};
use tensorlane_tensor::{DType, Fields, Shape};
use tensorlane_transport::{MAX_MESSAGE, MessageBuffer, Span};

use super::names::Names;
use crate::key::{Channel, Key, MAX_NAME, StepId};
use crate::parcel::{Body, Chunk, Header, Item, Location, Offer, OfferId, StreamId};
use crate::piece::{CallKey, Label, PieceBody};

/// A tensor of up to this many bytes rides inside its offer. Beyond it a read is faster.
pub const INLINE_LIMIT: usize = 1024;
/// The most notices in one message.
pub const MAX_NOTICES: usize = 16;
/// How many consumed items one [`Notice::Consumed`] stands for.
pub const CONSUMED_BATCH: usize = 256;

const _: () = {
    let prefix = 8 + 4 * MAX_NOTICES;
    let key = 16 + MAX_NAME;
    assert!(prefix + key + 8 * Shape::MAX_DIMS + INLINE_LIMIT <= MAX_MESSAGE);
    assert!(prefix + key + 32 + Report::MAX_MESSAGE <= MAX_MESSAGE);
};

/// Where the fields of the head start, in bits.
pub(super) const COUNT: u32 = 8;
pub(super) const CHANNEL: u32 = 16;
pub(super) const DTYPE: u32 = 24;
pub(super) const RANK: u32 = 32;
const LOCATION: u32 = 40;
pub(super) const SLOT: u32 = 48;

pub(super) const INLINE: u8 = 0;
pub(super) const REMOTE: u8 = 1;
const ERROR: u8 = 2;
const LOOKUP: u8 = 3;
const ABORT: u8 = 4;
const CLOSING: u8 = 5;
const NOTICES: u8 = 6;
const REQUEST: u8 = 7;
const FRAGMENT: u8 = 8;
pub(super) const PIECE: u8 = 9;
const CHUNK: u8 = 10;
const REPEAT: u8 = 11;
const RESUME: u8 = 12;
const FIELDS: u8 = 13;
const UNMAP: u8 = 14;

/// The locations of a piece.
const PIECE_INLINE: u8 = 0;
const PIECE_PUSHED: u8 = 1;
const PIECE_OFFERED: u8 = 2;
const PIECE_AWAITED: u8 = 3;

/// Which version of a published set to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// Whichever is published now.
    Current,
    /// This one, if it is the latest or has been kept.
    Exactly(u64),
    /// This one or a later one, which is waited for.
    AtLeast(u64),
}

/// What a lookup is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Tensor,
    Set(Version),
    /// As [`Version::AtLeast`], but it fails once the set is not published.
    Progress(u64),
    /// The earlier lookup under the same key has been given up.
    Nothing,
}

impl Wanted {
    fn emit(self) -> [u64; 2] {
        match self {
            Self::Tensor => [0, 0],
            Self::Nothing => [1, 0],
            Self::Set(Version::Current) => [2, 0],
            Self::Set(Version::Exactly(version)) => [3, version],
            Self::Set(Version::AtLeast(version)) => [4, version],
            Self::Progress(version) => [5, version],
        }
    }

    fn parse(words: [u64; 2]) -> Option<Self> {
        let sets = [Version::Current, Version::Exactly(words[1]), Version::AtLeast(words[1])];
        [Self::Tensor, Self::Nothing, Self::Progress(words[1])]
            .into_iter()
            .chain(sets.map(Self::Set))
            .find(|it| it.emit() == words)
    }
}

/// What a receiver tells a sender. Notices ride on whatever message goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The offer was received and its memory is no longer needed.
    Released(OfferId),
    /// The offer will never be received and its memory is no longer needed.
    Declined(OfferId),
    /// The offer was received as a view; a release follows when that drops.
    Viewed(OfferId),
    /// Another [`CONSUMED_BATCH`] items have left the receiver's table.
    Consumed,
}

impl Notice {
    #[inline]
    pub(super) fn pack(self) -> u32 {
        match self {
            Self::Released(offer) => offer << 2,
            Self::Declined(offer) => offer << 2 | 1,
            Self::Viewed(offer) => offer << 2 | 2,
            Self::Consumed => 3,
        }
    }

    #[inline]
    pub(super) fn unpack(bytes: [u8; 4]) -> Self {
        let packed = u32::from_le_bytes(bytes);
        let offer = packed >> 2;
        match packed & 3 {
            0 => Self::Released(offer),
            1 => Self::Declined(offer),
            2 => Self::Viewed(offer),
            _ => Self::Consumed,
        }
    }
}

/// A message to encode.
#[derive(Clone, Copy)]
pub enum Outgoing<'a> {
    Inline(&'a Key<'a>, DType, &'a Shape, &'a [u8]),
    Remote(&'a Key<'a>, DType, &'a Shape, Offer),
    /// How much is written of a tensor whose offer is to come.
    Fragment(&'a Key<'a>, &'a Header, Span),
    Chunk(&'a Key<'a>, &'a Header, Chunk),
    /// The offer of a whole tensor whose stream may have delivered it already.
    Repeat(&'a Key<'a>, &'a Header, StreamId, Offer),
    Piece(&'a Label, PieceBody<'a>),
    Error(&'a Key<'a>, &'a Error),
    Lookup(&'a Key<'a>, Wanted),
    /// For some bytes of an offer that is in a GPU's memory.
    Request(&'a Key<'a>, OfferId, &'a Range<usize>),
    /// The sender wants to free this region of its GPU's memory.
    Unmap(&'a Key<'a>, u64),
    Abort(StepId, &'a Error),
    /// The sender will offer nothing more, and declines whatever it is offered.
    Closing,
    Notices,
    /// The first on a wire that can break: so many of the receiver's messages have arrived before.
    Resume(u64),
    /// Up to `INLINE_LIMIT` bytes of a description of fields, with where they start and its whole length.
    Fields(usize, usize, &'a [u8]),
}

impl<'a> Outgoing<'a> {
    /// The shape of its tensor, if that is of records.
    #[inline(always)]
    pub fn records(self) -> Option<&'a Shape> {
        let (dtype, shape) = match self {
            Self::Inline(_, dtype, shape, _) | Self::Remote(_, dtype, shape, _) => (dtype, shape),
            Self::Fragment(_, header, _)
            | Self::Chunk(_, header, _)
            | Self::Repeat(_, header, ..) => (header.dtype, &header.shape),
            _ => return None,
        };
        (dtype == DType::Record).then_some(shape)
    }
}

/// A decoded message.
pub enum Incoming<'a> {
    Item(Key<'a>, Item<'a>),
    Fragment(Key<'a>, Header, Span),
    Chunk(Key<'a>, Header, Chunk),
    Repeat(Key<'a>, Header, StreamId, Offer),
    Piece(Label, PieceBody<'a>),
    Lookup(Key<'a>, Wanted),
    Request(Key<'a>, OfferId, Range<usize>),
    Unmap(Key<'a>, u64),
    Abort(StepId, Error),
    Closing,
    Notices,
    Resume(u64),
}

const NEW_NAME: u16 = 1 << 15;

struct Writer<'a> {
    buffer: &'a mut MessageBuffer,
    len: usize,
}

impl Writer<'_> {
    #[inline(always)]
    fn word(&mut self, word: u64) {
        self.bytes(&word.to_le_bytes());
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        self.buffer[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    /// Writes what a key needs beyond the head, and gives its part of the head.
    #[inline(always)]
    fn key(&mut self, key: &Key<'_>, names: &mut Names) -> u64 {
        let index = Names::index_of(key.name);
        let head = self.channel(key.channel) | (index as u64) << SLOT;
        let evicted = match names.slot(index) {
            Some((known, _)) if *known != key.name => known,
            _ => return head,
        };
        *evicted = key.name.into();
        self.word(key.name.len() as u64);
        self.bytes(key.name.as_bytes());
        self.len = self.len.next_multiple_of(8);
        head | u64::from(NEW_NAME) << SLOT
    }

    #[inline(always)]
    fn channel(&mut self, channel: Channel) -> u64 {
        let (code, scope) = match channel {
            Channel::User => return 0,
            Channel::Control => return 1 << CHANNEL,
            Channel::Step(step) => (2, step.0),
            Channel::Publish(token) => (3, token),
            Channel::Staging(token) => (4, token),
        };
        self.word(scope);
        code << CHANNEL
    }

    #[inline(always)]
    fn header(&mut self, dtype: DType, shape: &Shape) -> u64 {
        for &dim in shape.iter() {
            self.word(dim as u64);
        }
        (dtype as u64) << DTYPE | (shape.len() as u64) << RANK
    }

    #[inline(always)]
    fn span(&mut self, span: Span) {
        self.word(span.region);
        self.word(span.offset as u64);
        self.word(span.len as u64);
    }

    #[inline(always)]
    fn offer(&mut self, offer: Offer) {
        self.word(offer.id.into());
        self.span(offer.span);
    }

    #[inline(always)]
    fn piece(&mut self, label: &Label, body: PieceBody<'_>) -> u64 {
        let head = self.channel(Channel::Step(label.call.step));
        self.word(label.call.number);
        self.bytes(&label.signature);
        let location = match body {
            PieceBody::Inline(bytes) => {
                self.bytes(bytes);
                PIECE_INLINE
            }
            PieceBody::Pushed => PIECE_PUSHED,
            PieceBody::Offered { offer, is_waiting } => {
                self.offer(offer);
                if is_waiting { PIECE_AWAITED } else { PIECE_OFFERED }
            }
        };
        head | u64::from(label.strand) << DTYPE | u64::from(location) << LOCATION
    }

    fn error(&mut self, error: &Error) {
        self.bytes(&postcard::to_stdvec(&Report::from(error)).expect("a report always serialises"));
    }
}

/// Writes a message. Messages must be sent in the order in which they were encoded.
#[inline(always)]
pub fn encode<'a>(
    buffer: &'a mut MessageBuffer,
    names: &mut Names,
    notices: &[Notice],
    message: Outgoing<'_>,
) -> &'a [u8] {
    let mut out = Writer { buffer, len: 8 };
    for pair in notices.chunks(2) {
        out.word(pair.iter().rfold(0, |word, notice| word << 32 | u64::from(notice.pack())));
    }
    let (kind, head) = match message {
        Outgoing::Inline(key, dtype, shape, bytes) => {
            let head = out.key(key, names) | out.header(dtype, shape);
            out.bytes(bytes);
            (INLINE, head)
        }
        Outgoing::Remote(key, dtype, shape, offer) => {
            let head = out.key(key, names) | out.header(dtype, shape);
            out.offer(offer);
            (REMOTE, head | (offer.location as u64) << LOCATION)
        }
        Outgoing::Fragment(key, header, span) => {
            let head = out.key(key, names) | out.header(header.dtype, &header.shape);
            out.span(span);
            (FRAGMENT, head)
        }
        Outgoing::Chunk(key, header, Chunk { stream, start, offer }) => {
            let head = out.key(key, names) | out.header(header.dtype, &header.shape);
            out.word(stream);
            out.word(start as u64);
            out.offer(offer);
            (CHUNK, head)
        }
        Outgoing::Repeat(key, header, stream, offer) => {
            let head = out.key(key, names) | out.header(header.dtype, &header.shape);
            out.word(stream);
            out.offer(offer);
            (REPEAT, head)
        }
        Outgoing::Piece(label, body) => (PIECE, out.piece(label, body)),
        Outgoing::Error(key, error) => {
            let head = out.key(key, names);
            out.error(error);
            (ERROR, head)
        }
        Outgoing::Lookup(key, wanted) => {
            let head = out.key(key, names);
            wanted.emit().into_iter().for_each(|it| out.word(it));
            (LOOKUP, head)
        }
        Outgoing::Unmap(key, region) => {
            let head = out.key(key, names);
            out.word(region);
            (UNMAP, head)
        }
        Outgoing::Request(key, offer, range) => {
            let head = out.key(key, names);
            [offer.into(), range.start as u64, range.end as u64]
                .into_iter()
                .for_each(|it| out.word(it));
            (REQUEST, head)
        }
        Outgoing::Abort(step, error) => {
            let head = out.channel(Channel::Step(step));
            out.error(error);
            (ABORT, head)
        }
        Outgoing::Closing => (CLOSING, 0),
        Outgoing::Notices => (NOTICES, 0),
        Outgoing::Resume(count) => {
            out.word(count);
            (RESUME, 0)
        }
        Outgoing::Fields(start, total, part) => {
            out.word(start as u64);
            out.word(total as u64);
            out.bytes(part);
            (FIELDS, 0)
        }
    };
    let head = head | u64::from(kind) | (notices.len() as u64) << COUNT;
    out.buffer[..8].copy_from_slice(&head.to_le_bytes());
    &out.buffer[..out.len]
}

/// A message whose parts have been found, and nothing more. Every method gives `None` if the
/// message is malformed.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    head: u64,
    notices: &'a [[u8; 4]],
    pub channel: Channel,
    pub name: &'a str,
    dims: &'a [[u8; 8]],
    fields: &'a Option<Fields>,
    body: &'a [u8],
}

#[inline(always)]
fn word(bytes: &mut &[u8]) -> Option<u64> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*word))
}

#[inline(always)]
fn span([region, offset, len]: [[u8; 8]; 3]) -> Span {
    let offset = usize::from_le_bytes(offset);
    let len = usize::from_le_bytes(len);
    Span { region: u64::from_le_bytes(region), offset, len }
}

#[inline(always)]
pub(super) fn offer(bytes: &[u8], location: Location) -> Option<Offer> {
    let (&[id, region, offset, len], []) = bytes.as_chunks() else { return None };
    let id = u32::try_from(u64::from_le_bytes(id)).ok().filter(|id| id >> 30 == 0)?;
    Some(Offer { id, span: span([region, offset, len]), location })
}

#[inline(always)]
fn padded<'a>(bytes: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    bytes.split_off(..len.next_multiple_of(8))?.get(..len)
}

impl<'a> Message<'a> {
    /// Parsing one message twice in a row does `names` no harm.
    #[inline(always)]
    pub fn parse(mut bytes: &'a [u8], names: &'a mut Names) -> Option<Self> {
        let head = word(&mut bytes)?;
        let byte = |at: u32| usize::from((head >> at) as u8);
        let notices = padded(&mut bytes, 4 * byte(COUNT))?.as_chunks().0;
        let channel = match byte(CHANNEL) {
            0 => Channel::User,
            1 => Channel::Control,
            2 => Channel::Step(StepId(word(&mut bytes)?)),
            3 => Channel::Publish(word(&mut bytes)?),
            4 => Channel::Staging(word(&mut bytes)?),
            _ => return None,
        };
        let slot = (head >> SLOT) as u16;
        if head as u8 == FIELDS {
            let start = word(&mut bytes)? as usize;
            let total = word(&mut bytes)? as usize;
            names.learn_fields(start, total, bytes)?;
        }
        let (name, fields) = names.slot(usize::from(slot & !NEW_NAME))?;
        if slot & NEW_NAME != 0 {
            let len = word(&mut bytes).filter(|&len| len <= MAX_NAME as u64)?;
            *name = CompactString::from_utf8(padded(&mut bytes, len as usize)?).ok()?;
        }
        let dims = bytes.split_off(..8 * byte(RANK))?.as_chunks().0;
        Some(Self { head, notices, channel, name, dims, fields, body: bytes })
    }

    #[inline(always)]
    pub fn notices(&self) -> impl Iterator<Item = Notice> + use<'a> {
        self.notices.iter().map(|&packed| Notice::unpack(packed))
    }

    /// Where the bytes are, if this is the offer of a tensor.
    #[inline(always)]
    pub fn body(&self) -> Option<Body<'a>> {
        match self.head as u8 {
            INLINE => Some(Body::Inline(self.body)),
            REMOTE => {
                let locations = [Location::Host, Location::Gpu, Location::GpuUnfinished];
                let location = *locations.get(usize::from((self.head >> LOCATION) as u8))?;
                offer(self.body, location).map(Body::Offered)
            }
            _ => None,
        }
    }

    /// The label and the body, if this is a piece.
    #[inline(always)]
    pub fn piece(&self) -> Option<(Label, PieceBody<'a>)> {
        let (PIECE, Channel::Step(step)) = (self.head as u8, self.channel) else { return None };
        let mut rest = self.body;
        let call = CallKey { step, number: word(&mut rest)? };
        let (&signature, rest) = rest.split_first_chunk()?;
        let body = match (self.head >> LOCATION) as u8 {
            PIECE_INLINE => PieceBody::Inline(rest),
            PIECE_PUSHED if rest.is_empty() => PieceBody::Pushed,
            location @ (PIECE_OFFERED | PIECE_AWAITED) => PieceBody::Offered {
                offer: offer(rest, Location::Host)?,
                is_waiting: location == PIECE_AWAITED,
            },
            _ => return None,
        };
        Some((Label { call, strand: (self.head >> DTYPE) as u8, signature }, body))
    }

    /// Whether the tensor has this dtype and shape, and there are no fields to compare.
    #[inline(always)]
    pub fn is(&self, dtype: DType, dims: &[usize]) -> bool {
        (self.head >> DTYPE) as u8 == dtype as u8
            && dtype != DType::Record
            && self.dims.iter().map(|&dim| usize::from_le_bytes(dim)).eq(dims.iter().copied())
    }

    /// The tensor's dtype and shape, which must agree with its `len` bytes.
    #[inline(always)]
    pub fn header(&self, len: usize) -> Option<Header> {
        self.any_header().filter(|Header { dtype, shape }| {
            dtype.size().is_none_or(|size| shape.elements().checked_mul(size) == Some(len))
        })
    }

    #[inline(always)]
    fn any_header(&self) -> Option<Header> {
        let dtype = DType::from_number(((self.head >> DTYPE) as u8).into())?;
        let shape = Shape::from_fn(self.dims.len(), |at| usize::from_le_bytes(self.dims[at]));
        let fields = self.fields.as_ref().filter(|_| dtype == DType::Record);
        Some(Header { dtype, shape: shape.ok()?.with_fields(fields) })
    }

    /// What the message from `peer` means.
    #[inline(always)]
    pub fn decode(&self, peer: Rank) -> Option<Incoming<'a>> {
        let key = Key { peer, channel: self.channel, name: self.name };
        let error = || postcard::from_bytes::<Report>(self.body).ok().map(Error::from);
        Some(match (self.head as u8, self.channel) {
            (INLINE | REMOTE, _) => {
                let body = self.body()?;
                Incoming::Item(key, Item::Tensor(self.header(body.len())?, body))
            }
            (FRAGMENT, Channel::User) => {
                let (words, []) = self.body.as_chunks() else { return None };
                Incoming::Fragment(key, self.any_header()?, span(words.try_into().ok()?))
            }
            (CHUNK, Channel::User) => {
                let mut rest = self.body;
                let stream = word(&mut rest)?;
                let start = word(&mut rest)? as usize;
                let chunk = Chunk { stream, start, offer: offer(rest, Location::Host)? };
                Incoming::Chunk(key, self.any_header()?, chunk)
            }
            (REPEAT, Channel::User) => {
                let mut rest = self.body;
                let stream = word(&mut rest)?;
                let offer = offer(rest, Location::Host)?;
                Incoming::Repeat(key, self.header(offer.span.len)?, stream, offer)
            }
            (PIECE, _) => self.piece().map(|(label, body)| Incoming::Piece(label, body))?,
            (RESUME, _) => Incoming::Resume(u64::from_le_bytes(self.body.try_into().ok()?)),
            (ERROR, _) => Incoming::Item(key, Item::Error(error()?)),
            (LOOKUP, Channel::Publish(_)) => {
                let (&[kind, version], []) = self.body.as_chunks() else { return None };
                Incoming::Lookup(key, Wanted::parse([kind, version].map(u64::from_le_bytes))?)
            }
            (REQUEST, Channel::Staging(_)) => {
                let (&[offer, start, end], []) = self.body.as_chunks() else { return None };
                let range = usize::from_le_bytes(start)..usize::from_le_bytes(end);
                Incoming::Request(key, u64::from_le_bytes(offer).try_into().ok()?, range)
            }
            (UNMAP, Channel::Staging(_)) => {
                Incoming::Unmap(key, u64::from_le_bytes(self.body.try_into().ok()?))
            }
            (ABORT, Channel::Step(step)) => Incoming::Abort(step, error()?),
            (CLOSING, _) => Incoming::Closing,
            (NOTICES | FIELDS, _) => Incoming::Notices,
            _ => return None,
        })
    }
}

/// Panics unless `bytes` are refused, or are a message whose sizes agree. Says which.
#[cfg(any(test, feature = "fuzz"))]
pub fn check(bytes: &[u8]) -> bool {
    let names = &mut Names::default();
    let Some(message) = Message::parse(bytes, names) else { return false };
    assert!(message.name.len() <= MAX_NAME && message.notices().count() <= bytes.len() / 4);
    let incoming = message.decode(1);
    if let Some(Incoming::Item(_, Item::Tensor(header, body))) = &incoming {
        let size = header.dtype.size();
        assert!(size.is_none_or(|size| size * header.shape.elements() == body.len()));
    }
    incoming.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Span = Span { region: 1, offset: 64, len: 4096 };
    const OFFER: Offer = Offer { id: 7, span: SPAN, location: Location::Host };

    fn key(name: &str) -> Key<'_> {
        Key { peer: 1, channel: Channel::User, name }
    }

    fn bytes(names: &mut Names, notices: &[Notice], message: Outgoing<'_>) -> Vec<u8> {
        encode(&mut [0; MAX_MESSAGE], names, notices, message).to_vec()
    }

    #[test]
    fn a_known_name_keeps_common_offers_within_a_cache_line() {
        let mut names = Names::default();
        let name = "a rather long name ".repeat(9);
        let key = key(&name);
        let long = Shape::new(&[1024]).unwrap();
        let short = Shape::new(&[10]).unwrap();
        let small = Outgoing::Inline(&key, DType::F32, &short, &[0; 40]);
        let large = Outgoing::Remote(&key, DType::F32, &long, OFFER);
        assert!(bytes(&mut names, &[], small).len() > name.len());
        assert!(bytes(&mut names, &[], small).len() <= 56);
        assert!(bytes(&mut names, &[Notice::Released(3)], large).len() <= 56);
    }

    #[test]
    fn names_survive_eviction_and_notices_ride_along() {
        let mut sender = Names::default();
        let mut receiver = Names::default();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let name = "n".repeat(rng.usize(..40)) + &"é".repeat(rng.usize(..40));
            let notices: Vec<_> = (0..rng.u32(..5)).map(|it| Notice::Declined(it << 20)).collect();
            let encoded =
                bytes(&mut sender, &notices, Outgoing::Lookup(&key(&name), Wanted::Tensor));
            let message = Message::parse(&encoded, &mut receiver).unwrap();
            assert!(message.name == name && message.notices().eq(notices));
        }
    }

    #[test]
    fn a_damaged_offer_is_refused_or_still_consistent() {
        let key = key("x");
        let shape = Shape::new(&[32, 32]).unwrap();
        let offer = Outgoing::Remote(&key, DType::F32, &shape, OFFER);
        let whole = bytes(&mut Names::default(), &[Notice::Viewed(1)], offer);
        assert!(check(&whole) && (0..whole.len()).all(|len| !check(&whole[..len])));
        let mut rng = fastrand::Rng::with_seed(2);
        let mut refused = 0;
        for _ in 0..50_000 {
            let mut damaged = whole.clone();
            (0..3).for_each(|_| damaged[rng.usize(..whole.len())] = rng.u8(..) >> rng.u8(..8));
            refused += usize::from(!check(&damaged));
        }
        assert!(refused > 25_000);
    }
}

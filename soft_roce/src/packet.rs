//! RoCEv2 packets of the reliable-connection and datagram services: what lies between the UDP
//! header and the invariant CRC. Section numbers are those of the InfiniBand Architecture
//! Specification, volume 1.

use std::ops::Add;
use std::time::Duration;

use smallvec::SmallVec;
use tensorlane_tensor::SharedBytes;

/// The UDP port that RoCE NICs send to.
pub const PORT: u16 = 4791;
/// The base transport header (9.2).
pub const BASE_HEADER: usize = 12;
/// The smallest path MTU, which is the most payload in a path's packets.
pub const MIN_MTU: usize = 256;
/// The most payload in any packet.
pub const MAX_MTU: usize = 4096;
/// The longest packet: a WRITE with its range, immediate data and a full payload.
pub const MAX_PACKET: usize = BASE_HEADER + 16 + 4 + MAX_MTU;
/// Queue pair, packet sequence and message sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = 0xff_ffff;

/// Full membership of the default partition.
pub const PARTITION: u16 = 0xffff;
/// The hop limit of every path.
pub const HOPS: u8 = 64;

/// Whether a path may have this MTU.
pub fn is_mtu(bytes: usize) -> bool {
    bytes.is_power_of_two() && (MIN_MTU..=MAX_MTU).contains(&bytes)
}

/// A packet sequence number. It wraps, so two can be compared only by their distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    pub fn new(number: u32) -> Self {
        Self(number & NUMBER_MASK)
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// How far this is past `other`. The half of all numbers that precede it count as earlier
    /// (9.7.1).
    #[inline]
    pub fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }

    #[inline]
    pub fn is_before(self, other: Self) -> bool {
        self.since(other) < 0
    }
}

impl Add<usize> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, count: usize) -> Self {
        Self::new(self.0.wrapping_add(count as u32))
    }
}

/// How many packets carry `len` bytes. An empty message takes one.
#[inline]
pub fn packets_for(len: usize, mtu: usize) -> usize {
    len.div_ceil(mtu).max(1)
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub first: bool,
    pub last: bool,
}

impl Part {
    /// The place of a packet with this opcode, counted from its operation's first. SEND and WRITE
    /// both number theirs first, middle, last, last with immediate, only, only with immediate.
    #[inline]
    fn of(step: u8) -> Self {
        Self { first: matches!(step, 0 | 4 | 5), last: step >= 2 }
    }

    /// The inverse of [`of`](Self::of).
    #[inline]
    fn step(self, has_immediate: bool) -> u8 {
        match (self.first, self.last) {
            (first, false) => u8::from(!first),
            (false, true) => 2 + u8::from(has_immediate),
            (true, true) => 4 + u8::from(has_immediate),
        }
    }
}

/// An atomic operation on eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Stores `swap` if the value is `compare`.
    CompareSwap {
        /// The value that is expected.
        compare: u64,
        /// Its replacement.
        swap: u64,
    },
    /// Adds this, wrapping round.
    FetchAdd(u64),
}

/// What a READ or a WRITE names: the RDMA extended transport header (9.3.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRange {
    pub address: u64,
    pub rkey: u32,
    pub len: usize,
}

impl RemoteRange {
    /// What is left without the first `bytes`.
    #[inline]
    pub fn skip(self, bytes: usize) -> Self {
        let address = self.address.wrapping_add(bytes as u64);
        Self { address, rkey: self.rkey, len: self.len - bytes }
    }
}

/// What an acknowledgement says (9.7.5.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack,
    /// An RNR NAK: no receive is posted. Holds the code for [`not_ready_wait`].
    NotReady(u8),
    OutOfSequence,
    InvalidRequest,
    AccessError,
    OperationalError,
}

impl Syndrome {
    fn parse(byte: u8) -> Option<Self> {
        Some(match byte & 0x7f {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::NotReady(byte & 0x1f),
            0x60 => Self::OutOfSequence,
            0x61 => Self::InvalidRequest,
            0x62 => Self::AccessError,
            0x63 => Self::OperationalError,
            _ => return None,
        })
    }

    fn emit(self) -> u8 {
        match self {
            // All ones: this responder gives no end-to-end credits.
            Self::Ack => 0x1f,
            Self::NotReady(code) => 0x20 | code,
            Self::OutOfSequence => 0x60,
            Self::InvalidRequest => 0x61,
            Self::AccessError => 0x62,
            Self::OperationalError => 0x63,
        }
    }
}

/// The least wait that a receiver-not-ready code asks for (9.7.5.2.8).
pub fn not_ready_wait(code: u8) -> Duration {
    let tens_of_microseconds = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

/// What follows the base header. Only a last part can have immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Send {
        part: Part,
        immediate: Option<u32>,
        payload: &'a [u8],
    },
    Write {
        part: Part,
        /// Of the whole message. Only a first part has it.
        range: Option<RemoteRange>,
        immediate: Option<u32>,
        payload: &'a [u8],
    },
    Read(RemoteRange),
    Atomic {
        address: u64,
        rkey: u32,
        operation: Atomic,
    },
    /// Part of the response to a READ. A middle part does not carry `msn`.
    Response {
        part: Part,
        msn: u32,
        payload: &'a [u8],
    },
    Acknowledge {
        syndrome: Syndrome,
        /// The message sequence number: how many requests the responder has completed.
        msn: u32,
    },
    AtomicAcknowledge {
        msn: u32,
        original: u64,
    },
    /// A SEND of the unreliable datagram service.
    Datagram {
        qkey: u32,
        source_qpn: u32,
        immediate: Option<u32>,
        payload: &'a [u8],
    },
    /// A request that we never serve, such as a SEND with invalidate, by its opcode.
    Unsupported(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub dest_qpn: u32,
    pub psn: Psn,
    /// The AckReq bit.
    pub wants_ack: bool,
    /// The seven reserved bits after that, which a NIC sends as 0 and ignores. In a READ or an
    /// atomic for a device like ours, they count the others that its sender has outstanding.
    pub outstanding: u8,
    /// The SE bit, which asks for a completion event at the receiver.
    pub solicited: bool,
    pub body: Body<'a>,
}

/// The extended headers, which are at most an atomic's seven words.
type Extension = SmallVec<[u32; 7]>;

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

#[inline]
fn word(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

#[inline]
fn double_word(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}

#[inline]
fn remote_range(bytes: &mut &[u8]) -> Option<RemoteRange> {
    let address = double_word(bytes)?;
    let rkey = word(bytes)?;
    Some(RemoteRange { address, rkey, len: word(bytes)? as usize })
}

#[inline]
fn halves(value: u64) -> [u32; 2] {
    [(value >> 32) as u32, value as u32]
}

/// The queue pair that a datagram is for, read before anything else is checked.
#[inline]
pub fn dest_qpn(datagram: &[u8]) -> Option<u32> {
    Some(word(&mut datagram.get(4..)?)? & NUMBER_MASK)
}

impl<'a> Body<'a> {
    /// Takes from `rest` what a packet with this opcode holds.
    #[inline]
    fn parse(opcode: u8, rest: &mut &'a [u8]) -> Option<Self> {
        Some(match opcode {
            0x00..=0x05 => {
                let immediate = if matches!(opcode, 3 | 5) { Some(word(rest)?) } else { None };
                Self::Send { part: Part::of(opcode), immediate, payload: std::mem::take(rest) }
            }
            0x06..=0x0b => {
                let part = Part::of(opcode - 0x06);
                let range = if part.first { Some(remote_range(rest)?) } else { None };
                let immediate = if matches!(opcode, 9 | 11) { Some(word(rest)?) } else { None };
                Self::Write { part, range, immediate, payload: std::mem::take(rest) }
            }
            0x0c => Self::Read(remote_range(rest)?),
            0x0d..=0x10 => {
                let part = Part { first: matches!(opcode, 0x0d | 0x10), last: opcode >= 0x0f };
                let msn = if opcode == 0x0e { 0 } else { word(rest)? & NUMBER_MASK };
                Self::Response { part, msn, payload: std::mem::take(rest) }
            }
            0x11 => {
                let word = word(rest)?;
                let syndrome = Syndrome::parse((word >> 24) as u8)?;
                Self::Acknowledge { syndrome, msn: word & NUMBER_MASK }
            }
            0x12 => {
                let word = word(rest)?;
                Syndrome::parse((word >> 24) as u8).filter(|&it| it == Syndrome::Ack)?;
                Self::AtomicAcknowledge { msn: word & NUMBER_MASK, original: double_word(rest)? }
            }
            0x13 | 0x14 => {
                let address = double_word(rest)?;
                let rkey = word(rest)?;
                let swap = double_word(rest)?;
                let compare = double_word(rest)?;
                let operation = match opcode {
                    0x13 => Atomic::CompareSwap { compare, swap },
                    _ => Atomic::FetchAdd(swap),
                };
                Self::Atomic { address, rkey, operation }
            }
            0x15..=0x1f => {
                *rest = &[];
                Self::Unsupported(opcode)
            }
            0x64 | 0x65 => {
                let qkey = word(rest)?;
                let source_qpn = word(rest)? & NUMBER_MASK;
                let immediate = if opcode == 0x65 { Some(word(rest)?) } else { None };
                Self::Datagram { qkey, source_qpn, immediate, payload: std::mem::take(rest) }
            }
            _ => return None,
        })
    }

    /// Gives the opcode, and adds the headers that follow the base one to `words`.
    #[inline]
    fn headers(&self, words: &mut Extension) -> u8 {
        let acknowledge =
            |syndrome: Syndrome, msn: u32| u32::from(syndrome.emit()) << 24 | msn & NUMBER_MASK;
        let put_range = |words: &mut Extension, range: RemoteRange| {
            words.extend(halves(range.address));
            words.extend([range.rkey, range.len as u32]);
        };
        match *self {
            Self::Send { part, immediate, .. } => {
                words.extend(immediate);
                part.step(immediate.is_some())
            }
            Self::Write { part, range, immediate, .. } => {
                range.into_iter().for_each(|range| put_range(words, range));
                words.extend(immediate);
                0x06 + part.step(immediate.is_some())
            }
            Self::Read(range) => {
                put_range(words, range);
                0x0c
            }
            Self::Atomic { address, rkey, operation } => {
                let (opcode, swap, compare) = match operation {
                    Atomic::CompareSwap { compare, swap } => (0x13, swap, compare),
                    Atomic::FetchAdd(addend) => (0x14, addend, 0),
                };
                words.extend(halves(address));
                words.push(rkey);
                words.extend(halves(swap));
                words.extend(halves(compare));
                opcode
            }
            Self::Response { part: Part { first: false, last: false }, .. } => 0x0e,
            Self::Response { part, msn, .. } => {
                words.push(acknowledge(Syndrome::Ack, msn));
                if part.last { 0x0f + u8::from(part.first) } else { 0x0d }
            }
            Self::Acknowledge { syndrome, msn } => {
                words.push(acknowledge(syndrome, msn));
                0x11
            }
            Self::AtomicAcknowledge { msn, original } => {
                words.push(acknowledge(Syndrome::Ack, msn));
                words.extend(halves(original));
                0x12
            }
            Self::Datagram { qkey, source_qpn, immediate, .. } => {
                words.extend([qkey, source_qpn]);
                words.extend(immediate);
                0x64 + u8::from(immediate.is_some())
            }
            Self::Unsupported(opcode) => opcode,
        }
    }
}

impl<'a> Packet<'a> {
    /// One that asks for neither an acknowledgement nor an event.
    #[inline]
    pub fn new(dest_qpn: u32, psn: Psn, body: Body<'a>) -> Self {
        Self { dest_qpn, psn, wants_ack: false, outstanding: 0, solicited: false, body }
    }

    /// `None` if it is malformed, or is of another service, version or partition.
    #[inline]
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        if !bytes.len().is_multiple_of(4) || bytes.len() > MAX_PACKET {
            return None;
        }
        let rest = &mut bytes;
        let [opcode, flags, partition @ ..] = take::<4>(rest)?;
        let dest_qpn = word(rest)? & NUMBER_MASK;
        let sequence = word(rest)?;
        if flags & 0x0f != 0 || u16::from_be_bytes(partition) | 0x8000 != PARTITION {
            return None;
        }
        *rest = &rest[..rest.len().checked_sub(usize::from(flags >> 4 & 3))?];
        let body = Body::parse(opcode, rest)?;
        let psn = Psn::new(sequence);
        let wants_ack = sequence >> 31 == 1;
        let outstanding = (sequence >> 24) as u8 & 0x7f;
        let solicited = flags >> 7 == 1;
        rest.is_empty().then_some(Self { dest_qpn, psn, wants_ack, outstanding, solicited, body })
    }

    #[inline]
    pub fn payload(&self) -> SharedBytes<'a> {
        match self.body {
            Body::Send { payload, .. }
            | Body::Write { payload, .. }
            | Body::Response { payload, .. }
            | Body::Datagram { payload, .. } => payload.into(),
            _ => (&[][..]).into(),
        }
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn emit(&self, out: &mut Vec<u8>) {
        self.emit_if(&[self.payload()], out, |_| true);
    }

    /// Writes the packet, with the pieces of `payload` in place of its own, if `fits` accepts its
    /// length. Says whether it did.
    #[inline]
    pub fn emit_if(
        &self,
        payload: &[SharedBytes<'_>],
        out: &mut Vec<u8>,
        fits: impl FnOnce(usize) -> bool,
    ) -> bool {
        let mut extension = Extension::new();
        let opcode = self.body.headers(&mut extension);
        let len: usize = payload.iter().map(|piece| piece.len()).sum();
        let pad = len.wrapping_neg() % 4;
        if !fits(BASE_HEADER + 4 * extension.len() + len + pad) {
            return false;
        }
        let flags = u32::from(self.solicited) << 7 | (pad as u32) << 4;
        let base = [
            u32::from(opcode) << 24 | flags << 16 | u32::from(PARTITION),
            self.dest_qpn,
            u32::from(self.wants_ack) << 31 | u32::from(self.outstanding & 0x7f) << 24 | self.psn.0,
        ];
        for word in base.iter().chain(&extension) {
            out.extend_from_slice(&word.to_be_bytes());
        }
        payload.iter().for_each(|piece| piece.append_to(out));
        out.extend_from_slice(&[0; 3][..pad]);
        true
    }
}

/// Panics unless `bytes` are refused, or are a packet that survives being written and read again.
#[cfg(any(test, feature = "fuzz"))]
pub fn check(bytes: &[u8]) -> bool {
    let Some(packet) = Packet::parse(bytes) else { return false };
    let mut again = Vec::new();
    packet.emit(&mut again);
    assert_eq!(Packet::parse(&again), Some(packet));
    true
}

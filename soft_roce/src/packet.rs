//! RoCEv2 packets of the reliable-connection service: what lies between the UDP header and the
//! invariant CRC. Section numbers are those of the InfiniBand Architecture Specification, volume 1.

use std::ops::Add;
use std::time::Duration;

use tensorlane_tensor::SharedBytes;

/// The UDP port that RoCE NICs send to.
pub const PORT: u16 = 4791;
/// The base transport header (9.2).
pub const BASE_HEADER: usize = 12;
/// The bounds of the path MTU, which is the most payload in a packet.
pub const MIN_MTU: usize = 256;
pub const MAX_MTU: usize = 4096;
/// The longest packet: a full payload, and immediate data or an acknowledgement.
pub const MAX_PACKET: usize = BASE_HEADER + 4 + MAX_MTU;
/// Queue pair, packet sequence and message sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = 0xff_ffff;

/// Full membership of the default partition.
const PARTITION: u16 = 0xffff;

/// A packet sequence number. It wraps, so two can be compared only by their distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    pub fn new(number: u32) -> Self {
        Self(number & NUMBER_MASK)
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

/// What a READ asks for: the RDMA extended transport header (9.3.3).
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// Only a last part can have immediate data.
    Send {
        part: Part,
        immediate: Option<u32>,
        payload: &'a [u8],
    },
    Read(RemoteRange),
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
    /// A request that we never serve, such as a WRITE, by its opcode.
    Unsupported(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub dest_qpn: u32,
    pub psn: Psn,
    pub body: Body<'a>,
}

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

impl<'a> Packet<'a> {
    /// `None` if it is malformed, or is of another service, version or partition.
    #[inline]
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        if !bytes.len().is_multiple_of(4) || bytes.len() > MAX_PACKET {
            return None;
        }
        let rest = &mut bytes;
        let [opcode, flags, partition @ ..] = take::<4>(rest)?;
        let dest_qpn = word(rest)? & NUMBER_MASK;
        let psn = Psn::new(word(rest)?);
        if flags & 0x0f != 0 || u16::from_be_bytes(partition) | 0x8000 != PARTITION {
            return None;
        }
        *rest = &rest[..rest.len().checked_sub(usize::from(flags >> 4 & 3))?];
        let body = match opcode {
            0x00..=0x05 => {
                let part = Part { first: matches!(opcode, 0 | 4 | 5), last: opcode >= 2 };
                let immediate = if matches!(opcode, 3 | 5) { Some(word(rest)?) } else { None };
                Body::Send { part, immediate, payload: std::mem::take(rest) }
            }
            0x0c => {
                let address = u64::from_be_bytes(take(rest)?);
                let rkey = word(rest)?;
                Body::Read(RemoteRange { address, rkey, len: word(rest)? as usize })
            }
            0x0d..=0x10 => {
                let part = Part { first: matches!(opcode, 0x0d | 0x10), last: opcode >= 0x0f };
                let msn = if opcode == 0x0e { 0 } else { word(rest)? & NUMBER_MASK };
                Body::Response { part, msn, payload: std::mem::take(rest) }
            }
            0x11 => {
                let word = word(rest)?;
                let syndrome = Syndrome::parse((word >> 24) as u8)?;
                Body::Acknowledge { syndrome, msn: word & NUMBER_MASK }
            }
            0x06..=0x0b | 0x13..=0x1f => {
                return Some(Self { dest_qpn, psn, body: Body::Unsupported(opcode) });
            }
            _ => return None,
        };
        rest.is_empty().then_some(Self { dest_qpn, psn, body })
    }

    /// The opcode, the bytes of header after the base one, and the payload.
    #[inline]
    fn layout(&self) -> (u8, usize, &'a [u8]) {
        match self.body {
            Body::Send { part: Part { first, last: false }, payload, .. } => {
                (u8::from(!first), 0, payload)
            }
            Body::Send { part, immediate, payload } => {
                let extra = u8::from(immediate.is_some());
                (if part.first { 0x04 } else { 0x02 } + extra, 4 * usize::from(extra), payload)
            }
            Body::Read(_) => (0x0c, 16, &[]),
            Body::Response { part, payload, .. } => match (part.first, part.last) {
                (true, false) => (0x0d, 4, payload),
                (false, false) => (0x0e, 0, payload),
                (false, true) => (0x0f, 4, payload),
                (true, true) => (0x10, 4, payload),
            },
            Body::Acknowledge { .. } => (0x11, 4, &[]),
            Body::Unsupported(opcode) => (opcode, 0, &[]),
        }
    }

    #[inline]
    pub fn payload(&self) -> SharedBytes<'a> {
        self.layout().2.into()
    }

    /// How many bytes `emit_with` adds.
    #[inline]
    pub fn len(&self, payload: SharedBytes<'_>) -> usize {
        BASE_HEADER + self.layout().1 + payload.len().next_multiple_of(4)
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn emit(&self, out: &mut Vec<u8>) {
        self.emit_with(self.payload(), out);
    }

    /// Writes the packet, with `payload` in place of its own.
    #[inline]
    pub fn emit_with(&self, payload: SharedBytes<'_>, out: &mut Vec<u8>) {
        let (opcode, extended, _) = self.layout();
        let pad = payload.len().wrapping_neg() % 4;
        let wants_ack =
            matches!(self.body, Body::Send { part: Part { last: true, .. }, .. } | Body::Read(_));
        let acknowledge = |syndrome: Syndrome, msn: u32| {
            [u32::from(syndrome.emit()) << 24 | msn & NUMBER_MASK, 0, 0, 0]
        };
        let extension = match self.body {
            Body::Send { immediate, .. } => [immediate.unwrap_or(0), 0, 0, 0],
            Body::Read(RemoteRange { address, rkey, len }) => {
                [(address >> 32) as u32, address as u32, rkey, len as u32]
            }
            Body::Response { msn, .. } => acknowledge(Syndrome::Ack, msn),
            Body::Acknowledge { syndrome, msn } => acknowledge(syndrome, msn),
            Body::Unsupported(_) => [0; 4],
        };
        let base = [
            u32::from(opcode) << 24 | (pad as u32) << 20 | u32::from(PARTITION),
            self.dest_qpn,
            u32::from(wants_ack) << 31 | self.psn.0,
        ];
        for word in base.iter().chain(&extension[..extended / 4]) {
            out.extend_from_slice(&word.to_be_bytes());
        }
        payload.append_to(out);
        out.extend_from_slice(&[0; 3][..pad]);
    }
}

/// Panics unless `bytes` are refused, or are a packet that survives being written and read again.
#[cfg(any(test, feature = "fuzz"))]
pub fn check(bytes: &[u8]) -> bool {
    let Some(packet) = Packet::parse(bytes) else { return false };
    let mut again = Vec::new();
    packet.emit(&mut again);
    assert_eq!((again.len(), Packet::parse(&again)), (packet.len(packet.payload()), Some(packet)));
    true
}

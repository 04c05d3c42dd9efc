//! All that one end of a wire says to the other: its address, frames on the fabric, and signals by
//! way of the caller.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Result, error};

use crate::{MAX_MESSAGE, NIC_EAGER_LIMIT};

pub const HEADER_LEN: usize = 24;
/// The longest message that takes a payload along.
pub const MAX_WITH_PAYLOAD: usize = 512;
/// The longest payload on any provider.
pub const MAX_PAYLOAD: usize = 64 << 10;
const _: () = assert!(HEADER_LEN + MAX_MESSAGE <= max_frame(NIC_EAGER_LIMIT));

pub const fn max_frame(eager_limit: usize) -> usize {
    HEADER_LEN + MAX_WITH_PAYLOAD + eager_limit
}

/// Names one end of a wire. A frame that lacks the random part is a stranger's or an old wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireId {
    pub nonce: u64,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message of the caller's.
    Message,
    /// A serialised [`Control`].
    Control,
    /// Only a header, which has no number of its own.
    Ack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub to: WireId,
    pub number: u32,
    /// The number of the first frame that its sender has not delivered.
    pub ack: u32,
    pub kind: Kind,
    pub wants_ack: bool,
    pub body: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn len(&self) -> usize {
        HEADER_LEN + self.body.len() + self.payload.len()
    }

    /// Writes it to the start of `room`.
    #[inline]
    pub fn emit(&self, room: &mut [u8]) {
        room[..8].copy_from_slice(&self.to.nonce.to_le_bytes());
        room[8..12].copy_from_slice(&self.to.index.to_le_bytes());
        room[12..16].copy_from_slice(&self.number.to_le_bytes());
        room[16..20].copy_from_slice(&self.ack.to_le_bytes());
        room[20..22].copy_from_slice(&(self.body.len() as u16).to_le_bytes());
        room[22] = self.kind as u8;
        room[23] = self.wants_ack.into();
        let (body, payload) = room[HEADER_LEN..self.len()].split_at_mut(self.body.len());
        body.copy_from_slice(self.body);
        payload.copy_from_slice(self.payload);
    }

    /// Whose it is, even if the rest is malformed.
    #[inline]
    pub fn addressee(bytes: &[u8]) -> Option<WireId> {
        let (nonce, rest) = bytes.split_first_chunk()?;
        let index = rest.first_chunk()?;
        Some(WireId { nonce: u64::from_le_bytes(*nonce), index: u32::from_le_bytes(*index) })
    }

    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
        let word = |at: usize| header[at..].first_chunk().copied().map(u32::from_le_bytes);
        let body_len = u16::from_le_bytes([header[20], header[21]]);
        let (body, payload) = rest.split_at_checked(body_len.into())?;
        let frame = Self {
            to: Self::addressee(header)?,
            number: word(12)?,
            ack: word(16)?,
            kind: *[Kind::Message, Kind::Control, Kind::Ack].get(usize::from(header[22]))?,
            wants_ack: header[23] != 0,
            body,
            payload,
        };
        (body.len() <= MAX_MESSAGE && payload.len() <= MAX_PAYLOAD).then_some(frame)
    }
}

/// How a peer reads one of our regions.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RemoteRegion {
    /// Of its first byte. It is 0 unless the provider goes by virtual addresses.
    pub address: u64,
    pub key: u64,
    pub len: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// The first frame. Its acknowledgement shows that the wire works.
    Hello,
    /// The receiver may read the region with this id, at the sender's endpoint of this generation.
    Expose { id: u64, generation: u64, region: RemoteRegion },
    /// The region with this id has been deregistered.
    Retire { id: u64 },
}

/// One of the endpoints that a provider has, one after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub generation: u64,
    /// From `fi_getname`.
    pub name: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub proof: [u8; 32],
    pub provider: String,
    pub wire: WireId,
    /// `None` while the endpoint is being replaced. [`Signal::Moved`] then follows.
    pub location: Option<Location>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Signal {
    /// The sender is about to close its endpoint of this generation. Post nothing more to it.
    Moving(u64),
    /// The answer to that: nothing that the sender posted to it is still in flight.
    Drained(u64),
    /// The sender has a new endpoint.
    Moved(Location),
}

pub fn emit(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data serialises")
}

/// `what` names it in the error.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| malformed(what))
}

#[cold]
pub fn malformed(what: &str) -> Error {
    error!(Internal, "it sent a malformed {what}")
}

//! What an endpoint remembers of the streams that are under way.

use foldhash::{HashMap, HashSet};

use crate::key::OwnedKey;
use crate::parcel::{Chunk, Header, PeerId, StreamId};
use crate::request::RequestId;

/// A connection carries one stream at a time each way.
#[derive(Default)]
pub struct Streams {
    pub sending: HashSet<PeerId>,
    /// By sender, the last stream that has ended a receive.
    pub delivered: HashMap<PeerId, StreamId>,
    /// The chunks that are being read, where they cannot be mapped.
    pub reading: Vec<ChunkRead>,
}

pub struct ChunkRead {
    pub request: RequestId,
    pub key: OwnedKey,
    pub header: Header,
    pub owner: PeerId,
    pub chunk: Chunk,
}

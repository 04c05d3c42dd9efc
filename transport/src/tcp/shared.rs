//! The state and the limits that all connections of a provider share.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::{Event, Region};

/// The most read requests that wait for a response on one stream. The rows of a column shard are a
/// request each, and this many of 1 KiB keep a fast link busy.
pub const MAX_REQUESTS: usize = 4096;
/// The most bytes that one system call moves on the bulk stream.
pub const MAX_BULK_BYTES: usize = 1 << 20;
/// The most buffers that it gathers or scatters, which is Linux's `IOV_MAX`.
pub const MAX_IOVECS: usize = 1024;

pub struct Shared {
    /// The most bytes in one read request that the settings allow.
    pub max_read: usize,
    pub regions: HashMap<u64, Arc<Region>>,
    pub events: VecDeque<Event>,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Counters {
    pub sends: u64,
    pub eager_payloads: u64,
    pub reads: u64,
    /// Connections that were closed for a wrong proof or a breach of the protocol.
    pub refused: u64,
}

impl Shared {
    pub fn new(max_read: usize) -> Self {
        Self {
            max_read,
            regions: HashMap::default(),
            events: VecDeque::new(),
            counters: Counters::default(),
        }
    }
}

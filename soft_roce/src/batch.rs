//! Packets for one queue pair, back to back in one buffer so that one system call sends them all.

use tensorlane_tensor::SharedBytes;

use crate::icrc::{self, Flow};
use crate::packet::Packet;

/// The most segments that every kernel takes in one call.
pub const MAX_SEGMENTS: usize = 64;
/// The most bytes in a UDP datagram, before it is cut into segments.
const MAX_BYTES: usize = 65507;

/// All its packets are of one length, except that the last may be shorter.
pub struct Batch {
    pub flow: Flow,
    /// The most packets that it takes.
    pub capacity: usize,
    bytes: Vec<u8>,
    segment: usize,
    count: usize,
}

impl Batch {
    pub fn new(capacity: usize) -> Self {
        let flow = Flow::NONE;
        let bytes = Vec::with_capacity(MAX_BYTES);
        Self { flow, capacity, bytes, segment: 0, count: 0 }
    }

    /// Adds a packet and its CRC. Says false if the batch is full, or its length does not suit it.
    #[inline]
    pub fn push(&mut self, packet: &Packet<'_>) -> bool {
        self.push_with(packet, &[packet.payload()])
    }

    /// As `push`, with `payload` in place of the packet's own. The CRC is that of the copy.
    #[inline]
    pub fn push_with(&mut self, packet: &Packet<'_>, payload: &[SharedBytes<'_>]) -> bool {
        let start = self.bytes.len();
        let is_open = self.count < self.capacity && start == self.count * self.segment;
        let longest = if self.is_empty() { MAX_BYTES } else { self.segment.min(MAX_BYTES - start) };
        if !is_open || !packet.emit_if(payload, &mut self.bytes, |len| len + icrc::LEN <= longest) {
            return false;
        }
        let crc = icrc::compute(self.flow, self.count as u16, &self.bytes[start..]);
        self.bytes.extend_from_slice(&crc.to_le_bytes());
        if self.is_empty() {
            self.segment = self.bytes.len();
        }
        self.count += 1;
        true
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.count = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The length of each packet but the last.
    pub fn segment(&self) -> usize {
        self.segment
    }
}

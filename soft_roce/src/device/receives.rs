//! The buffers in which the transport's device receives SENDs, on one shared receive queue.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::engine::{Access, MemoryRegion, ReceiveQueue, ReceiveRequest, Sge, Shared};

/// One call on the socket gives at most this many packets, and their completions are all taken
/// before the next. So with one more for each queue pair's unfinished message, none is ever short.
const BURST: usize = 128;

pub struct Receives {
    pub queue: usize,
    len: usize,
    /// Each buffer and its key, by `wr_id`.
    buffers: Vec<(Arc<Buffer>, u32)>,
}

/// Bytes that the machine writes.
struct Buffer(NonNull<[u8]>);

// SAFETY: it owns its bytes, which are used only by whoever holds the device mutably.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the bytes were leaked from a box, and their region has been dropped.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Receives {
    /// For messages of up to `len` bytes.
    pub fn new(shared: &mut Shared, len: usize) -> Self {
        let queue = shared.receive_queues.insert(ReceiveQueue::new(0, usize::MAX, true));
        Self { queue, len, buffers: Vec::new() }
    }

    /// Posts as many as this number of queue pairs needs.
    pub fn reserve(&mut self, shared: &mut Shared, queue_pairs: usize) -> io::Result<()> {
        for id in self.buffers.len()..BURST + queue_pairs {
            let buffer = Arc::new(Buffer(Box::leak(vec![0; self.len].into_boxed_slice()).into()));
            // SAFETY: the region keeps the buffer, which is read only while it is not posted.
            let region = unsafe {
                MemoryRegion::new(buffer.0, 0, 0, Access::LOCAL_WRITE, Some(buffer.clone()))
            };
            self.buffers.push((buffer, shared.memory.register(region)?));
            self.post(shared, id as u64);
        }
        Ok(())
    }

    #[inline]
    pub fn post(&self, shared: &mut Shared, id: u64) {
        let entry = Sge { address: 0, len: self.len, key: self.buffers[id as usize].1 };
        let posted =
            shared.receive_queues[self.queue].post(ReceiveRequest { id, buffer: [entry].into() });
        posted.expect("the queue has no limit");
    }

    /// Copies the start of a completed receive to `message`, and posts it again.
    #[inline]
    pub fn take(&self, shared: &mut Shared, id: u64, message: &mut [u8]) {
        // SAFETY: the buffer is not posted, and `shared` is borrowed, so nothing writes to it.
        message
            .copy_from_slice(&unsafe { self.buffers[id as usize].0.0.as_ref() }[..message.len()]);
        self.post(shared, id);
    }
}

//! A receive queue, either a queue pair's own or a shared one (10.2.9).

use std::collections::VecDeque;

use super::work::{PostError, ReceiveRequest};

/// Receives that wait for a message.
pub struct ReceiveQueue {
    /// The protection domain of their memory.
    pub domain: u32,
    /// Whether queue pairs share it. Then it is not flushed when one of them fails.
    pub is_shared: bool,
    /// With fewer receives than this left it gives an event, and sets this to 0.
    pub limit: usize,
    depth: usize,
    posted: VecDeque<ReceiveRequest>,
    /// Those that are posted, and those whose completions have not been polled.
    held: usize,
}

impl ReceiveQueue {
    /// One that holds `depth` receives.
    pub fn new(domain: u32, depth: usize, is_shared: bool) -> Self {
        Self { domain, is_shared, limit: 0, depth, posted: VecDeque::new(), held: 0 }
    }

    /// The most receives that it holds.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Says false, having done nothing, if it holds more than `depth` now.
    pub fn resize(&mut self, depth: usize) -> bool {
        let fits = self.held <= depth;
        if fits {
            self.depth = depth;
        }
        fits
    }

    /// Adds a receive, if there is room.
    #[inline]
    pub fn post(&mut self, request: ReceiveRequest) -> Result<(), PostError> {
        if self.held == self.depth {
            return Err(PostError::Full(self.depth));
        }
        self.held += 1;
        self.posted.push_back(request);
        Ok(())
    }

    /// The oldest receive. Its place stays taken until [`free`](Self::free).
    #[inline]
    pub(super) fn take(&mut self) -> Option<ReceiveRequest> {
        self.posted.pop_front()
    }

    #[inline]
    pub(super) fn free(&mut self) {
        self.held -= 1;
    }

    /// Says, once for each limit that is set, that too few receives are left.
    #[inline]
    pub(super) fn has_reached_limit(&mut self) -> bool {
        self.posted.len() < self.limit && std::mem::take(&mut self.limit) > 0
    }

    /// Drops every receive, with no completions.
    pub(super) fn clear(&mut self) {
        self.posted.clear();
        self.held = 0;
    }
}

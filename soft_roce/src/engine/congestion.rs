//! Congestion control: limits on the bytes in flight to this socket and from it, over all peers.
//!
//! A plain IP network has no flow control, but the requester decides what is sent. It never has
//! more in flight than a socket like its own can hold, and has less when the network loses packets.

const MIN_WINDOW: usize = 16 << 10;
const MAX_WINDOW: usize = 2 << 20;

/// The way that a request's data goes. Each way has a window of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// READs and atomics.
    Inbound,
    /// SENDs and WRITEs.
    Outbound,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Inbound, Self::Outbound];
}

pub struct CongestionWindow {
    size: usize,
    max_size: usize,
    /// Bytes that have been sent or requested, and not answered.
    in_flight: usize,
    /// Bytes that must arrive before another loss shrinks the window again.
    recovery: usize,
}

impl CongestionWindow {
    /// For a socket with a receive buffer of this size. When packets are small, the kernel's
    /// bookkeeping takes more than half of that buffer.
    pub fn new(receive_buffer: usize) -> Self {
        let max_size = (receive_buffer / 4).clamp(MIN_WINDOW, MAX_WINDOW);
        Self { size: max_size, max_size, in_flight: 0, recovery: 0 }
    }

    /// The most bytes for one chunk of a work request. Several fit the window, which keeps the link
    /// busy.
    #[inline]
    pub fn max_request(&self, mtu: usize) -> usize {
        (self.size / 4 / mtu).max(1) * mtu
    }

    #[inline]
    pub fn allows(&self, len: usize) -> bool {
        self.in_flight + len <= self.size
    }

    #[cfg(test)]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Records that one queue pair's bytes in flight have changed from `before` to `after`.
    #[inline]
    pub fn update_in_flight(&mut self, before: usize, after: usize) {
        self.in_flight = self.in_flight + after - before;
    }

    #[inline]
    pub fn handle_arrival(&mut self, len: usize) {
        self.recovery = self.recovery.saturating_sub(len);
        self.size = (self.size + len / 16).min(self.max_size);
    }

    pub fn handle_loss(&mut self) {
        if self.recovery == 0 {
            self.size = (self.size / 2).max(MIN_WINDOW);
            self.recovery = self.size;
        }
    }
}

//! The buffers in which frames arrive: on a shared receive queue, or where a device has none, on the
//! queue pair's own.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use rdma_mummy_sys as sys;
use tensorlane_base::Result;

use super::context::check_status;
use super::memlock::explain;
use super::resources::{ENTRY, MemoryRegion, Owned, ProtectionDomain};
use crate::rc::device::MAX_FRAME;

/// Set in the id of every receive, since a failed completion does not say what it was for.
pub const RECEIVE: u64 = 1 << 63;
/// A rail that carries none of the peer's frames has this many receives, so that it can begin to. A
/// frame that finds none is retried.
pub const STANDBY: usize = 2;

pub type SharedReceiveQueue = Owned<sys::ibv_srq, Arc<ProtectionDomain>>;

/// Where receives are posted.
#[derive(Clone, Copy)]
pub enum ReceiveQueue {
    Shared(*mut sys::ibv_srq),
    Own(*mut sys::ibv_qp),
}

/// Buffers for one receive queue. They must outlive it, or else its queue pair's last completion.
#[derive(Default)]
pub struct Buffers {
    blocks: Vec<MemoryRegion>,
    /// By `wr_id`, the block and the offset in it.
    slots: Vec<(u32, u32)>,
}

impl Buffers {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Makes `count` more, and gives their ids.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>, count: usize) -> Result<Range<usize>> {
        let first = self.slots.len();
        let block = self.blocks.len() as u32;
        self.blocks.push(MemoryRegion::private(domain, count * MAX_FRAME)?);
        self.slots.extend((0..count).map(|index| (block, (index * MAX_FRAME) as u32)));
        Ok(first..first + count)
    }

    /// A buffer, as a scatter/gather entry and as a pointer.
    #[inline]
    pub fn buffer(&self, slot: usize) -> (sys::ibv_sge, *mut u8) {
        let (block, offset) = self.slots[slot];
        self.blocks[block as usize].range(offset as usize, MAX_FRAME)
    }

    /// # Safety
    ///
    /// `queue` must be valid and always the same, and the buffer neither posted nor borrowed.
    #[inline]
    pub unsafe fn post(&self, queue: ReceiveQueue, slot: usize) -> io::Result<()> {
        let mut sge = self.buffer(slot).0;
        // SAFETY: the request is plain data, and the rest is the caller's promise.
        unsafe {
            let mut request: sys::ibv_recv_wr = zeroed();
            request.wr_id = RECEIVE | slot as u64;
            request.sg_list = &mut sge;
            request.num_sge = 1;
            let failed = &mut ptr::null_mut();
            check_status(match queue {
                ReceiveQueue::Shared(srq) => sys::ibv_post_srq_recv(srq, &mut request, failed),
                ReceiveQueue::Own(qp) => sys::ibv_post_recv(qp, &mut request, failed),
            })
        }
    }
}

/// A shared receive queue, and the buffers that are posted to it.
///
/// A posted buffer cannot be withdrawn, so the buffers of a peer that has gone serve the next peer.
pub struct ReceivePool {
    pub queue: Arc<SharedReceiveQueue>,
    pub buffers: Buffers,
    /// The number of buffers that each peer has reserved.
    block: usize,
    /// Those for which the queue had no room.
    unposted: Vec<usize>,
    /// Posted buffers that are not reserved for a peer. It can be negative once the queue is full.
    spare: isize,
}

impl ReceivePool {
    pub fn new(domain: &Arc<ProtectionDomain>, capacity: usize, block: usize) -> Result<Self> {
        let attr = sys::ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is valid, and is kept as the parent.
        let queue = unsafe {
            let raw = sys::ibv_create_srq(domain.raw(), &mut init);
            SharedReceiveQueue::new(raw, sys::ibv_destroy_srq, domain.clone())
        };
        let queue = queue.map_err(|it| explain("make a receive queue", capacity * ENTRY, it))?;
        let buffers = Buffers::default();
        Ok(Self { queue: Arc::new(queue), buffers, block, unposted: Vec::new(), spare: 0 })
    }

    /// Makes sure that some receives are posted.
    pub fn stand_by(&mut self) -> Result<()> {
        if self.buffers.len() == 0 { self.grow(STANDBY) } else { Ok(()) }
    }

    /// Reserves a block of receives for one more peer.
    pub fn reserve(&mut self) -> Result<()> {
        let lacking = self.block.saturating_add_signed(-self.spare);
        if lacking > STANDBY {
            self.grow(lacking)?;
        }
        self.spare -= self.block as isize;
        Ok(())
    }

    /// Releases a peer's block, less one receive, which its queue pair may have consumed without a
    /// completion. Waiting for "last WQE reached" would rule that out, but not every driver sends it.
    pub fn release(&mut self) {
        self.spare += self.block as isize - 1;
    }

    fn grow(&mut self, count: usize) -> Result<()> {
        let mut slots = std::mem::take(&mut self.unposted);
        if slots.is_empty() {
            slots.extend(self.buffers.grow(&self.queue.parents, count)?);
        }
        self.spare += slots.len() as isize;
        // SAFETY: these are neither posted nor borrowed.
        Ok(slots.into_iter().try_for_each(|slot| unsafe { self.post(slot) })?)
    }

    /// Posts a buffer, or keeps it if the queue is full.
    ///
    /// # Safety
    ///
    /// It must be neither posted nor borrowed.
    #[inline]
    pub unsafe fn post(&mut self, slot: usize) -> io::Result<()> {
        // SAFETY: the queue is ours, and the rest is the caller's promise.
        match unsafe { self.buffers.post(ReceiveQueue::Shared(self.queue.raw()), slot) } {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => {
                self.unposted.push(slot);
                self.spare -= 1;
                Ok(())
            }
            posted => posted,
        }
    }
}

//! A completion queue, with a descriptor to sleep on if the provider has one.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr;

use tensorlane_base::{Result, error};

use super::abi::{self, CqEntry, Fid};
use super::domain::Domain;
use super::library::{Handle, describe};

const BATCH: usize = 16;

pub struct Entry {
    /// The address of the operation's context.
    pub context: usize,
    /// The length of what was received, or else libfabric's error and the provider's own.
    pub outcome: Result<usize, (c_int, c_int)>,
}

/// It must be dropped before its domain.
pub struct CompletionQueue {
    queue: Handle<abi::Cq>,
    wait_fd: Option<RawFd>,
    entries: [CqEntry; BATCH],
    /// The entries that have been read from the provider and not yet given out.
    unseen: Range<usize>,
}

impl CompletionQueue {
    pub fn open(domain: &Domain, size: usize) -> Result<Self> {
        let open = |wait_obj| {
            let format = abi::FI_CQ_FORMAT_MSG;
            let mut attributes = abi::CqAttr { size, format, wait_obj, ..<_>::default() };
            let parent = domain.domain.get();
            // SAFETY: the domain is open, and outlives the queue.
            unsafe {
                let open = (*(*parent).ops).cq_open;
                Handle::open("fi_cq_open", |new| {
                    open(parent, &mut attributes, new, ptr::null_mut())
                })
            }
        };
        let with_descriptor = open(abi::FI_WAIT_FD).ok().and_then(|queue| {
            let mut fd: RawFd = -1;
            // SAFETY: for a queue with `FI_WAIT_FD`, this command stores a descriptor.
            let status = unsafe { queue.control(abi::FI_GETWAIT, (&raw mut fd).cast()) };
            (status == 0 && fd >= 0).then_some((queue, Some(fd)))
        });
        let (queue, wait_fd) = match with_descriptor {
            Some(opened) => opened,
            None => (open(abi::FI_WAIT_NONE)?, None),
        };
        Ok(Self { queue, wait_fd, entries: <_>::default(), unseen: 0..0 })
    }

    pub fn fid(&self) -> *mut Fid {
        self.queue.fid()
    }

    pub fn wait_fd(&self) -> Option<RawFd> {
        self.wait_fd
    }

    pub fn forget_wait_fd(&mut self) {
        self.wait_fd = None;
    }

    /// Has the descriptor announce the next work, unless this says false because there is some now.
    pub fn try_wait(&self, domain: &Domain) -> bool {
        let fabric = domain.fabric.get();
        // SAFETY: the queue is of this fabric, and has a wait object.
        let try_wait = || unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.fid(), 1) };
        self.unseen.is_empty() && (self.wait_fd.is_none() || try_wait() != -libc::EAGAIN)
    }

    #[inline]
    pub fn poll(&mut self) -> Result<Option<Entry>> {
        if self.unseen.is_empty() {
            let queue = self.queue.get();
            // SAFETY: there is room for this many entries of the queue's format.
            let count = unsafe { ((*(*queue).ops).read)(queue, self.entries.as_mut_ptr(), BATCH) };
            match -count as c_int {
                libc::EAGAIN | libc::EINTR => return Ok(None),
                abi::FI_EAVAIL => return Ok(self.read_error()),
                number @ 1.. => {
                    return Err(error!(Unavailable, "fi_cq_read failed: {}", describe(number)));
                }
                _ => self.unseen = 0..count as usize,
            }
        }
        let entry = self.unseen.next().map(|index| self.entries[index]);
        Ok(entry.map(|it| Entry { context: it.context, outcome: Ok(it.len) }))
    }

    #[cold]
    fn read_error(&mut self) -> Option<Entry> {
        let queue = self.queue.get();
        let mut entry = abi::CqError::default();
        // SAFETY: the entry is large enough for any version, and offers no buffer for further data.
        let count = unsafe { ((*(*queue).ops).readerr)(queue, &mut entry, 0) };
        let outcome = Err((entry.err.wrapping_abs(), entry.prov_errno));
        (count > 0).then_some(Entry { context: entry.context, outcome })
    }
}

//! Taking completions from the queue in batches, and saying whose they are and what they mean.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use rdma_mummy_sys::{self as sys, ibv_wc_status as Status};
use tensorlane_base::{Error, error};

use super::resources::CompletionQueue;
use crate::rc::device::{Completion, RailId};

/// The most completions that one poll of the queue takes.
const BATCH: usize = 16;

/// A queue pair, by its rail and its place in that.
pub type Owner = (RailId, usize);

pub struct Completions {
    pub queue: Arc<CompletionQueue>,
    /// By QPN.
    pub owners: HashMap<u32, Owner>,
    batch: [sys::ibv_wc; BATCH],
    unread: Range<usize>,
    /// What comes before the batch.
    pending: VecDeque<Pending>,
    /// The failure of the queue or its device, which is for good.
    pub fault: Option<Error>,
}

pub enum Pending {
    /// The owner is looked up at once, since a destroyed queue pair's number is used again.
    Entry(Option<Owner>, Entry),
    /// One that did not come from the completion queue.
    Synthetic(Completion),
}

/// The parts of a work completion that we use.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u64,
    status: u32,
    vendor_error: u32,
    pub len: u32,
    pub immediate: u32,
}

impl Completions {
    pub fn new(queue: Arc<CompletionQueue>) -> Self {
        Self {
            queue,
            owners: HashMap::default(),
            // SAFETY: an entry is plain integers.
            batch: unsafe { std::mem::zeroed() },
            unread: 0..0,
            pending: VecDeque::new(),
            fault: None,
        }
    }

    #[inline]
    pub fn next(&mut self) -> Option<Pending> {
        self.pending.pop_front().or_else(|| self.next_entry()).or_else(|| self.pending.pop_front())
    }

    #[inline]
    fn next_entry(&mut self) -> Option<Pending> {
        if self.unread.is_empty() {
            let count = self.queue.poll(&mut self.batch).unwrap_or_else(|cause| {
                self.fail(error!(Unavailable, "the completion queue failed: {cause}"));
                0
            });
            self.unread = 0..count;
        }
        let raw = &self.batch[self.unread.next()?];
        let entry = Entry {
            id: raw.wr_id,
            status: raw.status,
            vendor_error: raw.vendor_err,
            len: raw.byte_len,
            // SAFETY: both members of the union are the same integer.
            immediate: u32::from_be(unsafe { raw.imm_data_invalidated_rkey_union.imm_data }),
        };
        Some(Pending::Entry(self.owners.get(&raw.qp_num).copied(), entry))
    }

    /// Takes all that the queue has, while the present owners are known.
    pub fn drain(&mut self) {
        while let Some(entry) = self.next_entry() {
            self.pending.push_back(entry);
        }
    }

    pub fn push(&mut self, completion: Completion) {
        self.pending.push_back(Pending::Synthetic(completion));
    }

    /// Fails every rail, once.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if self.fault.is_none() {
            let rails = self.owners.values().filter(|(_, lane)| *lane == 0);
            self.pending.extend(rails.map(|&(rail, _)| {
                Pending::Synthetic(Completion::Failed {
                    rail,
                    error: error.clone(),
                    is_fatal: false,
                })
            }));
            self.fault = Some(error);
        }
    }
}

impl Entry {
    #[inline]
    pub fn has_succeeded(&self) -> bool {
        self.status == Status::IBV_WC_SUCCESS
    }

    /// Whether it failed only because an earlier request had.
    pub fn was_flushed(&self) -> bool {
        self.status == Status::IBV_WC_WR_FLUSH_ERR
    }

    /// Whether an end has refused the request itself.
    pub fn was_refused(&self) -> bool {
        let refusals = [
            Status::IBV_WC_LOC_LEN_ERR,
            Status::IBV_WC_LOC_PROT_ERR,
            Status::IBV_WC_REM_ACCESS_ERR,
            Status::IBV_WC_REM_INV_REQ_ERR,
            Status::IBV_WC_REM_OP_ERR,
        ];
        refusals.contains(&self.status)
    }

    pub fn failure(&self) -> Error {
        // SAFETY: libibverbs is loaded, and gives a static string for any number.
        let status =
            unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.status)) }.to_string_lossy();
        let hint = match self.status {
            Status::IBV_WC_RETRY_EXC_ERR => {
                "; nothing came back, so check the far port, the route, the partition, and \
                 whether a switch needs a lower TENSORLANE_RDMA_MTU"
            }
            _ => "",
        };
        error!(Unavailable, "{status} (vendor error {:#x}){hint}", self.vendor_error)
    }
}

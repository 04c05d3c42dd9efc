//! The job's barrier, as rank 0 sees it.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_base::{Rank, Result};

use super::rpc::{CallId, Caller, Replies, timed_out};

pub struct Barrier {
    size: usize,
    passed: u64,
    entered: BTreeMap<Rank, BTreeSet<CallId>>,
}

impl Barrier {
    pub fn new(size: usize) -> Self {
        Self { size, passed: 0, entered: BTreeMap::new() }
    }

    pub fn has_passed(&self, number: u64) -> bool {
        number < self.passed
    }

    pub fn has_entered(&self, rank: Rank) -> bool {
        self.entered.contains_key(&rank)
    }

    pub fn enter(&mut self, (rank, call): Caller, replies: &mut Replies) {
        self.entered.entry(rank).or_default().insert(call);
        if self.entered.len() == self.size {
            self.passed += 1;
            self.release(&Ok(Vec::new()), replies);
        }
    }

    /// Takes a call back. If it was still waiting, its reply names the ranks that had not entered.
    pub fn cancel(&mut self, (rank, call): Caller, replies: &mut Replies) {
        let absent = (0..self.size).filter(|&it| !self.has_entered(it)).collect();
        let Some(calls) = self.entered.get_mut(&rank) else { return };
        if calls.remove(&call) {
            replies.push(((rank, call), Err(timed_out(absent))));
        }
        if calls.is_empty() {
            self.entered.remove(&rank);
        }
    }

    /// Gives every waiting call this reply.
    pub fn release(&mut self, reply: &Result<Vec<u8>>, replies: &mut Replies) {
        for (rank, calls) in std::mem::take(&mut self.entered) {
            replies.extend(calls.into_iter().map(|call| ((rank, call), reply.clone())));
        }
    }
}

//! A send queue: work requests, from when they are posted until they complete, in order.

use std::collections::VecDeque;

use super::completion_queue::Frees;
use super::memory::{Access, MemoryTable, Pieces};
use super::shared::{Config, Shared};
use super::work::{Buffer, SendRequest, Status, Violation, WorkCompletion};

#[derive(Default)]
pub struct SendQueue {
    requests: VecDeque<Posted>,
    /// How many have completed, which is the number of the first in `requests`.
    completed: u64,
    /// How many of those the program has seen complete, by polling theirs or a later completion.
    retired: u64,
}

pub struct Posted {
    pub request: SendRequest,
    pub len: usize,
}

impl SendQueue {
    /// How many places are taken.
    #[inline]
    pub fn held(&self) -> usize {
        (self.end() - self.retired) as usize
    }

    /// The number that the next work request will have.
    #[inline]
    pub fn end(&self) -> u64 {
        self.completed + self.requests.len() as u64
    }

    /// The number of the oldest that has not completed.
    #[inline]
    pub fn start(&self) -> u64 {
        self.completed
    }

    #[inline]
    pub fn post(&mut self, request: SendRequest) {
        let len = request.buffer.size();
        self.requests.push_back(Posted { request, len });
    }

    /// The work request with this number, if it is posted and not complete.
    #[inline]
    pub fn get(&self, number: u64) -> Option<&Posted> {
        self.requests.get(number.checked_sub(self.completed)? as usize)
    }

    #[inline]
    pub fn retire(&mut self, count: u64) {
        self.retired = count;
    }

    /// Completes the oldest work request. One that has failed is reported, signalled or not.
    #[inline]
    pub fn complete(&mut self, qp: &Config, shared: &mut Shared, status: Status) {
        let Some(Posted { request, len }) = self.requests.pop_front() else { return };
        self.completed += 1;
        if request.signalled || status != Status::Success {
            let bare = WorkCompletion::new(request.id, qp.qpn, request.operation.opcode(), status);
            let entry = WorkCompletion { len, ..bare };
            shared.complete(qp.init.send_cq, entry, Frees::Sends(self.completed));
        }
    }

    /// Completes them all: the one that `culprit` numbers with its status, and the rest as flushed.
    pub fn flush(&mut self, qp: &Config, shared: &mut Shared, culprit: Option<(u64, Status)>) {
        while !self.requests.is_empty() {
            let own = culprit.filter(|&(number, _)| number == self.completed);
            self.complete(qp, shared, own.map_or(Status::Flushed, |(_, status)| status));
        }
    }
}

impl Posted {
    /// Checks its length against `longest`, and the keys of its local memory.
    #[inline]
    pub fn check(
        &self,
        qp: &Config,
        memory: &MemoryTable,
        longest: usize,
    ) -> Result<(), Violation> {
        let len = self.len;
        if len > longest {
            let rule = format_args!("a message of {len} bytes is longer than the limit, {longest}");
            return Err(Violation::new(Status::LocalLength, rule));
        }
        let Buffer::Registered(list) = &self.request.buffer else { return Ok(()) };
        let needed =
            if self.request.operation.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        memory.check(qp.init.domain, list, needed).map_err(|denial| self.denied(&denial))
    }

    /// The `len` bytes from `offset` of what it sends.
    #[inline]
    pub fn gather<'a>(
        &'a self,
        qp: &Config,
        memory: &'a MemoryTable,
        offset: usize,
        len: usize,
    ) -> Result<Pieces<'a>, Violation> {
        match &self.request.buffer {
            Buffer::Inline(bytes) => Ok(Pieces::from_elem(bytes[offset..offset + len].into(), 1)),
            Buffer::Registered(list) => {
                memory.gather(qp.init.domain, list, offset, len).map_err(|it| self.denied(&it))
            }
        }
    }

    /// Writes part of its result, from `offset`.
    #[inline]
    pub fn scatter(
        &self,
        qp: &Config,
        memory: &MemoryTable,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        match &self.request.buffer {
            Buffer::Inline(_) => Err(self.denied("a result cannot land in inline data")),
            Buffer::Registered(list) => {
                memory.scatter(qp.init.domain, list, offset, bytes).map_err(|it| self.denied(&it))
            }
        }
    }

    #[cold]
    fn denied(&self, denial: &str) -> Violation {
        let id = self.request.id;
        Violation::new(Status::LocalProtection, format_args!("in work request {id}, {denial}"))
    }
}

//! A completion queue, and when it gives an event (10.2.6, 11.4.2).

use std::collections::VecDeque;

use super::work::{Event, Status, WorkCompletion};

/// The room that polling a completion gives back. As on hardware, it is not free before then.
#[derive(Clone, Copy)]
pub enum Frees {
    /// That of the send queue's first so many work requests, signalled or not.
    Sends(u64),
    /// One place in this receive queue.
    Receive(usize),
}

/// Completions that have not been polled.
pub struct CompletionQueue {
    entries: VecDeque<(WorkCompletion, Frees)>,
    depth: usize,
    armed: Option<Armed>,
    is_overrun: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    Solicited,
    Any,
}

impl CompletionQueue {
    /// One that holds `depth` completions.
    pub fn new(depth: usize) -> Self {
        Self { entries: VecDeque::new(), depth, armed: None, is_overrun: false }
    }

    /// Says false, having done nothing, if it holds more than `depth` now.
    pub fn resize(&mut self, depth: usize) -> bool {
        let fits = self.entries.len() <= depth;
        if fits {
            self.depth = depth;
        }
        fits
    }

    /// Asks for one [`Event::Notify`], at the next completion, or at the next that is solicited or
    /// has failed.
    pub fn arm(&mut self, solicited_only: bool) {
        let asked = if solicited_only { Armed::Solicited } else { Armed::Any };
        self.armed = self.armed.max(Some(asked));
    }

    /// Whether an event has been asked for and not given.
    pub fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    /// Whether it has lost a completion for want of room.
    pub fn is_overrun(&self) -> bool {
        self.is_overrun
    }

    /// Whether there is nothing to poll.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds a completion, and gives the event that follows for the queue numbered `id`.
    #[inline]
    pub(super) fn push(&mut self, id: usize, entry: WorkCompletion, frees: Frees) -> Option<Event> {
        if self.is_overrun || self.entries.len() == self.depth {
            return (!std::mem::replace(&mut self.is_overrun, true)).then_some(Event::Overrun(id));
        }
        self.entries.push_back((entry, frees));
        let is_solicited = entry.solicited || entry.status != Status::Success;
        self.armed.take_if(|armed| *armed == Armed::Any || is_solicited).map(|_| Event::Notify(id))
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<(WorkCompletion, Frees)> {
        self.entries.pop_front()
    }

    /// Removes the completions of one queue pair, and tells `free` of each.
    pub(super) fn purge(&mut self, qpn: u32, mut free: impl FnMut(Frees)) {
        self.entries.retain(|&(entry, frees)| {
            if entry.qpn == qpn {
                free(frees);
            }
            entry.qpn != qpn
        });
    }
}

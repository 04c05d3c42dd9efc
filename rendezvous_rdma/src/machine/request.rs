//! Calls in progress, how they end, and inboxes that collect the finished ones.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;
use tensorlane_base::{Error, Rank, Result};
use tensorlane_transport::Span;

use super::Machine;
use super::receive::check_fit;
use crate::parcel::{Destination, Header, OfferId, Parcel};

pub type RequestId = usize;
/// Never used twice, so a request that outlives its inbox finds none.
pub type InboxId = u64;
/// Orders the tensors that a receive may give back. It is [`NO_ARRIVAL`] for any other.
pub type Arrival = u64;

pub const NO_ARRIVAL: Arrival = 0;

/// How a receive takes its tensor.
pub enum Want {
    Copy,
    /// In place if the transport allows, and otherwise a copy.
    View,
    Into(Destination),
    /// Not now: keep it on offer, to be read at will.
    Lease,
    /// As a lease if it is in a GPU's memory, and otherwise as a view. It must fit any header given.
    Anywhere(Option<Box<Header>>),
}

impl Want {
    /// Fails unless it can take a tensor with this header.
    pub fn check_fit(&self, header: &Header) -> Result<()> {
        match self {
            Self::Into(into) => check_fit(&into.header, header),
            Self::Anywhere(Some(expected)) => check_fit(expected, header),
            _ => Ok(()),
        }
    }

    pub fn fail(self, error: Error) -> Outcome {
        Outcome::Failed(error, if let Self::Into(into) = self { Some(into) } else { None })
    }
}

/// How a request ended.
pub enum Outcome {
    Received(Parcel),
    /// The holder must release the offer, after dropping the bytes.
    Viewed(Parcel, OfferId),
    Filled(Destination),
    /// The holder must end the lease.
    Leased(Header, OfferId, Span),
    /// A send whose memory is free again.
    Released,
    Failed(Error, Option<Destination>),
}

/// What a read is from, which says what to tell the owner afterwards.
#[derive(Clone, Copy)]
pub enum Source {
    /// An offer that an earlier receive left unread is held as a lease.
    Offer {
        offer: OfferId,
        span: Span,
        is_leased: bool,
    },
    Lease(OfferId),
}

pub enum Stage {
    /// A receive in a table, or one that waits for its [`Request::claim`].
    Posted(Want),
    /// A receive whose destination a provider holds.
    Reading {
        header: Header,
        source: Source,
        callers: bool,
    },
    /// A send that waits for its release.
    Offered,
    Done(Outcome),
}

/// Who hears when a request ends.
#[derive(Clone, Copy)]
pub enum Owner {
    /// Whoever has its id.
    Caller,
    Inbox(InboxId, usize),
    /// The caller has given up, but the request could not be stopped.
    Nobody,
    /// The caller has given up, and the tensor waits for another receive.
    Table,
    /// That other receive, once it has come.
    Heir(RequestId),
}

pub struct Request {
    pub peer: Rank,
    pub owner: Owner,
    pub stage: Stage,
    /// The sender's bytes that the start of a posted receive's destination already has.
    pub drafted: Option<Span>,
    /// Orders a posted receive among the wildcard receives.
    pub posted: u64,
    /// That of the tensor that a receive has matched.
    pub arrival: Arrival,
    /// A request that holds the tensor for this receive: one whose read it waits for, or one that
    /// goes back to the table because this receive has failed.
    pub claim: Option<RequestId>,
}

#[derive(Default)]
struct Inbox {
    done: VecDeque<(usize, RequestId)>,
    poked: bool,
}

#[derive(Default)]
pub struct Requests {
    pub all: Slab<Request>,
    inboxes: HashMap<InboxId, Inbox>,
    next_inbox: InboxId,
}

impl Requests {
    #[inline]
    pub fn insert(&mut self, peer: Rank, owner: Owner, stage: Stage) -> RequestId {
        self.all.insert(Request {
            peer,
            owner,
            stage,
            drafted: None,
            posted: 0,
            arrival: NO_ARRIVAL,
            claim: None,
        })
    }

    #[inline]
    pub fn is_done(&self, id: RequestId) -> bool {
        matches!(self.all[id].stage, Stage::Done(_))
    }

    /// Removes a finished request.
    #[inline]
    pub fn take(&mut self, id: RequestId) -> Outcome {
        match self.all.remove(id).stage {
            Stage::Done(outcome) => outcome,
            _ => unreachable!("only a finished request is taken"),
        }
    }

    /// Takes the want out of a posted request, which the caller then moves to its next stage.
    #[inline]
    pub fn take_want(&mut self, id: RequestId) -> Want {
        match &mut self.all[id].stage {
            Stage::Posted(want) => std::mem::replace(want, Want::Copy),
            _ => unreachable!("only posted requests wait in a table"),
        }
    }

    /// Ends a request, and says whether anyone is there to take it.
    #[inline]
    pub fn finish(&mut self, id: RequestId, outcome: Outcome) -> bool {
        let request = &mut self.all[id];
        request.stage = Stage::Done(outcome);
        match request.owner {
            Owner::Caller | Owner::Table => true,
            Owner::Inbox(inbox, tag) => {
                self.inboxes.get_mut(&inbox).map(|inbox| inbox.done.push_back((tag, id))).is_some()
            }
            Owner::Nobody | Owner::Heir(_) => false,
        }
    }

    pub fn open_inbox(&mut self) -> InboxId {
        self.next_inbox += 1;
        self.inboxes.insert(self.next_inbox, Inbox::default());
        self.next_inbox
    }

    /// Gives the finished requests that were never collected.
    pub fn close_inbox(&mut self, id: InboxId) -> Vec<RequestId> {
        self.inboxes.remove(&id).into_iter().flat_map(|it| it.done).map(|(_, id)| id).collect()
    }

    #[inline]
    pub fn has_news(&self, id: InboxId) -> bool {
        self.inboxes.get(&id).is_none_or(|inbox| inbox.poked || !inbox.done.is_empty())
    }

    pub fn poke(&mut self, id: InboxId) {
        self.inboxes.entry(id).and_modify(|inbox| inbox.poked = true);
    }

    /// The tag and id of a finished request. Also clears a poke.
    #[inline]
    pub fn next_in(&mut self, id: InboxId) -> Option<(usize, RequestId)> {
        let inbox = self.inboxes.get_mut(&id)?;
        inbox.poked = false;
        inbox.done.pop_front()
    }
}

impl Machine {
    /// Fails a posted receive that is in no table.
    pub(super) fn fail(&mut self, id: RequestId, error: Error) {
        let outcome = self.requests.take_want(id).fail(error);
        self.finish(id, outcome);
    }

    #[inline]
    pub(super) fn finish(&mut self, id: RequestId, outcome: Outcome) {
        if !self.requests.finish(id, outcome) {
            self.finish_for_another(id);
        }
    }

    #[cold]
    fn finish_for_another(&mut self, id: RequestId) {
        match self.requests.all[id].owner {
            Owner::Heir(heir) => self.pass_to_heir(heir, id),
            _ => self.discard(id),
        }
    }

    /// Removes a finished request that nobody wants.
    #[cold]
    pub fn discard(&mut self, id: RequestId) {
        let from = self.requests.all[id].peer;
        let outcome = self.requests.take(id);
        self.dispose(from, outcome);
    }

    /// Lets go of what an outcome holds of `from`'s.
    pub fn dispose(&mut self, from: Rank, outcome: Outcome) {
        match outcome {
            Outcome::Viewed(view, offer) => {
                let len = view.buffer.len();
                drop(view);
                self.release(from, offer, len);
            }
            Outcome::Leased(_, offer, _) => self.end_lease(from, offer),
            _ => {}
        }
    }
}

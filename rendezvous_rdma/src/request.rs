//! Operations in progress, how they end, and who hears of that.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;
use slab::Slab;
use tensorlane_base::{Error, Rank, Result};
use tensorlane_memory_registry::HostArray;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::Span;

use crate::ending::{Callback, Ending};
use crate::key::StepId;
use crate::parcel::{Destination, Header, Parcel, Release, RemoteOffer, StreamId};
use crate::sources::OwnedSources;

/// Names a request to the machine that has it.
pub type RequestId = usize;
/// The same for a schedule.
pub type ScheduleId = usize;
/// Never used twice, so a request that outlives its inbox finds none.
pub type InboxId = u64;
/// Orders the tensors that a receive may give back. It is [`NO_ARRIVAL`] for any other.
pub type Arrival = u64;

pub const NO_ARRIVAL: Arrival = 0;

/// Says where a received tensor stood in its sender's order, so that it can be put back there.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    /// The rank that sent it.
    pub source: Rank,
    pub(crate) arrival: Arrival,
}

/// How a receive takes its tensor.
pub enum Want {
    /// In new memory of this rank's.
    Copy,
    /// In place if the provider can map it, and otherwise as a copy.
    View,
    Into(Destination),
    /// Into the start of it. It becomes `Into` as much as the tensor needs, once that is known.
    IntoStart(Destination),
    /// Not at all: it only learns the header.
    Probe,
    /// Left on offer, to be read any number of times.
    Lease,
    /// As a lease if it is in a GPU's memory, and otherwise as a view. It must fit any header given.
    Anywhere(Option<Box<Header>>),
    /// For a caller who copies it to an array with this header. As `Anywhere`, but it is also left on offer if it
    /// is large and cannot be mapped, to be read a window at a time.
    ForArray(Box<Header>),
}

impl Want {
    /// Fails unless it can take a tensor with this header.
    #[inline]
    pub fn check_fit(&self, header: &Header) -> Result<()> {
        match self {
            Self::Into(into) => into.header.check_fit(header),
            Self::Anywhere(Some(expected)) | Self::ForArray(expected) => expected.check_fit(header),
            Self::IntoStart(into) => into.header.check_start_fit(header).map(drop),
            _ => Ok(()),
        }
    }

    /// The same for the tensor that it has matched.
    #[inline]
    pub fn fit(&mut self, header: &Header) -> Result<()> {
        let Self::IntoStart(into) = self else { return self.check_fit(header) };
        let len = into.header.check_start_fit(header)?;
        let mut buffer = std::mem::take(&mut into.buffer);
        buffer.truncate(len);
        *self = Self::Into(Destination { header: header.clone(), buffer, ..*into });
        Ok(())
    }

    pub fn into_destination(self) -> Option<Destination> {
        if let Self::Into(into) | Self::IntoStart(into) = self { Some(into) } else { None }
    }
}

/// How a request ended.
pub enum Outcome {
    Received(Parcel),
    /// The holder must release the offer, after dropping the bytes.
    Viewed(Parcel, Release),
    Filled(Destination),
    /// The holder must end the lease.
    Leased(Header, RemoteOffer),
    Probed(Header),
    /// A send whose memory is free again, a schedule that has done its work, or a receive whose
    /// [`Sink::Array`] has been filled.
    Released,
    Failed(Error, Option<Destination>),
}

// Each receive moves its outcome several times, and a larger value is moved by a call of `memcpy`.
#[cfg(test)]
const _: () = assert!(size_of::<Outcome>() <= 128);

/// Where a read is from, which decides what its owner is told afterwards.
#[derive(Clone, Copy)]
pub enum Source {
    /// An offer that has just matched.
    Offer(RemoteOffer),
    /// An offer that an earlier receive left unread, and that is held as a lease.
    Unread(RemoteOffer),
    /// A lease that its holder keeps. The read counts as one more holder.
    Lease(RemoteOffer),
    /// Memory on this host, and the offer to release if that is a view.
    Local(Option<Release>),
}

impl Source {
    /// The offer, if a provider or its owner has a part in reading it.
    #[inline]
    pub fn remote(self) -> Option<RemoteOffer> {
        match self {
            Self::Offer(remote) | Self::Unread(remote) | Self::Lease(remote) => Some(remote),
            Self::Local(_) => None,
        }
    }
}

/// A receive whose destination a provider or a job holds.
pub struct Reading {
    pub header: Header,
    pub source: Source,
    /// Whether the destination goes to the caller as the one that it brought.
    pub is_callers: bool,
    /// The destination was swapped under way, and lacks what had landed by then.
    pub is_partial: bool,
}

impl Reading {
    #[inline]
    pub fn new(header: Header, source: Source, is_callers: bool) -> Self {
        Self { header, source, is_callers, is_partial: false }
    }
}

pub enum Stage {
    /// A receive in a table, or one that waits for its [`Request::claim`].
    Posted(Want),
    Reading(Reading),
    /// A send that waits for its release.
    Offered,
    /// A schedule of this step goes on in the background.
    Scheduled(StepId),
    /// Another thread will end it, after any such receive has matched.
    Delegated(Option<RequestId>),
    Done(Outcome),
}

/// Who hears when a request ends.
#[derive(Clone, Copy)]
pub enum Owner {
    /// Whoever has its id.
    Caller,
    /// The same, by way of a callback.
    Callback,
    Inbox(InboxId, usize),
    Schedule(ScheduleId),
    /// The caller has given up, but the request could not be stopped.
    Nobody,
    /// The caller has given up, and the tensor waits for another receive.
    Table,
    /// That other receive, once it has come.
    Successor(RequestId),
}

/// A receive's end of a stream.
#[derive(Default)]
pub struct Inflow {
    pub stream: StreamId,
    /// The bytes of the chunks that have been announced, and of those that have been copied.
    pub announced: usize,
    pub copied: usize,
    /// Where they go, if the receive has no destination of its own.
    pub sink: Sink,
}

#[derive(Default)]
pub enum Sink {
    #[default]
    None,
    Fresh(BufferMut),
    /// An array in which no read can land, whose caller waits for as long as the receive is posted.
    Array(HostArray<'static>),
}

pub struct Request {
    pub peer: Rank,
    pub owner: Owner,
    pub stage: Stage,
    /// The sender's bytes that a posted receive has already copied from pipelined fragments.
    pub prefix: Option<Span>,
    /// What a posted receive has had of a stream, and where it puts that.
    pub inflow: Option<Box<Inflow>>,
    /// Orders a posted receive among the wildcard receives.
    pub posted: u64,
    /// That of the tensor that a receive has matched.
    pub arrival: Arrival,
    /// A request that holds the tensor for this receive: one whose read it waits for, or one that
    /// goes back to the table because this receive has failed.
    pub claim: Option<RequestId>,
    /// Where to say that it has ended, if somebody has asked and it has not.
    pub ending: Option<Arc<Ending>>,
    /// How to post a started wildcard receive again, if the sender that it has matched is lost.
    pub repost: Option<Box<Repost>>,
}

#[derive(Clone)]
pub struct Repost {
    pub name: CompactString,
    pub sources: OwnedSources,
}

/// What is left to do about a request that has just ended.
pub enum Followup {
    None,
    Run(Callback),
    Wake(ScheduleId),
    /// Nobody will take it.
    Discard,
}

#[derive(Default)]
struct Inbox {
    done: VecDeque<(usize, RequestId)>,
    is_poked: bool,
}

#[derive(Default)]
pub struct Requests {
    all: Slab<Request>,
    callbacks: HashMap<RequestId, Callback>,
    inboxes: HashMap<InboxId, Inbox>,
    last_inbox: InboxId,
}

impl Requests {
    #[inline]
    pub fn insert(&mut self, peer: Rank, owner: Owner, stage: Stage) -> RequestId {
        let request = Request {
            peer,
            owner,
            stage,
            prefix: None,
            inflow: None,
            posted: 0,
            arrival: NO_ARRIVAL,
            claim: None,
            ending: None,
            repost: None,
        };
        self.all.insert(request)
    }

    /// The id that the next `insert` will give.
    #[inline]
    pub fn next_id(&self) -> RequestId {
        self.all.vacant_key()
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.all.iter()
    }

    #[inline]
    pub fn is_done(&self, id: RequestId) -> bool {
        matches!(self.all[id].stage, Stage::Done(_))
    }

    #[inline]
    pub fn remove(&mut self, id: RequestId) -> Stage {
        self.all.remove(id).stage
    }

    /// Removes a finished request.
    #[inline]
    pub fn take(&mut self, id: RequestId) -> Outcome {
        let Stage::Done(outcome) = self.remove(id) else { unreachable!("it has not ended") };
        outcome
    }

    /// What a posted receive asks for.
    #[inline]
    pub fn want(&mut self, id: RequestId) -> &mut Want {
        let Stage::Posted(want) = &mut self.all[id].stage else { unreachable!("it is not posted") };
        want
    }

    /// Takes the destination out of a posted receive, which the caller then moves to its next stage.
    #[inline]
    pub fn take_destination(&mut self, id: RequestId) -> Option<Destination> {
        std::mem::replace(self.want(id), Want::Copy).into_destination()
    }

    /// Takes the state of a read that has ended. The caller must then finish the request.
    #[inline]
    pub fn take_reading(&mut self, id: RequestId) -> Reading {
        let stage = std::mem::replace(&mut self.all[id].stage, Stage::Offered);
        let Stage::Reading(reading) = stage else { unreachable!("it has no read") };
        reading
    }

    #[inline]
    #[must_use]
    pub fn finish(&mut self, id: RequestId, outcome: Outcome) -> Followup {
        let request = &mut self.all[id];
        request.stage = Stage::Done(outcome);
        match request.owner {
            Owner::Caller | Owner::Table | Owner::Successor(_) => Followup::None,
            Owner::Callback => self.callbacks.remove(&id).map_or(Followup::None, Followup::Run),
            Owner::Inbox(inbox, tag) => match self.inboxes.get_mut(&inbox) {
                Some(inbox) => {
                    inbox.done.push_back((tag, id));
                    Followup::None
                }
                None => Followup::Discard,
            },
            Owner::Schedule(schedule) => Followup::Wake(schedule),
            Owner::Nobody => Followup::Discard,
        }
    }

    /// Has `callback` follow a caller's request. If that has ended already, it comes back.
    #[must_use]
    pub fn set_callback(&mut self, id: RequestId, callback: Callback) -> Option<Callback> {
        if self.is_done(id) {
            return Some(callback);
        }
        self.all[id].owner = Owner::Callback;
        self.callbacks.insert(id, callback)
    }

    pub fn open_inbox(&mut self) -> InboxId {
        self.last_inbox += 1;
        self.inboxes.insert(self.last_inbox, Inbox::default());
        self.last_inbox
    }

    /// Gives the finished requests that were never collected.
    pub fn close_inbox(&mut self, id: InboxId) -> Vec<RequestId> {
        self.inboxes.remove(&id).into_iter().flat_map(|it| it.done).map(|(_, id)| id).collect()
    }

    #[inline]
    pub fn has_news(&self, id: InboxId) -> bool {
        self.inboxes.get(&id).is_none_or(|inbox| inbox.is_poked || !inbox.done.is_empty())
    }

    pub fn poke(&mut self, id: InboxId) {
        self.inboxes.entry(id).and_modify(|inbox| inbox.is_poked = true);
    }

    /// The tag and id of a finished request. Also clears a poke.
    #[inline]
    pub fn next_in(&mut self, id: InboxId) -> Option<(usize, RequestId)> {
        let inbox = self.inboxes.get_mut(&id)?;
        inbox.is_poked = false;
        inbox.done.pop_front()
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: RequestId) -> &Request {
        &self.all[id]
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.all[id]
    }
}

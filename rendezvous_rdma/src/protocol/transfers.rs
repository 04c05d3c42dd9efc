//! The parts that every protocol acts on.

use tensorlane_base::{Error, Rank, Result, ensure, error};
use tensorlane_memory_registry::{Arena, Commit};
use tensorlane_tensor::BufferMut;

use super::payloads::Payloads;
use super::select::Memory;
use crate::connection::{Connection, Context, Peers};
use crate::ending::{Callback, Listeners};
use crate::job::{Job, Pin};
use crate::key::{Channel, Key, StepId, check_name, closed};
use crate::parcel::{PeerId, Release, RemoteOffer};
use crate::request::{Followup, Outcome, Owner, RequestId, Requests, ScheduleId, Stage};
use crate::schedules::Schedules;
use crate::streams::Streams;
use crate::wire::Notice;

pub struct Transfers {
    pub peers: Peers,
    pub context: Context,
    pub requests: Requests,
    pub schedules: Schedules,
    pub streams: Streams,
    pub payloads: Payloads,
    pub arena: Arena,
}

impl Transfers {
    pub fn new(context: Context, arena: Arena) -> Self {
        let peers = Peers::new(context.config.rank, context.config.size);
        let requests = Requests::default();
        let schedules = Schedules::default();
        let streams = Streams::default();
        Self { peers, context, requests, schedules, streams, payloads: Payloads::default(), arena }
    }

    #[inline]
    pub fn rank(&self) -> Rank {
        self.context.config.rank
    }

    /// What every call checks first.
    #[inline(always)]
    pub fn check_key(&self, key: Key<'_>) -> Result<()> {
        self.check_rank(key.peer)?;
        if let Some(refusal) = self.peers.why_unaccepted(key.peer)
            && !matches!(key.channel, Channel::Publish(_) | Channel::Staging(_))
        {
            return Err(self.context.first_cause(refusal.clone()));
        }
        check_name(key.name)
    }

    #[inline(always)]
    pub fn check_rank(&self, rank: Rank) -> Result<()> {
        let size = self.context.config.size;
        ensure!(
            rank < self.peers.limit(),
            InvalidArgument,
            "there is no rank {rank} in a job of {size}"
        );
        if self.context.is_closing { Err(closed()) } else { Ok(()) }
    }

    /// Connects to `rank` if need be, and spends a credit on one item for it.
    #[inline(always)]
    pub fn reserve(&mut self, rank: Rank) -> Result<(&mut Connection, &mut Context)> {
        let connection = self.peers.connect(&mut self.context, rank)?;
        connection.reserve(&self.context)?;
        Ok((connection, &mut self.context))
    }

    /// The connection to `peer`, or why that has ended. After that its offers may be overwritten.
    #[inline]
    pub fn connection(&mut self, peer: PeerId) -> Result<(&mut Connection, &mut Context)> {
        if self.peers.get(peer).is_none() {
            return Err(self.loss_of_peer(peer.rank));
        }
        Ok((self.peers.get(peer).expect("it was just found"), &mut self.context))
    }

    /// The error for what depends on a process that has gone. Another may have its rank by now.
    #[cold]
    fn loss_of_peer(&self, rank: Rank) -> Error {
        if self.peers.is_down(rank) {
            return self.loss(rank);
        }
        let error = error!(
            Unavailable,
            "rank {rank} has restarted, and what its last process had sent or published is lost"
        );
        self.context.first_cause(error).caused_by(rank)
    }

    /// Fails if this rank or the peer has begun to leave. A peer that leaves ends its leases.
    pub fn check_staying(&mut self, peer: PeerId) -> Result<()> {
        self.check_rank(peer.rank)?;
        self.connection(peer)?.0.cause().cloned().map_or(Ok(()), Err)
    }

    /// The ranks that a step's schedules are waiting for, in order: those whose pieces have not come, or else
    /// those with which a transfer has not ended.
    #[cold]
    pub fn late_in(&self, step: StepId) -> Vec<Rank> {
        let mut ranks = self.schedules.late_in(step);
        if ranks.is_empty() {
            let is_of_step =
                |owner| matches!(owner, Owner::Schedule(id) if self.schedules.step_of(id) == step);
            let requests = self.requests.iter().map(|(_, request)| request);
            let open = requests.filter(|it| !matches!(it.stage, Stage::Done(_)));
            ranks.extend(open.filter(|it| is_of_step(it.owner)).map(|it| it.peer));
        }
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// The error for what depends on a peer that has gone.
    pub fn loss(&self, rank: Rank) -> Error {
        self.peers.loss(&self.context, rank)
    }

    #[inline]
    pub fn memory_of(&self, buffer: &BufferMut) -> Memory {
        Memory::of_home(self.arena.home(buffer.place()))
    }

    /// New memory for a receive, and its pages if they are too many to get under the lock.
    #[inline]
    pub fn allocate(&mut self, len: usize) -> Result<(BufferMut, Option<Commit>)> {
        let (buffer, mut commit) = self.arena.reserve(len).or_else(|_| self.reserve_again(len))?;
        commit
            .take_if(|it| it.bytes() <= self.context.config.slow_from)
            .into_iter()
            .for_each(Commit::run);
        Ok((buffer, commit))
    }

    /// Chunks that the arena has given up count against the limits of the process until they are freed.
    #[cold]
    fn reserve_again(&mut self, len: usize) -> Result<(BufferMut, Option<Commit>)> {
        self.peers.deregister_retired(&mut self.context);
        self.arena.free_retired();
        self.arena.reserve(len)
    }

    pub fn keep_pins(&mut self, pins: impl IntoIterator<Item = Pin>) {
        let spare =
            Vec::from_iter(pins.into_iter().filter_map(|it| self.context.providers.keep_pin(it)));
        self.context.jobs.extend((!spare.is_empty()).then_some(Job::Unpin(spare)));
    }

    #[inline]
    pub fn finish(&mut self, id: RequestId, outcome: Outcome) {
        self.announce_end(id, matches!(outcome, Outcome::Failed(..)));
        match self.requests.finish(id, outcome) {
            Followup::None => {}
            Followup::Run(callback) => self.context.jobs.push_back(Job::Callback(callback)),
            Followup::Wake(schedule) => {
                self.schedules.get_mut(schedule).finished.push(id);
                self.wake(schedule);
            }
            Followup::Discard => self.discard(id),
        }
    }

    /// Tells those who watch a request that it has ended, or has been given up.
    #[inline]
    pub fn announce_end(&mut self, id: RequestId, has_failed: bool) {
        if let Some(ending) = self.requests[id].ending.take() {
            self.tell(ending.end(has_failed));
        }
    }

    #[inline(never)]
    fn tell(&mut self, Listeners { wakers, callbacks }: Listeners) {
        self.context.totals.endings += 1;
        self.context.jobs.extend(wakers.into_iter().map(Job::Wake));
        self.context.jobs.extend(callbacks.into_iter().map(Job::Callback));
    }

    /// Has a schedule look at what has happened.
    #[inline]
    pub fn wake(&mut self, schedule: ScheduleId) {
        self.context.needs_poll = true;
        self.schedules.wake(schedule);
    }

    /// The same for all of them.
    pub fn wake_all(&mut self) {
        self.context.needs_poll = true;
        self.schedules.wake_all();
    }

    /// Fails a posted receive that is in no table.
    pub fn fail(&mut self, id: RequestId, error: Error) {
        let destination = self.requests.take_destination(id);
        self.finish(id, Outcome::Failed(error, destination));
    }

    /// Has `callback` run once a request has ended, or at once if there is none.
    pub fn on_completion(&mut self, id: Option<RequestId>, callback: Callback) {
        let due = match id {
            Some(id) => self.requests.set_callback(id, callback),
            None => Some(callback),
        };
        self.context.jobs.extend(due.map(Job::Callback));
    }

    /// Has a request discarded when it ends, or now if it has.
    pub fn disown(&mut self, id: RequestId) {
        self.requests[id].owner = Owner::Nobody;
        if self.requests.is_done(id) {
            self.discard(id);
        }
    }

    #[cold]
    fn discard(&mut self, id: RequestId) {
        let outcome = self.requests.take(id);
        self.dispose(outcome);
    }

    /// Lets go of what an outcome holds of a peer's.
    pub fn dispose(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Viewed(view, release) => {
                drop(view);
                self.release(release);
            }
            Outcome::Leased(_, remote) => self.end_lease(&remote),
            _ => {}
        }
    }

    /// Tells the owner of an offer that we have finished with it.
    #[inline]
    pub fn release(&mut self, Release { owner, id, len }: Release) {
        if let Some(connection) = self.peers.get(owner) {
            connection.release(&mut self.context, id, len);
        }
    }

    /// The same for a schedule, whose next piece may carry the release. If the owner `is_waiting` for it, it
    /// goes at the latest when that schedule has to wait.
    #[inline]
    pub fn release_for(&mut self, schedule: ScheduleId, release: Release, is_waiting: bool) {
        if let Some(connection) = self.peers.get(release.owner) {
            connection.notify(&mut self.context, Notice::Released(release.id));
            self.schedules.get_mut(schedule).owes_releases |= is_waiting;
        }
    }

    /// Ends a lease, or one read of it. The owner hears when all have ended.
    #[inline]
    pub fn end_lease(&mut self, remote: &RemoteOffer) {
        if let Some(connection) = self.peers.get(remote.owner) {
            connection.end_lease(&mut self.context, remote.offer.id, Notice::Released);
        }
    }

    /// An error means that the peer has broken the protocol.
    #[inline]
    pub fn handle_notice(&mut self, from: Rank, notice: Notice) -> Result<()> {
        let Some(connection) = self.peers.of_rank_mut(from) else { return Ok(()) };
        if let Some((id, outcome)) = connection.handle_notice(&mut self.context, notice)? {
            self.finish(id, outcome);
        }
        Ok(())
    }
}

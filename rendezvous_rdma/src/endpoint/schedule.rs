//! What a schedule, such as a collective, can ask of the endpoint: to send pieces, to take those that
//! have come, and to be run in the background.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, Wait, error};
use tensorlane_tensor::{Buffer, BufferMut};

use super::conclude::failure;
use super::handle::Endpoint;
use super::request::Request;
use crate::key::{StepId, closed};
use crate::machine::{Goal, Machine};
use crate::piece::{CallKey, Claim, Contents, Label, Piece, Unread};
use crate::progress::Locked;
use crate::protocol::loan::{self, Loan};
use crate::protocol::piece::{self, Outbound, Sent};
use crate::protocol::read;
use crate::request::{Outcome, Owner, RequestId, ScheduleId, Stage};
use crate::schedules::Task;

/// One schedule's end of its transfers. It must have seen each of its requests end, or have
/// [forgotten](Self::forget) it, before it drops.
pub struct Schedule {
    endpoint: Endpoint,
    id: ScheduleId,
}

/// What has happened to a schedule.
#[derive(Default)]
pub struct News {
    /// The pieces that have come, in order.
    pub pieces: Vec<Piece>,
    /// Its sends and reads that have ended.
    pub ended: SmallVec<[(RequestId, Ended); 2]>,
}

/// How a send or a read ended.
pub enum Ended {
    /// The send was released, or the read has filled its destination.
    Done,
    /// The read has landed here.
    Copied(Buffer),
    /// The peer has gone, or has declined the send.
    Failed(Error),
}

impl Endpoint {
    /// A schedule that its caller runs.
    #[inline]
    pub fn open_schedule(&self, step: StepId) -> Result<Schedule> {
        let id = self.lock()?.machine.transfers.schedules.open(step);
        Ok(Schedule { endpoint: self.clone(), id })
    }

    /// Has the threads that drive run a schedule. Its first turn is taken now.
    ///
    /// `work` must not block, and may be pending only after a [`look`](Schedule::look) has found nothing.
    /// `give_up` must have it fail soon, with the error that ended a caller's wait.
    pub fn start_schedule<T: Send + 'static, Work>(
        &self,
        step: StepId,
        work: impl FnOnce(Schedule) -> Work,
        give_up: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Request<T>>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let schedule = self.open_schedule(step)?;
        let id = schedule.id;
        let work = work(schedule);
        let result = Arc::new(Mutex::new(None));
        let slot = result.clone();
        let work = Box::pin(async move { work.await.map(|value| *slot.lock() = Some(value)) });
        let mut state = self.lock()?;
        let transfers = &mut state.machine.transfers;
        let request = transfers.requests.insert(self.rank(), Owner::Caller, Stage::Scheduled(step));
        state.run(Task { id, request, work });
        drop(state);
        let take = move || result.lock().take().ok_or_else(|| error!(Internal, "it gave nothing"));
        Ok(self.request_of_schedule(step, request, take, give_up))
    }

    /// The ranks that a step's schedules are waiting for, in order.
    pub fn late_in(&self, step: StepId) -> Vec<Rank> {
        self.lock().map(|it| it.machine.transfers.late_in(step)).unwrap_or_default()
    }
}

impl Schedule {
    /// By which another schedule can [`wake`](Self::wake) this one.
    pub fn id(&self) -> ScheduleId {
        self.id
    }

    /// Gives news to a schedule that has not ended.
    pub fn wake(&self, other: ScheduleId) {
        self.lock().machine.transfers.wake(other);
    }

    /// Sends another rank a piece. It never waits.
    #[inline]
    pub fn send(&self, to: Rank, label: &Label, piece: &Outbound<'_>) -> Result<Sent> {
        let machine = &mut self.lock().machine;
        check_step(machine, label.call.step)?;
        piece::send(&mut machine.transfers, Some(self.id), to, label, piece)
    }

    /// Adds what has happened in `call` to `news`, and says whether the schedule should look at that.
    /// If nothing has, it waits, unless there is no `wait`.
    ///
    /// It fails if the step has ended, or if nothing more will come from one of the `awaited`. The first
    /// `late` of those are the ones to blame for a long wait.
    #[inline]
    pub fn look(
        &self,
        call: CallKey,
        (awaited, late): (&[Rank], usize),
        wait: Option<Wait<'_>>,
        news: &mut News,
    ) -> Result<bool> {
        let mut state = self.lock();
        if self.take_pieces(&mut state.machine, call, news)? | self.take_ended(&mut state, news) {
            return Ok(true);
        }
        self.send_releases(&mut state.machine);
        let transfers = &mut state.machine.transfers;
        for &rank in awaited {
            if transfers.peers.connect(&mut transfers.context, rank)?.has_ended() {
                return Err(transfers.loss(rank));
            }
        }
        transfers.schedules.get_mut(self.id).late = SmallVec::from_slice(&awaited[..late]);
        let Some(wait) = wait else { return Ok(false) };
        state.wait(Goal::News(self.id), wait)?;
        self.take_pieces(&mut state.machine, call, news)?;
        self.take_ended(&mut state, news);
        Ok(true)
    }

    /// As `look`, for the ends of its requests alone. It cannot fail, and waits for ever if `may_block`.
    pub fn look_at_requests(&self, may_block: bool, news: &mut News) -> bool {
        let mut state = self.lock();
        if may_block {
            // With no deadline and no switch, it cannot fail.
            let _ = state.wait(Goal::News(self.id), Wait::FOREVER);
        }
        self.take_ended(&mut state, news)
    }

    /// Sends the releases that their senders wait for, and that no piece has carried.
    #[inline(always)]
    fn send_releases(&self, machine: &mut Machine) {
        if std::mem::take(&mut machine.transfers.schedules.get_mut(self.id).owes_releases) {
            machine.flush();
        }
    }

    #[inline(always)]
    fn take_pieces(&self, machine: &mut Machine, call: CallKey, news: &mut News) -> Result<bool> {
        check_step(machine, call.step)?;
        let before = news.pieces.len();
        machine.queues.mailboxes.take(&mut machine.transfers, call, self.id, &mut news.pieces);
        Ok(news.pieces.len() > before)
    }

    #[inline(always)]
    fn take_ended(&self, state: &mut Locked<'_>, news: &mut News) -> bool {
        let transfers = &mut state.machine.transfers;
        let finished = &mut transfers.schedules.take_news(self.id).finished;
        let has_any = !finished.is_empty();
        while let Some(id) = finished.pop() {
            let ended = match transfers.requests.take(id) {
                Outcome::Released | Outcome::Filled(_) => Ended::Done,
                Outcome::Received(parcel) => Ended::Copied(parcel.buffer),
                outcome => Ended::Failed(failure(outcome)),
            };
            news.ended.push((id, ended));
        }
        has_any
    }

    /// Ends a view, whose bytes have been dropped.
    #[inline]
    pub fn release(&self, claim: Claim) {
        self.lock().machine.transfers.release_for(self.id, claim.release, claim.is_waiting);
    }

    /// Starts to read a piece, into `into` if a read can land there and otherwise into the arena.
    pub fn read(&self, piece: Unread, into: Option<BufferMut>) -> Result<RequestId> {
        piece::start_read(&mut self.lock().machine.transfers, self.id, piece, into)
    }

    /// Lets go of a piece that it will not use.
    pub fn decline(&self, contents: Contents) {
        piece::decline(&mut self.lock().machine.transfers, contents);
    }

    /// Ends a call. Any pieces that are `left` are for a later call with the same key.
    #[inline]
    pub fn end_call(&self, call: CallKey, left: Vec<Piece>) {
        let machine = &mut self.lock().machine;
        self.send_releases(machine);
        close_mailbox(machine, call, left);
    }

    /// Has a request go on with nobody to hear of its end.
    pub fn forget(&self, id: RequestId) {
        let transfers = &mut self.lock().machine.transfers;
        transfers.schedules.get_mut(self.id).finished.retain(|it| *it != id);
        transfers.disown(id);
    }

    /// Has the reader of a tracked send go on from a `copy` of the bytes that were lent.
    pub fn recall(&self, id: RequestId, lent: Loan, copy: Buffer) {
        let transfers = &mut self.lock().machine.transfers;
        if !transfers.requests.is_done(id) {
            loan::recall(transfers, lent, copy);
        }
    }

    /// Keeps a read from landing in the schedule's destination any more, and says whether it could.
    pub fn redirect(&self, id: RequestId) -> bool {
        let transfers = &mut self.lock().machine.transfers;
        !read::is_landing(transfers, id)
            || read::spare_destination(transfers, id)
                .is_some_and(|spare| read::redirect(transfers, id, spare).is_ok())
    }

    /// A forked child has no thread that runs a schedule, and cannot start one.
    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        self.endpoint.0.engine.lock()
    }
}

impl Drop for Schedule {
    #[inline]
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.transfers.schedules.close(self.id);
        }
    }
}

#[inline(always)]
pub(super) fn check_step(machine: &Machine, step: StepId) -> Result<()> {
    if machine.transfers.context.is_closing {
        return Err(closed());
    }
    machine.queues.steps.check(step)
}

/// Any pieces that are `left` are for whoever next makes a call with this key.
#[inline]
pub(super) fn close_mailbox(machine: &mut Machine, call: CallKey, left: Vec<Piece>) {
    let Machine { queues, transfers, .. } = machine;
    let has_any = !left.is_empty();
    queues.mailboxes.close(call, left);
    if has_any && (transfers.context.is_closing || queues.steps.check(call.step).is_err()) {
        queues.mailboxes.clear(transfers, |step| step == call.step);
    }
}

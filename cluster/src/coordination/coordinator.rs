//! One rank's RPCs, and its part in an abort.

use std::collections::{BTreeMap, HashMap, VecDeque};

use tensorlane_base::{Error, ErrorKind, Rank, Result, ensure, error};

use super::rpc::{Blockers, CallId, Message, Replies, Rpc, Stall, left};
use super::server::Server;
use super::store::MAX_VALUE;
use super::turnover::{Turnover, not_attached};

/// The most bytes in a key of the store.
const MAX_KEY: usize = 1024;

/// The two rounds of an abort. Every rank learns the cause before any acts on it. Otherwise a rank
/// that failed early could be taken for the cause by one that had not heard yet.
pub enum AbortEvent {
    /// From now on, this is the cause to give for any loss.
    Warned(Error),
    /// Every other rank now counts as lost.
    Aborted(Error),
}

/// A long wait that has been reported, and must be [withdrawn](Coordinator::withdraw_stall).
pub struct StallReport {
    to: Rank,
    call: CallId,
    stall: Stall,
}

struct Call {
    to: Rank,
    rpc: Option<Rpc>,
    reply: Option<Result<Vec<u8>>>,
}

/// The state machine. Feed it with `handle_*`, and drain it with `poll_*` after every call.
pub struct Coordinator {
    rank: Rank,
    size: usize,
    server: Server,
    turnover: Turnover,
    /// Counts the news of other processes, for those who wait for any.
    changes: u64,
    last_call: CallId,
    calls: HashMap<CallId, Call>,
    barriers_passed: u64,
    abort_cause: Option<Error>,
    is_aborted: bool,
    /// What every call fails with, once this rank has begun to close.
    closed: Option<Error>,
    transmits: VecDeque<(Rank, Message)>,
    events: VecDeque<AbortEvent>,
}

impl Coordinator {
    /// `devices` is this rank's reply to [`Rpc::Devices`]. `restarts` says how often each rank has been
    /// replaced so far.
    pub fn new(rank: Rank, size: usize, devices: Vec<u8>, restarts: BTreeMap<Rank, u32>) -> Self {
        Self {
            rank,
            size,
            server: Server::new(size, devices),
            turnover: Turnover::new(restarts),
            changes: 0,
            last_call: 0,
            calls: HashMap::new(),
            barriers_passed: 0,
            abort_cause: None,
            is_aborted: false,
            closed: None,
            transmits: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Why one of the job's own ranks has gone, if this rank knows that it has and has accepted no
    /// replacement.
    pub fn why_gone(&self, rank: Rank) -> Option<&Error> {
        let unaccepted = self.turnover.why_unaccepted(rank).filter(|_| !self.is_aborted);
        unaccepted.or_else(|| self.server.why_gone(rank))
    }

    /// Why the job has been aborted, if it has.
    pub fn why_aborted(&self) -> Option<&Error> {
        self.abort_cause.as_ref().filter(|_| self.is_aborted)
    }

    /// Who has come and gone.
    pub fn turnover(&self) -> &Turnover {
        &self.turnover
    }

    /// The same, to take arrivals and departures from.
    pub fn turnover_mut(&mut self) -> &mut Turnover {
        &mut self.turnover
    }

    /// A number that changes whenever a process comes or goes, and when this rank begins to close.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Changes that number.
    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    fn is_unlisted(&self, rank: Rank) -> bool {
        rank >= self.size && rank != self.rank && !self.turnover.is_listed(rank)
    }

    /// The RPC that enters the first barrier that this rank has not passed.
    pub fn next_barrier(&self) -> Rpc {
        Rpc::Barrier { restarts: self.turnover.total_restarts(), number: self.barriers_passed }
    }

    /// Starts a call, which must be [ended](Self::end_call).
    pub fn start_call(&mut self, to: Rank, rpc: Rpc) -> Result<CallId> {
        self.closed.clone().map_or(Ok(()), Err)?;
        let unaccepted = match rpc {
            Rpc::Barrier { .. } => self.turnover.first_unaccepted(),
            Rpc::Get(setter, _) => self.turnover.why_unaccepted(setter),
            _ => None,
        };
        unaccepted.filter(|_| !self.is_aborted).cloned().map_or(Ok(()), Err)?;
        if let Rpc::Set(key, _) | Rpc::Get(_, key) = &rpc {
            let len = key.len();
            ensure!(
                len <= MAX_KEY,
                InvalidArgument,
                "a name has {len} bytes; the most is {MAX_KEY}"
            );
        }
        ensure!(
            !matches!(&rpc, Rpc::Set(_, value) if value.len() > MAX_VALUE),
            InvalidArgument,
            "a value is over {MAX_VALUE} bytes; send it as a tensor"
        );
        let call = self.open_call(to, Some(rpc.clone()));
        self.send(to, Message::Call(call, rpc));
        Ok(call)
    }

    fn open_call(&mut self, to: Rank, rpc: Option<Rpc>) -> CallId {
        self.last_call += 1;
        let reply = self.is_unlisted(to).then(|| Err(not_attached(to)));
        self.calls.insert(self.last_call, Call { to, rpc, reply });
        self.last_call
    }

    /// Whether the call has its reply, or never will.
    pub fn is_done(&self, call: CallId) -> bool {
        let is_over = |it: &Call| it.reply.is_some() || self.why_gone(it.to).is_some();
        self.closed.is_some() || self.calls.get(&call).is_none_or(is_over)
    }

    /// Takes a call back. Unless its reply is on the way, it gets one that says whom it waited for.
    pub fn cancel_call(&mut self, call: CallId) {
        if let Some(Call { to, rpc: Some(rpc), .. }) = self.calls.get(&call) {
            self.send(*to, Message::Cancel(call, rpc.clone()));
        }
    }

    /// Forgets a call, and gives its reply.
    pub fn end_call(&mut self, call: CallId) -> Result<Vec<u8>> {
        let unanswered = || error!(Internal, "a call has had no reply");
        let Call { to, rpc, reply } = self.calls.remove(&call).ok_or_else(unanswered)?;
        let lost = || Err(self.why_gone(to).cloned().unwrap_or_else(unanswered));
        let reply = reply.unwrap_or_else(lost);
        if let (Some(Rpc::Barrier { restarts, number }), Ok(_)) = (rpc, &reply)
            && restarts == self.turnover.total_restarts()
        {
            self.barriers_passed = self.barriers_passed.max(number + 1);
        }
        // A rank that heard of an abort sooner may have left because of it.
        reply.map_err(|error| match &self.abort_cause {
            Some(cause) if error.kind() == ErrorKind::Unavailable => cause.clone(),
            _ => error,
        })
    }

    /// Whom a call waits for, if its reply depends on other ranks' programs.
    pub fn stall_of(&self, call: CallId) -> Option<Stall> {
        match self.calls.get(&call)?.rpc.as_ref()? {
            Rpc::Barrier { .. } => Some(Stall::new("at a barrier", Blockers::Barrier)),
            Rpc::Get(setter, key) => {
                let what = format_args!("getting '{key:.80}' of rank {setter}");
                Some(Stall::new(what, Blockers::All(vec![*setter])))
            }
            _ => None,
        }
    }

    /// Brings the report of a long wait up to date. It goes to the lowest rank that is left.
    pub fn report_stall(
        &mut self,
        stall: Option<Stall>,
        old: Option<StallReport>,
    ) -> Option<StallReport> {
        let to = (0..self.size).find(|&rank| self.why_gone(rank).is_none());
        if let Some(old) = old {
            if Some(old.to) == to && Some(&old.stall) == stall.as_ref() {
                return Some(old);
            }
            self.withdraw_stall(old);
        }
        let stall = stall?;
        let call = self.start_call(to?, Rpc::Stalled(stall.clone())).ok()?;
        Some(StallReport { to: to?, call, stall })
    }

    /// Says that a reported wait has ended.
    pub fn withdraw_stall(&mut self, StallReport { to, call, stall }: StallReport) {
        self.calls.remove(&call);
        self.send(to, Message::Cancel(call, Rpc::Stalled(stall)));
    }

    /// Describes the deadlock that a reported wait is part of, once that has been found.
    pub fn take_deadlock(&mut self, report: &StallReport) -> Option<String> {
        let reply = self.is_done(report.call).then(|| self.end_call(report.call))?;
        String::from_utf8(reply.ok()?).ok()
    }

    /// The first round of an abort. Gives a call for each rank, which ends when that knows the cause.
    pub fn warn_of_abort(&mut self, why: &str) -> Vec<CallId> {
        let rank = self.rank;
        let what = if rank < self.size { "the job" } else { "its own world" };
        let cause = error!(Aborted, "rank {rank} aborted {what}: {why}").caused_by(rank);
        let mut calls = Vec::new();
        for to in self.abort_reaches() {
            let call = self.open_call(to, None);
            self.send(to, Message::AbortWarning(call, (&cause).into()));
            calls.push(call);
        }
        calls
    }

    /// The second round.
    pub fn abort(&mut self) {
        self.abort_reaches().into_iter().for_each(|to| self.send(to, Message::Abort));
    }

    /// An attached process can abort only its own world.
    fn abort_reaches(&self) -> Vec<Rank> {
        if self.rank < self.size { (0..self.size).collect() } else { vec![self.rank] }
    }

    /// Rank 0 tells attached processes of an abort, and any process that comes after it.
    fn pass_on_abort(&mut self, to: Rank) {
        if let Some(cause) = self.why_aborted().filter(|_| self.rank == 0) {
            self.send(to, Message::AbortWarning(0, cause.into()));
            self.send(to, Message::Abort);
        }
    }

    /// Fails present and future calls with `error`, and tells rank 0. Serving goes on.
    pub fn begin_close(&mut self, error: Error) {
        if self.closed.is_some() {
            return;
        }
        for call in self.calls.values_mut() {
            call.reply.get_or_insert_with(|| Err(error.clone()));
        }
        self.closed = Some(error);
        self.note_change();
        self.send(0, Message::Call(0, Rpc::Leaving));
    }

    /// Takes in a message from another rank's coordinator.
    pub fn handle_message(&mut self, from: Rank, message: Message) {
        let mut replies = Replies::new();
        match message {
            Message::AbortWarning(..) | Message::Abort
                if from >= self.size && from != self.rank => {}
            Message::Call(call, Rpc::Ping) if self.closed.is_some() => {
                replies.push(((from, call), Err(left(self.rank))));
            }
            Message::Call(call, rpc) => {
                self.server.handle_call((from, call), rpc, &self.turnover, &mut replies);
            }
            Message::Cancel(call, rpc) => {
                self.server.handle_cancel((from, call), &rpc, &mut replies);
            }
            Message::Reply(call, reply) => self.handle_reply(from, call, reply.map_err(Into::into)),
            Message::AbortWarning(call, cause) => {
                let first = self.abort_cause.get_or_insert(cause.into());
                self.events.push_back(AbortEvent::Warned(first.clone()));
                replies.push(((from, call), Ok(Vec::new())));
            }
            Message::Abort => self.handle_abort(),
        }
        self.send_replies(replies);
    }

    /// Takes in the news that `rank` has gone.
    pub fn handle_down(&mut self, rank: Rank, error: &Error) {
        // The rank that warned of an abort may be the one that has gone.
        if rank < self.size {
            self.handle_abort();
        }
        self.mark_gone(rank, error);
    }

    /// A process is about to attach.
    pub fn handle_attached(&mut self, rank: Rank) {
        self.pass_on_abort(rank);
        if !self.is_aborted {
            self.turnover.handle_attached(rank);
        }
    }

    /// A process is about to replace `rank`, which has gone for this cause.
    pub fn handle_replaced(&mut self, rank: Rank, restarts: u32, cause: &Error) {
        self.pass_on_abort(rank);
        if !self.is_aborted {
            self.server.handle_replaced(rank);
            self.turnover.handle_replaced(rank, restarts, cause);
        }
    }

    /// Either of those has joined.
    pub fn handle_announced(&mut self, rank: Rank) {
        self.turnover.handle_announced(rank);
        self.note_change();
    }

    /// Counts the replacement of `rank` as that rank. Says false unless one waits for that.
    pub fn accept(&mut self, rank: Rank) -> bool {
        let is_accepted = self.turnover.accept(rank);
        if is_accepted {
            self.barriers_passed = 0;
            self.note_change();
        }
        is_accepted
    }

    /// The next message for the cluster to carry.
    pub fn poll_transmit(&mut self) -> Option<(Rank, Message)> {
        self.transmits.pop_front()
    }

    /// The next step of an abort. Act on it before sending what `poll_transmit` gives.
    pub fn poll_event(&mut self) -> Option<AbortEvent> {
        self.events.pop_front()
    }

    fn handle_reply(&mut self, from: Rank, call: CallId, reply: Result<Vec<u8>>) {
        if let Some(call) = self.calls.get_mut(&call).filter(|it| it.to == from) {
            call.reply.get_or_insert(reply);
        }
    }

    fn handle_abort(&mut self) {
        let Some(cause) = self.abort_cause.clone().filter(|_| !self.is_aborted) else { return };
        self.is_aborted = true;
        let attached = Vec::from_iter(self.turnover.listed());
        attached.iter().for_each(|&rank| self.pass_on_abort(rank));
        (0..self.size).chain(attached).for_each(|rank| self.mark_gone(rank, &cause));
        self.events.push_back(AbortEvent::Aborted(cause));
    }

    fn mark_gone(&mut self, rank: Rank, error: &Error) {
        let mut replies = Replies::new();
        self.server.handle_down(rank, error, &mut replies);
        self.send_replies(replies);
        // The rank may be replaced before their callers look at them.
        for call in self.calls.values_mut().filter(|it| it.to == rank) {
            call.reply
                .get_or_insert_with(|| Err(self.server.why_gone(rank).unwrap_or(error).clone()));
        }
        self.turnover.handle_down(rank);
        self.note_change();
    }

    fn send_replies(&mut self, replies: Replies) {
        for ((to, call), reply) in replies {
            if to == self.rank {
                self.handle_reply(to, call, reply);
            } else {
                self.send(to, Message::Reply(call, reply.map_err(|it| (&it).into())));
            }
        }
    }

    fn send(&mut self, to: Rank, message: Message) {
        if to == self.rank {
            self.handle_message(to, message);
        } else {
            self.transmits.push_back((to, message));
        }
    }
}

//! What a caller can wait for, and whose programs that depends on.

use std::collections::BTreeSet;

use tensorlane_base::{Rank, list_ranks};
use tensorlane_cluster::coordination::{Blockers, CallId, Stall};

use super::state::Machine;
use crate::held::Held;
use crate::key::{Channel, Key, StepId};
use crate::protocol::Transfers;
use crate::request::{InboxId, RequestId, ScheduleId, Stage};
use crate::sources::{Ranks, Sources};

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    Request(RequestId),
    Inbox(InboxId),
    /// The count of watched requests that have ended has passed this.
    Ending(u64),
    /// This schedule has news.
    News(ScheduleId),
    /// The wire to this rank can take another tensor, or never will.
    Room(Rank),
    /// This rank has received enough for another tensor to fit the send window, or never will.
    CaughtUp(Rank),
    /// The provider for this rank is chosen, or never will be.
    Route(Rank),
    /// This RPC has its reply, or never will.
    Reply(CallId),
    /// The count of processes that have come and gone has passed this.
    Change(u64),
    /// The count of the user's sends that have let go of their memory has passed this.
    Release(u64),
    /// Nothing more is owed to anyone.
    Settled,
}

impl Goal {
    /// What to wait for until a receiver frees some memory, if any can.
    pub fn next_release(machine: &Machine) -> Option<Self> {
        let context = &machine.transfers.context;
        let may_come = !context.is_closing && holders(machine).next().is_some();
        may_come.then_some(Self::Release(context.totals.releases))
    }

    #[inline(always)]
    pub fn is_met(self, machine: &Machine) -> bool {
        let Transfers { peers, context, requests, .. } = &machine.transfers;
        match self {
            Self::Request(id) => requests.is_done(id),
            Self::Inbox(id) => requests.has_news(id),
            Self::Ending(seen) => context.totals.endings != seen,
            Self::News(id) => machine.transfers.schedules.has_news(id),
            Self::Room(rank) => {
                peers.of_rank(rank).is_none_or(|it| it.has_room()) || context.is_closing
            }
            Self::CaughtUp(rank) => {
                peers.of_rank(rank).is_none_or(|it| !it.is_far_ahead(context)) || context.is_closing
            }
            Self::Route(rank) => peers.of_rank(rank).is_none_or(|it| !it.is_negotiating()),
            Self::Reply(call) => machine.coordinator().is_done(call),
            Self::Change(seen) => machine.coordinator().changes() != seen,
            Self::Release(seen) => context.is_closing || context.totals.releases != seen,
            Self::Settled => is_settled(&machine.transfers),
        }
    }

    /// How to report a long wait for it. There is nothing to report unless it waits for another
    /// rank's program: a read, or a graph's step, ends without that.
    pub fn stall(self, machine: &Machine) -> Option<Stall> {
        match self {
            Self::Request(id) => match machine.transfers.requests[id].stage {
                Stage::Posted(_) => stall_of_receive(machine, id),
                Stage::Offered => stall_of_send(machine, id),
                Stage::Scheduled(step) => stall_of_schedules(machine, step),
                Stage::Delegated(Some(receive)) => Self::Request(receive).stall(machine),
                _ => None,
            },
            Self::News(id) => stall_of_schedules(machine, machine.transfers.schedules.step_of(id)),
            Self::Ending(_) => stall_of_watched(machine),
            Self::Reply(call) => machine.coordinator().stall_of(call),
            Self::Release(_) => {
                let (rank, name) = holders(machine).next()?;
                let sent = name.map_or("what it was sent".into(), |name| format!("'{name:.80}'"));
                let what = format_args!("out of memory until rank {rank} receives {sent}");
                Some(Stall::new(what, Blockers::Any(holders(machine).map(|it| it.0).collect())))
            }
            Self::CaughtUp(rank) => {
                let what = format_args!("out of memory until rank {rank} receives more");
                Some(Stall::new(what, Blockers::All(vec![rank])))
            }
            Self::Inbox(_) | Self::Change(_) | Self::Room(_) | Self::Route(_) | Self::Settled => {
                None
            }
        }
    }
}

#[cold]
fn is_settled(transfers: &Transfers) -> bool {
    transfers.peers.iter().all(|it| it.is_settled(&transfers.context))
}

/// The live ranks that hold some of this rank's arena by way of the user's sends or collectives, each with
/// the name of one if that has any.
fn holders(machine: &Machine) -> impl Iterator<Item = (Rank, Option<&str>)> {
    machine.transfers.peers.iter().filter(|it| !it.is_down()).filter_map(|connection| {
        let on_host = connection.offers().iter().filter(|it| !matches!(it.held, Held::Gpu(_)));
        let sent = on_host.filter(|it| it.name.is_some() || it.is_piece);
        let first = sent.min_by_key(|it| it.is_piece)?;
        Some((connection.id().rank, first.name.as_deref()))
    })
}

fn stall_of_receive(machine: &Machine, id: RequestId) -> Option<Stall> {
    if let Some((_, name, sources)) = machine.queues.wildcards().find(|it| it.0 == id) {
        let live = live_among(machine, sources).collect();
        return Some(Stall::new(Key::user(Key::ANY_PEER, name), Blockers::Any(live)));
    }
    match machine.queues.find_receive(id) {
        Some(Key { channel: Channel::Control, .. }) => None,
        Some(key) => Some(Stall::new(key, Blockers::All(vec![key.peer]))),
        None => machine.queues.steps.groups().find_map(|(title, table)| {
            let (key, _) = table.receives().find(|&(_, other)| other == id)?;
            Some(stall_of_group(title, vec![key.peer]))
        }),
    }
}

fn live_among(machine: &Machine, sources: Sources<'_>) -> impl Iterator<Item = Rank> {
    let Transfers { peers, context, .. } = &machine.transfers;
    let attached = peers.attached().filter(move |_| matches!(sources.ranks, Ranks::All));
    sources.ranks.iter(context.config.size).filter(|&rank| !peers.has_ended(rank)).chain(attached)
}

/// Any rank that a watched request depends on may end the wait.
fn stall_of_watched(machine: &Machine) -> Option<Stall> {
    let Transfers { requests, .. } = &machine.transfers;
    let mut ranks = BTreeSet::new();
    let mut steps = BTreeSet::new();
    for (_, request) in requests.iter().filter(|(_, it)| it.ending.is_some()) {
        match request.stage {
            Stage::Posted(_) if request.peer == Key::ANY_PEER => {}
            Stage::Posted(_) | Stage::Offered => ranks.extend([request.peer]),
            Stage::Scheduled(step) => steps.extend([step]),
            // That receive is watched too.
            Stage::Delegated(Some(_)) => {}
            Stage::Delegated(None) | Stage::Reading(_) | Stage::Done(_) => return None,
        }
    }
    ranks.extend(steps.into_iter().flat_map(|step| machine.transfers.late_in(step)));
    let wildcards = machine.queues.wildcards().filter(|it| requests[it.0].ending.is_some());
    ranks.extend(wildcards.flat_map(|(_, _, sources)| live_among(machine, sources)));
    let ranks = Vec::from_iter(ranks);
    let what = format!("waiting for pending calls with {}", list_ranks(&ranks));
    (!ranks.is_empty()).then(|| Stall::new(what, Blockers::Any(ranks)))
}

fn stall_of_send(machine: &Machine, id: RequestId) -> Option<Stall> {
    let to = machine.transfers.requests[id].peer;
    let offered =
        machine.transfers.peers.of_rank(to)?.offers().iter().find(|it| it.request == Some(id))?;
    let what = format!("sending '{:.80}' to rank {to}", offered.name.as_ref()?);
    Some(Stall::new(what, Blockers::All(vec![to])))
}

fn stall_of_schedules(machine: &Machine, step: StepId) -> Option<Stall> {
    let title = machine.queues.steps.group_title(step)?;
    let late = machine.transfers.late_in(step);
    (!late.is_empty()).then(|| stall_of_group(title, late))
}

fn stall_of_group(title: &str, late: Vec<Rank>) -> Stall {
    let what = format!("in a call on {title}, without {}", list_ranks(&late));
    Stall::new(what, Blockers::All(late))
}

//! Reporting a long wait to the lowest rank that is left, which looks for circles among them.
//!
//! Only waits for another rank's program count. A read, or a graph's step, ends without that.

use tensorlane_base::{Rank, list_ranks};

use super::circles::{Blockers, Stall};
use super::request::{Owner, Request, RequestId, Stage};
use super::{Goal, Machine, Question};
use crate::key::{Channel, Key};

/// A report that stands, and must be [withdrawn](Machine::withdraw_stall).
pub struct Reported {
    to: Rank,
    call: u64,
    stall: Stall,
}

impl Machine {
    /// Brings the report of a long wait for `goal` up to date. There is none if that waits for no
    /// other rank's program.
    pub fn report_stall(&mut self, goal: Goal, old: Option<Reported>) -> Option<Reported> {
        let stall = self.stall_of(goal);
        let to = (0..self.config.size).find(|&rank| self.questions.board.why_gone(rank).is_none());
        if let Some(old) = old {
            if Some(old.to) == to && Some(&old.stall) == stall.as_ref() {
                return Some(old);
            }
            self.withdraw_stall(old);
        }
        let stall = stall?;
        let call = self.ask(to?, Question::Stalled(stall.clone())).ok()?;
        Some(Reported { to: to?, call, stall })
    }

    pub fn withdraw_stall(&mut self, Reported { to, call, stall }: Reported) {
        self.questions.end(call);
        self.give_up(to, call, Question::Stalled(stall));
    }

    /// The waits of the circle that the reported one is in, once that has been found.
    pub fn take_circle(&mut self, reported: &Reported) -> Option<String> {
        let has_answer = self.questions.has_answer(reported.call);
        let answer = has_answer.then(|| self.questions.end(reported.call))??;
        String::from_utf8(answer.ok()?).ok()
    }

    fn stall_of(&self, goal: Goal) -> Option<Stall> {
        match goal {
            Goal::Request(id) => match self.requests.all[id].stage {
                Stage::Posted(_) => self.stall_of_receive(id),
                Stage::Offered => self.stall_of_send(id),
                _ => None,
            },
            Goal::Inbox(inbox) => {
                self.stall_of_group(|_, it| matches!(it.owner, Owner::Inbox(id, _) if id == inbox))
            }
            Goal::Answer(call) => self.questions.stall(call),
            Goal::Release(_) => {
                let (rank, name) = self.holders().next()?;
                let what = format_args!("out of memory until rank {rank} receives '{name:.80}'");
                Some(Stall::new(what, Blockers::Any(self.holders().map(|it| it.0).collect())))
            }
            Goal::CaughtUp(rank) => {
                let what = format_args!("out of memory until rank {rank} receives more");
                Some(Stall::new(what, Blockers::All(vec![rank])))
            }
            Goal::Room(_) | Goal::Route(_) | Goal::Settled => None,
        }
    }

    fn stall_of_receive(&self, id: RequestId) -> Option<Stall> {
        if let Some((name, sources)) = self.wildcards.find(id) {
            let live = sources.iter().copied().filter(|&rank| !self.peers[rank].ended);
            return Some(Stall::new(Key::user(Key::ANY_PEER, name), Blockers::Any(live.collect())));
        }
        match self.table.receives().find(|it| it.1 == id) {
            Some((Key { channel: Channel::Control, .. }, _)) => None,
            Some((key, _)) => Some(Stall::new(key, Blockers::All(vec![key.peer]))),
            None => self.stall_of_group(|other, _| other == id),
        }
    }

    fn stall_of_send(&self, id: RequestId) -> Option<Stall> {
        let to = self.requests.all[id].peer;
        let (_, offer) = self.peers[to].offers.iter().find(|(_, it)| it.request == Some(id))?;
        let what = format!("sending '{:.80}' to rank {to}", offer.name.as_ref()?);
        Some(Stall::new(what, Blockers::All(vec![to])))
    }

    /// That of the receives that are `awaited`, if they are of one of the user's groups.
    fn stall_of_group(&self, awaited: impl Fn(RequestId, &Request) -> bool) -> Option<Stall> {
        self.group_titles.iter().find_map(|(&step, title)| {
            let receives = self.steps.existing_table(step)?.receives();
            let receives = receives.filter(|&(_, id)| awaited(id, &self.requests.all[id]));
            let mut ranks = Vec::from_iter(receives.map(|(key, _)| key.peer));
            ranks.sort_unstable();
            let what = format!("in a call on {title}, without {}", list_ranks(&ranks));
            (!ranks.is_empty()).then(|| Stall::new(what, Blockers::All(ranks)))
        })
    }
}

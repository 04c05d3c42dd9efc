//! Keeping a pair of ranks on a wire: choosing the first, replacing one that breaks, and leaving a
//! slower one when the better works again.
//!
//! Each of those is a round of [negotiation](super::negotiation). A round that fails for a cause
//! that may pass is followed by another, until the pair has been without a wire for its patience.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tensorlane_base::settings::PEER_TIMEOUT;
use tensorlane_base::{Error, Rank, Result, error};
use tensorlane_transport::Capabilities;

use super::context::{Context, TICK};
use super::negotiation::{Negotiation, Parts, Verdict};
use super::route::Reasons;
use super::signal::{Handshake, Round};
use super::wires::Wires;

/// The longest pause between the rounds of a pair that has no wire.
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(500);
/// This much of the patience is kept for the last provider alone, since a try of another can take long.
const LAST_CHANCE: Duration = Duration::from_millis(1500);
/// The pauses before each try for a better wire, in seconds. The last is repeated.
const UPGRADE_PAUSES: [u64; 12] = [1, 1, 2, 2, 4, 4, 4, 8, 8, 8, 16, 30];

pub struct Repair {
    pub wires: Wires,
    pub reasons: Reasons,
    round: Round,
    negotiation: Option<Negotiation>,
    /// Signals wait here while a wire drains.
    inbox: VecDeque<(Round, Handshake)>,
    chosen: Option<usize>,
    /// The best provider that the pair may still use, once it has had a wire. Loans and reads into
    /// unregistered memory could not move to a better one, so a pair that can make those has none.
    best: Option<usize>,
    /// Until then, the best that the network has failed, and so may work later.
    hoped_for: Option<usize>,
    /// Why the pair last lost its wire.
    cause: Option<Error>,
    /// For how long it has been without one, once the network has failed it.
    outage: Option<Duration>,
    /// The time until the next round, and how many have failed in a row.
    pause: Option<Duration>,
    failures: usize,
    /// How often in a row a better wire has broken and then connected at the first try. Its fault
    /// may show only under load, so it is left alone for longer each time.
    relapses: usize,
}

/// The end of a wire, as its provider reports it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Broken,
    Failed,
}

impl Repair {
    pub fn new(rank: Rank) -> Self {
        Self {
            wires: Wires::new(rank),
            reasons: Reasons::default(),
            round: Round::default(),
            negotiation: None,
            inbox: VecDeque::new(),
            chosen: None,
            best: None,
            hoped_for: None,
            cause: None,
            outage: None,
            pause: None,
            failures: 0,
            relapses: 0,
        }
    }

    /// Begins the first round. Here and below, an error means that the connection cannot go on.
    pub fn start(&mut self, context: &mut Context) -> Result<()> {
        self.negotiation = Some(Negotiation::new(self.round, 0..context.providers.len()));
        self.advance(context)
    }

    /// The provider whose wire works from both ends.
    pub fn chosen(&self) -> Option<usize> {
        self.chosen
    }

    /// The provider of a wire that cannot break, which delivers from when it works at this end.
    pub fn delivering_early(&self, context: &Context) -> Option<usize> {
        let provider = self.negotiation.as_ref()?.connected_here()?;
        (!context.providers[provider].capabilities().can_break).then_some(provider)
    }

    /// What the connection can do on `provider`, and could go on doing if it moved to a better one.
    pub fn capabilities(&self, context: &Context, provider: usize) -> Capabilities {
        let own = context.providers[provider].capabilities();
        own.shared_with(context.providers[self.best.unwrap_or(provider)].capabilities())
    }

    /// Why the pair last lost its wire, if it has since this was last asked.
    pub fn take_cause(&mut self) -> Option<Error> {
        self.cause.take()
    }

    /// The pair's messages flow again.
    pub fn handle_resumed(&mut self) {
        self.outage = None;
    }

    pub fn needs_ticks(&self) -> bool {
        self.outage.is_some() || self.pause.is_some()
    }

    pub fn handle_signal(
        &mut self,
        context: &mut Context,
        round: Round,
        signal: Handshake,
    ) -> Result<()> {
        self.inbox.push_back((round, signal));
        self.advance(context)
    }

    pub fn handle_connected(&mut self, context: &mut Context, provider: usize) -> Result<()> {
        if self.wires.is_live(provider) {
            self.negotiate(context, Negotiation::handle_connected);
        }
        self.advance(context)
    }

    pub fn handle_ended(
        &mut self,
        context: &mut Context,
        provider: usize,
        ending: Ending,
        error: Error,
    ) -> Result<()> {
        let rank = self.wires.rank();
        let trying = self.negotiation.as_ref().and_then(Negotiation::trying);
        let connected = self.negotiation.as_ref().and_then(Negotiation::connected_here);
        if !self.wires.handle_ended(provider) {
            // We had cut it.
        } else if trying == Some(provider) && connected.is_none() {
            self.negotiate(context, |negotiation, parts| negotiation.refuse(parts, &error));
        } else if ending == Ending::Failed {
            return Err(context.own_if_limit(error).context(format_args!("lost rank {rank}")));
        } else if connected.is_some_and(|better| better != provider) {
            // The peer has probably cut it, on hearing that the better wire works.
            self.chosen = None;
            self.outage.get_or_insert_default();
        } else {
            self.replace(context, provider, error);
        }
        self.advance(context)
    }

    /// Gives up a wire that has connected and cannot be used, if there is another provider to try.
    pub fn reject(&mut self, context: &mut Context, provider: usize, error: Error) -> Result<()> {
        if provider + 1 == context.providers.len() {
            return Err(error);
        }
        self.best = self.best.max(Some(provider + 1));
        self.replace(context, provider, error);
        self.advance(context)
    }

    /// Starts a round in place of the wire of `provider`, which has spent its own retries.
    fn replace(&mut self, context: &mut Context, provider: usize, error: Error) {
        let why = format!("on rank {}, {error}", context.config.rank);
        self.reasons.note(provider, &why, false);
        if context.providers[provider].has_rdma_device() {
            self.reasons.note_their_device();
        }
        self.cause.get_or_insert(error);
        let last = context.providers.len() - 1;
        let first = if self.best.is_some() { last } else { 0 };
        self.begin_repair(context, self.round.repair.wrapping_add(1), first);
    }

    fn begin_repair(&mut self, context: &mut Context, repair: u32, first: usize) {
        self.wires.cut(context, |_| true);
        self.chosen = None;
        self.outage.get_or_insert_default();
        self.begin(Round { repair, upgrade: 0 }, first..context.providers.len());
    }

    fn begin(&mut self, round: Round, providers: Range<usize>) {
        if let Some(given_up) = &self.negotiation {
            let hopes = [self.hoped_for, given_up.may_pass(), given_up.connected_here()];
            self.hoped_for = hopes.into_iter().flatten().min();
        }
        self.round = round;
        self.pause = None;
        self.negotiation = Some(Negotiation::new(round, providers));
    }

    /// Joins a round that the peer has begun, with this signal.
    fn follow(&mut self, context: &mut Context, round: Round, signal: &Handshake) {
        let best = self.best.unwrap_or(0);
        match self.chosen.filter(|_| round.repair == self.round.repair) {
            Some(chosen) => {
                self.wires.cut(context, |provider| provider != chosen);
                self.begin(round, best..chosen);
            }
            None => {
                let theirs = match signal {
                    Handshake::Address(family, _) | Handshake::Refused(family, _) => {
                        context.providers.position(|it| it.family == *family)
                    }
                    _ => None,
                };
                let first = best.max(theirs.unwrap_or(0));
                if let Some(chosen) = self.chosen {
                    let why = format!("rank {} found the wire broken", self.wires.rank());
                    self.reasons.note(chosen, &why, false);
                    if context.providers[chosen].has_rdma_device() {
                        self.reasons.note_their_device();
                    }
                    self.cause.get_or_insert(error!(Unavailable, "{why}"));
                }
                // An upgrade finds this end with no wire only if the two are out of step.
                let repair = round.repair.wrapping_add(u32::from(round.upgrade != 0));
                self.begin_repair(context, repair, first);
                self.round = self.round.max(round);
            }
        }
    }

    pub fn handle_tick(&mut self, context: &mut Context, may_upgrade: bool) -> Result<()> {
        if let Some(outage) = &mut self.outage {
            *outage += TICK;
            if *outage > context.config.patience {
                let waited =
                    format!(" after {:?} of trying ({PEER_TIMEOUT})", context.config.patience);
                return Err(self.unreachable(context, &waited));
            }
        }
        let last = context.providers.len() - 1;
        let is_late = self.is_late(context);
        if is_late
            && self.negotiation.as_ref().and_then(Negotiation::trying).is_some_and(|it| it < last)
        {
            self.begin_repair(context, self.round.repair.wrapping_add(1), last);
            return self.advance(context);
        }
        let Some(pause) = self.pause.take() else { return Ok(()) };
        let best = if is_late { last } else { self.best.unwrap_or(0) };
        match self.chosen {
            _ if pause > TICK => self.pause = Some(pause - TICK),
            None => self.begin_repair(context, self.round.repair.wrapping_add(1), best),
            Some(chosen) if may_upgrade => {
                let upgrade = self.round.upgrade.wrapping_add(1);
                self.begin(Round { upgrade, ..self.round }, best..chosen);
            }
            Some(_) => {}
        }
        self.advance(context)
    }

    fn is_late(&self, context: &Context) -> bool {
        let patience = context.config.patience;
        let late = patience - LAST_CHANCE.min(patience / 3);
        self.chosen.is_none() && self.outage.is_some_and(|it| it > late)
    }

    fn negotiate<T>(
        &mut self,
        context: &mut Context,
        action: impl FnOnce(&mut Negotiation, &mut Parts<'_>) -> T,
    ) -> Option<T> {
        let mut parts = Parts { context, wires: &mut self.wires, reasons: &mut self.reasons };
        self.negotiation.as_mut().map(|negotiation| action(negotiation, &mut parts))
    }

    /// Does all that can be done before the next event.
    fn advance(&mut self, context: &mut Context) -> Result<()> {
        while !self.wires.is_draining() {
            let negotiation = self.negotiation.as_ref();
            if let Some(verdict) = negotiation.and_then(|it| it.verdict(context, self.wires.rank()))
            {
                self.conclude(context, verdict)?;
            } else if self.negotiate(context, Negotiation::advance) != Some(true) {
                let Some((round, signal)) = self.inbox.pop_front() else { break };
                self.dispatch(context, round, signal);
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, context: &mut Context, round: Round, signal: Handshake) {
        if let Handshake::Provider(family, bytes) = &signal {
            self.wires.handle_signal(context, round, *family, bytes);
        } else if self.chosen.is_some_and(|it| !context.providers[it].capabilities().can_break) {
            // Such a wire is the pair's last.
        } else if round > self.round {
            self.follow(context, round, &signal);
            self.inbox.push_front((round, signal));
        } else if round < self.round {
            // It is of a round that has been given up.
        } else if self.negotiation.is_some() {
            let unused = self.negotiate(context, |it, parts| it.handle_signal(parts, signal));
            unused.flatten().into_iter().for_each(|signal| self.inbox.push_front((round, signal)));
        }
    }

    fn conclude(&mut self, context: &mut Context, verdict: Verdict) -> Result<()> {
        let may_pass = self.negotiation.take().and_then(|it| it.may_pass());
        self.hoped_for = self.hoped_for.into_iter().chain(may_pass).min();
        let is_upgrade = self.round.upgrade != 0;
        match verdict {
            Verdict::Connected(provider) => {
                self.wires.cut(context, |other| other != provider);
                if is_upgrade {
                    self.outage.get_or_insert_default();
                    self.relapses = if self.failures == 1 { self.relapses + 1 } else { 0 };
                }
                self.chosen = Some(provider);
                self.failures = 0;
                let best =
                    *self.best.get_or_insert(self.hoped_for.unwrap_or(provider).min(provider));
                if best < provider {
                    self.plan_upgrade(context);
                }
            }
            _ if self.chosen.is_some() && may_pass.is_some() => self.plan_upgrade(context),
            _ if self.chosen.is_some() => self.best = self.chosen,
            Verdict::Limited(limit, who) if !is_upgrade => {
                let rank = self.wires.rank();
                let what = format_args!("cannot connect to rank {rank}: on rank {who}");
                return Err(limit.context(what).caused_by(who));
            }
            _ if may_pass.is_none() && self.best.is_none() => {
                return Err(self.unreachable(context, ""));
            }
            _ => {
                self.outage.get_or_insert_default();
                self.failures += 1;
                self.pause = Some((TICK * self.failures.min(1000) as u32).min(MAX_RETRY_PAUSE));
            }
        }
        Ok(())
    }

    fn plan_upgrade(&mut self, context: &Context) {
        if context.config.rank < self.wires.rank() {
            let step = if self.failures == 0 { 4 * self.relapses } else { self.failures };
            let seconds = UPGRADE_PAUSES[step.min(UPGRADE_PAUSES.len() - 1)];
            self.pause = Some(Duration::from_secs(seconds));
            self.failures += 1;
        }
    }

    fn unreachable(&self, context: &Context, when: &str) -> Error {
        let rank = self.wires.rank();
        let why = self.reasons.list(context, context.providers.len()).join("; ");
        error!(Unavailable, "no transport reaches rank {rank}{when} ({why})")
    }

    /// Ends the pair's wires for good.
    pub fn close(&mut self, context: &mut Context, has_offers: bool) {
        self.wires.disconnect(context, has_offers);
        self.negotiation = None;
        self.inbox.clear();
        self.chosen = None;
        self.outage = None;
        self.pause = None;
    }
}

//! Whether a connection's messages can flow, and over which provider. It moves them from each wire
//! that [`Repair`] chooses to the next.

use std::cmp::Ordering;

use tensorlane_base::{Error, Result, bail, contain};
use tensorlane_transport::{Capabilities, Remains};

use super::backlog::Backlog;
use super::context::Context;
use super::headway::Headway;
use super::repair::Repair;
use super::sequence::Sequence;
use crate::parcel::PeerId;
use crate::wire::{self, Names, Outgoing};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// There is no wire to use.
    Waiting,
    /// The ends are telling each other over a new wire what they may read, and what has arrived.
    Resuming,
    Flowing,
}

pub struct Link {
    peer: PeerId,
    stage: Stage,
    /// That of the present wire, or of the last.
    provider: usize,
    capabilities: Option<Capabilities>,
    /// The provider over which messages last flowed.
    previous: Option<usize>,
    pub repair: Repair,
    sequence: Sequence,
    pub headway: Headway,
    /// What goes first over a new wire.
    preamble: Backlog,
}

impl Link {
    pub fn new(peer: PeerId) -> Self {
        Self {
            peer,
            stage: Stage::Waiting,
            provider: 0,
            capabilities: None,
            previous: None,
            repair: Repair::new(peer.rank),
            sequence: Sequence::default(),
            headway: Headway::default(),
            preamble: Backlog::default(),
        }
    }

    #[inline]
    pub fn provider(&self) -> usize {
        self.provider
    }

    /// `None` until a wire can deliver. Later wires can finish whatever is begun with these.
    #[inline]
    pub fn capabilities(&self) -> Option<&Capabilities> {
        self.capabilities.as_ref()
    }

    #[inline]
    pub fn is_flowing(&self) -> bool {
        self.stage == Stage::Flowing
    }

    /// Whether messages have ever flowed.
    pub fn has_flowed(&self) -> bool {
        self.previous.is_some()
    }

    /// Whether the present wire has the peer's regions exposed.
    #[inline]
    pub fn can_read(&self) -> bool {
        match self.stage {
            Stage::Flowing => true,
            Stage::Resuming => self.sequence.has_count(self.provider),
            Stage::Waiting => self.capabilities.is_some_and(|it| !it.can_break),
        }
    }

    pub fn has_preamble(&self) -> bool {
        !self.preamble.is_empty()
    }

    pub fn handle_count(&mut self, provider: usize, count: u64) -> Result<()> {
        self.sequence.handle_count(provider, count)
    }

    pub fn handle_remains(&mut self, provider: usize, remains: &Remains) {
        self.sequence.handle_remains(provider, remains);
        self.headway.handle_interrupted(&remains.reads);
        if provider == self.provider {
            self.pause();
        }
    }

    pub fn handle_pinned(&mut self) {
        self.preamble.handle_pinned();
    }

    pub fn forget_region(&mut self, region: u64) {
        self.preamble.forget_region(region);
    }

    pub fn pause(&mut self) {
        self.stage = Stage::Waiting;
        self.preamble = Backlog::default();
    }

    /// Catches up with the repair, and says whether anything was sent. The peer may read `exposed`,
    /// and `backlog` gets what must be sent again.
    pub fn advance(
        &mut self,
        context: &mut Context,
        exposed: impl Iterator<Item = u64>,
        backlog: &mut Backlog,
    ) -> Result<bool> {
        let is_kept = self.stage != Stage::Waiting && self.repair.chosen() == Some(self.provider);
        // Whatever the last wire still delivers must be counted before the next is used.
        let is_draining = !is_kept && self.repair.wires.is_draining();
        let Some(provider) = self.repair.chosen().filter(|_| !is_draining) else {
            self.pause();
            if self.capabilities.is_none_or(|it| !it.can_break) {
                let early = self.repair.delivering_early(context);
                self.provider = early.unwrap_or(self.provider);
                self.capabilities = early.map(|it| context.providers[it].capabilities());
            }
            return Ok(false);
        };
        if self.stage == Stage::Waiting {
            self.adopt(context, provider, exposed);
        }
        if self.stage != Stage::Resuming {
            // They widen when the pair gives up hope of a better provider.
            self.capabilities = Some(self.repair.capabilities(context, provider));
            return Ok(false);
        }
        let has_sent = match self.preamble.send(context, provider, self.peer) {
            Ok(has_sent) => has_sent,
            Err(error) => {
                self.pause();
                return self.repair.reject(context, provider, error).map(|()| true);
            }
        };
        if self.preamble.is_empty() && self.sequence.has_count(provider) {
            let repeats = self.sequence.resume()?;
            self.headway.handle_resumed((!repeats.is_empty()).then(|| self.sequence.first()));
            self.check_headway(context)?;
            backlog.push_repeats(repeats);
            self.flow(context);
        }
        Ok(has_sent)
    }

    fn check_headway(&mut self, context: &Context) -> Result<()> {
        let wires = self.headway.fruitless_wires();
        if wires < context.config.fruitless_wires {
            return Ok(());
        }
        let last =
            self.repair.take_cause().map(|it| format!(" (the last: {it})")).unwrap_or_default();
        bail!(
            Unavailable,
            "{wires} connections in a row to rank {} broke on the same transfer{last}; check the \
             network and its MTU",
            self.peer.rank
        )
    }

    fn adopt(
        &mut self,
        context: &mut Context,
        provider: usize,
        exposed: impl Iterator<Item = u64>,
    ) {
        let capabilities = self.repair.capabilities(context, provider);
        self.provider = provider;
        self.capabilities = Some(capabilities);
        if !capabilities.can_break {
            return self.flow(context);
        }
        self.stage = Stage::Resuming;
        // Until messages have flowed, every region still has its place in the backlog.
        if self.has_flowed() {
            exposed.for_each(|region| self.preamble.push_expose(region));
        }
        let resume = Outgoing::Resume(self.sequence.received());
        let bytes = wire::encode(&mut context.scratch, &mut Names::default(), &[], resume);
        self.preamble.push_message(bytes, None);
    }

    fn flow(&mut self, context: &mut Context) {
        self.stage = Stage::Flowing;
        self.repair.handle_resumed();
        let peer = self.peer.rank;
        let transport = context.providers[self.provider].transport();
        let cause = self.repair.take_cause();
        let Some(previous) = self.previous.replace(self.provider) else {
            contain(|| tracing::info!(peer, %transport, "connected"));
            return self.repair.reasons.announce_fallback(context, peer, self.provider);
        };
        let before = context.providers[previous].transport();
        let after = |cause: Error| format!(", after {before} failed: {cause}");
        let after = cause.map(after).unwrap_or_default();
        let (count, how) = match self.provider.cmp(&previous) {
            Ordering::Equal => (
                &mut context.totals.reconnections,
                format!("connected again by {transport}{after}"),
            ),
            Ordering::Greater => {
                (&mut context.totals.fallbacks, format!("going on by {transport}{after}"))
            }
            Ordering::Less => (
                &mut context.totals.upgrades,
                format!("going on by {transport}, which works again"),
            ),
        };
        *count += 1;
        context.announce(peer, &how);
    }
}

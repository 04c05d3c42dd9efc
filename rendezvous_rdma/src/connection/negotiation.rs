//! One round of choosing a provider for a pair of ranks.
//!
//! Both ends try their providers in the same order. Each sends its address over the cluster's link,
//! says when it has joined its end to the other's, and then whether the wire works. Either end's
//! refusal moves both to the next provider. The two ends do the same thing, so it does not matter
//! who starts or if both do.
//!
//! With no provider left, each end says so. One that was stopped by a limit of its process says which,
//! and the other waits for that word, since all that it saw for itself was a connection that broke.

use std::ops::Range;

use tensorlane_base::settings::TRANSPORT;
use tensorlane_base::{Error, ErrorKind, Rank, Report};
use tensorlane_transport::Family;

use super::context::Context;
use super::route::Reasons;
use super::signal::{Handshake, Refusal, Round, Signal};
use super::wires::Wires;

/// The parts of a connection that outlive a round.
pub struct Parts<'a> {
    pub context: &'a mut Context,
    pub wires: &'a mut Wires,
    pub reasons: &'a mut Reasons,
}

/// How a round has ended.
pub enum Verdict {
    /// The wire of this provider works from both ends.
    Connected(usize),
    /// Every provider has been refused.
    Refused,
    /// The last was refused by this limit of that rank's process.
    Limited(Error, Rank),
}

/// One end's state.
pub struct Negotiation {
    round: Round,
    /// The provider that is being tried, and those that are to follow.
    untried: Range<usize>,
    is_opened: bool,
    is_connected_here: bool,
    is_connected_there: bool,
    has_said_exhausted: bool,
    /// What the peer's `Exhausted` held, once that has come.
    their_exhaustion: Option<Option<Report>>,
    /// The limit of this process that refused the latest provider, if one did.
    our_limit: Option<Error>,
    /// The first provider that was refused for a cause that may pass.
    may_pass: Option<usize>,
}

impl Negotiation {
    pub fn new(round: Round, providers: Range<usize>) -> Self {
        Self {
            round,
            untried: providers,
            is_opened: false,
            is_connected_here: false,
            is_connected_there: false,
            has_said_exhausted: false,
            their_exhaustion: None,
            our_limit: None,
            may_pass: None,
        }
    }

    /// The provider that is being tried, unless none is left.
    pub fn trying(&self) -> Option<usize> {
        self.untried.clone().next()
    }

    /// That provider, if its wire works from this end.
    pub fn connected_here(&self) -> Option<usize> {
        self.trying().filter(|_| self.is_connected_here)
    }

    /// The best provider that a later round may connect, though this one could not.
    pub fn may_pass(&self) -> Option<usize> {
        self.may_pass
    }

    pub fn verdict(&self, context: &Context, peer: Rank) -> Option<Verdict> {
        if let Some(provider) = self.trying() {
            let is_complete = self.is_connected_here && self.is_connected_there;
            return is_complete.then_some(Verdict::Connected(provider));
        }
        match (&self.our_limit, &self.their_exhaustion) {
            _ if !self.has_said_exhausted => None,
            (Some(limit), _) => Some(Verdict::Limited(limit.clone(), context.config.rank)),
            (None, Some(Some(limit))) => Some(Verdict::Limited(limit.clone().into(), peer)),
            (None, Some(None)) => Some(Verdict::Refused),
            (None, None) => None,
        }
    }

    /// Opens the next provider, or says that there is none, if that is due. Says whether it was.
    pub fn advance(&mut self, parts: &mut Parts<'_>) -> bool {
        let Some(index) = self.trying() else {
            if std::mem::replace(&mut self.has_said_exhausted, true) {
                return false;
            }
            self.send(parts, Handshake::Exhausted(self.our_limit.as_ref().map(Report::from)));
            return true;
        };
        if std::mem::replace(&mut self.is_opened, true) {
            return false;
        }
        parts.context.providers.activate(index);
        let family = parts.context.providers[index].capabilities().family;
        match parts.wires.open(parts.context, index, self.round) {
            Ok(address) => self.send(parts, Handshake::Address(family, address)),
            Err(error) => self.refuse(parts, &error),
        }
        true
    }

    /// Gives the signal back if it is for a provider that has yet to be opened.
    pub fn handle_signal(&mut self, parts: &mut Parts<'_>, signal: Handshake) -> Option<Handshake> {
        let peer = parts.wires.rank();
        let trying = self.family(parts.context);
        let mismatch = |rank| Refusal {
            why: format!("rank {rank} is set to another transport ({TRANSPORT})"),
            may_pass: false,
        };
        match signal {
            Handshake::Address(family, _) if trying.is_some_and(|ours| ours < family) => {
                self.pass_over(parts, &mismatch(peer), None);
                return Some(signal);
            }
            Handshake::Address(family, address) if trying == Some(family) => {
                match parts.context.providers[self.untried.start].connect(peer, &address) {
                    Ok(()) => self.send(parts, Handshake::Listening(family)),
                    Err(error) => self.refuse(parts, &error),
                }
            }
            Handshake::Address(family, _) => {
                // If we have refused it already, that refusal comes first and this is ignored.
                let refusal = match parts.context.providers.any(|it| it.family == family) {
                    true => Refusal { why: "the pair has gone on from it".into(), may_pass: false },
                    false => mismatch(parts.context.config.rank),
                };
                self.send(parts, Handshake::Refused(family, refusal));
            }
            Handshake::Listening(family) if trying == Some(family) => {
                parts.context.providers[self.untried.start].greet(peer);
            }
            Handshake::Connected(family) if trying == Some(family) => {
                self.is_connected_there = true
            }
            Handshake::Refused(family, refusal) if trying == Some(family) => {
                self.pass_over(parts, &refusal, None)
            }
            // It crossed with our own refusal of that provider.
            Handshake::Refused(family, Refusal { may_pass: true, .. }) => {
                self.note_may_pass(parts.context.providers.position(|it| it.family == family));
            }
            Handshake::HasDevice => parts.reasons.note_their_device(),
            Handshake::Exhausted(limit) => self.their_exhaustion = Some(limit),
            _ => {}
        }
        None
    }

    /// The provider that is being tried has connected.
    pub fn handle_connected(&mut self, parts: &mut Parts<'_>) {
        if let Some(family) = self.family(parts.context) {
            self.send(parts, Handshake::Connected(family));
            self.is_connected_here = true;
        }
    }

    /// The provider that is being tried cannot connect.
    pub fn refuse(&mut self, parts: &mut Parts<'_>, error: &Error) {
        let Some(index) = self.trying() else { return };
        let capabilities = parts.context.providers[index].capabilities();
        let limit = (error.kind() == ErrorKind::ResourceExhausted).then(|| error.clone());
        let refusal = Refusal {
            why: format!("on rank {}, {error}", parts.context.config.rank),
            may_pass: capabilities.can_break && error.kind() == ErrorKind::Unavailable,
        };
        self.send(parts, Handshake::Refused(capabilities.family, refusal.clone()));
        self.pass_over(parts, &refusal, limit);
    }

    fn family(&self, context: &Context) -> Option<Family> {
        self.trying().map(|index| context.providers[index].capabilities().family)
    }

    fn send(&self, parts: &mut Parts<'_>, signal: Handshake) {
        parts
            .context
            .signals
            .push_back((parts.wires.rank(), Signal::Handshake(self.round, signal)));
    }

    fn note_may_pass(&mut self, provider: Option<usize>) {
        self.may_pass = self.may_pass.into_iter().chain(provider).min();
    }

    fn pass_over(&mut self, parts: &mut Parts<'_>, refusal: &Refusal, limit: Option<Error>) {
        let Some(index) = self.untried.next() else { return };
        parts.wires.cut(parts.context, |provider| provider == index);
        parts.reasons.note(index, &refusal.why, limit.is_some());
        self.note_may_pass(refusal.may_pass.then_some(index));
        self.our_limit = limit;
        self.is_opened = false;
        self.is_connected_here = false;
        self.is_connected_there = false;
        if parts.context.providers[index].has_rdma_device() {
            self.send(parts, Handshake::HasDevice);
        }
    }
}

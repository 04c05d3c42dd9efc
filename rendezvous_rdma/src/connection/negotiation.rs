//! Choosing a provider for a pair of ranks on first use.
//!
//! Both ends try their providers in the same order. Each sends its address over the cluster's link,
//! says when it has joined its end to the other's, and then whether the connection works. Either
//! end's refusal moves both to the next provider. The two ends do the same thing, so it does not
//! matter who starts or if both do.
//!
//! With no provider left, each end says so. One that was stopped by a limit of its process says which,
//! and the other waits for that word, since all that it saw for itself was a connection that broke.

use tensorlane_base::settings::TRANSPORT;
use tensorlane_base::{Error, ErrorKind, Rank, Report, Result, Transport, complain, error};
use tensorlane_transport::Family;

use super::context::Context;
use super::signal::{Handshake, Signal};

/// The transport between two ranks, and why it is that one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The transport.
    pub transport: Transport,
    /// Why it was chosen, for a person to read.
    pub reason: String,
    /// If it is slower than one that both ends have: which it is, and why.
    #[doc(hidden)]
    pub fallback: Option<String>,
}

/// One end's state. A method that gives an error has found that no provider reaches the peer.
#[derive(Default)]
pub struct Negotiation {
    rank: Rank,
    /// The index of the provider that is being tried, or of the last.
    provider: usize,
    is_connected_here: bool,
    is_connected_there: bool,
    is_exhausted: bool,
    /// What the peer's `Exhausted` held, once that has come.
    their_exhaustion: Option<Option<Report>>,
    /// The limit of this process that refused the latest provider, if one did.
    our_limit: Option<Error>,
    refusals: Refusals,
}

/// Why earlier providers were passed over, for a person to read.
#[derive(Default)]
struct Refusals {
    reasons: Vec<String>,
    /// Why RDMA was, if this host has a device.
    why_not_rdma: Option<String>,
    they_have_device: bool,
    /// Why shared memory was, if that was for a limit of this process.
    why_not_mapped: Option<String>,
}

impl Refusals {
    fn fallback(&self) -> Option<String> {
        match (self.why_not_rdma.as_ref().filter(|_| self.they_have_device), &self.why_not_mapped) {
            (Some(why), _) => {
                Some(format!("by tcp, though both ends have an RDMA device, because {why}"))
            }
            (None, Some(why)) => Some(format!("by a network and not by shm, because {why}")),
            (None, None) => None,
        }
    }
}

impl Negotiation {
    pub fn new(rank: Rank) -> Self {
        Self { rank, ..Self::default() }
    }

    pub fn start(&mut self, context: &mut Context) -> Result<()> {
        self.try_provider(context, 0)
    }

    #[inline]
    pub fn provider(&self) -> usize {
        self.provider
    }

    pub fn is_connected_here(&self) -> bool {
        self.is_connected_here
    }

    pub fn is_complete(&self) -> bool {
        self.is_connected_here && self.is_connected_there
    }

    /// The outcome of a complete negotiation.
    pub fn route(&self, context: &Context) -> Route {
        let mut reasons = match &self.refusals.reasons[..] {
            _ if context.config.by_name => vec!["it was asked for by name".into()],
            [] => vec!["it is the first choice, and it connected".into()],
            refusals => refusals.to_vec(),
        };
        let provider = &context.providers[self.provider];
        reasons.extend(provider.describe(self.rank));
        let fallback = self.refusals.fallback();
        Route { transport: provider.transport(), reason: reasons.join("; "), fallback }
    }

    /// Warns of the first peer that is reached more slowly than both ends allow. One fault usually
    /// strikes many pairs, so `route` and `doctor` are left to tell of the rest.
    pub fn announce_fallback(&self, context: &mut Context) {
        if let Some(how) = self.refusals.fallback()
            && !std::mem::replace(&mut context.has_warned_of_fallback, true)
        {
            complain(format_args!(
                "warning: rank {} reaches rank {} {how}; `tensorlane doctor` lists all such pairs",
                context.config.rank, self.rank
            ));
        }
    }

    pub fn handle_signal(&mut self, context: &mut Context, signal: Handshake) -> Result<()> {
        let trying = self.trying(context);
        match signal {
            Handshake::Address(family, address) => {
                self.handle_address(context, family, &address)?
            }
            Handshake::Listening(family) if trying == Some(family) => {
                context.providers[self.provider].greet(self.rank);
            }
            Handshake::Connected(family) if trying == Some(family) => {
                self.is_connected_there = true
            }
            Handshake::Refused(family, why) if trying == Some(family) => {
                self.pass_over(context, &why, None)?;
            }
            Handshake::HasDevice => self.refusals.they_have_device = true,
            Handshake::Exhausted(limit) => {
                self.their_exhaustion = Some(limit);
                self.check_reachable(context)?;
            }
            // It crossed with our own refusal of that provider.
            _ => {}
        }
        Ok(())
    }

    /// The provider that is being tried has connected.
    pub fn handle_connected(&mut self, context: &mut Context) {
        if let Some(family) = self.trying(context) {
            self.send(context, Handshake::Connected(family));
            self.is_connected_here = true;
        }
    }

    /// The provider that is being tried cannot connect.
    pub fn refuse(&mut self, context: &mut Context, why: &Error) -> Result<()> {
        let Some(family) = self.trying(context) else { return Ok(()) };
        let limit = (why.kind() == ErrorKind::ResourceExhausted).then(|| why.clone());
        let why = format!("on rank {}, {why}", context.config.rank);
        self.send(context, Handshake::Refused(family, why.clone()));
        self.pass_over(context, &why, limit)
    }

    fn trying(&self, context: &Context) -> Option<Family> {
        (!self.is_exhausted).then(|| context.providers[self.provider].capabilities().family)
    }

    fn send(&self, context: &mut Context, signal: Handshake) {
        context.signals.push_back((self.rank, Signal::Handshake(signal)));
    }

    fn try_provider(&mut self, context: &mut Context, index: usize) -> Result<()> {
        self.is_connected_here = false;
        self.is_connected_there = false;
        if !context.providers.activate(index) {
            self.is_exhausted = true;
            self.send(context, Handshake::Exhausted(self.our_limit.as_ref().map(Report::from)));
            return self.check_reachable(context);
        }
        self.provider = index;
        let provider = &mut context.providers[index];
        let family = provider.capabilities().family;
        match provider.open(self.rank, (context.config.proofs)(self.rank)) {
            Ok(address) => self.send(context, Handshake::Address(family, address)),
            Err(error) => self.refuse(context, &error)?,
        }
        Ok(())
    }

    fn handle_address(
        &mut self,
        context: &mut Context,
        family: Family,
        address: &[u8],
    ) -> Result<()> {
        let mismatch = |rank| format!("rank {rank} is set to another transport ({TRANSPORT})");
        if !context.providers.any(|it| it.family == family) {
            self.send(context, Handshake::Refused(family, mismatch(context.config.rank)));
        }
        while self.trying(context).is_some_and(|ours| ours < family) {
            self.pass_over(context, &mismatch(self.rank), None)?;
        }
        if self.trying(context) == Some(family) {
            match context.providers[self.provider].connect(self.rank, address) {
                Ok(()) => self.send(context, Handshake::Listening(family)),
                Err(error) => self.refuse(context, &error)?,
            }
        }
        Ok(())
    }

    fn pass_over(&mut self, context: &mut Context, why: &str, limit: Option<Error>) -> Result<()> {
        let provider = &mut context.providers[self.provider];
        provider.disconnect(self.rank);
        self.refusals.reasons.push(format!("not {}, because {why}", provider.transport()));
        if provider.capabilities().maps_peer_memory && limit.is_some() {
            self.refusals.why_not_mapped = Some(why.into());
        }
        self.our_limit = limit;
        if provider.has_rdma_device() {
            self.refusals.why_not_rdma = Some(why.into());
            self.send(context, Handshake::HasDevice);
        }
        self.try_provider(context, self.provider + 1)
    }

    /// Fails once we have no provider left and know whom to blame.
    fn check_reachable(&self, context: &Context) -> Result<()> {
        let rank = self.rank;
        let limited = |limit: Error, who: Rank| {
            let what = format_args!("cannot connect to rank {rank}: on rank {who}");
            Err(limit.context(what).caused_by(who))
        };
        match (&self.our_limit, &self.their_exhaustion) {
            _ if !self.is_exhausted => Ok(()),
            (Some(limit), _) => limited(limit.clone(), context.config.rank),
            (None, Some(Some(limit))) => limited(limit.clone().into(), rank),
            (None, Some(None)) => {
                let why = self.refusals.reasons.join("; ");
                Err(error!(Unavailable, "no transport reaches rank {rank} ({why})"))
            }
            (None, None) => Ok(()),
        }
    }
}

//! Why a pair has the transport that it has.

use tensorlane_base::{Rank, Transport, complain};

use super::context::Context;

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
    /// This rank's RDMA devices that carry it.
    #[doc(hidden)]
    pub nics: Vec<String>,
}

/// The latest reason for which each provider was passed over, for a person to read.
#[derive(Default)]
pub struct Reasons {
    /// By provider.
    all: Vec<Option<Reason>>,
    they_have_device: bool,
}

struct Reason {
    why: String,
    /// It is a limit of this process.
    is_limit: bool,
}

impl Reasons {
    pub fn note(&mut self, provider: usize, why: &str, is_limit: bool) {
        self.all.resize_with(self.all.len().max(provider + 1), || None);
        self.all[provider] = Some(Reason { why: why.into(), is_limit });
    }

    /// The peer has passed over RDMA, though its host has a device.
    pub fn note_their_device(&mut self) {
        self.they_have_device = true;
    }

    fn before(&self, provider: usize) -> impl Iterator<Item = (usize, &Reason)> {
        let earlier = self.all.iter().take(provider).enumerate();
        earlier.filter_map(|(index, reason)| Some((index, reason.as_ref()?)))
    }

    /// A clause for each provider before `provider`.
    pub fn list(&self, context: &Context, provider: usize) -> Vec<String> {
        let clause = |(index, reason): (usize, &Reason)| {
            format!("not {}, because {}", context.providers[index].transport(), reason.why)
        };
        self.before(provider).map(clause).collect()
    }

    fn fallback(&self, context: &Context, provider: usize) -> Option<String> {
        let providers = &context.providers;
        let is_rdma = |index: usize| providers[index].has_rdma_device();
        let lost_rdma = self.before(provider).filter(|it| is_rdma(it.0)).last();
        if let Some((_, Reason { why, .. })) = lost_rdma
            && self.they_have_device
            && !is_rdma(provider)
        {
            return Some(format!("by tcp, though both ends have an RDMA device, because {why}"));
        }
        let is_mapping = |index: usize| providers[index].capabilities().maps_peer_memory;
        let (_, reason) = self.before(provider).find(|it| it.1.is_limit && is_mapping(it.0))?;
        Some(format!("by a network and not by shm, because {}", reason.why))
    }

    /// The route to `rank`, which `provider` carries.
    pub fn route(&self, context: &Context, rank: Rank, provider: usize) -> Route {
        let mut reasons = self.list(context, provider);
        if context.config.by_name {
            reasons = vec!["it was asked for by name".into()];
        } else if reasons.is_empty() {
            reasons.push("it is the first choice, and it connected".into());
        }
        reasons.extend(context.providers[provider].describe(rank));
        Route {
            transport: context.providers[provider].transport(),
            reason: reasons.join("; "),
            fallback: self.fallback(context, provider),
            nics: context.providers[provider].nics(rank),
        }
    }

    /// Counts a pair that starts out slower than both ends allow, and warns of the first. One fault
    /// usually strikes many pairs, so `route` and `doctor` are left to tell of the rest.
    pub fn announce_fallback(&self, context: &mut Context, rank: Rank, provider: usize) {
        let Some(how) = self.fallback(context, provider) else { return };
        context.totals.fallbacks += 1;
        if !std::mem::replace(&mut context.has_warned_of_fallback, true) {
            complain(format_args!(
                "warning: rank {} reaches rank {rank} {how}; `tensorlane doctor` lists all such pairs",
                context.config.rank
            ));
        }
    }
}

//! The wires that one connection has open, at most one in each provider.

use tensorlane_base::{Rank, Result};
use tensorlane_transport::Family;

use super::context::Context;
use super::signal::{Handshake, Round, Signal};

#[derive(Clone, Copy)]
struct Wire {
    provider: usize,
    /// That in which it was opened.
    round: Round,
    /// We have cut it, and it has yet to end.
    is_cut: bool,
}

pub struct Wires {
    rank: Rank,
    open: Vec<Wire>,
    /// A bit for each provider that has ever opened one.
    used: u32,
    /// How many have connected, and may still let the peer read our memory.
    unrevoked: usize,
}

impl Wires {
    pub fn new(rank: Rank) -> Self {
        Self { rank, open: Vec::new(), used: 0, unrevoked: 0 }
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Opens our end, and gives its address. None may be draining.
    pub fn open(
        &mut self,
        context: &mut Context,
        provider: usize,
        round: Round,
    ) -> Result<Vec<u8>> {
        let proofs = context.proofs(self.rank);
        self.used |= 1 << provider;
        let address = context.providers[provider].open(self.rank, proofs)?;
        self.open.push(Wire { provider, round, is_cut: false });
        Ok(address)
    }

    pub fn is_open(&self, provider: usize) -> bool {
        self.open.iter().any(|wire| wire.provider == provider)
    }

    /// Whether it is open, and we have not cut it.
    pub fn is_live(&self, provider: usize) -> bool {
        self.live(provider).is_some()
    }

    fn live(&self, provider: usize) -> Option<&Wire> {
        self.open.iter().find(|wire| wire.provider == provider && !wire.is_cut)
    }

    /// Whether one that we have cut may still deliver messages.
    pub fn is_draining(&self) -> bool {
        self.open.iter().any(|wire| wire.is_cut)
    }

    /// Ends those that are open in the providers that `is_chosen`.
    pub fn cut(&mut self, context: &mut Context, is_chosen: impl Fn(usize) -> bool) {
        context.needs_poll = true;
        self.open.retain_mut(|wire| {
            if wire.is_cut || !is_chosen(wire.provider) {
                return true;
            }
            wire.is_cut = true;
            let provider = &mut context.providers[wire.provider];
            let drains = provider.capabilities().can_break;
            if drains {
                provider.cut(self.rank)
            } else {
                provider.disconnect(self.rank)
            }
            drains
        });
    }

    /// Forgets one that has ended, and says whether it was live.
    pub fn handle_ended(&mut self, provider: usize) -> bool {
        let was_live = self.is_live(provider);
        self.open.retain(|wire| wire.provider != provider);
        was_live
    }

    pub fn handle_connected(&mut self) {
        self.unrevoked += 1;
    }

    pub fn handle_revoked(&mut self) {
        self.unrevoked = self.unrevoked.saturating_sub(1);
    }

    pub fn are_all_revoked(&self) -> bool {
        self.unrevoked == 0
    }

    /// Carries a provider's signal to the other end of its wire.
    pub fn send_signal(&self, context: &mut Context, provider: usize, bytes: Vec<u8>) {
        if let Some(wire) = self.live(provider) {
            let family = context.providers[provider].capabilities().family;
            let signal = Signal::Handshake(wire.round, Handshake::Provider(family, bytes));
            context.signals.push_back((self.rank, signal));
        }
    }

    /// Hands a provider the signal of a wire that is still live.
    pub fn handle_signal(&self, context: &mut Context, round: Round, family: Family, bytes: &[u8]) {
        for wire in self.open.iter().filter(|wire| wire.round == round && !wire.is_cut) {
            let provider = &mut context.providers[wire.provider];
            if provider.capabilities().family == family {
                provider.handle_signal(self.rank, bytes);
            }
        }
    }

    /// Ends them all for good. With `has_offers`, the peer's access must be revoked at any cost.
    pub fn disconnect(&mut self, context: &mut Context, has_offers: bool) {
        self.open.clear();
        for provider in (0..u32::BITS as usize).filter(|index| self.used >> index & 1 == 1) {
            context.providers[provider].disconnect(self.rank);
            if has_offers {
                context.providers[provider].revoke(self.rank);
            }
        }
    }
}

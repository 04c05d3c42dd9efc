//! Eager payloads: bytes that came along with their offer, and so need no read.
//!
//! They are only a short cut. The offer is released as usual when it is received, and one whose
//! payload could not be kept is read.

use foldhash::HashMap;
use tensorlane_base::Rank;
use tensorlane_tensor::copy_bytes;
use tensorlane_transport::Provider;

use crate::parcel::OfferId;

/// The most bytes kept, of all peers, for offers that no receive has matched yet.
const KEPT: usize = 4 << 20;

#[derive(Default)]
pub struct Payloads {
    /// The offer that is being handled, whose payload the provider still has.
    arriving: Option<(Rank, OfferId)>,
    kept: HashMap<(Rank, OfferId), Box<[u8]>>,
    bytes: usize,
}

impl Payloads {
    #[inline]
    pub fn set_arriving(&mut self, offer: Option<(Rank, OfferId)>) {
        self.arriving = offer;
    }

    /// Keeps the payload of the offer that is arriving, if it has one and there is room.
    #[inline]
    pub fn keep(&mut self, provider: &dyn Provider, from: Rank, offer: OfferId) {
        let payload = provider.eager_payload();
        if !payload.is_empty() && self.bytes + payload.len() <= KEPT {
            self.remove(from, offer);
            self.kept.insert((from, offer), payload.into());
            self.bytes += payload.len();
        }
    }

    /// Fills `into` with the offer's payload, and says whether it had one.
    #[inline]
    pub fn take(
        &mut self,
        provider: &dyn Provider,
        from: Rank,
        offer: OfferId,
        into: &mut [u8],
    ) -> bool {
        let kept = self.remove(from, offer);
        let payload = match self.arriving == Some((from, offer)) {
            true => provider.eager_payload(),
            false => kept.as_deref().unwrap_or_default(),
        };
        let fits = !payload.is_empty() && payload.len() == into.len();
        if fits {
            copy_bytes(into, payload);
        }
        fits
    }

    /// This must be called before the offer is answered, since its id is then used again.
    #[inline]
    pub fn remove(&mut self, from: Rank, offer: OfferId) -> Option<Box<[u8]>> {
        let kept = if self.kept.is_empty() { None } else { self.kept.remove(&(from, offer)) }?;
        self.bytes -= kept.len();
        Some(kept)
    }

    pub fn remove_all(&mut self, from: Rank) {
        self.kept.retain(|&(rank, _), _| rank != from);
        self.bytes = self.kept.values().map(|kept| kept.len()).sum();
    }
}

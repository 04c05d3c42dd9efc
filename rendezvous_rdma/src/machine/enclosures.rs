//! Bytes that came along with their offer, and so need no read.
//!
//! They are only ever a short cut. The offer is released as usual when it is received, and one whose
//! bytes could not be kept is read.

use foldhash::HashMap;
use tensorlane_base::Rank;
use tensorlane_tensor::copy_bytes;

use super::Machine;
use crate::parcel::OfferId;

/// The most bytes kept, of all peers, for offers that no receive has matched yet.
const KEPT: usize = 4 << 20;

#[derive(Default)]
pub struct Enclosures {
    /// The offer that is being handled, whose enclosure the provider still has.
    pub arriving: Option<(Rank, OfferId)>,
    kept: HashMap<(Rank, OfferId), Box<[u8]>>,
    bytes: usize,
}

impl Enclosures {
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

impl Machine {
    /// Keeps the enclosure of the offer that is arriving, if it has one and there is room.
    #[inline]
    pub(super) fn keep_enclosure(&mut self, from: Rank, offer: OfferId) {
        let bytes = self.lanes[self.peers[from].lane].provider.eager_payload();
        let enclosures = &mut self.enclosures;
        if !bytes.is_empty() && enclosures.bytes + bytes.len() <= KEPT {
            enclosures.remove(from, offer);
            enclosures.kept.insert((from, offer), bytes.into());
            enclosures.bytes += bytes.len();
        }
    }

    /// Fills `into` with the offer's enclosure, and says whether it had one.
    #[inline]
    pub(super) fn take_enclosure(&mut self, from: Rank, offer: OfferId, into: &mut [u8]) -> bool {
        let kept = self.enclosures.remove(from, offer);
        let bytes = match self.enclosures.arriving == Some((from, offer)) {
            true => self.lanes[self.peers[from].lane].provider.eager_payload(),
            false => kept.as_deref().unwrap_or_default(),
        };
        let fits = !bytes.is_empty() && bytes.len() == into.len();
        if fits {
            copy_bytes(into, bytes);
        }
        fits
    }
}

//! Our memory that one peer may be reading. Only a release, a decline or a revocation frees it.

use compact_str::CompactString;
use slab::Slab;

use crate::held::Held;
use crate::parcel::OfferId;
use crate::request::RequestId;

pub struct Offered {
    pub held: Held,
    /// Whether closing waits for it: the peer has neither received it nor only leased it.
    pub is_owed: bool,
    /// Its name, if the user should hear of it never being received.
    pub name: Option<CompactString>,
    /// Whether it is a piece of a collective or of a stream.
    pub is_piece: bool,
    /// The send that ends when it is released.
    pub request: Option<RequestId>,
}

#[derive(Default)]
pub struct Offers {
    all: Slab<Offered>,
    owed: usize,
}

impl Offers {
    #[inline]
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_any_owed(&self) -> bool {
        self.owed != 0
    }

    pub fn get(&self, id: OfferId) -> Option<&Offered> {
        self.all.get(id as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Offered> {
        self.all.iter().map(|(_, offered)| offered)
    }

    /// The id that the next `insert` will give.
    #[inline(always)]
    pub fn next_id(&self) -> OfferId {
        self.all.vacant_key() as OfferId
    }

    #[inline(always)]
    pub fn insert(&mut self, offered: Offered) -> OfferId {
        self.owed += usize::from(offered.is_owed);
        self.all.insert(offered) as OfferId
    }

    /// Marks an offer as received, though its memory is still needed. `None` if there is no such offer.
    #[inline]
    pub fn mark_received(&mut self, id: OfferId) -> Option<()> {
        let offered = self.all.get_mut(id as usize)?;
        self.owed -= usize::from(std::mem::take(&mut offered.is_owed));
        Some(())
    }

    #[inline]
    pub fn remove(&mut self, id: OfferId) -> Option<Offered> {
        self.mark_received(id).map(|()| self.all.remove(id as usize))
    }

    /// Gives up on their delivery, and keeps their memory. Shows `undelivered` the name of each that
    /// was owed, and gives the sends that were waiting.
    pub fn abandon(&mut self, mut undelivered: impl FnMut(&str)) -> Vec<RequestId> {
        self.owed = 0;
        let mut sends = Vec::new();
        for (_, offered) in &mut self.all {
            if let (true, Some(name)) = (std::mem::take(&mut offered.is_owed), &offered.name) {
                undelivered(name);
            }
            sends.extend(offered.request.take());
        }
        sends
    }

    pub fn take_all(&mut self) -> Vec<Held> {
        std::mem::take(self).all.into_iter().map(|(_, offered)| offered.held).collect()
    }
}

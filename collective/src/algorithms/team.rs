//! Each unit has one owner on each host. Ownership rotates from unit to unit, so that all cores and NICs
//! work. An owner combines its neighbours' parts straight from their memory, deals with the other hosts'
//! owners, and gives its neighbours the result.

use smallvec::SmallVec;
use tensorlane_base::Result;

use super::wire::Wire;
use crate::layout::Layout;

pub type Operands<W> = SmallVec<[<W as Wire>::Piece; 2]>;

/// The owners of one unit.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub layout: &'a Layout,
    pub me: usize,
    pub turn: usize,
    /// A member that owns every unit on its host.
    pub fixed: Option<usize>,
}

impl<'a> Team<'a> {
    #[inline]
    pub fn hosts(self) -> usize {
        self.layout.hosts.len()
    }

    /// This member's host.
    #[inline]
    pub fn host(self) -> usize {
        self.layout.host_of[self.me]
    }

    /// The owner on a host. The count of hosts goes round from the last to the first.
    #[inline]
    pub fn owner_on(self, host: usize) -> usize {
        let host = host % self.hosts();
        let members = &self.layout.hosts[host];
        let fixed = self.fixed.filter(|&member| self.layout.host_of[member] == host);
        fixed.unwrap_or(members[self.turn % members.len()])
    }

    /// The owner on this host, unless that is this member.
    #[inline]
    pub fn other_owner(self) -> Option<usize> {
        Some(self.owner_on(self.host())).filter(|&owner| owner != self.me)
    }

    /// The other members on this host.
    #[inline]
    pub fn neighbours(self) -> impl Iterator<Item = usize> + Clone + 'a {
        self.layout.hosts[self.host()].iter().copied().filter(move |&member| member != self.me)
    }

    /// Appends the part of each member on this host, in order. This one's is `own`, of `len` elements.
    pub async fn collect<W: Wire>(
        self,
        wire: W,
        own: W::Piece,
        len: usize,
        operands: &mut Operands<W>,
    ) -> Result<()> {
        for &member in &self.layout.hosts[self.host()] {
            let part = if member == self.me { own.clone() } else { wire.recv(member, len).await? };
            operands.push(part);
        }
        Ok(())
    }
}

//! The sends and reads of one call that have not ended.

use smallvec::SmallVec;
use tensorlane_base::Result;
use tensorlane_rendezvous_rdma::{Ended, Loan, RequestId, Schedule, Tenure};
use tensorlane_tensor::{Buffer, BufferMut, Heap};

#[derive(Default)]
pub struct Transfers(SmallVec<[Transfer; 4]>);

struct Transfer {
    /// `None` once it has ended, since the id is then used again.
    id: Option<RequestId>,
    strand: u8,
    kind: Kind,
    /// For how long the memory that it uses will be there.
    tenure: Tenure,
}

pub enum Kind {
    Send {
        /// Whether a later round of its strand has begun.
        is_old: bool,
        /// Whether it is from memory that the caller may write after the call.
        is_mutable: bool,
        loan: Option<(Loan, Buffer)>,
    },
    /// With how it ended, until its strand has taken that.
    Read(Option<Ended>),
}

impl Transfers {
    #[inline]
    pub fn add(&mut self, id: RequestId, strand: u8, kind: Kind, tenure: Tenure) {
        self.0.push(Transfer { id: Some(id), strand, kind, tenure });
    }

    /// Takes in the end of a request, and gives the bit of its strand.
    ///
    /// A send that has failed is no error here. Either its reader had all that it needed and has gone, or
    /// the group has been poisoned and the cause is on its way.
    #[inline]
    pub fn end(&mut self, id: RequestId, ended: Ended) -> u64 {
        let Some(index) = self.0.iter().position(|it| it.id == Some(id)) else { return 0 };
        let transfer = &mut self.0[index];
        let strand = transfer.strand;
        transfer.id = None;
        match &mut transfer.kind {
            Kind::Read(outcome) => *outcome = Some(ended),
            Kind::Send { .. } => drop(self.0.swap_remove(index)),
        }
        1 << strand
    }

    /// How a strand's read ended, if it has. It gives the bytes if they did not land in the destination.
    #[inline]
    pub fn take_read(&mut self, strand: u8) -> Option<Result<Option<Buffer>>> {
        let index = self.0.iter().position(|it| it.strand == strand && it.id.is_none())?;
        let Kind::Read(Some(ended)) = self.0.swap_remove(index).kind else { return None };
        Some(match ended {
            Ended::Done => Ok(None),
            Ended::Copied(bytes) => Ok(Some(bytes)),
            Ended::Failed(error) => Err(error),
        })
    }

    /// Begins a strand's next round and says true, if what it sent before the last one has been released.
    #[inline]
    pub fn try_next_round(&mut self, strand: u8) -> bool {
        let is_old = |it: &Transfer| matches!(it.kind, Kind::Send { is_old: true, .. });
        if self.0.iter().any(|it| it.strand == strand && is_old(it)) {
            return false;
        }
        for transfer in self.0.iter_mut().filter(|it| it.strand == strand) {
            if let Kind::Send { is_old, .. } = &mut transfer.kind {
                *is_old = true;
            }
        }
        true
    }

    /// Whether a peer may still be reading memory that the caller may write after the call.
    #[inline]
    pub fn is_any_mutable(&self) -> bool {
        self.0.iter().any(|it| matches!(it.kind, Kind::Send { is_mutable: true, .. }))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lets go of every transfer that does not use borrowed memory, or can be made not to.
    ///
    /// What is left is a NIC's. A peer that hears of the failure declines such a send, and a read ends by
    /// itself. If neither happens, the peer is given up, which revokes its access.
    #[inline]
    pub fn abandon(&mut self, schedule: &Schedule) {
        self.0.retain(|transfer| {
            let Some(id) = transfer.id else { return false };
            let is_free = match &transfer.kind {
                Kind::Send { loan: Some((loan, bytes)), .. } => BufferMut::copy_of(&Heap, bytes)
                    .map(|copy| schedule.recall(id, *loan, copy.freeze()))
                    .is_ok(),
                _ if transfer.tenure == Tenure::Counted => true,
                Kind::Send { .. } => false,
                Kind::Read(_) => schedule.redirect(id),
            };
            if is_free {
                schedule.forget(id);
            }
            !is_free
        });
    }
}

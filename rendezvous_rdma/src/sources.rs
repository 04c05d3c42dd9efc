//! Whom a receive or a probe is from, and what it finds.

use std::fmt;

use tensorlane_base::Rank;
use tensorlane_tensor::{DType, Fields};

use crate::key::Key;
use crate::parcel::Header;

/// The ranks that a receive or a probe accepts. A rank's number converts to one.
#[derive(Clone, Copy, Debug)]
pub struct Sources<'a> {
    pub(crate) ranks: Ranks<'a>,
    pub(crate) fails_on_loss: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranks<'a> {
    One(Rank),
    Among(&'a [Rank]),
    All,
}

impl<'a> Sources<'a> {
    /// Any rank, this one and attached ones included. The call fails once all the others have gone.
    pub const ANY: Self = Self { ranks: Ranks::All, fails_on_loss: false };

    /// Any of these ranks. The call fails once all of them but this one have gone.
    pub fn among(ranks: &'a [usize]) -> Self {
        Self { ranks: Ranks::Among(ranks), fails_on_loss: false }
    }

    /// Has the call fail, and name the rank, if nothing is waiting and any one of the sources has died,
    /// gone silent or left. An attached process counts only if it is listed by its number.
    #[must_use]
    pub fn fail_on_loss(self) -> Self {
        Self { fails_on_loss: true, ..self }
    }

    /// The key under which its request is made.
    #[inline]
    pub(crate) fn key(self, name: &str) -> Key<'_> {
        Key::user(if let Ranks::One(rank) = self.ranks { rank } else { Key::ANY_PEER }, name)
    }
}

impl From<usize> for Sources<'_> {
    #[inline]
    fn from(rank: usize) -> Self {
        Self { ranks: Ranks::One(rank), fails_on_loss: false }
    }
}

/// [`Sources`] for a receive that outlasts its call.
#[derive(Clone)]
pub struct OwnedSources {
    /// `None` for all.
    ranks: Option<Box<[Rank]>>,
    fails_on_loss: bool,
}

impl OwnedSources {
    #[inline]
    pub fn get(&self) -> Sources<'_> {
        let ranks = self.ranks.as_deref().map_or(Ranks::All, Ranks::Among);
        Sources { ranks, fails_on_loss: self.fails_on_loss }
    }
}

impl From<Sources<'_>> for OwnedSources {
    #[inline]
    fn from(sources: Sources<'_>) -> Self {
        let ranks = match sources.ranks {
            Ranks::One(rank) => Some([rank].into()),
            Ranks::Among(ranks) => Some(ranks.into()),
            Ranks::All => None,
        };
        Self { ranks, fails_on_loss: sources.fails_on_loss }
    }
}

impl Ranks<'_> {
    #[inline]
    pub fn contains(self, rank: Rank) -> bool {
        match self {
            Self::One(only) => only == rank,
            Self::Among(ranks) => ranks.contains(&rank),
            Self::All => true,
        }
    }

    /// Each of them, in a job of `size`.
    pub fn iter(self, size: usize) -> impl Iterator<Item = Rank> + Clone {
        let (range, listed) = match self {
            Self::One(only) => (only..only.saturating_add(1), &[][..]),
            Self::Among(ranks) => (0..0, ranks),
            Self::All => (0..size, &[][..]),
        };
        range.chain(listed.iter().copied())
    }
}

/// Which rank sent a tensor, and its dtype and shape.
#[derive(Clone, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) source: Rank,
    pub(crate) header: Header,
}

impl Envelope {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.header.shape.elements()
    }

    /// In a tensor of records, its sender's description of their fields.
    pub fn fields(&self) -> Option<&str> {
        self.header.shape.fields().map(Fields::as_str)
    }
}

/// As in `float32[2, 3] from rank 1`.
impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from rank {}", self.header, self.source)
    }
}

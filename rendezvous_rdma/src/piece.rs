//! The messages of a schedule, such as a collective. They are plain bytes, and do not wait for a
//! posted receive: each goes to the mailbox of its call, where the schedule finds it.

use tensorlane_base::{Error, Rank};
use tensorlane_tensor::Buffer;

use crate::key::StepId;
use crate::parcel::{Offer, Release, RemoteOffer};

/// Names one call on all the ranks that make it. Aborting its step fails it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallKey {
    /// The step, or the group, that it is part of.
    pub step: StepId,
    /// Tells it from the step's other calls that are under way.
    pub number: u64,
}

/// What a piece says about itself. Only its call means anything to this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The call that it is for.
    pub call: CallKey,
    /// Which part of the schedule it is for.
    pub strand: u8,
    /// The sender's description of the call.
    pub signature: [u8; 16],
}

/// Where a piece's bytes are while its message is on the wire.
#[derive(Clone, Copy)]
pub enum PieceBody<'a> {
    Inline(&'a [u8]),
    /// In the message's eager payload, and nowhere else.
    Pushed,
    /// If the sender `is_waiting` for the release, that does not wait long for a message to carry it.
    Offered {
        offer: Offer,
        is_waiting: bool,
    },
}

/// A piece that has come.
pub struct Piece {
    /// Its sender.
    pub from: Rank,
    /// As in its [`Label`].
    pub strand: u8,
    /// As in its [`Label`].
    pub signature: [u8; 16],
    /// Its bytes, or the means to get them.
    pub contents: Contents,
}

/// The bytes of a piece that has come.
pub enum Contents {
    /// In this rank's memory.
    Here(Buffer),
    /// In the sender's. Drop them, and then give the claim back.
    Viewed(Buffer, Claim),
    /// They have yet to be read.
    Unread(Unread),
    /// This rank could not take them, as for want of memory.
    Lost(Error),
}

/// The right to look at a sender's bytes in place.
#[derive(Clone, Copy)]
pub struct Claim {
    pub(crate) release: Release,
    pub(crate) is_waiting: bool,
}

/// A piece that its sender has on offer.
pub struct Unread {
    pub(crate) remote: RemoteOffer,
}

impl Contents {
    /// How many bytes there are.
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self {
            Self::Here(bytes) | Self::Viewed(bytes, _) => bytes.len(),
            Self::Unread(unread) => unread.remote.offer.span.len,
            Self::Lost(_) => 0,
        }
    }
}

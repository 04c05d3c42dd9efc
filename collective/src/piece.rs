//! Some elements of a call, wherever they are.

use std::ops::Range;
use std::rc::Rc;

use tensorlane_rendezvous_rdma::{Claim, Schedule};
use tensorlane_tensor::Buffer;

#[derive(Clone)]
pub enum Piece<'a> {
    /// In the call's input or output.
    Callers {
        is_output: bool,
        bytes: Range<usize>,
        is_overwritten: bool,
    },
    Held(Held<'a>),
}

/// In scratch memory, or in a neighbour's.
#[derive(Clone)]
pub struct Held<'a> {
    pub bytes: Buffer,
    /// Whether it is a partial result that takes twice the bytes of its elements.
    pub is_wide: bool,
    /// It drops after the bytes.
    _view: Option<Rc<View<'a>>>,
}

/// Releases a neighbour's bytes when it drops.
struct View<'a> {
    schedule: &'a Schedule,
    claim: Claim,
}

impl Drop for View<'_> {
    #[inline]
    fn drop(&mut self) {
        self.schedule.release(self.claim);
    }
}

impl<'a> Held<'a> {
    #[inline]
    pub fn own(bytes: Buffer, is_wide: bool) -> Self {
        Self { bytes, is_wide, _view: None }
    }

    #[inline]
    pub fn viewed(bytes: Buffer, schedule: &'a Schedule, claim: Claim) -> Self {
        Self { bytes, is_wide: false, _view: Some(Rc::new(View { schedule, claim })) }
    }
}

impl Piece<'_> {
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self {
            Self::Callers { bytes, .. } => bytes.len(),
            Self::Held(held) => held.bytes.len(),
        }
    }

    #[inline]
    pub fn is_wide(&self) -> bool {
        matches!(self, Self::Held(Held { is_wide: true, .. }))
    }

    /// Its bytes as they would be counted if it were not wide.
    #[inline]
    pub fn narrow_len(&self) -> usize {
        self.byte_len() >> u8::from(self.is_wide())
    }

    /// `range` is counted in the same way.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let scale = 1 << u8::from(self.is_wide());
        let range = range.start * scale..range.end * scale;
        assert!(range.end <= self.byte_len());
        let mut part = self.clone();
        match &mut part {
            Self::Callers { bytes, .. } => {
                *bytes = bytes.start + range.start..bytes.start + range.end
            }
            Self::Held(held) => held.bytes = held.bytes.slice(range).expect("it has been checked"),
        }
        part
    }
}

//! The tensors that one rank sends another under one name, whose bytes say which they are.

use tensorlane_base::Rank;
use tensorlane_tensor::{DType, Shape};

use crate::key::{Channel, Key, StepId};
use crate::parcel::Header;

/// Each name has one length, on either side of the inline limit or large enough to grow the arena.
pub const NAMES: [(&str, usize); 4] = [("a", 8), ("b", 1024), ("c", 1032), ("d", 300_000)];

/// Source, destination, step (0 for the user's channel) and index into `NAMES`.
pub type Flow = (Rank, Rank, u64, usize);

pub fn key(peer: Rank, (_, _, step, name): Flow) -> Key<'static> {
    let channel = if step == 0 { Channel::User } else { Channel::Step(StepId(step)) };
    Key { peer, channel, name: NAMES[name].0 }
}

pub fn header(len: usize) -> Header {
    Header { dtype: DType::U8, shape: Shape::new(&[len]).unwrap() }
}

pub fn mark((from, to, step, name): Flow, count: u32) -> [u8; 8] {
    let flow = u32::from_le_bytes([from as u8, to as u8, step as u8, name as u8]);
    (u64::from(flow) << 32 | u64::from(count)).to_le_bytes()
}

/// Which tensor of `flow` these bytes are.
pub fn count_in(flow: Flow, bytes: &[u8]) -> u32 {
    let count = u32::from_le_bytes(*bytes.first_chunk().unwrap());
    let whole = bytes.as_chunks().0.iter().all(|word| *word == mark(flow, count));
    assert!(whole && bytes.len() == NAMES[flow.3].1, "wrong bytes in {flow:?}");
    count
}

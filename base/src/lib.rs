//! What every other crate shares: [`Error`], [`Settings`], and the [`Wait`] that bounds a blocking
//! call with a deadline and a [`Cancel`]. It knows nothing of tensors, sockets or graphs.

mod error;
pub mod settings;
mod wait;

pub use error::{Context, Error, ErrorKind, Report, Result};
pub use settings::{Settings, Transport};
pub use wait::{Cancel, Promise, Wait, Watch, cancel_with, polled_cancel, unparker};

/// A process's number in its job, from 0.
pub type Rank = usize;

/// Names some ranks for a person, and counts those that would be too many to read.
pub fn list_ranks(ranks: &[Rank]) -> String {
    const SHOWN: usize = 16;
    let more = (ranks.len() > SHOWN).then(|| format!("{} more", ranks.len() - SHOWN));
    let names = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}"));
    names.chain(more).collect::<Vec<_>>().join(", ")
}

/// The same for names, in order.
pub fn list_names<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const SHOWN: usize = 10;
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    let more = (names.len() > SHOWN).then(|| format!("{} more", names.len() - SHOWN));
    let all = Vec::from_iter(names.iter().take(SHOWN).map(|it| format!("'{it:.80}'")).chain(more));
    if all.is_empty() { "nothing".into() } else { all.join(", ") }
}

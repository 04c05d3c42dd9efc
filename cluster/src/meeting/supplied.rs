//! Passes the invitation through a collective that the program supplies, such as MPI's.
//!
//! It is called only on the joining thread, since MPI may allow no other.

use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};
use tensorlane_base::{Context, Error, Rank, Report, Result, ensure, error};

/// Enough for any invitation.
const STATEMENT_LEN: usize = 1024;
/// An all-gather's result is kept to this, by passing a statement in parts.
const MOST_GATHERED: usize = 4 << 20;
/// A rank, a size and whether it can join, in 4 bytes each, and 20 that tell its host from others.
const ANSWER_LEN: usize = 32;

type AllGather<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]) -> Result<()>;

/// A collective operation on the ranks that are to form a world.
pub enum Collective<'a> {
    /// It fills its second argument with every rank's first, in the order of the ranks.
    AllGather(AllGather<'a>),
    /// It gives every rank the bytes of rank 0.
    Broadcast(&'a mut dyn FnMut(&mut [u8]) -> Result<()>),
}

/// What the ranks know of each other before rank 0 listens. With only a broadcast, that is nothing.
#[derive(Default)]
pub struct Roll {
    pub on_one_host: bool,
    /// The lowest rank that cannot join.
    pub first_failure: Option<Rank>,
}

/// What one rank tells all: its invitation, or why it cannot join.
pub struct Statement([u8; STATEMENT_LEN]);

impl Default for Statement {
    fn default() -> Self {
        Self([0; STATEMENT_LEN])
    }
}

impl Statement {
    pub fn of(said: Result<String>) -> Self {
        // A character has up to 4 bytes.
        let shortened =
            |error: Error| Error::new(error.kind(), format!("{:.240}", error.to_string()));
        let said = Some(said.map_err(|error| Report::from(&shortened(error))));
        let mut statement = Self::default();
        postcard::to_slice(&said, &mut statement.0).expect("it is short enough");
        statement
    }

    /// The invitation, or the error of the `speaker`.
    pub fn read(&self, speaker: Rank) -> Result<String> {
        let said: Option<Result<String, Report>> = postcard::from_bytes(&self.0).unwrap_or(None);
        let lost =
            || error!(InvalidArgument, "the collective did not bring the bytes of rank {speaker}");
        said.ok_or_else(lost)?.map_err(|report| {
            Error::from(report)
                .context(format_args!("rank {speaker} cannot join"))
                .caused_by(speaker)
        })
    }
}

impl Collective<'_> {
    /// Also checks that the ranks agree with the collective on their numbers.
    pub(super) fn call_roll(&mut self, rank: Rank, size: usize, can_join: bool) -> Result<Roll> {
        let Self::AllGather(all_gather) = self else { return Ok(Roll::default()) };
        let numbers = [rank as u32, size as u32, can_join.into()].map(u32::to_le_bytes);
        let loopback = loopback_id();
        let ours = [numbers.as_flattened(), &loopback.unwrap_or_default()[..20]].concat();
        let answers = gather(all_gather, &ours, size)?;
        let mut roll = Roll { on_one_host: loopback.is_some(), first_failure: None };
        for (place, answer) in answers.chunks(ANSWER_LEN).enumerate() {
            let number = |index: usize| u32::from_le_bytes(answer.as_chunks().0[index]) as usize;
            ensure!(
                number(0) == place && number(1) == size,
                InvalidArgument,
                "the all-gather's part {place} of {size} is from rank {} of {}; it must give every \
                 rank's bytes, in the order of the ranks",
                number(0),
                number(1)
            );
            roll.first_failure = roll.first_failure.or((number(2) == 0).then_some(place));
            roll.on_one_host &= answer[12..] == ours[12..];
        }
        Ok(roll)
    }

    /// Gives every rank the statement of `speaker`, which without a roll is rank 0.
    pub(super) fn broadcast(
        &mut self,
        speaker: Rank,
        size: usize,
        mut statement: Statement,
    ) -> Result<Statement> {
        match self {
            Self::Broadcast(broadcast) => {
                broadcast(&mut statement.0).context(|| "the program's broadcast failed")?;
            }
            Self::AllGather(all_gather) => {
                for part in statement.0.chunks_mut((MOST_GATHERED / size).max(1)) {
                    let all = gather(all_gather, part, size)?;
                    part.copy_from_slice(&all[speaker * part.len()..][..part.len()]);
                }
            }
        }
        Ok(statement)
    }
}

fn gather(all_gather: &mut AllGather<'_>, ours: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut all = vec![0; size * ours.len()];
    all_gather(ours, &mut all).context(|| "the program's all-gather failed")?;
    Ok(all)
}

/// The same for two processes if they share a kernel and a network namespace.
pub fn loopback_id() -> Option<[u8; 32]> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    let network = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    Some(Sha256::new().chain_update(boot).chain_update(network.to_le_bytes()).finalize().into())
}

//! Finds the root cause among the ranks' failures. A rank can exit before the one that made it
//! fail.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use signal_hook::low_level::signal_name;
use tensorlane_base::settings::PEER_TIMEOUT;
use tensorlane_base::{Error, Rank};

pub struct Failure {
    rank: Rank,
    /// `None` if the rank was still running when it should have exited.
    exit: Option<ExitStatus>,
    /// The error that it reported on losing another rank.
    loss: Option<Error>,
}

impl Failure {
    /// The exit status as a shell reports it: 128 plus the signal for a killed process.
    pub fn status(&self) -> u8 {
        let status = |exit: ExitStatus| exit.code().or(exit.signal().map(|signal| 128 + signal));
        self.exit.and_then(status).unwrap_or(1) as u8
    }

    /// Whether a tensorlane subcommand has already printed the reason. A rank that lost rank 0
    /// prints nothing, so it counts as explained only if rank 0 is among the `earlier` failures.
    pub fn is_explained(&self, earlier: &[Self]) -> bool {
        self.exit.and_then(|exit| exit.code()) == Some(1)
            && (self.loss.as_ref().and_then(Error::rank) != Some(0)
                || earlier.iter().any(|it| it.rank == 0))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ", self.rank)?;
        match self.exit.map(|exit| exit.signal().map(|it| (it, signal_name(it)))) {
            None => write!(f, "did not end with the others ({PEER_TIMEOUT}); was it stopped?"),
            Some(None) => write!(f, "exited with status {}", self.status()),
            Some(Some((_, Some(name)))) => write!(f, "was killed by {name}"),
            Some(Some((number, None))) => write!(f, "was killed by signal {number}"),
        }?;
        self.loss.as_ref().map_or(Ok(()), |loss| write!(f, " after this error: {loss}"))
    }
}

#[derive(Default)]
pub struct Failures {
    exits: Vec<(Rank, Option<ExitStatus>)>,
    losses: BTreeMap<Rank, Error>,
}

impl Failures {
    /// Records an exit. `None` means that the rank is still running after the job's end.
    pub fn note_exit(&mut self, rank: Rank, exit: Option<ExitStatus>) {
        if !exit.is_some_and(|exit| exit.success()) {
            self.exits.push((rank, exit));
        }
    }

    pub fn note_loss(&mut self, rank: Rank, error: Error) {
        self.losses.entry(rank).or_insert(error);
    }

    /// Whether `rank` has reported the loss of rank 0.
    pub fn has_lost_root(&self, rank: Rank) -> bool {
        self.losses.get(&rank).and_then(Error::rank) == Some(0)
    }

    pub fn has_failed(&self, rank: Rank) -> bool {
        self.exits.iter().any(|it| it.0 == rank)
    }

    /// A failure that is not to count, since its rank is started again.
    pub fn excuse(&mut self, rank: Rank, exit: ExitStatus) -> Failure {
        Failure { rank, exit: Some(exit), loss: self.losses.remove(&rank) }
    }

    pub fn is_empty(&self) -> bool {
        self.exits.is_empty()
    }

    /// The first rank seen to fail, the one that it blames, and so on.
    pub fn suspects(&self) -> impl Iterator<Item = Rank> {
        let first = self.exits.first().map(|&(rank, _)| rank);
        // Ranks can blame each other in a cycle.
        std::iter::successors(first, |rank| self.losses.get(rank)?.rank())
            .take(self.losses.len() + 1)
    }

    /// The failures as they were seen, but with the first cause moved to the front.
    pub fn in_order_of_cause(&self) -> Vec<Failure> {
        let position = |suspect| self.exits.iter().position(|&(rank, _)| rank == suspect);
        let failure = |&(rank, exit)| Failure { rank, exit, loss: self.losses.get(&rank).cloned() };
        let mut failures: Vec<_> = self.exits.iter().map(failure).collect();
        if let Some(cause) = self.suspects().filter_map(position).last() {
            failures[..=cause].rotate_right(1);
        }
        failures
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_base::error;

    use super::*;

    #[test]
    fn losing_rank_0_needs_no_line_of_its_own_if_rank_0_failed_too() {
        let mut failures = Failures::default();
        let one = Some(ExitStatus::from_raw(1 << 8));
        failures.note_loss(1, error!(Unavailable, "rank 0 has left the job").caused_by(0));
        failures.note_exit(1, one);
        assert!(!failures.in_order_of_cause()[0].is_explained(&[]));
        failures.note_exit(0, one);
        let all = failures.in_order_of_cause();
        assert!(all[0].is_explained(&[]) && all[1].is_explained(&all[..1]));
    }
}

//! The user's tensors that were sent and will never be received.

use tensorlane_base::{Error, ErrorKind, Rank, Result, complain};

/// How many, and the first with its cause.
struct Tally {
    count: usize,
    first: Error,
}

impl Tally {
    fn into_error(self) -> Error {
        match self.count {
            1 => self.first.context("a tensor was not delivered"),
            count => {
                self.first.context(format_args!("{count} tensors were not delivered; the first"))
            }
        }
    }
}

pub struct Undelivered {
    /// The job's size.
    size: usize,
    /// By rank, in the order of each one's first. Attached processes that have gone share the rank `None`.
    tallies: Vec<(Option<Rank>, Tally)>,
}

impl Undelivered {
    pub fn new(size: usize) -> Self {
        Self { size, tallies: Vec::new() }
    }

    pub fn add(&mut self, name: &str, rank: Rank, why: &Error) {
        let has_detached = rank >= self.size && why.kind() == ErrorKind::Unavailable;
        let whose = (!has_detached).then_some(rank);
        match self.tallies.iter_mut().rfind(|it| it.0 == whose) {
            Some((_, tally)) => tally.count += 1,
            None => {
                let first = why.clone().context(format_args!("'{name:.80}' to rank {rank}"));
                self.tallies.push((whose, Tally { count: 1, first }));
            }
        }
    }

    /// Forgets those to a rank whose loss the program has dealt with.
    pub fn excuse(&mut self, rank: Rank) {
        self.tallies.retain(|it| it.0 != Some(rank));
    }

    /// The loss of an attached process fails nobody, so what was sent to one is only a warning.
    pub fn report(&mut self) -> Result<()> {
        for (_, tally) in self.tallies.extract_if(.., |it| it.0.is_none()) {
            complain(tally.into_error().context("warning"));
        }
        let tallies = self.tallies.drain(..).map(|it| it.1);
        let total = tallies.reduce(|all, it| Tally { count: all.count + it.count, ..all });
        total.map_or(Ok(()), |it| Err(it.into_error()))
    }
}

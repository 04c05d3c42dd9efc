//! The barrier, the key-value store, who is alive, and aborting the job.

use std::collections::BTreeSet;
use std::time::Duration;

use tensorlane_base::{Context, ErrorKind, Rank, Result, Wait, error};

use super::Endpoint;
use super::progress::Locked;
use crate::machine::{Enrolment, Goal, Question, closed};

/// How long past its deadline a call waits to hear from rank 0 who was late.
const LAST_WORD: Duration = Duration::from_millis(500);
/// How long an abort waits for every rank to learn its cause.
const WARNING: Duration = Duration::from_secs(5);

impl Endpoint {
    /// Waits until every rank has called this as often as this one.
    pub fn barrier(&self, wait: Wait<'_>) -> Result<()> {
        let passed = self.lock()?.machine.questions.barriers_passed;
        self.ask(Question::Barrier(passed), wait).context(|| "at a barrier")?;
        let count = &mut self.lock()?.machine.questions.barriers_passed;
        *count = (*count).max(passed + 1);
        Ok(())
    }

    /// Has rank 0 keep `value` under this rank and `key`.
    pub fn set_value(&self, key: &str, value: &[u8], wait: Wait<'_>) -> Result<()> {
        let set = self.ask(Question::Set(key.into(), value.into()), wait);
        set.map(drop).context(|| format!("setting {key:?}"))
    }

    /// Waits for the value that `setter` has set under `key`.
    pub fn get_value(&self, setter: Rank, key: &str, wait: Wait<'_>) -> Result<Vec<u8>> {
        let value = self.ask(Question::Get(setter, key.into()), wait);
        value.context(|| format!("getting {key:?} of rank {setter}"))
    }

    /// Waits until `size` ranks have called this with `key`, and gives them in the order of their places.
    pub fn muster(&self, key: i64, size: usize, place: usize, wait: Wait<'_>) -> Result<Vec<Rank>> {
        let ranks = self.ask(Question::Enrol(Enrolment { key, size, place }), wait)?;
        postcard::from_bytes(&ranks).map_err(|_| error!(Internal, "rank 0's list is malformed"))
    }

    /// The ranks that have not gone. Rank 0 watches all of them; without it, each must be asked.
    pub fn alive(&self, wait: Wait<'_>) -> Result<Vec<Rank>> {
        let gone: BTreeSet<Rank> = match self.ask(Question::WhoHasGone, wait) {
            Ok(gone) => postcard::from_bytes(&gone)
                .map_err(|_| error!(Internal, "rank 0's list is malformed"))?,
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                let mut state = self.lock()?;
                let calls =
                    (1..self.size()).map(|rank| state.machine.ask(rank, Question::WhoHasGone));
                let calls = calls.collect::<Result<_>>()?;
                await_all(&mut state, calls, wait).context(|| "asking who is alive")?;
                BTreeSet::new()
            }
            Err(error) => return Err(error),
        };
        let machine = &self.lock()?.machine;
        Ok((0..self.size()).filter(|&it| !gone.contains(&it) && !machine.has_lost(it)).collect())
    }

    /// Has every rank's present and future calls to others fail with `why`, unless another rank's
    /// abort came first.
    pub fn abort(&self, why: &str) {
        let (Ok(mut state), rank) = (self.lock(), self.rank()) else { return };
        let cause = error!(Aborted, "rank {rank} aborted the job: {why}").caused_by(rank);
        let calls = state.machine.warn_of_abort(&cause);
        // A rank that is stopped hears when it goes on.
        let _ = await_all(&mut state, calls, Wait::within(WARNING));
        state.machine.abort();
    }

    fn ask(&self, question: Question, wait: Wait<'_>) -> Result<Vec<u8>> {
        let mut state = self.lock()?;
        let call = state.machine.ask(0, question.clone())?;
        let waited = state.wait(Goal::Answer(call), wait);
        let waited = waited.or_else(|error| {
            state.machine.give_up(0, call, question);
            if error.kind() == ErrorKind::Cancelled {
                return Err(error);
            }
            let last = state.wait(Goal::Answer(call), Wait::within(LAST_WORD));
            last.map_err(|_| error.context("rank 0 has not answered").caused_by(0))
        });
        let answer = state.machine.questions.end(call);
        waited?;
        answer.unwrap_or_else(|| Err(closed())).map_err(|error| self.blame(error))
    }
}

/// Waits until each call has been answered or its rank has gone, and ends them all.
fn await_all(state: &mut Locked<'_>, calls: Vec<u64>, wait: Wait<'_>) -> Result<()> {
    let waited = calls.iter().try_for_each(|&call| state.wait(Goal::Answer(call), wait));
    calls.into_iter().for_each(|call| drop(state.machine.questions.end(call)));
    waited
}

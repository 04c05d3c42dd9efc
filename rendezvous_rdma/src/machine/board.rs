//! What rank 0 keeps for the whole job: who has reached the barrier, and the values that ranks have
//! set. Any other rank's board only knows of some who have gone.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Error, Rank, Result, ensure, error, list_ranks};

use super::circles::{Circles, Stall};
use super::musters::{Enrolment, Musters};
use super::peer::left;

/// The most bytes in a value, and in all of them. Each counts its key and `OVERHEAD` too.
pub const MAX_VALUE: usize = 64 << 10;
const MAX_TOTAL: usize = 256 << 20;
const OVERHEAD: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Holds how many barriers the caller has passed.
    Barrier(u64),
    Set(String, Vec<u8>),
    Get(Rank, String),
    Enrol(Enrolment),
    /// Which ranks it knows to have gone. Any rank answers this.
    WhoHasGone,
    /// Its own devices. Any rank answers this, without its board.
    Devices,
    /// The caller has begun to close, and will ask nothing more. There is no answer.
    Leaving,
    /// The caller has long been in this wait. Any rank answers, if it finds that part of a circle.
    Stalled(Stall),
}

/// A rank, and its own number for one of its calls.
pub type Caller = (Rank, u64);

pub struct Board {
    size: usize,
    passed: u64,
    entered: BTreeMap<Rank, BTreeSet<u64>>,
    values: HashMap<(Rank, String), Vec<u8>>,
    total: usize,
    /// By the rank that is to set each.
    awaited: HashMap<Rank, HashMap<String, BTreeSet<Caller>>>,
    musters: Musters,
    circles: Circles,
    gone: HashMap<Rank, Error>,
    /// No barrier can be passed once a rank has gone.
    first_gone: Option<Error>,
    /// For the caller to take.
    pub answers: Vec<(Caller, Result<Vec<u8>>)>,
}

impl Board {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            passed: 0,
            entered: BTreeMap::new(),
            values: HashMap::default(),
            total: 0,
            awaited: HashMap::default(),
            musters: Musters::default(),
            circles: Circles::default(),
            gone: HashMap::default(),
            first_gone: None,
            answers: Vec::new(),
        }
    }

    pub fn handle_question(&mut self, caller: Caller, question: Question) {
        let answer = match question {
            // It passed, but had stopped waiting before it heard so.
            Question::Barrier(number) if number < self.passed => Ok(Vec::new()),
            Question::Barrier(_) => return self.enter(caller),
            Question::Set(key, value) => self.set(caller.0, key, value).map(|()| Vec::new()),
            Question::WhoHasGone => {
                let gone: Vec<_> = self.gone.keys().collect();
                Ok(postcard::to_stdvec(&gone).expect("ranks serialise"))
            }
            Question::Devices => return,
            Question::Leaving => return self.handle_down(caller.0, &left(caller.0)),
            Question::Stalled(stall) => {
                let is_at_barrier = |rank| self.entered.contains_key(&rank);
                let told = self.circles.add(caller, stall, is_at_barrier);
                let answers = told.into_iter().map(|(caller, text)| (caller, Ok(text.into())));
                return self.answers.extend(answers);
            }
            Question::Enrol(it) => match &self.first_gone {
                Some(why) if it.size > self.size - self.gone.len() => Err(why.clone()),
                _ => match self.musters.enrol(caller, it, &mut self.answers) {
                    Ok(()) => return,
                    Err(error) => Err(error),
                },
            },
            Question::Get(setter, key) => {
                let name = (setter, key);
                match (self.values.get(&name), self.gone.get(&setter)) {
                    (Some(value), _) => Ok(value.clone()),
                    (None, Some(error)) => Err(error.clone()),
                    (None, None) => {
                        self.awaited
                            .entry(setter)
                            .or_default()
                            .entry(name.1)
                            .or_default()
                            .insert(caller);
                        return;
                    }
                }
            }
        };
        self.answers.push((caller, answer));
    }

    fn enter(&mut self, (rank, call): Caller) {
        self.entered.entry(rank).or_default().insert(call);
        if let Some(error) = self.first_gone.clone() {
            self.release(&Err(error));
        } else if self.entered.len() == self.size {
            self.passed += 1;
            self.release(&Ok(Vec::new()));
        }
    }

    fn release(&mut self, answer: &Result<Vec<u8>>) {
        for (rank, calls) in std::mem::take(&mut self.entered) {
            self.answers.extend(calls.into_iter().map(|call| ((rank, call), answer.clone())));
        }
    }

    fn set(&mut self, setter: Rank, key: String, value: Vec<u8>) -> Result<()> {
        let name = (setter, key);
        let cost = |value: &Vec<u8>| OVERHEAD + name.1.len() + value.len();
        let total = self.total - self.values.get(&name).map_or(0, cost) + cost(&value);
        ensure!(
            total <= MAX_TOTAL,
            ResourceExhausted,
            "the job's values have filled {}",
            show_bytes(MAX_TOTAL)
        );
        let waiting = self.awaited.get_mut(&setter).and_then(|keys| keys.remove(&name.1));
        self.answers
            .extend(waiting.into_iter().flatten().map(|caller| (caller, Ok(value.clone()))));
        self.values.insert(name, value);
        self.total = total;
        Ok(())
    }

    /// Takes a question back. Unless it has had its answer, it is told what it was waiting for.
    pub fn handle_giving_up(&mut self, caller: Caller, question: &Question) {
        let absent: Vec<_> = match question {
            Question::Barrier(_) => {
                let absent =
                    (0..self.size).filter(|rank| !self.entered.contains_key(rank)).collect();
                let Some(calls) = self.entered.get_mut(&caller.0) else { return };
                if !calls.remove(&caller.1) {
                    return;
                }
                if calls.is_empty() {
                    self.entered.remove(&caller.0);
                }
                absent
            }
            Question::Get(setter, key) => {
                let Some(keys) = self.awaited.get_mut(setter) else { return };
                if !keys.get_mut(key).is_some_and(|callers| callers.remove(&caller)) {
                    return;
                }
                if keys[key].is_empty() {
                    keys.remove(key);
                }
                vec![*setter]
            }
            Question::Enrol(it) => {
                let late = self.musters.withdraw(caller, it.key);
                return self.answers.extend(late.map(|error| (caller, Err(error))));
            }
            Question::Stalled(_) => return self.circles.remove(caller),
            Question::Set(..) | Question::WhoHasGone | Question::Devices | Question::Leaving => {
                return;
            }
        };
        let error = error!(DeadlineExceeded, "timed out waiting for {}", list_ranks(&absent));
        self.answers.push((caller, Err(absent.into_iter().fold(error, Error::caused_by))));
    }

    pub fn why_gone(&self, rank: Rank) -> Option<&Error> {
        self.gone.get(&rank)
    }

    /// What `rank` has set stays.
    pub fn handle_down(&mut self, rank: Rank, error: &Error) {
        self.gone.entry(rank).or_insert_with(|| error.clone());
        let first = self.first_gone.get_or_insert_with(|| error.clone()).clone();
        self.release(&Err(first));
        self.circles.remove_rank(rank);
        self.musters.disband(error, &mut self.answers);
        let waiting = self.awaited.remove(&rank).into_iter().flatten().flat_map(|it| it.1);
        self.answers.extend(waiting.map(|caller| (caller, Err(error.clone()))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_gave_up_too_late_passes_the_same_barrier_when_it_tries_again() {
        let mut board = Board::new(2);
        [(0, 0), (1, 0)].into_iter().for_each(|it| board.handle_question(it, Question::Barrier(0)));
        board.handle_giving_up((1, 0), &Question::Barrier(0));
        board.handle_question((0, 1), Question::Barrier(1));
        board.handle_question((1, 1), Question::Barrier(0));
        assert_eq!(board.answers, [(0, 0), (1, 0), (1, 1)].map(|caller| (caller, Ok(Vec::new()))));
    }

    #[test]
    fn a_full_board_refuses_new_keys_and_still_replaces_values() {
        let mut board = Board::new(1);
        let mut set = |key: usize| board.set(0, format!("{key:04}"), vec![0; MAX_VALUE]).is_ok();
        let count = (0..5000).take_while(|&key| set(key)).count();
        assert!(count == MAX_TOTAL / (MAX_VALUE + 4 + OVERHEAD) && set(0));
    }
}

//! Shares the machine among tests. One that loads it, or is upset by load, has it alone.
//!
//! A turn is a test's and not a job's. With an `RwLock`, a test's second job could queue behind a
//! writer that waits for its first.

use std::sync::{Condvar, Mutex};
use std::thread;

use crate::harness::eventually;

pub static MACHINE: Machine = Machine::new();

pub struct Machine {
    /// Those that have the machine, and then those that wait, in the order of their asking.
    turns: Mutex<Vec<Turn>>,
    changed: Condvar,
}

struct Turn {
    test: String,
    is_alone: bool,
    holds: usize,
}

/// A test has the machine until its last hold is dropped.
pub struct Hold<'a> {
    machine: &'a Machine,
    test: String,
}

impl Machine {
    const fn new() -> Self {
        Self { turns: Mutex::new(Vec::new()), changed: Condvar::new() }
    }

    /// Waits for the turn of `test`, which may have come already.
    pub fn hold(&self, test: &str, is_alone: bool) -> Hold<'_> {
        let mut turns = self.turns.lock().unwrap();
        match turns.iter_mut().find(|turn| turn.test == test) {
            None => turns.push(Turn { test: test.to_owned(), is_alone, holds: 1 }),
            Some(turn) if turn.is_alone || !is_alone => turn.holds += 1,
            Some(_) => {
                drop(turns);
                panic!(
                    "{test} shares the machine already; make its first job the one that is alone"
                );
            }
        }
        drop(self.changed.wait_while(turns, |turns| !has_come(turns, test)).unwrap());
        Hold { machine: self, test: test.to_owned() }
    }
}

fn has_come(turns: &[Turn], test: &str) -> bool {
    let place = turns.iter().position(|turn| turn.test == test).unwrap();
    place == 0 || turns[..=place].iter().all(|turn| !turn.is_alone)
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut turns = self.machine.turns.lock().unwrap();
        turns.iter_mut().find(|turn| turn.test == self.test).unwrap().holds -= 1;
        turns.retain(|turn| turn.holds > 0);
        self.machine.changed.notify_all();
    }
}

#[test]
fn a_test_starts_more_jobs_while_another_waits_to_be_alone() {
    static MACHINE: Machine = Machine::new();
    static ORDER: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let run = |test, is_alone| {
        thread::spawn(move || {
            let _hold = MACHINE.hold(test, is_alone);
            ORDER.lock().unwrap().push(test);
        })
    };
    let await_turns = |count| eventually(|| MACHINE.turns.lock().unwrap().len() == count);

    let first_job = MACHINE.hold("two jobs", false);
    let alone = run("alone", true);
    await_turns(2);
    let later = run("later", false);
    await_turns(3);
    let second_job = run("two jobs", false);
    eventually(|| second_job.is_finished());
    drop(first_job);
    eventually(|| alone.is_finished() && later.is_finished());
    assert_eq!(*ORDER.lock().unwrap(), ["two jobs", "alone", "later"]);
}

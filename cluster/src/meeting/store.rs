//! Passes the invitation through a key-value store that outlives the job.
//!
//! torchrun's store keeps its keys across restarts, and its agents do not agree on a restart count,
//! so a rank may find the invitation of a rank 0 that has died. Each rank therefore takes a ticket
//! from a counter, and reads the invitation only after rank 0 has acknowledged that ticket. Rank 0
//! acknowledges only after writing its own invitation, and only until its job has formed.

use tensorlane_base::Result;
use tensorlane_base::settings::Store;

use super::deadline::Deadline;

pub const INVITATION: &str = "tensorlane/invitation";
/// The number of tickets taken.
pub const TICKETS: &str = "tensorlane/drawn";
/// The last ticket that a rank 0 has acknowledged.
pub const ACKNOWLEDGED: &str = "tensorlane/vouched";

/// Rank 0's side of the protocol.
pub struct Publisher<'a> {
    store: Box<dyn Store + 'a>,
    tickets: i64,
    acknowledged: i64,
}

impl<'a> Publisher<'a> {
    pub fn new(store: Box<dyn Store + 'a>, text: &str) -> Result<Self> {
        store.set(INVITATION, text)?;
        let acknowledged = store.add(ACKNOWLEDGED, 0)?;
        Ok(Self { store, tickets: acknowledged, acknowledged })
    }

    /// Counts the tickets.
    pub fn poll_requests(&mut self) -> Result<()> {
        self.tickets = self.store.add(TICKETS, 0)?;
        Ok(())
    }

    /// Acknowledges the tickets that `poll_requests` counted. They must have been counted before
    /// the job formed, because a rank may then take a ticket for its next job at once.
    pub fn answer(&mut self) -> Result<()> {
        if self.tickets > self.acknowledged {
            self.acknowledged =
                self.store.add(ACKNOWLEDGED, self.tickets.saturating_sub(self.acknowledged))?;
        }
        Ok(())
    }
}

/// Waits for the invitation of a rank 0 that is joining now.
pub fn fetch(store: &dyn Store, deadline: Deadline<'_>) -> Result<String> {
    let ticket = store.add(TICKETS, 1)?;
    deadline.await_root("", || {
        (store.add(ACKNOWLEDGED, 0)? >= ticket).then(|| store.get(INVITATION)).transpose()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;
    use std::time::Duration;

    use tensorlane_base::{ErrorKind, Settings, Wait};

    use super::*;

    #[derive(Default)]
    struct Memory(Mutex<BTreeMap<String, String>>);

    impl Store for &Memory {
        fn add(&self, key: &str, amount: i64) -> Result<i64> {
            let mut all = self.0.lock().unwrap();
            let sum = all.get(key).map_or(0, |it| it.parse().unwrap()) + amount;
            all.insert(key.into(), sum.to_string());
            Ok(sum)
        }

        fn set(&self, key: &str, value: &str) -> Result<()> {
            self.0.lock().unwrap().insert(key.into(), value.into());
            Ok(())
        }

        fn get(&self, key: &str) -> Result<String> {
            Ok(self.0.lock().unwrap()[key].clone())
        }
    }

    #[test]
    fn a_rank_never_takes_the_invitation_of_an_earlier_round() {
        let store = &Memory::default();
        let within = |time| Deadline::new(&Settings::default(), Wait::within(time));
        for round in ["first", "second", "third"] {
            let stale = fetch(&store, within(Duration::ZERO)).unwrap_err();
            assert_eq!((stale.kind(), stale.rank()), (ErrorKind::DeadlineExceeded, Some(0)));
            std::thread::scope(|scope| {
                let rank = scope.spawn(|| fetch(&store, within(Duration::from_secs(240))));
                let mut publisher = Publisher::new(Box::new(store), round).unwrap();
                while !rank.is_finished() {
                    publisher.poll_requests().and_then(|()| publisher.answer()).unwrap();
                    std::thread::yield_now();
                }
                assert_eq!(rank.join().unwrap().unwrap(), round);
            });
        }
    }
}

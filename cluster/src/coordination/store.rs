//! The key-value store that rank 0 keeps. Each rank has keys of its own, which outlive it.

use std::collections::{BTreeSet, HashMap, VecDeque};

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Error, Rank, Result, ensure};

use super::rpc::{Caller, Replies, timed_out};

/// The most bytes in a value.
pub const MAX_VALUE: usize = 64 << 10;
/// The most bytes in all values. Each counts its key and `OVERHEAD` too.
const MAX_TOTAL: usize = 256 << 20;
const OVERHEAD: usize = 128;
/// The same for attached processes, which must not be able to fill the job's own store.
const MAX_OF_ATTACHED: usize = 64 << 20;
/// The values of so many attached processes outlive them.
const MOST_DEPARTED: usize = 1024;

pub struct Store {
    /// The job's size.
    size: usize,
    values: HashMap<Rank, HashMap<String, Vec<u8>>>,
    /// Of the job's own ranks, and of attached processes.
    totals: [usize; 2],
    /// The attached processes that have gone and left values, oldest first.
    departed: VecDeque<Rank>,
    /// The calls that wait for a value, by the rank that is to set it and then by key.
    waiting: HashMap<Rank, HashMap<String, BTreeSet<Caller>>>,
}

fn cost(key: &str, value: &[u8]) -> usize {
    OVERHEAD + key.len() + value.len()
}

impl Store {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            values: HashMap::new(),
            totals: [0; 2],
            departed: VecDeque::new(),
            waiting: HashMap::new(),
        }
    }

    pub fn set(
        &mut self,
        setter: Rank,
        key: String,
        value: Vec<u8>,
        replies: &mut Replies,
    ) -> Result<()> {
        let is_attached = setter >= self.size;
        let (limit, whose) = match is_attached {
            true => (MAX_OF_ATTACHED, "attached processes'"),
            false => (MAX_TOTAL, "job's"),
        };
        let old = self.find(setter, &key).map_or(0, |it| cost(&key, it));
        let total = &mut self.totals[usize::from(is_attached)];
        let new = *total - old + cost(&key, &value);
        ensure!(
            new <= limit,
            ResourceExhausted,
            "the {whose} values have filled {}",
            show_bytes(limit)
        );
        *total = new;
        let waiting = self.waiting.get_mut(&setter).and_then(|keys| keys.remove(&key));
        replies.extend(waiting.into_iter().flatten().map(|caller| (caller, Ok(value.clone()))));
        self.values.entry(setter).or_default().insert(key, value);
        Ok(())
    }

    fn find(&self, setter: Rank, key: &str) -> Option<&Vec<u8>> {
        self.values.get(&setter)?.get(key)
    }

    pub fn get(&self, setter: Rank, key: &str) -> Option<Vec<u8>> {
        self.find(setter, key).cloned()
    }

    /// Drops all of one rank's values.
    pub fn forget(&mut self, setter: Rank) {
        let values = self.values.remove(&setter).unwrap_or_default();
        let freed: usize = values.iter().map(|(key, value)| cost(key, value)).sum();
        self.totals[usize::from(setter >= self.size)] -= freed;
    }

    /// Has `caller` get its reply when the value is set.
    pub fn watch(&mut self, caller: Caller, setter: Rank, key: String) {
        self.waiting.entry(setter).or_default().entry(key).or_default().insert(caller);
    }

    pub fn cancel(&mut self, caller: Caller, setter: Rank, key: &str, replies: &mut Replies) {
        let Some(keys) = self.waiting.get_mut(&setter) else { return };
        let Some(callers) = keys.get_mut(key) else { return };
        if callers.remove(&caller) {
            replies.push((caller, Err(timed_out(vec![setter]))));
        }
        if callers.is_empty() {
            keys.remove(key);
        }
    }

    /// Fails the calls that wait for a rank that has gone.
    pub fn handle_down(&mut self, setter: Rank, error: &Error, replies: &mut Replies) {
        let keys = self.waiting.remove(&setter).unwrap_or_default();
        replies.extend(keys.into_values().flatten().map(|caller| (caller, Err(error.clone()))));
        // Calls of its own would otherwise be kept until they were answered.
        for keys in self.waiting.values_mut().filter(|_| setter >= self.size) {
            keys.values_mut().for_each(|callers| callers.retain(|it| it.0 != setter));
            keys.retain(|_, callers| !callers.is_empty());
        }
        if setter >= self.size
            && self.values.contains_key(&setter)
            && !self.departed.contains(&setter)
        {
            self.departed.push_back(setter);
        }
        if self.departed.len() > MOST_DEPARTED {
            self.departed.pop_front().into_iter().for_each(|oldest| self.forget(oldest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_store_refuses_new_keys_and_still_replaces_values() {
        let mut store = Store::new(1);
        let mut set = |key: usize| {
            store.set(0, format!("{key:04}"), vec![0; MAX_VALUE], &mut Vec::new()).is_ok()
        };
        let count = (0..5000).take_while(|&key| set(key)).count();
        assert!(count == MAX_TOTAL / (MAX_VALUE + 4 + OVERHEAD) && set(0));
    }
}

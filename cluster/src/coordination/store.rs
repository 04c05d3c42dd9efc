//! The key-value store that rank 0 keeps. Each rank has keys of its own, which outlive it.

use std::collections::{BTreeSet, HashMap};

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Error, Rank, Result, ensure};

use super::rpc::{Caller, Replies, timed_out};

/// The most bytes in a value.
pub const MAX_VALUE: usize = 64 << 10;
/// The most bytes in all values. Each counts its key and `OVERHEAD` too.
const MAX_TOTAL: usize = 256 << 20;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Store {
    values: HashMap<(Rank, String), Vec<u8>>,
    total: usize,
    /// The calls that wait for a value, by the rank that is to set it and then by key.
    waiting: HashMap<Rank, HashMap<String, BTreeSet<Caller>>>,
}

impl Store {
    pub fn set(
        &mut self,
        setter: Rank,
        key: String,
        value: Vec<u8>,
        replies: &mut Replies,
    ) -> Result<()> {
        let name = (setter, key);
        let cost = |value: &Vec<u8>| OVERHEAD + name.1.len() + value.len();
        let total = self.total - self.values.get(&name).map_or(0, cost) + cost(&value);
        ensure!(
            total <= MAX_TOTAL,
            ResourceExhausted,
            "the job's values have filled {}",
            show_bytes(MAX_TOTAL)
        );
        let waiting = self.waiting.get_mut(&setter).and_then(|keys| keys.remove(&name.1));
        replies.extend(waiting.into_iter().flatten().map(|caller| (caller, Ok(value.clone()))));
        self.values.insert(name, value);
        self.total = total;
        Ok(())
    }

    pub fn get(&self, setter: Rank, key: &str) -> Option<Vec<u8>> {
        self.values.get(&(setter, key.into())).cloned()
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
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_store_refuses_new_keys_and_still_replaces_values() {
        let mut store = Store::default();
        let mut set = |key: usize| {
            store.set(0, format!("{key:04}"), vec![0; MAX_VALUE], &mut Vec::new()).is_ok()
        };
        let count = (0..5000).take_while(|&key| set(key)).count();
        assert!(count == MAX_TOTAL / (MAX_VALUE + 4 + OVERHEAD) && set(0));
    }
}

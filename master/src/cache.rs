//! A least-recently-used cache, for plans and other things that are costly to rebuild.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

/// Holds at most `MOST` values, and evicts the least recently used.
pub struct Cache<K, V, const MOST: usize> {
    /// Each value, with the logical time of its last use.
    all: HashMap<K, (Arc<V>, u64)>,
    time: u64,
}

impl<K, V, const MOST: usize> Default for Cache<K, V, MOST> {
    fn default() -> Self {
        Self { all: HashMap::default(), time: 0 }
    }
}

impl<K: Eq + Hash, V, const MOST: usize> Cache<K, V, MOST> {
    /// The value under `key`, which now counts as the most recently used.
    pub fn get(&mut self, key: &K) -> Option<Arc<V>> {
        let (value, used) = self.all.get_mut(key)?;
        self.time += 1;
        *used = self.time;
        Some(value.clone())
    }

    /// Adds or replaces a value, evicting the least recently used if the cache is full.
    pub fn insert(&mut self, key: K, value: Arc<V>) {
        if self.all.len() >= MOST && !self.all.contains_key(&key) {
            let oldest = self.all.values().map(|it| it.1).min();
            self.all.retain(|_, it| Some(it.1) != oldest);
        }
        self.time += 1;
        self.all.insert(key, (value, self.time));
    }
}

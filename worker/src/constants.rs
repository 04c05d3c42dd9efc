//! Deduplicates large constants among a worker's programs.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tensorlane_tensor::{Tensor, raw};

/// Constants of at least this many bytes are deduplicated.
const SHARED_BYTES: usize = 4096;

/// The large constants that some program still holds, by a hash of their bytes.
#[derive(Default)]
pub struct Constants(Mutex<HashMap<u64, Weak<Tensor>>>);

impl Constants {
    /// Returns an equal constant that a program already holds, or else `value`.
    pub fn share(&self, value: Tensor) -> Arc<Tensor> {
        if raw::buffer(&value).len() < SHARED_BYTES {
            return Arc::new(value);
        }
        let mut all = self.0.lock();
        let hash = all.hasher().hash_one(&**raw::buffer(&value));
        if let Some(known) = all.get(&hash).and_then(Weak::upgrade).filter(|known| **known == value)
        {
            return known;
        }
        if all.len() == all.capacity() {
            all.retain(|_, it| it.strong_count() > 0);
        }
        let value = Arc::new(value);
        all.insert(hash, Arc::downgrade(&value));
        value
    }
}

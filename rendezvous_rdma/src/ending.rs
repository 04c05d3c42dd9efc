//! The news that a request has ended, for those who do not wait for it alone.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;

use parking_lot::Mutex;

/// A user's code, to run with no lock held once a request has ended.
pub type Callback = Box<dyn FnOnce() + Send>;

/// How many have ended in this process, and how many of those have failed.
static ENDED: AtomicU64 = AtomicU64::new(0);
static FAILED: AtomicU64 = AtomicU64::new(0);

/// It can be read with no lock.
#[derive(Default)]
pub struct Ending {
    /// Its place in the order in which requests have ended, from 1.
    order: AtomicU64,
    has_failed: AtomicBool,
    listeners: Mutex<Listeners>,
}

#[derive(Default)]
pub struct Listeners {
    pub wakers: Vec<Waker>,
    pub callbacks: Vec<Callback>,
}

impl Ending {
    /// It changes after any of them has failed.
    pub fn failures() -> u64 {
        FAILED.load(Acquire)
    }

    /// Gives those who must now be told.
    #[must_use]
    pub fn end(&self, has_failed: bool) -> Listeners {
        let mut listeners = self.listeners.lock();
        self.has_failed.store(has_failed, Relaxed);
        self.order.store(ENDED.fetch_add(1, Relaxed) + 1, Release);
        if has_failed {
            FAILED.fetch_add(1, Release);
        }
        std::mem::take(&mut listeners)
    }

    /// `None` until it has ended. One that ends later has a larger number.
    pub fn order(&self) -> Option<u64> {
        Some(self.order.load(Acquire)).filter(|&order| order != 0)
    }

    pub fn has_failed(&self) -> bool {
        self.order().is_some() && self.has_failed.load(Relaxed)
    }

    /// Lets `change` add or remove listeners, unless it has ended. Says whether it did.
    pub fn listen(&self, change: impl FnOnce(&mut Listeners)) -> bool {
        let mut listeners = self.listeners.lock();
        self.order().is_none().then(|| change(&mut listeners)).is_some()
    }
}

//! Allocating for a program that sends faster than its receivers take.

use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Result, Wait};
use tensorlane_tensor::{Allocator, BufferMut};

use super::Endpoint;

/// How long receivers may take nothing before a full arena is an error, unless the peer timeout is less.
const PATIENCE: Duration = Duration::from_secs(30);

/// Registered memory. While the arena is full of what the user has sent, it waits for the receivers.
pub struct Backpressure<'a> {
    endpoint: &'a Endpoint,
    wait: Wait<'a>,
}

impl Endpoint {
    /// An allocator that waits for receivers for as long as `wait` allows, and they keep taking.
    #[inline]
    pub fn with_backpressure<'a>(&'a self, wait: Wait<'a>) -> Backpressure<'a> {
        Backpressure { endpoint: self, wait }
    }
}

impl Allocator for Backpressure<'_> {
    #[inline]
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.endpoint.0.arena.allocate(len).or_else(|error| self.await_room(len, error))
    }
}

impl Backpressure<'_> {
    #[cold]
    fn await_room(&self, len: usize, error: Error) -> Result<BufferMut> {
        let endpoint = self.endpoint;
        if error.kind() != ErrorKind::ResourceExhausted || len > endpoint.memory_usage().limit {
            return Err(error);
        }
        let patience = PATIENCE.min(endpoint.settings().peer_timeout);
        let mut wait = self.wait.at_most(patience);
        loop {
            // It is taken first, so that a release during the attempt is not missed.
            let release = endpoint.lock()?.machine.next_release();
            let error = match endpoint.allocate(len) {
                Ok(buffer) => return Ok(buffer),
                Err(error) => error,
            };
            let Some(release) = release else { return Err(error) };
            if let Err(ended) = wait.check() {
                return Err(match ended.kind() {
                    ErrorKind::DeadlineExceeded => {
                        error.context(format_args!("the wait for receivers to free memory {ended}"))
                    }
                    _ => ended,
                });
            }
            // Memory that has come free otherwise, as by a child's exit, is found by the last attempt.
            if endpoint.lock()?.wait(release, wait).is_ok() {
                wait = self.wait.at_most(patience);
            }
        }
    }
}

//! A queue of events behind a descriptor, which is readable while the queue holds any. Completion
//! channels, asynchronous events and connection management each have one.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use rustix::net::{RecvFlags, SendFlags};

use crate::profile::explain;
use crate::refusal::{Outcome, Refusal};

// A program may cancel a thread that waits here, which unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
}

/// Each event belongs to an object, which cannot be destroyed until the program has acknowledged
/// it. An object is named by any number that is its own.
pub struct Channel<T> {
    /// A socket, unlike an eventfd, can be waited on without being emptied, and emptied without
    /// waiting, whatever the program has made of `O_NONBLOCK`.
    reader: UnixStream,
    writer: UnixStream,
    queue: Mutex<Queue<T>>,
    acknowledged: Condvar,
}

struct Queue<T> {
    events: VecDeque<(usize, T)>,
    unacknowledged: HashMap<usize, u64>,
}

impl<T> Channel<T> {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        let queue = Queue { events: VecDeque::new(), unacknowledged: HashMap::default() };
        Ok(Self { reader, writer, queue: Mutex::new(queue), acknowledged: Condvar::new() })
    }

    pub fn fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    fn lock(&self) -> MutexGuard<'_, Queue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, object: usize, event: T) {
        let mut queue = self.lock();
        queue.events.push_back((object, event));
        // Each event gives an edge. If the socket is full, it is readable.
        let _ = rustix::net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn settle(&self, queue: &Queue<T>) {
        let mut bytes = [0; 512];
        while queue.events.is_empty()
            && let Ok((_, 512..)) = rustix::net::recv(&self.reader, &mut bytes, RecvFlags::DONTWAIT)
        {
        }
    }

    /// The next event and its object. It waits as a read of the descriptor would.
    pub fn take(&self) -> Outcome<(usize, T)> {
        loop {
            let mut queue = self.lock();
            let next = queue.events.pop_front();
            self.settle(&queue);
            if let Some((object, event)) = next {
                *queue.unacknowledged.entry(object).or_default() += 1;
                return Ok((object, event));
            }
            drop(queue);
            let mut byte = 0u8;
            // SAFETY: the descriptor is open, and the buffer holds one byte.
            match unsafe { recv(self.fd(), (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
                1 => {}
                0 => return Err(Refusal::quiet(libc::EIO)),
                _ => return Err(Refusal::last()),
            }
        }
    }

    pub fn has_events(&self, object: usize) -> bool {
        self.lock().events.iter().any(|(owner, _)| *owner == object)
    }

    pub fn acknowledge(&self, object: usize, count: u64) {
        let mut queue = self.lock();
        if let Some(left) = queue.unacknowledged.get_mut(&object) {
            *left = left.saturating_sub(count);
            if *left == 0 {
                queue.unacknowledged.remove(&object);
                self.acknowledged.notify_all();
            }
        }
    }

    /// Removes an object's events that the program has not taken.
    pub fn withdraw(&self, object: usize) -> Vec<T> {
        let mut queue = self.lock();
        let all = std::mem::take(&mut queue.events);
        let (own, others): (VecDeque<_>, _) = all.into_iter().partition(|it| it.0 == object);
        queue.events = others;
        self.settle(&queue);
        own.into_iter().map(|(_, event)| event).collect()
    }

    /// Withdraws an object's events, and waits until those that were taken are acknowledged.
    pub fn forget(&self, call: &str, object: usize) {
        self.withdraw(object);
        let queue = self.lock();
        if let Some(count) = queue.unacknowledged.get(&object) {
            explain(format_args!("{call} waits until {count} events have been acknowledged"));
        }
        drop(self.acknowledged.wait_while(queue, |it| it.unacknowledged.contains_key(&object)));
    }
}

//! Forwards the ranks' output line by line, prefixing each line with its rank.

use std::io::{self, Read, Write};
use std::process::{ChildStderr, ChildStdout};
use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};

use mio::unix::pipe::Receiver;
use mio::{Events, Interest, Poll, Token, Waker};
use tensorlane_base::Rank;

/// A longer line is split.
const MAX_LINE: usize = 1 << 20;
/// Enough reads to drain a pipe after the ranks have exited. Any more data would come from a
/// process that escaped the job.
const READS_AT_END: usize = 32;
const WAKE: Token = Token(usize::MAX);

/// Forwards output on its own thread, so that a slow reader of our output cannot delay ending the
/// job.
pub struct Labeller {
    /// The thread finishes once this has dropped.
    streams: mpsc::Sender<Stream>,
    waker: Waker,
    thread: JoinHandle<()>,
}

struct Stream {
    pipe: Receiver,
    label: String,
    is_stderr: bool,
    unfinished: Vec<u8>,
}

impl Labeller {
    pub fn start() -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKE)?;
        let (streams, added) = mpsc::channel();
        Ok(Self { streams, waker, thread: thread::Builder::new().spawn(|| run(poll, added))? })
    }

    /// Takes the pipes of a process with this rank.
    pub fn add(&self, rank: Rank, stdout: ChildStdout, stderr: ChildStderr) -> io::Result<()> {
        for (pipe, is_stderr) in [(Receiver::from(stdout), false), (stderr.into(), true)] {
            pipe.set_nonblocking(true)?;
            let stream =
                Stream { pipe, label: format!("[{rank}] "), is_stderr, unfinished: Vec::new() };
            self.streams.send(stream).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        self.waker.wake()
    }

    /// Forwards the remaining output, and joins the thread.
    pub fn finish(self) {
        drop(self.streams);
        if self.waker.wake().is_ok() {
            let _ = self.thread.join();
        }
    }
}

fn run(mut poll: Poll, added: mpsc::Receiver<Stream>) {
    let mut events = Events::with_capacity(64);
    let mut streams = Vec::new();
    loop {
        match added.try_recv() {
            Ok(mut stream) => {
                let token = Token(streams.len());
                let is_watched =
                    poll.registry().register(&mut stream.pipe, token, Interest::READABLE);
                streams.push(is_watched.ok().map(|()| stream));
                continue;
            }
            Err(TryRecvError::Disconnected) => break,
            Err(TryRecvError::Empty) => {}
        }
        // A valid epoll can fail only with `EINTR`.
        let _ = poll.poll(&mut events, None);
        for event in &events {
            let Some(slot @ Some(_)) = streams.get_mut(event.token().0) else { continue };
            // Read once per event, so that no rank starves another. Re-registering raises a new
            // event if more data is waiting.
            slot.take_if(|stream| match stream.copy() {
                Ok(()) => poll
                    .registry()
                    .reregister(&mut stream.pipe, event.token(), Interest::READABLE)
                    .is_err(),
                Err(error) => error.kind() != io::ErrorKind::WouldBlock,
            });
        }
    }
    for mut stream in streams.into_iter().flatten() {
        let _ = (0..READS_AT_END).try_for_each(|_| stream.copy());
    }
}

impl Stream {
    /// Forwards one read. Fails at end of file, or if our own output is closed. The caller then
    /// drops the pipe, so the rank sees that too.
    fn copy(&mut self) -> io::Result<()> {
        let mut chunk = [0; 1 << 16];
        match self.pipe.read(&mut chunk)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => self.unfinished.extend(&chunk[..len]),
        }
        let mut lines = Vec::new();
        let mut rest = &self.unfinished[..];
        while let Some(line) = line_end(rest).and_then(|end| rest.split_off(..=end)) {
            lines.extend(self.label.as_bytes().iter().chain(line));
        }
        self.unfinished = rest.to_vec();
        self.write(&lines)?;
        if self.unfinished.len() > MAX_LINE { self.break_line() } else { Ok(()) }
    }

    fn break_line(&mut self) -> io::Result<()> {
        let rest = std::mem::take(&mut self.unfinished);
        if rest.is_empty() {
            Ok(())
        } else {
            self.write(&[self.label.as_bytes(), &rest, b"\n"].concat())
        }
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if self.is_stderr {
            io::stderr().write_all(bytes)
        } else {
            io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.break_line();
    }
}

/// A lone carriage return ends a line too, or progress bars would never show.
fn line_end(bytes: &[u8]) -> Option<usize> {
    (0..bytes.len()).find(|&at| matches!(bytes[at..], [b'\n', ..] | [b'\r', ..=9 | 11.., ..]))
}

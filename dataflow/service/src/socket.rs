//! Adapts a non-blocking socket to h2's async traits. It registers no waker, and instead records
//! the epoll events that h2 is waiting for.

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::net::sockopt;
use tensorlane_os::Private;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The most bytes to read per event, so that replies are still sent during a large upload.
const READ_BUDGET: usize = 4 << 20;
/// TCP keepalive drops a client whose host is unreachable after about a minute.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// Set when h2 has more to do.
#[derive(Default)]
pub struct Woken(AtomicBool);

impl Woken {
    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[derive(Clone)]
pub struct Socket(Arc<Shared>);

/// The atomics are only accessed under the connection's lock.
struct Shared {
    stream: Private<TcpStream>,
    may_read: AtomicUsize,
    awaited: AtomicU32,
}

impl Socket {
    pub fn new(stream: Private<TcpStream>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&*stream, true)?;
        sockopt::set_tcp_keepidle(&*stream, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&*stream, KEEPALIVE_INTERVAL)?;
        Ok(Self(Arc::new(Shared { stream, may_read: 0.into(), awaited: 0.into() })))
    }

    /// Grants a new read budget. Without one, a read returns `Pending` with no system call, so the
    /// socket must be polled level-triggered.
    pub fn allow_reads(&self) {
        self.0.may_read.store(READ_BUDGET, Relaxed);
    }

    /// The events that reads and writes have blocked on since the last call.
    pub fn take_awaited(&self) -> EventFlags {
        EventFlags::from_bits_retain(self.0.awaited.swap(0, Relaxed))
    }

    fn or_await<T>(&self, event: EventFlags, result: io::Result<T>) -> Poll<io::Result<T>> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        if result.as_ref().is_err_and(|error| matches!(error.kind(), WouldBlock | Interrupted)) {
            self.0.awaited.fetch_or(event.bits(), Relaxed);
            return Poll::Pending;
        }
        Poll::Ready(result)
    }

    fn read(&self, buffer: &mut ReadBuf<'_>) -> io::Result<()> {
        let allowed = self.0.may_read.swap(0, Relaxed);
        if allowed == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        // The buffer must be zeroed before the read, so use only as much of a large one as there is
        // data for.
        let mut room = buffer.remaining();
        if room > 16 << 10 {
            room = room.min(rustix::io::ioctl_fionread(self)? as usize + 1);
        }
        let len = (&*self.0.stream).read(buffer.initialize_unfilled_to(room))?;
        buffer.advance(len);
        if len == room {
            self.0.may_read.store(allowed.saturating_sub(len), Relaxed);
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.stream.as_fd()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.or_await(EventFlags::IN, self.read(buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let sent = rustix::net::send(&*self, bytes, rustix::net::SendFlags::NOSIGNAL);
        self.or_await(EventFlags::OUT, sent.map_err(io::Error::from))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Unlike writev, this can be told to raise no SIGPIPE.
        let flags = rustix::net::SendFlags::NOSIGNAL;
        let sent = rustix::net::sendmsg(&*self, parts, &mut Default::default(), flags);
        self.or_await(EventFlags::OUT, sent.map_err(io::Error::from))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

//! One non-blocking socket, and its readiness as epoll last reported it.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut, Read};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::event::Event;
use mio::net::TcpStream;
use rustix::net::sockopt;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_os::Private;
use tensorlane_tensor::SharedBytes;

pub struct Stream {
    socket: Private<TcpStream>,
    readable: bool,
    writable: bool,
    /// The socket is closing or has failed. No further edge will come, so every read must be tried.
    ending: bool,
    /// Bytes have been written since the send queue was last seen to be empty.
    may_be_unacknowledged: bool,
    /// How long the kernel has been retransmitting with no acknowledgement.
    unacknowledged_for: Duration,
}

impl Stream {
    pub fn new(socket: Private<TcpStream>) -> Self {
        let stream = Self {
            socket,
            readable: true,
            writable: true,
            ending: false,
            may_be_unacknowledged: false,
            unacknowledged_for: Duration::ZERO,
        };
        if stream.addresses().is_ok_and(|(local, remote)| is_loopback(local.ip(), remote.ip())) {
            // Loopback has no link to share, so pacing, as BBR does it, only delays the sender.
            // Reno does not pace, and every kernel has it. If the system forbids the change, its
            // own choice still works.
            let _ = sockopt::set_tcp_congestion(&*stream.socket, "reno");
        }
        stream
    }

    /// The local and the remote address.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.socket.local_addr()?, self.socket.peer_addr()?))
    }

    #[inline]
    pub fn handle_event(&mut self, event: &Event) {
        self.ending |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.ending;
        self.writable |= event.is_writable() || self.ending;
    }

    /// Marks the socket readable without waiting for epoll.
    #[inline]
    pub fn expect_bytes(&mut self) {
        self.readable = true;
    }

    /// Has reads find the stream's end after what has arrived. The kernel acknowledges no more, so
    /// the peer cannot count anything else as delivered.
    pub fn end(&mut self) {
        // It fails only if the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.ending = true;
        self.readable = true;
    }

    #[inline]
    pub fn is_readable(&self) -> bool {
        self.readable
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Reads what there is into `parts`, which are not all empty. The stream's end is an error.
    #[inline]
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let room: usize = parts.iter().map(|part| part.len()).sum();
        let read = match parts {
            [only] => self.socket.read(only),
            _ => self.socket.read_vectored(parts),
        };
        ensure!(!matches!(read, Ok(0)), Unavailable, "it has closed the connection");
        let len = none_if_blocked(read)?.unwrap_or(0);
        // A short read has emptied the socket, and whatever comes next brings an edge.
        self.readable = len == room || self.ending;
        Ok(len)
    }

    /// Writes as much of `parts` as there is room for.
    #[inline]
    pub fn write(&mut self, parts: &[SharedBytes<'_>]) -> Result<usize> {
        let fd = self.socket.as_raw_fd();
        let written = match parts {
            // SAFETY: the kernel only reads the bytes, and only during the call.
            [only] => unsafe {
                libc::send(fd, only.as_ptr().cast().as_ptr(), only.len(), libc::MSG_NOSIGNAL)
            },
            _ => {
                let vector = |part: &SharedBytes<'_>| libc::iovec {
                    iov_base: part.as_ptr().cast().as_ptr(),
                    iov_len: part.len(),
                };
                let mut vectors: SmallVec<[_; 4]> = parts.iter().map(vector).collect();
                // SAFETY: the kernel only reads the vectors and their bytes, during the call. Zeros
                // are a header with no address and no control data.
                unsafe {
                    let mut header: libc::msghdr = std::mem::zeroed();
                    header.msg_iov = vectors.as_mut_ptr();
                    header.msg_iovlen = vectors.len() as _;
                    libc::sendmsg(fd, &header, libc::MSG_NOSIGNAL)
                }
            }
        };
        let written = usize::try_from(written).map_err(|_| io::Error::last_os_error());
        let written = none_if_blocked(written)?;
        self.writable = written.is_some();
        self.may_be_unacknowledged = true;
        Ok(written.unwrap_or(0))
    }

    /// Whether the peer's kernel has acknowledged all that was written.
    pub fn has_delivered(&self) -> bool {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
        queued == 0
    }

    /// Says for how long the kernel has been retransmitting with no acknowledgement, given that
    /// `tick` has passed since the last call.
    ///
    /// `TCP_USER_TIMEOUT` would also end a connection whose window stays shut, as when a scheduler
    /// suspends the whole job.
    pub fn handle_tick(&mut self, tick: Duration) -> Duration {
        self.may_be_unacknowledged = self.may_be_unacknowledged && !self.has_delivered();
        let is_stuck = self.may_be_unacknowledged && is_retransmitting(&self.socket, tick);
        self.unacknowledged_for =
            if is_stuck { self.unacknowledged_for + tick } else { Duration::ZERO };
        self.unacknowledged_for
    }
}

/// Whether the kernel is repeating itself, and has had no acknowledgement for `quiet`.
pub fn is_retransmitting(socket: &TcpStream, quiet: Duration) -> bool {
    let mut len = size_of::<libc::tcp_info>() as _;
    // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let to = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, to, &raw mut len);
        info
    };
    let is_repeating = info.tcpi_retransmits > 0 || info.tcpi_probes > 0;
    is_repeating && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= quiet
}

/// Whether a connection between these addresses is sure to stay on the loopback interface.
pub fn is_loopback(local: IpAddr, remote: IpAddr) -> bool {
    local == remote || remote.to_canonical().is_loopback()
}

/// `None` if the call would have had to wait.
#[inline]
pub fn none_if_blocked<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some).map_err(broken),
    }
}

/// The error for a failed call on a socket. A limit of this process is no fault of the peer's.
#[cold]
pub fn broken(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::QuotaExceeded => cause.into(),
        _ => error!(Unavailable, "{cause}"),
    }
}

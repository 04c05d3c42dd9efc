//! The options of a link's socket, and what the kernel knows of it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::net::TcpStream;
use rustix::net::sockopt;

/// How long a connection is idle before the kernel probes it. Heartbeats keep a link from ever
/// being. The probes keep a lifeline known to stateful firewalls, and find a connection whose other
/// end was reset during an outage.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(15);

pub fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_IDLE)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Has closing the socket send a reset. The peer would take a FIN for this rank's death.
pub fn reset_on_close(stream: &TcpStream) {
    // This option cannot fail on an open socket.
    let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

/// Whether the other host has acknowledged every byte that was written.
pub fn is_acknowledged(stream: &TcpStream) -> bool {
    let mut queued: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int`, to `queued`.
    let status = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    status == 0 && queued == 0
}

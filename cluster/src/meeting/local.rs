//! Abstract Unix sockets, by which the processes of one user on one host find each other. They
//! leave nothing behind.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use mio::net::{UnixListener, UnixStream};
use rustix::process::geteuid;
use sha2::{Digest, Sha256};
use tensorlane_base::{Context, Result};
use tensorlane_os::Private;

use super::deadline::Deadline;
use super::invitation::MAX_LEN;

/// An abstract name has at most 107 bytes, so `what` is hashed.
fn address(what: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tensorlane-{:x}", Sha256::digest(what)))
}

pub fn listen(what: &str) -> io::Result<Private<UnixListener>> {
    Private::open(|| UnixListener::bind_addr(&address(what)?))
}

/// Connects to `what`. Returns `None` if nobody listens or the backlog is full.
fn call(what: &str) -> io::Result<Option<Private<UnixStream>>> {
    use io::ErrorKind::{ConnectionRefused, WouldBlock};
    match Private::open(|| UnixStream::connect_addr(&address(what)?)) {
        Err(cause) if matches!(cause.kind(), ConnectionRefused | WouldBlock) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The peer's pid, if the peer is this user. It is 0 for a process in another pid namespace.
fn own_process(stream: &UnixStream) -> Option<u32> {
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials);
    peer.ok().filter(|it| it.uid() == geteuid().as_raw()).map(|it| it.pid() as u32)
}

/// The pid of the process that listens at `what`, if it is this user's.
pub fn holder(what: &str) -> io::Result<Option<u32>> {
    Ok(call(what)?.and_then(|it| own_process(&it)))
}

/// The socket on which rank 0 serves the invitation to the ranks on its host.
pub struct Server {
    listener: Private<UnixListener>,
    text: String,
}

impl Server {
    pub fn open(job: &str, text: String) -> Result<Self> {
        let listener = listen(job).context(|| "rank 0 cannot listen for its host's ranks")?;
        Ok(Self { listener, text })
    }

    /// Sends the invitation on each pending connection from this user.
    pub fn answer(&self) -> Result<()> {
        loop {
            match Private::open(|| Ok(self.listener.accept()?.0)) {
                // The text fits in a new socket's buffer, so this fails only if the peer has gone.
                Ok(mut caller) if own_process(&caller).is_some() => {
                    let _ = caller.write_all(self.text.as_bytes());
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause).context(|| "rank 0 cannot accept a connection"),
            }
        }
    }
}

/// Waits for the invitation from rank 0 of `job`.
pub fn fetch(job: &str, deadline: Deadline<'_>) -> Result<String> {
    let mut server = None;
    let mut text = Vec::new();
    deadline.await_root("", || {
        if server.is_none() {
            server = call(job)?.filter(|it| own_process(it).is_some());
        }
        let Some(stream) = &server else { return Ok(None) };
        match Read::take(&**stream, MAX_LEN).read_to_end(&mut text) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Ok(_) if !text.is_empty() => return Ok(Some(String::from_utf8_lossy(&text).into())),
            _ => server = None,
        }
        Ok(None)
    })
}

//! The datagrams between ranks and `tensorlane launch`, on an abstract Unix socket.
//!
//! A rank that loses a peer may exit before that peer does, so the order of exits can blame the
//! wrong rank. Ranks therefore report which peer they lost. Only the launcher notices a rank that
//! exits before joining, so joining ranks poll it for exits. So do ranks that wait for a replacement.
//!
//! No secret is needed. The launcher binds the name before any rank starts, and an outsider could
//! only change which failure is reported.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Report};

#[derive(Serialize, Deserialize)]
enum Datagram {
    Lost(Rank, Report),
    WhoHasExited,
    IsFinished(Rank),
}

/// The ranks whose exits matter to one that is still joining.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Exits {
    /// The first to exit, with any status.
    pub first: Option<Rank>,
    /// Whether rank 0 has exited.
    pub root: bool,
    /// Whether any rank has been started again.
    pub has_restarted: bool,
}

fn new_name() -> io::Result<String> {
    Ok(format!("tensorlane-launcher-{:016x}", getrandom::u64()?))
}

fn send(socket: &UnixDatagram, to: &SocketAddr, message: &impl Serialize) -> io::Result<usize> {
    socket.send_to_addr(&postcard::to_stdvec(message).map_err(io::Error::other)?, to)
}

/// Tells the launcher at `name` that `rank` has lost the rank that `error` names. Best effort.
pub fn blame(name: &str, rank: Rank, error: &Error) {
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        send(&socket, &SocketAddr::from_abstract_name(name)?, &Datagram::Lost(rank, error.into()))
    });
}

pub(crate) fn ask_for_exits(name: &str) -> io::Result<Exits> {
    ask(name, &Datagram::WhoHasExited)
}

/// Whether the launcher at `name` says that `rank` has exited and will not be started again.
pub fn is_finished(name: &str, rank: Rank) -> bool {
    ask(name, &Datagram::IsFinished(rank)).unwrap_or(false)
}

/// Asks the launcher at `name`, and waits briefly for its answer.
fn ask<T: DeserializeOwned>(name: &str, question: &Datagram) -> io::Result<T> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(new_name()?)?)?;
    let timeout = Some(Duration::from_millis(20));
    let mut answer = [0; 32];
    socket.set_read_timeout(timeout).and(socket.set_write_timeout(timeout))?;
    socket.connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    send(&socket, &socket.peer_addr()?, question)?;
    let len = socket.recv(&mut answer)?;
    postcard::from_bytes(&answer[..len]).map_err(io::Error::other)
}

/// The launcher's end of the socket.
pub struct LauncherSocket {
    socket: UnixDatagram,
    name: String,
}

impl LauncherSocket {
    /// Listens under a new name.
    pub fn open() -> io::Result<Self> {
        let name = new_name()?;
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, name })
    }

    /// The abstract socket name, to pass to the ranks.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The socket, for polling.
    pub fn socket(&self) -> &UnixDatagram {
        &self.socket
    }

    /// Answers pending queries with `exits` and `is_finished`. Returns the next report of a lost peer, as the
    /// reporting rank and its error.
    pub fn serve(&self, exits: Exits, is_finished: impl Fn(Rank) -> bool) -> Option<(Rank, Error)> {
        let mut note = [0; Report::MAX_MESSAGE + 64];
        loop {
            let (len, from) = self.socket.recv_from(&mut note).ok()?;
            match postcard::from_bytes(&note[..len]) {
                Ok(Datagram::Lost(rank, report)) => return Some((rank, report.into())),
                // A rank that misses the answer asks again.
                Ok(Datagram::WhoHasExited) => drop(send(&self.socket, &from, &exits)),
                Ok(Datagram::IsFinished(rank)) => {
                    drop(send(&self.socket, &from, &is_finished(rank)))
                }
                Err(_) => {}
            }
        }
    }
}

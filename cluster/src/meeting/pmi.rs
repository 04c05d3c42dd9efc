//! A client for PMI-1, which MPICH's mpiexec serves. The protocol is lines of `key=value` words on
//! a socket, as described in Flux's RFC 13.
//!
//! A rank has one connection, which an MPI library may use before or after us. We only borrow it,
//! and leave `finalize`, which ends it, to the [`finalizer`].
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::io::fcntl_getfd;
use tensorlane_base::settings::PmiServer;
use tensorlane_base::{Context, Result, ensure, error};

use super::finalizer;
use super::job_size::JobSize;

const KEY: &str = "tensorlane";
/// Longer than any reply to the commands used here.
const MAX_LINE: u64 = 4096;

/// The connection that queried the job's size, kept until it is used to join.
static OPEN: Mutex<Option<Client>> = Mutex::new(None);
static JOB_SIZE: OnceLock<JobSize> = OnceLock::new();

struct Client {
    socket: BufReader<File>,
    /// The job's size, which only a connection through `PMI_PORT` is told.
    size: Option<usize>,
}

impl Client {
    fn open(server: &PmiServer) -> Result<Self> {
        if let Some(client) = OPEN.lock().unwrap_or_else(PoisonError::into_inner).take() {
            return Ok(client);
        }
        let socket = match server {
            &PmiServer::Descriptor(descriptor) => inherited(descriptor)?,
            PmiServer::Port { address, .. } => {
                connection_to(address).context(|| format!("PMI_PORT={address}"))?
            }
        };
        let mut client = Self { socket: BufReader::new(socket.into()), size: None };
        client.init(server).map_err(|error| {
            let rule = "only the first program that a rank runs can join, before MPI_Finalize";
            error!(Unavailable, "{error}; {rule}")
        })?;
        Ok(client)
    }

    fn init(&mut self, server: &PmiServer) -> Result<()> {
        if let PmiServer::Port { id, .. } = server {
            self.ask("initack", &format!(" pmiid={id}"), "cmd")?;
            self.size = self.read_field("initack", "size")?.parse().ok();
            self.read_field("initack", "rank")?;
            self.read_field("initack", "debug")?;
        }
        self.ask("init", " pmi_version=1 pmi_subversion=1", "rc").map(drop)
    }

    /// Sends `command` and returns `field` of the reply. `arguments` may hold the secret, so no
    /// error includes them.
    fn ask(&mut self, command: &str, arguments: &str, field: &str) -> Result<String> {
        self.socket.get_mut().write_all(format!("cmd={command}{arguments}\n").as_bytes())?;
        self.read_field(command, field)
    }

    fn read_field(&mut self, command: &str, field: &str) -> Result<String> {
        let mut line = String::new();
        self.socket.by_ref().take(MAX_LINE).read_line(&mut line)?;
        ensure!(line.ends_with('\n'), Unavailable, "the launcher did not answer `{command}`");
        field_of(&line, field)
            .map(Into::into)
            .ok_or_else(|| error!(Unavailable, "the launcher refused `{command}`"))
    }

    /// Hands the connection to the finalizer. If there is no `/bin/sh` for that, sends `finalize`
    /// now.
    fn close(mut self, server: &PmiServer) -> Result<()> {
        let inherited = if let &PmiServer::Descriptor(it) = server { Some(it) } else { None };
        match finalizer::start(self.socket.get_ref(), inherited) {
            Ok(()) => Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                self.ask("finalize", "", "cmd").map(drop)
            }
            Err(cause) => Err(cause).context(|| "cannot start /bin/sh"),
        }
    }
}

/// A unique name for the socket behind `descriptor`. `None` if that is not a socket.
pub fn socket_name(descriptor: RawFd) -> Option<String> {
    let found = fs::metadata(format!("/proc/self/fd/{descriptor}")).ok()?;
    found.file_type().is_socket().then(|| format!("socket {}", found.ino()))
}

/// A copy of the launcher's `descriptor`.
fn inherited(descriptor: RawFd) -> Result<OwnedFd> {
    // SAFETY: it is used only once it has been found open, and is only asked for its flags and copied.
    let borrowed = || unsafe { BorrowedFd::borrow_raw(descriptor) };
    // `PMI_FD` can outlive the launcher's socket, and the program may have reused the number. Such
    // a descriptor would be close-on-exec, which an inherited one cannot be.
    ensure!(
        socket_name(descriptor).is_some() && fcntl_getfd(borrowed()).is_ok_and(|it| it.is_empty()),
        FailedPrecondition,
        "PMI_FD={descriptor} is not an open socket; whatever started this rank must leave it open. \
         A process that a rank starts cannot join, nor can a rank after MPI_Finalize"
    );
    Ok(borrowed().try_clone_to_owned()?)
}

/// The launcher replies on a rank's newest connection, so reuse the one that MPI has opened, if
/// any.
fn connection_to(address: &str) -> io::Result<OwnedFd> {
    let plain = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
    let server: Vec<_> = address.to_socket_addrs()?.map(plain).collect();
    for descriptor in finalizer::descriptors()? {
        // SAFETY: it is only asked for its peer and copied, and if it has been closed that fails.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let peer = rustix::net::getpeername(socket).ok().flatten();
        if peer.and_then(|it| it.try_into().ok()).is_some_and(|it| server.contains(&plain(it))) {
            return socket.try_clone_to_owned();
        }
    }
    TcpStream::connect(&server[..]).map(Into::into)
}

/// Returns `field` of a reply, unless the reply's `rc` is an error.
pub fn field_of<'a>(line: &'a str, field: &str) -> Option<&'a str> {
    let value =
        |key| line.split_whitespace().find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
    value(field).filter(|_| value("rc").is_none_or(|status| status == "0"))
}

pub fn job_size(server: &PmiServer) -> Result<JobSize> {
    if let Some(&job_size) = JOB_SIZE.get() {
        return Ok(job_size);
    }
    let client = Client::open(server)?;
    let size = client.size.ok_or_else(|| error!(Unavailable, "the launcher gave no size"))?;
    let on_one_host = matches!(*server, PmiServer::Port { local_size, .. } if local_size == size);
    match size {
        1 => client.close(server)?,
        _ => *OPEN.lock().unwrap_or_else(PoisonError::into_inner) = Some(client),
    }
    Ok(*JOB_SIZE.get_or_init(|| JobSize { size, on_one_host }))
}

/// Broadcasts rank 0's `text` to every rank.
pub fn share(server: &PmiServer, text: Option<String>) -> Result<String> {
    let mut client = Client::open(server)?;
    let key = format!(" kvsname={} key={KEY}", client.ask("get_my_kvsname", "", "kvsname")?);
    if let Some(text) = text {
        client.ask("put", &format!("{key} value={text}"), "cmd")?;
    }
    client.ask("barrier_in", "", "cmd")?;
    let text = client.ask("get", &key, "value")?;
    client.close(server).map(|()| text)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_socket_of_the_programs_own_is_left_alone() {
        let (mut own, mut other) = UnixStream::pair().unwrap();
        let error = share(&PmiServer::Descriptor(own.as_raw_fd()), None).unwrap_err();
        assert!(error.to_string().contains("must leave it open"), "{error}");
        own.write_all(b"x").unwrap();
        assert_eq!(other.read(&mut [0; 100]).unwrap(), 1);
    }
}

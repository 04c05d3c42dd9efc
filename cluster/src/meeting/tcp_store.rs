//! The wire protocol of PyTorch's `TCPStore`, as of PyTorch 2.2, so that a rank needs no PyTorch.
//!
//! A request is an opcode byte and then its arguments. Numbers are in host byte order, and a string
//! is prefixed by its 64-bit length. torchrun's agent serves the store at `MASTER_PORT`, and so
//! does a program that has started a process group. If neither does, rank 0 runs a
//! [`MinimalServer`].

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use tensorlane_base::settings::Store;
use tensorlane_base::{Context, ErrorKind, Result, bail, ensure, error};
use tensorlane_os::Private;

use super::deadline::{Deadline, backoff};
use super::invitation::MAX_LEN;
use super::job_size::JobSize;
use super::listeners::Listeners;
use super::routes::first_of_each_family;
use super::store::{ACKNOWLEDGED, INVITATION, TICKETS};
use crate::link::failed_call;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
/// The magic number in a client's first request.
const MAGIC: u32 = 0x3c85_f7ce;

/// The connect timeout for each address.
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
/// How often a wait for an answer checks its deadline.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// The server holds this many connections more than the ranks that it awaits, and then drops the
/// oldest.
const MAX_EXTRA_CONNECTIONS: usize = 64;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn greeting() -> Vec<u8> {
    [&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat()
}

/// PyTorch's own client puts a slash before each key.
fn request(kind: u8, key: &str, argument: &[u8]) -> Vec<u8> {
    [&[kind][..], &string(&format!("/{key}")), argument].concat()
}

fn add_request(key: &str, amount: i64) -> Vec<u8> {
    request(ADD, key, &amount.to_ne_bytes())
}

pub struct Client<'a> {
    stream: TcpStream,
    deadline: Deadline<'a>,
}

impl<'a> Client<'a> {
    pub fn connect(address: &str, deadline: Deadline<'a>) -> Result<Self> {
        let mut failure = error!(Unavailable, "that host has no address");
        for address in address.to_socket_addrs().map_err(failed_call)? {
            match TcpStream::connect_timeout(&address, CONNECT_WITHIN) {
                // With nobody listening, TCP can connect a socket to itself.
                Ok(stream) if stream.local_addr().ok() == stream.peer_addr().ok() => {}
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    stream.set_read_timeout(Some(CHECK_EVERY))?;
                    let client = Self { stream, deadline };
                    return client.send(&greeting()).map(|()| client);
                }
                Err(cause) => failure = failed_call(cause),
            }
        }
        Err(failure)
    }

    /// Calls `work` with a connection, and with a new one whenever the store cannot be reached. Its
    /// host may start late, and its name may not resolve until then.
    pub fn retry<T>(
        address: &str,
        deadline: Deadline<'a>,
        work: impl Fn(Self) -> Result<T>,
    ) -> Result<T> {
        let mut backoff = backoff();
        loop {
            match Self::connect(address, deadline).and_then(&work) {
                Err(cause) if cause.kind() == ErrorKind::Unavailable => deadline.check(|it| {
                    let advice = "has rank 0 started with the same MASTER_ADDR, and does any \
                                  firewall let that port through?";
                    error!(DeadlineExceeded, "nothing answered {it}: {cause}; {advice}")
                        .caused_by(0)
                })?,
                outcome => return outcome,
            }
            std::thread::sleep(backoff.next().unwrap_or_default());
        }
    }

    fn send(&self, bytes: &[u8]) -> Result<()> {
        (&self.stream).write_all(bytes).map_err(failed_call)
    }

    fn receive(&self, mut into: &mut [u8]) -> Result<()> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        while !into.is_empty() {
            match (&self.stream).read(into) {
                Ok(0) => bail!(Unavailable, "the connection closed"),
                Ok(len) => into = &mut into[len..],
                Err(cause) if matches!(cause.kind(), Interrupted | WouldBlock) => {
                    self.deadline.check(|it| error!(DeadlineExceeded, "no store answered {it}"))?;
                }
                Err(cause) => return Err(failed_call(cause)),
            }
        }
        Ok(())
    }

    fn ask(&self, request: &[u8]) -> Result<i64> {
        let mut number = [0; 8];
        self.send(request)?;
        self.receive(&mut number)?;
        Ok(i64::from_ne_bytes(number))
    }
}

impl Store for Client<'_> {
    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.ask(&add_request(key, amount))
    }

    fn set(&self, key: &str, value: &str) -> Result<()> {
        self.send(&request(SET, key, &string(value)))
    }

    fn get(&self, key: &str) -> Result<String> {
        let len = self.ask(&request(GET, key, &[]))? as u64;
        ensure!(len <= MAX_LEN, FailedPrecondition, "what answers there is not PyTorch's store");
        let mut value = vec![0; len as usize];
        self.receive(&mut value)?;
        Ok(String::from_utf8_lossy(&value).into())
    }
}

/// Answers the three requests of [`fetch`](super::store::fetch), and no others. It frees the port
/// before the last rank has its answer, so the program can start PyTorch's store there once joined.
pub struct MinimalServer {
    listeners: Option<Listeners>,
    /// The expected requests in order, each with its reply.
    script: [(Vec<u8>, Vec<u8>); 3],
    connections: Vec<Connection>,
    /// The number of ranks that have not yet got the invitation.
    awaited: usize,
}

struct Connection {
    stream: Private<mio::net::TcpStream>,
    /// The number of requests answered so far. `received` holds the start of the next.
    step: usize,
    received: Vec<u8>,
}

impl MinimalServer {
    /// Returns `None` if the port is in use. Like PyTorch's store it listens on every interface,
    /// unless all ranks connect to a loopback `address`.
    pub fn open(address: &str, port: u16, job_size: JobSize, text: &str) -> Result<Option<Self>> {
        let ips = Vec::from_iter(address.to_socket_addrs().into_iter().flatten().map(|it| it.ip()));
        let is_local = job_size.on_one_host && ips.iter().all(IpAddr::is_loopback);
        let loopback = first_of_each_family(&ips).filter(|_| is_local);
        let listeners = match Listeners::bind(loopback.unwrap_or(Listeners::ANYWHERE), port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            listeners => listeners.context(|| "rank 0 cannot listen there")?,
        };
        let one = 1i64.to_ne_bytes().to_vec();
        let script = [
            ([greeting(), add_request(TICKETS, 1)].concat(), one.clone()),
            (add_request(ACKNOWLEDGED, 0), one),
            (request(GET, INVITATION, &[]), string(text)),
        ];
        Ok(Some(Self {
            listeners: Some(listeners),
            script,
            connections: Vec::new(),
            awaited: job_size.size - 1,
        }))
    }

    /// Answers the requests that have come.
    pub fn answer(&mut self) -> Result<()> {
        while let Some(listeners) = &self.listeners
            && let Some(stream) = listeners.accept().context(|| "rank 0 cannot accept a call")?
        {
            self.connections.push(Connection { stream, step: 0, received: Vec::new() });
            if self.connections.len() > self.awaited + MAX_EXTRA_CONNECTIONS {
                self.connections.remove(0);
            }
        }
        let mut connections = std::mem::take(&mut self.connections);
        connections.retain_mut(|connection| self.serve(connection));
        self.connections = connections;
        Ok(())
    }

    /// Answers the next request if it is complete. Returns whether to keep the connection.
    fn serve(&mut self, connection: &mut Connection) -> bool {
        let (request, answer) = &self.script[connection.step];
        let missing = (request.len() - connection.received.len()) as u64;
        let received =
            Read::take(&*connection.stream, missing).read_to_end(&mut connection.received);
        if connection.received != *request {
            let is_open = received.is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
            return is_open && request.starts_with(&connection.received);
        }
        connection.received.clear();
        connection.step += 1;
        let is_last = connection.step == self.script.len();
        self.awaited = self.awaited.saturating_sub(is_last.into());
        if self.awaited == 0 {
            self.listeners = None;
        }
        connection.stream.write_all(answer).is_ok() && !is_last
    }
}

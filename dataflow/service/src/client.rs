//! A client for one bidirectional streaming gRPC call, driven by the calling thread.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use h2::client::{Connection, ResponseFuture};
use h2::{RecvStream, SendStream};
use http::uri::Authority;
use http::{HeaderMap, Request, header};
use prost::Message;
use prost::bytes::{Buf, Bytes, BytesMut};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tensorlane_base::settings::PEER_TIMEOUT;
use tensorlane_base::{Error, Result, Wait, bail, ensure, error};
use tensorlane_os::Private;
use tonic::{Code, Status};

use crate::socket::{Socket, Woken};
use crate::wire::{PREFIX, Reply};

/// The longest sleep on the socket between checks for cancellation.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The most bytes of responses to buffer.
const MAX_UNREAD: usize = 64 << 20;

pub struct BidiCall {
    io: BlockingSocket,
    connection: Option<Connection<Socket, Bytes>>,
    requests: SendStream<Bytes>,
    response: Response,
    unread: BytesMut,
}

enum Response {
    Awaited(ResponseFuture),
    Coming(RecvStream),
    Over,
}

#[derive(Clone)]
struct BlockingSocket {
    socket: Socket,
    /// How long the server may take over each operation.
    timeout: Duration,
}

fn broken(why: impl std::fmt::Display) -> Error {
    error!(Aborted, "the connection failed: {why}")
}

impl BlockingSocket {
    /// Calls `step` until it is ready, and sleeps on the socket meanwhile.
    fn block<T>(
        &self,
        wait: Wait<'_>,
        mut step: impl FnMut(&mut Context<'_>) -> Poll<Result<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        let woken = std::sync::Arc::<Woken>::default();
        let waker = Waker::from(woken.clone());
        loop {
            self.socket.allow_reads();
            self.socket.take_awaited();
            if let Poll::Ready(outcome) = step(&mut Context::from_waker(&waker)) {
                return outcome;
            }
            wait.check()?;
            let timeout = self.timeout;
            ensure!(
                began.elapsed() < timeout,
                DeadlineExceeded,
                "it has not answered in {timeout:?} ({PEER_TIMEOUT})"
            );
            if !woken.take() {
                let awaited =
                    PollFlags::from_bits_truncate(self.socket.take_awaited().bits() as u16);
                let _ = poll(
                    &mut [PollFd::new(&self.socket, awaited)],
                    CANCEL_POLL_INTERVAL.try_into().ok().as_ref(),
                );
            }
        }
    }

    fn connect(
        address: &SocketAddr,
        timeout: Duration,
        wait: Wait<'_>,
    ) -> Result<(Connection<Socket, Bytes>, h2::client::SendRequest<Bytes>, Self)> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let new =
            || Ok(TcpStream::from(net::socket_with(family, SocketType::STREAM, flags, None)?));
        let socket = Socket::new(Private::open(|| -> io::Result<_> { new() })?)?;
        // The first write waits for the connection, and reports it if connecting failed.
        match net::connect(&socket, address) {
            Ok(()) | Err(rustix::io::Errno::INPROGRESS) => {}
            Err(errno) => return Err(broken(errno)),
        }
        let io = Self { socket: socket.clone(), timeout };
        let mut handshake = Box::pin(h2::client::handshake(socket));
        let (caller, connection) =
            io.block(wait, |context| handshake.as_mut().poll(context).map_err(broken))?;
        Ok((connection, caller, io))
    }
}

impl BidiCall {
    /// Calls `method` at the first of `addresses` that takes a connection.
    pub fn open(
        addresses: &[SocketAddr],
        host: &Authority,
        method: &str,
        timeout: Duration,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let attempt = |last: Result<_>, address| {
            last.or_else(|_| BlockingSocket::connect(address, timeout, wait))
        };
        let (connection, mut caller, io) =
            addresses.iter().fold(Err(broken("it has no address")), attempt)?;
        let request = Request::post(format!("http://{host}{method}"))
            .header(header::CONTENT_TYPE, "application/grpc")
            .header(header::TE, "trailers");
        let (response, requests) =
            caller.send_request(request.body(()).map_err(broken)?, false).map_err(broken)?;
        let connection = Some(connection);
        let response = Response::Awaited(response);
        Ok(Self { io, connection, requests, response, unread: BytesMut::new() })
    }

    /// Returns once the server has room for all of `message`.
    pub fn send(&mut self, message: &impl Message, wait: Wait<'_>) -> Result<()> {
        for mut rest in Reply::of(message).finish()? {
            while !rest.is_empty() {
                self.requests.reserve_capacity(rest.len());
                let room = self.until(wait, |it, context| {
                    it.check_open()?;
                    let _ = it.requests.poll_capacity(context);
                    Ok(Some(it.requests.capacity()).filter(|&room| room > 0))
                })?;
                self.requests
                    .send_data(rest.split_to(room.min(rest.len())), false)
                    .map_err(broken)?;
            }
        }
        Ok(())
    }

    /// Returns the responses that have arrived. If `due` is set, waits for at least one.
    pub fn receive(&mut self, due: bool, wait: Wait<'_>) -> Result<Vec<Bytes>> {
        self.until(wait, |it, _| {
            let all = Vec::from_iter(std::iter::from_fn(|| it.next_answer()));
            if due && all.is_empty() { it.check_open().map(|()| None) } else { Ok(Some(all)) }
        })
    }

    /// Says that there is no more to send, and waits for the server to end the call.
    pub fn finish(&mut self, wait: Wait<'_>) -> Result<()> {
        let said = self.requests.send_data(Bytes::new(), true);
        self.until(wait, |it, _| Ok(matches!(it.response, Response::Over).then_some(())))?;
        said.map_err(broken)
    }

    fn check_open(&self) -> Result<()> {
        ensure!(!matches!(self.response, Response::Over), Aborted, "it ended the call early");
        Ok(())
    }

    fn next_answer(&mut self) -> Option<Bytes> {
        let &[_, len @ ..] = self.unread.first_chunk::<PREFIX>()?;
        let len = u32::from_be_bytes(len) as usize;
        (self.unread.len() - PREFIX >= len).then(|| {
            self.unread.advance(PREFIX);
            self.unread.split_to(len).freeze()
        })
    }

    fn until<T>(
        &mut self,
        wait: Wait<'_>,
        mut goal: impl FnMut(&mut Self, &mut Context<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.io.clone().block(wait, |context| {
            // If the connection has ended, the stream still yields its buffered data and then the
            // error.
            self.connection.take_if(|it| Pin::new(it).poll(context).is_ready());
            let _ = self.read(context)?;
            goal(self, context).transpose().map_or(Poll::Pending, Poll::Ready)
        })
    }

    fn read(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Response::Awaited(response) = &mut self.response {
            let (head, body) =
                ready!(Pin::new(response).poll(context)).map_err(broken)?.into_parts();
            self.response = if has_final_status(&head.headers)? {
                Response::Over
            } else {
                Response::Coming(body)
            };
        }
        if let Response::Coming(body) = &mut self.response {
            while let Some(data) = ready!(body.poll_data(context)).transpose().map_err(broken)? {
                body.flow_control().release_capacity(data.len()).map_err(broken)?;
                self.unread.extend_from_slice(&data);
                if self.unread.len() > MAX_UNREAD {
                    return Poll::Ready(Err(error!(
                        ResourceExhausted,
                        "it sent over {MAX_UNREAD} bytes of answers"
                    )));
                }
            }
            let trailers = ready!(body.poll_trailers(context)).map_err(broken)?;
            if !has_final_status(&trailers.unwrap_or_default())? {
                return Poll::Ready(Err(broken("it does not speak gRPC")));
            }
            self.response = Response::Over;
        }
        Poll::Ready(Ok(()))
    }
}

/// Whether `headers` hold the call's final status. Fails if that status is an error.
fn has_final_status(headers: &HeaderMap) -> Result<bool> {
    // tonic panics on details that are not base64.
    let said = ["grpc-status", "grpc-message"].into_iter();
    let said = said.filter_map(|name| {
        Some((header::HeaderName::from_static(name), headers.get(name)?.clone()))
    });
    match Status::from_header_map(&said.collect()) {
        Some(it) if it.code() != Code::Ok => {
            bail!(Aborted, "it answered {:?}: {:.500}", it.code(), it.message())
        }
        status => Ok(status.is_some()),
    }
}

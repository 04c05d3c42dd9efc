//! One client's HTTP/2 connection, as a state machine that yields calls and accepts replies.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use h2::server::{Builder, Handshake, SendResponse};
use h2::{RecvStream, StreamId};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{HeaderMap, Request, Response, Uri};
use prost::bytes::Bytes;
use rustix::event::epoll::EventFlags;
use tensorlane_base::{Cancel, Error, Result};

use crate::socket::{Socket, Woken};
use crate::status;
use crate::wire::{self, Inbound};

/// The flow-control window. It is large so that senders never stall; data is consumed as it
/// arrives.
const WINDOW: u32 = 64 << 20;
const MAX_FRAME: u32 = 1 << 20;
/// More than the calls that can run at once, so that a client gets an error at that limit instead
/// of queuing for ever.
const MAX_STREAMS: u32 = 4096;
const MAX_HEADERS: u32 = 16 << 10;

/// A complete request.
pub struct Call {
    pub stream: StreamId,
    pub client: IpAddr,
    pub method: Uri,
    pub message: Bytes,
    pub timeout: Option<Duration>,
    /// Cancelled when the client resets the stream or disconnects.
    pub cancel: Cancel,
}

enum Http {
    Handshaking(Handshake<Socket>),
    Open(h2::server::Connection<Socket, Bytes>),
    Closed,
}

struct PartialRequest {
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
    inbound: Inbound,
}

pub struct Connection {
    pub socket: Socket,
    client: IpAddr,
    http: Http,
    /// For a refused client, the error that answers every call.
    refusal: Option<Error>,
    arriving: Vec<PartialRequest>,
    running: HashMap<StreamId, (SendResponse<Bytes>, Cancel)>,
    woken: Arc<Woken>,
}

impl Connection {
    pub fn new(socket: Socket, client: IpAddr, refusal: Option<Error>) -> Self {
        let mut builder = Builder::new();
        builder.max_header_list_size(MAX_HEADERS);
        if refusal.is_some() {
            builder.max_concurrent_streams(4);
        } else {
            builder.initial_window_size(WINDOW).initial_connection_window_size(WINDOW);
            builder.max_frame_size(MAX_FRAME).max_concurrent_streams(MAX_STREAMS);
            builder.max_pending_accept_reset_streams(MAX_STREAMS as usize);
        }
        let http = Http::Handshaking(builder.handshake(socket.clone()));
        Self {
            socket,
            client,
            http,
            refusal,
            arriving: Vec::new(),
            running: HashMap::new(),
            woken: Arc::default(),
        }
    }

    /// Reads and writes as far as the socket allows, and appends new calls to `calls`. Returns the
    /// epoll events to wait for, or `None` once the connection has closed.
    pub fn advance(&mut self, calls: &mut Vec<Call>) -> Option<EventFlags> {
        let waker = Waker::from(self.woken.clone());
        let context = &mut Context::from_waker(&waker);
        loop {
            self.woken.take();
            self.socket.take_awaited();
            if self.exchange(context).is_none() {
                self.http = Http::Closed;
                self.cancel_all();
                return None;
            }
            self.read_requests(context, calls);
            for (respond, cancel) in self.running.values_mut() {
                if !cancel.is_cancelled() && respond.poll_reset(context).is_ready() {
                    cancel.cancel();
                }
            }
            if !self.woken.take() {
                return Some(self.socket.take_awaited());
            }
        }
    }

    fn exchange(&mut self, context: &mut Context<'_>) -> Option<()> {
        if let Http::Handshaking(handshake) = &mut self.http {
            let Poll::Ready(open) = Pin::new(handshake).poll(context) else { return Some(()) };
            self.http = Http::Open(open.ok()?);
        }
        let Http::Open(http) = &mut self.http else { return None };
        while let Poll::Ready(accepted) = http.poll_accept(context) {
            let (request, mut respond) = accepted?.ok()?;
            match &self.refusal {
                Some(refusal) => drop(send(&mut respond, Err(refusal.clone()))),
                None => {
                    self.arriving.push(PartialRequest { request, respond, inbound: Inbound::Empty })
                }
            }
        }
        Some(())
    }

    fn read_requests(&mut self, context: &mut Context<'_>, calls: &mut Vec<Call>) {
        for mut it in std::mem::take(&mut self.arriving) {
            match it.read(context) {
                Poll::Pending => self.arriving.push(it),
                Poll::Ready(Err(error)) => drop(send(&mut it.respond, Err(error))),
                Poll::Ready(Ok(message)) => {
                    let stream = it.respond.stream_id();
                    let cancel = Cancel::new();
                    self.running.insert(stream, (it.respond, cancel.clone()));
                    let head = it.request.into_parts().0;
                    let timeout = head.headers.get("grpc-timeout");
                    let timeout = timeout.and_then(|it| wire::parse_timeout(it.to_str().ok()?));
                    let client = self.client;
                    let method = head.uri;
                    calls.push(Call { stream, client, method, message, timeout, cancel });
                }
            }
        }
    }

    /// Queues the answer to a call, for the next [`advance`](Self::advance).
    pub fn reply(&mut self, stream: StreamId, reply: Result<Vec<Bytes>>) {
        if let Some((mut respond, _)) = self.running.remove(&stream) {
            // This fails only if the client has reset the stream or disconnected.
            let _ = send(&mut respond, reply);
        }
    }

    pub fn cancel_all(&self) {
        self.running.values().for_each(|(_, cancel)| cancel.cancel());
    }
}

impl PartialRequest {
    fn read(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes>> {
        let body = self.request.body_mut();
        let broken = status::broken_stream;
        while let Some(data) = std::task::ready!(body.poll_data(context)) {
            let data = data.map_err(broken)?;
            body.flow_control().release_capacity(data.len()).map_err(broken)?;
            self.inbound.add(data)?;
        }
        Poll::Ready(std::mem::replace(&mut self.inbound, Inbound::Empty).finish())
    }
}

fn send(respond: &mut SendResponse<Bytes>, reply: Result<Vec<Bytes>>) -> Result<(), h2::Error> {
    let mut head = Response::new(());
    let mut trailers = HeaderMap::new();
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    match reply {
        Err(error) => {
            status::write(Some(&error), head.headers_mut());
            respond.send_response(head, true).map(drop)
        }
        Ok(parts) => {
            let mut body = respond.send_response(head, false)?;
            parts.into_iter().try_for_each(|part| body.send_data(part, false))?;
            status::write(None, &mut trailers);
            body.send_trailers(trailers)
        }
    }
}

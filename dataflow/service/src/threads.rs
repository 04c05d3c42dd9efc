//! The server's threads, which all wait on one epoll. The kernel wakes one thread for each event,
//! and that thread runs the call itself, so a step needs no hand-off. It first makes sure that
//! another thread is idle, to receive further calls and cancellations.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle, Scope};
use std::time::Duration;

use h2::StreamId;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tensorlane_base::{Error, Result, catching, complain, error};
use tensorlane_os::{Bell, Origin, Private};

use crate::access::AccessCheck;
use crate::connection::{Call, Connection};
use crate::service::Service;
use crate::sessions::{MAX_STEPS, Quota};
use crate::socket::Socket;

/// Steps can block for ever, so some threads are reserved for other calls.
const MAX_CALLS: usize = MAX_STEPS + 256;
const MAX_CLIENTS: usize = 8192;
/// The most refused connections that are kept open to receive their error. A new one closes the
/// oldest.
const MAX_REFUSED: usize = 16;
/// Idle threads beyond these end after `LINGER`.
const MIN_IDLE_THREADS: usize = 2;
const LINGER: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

const LISTENER: u64 = 0;
const BELL: u64 = 1;
const ACCEPTING: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

struct Client {
    token: u64,
    /// The connection, and the events that epoll is armed for, if that is known.
    state: Mutex<(Connection, Option<EventFlags>)>,
}

#[derive(Default)]
struct Clients {
    by_token: BTreeMap<u64, Arc<Client>>,
    refused: VecDeque<u64>,
    accepted: u64,
}

type Work = (Arc<Client>, Call);

pub struct Threads {
    epoll: Private<OwnedFd>,
    listener: Private<TcpListener>,
    access: AccessCheck,
    service: Service,
    clients: Mutex<Clients>,
    /// Calls that were read together with another. The bell wakes a thread for each.
    queue: Mutex<VecDeque<Work>>,
    bell: Bell,
    /// How many threads are not running a call.
    idle: AtomicUsize,
    calls: Quota,
    stopping: AtomicBool,
    origin: Origin,
}

impl Threads {
    pub fn new(
        listener: Private<TcpListener>,
        access: AccessCheck,
        service: Service,
    ) -> io::Result<Self> {
        let epoll = Private::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?))?;
        let bell = Bell::new()?;
        epoll::add(&*epoll, &*listener, EventData::new_u64(LISTENER), ACCEPTING)?;
        epoll::add(&*epoll, &bell, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
        let calls = Quota::new(MAX_CALLS, "calls in progress");
        let origin = Origin::here();
        Ok(Self {
            epoll,
            listener,
            access,
            service,
            clients: Mutex::default(),
            queue: Mutex::default(),
            bell,
            idle: AtomicUsize::new(0),
            calls,
            stopping: AtomicBool::new(false),
            origin,
        })
    }

    /// Starts the supervisor thread, which closes idle sessions. After [`stop`](Self::stop) and an
    /// unpark, it joins the other threads and exits.
    pub fn start(self: &Arc<Self>) -> Result<JoinHandle<()>> {
        let this = self.clone();
        let supervise = move || {
            thread::scope(|scope| {
                while !this.stopping.load(SeqCst) {
                    if this.idle.load(SeqCst) == 0 {
                        this.add_thread(scope).unwrap_or_else(complain);
                    }
                    thread::park_timeout(this.service.sessions.close_idle());
                }
            });
            this.service.sessions.close_all();
        };
        new_thread().spawn(supervise).map_err(tensorlane_base::no_thread)
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.service.sessions.close_all();
        let clients: Vec<_> = self.clients.lock().by_token.values().cloned().collect();
        clients.iter().for_each(|client| client.state.lock().0.cancel_all());
        self.bell.ring();
    }

    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    fn add_thread<'a>(&'a self, scope: &'a Scope<'a, '_>) -> Result<()> {
        self.idle.fetch_add(1, SeqCst);
        new_thread().spawn_scoped(scope, || self.work(scope)).map(drop).map_err(|why| {
            self.idle.fetch_sub(1, SeqCst);
            tensorlane_base::no_thread(why)
        })
    }

    fn work<'a>(&'a self, scope: &'a Scope<'a, '_>) {
        let mut events = [MaybeUninit::uninit()];
        while !self.stopping.load(SeqCst) {
            let linger = (self.idle.load(SeqCst) > MIN_IDLE_THREADS).then_some(&LINGER);
            // A valid epoll can fail only with `EINTR`.
            let Ok((ready, _)) = epoll::wait(&*self.epoll, &mut events, linger) else { continue };
            let mut work = match ready.first().map(|event| event.data.u64()) {
                Some(LISTENER) => {
                    self.accept();
                    None
                }
                Some(BELL) => self.dequeue(),
                Some(token) => {
                    let client = self.clients.lock().by_token.get(&token).cloned();
                    client.and_then(|client| self.advance(client, None))
                }
                None => {
                    let retire = |idle| (idle > MIN_IDLE_THREADS).then(|| idle - 1);
                    if self.idle.fetch_update(SeqCst, SeqCst, retire).is_ok() {
                        return;
                    }
                    None
                }
            };
            while let Some((client, call)) = work {
                let stream = call.stream;
                work = self.advance(client, Some((stream, self.run(call, scope))));
            }
        }
        // On shutdown, each thread wakes the next.
        self.bell.ring();
    }

    fn run<'a>(&'a self, call: Call, scope: &'a Scope<'a, '_>) -> Result<Vec<Bytes>> {
        let _permit = self.calls.take()?;
        if self.stopping.load(SeqCst) {
            return Err(error!(Aborted, "the server is stopping"));
        }
        let was_last = self.idle.fetch_sub(1, SeqCst) == 1;
        let relieved = if was_last { self.add_thread(scope) } else { Ok(()) };
        let reply = relieved.and_then(|()| catching("the server", || self.service.answer(call)));
        self.idle.fetch_add(1, SeqCst);
        reply
    }

    fn dequeue(&self) -> Option<Work> {
        let mut queue = self.queue.lock();
        if queue.len() > 1 {
            self.bell.ring();
        }
        queue.pop_front()
    }

    /// Sends `reply`, or reads from the socket if there is none. Returns a call for this thread to
    /// run.
    fn advance(
        &self,
        client: Arc<Client>,
        reply: Option<(StreamId, Result<Vec<Bytes>>)>,
    ) -> Option<Work> {
        let mut state = client.state.lock();
        let mut calls = Vec::new();
        let (connection, watched) = &mut *state;
        match reply {
            Some((stream, reply)) => connection.reply(stream, reply),
            None => {
                *watched = None;
                connection.socket.allow_reads();
            }
        }
        let token = EventData::new_u64(client.token);
        let is_open = connection.advance(&mut calls).is_some_and(|events| {
            let once = events | EventFlags::ONESHOT;
            watched.replace(events) == Some(events)
                || epoll::modify(&*self.epoll, &connection.socket, token, once).is_ok()
        });
        if !is_open {
            connection.cancel_all();
            self.clients.lock().by_token.remove(&client.token);
            return None;
        }
        drop(state);
        if calls.len() > 1 {
            self.queue.lock().extend(calls.drain(1..).map(|call| (client.clone(), call)));
            self.bell.ring();
        }
        Some((client, calls.pop()?))
    }

    fn accept(&self) {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        match Private::open(|| Ok(self.listener.accept()?.0)) {
            // An error here means that the client has gone again.
            Ok(stream) => drop(stream.peer_addr().and_then(|peer| {
                let refusal = self.access.refusal(&stream, peer);
                self.admit(Socket::new(stream)?, peer, refusal)
            })),
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted) => {}
            Err(error) => {
                complain(format_args!("cannot accept a client: {error}"));
                // Out of descriptors. The connection is still pending, so pause instead of
                // spinning.
                thread::sleep(Duration::from_secs(1));
            }
        }
        let token = EventData::new_u64(LISTENER);
        epoll::modify(&*self.epoll, &*self.listener, token, ACCEPTING).unwrap_or_else(complain);
    }

    fn admit(&self, socket: Socket, peer: SocketAddr, refusal: Option<Error>) -> io::Result<()> {
        let mut clients = self.clients.lock();
        let full =
            || error!(ResourceExhausted, "the server has its limit of {MAX_CLIENTS} clients");
        let refusal = refusal.or_else(|| (clients.by_token.len() >= MAX_CLIENTS).then(full));
        clients.accepted += 1;
        let token = BELL + clients.accepted;
        epoll::add(&*self.epoll, &socket, EventData::new_u64(token), ACCEPTING)?;
        if refusal.is_some() {
            clients.refused.push_back(token);
            if clients.refused.len() > MAX_REFUSED
                && let Some(oldest) = clients.refused.pop_front()
            {
                clients.by_token.remove(&oldest);
            }
        }
        let state = Mutex::new((Connection::new(socket, peer.ip(), refusal), None));
        clients.by_token.insert(token, Arc::new(Client { token, state }));
        Ok(())
    }
}

fn new_thread() -> thread::Builder {
    thread::Builder::new().name("tensorlane-grpc".into())
}

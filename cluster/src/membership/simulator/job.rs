//! Processes that drive a [`Membership`] as the cluster's thread does.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tensorlane_base::{Error, Rank, Result, Settings, error};

use super::tcp::{Connection, Path, Paths, Segment, Socket};
use crate::frame::{Door, Frame, HostInfo, Member, Place, Request, Roster, UNNUMBERED};
use crate::keyring::{Keyring, TicketId, ticket_secret};
use crate::membership::context::{End, Event, LinkId, Output, ROOT_LINK, accepted_link};
use crate::membership::machine::Membership;
use crate::seeker::RootDialer;

pub const SECOND: Duration = Duration::from_secs(1);
/// Half a round trip.
pub const STEP: Duration = Duration::from_millis(10);

const SECRET: &str = "the job's";

pub fn settings(peer_timeout: Duration) -> Settings {
    Settings { peer_timeout, ..Settings::default() }
}

pub struct Process {
    pub membership: Membership,
    pub address: SocketAddr,
    pub host: usize,
    pub joined: Option<Result<Roster>>,
    pub events: Vec<Event>,
    pub replies: Vec<Result<Option<Door>>>,
    pub reconnections: usize,
    pub is_stopped: bool,
    pub has_exited: bool,
    /// The error of a process that has only its spare descriptor.
    pub shortage: Option<Error>,
    root_dialer: RootDialer,
    accepted: usize,
    last_run: Duration,
}

pub struct Job {
    pub processes: Vec<Process>,
    pub now: Duration,
    settings: Settings,
    /// The instant that stands for time zero.
    epoch: Instant,
    connections: Vec<(SocketAddr, Connection)>,
    paths: Paths,
    last_ticket: TicketId,
}

fn address(host: usize, process: usize) -> SocketAddr {
    ([192, 0, 2, 1 + host as u8], 1 + process as u16).into()
}

impl Process {
    /// Its rank, once it has joined as one that came late.
    pub fn late_rank(&self) -> Option<Rank> {
        Some(self.joined.as_ref()?.as_ref().ok()?.admission.as_ref()?.rank)
    }
}

impl Job {
    pub fn new(settings: Settings) -> Self {
        Self {
            processes: Vec::new(),
            now: Duration::ZERO,
            settings,
            epoch: Instant::now(),
            connections: Vec::new(),
            paths: Paths::default(),
            last_ticket: 0,
        }
    }

    /// A job with one rank for each of `hosts`. The first must be host 0.
    pub fn on(hosts: &[usize], peer_timeout: Duration) -> Self {
        let mut job = Self::new(settings(peer_timeout));
        hosts.iter().enumerate().for_each(|(rank, &host)| job.spawn(rank, hosts.len(), host));
        job
    }

    pub fn spawn(&mut self, rank: Rank, size: usize, host: usize) {
        self.start(rank, size, host, Keyring::new(SECRET.into(), None));
    }

    /// Has the process ask for a ticket, and gives that once it has come.
    pub fn invite(&mut self, process: usize, lifetime: Duration) -> TicketId {
        self.request(process, Request::Invite(Place::Job, lifetime));
        self.pass(SECOND);
        self.processes[process].replies.pop().unwrap().unwrap().unwrap().ticket
    }

    pub fn request(&mut self, process: usize, request: Request) {
        self.processes[process].membership.request(0, request);
        self.flush(process);
    }

    /// Starts a process that attaches, and gives its index.
    pub fn attach(&mut self, ticket: TicketId, size: usize, host: usize) -> usize {
        let keyring = Keyring::new(ticket_secret(&SECRET.into(), ticket), Some(ticket));
        self.start(UNNUMBERED, size, host, keyring);
        self.processes.len() - 1
    }

    fn start(&mut self, rank: Rank, size: usize, host: usize, keyring: Keyring) {
        let index = self.processes.len();
        let root = address(0, 0);
        let me =
            Member { address: address(host, index), ipv6: None, incarnation: 100 + index as u64 };
        let host_info = HostInfo { host: host.to_string(), ..HostInfo::default() };
        self.processes.push(Process {
            membership: Membership::new(rank, size, me, host_info, root, keyring, &self.settings),
            address: me.address,
            host,
            joined: None,
            events: Vec::new(),
            replies: Vec::new(),
            reconnections: 0,
            is_stopped: false,
            has_exited: false,
            shortage: None,
            root_dialer: RootDialer::new(vec![root], self.epoch + self.now),
            accepted: 0,
            last_run: self.now,
        });
    }

    pub fn send(&mut self, from: usize, to: Rank, bytes: Vec<u8>) {
        self.processes[from].membership.send(to, bytes);
        self.flush(from);
    }

    /// Sets what happens to packets from one host to another.
    pub fn cut(&mut self, from: usize, to: usize, path: Path) {
        self.paths.0.insert((from, to), path);
    }

    pub fn restore(&mut self) {
        self.paths.0.clear();
    }

    /// The connection and the side of each socket of `process`.
    fn sockets(&self, process: usize) -> Vec<(usize, usize)> {
        let all = (0..self.connections.len()).flat_map(|index| [(index, 0), (index, 1)]);
        all.filter(|&it| self.socket(it).process == Some(process)).collect()
    }

    fn socket(&self, (index, side): (usize, usize)) -> &Socket {
        &self.connections[index].1.ends[side]
    }

    fn find(&self, process: usize, link: LinkId) -> Option<(usize, usize)> {
        self.sockets(process).into_iter().find(|&it| self.socket(it).link == Some(link))
    }

    pub fn descriptors(&self, process: usize) -> usize {
        self.sockets(process).into_iter().filter(|&it| self.socket(it).link.is_some()).count()
    }

    /// How many connections are in its accept queue.
    pub fn backlog(&self, process: usize) -> usize {
        self.sockets(process).len() - self.descriptors(process)
    }

    pub fn last_dialled(&self, process: usize) -> LinkId {
        let dialled = self.sockets(process).into_iter().rfind(|&(_, side)| side == 0);
        self.socket(dialled.unwrap()).link.unwrap()
    }

    /// As `ss -K`.
    pub fn reset_sockets(&mut self, process: usize) {
        for (index, side) in self.sockets(process) {
            self.connections[index].1.abort(side, &self.paths);
        }
    }

    /// Has the kernels probe their idle connections, which finds those with only one end.
    pub fn probe(&mut self) {
        for (_, connection) in &mut self.connections {
            if let Some(dead) = connection.ends.iter().position(|it| it.error.is_some()) {
                connection.abort(1 - dead, &self.paths);
            }
        }
    }

    pub fn kill(&mut self, process: usize) {
        self.processes[process].has_exited = true;
        for (index, side) in self.sockets(process) {
            self.connections[index].1.close(side, &self.paths);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    pub fn step(&mut self) {
        self.now += STEP;
        self.connections.retain(|(_, it)| !it.is_over());
        for (address, connection) in &mut self.connections {
            let listener =
                self.processes.iter().position(|it| it.address == *address && !it.has_exited);
            let was_connected = connection.is_connected;
            connection.transmit(self.now, &self.paths, listener.is_some());
            if connection.is_connected && !was_connected {
                connection.ends[1].process = listener;
            }
        }
        for process in 0..self.processes.len() {
            if !self.processes[process].is_stopped && !self.processes[process].has_exited {
                self.run(process);
            }
        }
    }

    fn run(&mut self, process: usize) {
        let it = &mut self.processes[process];
        let elapsed = self.now - std::mem::replace(&mut it.last_run, self.now);
        it.membership.handle_elapsed(elapsed);
        // Sockets are served in either order, as an epoll may list them.
        let mut sockets = self.sockets(process);
        if (self.now.as_millis() / STEP.as_millis()).is_multiple_of(2) {
            sockets.reverse();
        }
        for socket in sockets {
            self.serve(process, socket);
        }
        self.seek_root(process);
        if self.processes[process].membership.pause().is_zero() {
            self.processes[process].membership.handle_timers();
        }
        self.flush(process);
        if self.processes[process].membership.has_ended() {
            self.kill(process);
        }
    }

    fn seek_root(&mut self, process: usize) {
        if !self.processes[process].membership.seeks_root() {
            return;
        }
        let now = self.epoch + self.now;
        let is_connecting = self.find(process, ROOT_LINK).is_some();
        let it = &mut self.processes[process];
        if now >= it.root_dialer.due(is_connecting) {
            let root = it.root_dialer.call(now);
            it.membership.handle_calling_root(root);
            let credential = it.membership.root_credential();
            self.obey(process, Output::Abort(ROOT_LINK));
            self.obey(process, Output::Dial(ROOT_LINK, root, credential));
        }
    }

    fn serve(&mut self, process: usize, (index, side): (usize, usize)) {
        let it = &mut self.processes[process];
        let connection = &mut self.connections[index].1;
        let socket = &mut connection.ends[side];
        let link = socket.link.unwrap_or_else(|| {
            socket.write(Segment::Step(0));
            it.accepted += 1;
            accepted_link(it.accepted)
        });
        socket.link = Some(link);
        if side == 0 && connection.is_connected && !connection.is_announced {
            connection.is_announced = true;
            it.membership.handle_connected(link);
        }
        let credential = socket.credential;
        let mut end = socket.error.clone();
        while let Some(segment) = socket.unread.pop_front() {
            match segment {
                Segment::Step(step) => {
                    if step < 2 {
                        socket.write(Segment::Step(step + 1));
                    }
                    if step > 0 {
                        socket.is_authenticated = true;
                        it.membership.handle_authenticated(link);
                    }
                }
                Segment::Frame(frame) => {
                    let frame = *frame;
                    let is_first = matches!(frame, Frame::Hello(_));
                    let shortage = it.shortage.clone().filter(|_| is_first);
                    let refuses =
                        |cause| it.membership.refuses_for_shortage(link, credential, &frame, cause);
                    if !shortage.is_some_and(refuses) {
                        it.membership.handle_frame(link, credential, frame);
                    }
                }
                Segment::Fin if socket.is_authenticated => end = Some(End::Closed),
                Segment::Fin => {
                    end = Some(End::Broken(error!(Unavailable, "its connection closed")))
                }
            }
        }
        if let Some(end) = end {
            connection.close(side, &self.paths);
            it.membership.handle_end(link, end);
        }
    }

    fn flush(&mut self, process: usize) {
        while let Some(output) = self.processes[process].membership.poll_output() {
            self.obey(process, output);
        }
    }

    fn obey(&mut self, process: usize, output: Output) {
        let it = &mut self.processes[process];
        match output {
            Output::Dial(link, address, credential) => match it.shortage.clone() {
                Some(cause) => it.membership.handle_end(link, End::Shortage(cause)),
                None => {
                    let dialler = Socket::new(it.host, Some(process), Some(link), credential);
                    let listener = self.processes.iter().rfind(|it| it.address == address);
                    let listener = Socket::new(listener.unwrap().host, None, None, credential);
                    self.connections.push((address, Connection::new(dialler, listener)));
                }
            },
            Output::Send(link, frame) => {
                if let Some((index, side)) = self.find(process, link) {
                    let socket = &mut self.connections[index].1.ends[side];
                    assert!(socket.is_authenticated, "{frame:?} is sent in the handshake");
                    socket.write(Segment::Frame(frame.into()));
                }
            }
            Output::Close(link) => {
                if let Some((index, side)) = self.find(process, link) {
                    self.connections[index].1.close(side, &self.paths);
                }
            }
            Output::Abort(link) => {
                if let Some((index, side)) = self.find(process, link) {
                    self.connections[index].1.abort(side, &self.paths);
                    self.connections[index].1.ends[side].process = None;
                }
            }
            Output::CheckDelivery(link) => {
                if self.find(process, link).is_some_and(|it| self.socket(it).is_delivered()) {
                    self.processes[process].membership.handle_delivered(link);
                }
            }
            Output::Reconnected(..) => it.reconnections += 1,
            Output::Joined(result) => it.joined = Some(result),
            Output::Event(event) => {
                if let Event::Listed(newcomer) = &event {
                    it.membership.acknowledge(newcomer.rank);
                }
                it.events.push(event);
            }
            Output::OpenDoor(requester, _, lifetime) => {
                self.last_ticket += 1;
                let door = Door {
                    ticket: self.last_ticket,
                    size: 0,
                    host: String::new(),
                    network: 0,
                    addresses: vec![it.address.ip()],
                    port: it.address.port(),
                };
                it.membership.handle_door(requester, lifetime, Ok(door));
            }
            Output::Reply(_, reply) => it.replies.push(reply),
        }
    }
}

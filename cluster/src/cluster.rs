//! The handle that the rest of the runtime holds.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tensorlane_base::settings::{Addresses, Broadcast, Duplicate, Job, Meeting, Secret};
use tensorlane_base::{
    Error, ErrorKind, Promise, Rank, Result, Settings, Wait, bail, ensure, unparker,
};
use tensorlane_os::Bell;
use tensorlane_os::limits::explain_thread;
use tensorlane_topology::Allowance;

use crate::frame::{Door, HostInfo, Member, Place, Request, Roster, UNNUMBERED};
use crate::keyring::{Keyring, TicketId, provider_proof, ticket_secret};
use crate::launcher::ask_for_exits;
use crate::meeting::invitation::new_secret;
use crate::meeting::{
    Bootstrap, Claim, Deadline, Doors, Introduction, Publication, Ticket, backoff, find_job_size,
};
use crate::membership::{Event, Membership};
use crate::network::{Command, LINGER, Network, Notifiers, Reply};

/// How often a joining rank asks the launcher whether another rank has exited.
const LAUNCHER_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// This rank's membership of a job. Dropping it leaves the job.
pub struct Cluster {
    rank: Rank,
    me: Member,
    /// Its members are as of the last event that was polled.
    roster: Roster,
    /// `None` in a world of one that has invited nobody, and after leaving.
    thread: Option<NetworkThread>,
    has_left: bool,
    /// The job's, or in an attached process its ticket's.
    secret: Secret,
    claim: Option<Claim>,
    /// Where this rank listens, and where it found rank 0. A world of one has neither.
    networks: Option<(Addresses, Vec<IpAddr>)>,
    spans_hosts: bool,
    host_info: HostInfo,
    on_event: Waker,
    reconnections: Arc<AtomicU64>,
}

/// On what terms a process comes into its job.
struct Entry<'a> {
    size: usize,
    ticket: Option<TicketId>,
    /// Where `tensorlane launch` says which ranks have exited.
    launcher: Option<&'a str>,
}

/// Rank 0's answer to a request, to be waited for with no lock held.
#[must_use]
pub struct Answer {
    reply: Arc<Promise<Result<Option<Door>>>>,
    secret: Secret,
}

impl Answer {
    /// Gives the ticket, if one was asked for.
    pub fn wait(self, wait: Wait<'_>) -> Result<Option<Ticket>> {
        let door = self.reply.wait(wait)?.clone()?.filter(|it| !it.addresses.is_empty());
        Ok(door.map(|it| Ticket::new(it, &self.secret)))
    }
}

struct NetworkThread {
    commands: Sender<Command>,
    bell: Bell,
    events: Receiver<Event>,
    handle: JoinHandle<()>,
    ended: Arc<Promise<()>>,
}

impl NetworkThread {
    fn command(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.bell.ring();
        }
    }
}

/// Keeps its promise when the thread that holds it ends, even by a panic.
struct EndGuard(Arc<Promise<()>>);

impl Drop for EndGuard {
    fn drop(&mut self) {
        self.0.keep(|| ());
    }
}

/// A rank that has begun to leave. Dropping this closes its links without waiting for peers.
#[must_use]
pub struct Departure(Option<NetworkThread>);

impl Departure {
    /// Waits until every peer has this rank's last messages or is lost, or until `wait` ends. That
    /// takes a round trip, unless the network is out: then it takes up to the peer timeout.
    pub fn finish(self, wait: Wait<'_>) {
        if let Some(thread) = &self.0 {
            // After a timeout, the frames that are in their sockets may still arrive.
            let _ = thread.ended.wait(wait);
        }
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.command(Command::Abandon);
            // A panic there has been printed already, and there is nothing left to undo.
            let _ = thread.handle.join();
        }
    }
}

impl Cluster {
    /// Returns the number of ranks in the job that `settings` describe. This may query the
    /// launcher.
    pub fn size_of(settings: &Settings, wait: Wait<'_>) -> Result<usize> {
        let Some(job) = &settings.job else { return Ok(1) };
        Ok(find_job_size(job, Deadline::new(settings, wait))?.size)
    }

    /// Waits until every rank has joined. From then on `on_event` is woken whenever
    /// [`poll_event`](Self::poll_event) has something new.
    pub fn join(
        settings: &Settings,
        introduction: Introduction,
        host_info: HostInfo,
        wait: Wait<'_>,
        on_event: Waker,
    ) -> Result<Self> {
        let start = Instant::now();
        let deadline = Deadline::new(settings, wait);
        let mut cluster = Self::alone(host_info, on_event)?;
        let Some(job) = &settings.job else { return Ok(cluster) };
        let job_size = find_job_size(job, deadline)?;
        if job_size.size == 1 {
            return Ok(cluster);
        }
        let bootstrap = introduction
            .0
            .map_or_else(|| Bootstrap::find(job, job_size, settings, deadline), Ok)?;
        cluster.rank = job.rank;
        let roots = bootstrap.roots.iter().map(|root| root.ip()).collect();
        cluster.networks = Some((bootstrap.listeners.addresses, roots));
        let entry = Entry { size: job_size.size, ticket: None, launcher: job.launcher.as_deref() };
        cluster.enter(bootstrap, entry, settings, start, wait)?;
        cluster.claim = Claim::make(job);
        Ok(cluster)
    }

    /// Attaches to a running job, and waits until that has given this process a number.
    pub fn attach(
        ticket: &Ticket,
        settings: &Settings,
        host_info: HostInfo,
        wait: Wait<'_>,
        on_event: Waker,
    ) -> Result<Self> {
        let start = Instant::now();
        let mut cluster = Self::alone(host_info.clone(), on_event)?;
        cluster.rank = UNNUMBERED;
        let bootstrap = Bootstrap::attaching(ticket, settings.ports)?;
        let entry = Entry { size: ticket.size(), ticket: Some(ticket.id()), launcher: None };
        cluster.enter(bootstrap, entry, settings, start, wait)?;
        cluster.roster.neighbours =
            BTreeMap::from([(host_info.allowance, vec![cluster.rank])]).into();
        cluster.spans_hosts = !ticket.is_local();
        Ok(cluster)
    }

    /// A world of one, which has no thread.
    fn alone(host_info: HostInfo, on_event: Waker) -> Result<Self> {
        let incarnation = getrandom::u64().map_err(io::Error::from)?.max(1);
        let me = Member { address: (Ipv4Addr::LOCALHOST, 0).into(), ipv6: None, incarnation };
        Ok(Self {
            rank: 0,
            me,
            roster: Roster {
                members: [me].into(),
                neighbours: Default::default(),
                admission: None,
            },
            thread: None,
            has_left: false,
            secret: new_secret()?.as_str().into(),
            claim: None,
            networks: None,
            spans_hosts: false,
            host_info,
            on_event,
            reconnections: Arc::default(),
        })
    }

    /// Starts the thread, and waits for the roster.
    fn enter(
        &mut self,
        Bootstrap { roots, listeners, secret, publication }: Bootstrap<'_>,
        Entry { size, ticket, launcher }: Entry<'_>,
        settings: &Settings,
        start: Instant,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.secret = secret.clone();
        let keyring = Keyring::new(secret, ticket);
        let me = Member { address: listeners.address(), ipv6: listeners.addresses.ipv6, ..self.me };
        let host_info = self.host_info.clone();
        let mut membership =
            Membership::new(self.rank, size, me, host_info, roots[0], keyring, settings);
        membership.handle_routes(&roots);
        membership.handle_delay(start.elapsed());
        if self.rank == 0 && size == 1 {
            membership.form_alone();
        }
        let (joined, outcome) = mpsc::channel();
        let (events_in, events) = mpsc::channel();
        let on_joined = unparker();
        let _watch = wait.watch(|| on_joined.clone());
        let on_event = self.on_event.clone();
        let reconnections = self.reconnections.clone();
        let notifiers = Notifiers { joined, on_joined, events: events_in, on_event, reconnections };
        let bell = Bell::new()?;
        let (commands, commands_out) = mpsc::channel();
        let doors = Doors::new(listeners, settings.ports);
        let network = Network::new(membership, roots, size, doors, &bell, notifiers)?;
        let builder = thread::Builder::new().name("tl-cluster".into());
        let ended = Arc::<Promise<()>>::default();
        let guard = EndGuard(ended.clone());
        let run = move || {
            let _guard = guard;
            network.run(&commands_out);
        };
        let handle = builder.spawn(run).map_err(explain_thread)?;
        self.thread = Some(NetworkThread { commands, bell, events, handle, ended });
        if self.rank == 0 && size == 1 {
            return Ok(());
        }

        let roster =
            self.await_roster(launcher, publication, &outcome, wait).inspect_err(|error| {
                let is_cancelled = error.kind() == ErrorKind::Cancelled;
                self.depart((!is_cancelled).then(|| error.clone())).finish(wait.at_most(LINGER));
            })?;
        (self.rank, self.me) = match &roster.admission {
            Some(admission) => (admission.rank, admission.member),
            None => (self.rank, roster.members[self.rank]),
        };
        self.spans_hosts = roster.neighbours.values().map(Vec::len).sum::<usize>() < size;
        self.roster = roster;
        Ok(())
    }

    /// Waits for the job to form. Meanwhile rank 0 serves its invitation, and each rank asks
    /// `tensorlane launch` which ranks have exited.
    fn await_roster(
        &self,
        launcher: Option<&str>,
        mut publication: Publication<'_>,
        outcome: &Receiver<Result<Roster>>,
        wait: Wait<'_>,
    ) -> Result<Roster> {
        let mut backoff = backoff();
        loop {
            let pause = backoff
                .next()
                .filter(|_| publication.needs_polling())
                .unwrap_or(LAUNCHER_POLL_INTERVAL);
            thread::park_timeout(wait.check()?.map_or(pause, |left| left.min(pause)));
            wait.poll();
            let polled = publication.poll_requests();
            match outcome.try_recv() {
                Ok(result) => return result,
                Err(TryRecvError::Disconnected) => bail!(Internal, "the cluster thread has ended"),
                Err(TryRecvError::Empty) => polled.and_then(|()| publication.answer())?,
            }
            if let Some(Ok(exits)) = launcher.map(ask_for_exits) {
                self.command(Command::Exits(exits));
            }
        }
    }

    /// The job that these ranks form a second time, on the same networks. A world of one needs none.
    pub fn duplicate(&self, broadcast: Broadcast) -> Option<Job> {
        let (addresses, roots) = self.networks.clone()?;
        let meeting = Meeting::Duplicate(Duplicate { addresses, roots, broadcast });
        Some(Job::new(self.rank, Some(self.size()), meeting))
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// Each rank's incarnation: a random number that distinguishes its process from any earlier or
    /// later one.
    pub fn incarnations(&self) -> Vec<u64> {
        self.roster.members.iter().map(|member| member.incarnation).collect()
    }

    /// The incarnation of this process, or of one of the job's ranks as of the last event.
    pub fn incarnation_of(&self, rank: Rank) -> u64 {
        self.roster.members.get(rank).unwrap_or(&self.me).incarnation
    }

    /// How often each rank had been replaced when this process joined, if it had.
    pub fn restarts(&self) -> BTreeMap<Rank, u32> {
        self.roster.admission.as_ref().map(|it| it.restarts.clone()).unwrap_or_default()
    }

    /// Whether any of the job's ranks is known to be on another host.
    pub fn spans_hosts(&self) -> bool {
        self.spans_hosts
    }

    /// The ranks that joined from this host, and what each may use there.
    pub fn neighbours(&self) -> BTreeMap<Rank, Allowance> {
        let groups = self.roster.neighbours.iter();
        groups.flat_map(|(it, ranks)| ranks.iter().map(|&rank| (rank, it.clone()))).collect()
    }

    /// Where the other ranks reach this one.
    pub fn addresses(&self) -> Addresses {
        self.me.addresses()
    }

    /// Where this rank reaches rank 0.
    pub fn root_ip(&self) -> IpAddr {
        let root = self.roster.members[0].addresses();
        root.seen_from(&self.addresses()).unwrap_or(root.main)
    }

    /// Returns a function that gives, for one of the job's ranks as they are now, what this process shows
    /// it on a provider's connection and what it must show. A [`Newcomer`](crate::Newcomer) brings its own.
    pub fn prover(&self) -> impl Fn(Rank) -> [[u8; 32]; 2] + Send + 'static {
        let secret = self.secret.clone();
        let members = self.roster.members.clone();
        let ours = self.me.incarnation;
        move |rank| {
            let theirs = members.get(rank).map_or(0, |it| it.incarnation);
            [provider_proof(&secret, ours, theirs), provider_proof(&secret, theirs, ours)]
        }
    }

    /// Asks rank 0 for a ticket that is valid for `lifetime`. A world of one begins to listen now.
    pub fn invite(
        &mut self,
        place: Place,
        lifetime: Duration,
        settings: &Settings,
    ) -> Result<Answer> {
        if self.thread.is_none() && !self.has_left {
            let bootstrap = Bootstrap::alone(self.secret.clone(), settings.ports)?;
            let entry = Entry { size: 1, ticket: None, launcher: None };
            self.enter(bootstrap, entry, settings, Instant::now(), Wait::FOREVER)?;
        }
        Ok(self.request(Request::Invite(place, lifetime)))
    }

    /// Asks rank 0 to let nobody else in with `ticket`.
    pub fn revoke(&self, ticket: &Ticket) -> Result<Answer> {
        let secret = ticket_secret(&self.secret, ticket.id());
        let is_ours = secret.expose() == ticket.secret().expose();
        ensure!(is_ours, InvalidArgument, "the ticket is of another job");
        Ok(self.request(Request::Revoke(ticket.id())))
    }

    /// Asks rank 0 to put out a process that has attached.
    pub fn detach(&self, rank: Rank) -> Answer {
        self.request(Request::Detach(rank))
    }

    fn request(&self, request: Request) -> Answer {
        let reply = Arc::<Promise<_>>::default();
        self.command(Command::Request(request, Reply(reply.clone())));
        Answer { reply, secret: self.secret.clone() }
    }

    /// Says that this rank can now deal with a process that was [listed](Event::Listed).
    pub fn acknowledge(&self, newcomer: Rank) {
        self.command(Command::Acknowledge(newcomer));
    }

    /// Sends a short message to `rank`, and starts monitoring that rank. Messages arrive once and
    /// in order, across resets and outages. One is lost only if the rank is reported down, which it
    /// also is if 64 MiB of them await its acknowledgement.
    pub fn send(&self, rank: Rank, message: Vec<u8>) {
        let incarnation = self.roster.members.get(rank).map(|it| it.incarnation);
        self.command(Command::Send(rank, incarnation, message));
    }

    /// Returns the next event, if there is one. Only once that has listed a rank's replacement does
    /// anything that is sent reach it.
    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.thread.as_ref()?.events.try_recv().ok()?;
        if let Event::Listed(newcomer) = &event
            && newcomer.rank < self.size()
        {
            Arc::make_mut(&mut self.roster.members)[newcomer.rank].incarnation =
                newcomer.incarnation;
        }
        Some(event)
    }

    /// How many times a link to another rank has been replaced, because it was reset or stuck.
    pub fn reconnections(&self) -> u64 {
        self.reconnections.load(Relaxed)
    }

    /// Has every peer count this process as gone, for this reason. It must still [depart](Self::depart).
    pub fn say_goodbye(&self, reason: Error) {
        self.command(Command::Leave(Some(reason)));
    }

    /// Begins to leave the job, and does not block. Peers are told `reason`, if there is one.
    pub fn depart(&mut self, reason: Option<Error>) -> Departure {
        self.command(Command::Leave(reason));
        self.claim = None;
        self.has_left = true;
        // It may hold a descriptor.
        self.on_event = Waker::noop().clone();
        Departure(self.thread.take())
    }

    fn command(&self, command: Command) {
        if let Some(thread) = &self.thread {
            thread.command(command);
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.depart(None).finish(Wait::within(LINGER));
    }
}

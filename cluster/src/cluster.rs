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
use tensorlane_base::{Error, ErrorKind, Promise, Rank, Result, Settings, Wait, bail, unparker};
use tensorlane_os::Bell;
use tensorlane_os::limits::explain_thread;
use tensorlane_topology::Allowance;

use crate::frame::{HostInfo, Member, Roster};
use crate::handshake::prove;
use crate::launcher::ask_for_exits;
use crate::meeting::{
    Bootstrap, Claim, Deadline, Introduction, Publication, backoff, find_job_size,
};
use crate::membership::{Event, Membership};
use crate::network::{Command, LINGER, Network, Notifiers};

/// How often a joining rank asks the launcher whether another rank has exited.
const LAUNCHER_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// This rank's membership of a job. Dropping it leaves the job.
pub struct Cluster {
    rank: Rank,
    roster: Roster,
    /// `None` in a world of one, and after leaving.
    thread: Option<NetworkThread>,
    secret: Secret,
    claim: Option<Claim>,
    /// Where this rank listens, and where it found rank 0. A world of one has neither.
    networks: Option<(Addresses, Vec<IpAddr>)>,
    reconnections: Arc<AtomicU64>,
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
        let incarnation = getrandom::u64().map_err(io::Error::from)?.max(1);
        let alone = Member { address: (Ipv4Addr::LOCALHOST, 0).into(), ipv6: None, incarnation };
        let roster = Roster { members: [alone].into(), neighbours: Default::default() };
        let mut cluster = Self {
            rank: 0,
            roster,
            thread: None,
            secret: "".into(),
            claim: None,
            networks: None,
            reconnections: Arc::default(),
        };
        let Some(job) = &settings.job else { return Ok(cluster) };
        let job_size = find_job_size(job, deadline)?;
        if job_size.size == 1 {
            return Ok(cluster);
        }
        let Bootstrap { roots, listeners, secret, publication } = introduction
            .0
            .map_or_else(|| Bootstrap::find(job, job_size, settings, deadline), Ok)?;
        cluster.rank = job.rank;
        cluster.secret = secret.clone();
        cluster.networks =
            Some((listeners.addresses, roots.iter().map(|root| root.ip()).collect()));
        let me =
            Member { address: listeners.address(), ipv6: listeners.addresses.ipv6, incarnation };
        let mut membership =
            Membership::new(job.rank, job_size.size, me, host_info, roots[0], settings);
        membership.handle_routes(&roots);
        membership.handle_delay(start.elapsed());
        let (joined, outcome) = mpsc::channel();
        let (events_in, events) = mpsc::channel();
        let on_joined = unparker();
        let _watch = wait.watch(|| on_joined.clone());
        let reconnections = cluster.reconnections.clone();
        let notifiers = Notifiers { joined, on_joined, events: events_in, on_event, reconnections };
        let bell = Bell::new()?;
        let (commands, commands_out) = mpsc::channel();
        let network =
            Network::new(membership, secret, roots, job_size.size, listeners, &bell, notifiers)?;
        let builder = thread::Builder::new().name("tl-cluster".into());
        let ended = Arc::<Promise<()>>::default();
        let guard = EndGuard(ended.clone());
        let run = move || {
            let _guard = guard;
            network.run(&commands_out);
        };
        let handle = builder.spawn(run).map_err(explain_thread)?;
        cluster.thread = Some(NetworkThread { commands, bell, events, handle, ended });

        match cluster.await_roster(job, publication, &outcome, wait) {
            Ok(roster) => cluster.roster = roster,
            Err(error) => {
                let is_cancelled = error.kind() == ErrorKind::Cancelled;
                cluster.depart((!is_cancelled).then(|| error.clone())).finish(wait.at_most(LINGER));
                return Err(error);
            }
        }
        cluster.claim = Claim::make(job);
        Ok(cluster)
    }

    /// Waits for the job to form. Meanwhile rank 0 serves its invitation, and each rank asks
    /// `tensorlane launch` which ranks have exited.
    fn await_roster(
        &self,
        job: &Job,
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
            if let Some(Ok(exits)) = job.launcher.as_deref().map(ask_for_exits) {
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

    /// The ranks that joined from this host, and what each may use there.
    pub fn neighbours(&self) -> BTreeMap<Rank, Allowance> {
        let groups = self.roster.neighbours.iter();
        groups.flat_map(|(it, ranks)| ranks.iter().map(|&rank| (rank, it.clone()))).collect()
    }

    /// Where the other ranks reach this one.
    pub fn addresses(&self) -> Addresses {
        self.roster.members[self.rank].addresses()
    }

    /// Where this rank reaches rank 0.
    pub fn root_ip(&self) -> IpAddr {
        let root = self.roster.members[0].addresses();
        root.seen_from(&self.addresses()).unwrap_or(root.main)
    }

    /// Returns a function that computes the token with which one rank authenticates to another on a
    /// provider's connection. The token depends on the secret and both incarnations, so no earlier
    /// or later process can use it.
    pub fn prover(&self) -> impl Fn(Rank, Rank) -> [u8; 32] + Send + 'static {
        let secret = self.secret.clone();
        let members = self.roster.members.clone();
        move |from, to| {
            let from = members[from].incarnation.to_le_bytes();
            let to = members[to].incarnation.to_le_bytes();
            prove(&secret, "provider", &[&from, &to])
        }
    }

    /// Sends a short message to `rank`, and starts monitoring that rank. Messages arrive once and
    /// in order, across resets and outages. One is lost only if the rank is reported down, which it
    /// also is if 64 MiB of them await its acknowledgement.
    pub fn send(&self, rank: Rank, message: Vec<u8>) {
        self.command(Command::Send(rank, message));
    }

    /// Returns the next event, if there is one.
    pub fn poll_event(&self) -> Option<Event> {
        self.thread.as_ref()?.events.try_recv().ok()
    }

    /// How many times a link to another rank has been replaced, because it was reset or stuck.
    pub fn reconnections(&self) -> u64 {
        self.reconnections.load(Relaxed)
    }

    /// Begins to leave the job, and does not block. Peers are told `reason`, if there is one.
    pub fn depart(&mut self, reason: Option<Error>) -> Departure {
        self.command(Command::Leave(reason));
        self.claim = None;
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

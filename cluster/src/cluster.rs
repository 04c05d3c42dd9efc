//! The handle that the rest of the runtime holds.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tensorlane_base::settings::Secret;
use tensorlane_base::{Error, Rank, Result, Settings, Wait, bail, unparker};
use tensorlane_os::Bell;
use tensorlane_topology::Allowance;

use crate::frame::{Lodging, Member, Roster};
use crate::handshake::prove;
use crate::launcher::ask_for_exits;
use crate::meeting::Venue;
use crate::membership::{Event, Membership};
use crate::network::{Command, Network, Outlets};

/// How often a joining rank asks its launcher whether it is waiting in vain.
const ASK_EVERY: Duration = Duration::from_millis(200);

/// This rank's place in a job. Dropping it leaves the job.
pub struct Cluster {
    rank: Rank,
    roster: Roster,
    /// `None` in a world of one, and after leaving.
    thread: Option<NetworkThread>,
    secret: Secret,
}

struct NetworkThread {
    commands: Sender<Command>,
    bell: Bell,
    events: Receiver<Event>,
    handle: JoinHandle<()>,
}

impl Cluster {
    /// Waits until every rank has joined. From then on `on_event` is woken whenever
    /// [`poll_event`](Self::poll_event) has something new.
    pub fn join(
        settings: &Settings,
        lodging: Lodging,
        wait: Wait<'_>,
        on_event: Waker,
    ) -> Result<Self> {
        let incarnation = getrandom::u64().map_err(io::Error::from)?.max(1);
        let alone = Member { address: (Ipv4Addr::LOCALHOST, 0).into(), incarnation };
        let roster = Roster { members: [alone].into(), neighbours: Default::default() };
        let mut cluster = Self { rank: 0, roster, thread: None, secret: "".into() };
        let Some(job) = settings.job.as_ref().filter(|job| job.size > 1) else {
            return Ok(cluster);
        };
        let Venue { root, listener, secret, notice: _notice } =
            Venue::find(job, settings.join_timeout, wait)?;
        (cluster.rank, cluster.secret) = (job.rank, secret.clone());
        let me = Member { address: listener.local_addr()?, incarnation };
        let membership = Membership::new(job.rank, job.size, (me, lodging), root, settings);
        let ((joined, outcome), (events_in, events)) = (mpsc::channel(), mpsc::channel());
        let on_joined = unparker();
        let _watch = wait.watch(|| on_joined.clone());
        let outlets = Outlets { joined, on_joined, events: events_in, on_event };
        let (bell, (commands, commands_out)) = (Bell::new()?, mpsc::channel());
        let network = Network::new(membership, secret, (root, job.size), listener, &bell, outlets)?;
        let builder = thread::Builder::new().name("tl-cluster".into());
        let handle = builder.spawn(move || network.run(&commands_out))?;
        cluster.thread = Some(NetworkThread { commands, bell, events, handle });

        cluster.roster = loop {
            thread::park_timeout(wait.check()?.map_or(ASK_EVERY, |left| left.min(ASK_EVERY)));
            wait.poll();
            match outcome.try_recv() {
                Ok(result) => break result?,
                Err(TryRecvError::Disconnected) => bail!(Internal, "the cluster thread has ended"),
                Err(TryRecvError::Empty) => {}
            }
            if let Some(Ok(exits)) = job.launcher.as_deref().map(ask_for_exits) {
                cluster.command(Command::Exits(exits));
            }
        };
        Ok(cluster)
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// By rank, what tells its process from any earlier or later one.
    pub fn incarnations(&self) -> Vec<u64> {
        self.roster.members.iter().map(|member| member.incarnation).collect()
    }

    /// The ranks that joined from this host, and what each may use there.
    pub fn neighbours(&self) -> BTreeMap<Rank, Allowance> {
        let groups = self.roster.neighbours.iter();
        groups.flat_map(|(it, ranks)| ranks.iter().map(|&rank| (rank, it.clone()))).collect()
    }

    /// Where the other ranks reach this one.
    pub fn ip(&self) -> IpAddr {
        self.roster.members[self.rank].address.ip()
    }

    /// Computes what one rank shows another when they connect other than by a link. It depends on
    /// the secret and on both incarnations, so it admits no other process, earlier or later.
    pub fn prover(&self) -> impl Fn(Rank, Rank) -> [u8; 32] + Send + 'static {
        let (secret, members) = (self.secret.clone(), self.roster.members.clone());
        move |from, to| {
            let [from, to] = [from, to].map(|rank| members[rank].incarnation.to_le_bytes());
            prove(&secret, "provider", &[&from, &to])
        }
    }

    /// Sends a short message to `rank`, and from now on reports if that rank is down. The message
    /// is lost only then.
    pub fn send(&self, rank: Rank, message: Vec<u8>) {
        self.command(Command::Send(rank, message));
    }

    /// The next piece of news, if any.
    pub fn poll_event(&self) -> Option<Event> {
        self.thread.as_ref()?.events.try_recv().ok()
    }

    /// Says goodbye, or why this rank gives up, and closes every link.
    pub fn leave(&mut self, reason: Option<Error>) {
        self.command(Command::Leave(reason));
        if let Some(thread) = self.thread.take() {
            // A panic there has been printed already, and there is nothing left to undo.
            let _ = thread.handle.join();
        }
    }

    fn command(&self, command: Command) {
        if let Some(thread) = self.thread.as_ref().filter(|it| it.commands.send(command).is_ok()) {
            thread.bell.ring();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.leave(None);
    }
}

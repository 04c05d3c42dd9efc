//! Ranks in one process, each with a provider, and memory to move between them.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use tensorlane_base::settings::{Job, Meeting};
use tensorlane_base::{Rank, Result, Settings, Transport};
use tensorlane_tensor::{BufferMut, Memory, Place};
use tensorlane_transport::{
    Event, MAX_MESSAGE, Proofs, Provider, Read, Region, Remains, Segment, Span,
};

/// Makes a provider for a rank, with a limit on the size of one read.
pub type Make = fn(Rank, usize) -> Box<dyn Provider>;

/// Long enough that only a hang reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Node {
    pub rank: Rank,
    pub provider: Box<dyn Provider>,
    pub messages: VecDeque<(Rank, Vec<u8>)>,
    pub reads: VecDeque<(usize, BufferMut, Result<()>)>,
    pub connected: Vec<Rank>,
    pub failed: Vec<Rank>,
    /// How many reads had ended when the latest connection failed.
    pub reads_before_failure: usize,
    pub revoked: Vec<Rank>,
    /// Of each wire that has broken. Unless it `keeps_reads` there, those are among `reads`, with
    /// the error.
    pub remains: Vec<Remains>,
    pub keeps_reads: bool,
    /// What `until` has yet to carry to other nodes.
    signals: VecDeque<(Rank, Vec<u8>)>,
    sleeper: Poll,
}

pub struct WholeRegion(pub Arc<Region>);

// SAFETY: the region is made for this owner, and no other buffer is made from it.
unsafe impl Memory for WholeRegion {
    fn bytes(&self) -> NonNull<[u8]> {
        self.0.bytes()
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn place(&self) -> Option<Place> {
        Some(Place { region: self.0.id(), offset: 0 })
    }
}

pub fn proofs(ours: Rank, theirs: Rank) -> Proofs {
    let proof = |from: Rank, to: Rank| [(from * 16 + to) as u8; 32];
    Proofs { ours: proof(ours, theirs), theirs: proof(theirs, ours) }
}

impl Node {
    pub fn new(make: Make, rank: Rank, max_read: usize) -> Self {
        let provider = make(rank, max_read);
        let sleeper = Poll::new().unwrap();
        for fd in provider.wake_fd().into_iter().chain(provider.control_fd()) {
            sleeper.registry().register(&mut SourceFd(&fd), Token(0), Interest::READABLE).unwrap();
        }
        Self {
            rank,
            provider,
            messages: VecDeque::new(),
            reads: VecDeque::new(),
            connected: Vec::new(),
            failed: Vec::new(),
            reads_before_failure: 0,
            revoked: Vec::new(),
            remains: Vec::new(),
            keeps_reads: false,
            signals: VecDeque::new(),
            sleeper,
        }
    }

    /// Collects events until there are none, and says whether there were any.
    pub fn drain(&mut self) -> bool {
        self.provider.handle_control();
        std::iter::from_fn(|| self.step().then_some(())).count() > 0
    }

    /// Collects one event, and says whether there was one.
    pub fn step(&mut self) -> bool {
        let mut message = [0; MAX_MESSAGE];
        let Some(event) = self.provider.poll(&mut message) else { return false };
        match event {
            Event::Connected { peer } => self.connected.push(peer),
            Event::Message { peer, len } => {
                assert!(!self.failed.contains(&peer), "a message came after the failure");
                self.messages.push_back((peer, message[..len].to_vec()));
            }
            Event::Read { token, into, result } => self.reads.push_back((token, into, result)),
            Event::Failed { peer, .. } => self.note_end(peer),
            Event::Broken { peer, error, mut remains } => {
                self.note_end(peer);
                let reads = remains.reads.extract_if(.., |_| !self.keeps_reads);
                self.reads.extend(reads.map(|it| (it.token, it.into, Err(error.clone()))));
                self.remains.push(*remains);
            }
            Event::Revoked { peer } => self.revoked.push(peer),
            Event::Signal { peer, bytes } => self.signals.push_back((peer, bytes)),
            Event::Task(task) => task(),
            Event::Changed { .. } | Event::Busy => {}
        }
        true
    }

    fn note_end(&mut self, peer: Rank) {
        self.failed.push(peer);
        self.reads_before_failure = self.reads.len();
    }

    /// Makes it ready to connect to the same peers again.
    pub fn forget_wires(&mut self) {
        self.connected.clear();
        self.failed.clear();
        self.signals.clear();
    }

    /// Waits for `done` as the interface prescribes: arm, poll once more, sleep. A lost wake-up
    /// fails the test.
    pub fn sleep_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let mut events = Events::with_capacity(4);
        while !done(self) {
            self.provider.arm();
            if self.drain() {
                continue;
            }
            if done(self) {
                return;
            }
            if self.sleeper.poll(&mut events, Some(TIMEOUT)).is_ok() {
                assert!(!events.is_empty(), "rank {} was never woken", self.rank);
            }
        }
    }

    /// A registered region of `len` bytes.
    pub fn buffer(&mut self, len: usize) -> BufferMut {
        self.register(Region::new(len).unwrap())
    }

    pub fn register(&mut self, region: Region) -> BufferMut {
        let region = Arc::new(region);
        self.provider.register(&region).unwrap();
        BufferMut::owning(WholeRegion(region))
    }
}

/// Polls every node until `done`.
pub fn until<const N: usize>(
    mut nodes: [&mut Node; N],
    mut done: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let start = Instant::now();
    while !done(&mut nodes) {
        assert!(start.elapsed() < TIMEOUT, "no progress");
        for index in 0..N {
            nodes[index].drain();
            let from = nodes[index].rank;
            while let Some((to, bytes)) = nodes[index].signals.pop_front() {
                let node = nodes.iter_mut().find(|node| node.rank == to);
                node.into_iter().for_each(|node| node.provider.handle_signal(from, &bytes));
            }
        }
    }
}

pub fn connect(a: &mut Node, b: &mut Node) {
    let address_a = a.provider.open(b.rank, proofs(a.rank, b.rank)).unwrap();
    let address_b = b.provider.open(a.rank, proofs(b.rank, a.rank)).unwrap();
    a.provider.connect(b.rank, &address_b).unwrap();
    b.provider.connect(a.rank, &address_a).unwrap();
    a.provider.greet(b.rank);
    b.provider.greet(a.rank);
    until([a, b], |[a, b]| a.connected.contains(&b.rank) && b.connected.contains(&a.rank));
}

pub fn pair(make: Make, max_read: usize) -> (Node, Node) {
    let mut a = Node::new(make, 0, max_read);
    let mut b = Node::new(make, 1, max_read);
    connect(&mut a, &mut b);
    (a, b)
}

pub fn random_bytes(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// Puts random bytes in a new region of `owner`'s and makes them readable by `reader`.
pub fn offer(owner: &mut Node, reader: &mut Node, len: usize) -> (BufferMut, Span) {
    let mut source = owner.buffer(len);
    source.copy_from_slice(&random_bytes(len, len));
    let span = expose(owner, reader, source.place().unwrap().region, len);
    (source, span)
}

/// Makes a registered region of `owner`'s readable by `reader`, and gives its first `len` bytes.
pub fn expose(owner: &mut Node, reader: &mut Node, region: u64, len: usize) -> Span {
    until([owner, reader], |[owner, reader]| owner.provider.expose(reader.rank, region).unwrap());
    until([owner, reader], |[owner, reader]| owner.provider.send(reader.rank, b"offer"));
    until([owner, reader], |[_, reader]| reader.messages.pop_front().is_some());
    Span { region, offset: 0, len }
}

pub fn read_of(token: usize, into: BufferMut, from: Span) -> Read {
    Read { token, into, segments: [Segment { from, at: 0 }].into() }
}

/// Posts `read` and waits for its completion.
pub fn complete(owner: &mut Node, reader: &mut Node, read: Read) -> (BufferMut, Result<()>) {
    assert!(reader.provider.read(owner.rank, read).is_ok());
    until([owner, reader], |[_, reader]| !reader.reads.is_empty());
    reader.reads.pop_front().map(|(_, into, result)| (into, result)).unwrap()
}

/// The environment's settings, for a job of four.
pub fn settings(max_read: usize) -> Settings {
    let meeting = Meeting::Given { address: String::new(), secret: "".into() };
    let job = Job::new(0, Some(4), meeting);
    Settings { max_read, job: Some(job), ..Settings::from_env().unwrap().0 }
}

/// Waits until all that `from` has sent has arrived. Soft-RoCE and ofi need the receiver to poll.
pub fn flush(from: &mut Node, to: &mut Node) {
    from.provider.begin_close();
    match from.provider.transport() {
        Transport::SoftRoce | Transport::Ofi => {
            until([from, to], |[from, to]| from.provider.is_flushed(to.rank))
        }
        _ => from.sleep_until(|from| from.provider.is_flushed(to.rank)),
    }
}

/// A queue pair has to be told that its peer has gone. Other transports must find out.
pub fn report_gone(node: &mut Node, peer: Rank) {
    if matches!(node.provider.transport(), Transport::Verbs | Transport::SoftRoce | Transport::Ofi)
    {
        node.provider.hang_up(peer);
    }
}

/// As a caller does that has memory on offer to a peer which it has lost.
pub fn revoke(node: &mut Node, peer: Rank) {
    node.provider.disconnect(peer);
    node.provider.revoke(peer);
}

//! What all of a rank's connections share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Rank, complain, contain};
use tensorlane_memory_registry::Arena;
use tensorlane_transport::{MAX_MESSAGE, MessageBuffer, Proofs, Provider};

use super::providers::Providers;
use super::signal::Signal;
use super::undelivered::Undelivered;
use crate::job::Job;

/// While any connection waits for time to pass, each is told when this much has. Counting these, and
/// not reading a clock, lets a job that is stopped as a whole survive.
pub const TICK: Duration = Duration::from_millis(100);

/// One fault of the network can strike every peer, so only this many changes go to standard error.
const MAX_ANNOUNCEMENTS: usize = 100;

pub struct Config {
    pub rank: Rank,
    pub size: usize,
    pub offer_limit: usize,
    /// How many tensors one rank may have yet to receive before a send of the user's waits.
    pub send_window: usize,
    /// Touching, pinning or copying more bytes than this is left to a job.
    pub slow_from: usize,
    /// Whether the user named the transport.
    pub by_name: bool,
    /// How long a pair goes on trying to connect.
    pub patience: Duration,
    /// After so many wires in a row have broken on the same transfer, the pair gives up.
    pub fruitless_wires: usize,
    /// For the job's ranks, as they were when this process joined.
    pub proofs: Box<dyn Fn(Rank) -> Proofs + Send>,
    /// How often each of those had been replaced, if it had.
    pub restarts: BTreeMap<Rank, u32>,
}

pub struct Context {
    pub config: Config,
    pub providers: Providers,
    /// The proofs for the processes that have come since.
    pub newcomers: BTreeMap<Rank, Proofs>,
    /// Where a message is encoded.
    pub(super) scratch: Box<MessageBuffer>,
    /// The peers with notices or a backlog to send.
    pub(super) unflushed: Vec<Rank>,
    pub signals: VecDeque<(Rank, Signal)>,
    pub jobs: VecDeque<Job>,
    /// There is work that no provider will announce.
    pub needs_poll: bool,
    pub is_closing: bool,
    /// Why the job is about to be aborted, or has been.
    pub abort_cause: Option<Error>,
    pub(super) has_warned_of_fallback: bool,
    announcements: usize,
    /// The peers whose connections need ticks.
    pub ticking: BTreeSet<Rank>,
    /// That was empty, and whoever gives the ticks has yet to hear that it is not.
    pub needs_timer: bool,
    /// How many messages have been looked for with no look at anything else.
    pub lines_in_a_row: u32,
    pub totals: Totals,
    pub undelivered: Undelivered,
}

/// Of the tensors between this rank and others, the runtime's own messages among them.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub reads: u64,
    pub bytes_read: u64,
    /// Changes whenever memory that the user has sent may have been freed.
    pub releases: u64,
    /// Changes whenever a request that has an `Ending` ends.
    pub endings: u64,
    /// The calls from any rank that have been made.
    pub wildcard_calls: u64,
    /// How often a pair has gone on over a new wire of the same provider, a worse one and a better one.
    pub reconnections: u64,
    pub fallbacks: u64,
    pub upgrades: u64,
}

impl Context {
    pub fn new(config: Config, arena: Arena, providers: Vec<Box<dyn Provider>>) -> Self {
        Self {
            providers: Providers::new(providers, arena, config.slow_from),
            undelivered: Undelivered::new(config.size),
            config,
            newcomers: BTreeMap::new(),
            scratch: Box::new([0; MAX_MESSAGE]),
            unflushed: Vec::new(),
            signals: VecDeque::new(),
            jobs: VecDeque::new(),
            needs_poll: false,
            is_closing: false,
            abort_cause: None,
            has_warned_of_fallback: false,
            announcements: 0,
            ticking: BTreeSet::new(),
            needs_timer: false,
            lines_in_a_row: 0,
            totals: Totals::default(),
        }
    }

    pub fn proofs(&self, peer: Rank) -> Proofs {
        self.newcomers.get(&peer).copied().unwrap_or_else(|| (self.config.proofs)(peer))
    }

    #[inline]
    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// Tells the user once of a change in how `peer` is reached: in the log if there is one, and
    /// otherwise on standard error.
    pub fn announce(&mut self, peer: Rank, how: &str) {
        let mut is_logged = false;
        contain(|| {
            is_logged = tracing::enabled!(tracing::Level::WARN);
            tracing::warn!(peer, "{how}");
        });
        self.announcements += usize::from(!is_logged);
        let rest = match self.announcements {
            _ if is_logged => return,
            ..MAX_ANNOUNCEMENTS => "",
            MAX_ANNOUNCEMENTS => "; further changes are only counted",
            _ => return,
        };
        complain(format_args!("warning: rank {} to rank {peer}: {how}{rest}", self.config.rank));
    }

    /// The cause of an abort comes before whatever follows from it.
    pub fn first_cause(&self, error: Error) -> Error {
        self.abort_cause.clone().unwrap_or(error)
    }

    /// Names this rank as the cause of a provider's `error`, if that is a limit of this process.
    pub fn own_if_limit(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::ResourceExhausted => error.caused_by(self.config.rank),
            _ => error,
        }
    }
}

//! What the machine does when a process attaches to the job, or replaces one of its ranks.
//!
//! Providers know a peer by its rank. So a replacement gets a connection only once the last one has been
//! removed, which waits until the old process can no longer read our memory. What it publishes can be
//! read from then on. Sends and receives go on failing until the program accepts it.

use std::time::Duration;

use tensorlane_base::{Error, Rank, error};
use tensorlane_cluster::Newcomer;
use tensorlane_transport::Proofs;

use super::state::{Machine, Succession};
use crate::connection::{Signal, TICK};

/// The most events that are handled while looking for the last of an old connection's.
const MOST_DRAINED: usize = 256;
/// The most signals that are kept for a replacement. Before it has had an answer it sends one or two.
const MOST_SIGNALS: usize = 64;

impl Machine {
    /// The cluster has listed a process. It is to be told when this gives [`poll_ready`](Self::poll_ready).
    pub fn handle_listed(&mut self, newcomer: Newcomer) {
        let Newcomer { rank, replaces, proofs: [ours, theirs], .. } = newcomer;
        self.transfers.context.needs_poll = true;
        self.transfers.context.newcomers.insert(rank, Proofs { ours, theirs });
        match replaces {
            Some((restarts, cause)) => self.replace(rank, restarts, cause),
            None => {
                self.transfers.peers.add_attached(rank);
                self.coordinate(|it| it.handle_attached(rank));
                self.ready.push(rank);
            }
        }
        if let Some(cause) = self.coordinator().why_aborted().cloned() {
            self.successions.remove(&rank);
            self.lose(rank, cause);
        }
    }

    /// The newcomer has joined.
    pub fn handle_announced(&mut self, rank: Rank) {
        self.coordinate(|it| it.handle_announced(rank));
    }

    fn replace(&mut self, rank: Rank, restarts: u32, cause: Error) {
        self.coordinate(|it| it.handle_down(rank, &cause));
        self.lose(rank, cause);
        let cause = self.transfers.loss(rank);
        self.receiver().forget_rank(rank, &cause);
        // The cluster would carry these to the new process.
        self.transfers.context.signals.retain(|(to, _)| *to != rank);
        self.coordinate(|it| it.handle_replaced(rank, restarts, &cause));
        let refusal = self.coordinator().turnover().why_unaccepted(rank).cloned().unwrap_or(cause);
        self.transfers.peers.await_acceptance(&mut self.transfers.context, rank, refusal);
        self.successions.insert(rank, Succession::default());
    }

    /// Keeps a signal of a replacement that has no connection yet. Any other comes back.
    pub(super) fn hold_signal(&mut self, rank: Rank, signal: Signal) -> Option<Signal> {
        let Some(succession) = self.successions.get_mut(&rank) else { return Some(signal) };
        if let Signal::Coordination(_) = signal {
            return Some(signal);
        }
        succession.signals.extend((succession.signals.len() < MOST_SIGNALS).then_some(signal));
        None
    }

    /// Whether [`seat_replacements`](Self::seat_replacements) has anything to do.
    pub fn has_successions(&self) -> bool {
        !self.successions.is_empty()
    }

    /// Whether a replacement of `rank` waits until the last process can no longer read our memory.
    pub fn has_succession(&self, rank: Rank) -> bool {
        self.successions.contains_key(&rank)
    }

    /// Lets each replacement connect whose rank's last connection has been removed.
    pub fn seat_replacements(&mut self) {
        // A provider may still hold events of the old wires, which name only the rank.
        if !self.has_successions() || (0..MOST_DRAINED).all(|_| self.poll()) {
            return;
        }
        let peers = &mut self.transfers.peers;
        let seated = self.successions.keys().copied().filter(|&rank| peers.readmit(rank));
        for rank in Vec::from_iter(seated) {
            let signals = self.successions.remove(&rank).unwrap_or_default().signals;
            self.forget_names(rank);
            signals.into_iter().for_each(|signal| self.handle_signal(rank, signal));
            self.ready.push(rank);
            self.coordinate(|it| it.note_change());
        }
    }

    /// Tells a replacement that has waited too long to connect why it cannot.
    pub(super) fn tick_successions(&mut self) {
        let context = &mut self.transfers.context;
        let waiting = self.successions.iter_mut().filter(|(_, it)| !it.signals.is_empty());
        for (&rank, succession) in waiting {
            succession.waited += TICK;
            if succession.waited > context.config.patience {
                let error = error!(
                    Unavailable,
                    "the last process of rank {rank} can still read the memory of rank {}; is it \
                     only stopped? End it, and start rank {rank} again",
                    context.config.rank
                );
                context.signals.push_back((rank, Signal::Dropped((&error).into())));
                succession.signals = vec![Signal::Dropped((&error).into())];
                succession.waited = Duration::ZERO;
            }
        }
    }

    /// The next newcomer that this rank has become able to deal with.
    pub fn poll_ready(&mut self) -> Option<Rank> {
        self.ready.pop()
    }

    /// Has sends and receives with `rank` mean its replacement. Says false unless one waits for that.
    pub fn accept(&mut self, rank: Rank) -> bool {
        if self.has_succession(rank) || !self.coordinate(|it| it.accept(rank)) {
            return false;
        }
        self.transfers.peers.accept(rank);
        self.transfers.context.undelivered.excuse(rank);
        self.receiver().release_withheld(rank);
        true
    }
}

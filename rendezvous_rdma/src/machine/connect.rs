//! Choosing a transport for a pair of ranks on first use.
//!
//! Both ends try their lanes in the same order. Each sends its address for the lane over the
//! cluster's link, says when it has joined its end to the other's, and then whether the lane works.
//! Either end's refusal moves both to the next. The two ends do the same thing, so it does not
//! matter who starts or if both do.

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::TRANSPORT;
use tensorlane_base::{Error, Rank, Report, Result, Transport, error};

use super::Machine;
use super::board::Question;
use super::peer::Stage;

/// A message that travels over the cluster's link.
#[derive(Debug, Serialize, Deserialize)]
pub enum Signal {
    Address(Protocol, Vec<u8>),
    Listening(Protocol),
    Connected(Protocol),
    Refused(Protocol, String),
    /// Each with the caller's number for the call.
    Question(u64, Question),
    GivingUp(u64, Question),
    Answer(u64, Result<Vec<u8>, Report>),
    /// The job is about to be aborted, for this reason.
    Warning(u64, Report),
    Abort,
    /// The sender has ended the connection, for this reason.
    Dropped(Report),
}

/// What a lane speaks, in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Protocol {
    Shm,
    /// `verbs` and `soft-roce` understand each other.
    Rdma,
    Tcp,
}

impl Protocol {
    pub(super) fn of(transport: Transport) -> Self {
        match transport {
            Transport::Shm => Self::Shm,
            Transport::Tcp => Self::Tcp,
            _ => Self::Rdma,
        }
    }
}

/// The transport between two ranks, and why it is that one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The transport.
    pub transport: Transport,
    /// Why it was chosen, for a person to read.
    pub reason: String,
}

impl Machine {
    /// Starts connecting to `rank`, if this is the first use of it.
    #[inline]
    pub(super) fn connect(&mut self, rank: Rank) {
        if self.peers[rank].stage == Stage::Unknown && rank != self.config.rank {
            self.try_lane(rank, 0);
        }
    }

    /// The route to another rank, or `None` while it is being chosen.
    pub fn route(&mut self, rank: Rank) -> Result<Option<Route>> {
        self.check_rank(rank)?;
        if rank == self.config.rank {
            return Err(error!(InvalidArgument, "rank {rank} needs no transport to itself"));
        }
        self.connect(rank);
        let peer = &self.peers[rank];
        if peer.stage != Stage::Ready {
            return peer.check().map(|()| None);
        }
        let mut reasons = match &peer.refusals[..] {
            _ if self.config.by_name => vec!["it was asked for by name".into()],
            [] => vec!["it is the first choice, and it connected".into()],
            refusals => refusals.to_vec(),
        };
        let provider = &self.lanes[peer.lane].provider;
        reasons.extend(provider.describe(rank));
        Ok(Some(Route { transport: provider.transport(), reason: reasons.join("; ") }))
    }

    /// See [`Provider::troubles`](tensorlane_verbs::Provider::troubles).
    pub fn troubles(&self, rank: Rank) -> Result<Option<Vec<String>>> {
        self.check_rank(rank)?;
        Ok(match &self.peers[rank] {
            peer if peer.stage == Stage::Ready => self.lanes[peer.lane].provider.troubles(rank),
            _ => Some(Vec::new()),
        })
    }

    /// Whether `rank` is known to read by a network, which needs no memory that it can map.
    pub fn reads_private_memory(&self, rank: Rank) -> bool {
        let peer = &self.peers[rank];
        let settled = matches!(peer.stage, Stage::Ready | Stage::Trying { ours: true, .. });
        settled && self.lanes[peer.lane].protocol != Protocol::Shm
    }

    pub(super) fn is_negotiating(&self, rank: Rank) -> bool {
        matches!(self.peers[rank].stage, Stage::Trying { .. })
    }

    #[cold]
    fn try_lane(&mut self, rank: Rank, lane: usize) {
        let peer = &mut self.peers[rank];
        let Some(next) = self.lanes.get_mut(lane) else {
            let why = peer.refusals.join("; ");
            return self
                .lose(rank, error!(Unavailable, "no transport reaches rank {rank} ({why})"));
        };
        (peer.lane, peer.stage) = (lane, Stage::Trying { ours: false, theirs: false });
        self.tried = self.tried.max(lane + 1);
        self.polls_sockets |=
            matches!(next.provider.transport(), Transport::Tcp | Transport::SoftRoce);
        match next.provider.open(rank, (self.config.proofs)(rank)) {
            Ok(ours) => self.signals.push_back((rank, Signal::Address(next.protocol, ours))),
            Err(error) => self.refuse(rank, &error),
        }
    }

    pub(super) fn refuse(&mut self, rank: Rank, why: &Error) {
        let protocol = self.lanes[self.peers[rank].lane].protocol;
        let why = format!("on rank {}, {why}", self.config.rank);
        self.signals.push_back((rank, Signal::Refused(protocol, why.clone())));
        self.pass_over(rank, &why);
    }

    fn pass_over(&mut self, rank: Rank, why: &str) {
        let lane = self.peers[rank].lane;
        let provider = &mut self.lanes[lane].provider;
        provider.disconnect(rank);
        self.peers[rank].refusals.push(format!("not {}, because {why}", provider.transport()));
        self.try_lane(rank, lane + 1);
    }

    /// The protocol being tried with `rank`.
    fn trying(&self, rank: Rank) -> Option<Protocol> {
        self.is_negotiating(rank).then(|| self.lanes[self.peers[rank].lane].protocol)
    }

    fn handle_address(&mut self, rank: Rank, protocol: Protocol, address: &[u8]) {
        let other = |rank| format!("rank {rank} is set to another transport ({TRANSPORT})");
        if self.lanes.iter().all(|lane| lane.protocol != protocol) {
            self.signals.push_back((rank, Signal::Refused(protocol, other(self.config.rank))));
        }
        self.connect(rank);
        while self.trying(rank).is_some_and(|ours| ours < protocol) {
            self.pass_over(rank, &other(rank));
        }
        if self.trying(rank) == Some(protocol) {
            match self.lanes[self.peers[rank].lane].provider.connect(rank, address) {
                Ok(()) => self.signals.push_back((rank, Signal::Listening(protocol))),
                Err(error) => self.refuse(rank, &error),
            }
        }
    }

    pub fn handle_signal(&mut self, rank: Rank, signal: Signal) {
        self.stirred = true;
        if let Signal::Refused(..) = signal {
            self.connect(rank);
        }
        let (trying, lane) = (self.trying(rank), self.peers[rank].lane);
        match signal {
            Signal::Address(protocol, address) => self.handle_address(rank, protocol, &address),
            Signal::Listening(it) if trying == Some(it) => self.lanes[lane].provider.greet(rank),
            Signal::Connected(it) if trying == Some(it) => self.confirm(rank, false, true),
            Signal::Refused(it, why) if trying == Some(it) => self.pass_over(rank, &why),
            Signal::Question(call, Question::Devices) => {
                self.signal(rank, Signal::Answer(call, Ok(self.config.description.clone())));
            }
            Signal::Question(call, it) => {
                self.with_board(|board| board.handle_question((rank, call), it))
            }
            Signal::GivingUp(call, it) => {
                self.with_board(|board| board.handle_giving_up((rank, call), &it))
            }
            Signal::Answer(call, it) => self.questions.handle_answer(call, it.map_err(Into::into)),
            Signal::Warning(call, cause) => self.handle_warning(rank, call, cause.into()),
            Signal::Abort => self.handle_abort(),
            Signal::Dropped(report) => {
                let error = Error::from(report);
                let why = format_args!("rank {rank} ended the connection: {error}");
                self.hang_up(rank, Error::new(error.kind(), why));
            }
            // It crossed with our own refusal of that lane.
            _ => {}
        }
    }

    pub(super) fn handle_connected(&mut self, rank: Rank, lane: usize) {
        if self.is_negotiating(rank) && self.peers[rank].lane == lane {
            self.signals.push_back((rank, Signal::Connected(self.lanes[lane].protocol)));
            self.confirm(rank, true, false);
        }
    }

    fn confirm(&mut self, rank: Rank, here: bool, there: bool) {
        let stage = &mut self.peers[rank].stage;
        if let Stage::Trying { ours, theirs } = *stage {
            let (ours, theirs) = (ours || here, theirs || there);
            *stage = if ours && theirs { Stage::Ready } else { Stage::Trying { ours, theirs } };
            if ours && theirs {
                let transport = self.lanes[self.peers[rank].lane].provider.transport();
                tracing::info!(peer = rank, %transport, "connected");
            }
        }
    }
}

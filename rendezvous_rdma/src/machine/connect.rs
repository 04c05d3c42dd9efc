//! Choosing a transport for a pair of ranks on first use.
//!
//! Both ends try their lanes in the same order. Each sends its address for the lane over the
//! cluster's link, says when it has joined its end to the other's, and then whether the lane works.
//! Either end's refusal moves both to the next. The two ends do the same thing, so it does not
//! matter who starts or if both do.
//!
//! With no lane left, each end says so. One that was stopped by a limit of its process says which, and
//! the other waits for that word, since all that it saw for itself was a connection that broke.

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::TRANSPORT;
use tensorlane_base::{
    Error, ErrorKind, Rank, Report, Result, Transport, complain, contain, error,
};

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
    /// The sender has passed over RDMA, though its host has a device.
    HasDevice,
    /// The sender has no lane left, with the limit of its process that refused the last, if one did.
    NoLaneLeft(Option<Report>),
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
    /// If it is slower than one that both ends have: which it is, and why.
    #[doc(hidden)]
    pub fallback: Option<String>,
}

/// What has come of the lanes that were passed over for a peer.
#[derive(Default)]
pub struct Refusals {
    reasons: Vec<String>,
    /// The limit of this process that refused the latest lane, if one did.
    our_limit: Option<Error>,
    we_have_no_lane: bool,
    /// The peer's `NoLaneLeft`.
    they_have_no_lane: Option<Option<Report>>,
    /// Why RDMA was passed over, if this host has a device.
    why_not_rdma: Option<String>,
    they_have_device: bool,
    fallback: Option<String>,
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
        let mut reasons = match &peer.refusals.reasons[..] {
            _ if self.config.by_name => vec!["it was asked for by name".into()],
            [] => vec!["it is the first choice, and it connected".into()],
            refusals => refusals.to_vec(),
        };
        let provider = &self.lanes[peer.lane].provider;
        reasons.extend(provider.describe(rank));
        let fallback = peer.refusals.fallback.clone();
        Ok(Some(Route { transport: provider.transport(), reason: reasons.join("; "), fallback }))
    }

    /// See [`Provider::troubles`](tensorlane_transport::Provider::troubles).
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
            peer.stage = Stage::Trying { ours: false, theirs: false };
            peer.refusals.we_have_no_lane = true;
            let limit = peer.refusals.our_limit.as_ref().map(Report::from);
            self.signals.push_back((rank, Signal::NoLaneLeft(limit)));
            return self.fail_if_unreachable(rank);
        };
        peer.lane = lane;
        peer.stage = Stage::Trying { ours: false, theirs: false };
        self.tried = self.tried.max(lane + 1);
        self.polls_sockets |=
            matches!(next.provider.transport(), Transport::Tcp | Transport::SoftRoce);
        match next.provider.open(rank, (self.config.proofs)(rank)) {
            Ok(ours) => self.signals.push_back((rank, Signal::Address(next.protocol, ours))),
            Err(error) => self.refuse(rank, &error),
        }
    }

    /// Fails `rank` if we have no lane left and know whom to blame.
    fn fail_if_unreachable(&mut self, rank: Rank) {
        let refusals = &self.peers[rank].refusals;
        let limited = |limit: Error, who: Rank| {
            limit
                .context(format_args!("cannot connect to rank {rank}: on rank {who}"))
                .caused_by(who)
        };
        let error = match (&refusals.our_limit, &refusals.they_have_no_lane) {
            _ if !refusals.we_have_no_lane => return,
            (Some(limit), _) => limited(limit.clone(), self.config.rank),
            (None, Some(Some(limit))) => limited(limit.clone().into(), rank),
            (None, Some(None)) => {
                let why = refusals.reasons.join("; ");
                error!(Unavailable, "no transport reaches rank {rank} ({why})")
            }
            (None, None) => return,
        };
        self.lose(rank, error);
    }

    /// Names this rank as the cause of a provider's `error`, if that is a limit of this process.
    pub(super) fn own_if_limit(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::ResourceExhausted => error.caused_by(self.config.rank),
            _ => error,
        }
    }

    pub(super) fn refuse(&mut self, rank: Rank, why: &Error) {
        let Some(protocol) = self.trying(rank) else { return };
        let limit = (why.kind() == ErrorKind::ResourceExhausted).then(|| why.clone());
        let why = format!("on rank {}, {why}", self.config.rank);
        self.signals.push_back((rank, Signal::Refused(protocol, why.clone())));
        self.pass_over(rank, &why, limit);
    }

    fn pass_over(&mut self, rank: Rank, why: &str, our_limit: Option<Error>) {
        let peer = &mut self.peers[rank];
        let lane = &mut self.lanes[peer.lane];
        lane.provider.disconnect(rank);
        let refusals = &mut peer.refusals;
        refusals.reasons.push(format!("not {}, because {why}", lane.provider.transport()));
        if lane.protocol == Protocol::Shm && our_limit.is_some() {
            refusals.fallback = Some(format!("by a network and not by shm, because {why}"));
        }
        refusals.our_limit = our_limit;
        if lane.provider.has_rdma_device() {
            refusals.why_not_rdma = Some(why.into());
            self.signals.push_back((rank, Signal::HasDevice));
        }
        let next = peer.lane + 1;
        self.try_lane(rank, next);
    }

    /// The protocol being tried with `rank`.
    fn trying(&self, rank: Rank) -> Option<Protocol> {
        let peer = &self.peers[rank];
        let is_trying = self.is_negotiating(rank) && !peer.refusals.we_have_no_lane;
        is_trying.then(|| self.lanes[peer.lane].protocol)
    }

    /// Warns of the first peer that is reached more slowly than both ends allow. One fault usually
    /// strikes many pairs, so `route` and `doctor` are left to tell of the rest.
    #[cold]
    fn announce_fallback(&mut self, rank: Rank) {
        let refusals = &mut self.peers[rank].refusals;
        if let Some(why) = refusals.why_not_rdma.as_ref().filter(|_| refusals.they_have_device) {
            refusals.fallback =
                Some(format!("by tcp, though both ends have an RDMA device, because {why}"));
        }
        if let Some(how) = &refusals.fallback
            && !std::mem::replace(&mut self.has_warned_of_fallback, true)
        {
            let ours = self.config.rank;
            complain(format_args!(
                "warning: rank {ours} reaches rank {rank} {how}; `tensorlane doctor` lists all \
                 such pairs"
            ));
        }
    }

    fn handle_address(&mut self, rank: Rank, protocol: Protocol, address: &[u8]) {
        let other = |rank| format!("rank {rank} is set to another transport ({TRANSPORT})");
        if self.lanes.iter().all(|lane| lane.protocol != protocol) {
            self.signals.push_back((rank, Signal::Refused(protocol, other(self.config.rank))));
        }
        self.connect(rank);
        while self.trying(rank).is_some_and(|ours| ours < protocol) {
            self.pass_over(rank, &other(rank), None);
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
        let trying = self.trying(rank);
        let lane = self.peers[rank].lane;
        match signal {
            Signal::Address(protocol, address) => self.handle_address(rank, protocol, &address),
            Signal::Listening(it) if trying == Some(it) => self.lanes[lane].provider.greet(rank),
            Signal::Connected(it) if trying == Some(it) => self.confirm(rank, false, true),
            Signal::Refused(it, why) if trying == Some(it) => self.pass_over(rank, &why, None),
            Signal::HasDevice => self.peers[rank].refusals.they_have_device = true,
            Signal::NoLaneLeft(limit) => {
                self.peers[rank].refusals.they_have_no_lane = Some(limit);
                self.fail_if_unreachable(rank);
            }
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
        if self.trying(rank).is_some() && self.peers[rank].lane == lane {
            self.signals.push_back((rank, Signal::Connected(self.lanes[lane].protocol)));
            self.confirm(rank, true, false);
        }
    }

    fn confirm(&mut self, rank: Rank, here: bool, there: bool) {
        let stage = &mut self.peers[rank].stage;
        if let Stage::Trying { ours, theirs } = *stage {
            let ours = ours || here;
            let theirs = theirs || there;
            *stage = if ours && theirs { Stage::Ready } else { Stage::Trying { ours, theirs } };
            if ours && theirs {
                let transport = self.lanes[self.peers[rank].lane].provider.transport();
                contain(|| tracing::info!(peer = rank, %transport, "connected"));
                self.tell_of_closing(rank);
                self.announce_fallback(rank);
            }
        }
    }
}

//! How rank 0 lets processes into a job that has formed: replacements of its ranks, and holders of tickets.
//!
//! A newcomer is first listed with every rank. Once the job's own ranks have all answered, it is announced
//! and gets its roster. So by the time that any program can learn its number, every rank can use that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Error, Rank, Report, Result, ensure, error};

use super::admission::Refusal;
use super::context::Context;
use super::loss::Loss;
use super::peers::Peers;
use super::roster::{at_home, neighbours_of};
use crate::frame::{
    Admission, Hello, HostInfo, Join, Listing, MAX_ATTACHED, MAX_ATTACHES, News, Payload, Roster,
    UNNUMBERED,
};
use crate::keyring::{Credential, TicketId};

/// How long a newcomer waits for a rank that does not answer, which may be stopped.
const LISTING_GRACE: Duration = Duration::from_millis(500);
/// The most tickets that may be valid at once.
const MAX_TICKETS: usize = 1 << 16;
/// The most callers that are remembered as waiting for a rank that still seems to be alive.
const MAX_CONTESTS: usize = 1 << 12;

/// A process that has a link to rank 0, and no roster yet.
#[derive(Default)]
struct Applicant {
    /// Once it is listed: the ranks that have yet to answer, and until when they are waited for.
    listed: Option<(BTreeSet<Rank>, Duration)>,
    /// The ranks that it is to call, once it has its roster.
    callees: BTreeSet<Rank>,
}

pub struct Registrar {
    /// By rank.
    hosts: Vec<HostInfo>,
    /// Where the job's ranks reach rank 0.
    home: Addresses,
    /// When each expires, in the time of [`Context::real_time`].
    tickets: BTreeMap<TicketId, Duration>,
    /// How many numbers have been given to attached processes. None is given twice.
    attaches: usize,
    restarts: BTreeMap<Rank, u32>,
    /// Why each rank that is being replaced was lost.
    losses: BTreeMap<Rank, Report>,
    /// By incarnation, since when a caller has claimed a rank that still seemed to be alive.
    contests: BTreeMap<u64, Duration>,
    applicants: BTreeMap<Rank, Applicant>,
}

impl Registrar {
    pub fn new(hosts: Vec<HostInfo>, home: Addresses) -> Self {
        Self {
            hosts,
            home,
            tickets: BTreeMap::new(),
            attaches: 0,
            restarts: BTreeMap::new(),
            losses: BTreeMap::new(),
            contests: BTreeMap::new(),
            applicants: BTreeMap::new(),
        }
    }

    pub fn is_applicant(&self, rank: Rank) -> bool {
        self.applicants.contains_key(&rank)
    }

    pub fn add_ticket(
        &mut self,
        ticket: TicketId,
        lifetime: Duration,
        now: Duration,
    ) -> Result<()> {
        if self.tickets.len() >= MAX_TICKETS {
            self.tickets.retain(|_, expiry| now < *expiry);
        }
        ensure!(
            self.tickets.len() < MAX_TICKETS,
            ResourceExhausted,
            "the job has {MAX_TICKETS} valid tickets, which is the limit; revoke some, or let them expire"
        );
        self.tickets.insert(ticket, now.saturating_add(lifetime));
        Ok(())
    }

    pub fn revoke(&mut self, ticket: TicketId) {
        self.tickets.remove(&ticket);
    }

    /// Makes a caller that is new a peer, if it may come in. The `hello` of one that attaches gets its number.
    pub fn greet(
        &mut self,
        hello: &mut Hello,
        credential: Credential,
        peers: &mut Peers,
        context: &Context,
    ) -> Result<(), Refusal> {
        let is_new =
            hello.your_incarnation.is_none() && !hello.is_lifeline && hello.size == context.size;
        match credential {
            Credential::Ticket(ticket) if hello.rank == UNNUMBERED => {
                if let Some(rank) = peers.find_attached(hello.incarnation, context) {
                    hello.rank = rank;
                    return Ok(());
                }
                if !is_new {
                    return Ok(());
                }
                hello.rank = self.number(ticket, peers, context).map_err(Refusal::Stranger)?;
            }
            Credential::Job if is_new && (1..context.size).contains(&hello.rank) => {
                if peers.incarnation_of(hello.rank) == Some(hello.incarnation) {
                    return Ok(());
                }
                let Some(why) = peers.why_down(hello.rank) else {
                    return self.contest(hello, peers, context);
                };
                self.losses.entry(hello.rank).or_insert_with(|| why.into());
                self.contests.remove(&hello.incarnation);
            }
            _ => return Ok(()),
        }
        peers.add_applicant(hello, credential, context);
        self.applicants.insert(hello.rank, Applicant::default());
        Ok(())
    }

    fn number(&mut self, ticket: TicketId, peers: &Peers, context: &Context) -> Result<Rank> {
        let expiry = self.tickets.get(&ticket).ok_or_else(|| {
            error!(PermissionDenied, "the ticket has been revoked, or is of an earlier job")
        })?;
        ensure!(context.real_time < *expiry, PermissionDenied, "the ticket has expired");
        ensure!(
            peers.directory.attached.len() + self.applicants.len() < MAX_ATTACHED,
            ResourceExhausted,
            "{MAX_ATTACHED} processes are attached to the job, which is the limit"
        );
        ensure!(
            self.attaches < MAX_ATTACHES,
            ResourceExhausted,
            "{MAX_ATTACHES} processes have attached to the job since it began, which is the limit"
        );
        self.attaches += 1;
        Ok(context.size + self.attaches - 1)
    }

    /// A rank may be restarted before its death is noticed. So a second claim waits until the first
    /// process is either lost or heard from, and only then is refused.
    fn contest(&mut self, hello: &Hello, peers: &Peers, context: &Context) -> Result<(), Refusal> {
        if self.contests.len() >= MAX_CONTESTS {
            self.contests.clear();
        }
        let since = *self.contests.entry(hello.incarnation).or_insert(context.now);
        if peers.get(hello.rank).is_some_and(|it| it.has_been_heard_after(since)) {
            self.contests.remove(&hello.incarnation);
            return Ok(());
        }
        Err(Refusal::Early)
    }

    /// Lists an applicant with every rank. If it cannot be, it is told why.
    pub fn handle_join(
        &mut self,
        rank: Rank,
        join: Join,
        peers: &mut Peers,
        context: &mut Context,
    ) -> Result<(), Loss> {
        let is_due = self.applicants.get(&rank).is_some_and(|it| it.listed.is_none());
        if !is_due || peers.incarnation_of(rank) != Some(join.member.incarnation) {
            return Err(Loss::Protocol);
        }
        let ticket = match peers.credential_with(rank, context) {
            Credential::Ticket(ticket) => Some(ticket),
            _ => None,
        };
        let mut listing = Listing { rank, member: join.member, ticket, replaces: None };
        if ticket.is_none() {
            match at_home(rank, join.member, self.home) {
                Ok(member) => listing.member = member,
                Err(error) => {
                    peers.lose(rank, error, context);
                    return Ok(());
                }
            }
            let restarts = self.restarts.entry(rank).or_default();
            *restarts = restarts.saturating_add(1);
            listing.replaces = self.losses.remove(&rank).map(|why| (*restarts, why));
            self.hosts[rank] = join.host_info;
        }
        let is_awaited = |it: &Rank| *it < context.size && !self.is_applicant(*it);
        let awaited = peers.ranks().filter(is_awaited).chain([0]).collect();
        let applicant = self.applicants.entry(rank).or_default();
        applicant.listed = Some((awaited, context.now + LISTING_GRACE));
        self.tell_all(News::Listed(listing), peers, context);
        Ok(())
    }

    /// `from` can now deal with `newcomer`.
    pub fn handle_answer(&mut self, from: Rank, newcomer: Rank) {
        let listed = self.applicants.get_mut(&newcomer).and_then(|it| it.listed.as_mut());
        listed.into_iter().for_each(|(awaited, _)| _ = awaited.remove(&from));
    }

    /// Has `rank` dial `caller`, which cannot dial it.
    pub fn pass_on_call(
        &mut self,
        caller: Rank,
        rank: Rank,
        peers: &mut Peers,
        context: &mut Context,
    ) {
        match self.applicants.get_mut(&rank) {
            Some(applicant) => drop(applicant.callees.insert(caller)),
            None => peers.send(rank, Payload::Call(caller), context),
        }
    }

    /// Tells everyone of an attached process that has gone. Of the job's own ranks only attached processes
    /// are told, since telling all would cost the square of the job's size at its end.
    pub fn handle_loss(
        &mut self,
        rank: Rank,
        error: &Error,
        peers: &mut Peers,
        context: &mut Context,
    ) {
        self.applicants.remove(&rank);
        for newcomer in Vec::from_iter(self.applicants.keys().copied()) {
            self.handle_answer(rank, newcomer);
        }
        let news = News::Lost(rank, error.into());
        if rank >= context.size {
            return self.tell_all(news, peers, context);
        }
        for attached in Vec::from_iter(peers.directory.attached.keys().copied()) {
            self.tell(attached, &news, peers, context);
        }
    }

    /// When [`admit_those_due`](Self::admit_those_due) has work at the latest.
    pub fn due(&self) -> Duration {
        let deadlines = self.applicants.values().filter_map(|it| Some(it.listed.as_ref()?.1));
        deadlines.min().unwrap_or(Duration::MAX)
    }

    /// Announces each newcomer that need wait no longer, and gives it its roster.
    pub fn admit_those_due(&mut self, peers: &mut Peers, context: &mut Context) {
        let now = context.now;
        let is_due =
            |(awaited, deadline): &(BTreeSet<_>, _)| awaited.is_empty() || now >= *deadline;
        let due = self.applicants.iter().filter(|(_, it)| it.listed.as_ref().is_some_and(is_due));
        for rank in Vec::from_iter(due.map(|(&rank, _)| rank)) {
            self.tell_all(News::Announced(rank), peers, context);
            let callees = self.applicants.remove(&rank).unwrap_or_default().callees;
            if let Some(roster) = self.roster(rank, peers, context) {
                peers.send(rank, Payload::Roster(roster), context);
            }
            callees.into_iter().for_each(|it| peers.send(rank, Payload::Call(it), context));
        }
    }

    fn roster(&self, rank: Rank, peers: &Peers, context: &Context) -> Option<Roster> {
        let directory = &peers.directory;
        let member = directory.get(rank)?;
        let seal =
            |ticket| context.keyring.seal(context.me.incarnation, ticket, member.incarnation);
        let others = directory.attached.values().filter(|it| it.rank != rank);
        let down = peers.lost().map(|(rank, why)| (rank, Report::from(why)));
        let unlisted = self.losses.iter().map(|(&rank, why)| (rank, why.clone()));
        let admission = Admission {
            rank,
            member,
            epoch: context.epoch,
            restarts: self.restarts.clone(),
            attached: others.cloned().collect(),
            down: down.chain(unlisted).filter(|it| it.0 < context.size).collect(),
            sealed_key: directory.ticket_of(rank).map(seal),
        };
        let neighbours = self.hosts.get(rank).map(|it| neighbours_of(&it.host, &self.hosts));
        Some(Roster {
            members: directory.members.clone(),
            neighbours: Arc::new(neighbours.unwrap_or_default()),
            admission: Some(admission.into()),
        })
    }

    /// An applicant is told nothing, since its roster will be up to date.
    fn tell(&self, rank: Rank, news: &News, peers: &mut Peers, context: &mut Context) {
        if !self.is_applicant(rank) {
            peers.send(rank, Payload::News(news.clone()), context);
        }
    }

    fn tell_all(&self, news: News, peers: &mut Peers, context: &mut Context) {
        Vec::from_iter(peers.ranks())
            .into_iter()
            .for_each(|it| self.tell(it, &news, peers, context));
        peers.handle_news(news, context);
    }
}

//! Inviting processes to attach, hearing of those that come and go, and accepting a rank's replacement.

use std::net::{IpAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use tensorlane_base::{Context, ErrorKind, Rank, Result, Wait, complain, ensure, error};
use tensorlane_cluster::coordination::{Blocking, Turnover};
use tensorlane_cluster::{Place, Ticket, launcher};

use super::handle::Endpoint;
use crate::machine::Goal;
use crate::progress::{LONG_WAIT, LOOK_EVERY, Locked};

/// The terms of a ticket. By default it lasts as long as the job, and leads to where the job listens.
#[derive(Clone, Debug, Default)]
pub struct Invitation {
    lifetime: Option<Duration>,
    address: Option<String>,
    interface: Option<String>,
}

impl Invitation {
    /// Nobody can attach with the ticket once this time has passed.
    #[must_use]
    pub fn expires_in(self, lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), ..self }
    }

    /// Rank 0 is to listen at this address or name of its host, which may have a port, as in `10.0.0.5:7000`.
    /// `0.0.0.0` is every interface.
    #[must_use]
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Rank 0 is to listen on this interface of its host, such as `ib0`.
    #[must_use]
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }
}

fn place_at(address: &str) -> Result<Place> {
    if let Ok(ip) = address.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(Place::Address(vec![ip], 0));
    }
    let found = match address.contains(':') {
        true => address.to_socket_addrs(),
        false => (address, 0).to_socket_addrs(),
    };
    let found = found.map_err(|why| error!(InvalidArgument, "address '{address:.80}': {why}"))?;
    let found = Vec::from_iter(found.take(16));
    let port = found.first().map_or(0, |it| it.port());
    Ok(Place::Address(found.iter().map(|it| it.ip()).collect(), port))
}

impl Endpoint {
    /// Whether this process has attached to the job, and is not one of its own ranks.
    #[inline]
    pub fn is_attached(&self) -> bool {
        self.rank() >= self.size()
    }

    /// Locks for a call that only the job's own ranks may make.
    fn lock_as_member(&self) -> Result<Locked<'_>> {
        ensure!(
            !self.is_attached(),
            PermissionDenied,
            "a process that has attached cannot do that"
        );
        self.check_open()?;
        let state = self.lock()?;
        state.machine.coordinator().why_aborted().cloned().map_or(Ok(state), Err)
    }

    /// Has rank 0 issue a ticket.
    pub fn invite(&self, invitation: &Invitation, wait: Wait<'_>) -> Result<Ticket> {
        let attempt = || {
            let default = self.settings().interface.as_ref().filter(|_| self.size() == 1);
            let place = match (&invitation.address, &invitation.interface) {
                (Some(_), Some(_)) => {
                    return Err(error!(
                        InvalidArgument,
                        "give an address or an interface, not both"
                    ));
                }
                (Some(address), None) => place_at(address)?,
                (None, name) => {
                    name.as_ref().or(default).cloned().map_or(Place::Job, Place::Interface)
                }
            };
            let lifetime = invitation.lifetime.unwrap_or(Duration::MAX);
            let answer = self.lock_as_member()?.cluster.invite(place, lifetime, self.settings())?;
            answer.wait(wait)?.ok_or_else(|| error!(Internal, "rank 0's answer is malformed"))
        };
        attempt().context(|| "making a ticket")
    }

    /// Lets nobody else attach with `ticket`.
    pub fn revoke(&self, ticket: &Ticket, wait: Wait<'_>) -> Result<()> {
        let attempt = || {
            let answer = self.lock_as_member()?.cluster.revoke(ticket)?;
            answer.wait(wait).map(drop)
        };
        attempt().context(|| "revoking a ticket")
    }

    /// Puts out a process that has attached, unless it has gone already.
    pub fn detach(&self, rank: Rank, wait: Wait<'_>) -> Result<()> {
        let attempt = || {
            let state = self.lock_as_member()?;
            state.machine.transfers.check_rank(rank)?;
            ensure!(rank >= self.size(), InvalidArgument, "it is one of the job's own ranks");
            let answer = state.cluster.detach(rank);
            drop(state);
            answer.wait(wait)?;
            let is_gone = |it: &mut Turnover| (!it.is_listed(rank)).then_some(());
            self.await_turnover(wait, is_gone)
        };
        attempt().context(|| format!("detaching rank {rank}"))
    }

    /// Locks once this rank has heard all that rank 0 had to tell, unless that has gone.
    fn lock_up_to_date(&self, wait: Wait<'_>) -> Result<Locked<'_>> {
        let mut state = self.lock()?;
        if self.rank() == 0 {
            state.attend_to_cluster();
        }
        state.answers(0, wait).map(|_| state)
    }

    /// The processes that are attached, in order.
    pub fn attached(&self, wait: Wait<'_>) -> Result<Vec<Rank>> {
        let state = self.lock_up_to_date(wait)?;
        let ours = self.is_attached().then_some(self.rank());
        let mut ranks =
            Vec::from_iter(state.machine.coordinator().turnover().attached().chain(ours));
        ranks.sort_unstable();
        Ok(ranks)
    }

    /// The ranks whose replacements wait to be accepted, in order.
    pub fn restarted(&self, wait: Wait<'_>) -> Result<Vec<Rank>> {
        Ok(self.lock_up_to_date(wait)?.machine.coordinator().turnover().restarted().collect())
    }

    /// How many processes had this rank before this one.
    pub fn restarts(&self) -> usize {
        self.0.restarts
    }

    /// Waits for the next process to attach that no such call has given yet.
    pub fn next_arrival(&self, wait: Wait<'_>) -> Result<Rank> {
        self.await_turnover(wait, Turnover::pop_arrival)
            .context(|| "waiting for a process to attach")
    }

    /// The same for the next attached process to go.
    pub fn next_departure(&self, wait: Wait<'_>) -> Result<Rank> {
        let departure = self.await_turnover(wait, Turnover::pop_departure);
        departure.context(|| "waiting for an attached process to go")
    }

    fn await_turnover<T>(
        &self,
        wait: Wait<'_>,
        find: impl Fn(&mut Turnover) -> Option<T>,
    ) -> Result<T> {
        self.await_news(wait, |state| state.machine.coordinate(|it| find(it.turnover_mut())))
    }

    /// Waits until `find` gives something. That takes news from rank 0, so it fails without that rank.
    fn await_news<T>(
        &self,
        wait: Wait<'_>,
        mut find: impl FnMut(&mut Locked<'_>) -> Option<T>,
    ) -> Result<T> {
        let mut state = self.lock()?;
        loop {
            if let Some(found) = find(&mut state) {
                return Ok(found);
            }
            state.machine.transfers.check_rank(0)?;
            let coordinator = state.machine.coordinator();
            if let Some(why) = coordinator.why_gone(0).cloned() {
                drop(state);
                return Err(self.blame(why));
            }
            let seen = coordinator.changes();
            state.wait(Goal::Change(seen), wait)?;
        }
    }

    /// Waits for a replacement of `rank`, and has sends, receives, groups and barriers mean that from now
    /// on. Says false at once if the process that they mean already is alive.
    pub fn accept(&self, rank: Rank, wait: Wait<'_>) -> Result<bool> {
        let attempt = || {
            let size = self.size();
            ensure!(
                rank < size,
                InvalidArgument,
                "only the job's own {size} ranks can be replaced"
            );
            let mut state = self.lock()?;
            let restarts = state.machine.coordinator().turnover().restarts_of(rank);
            let is_replaced = |state: &Locked<'_>| {
                state.machine.coordinator().turnover().why_unaccepted(rank).is_some()
            };
            let transfers = &state.machine.transfers;
            let failure = transfers.peers.is_down(rank).then(|| transfers.loss(rank));
            // It may have died a moment ago, and another rank may have noticed first.
            if !is_replaced(&state) && state.answers(rank, wait)? && !is_replaced(&state) {
                let note = "it is alive, but this rank cannot reach it again";
                return failure.map_or(Ok(false), |it| Err(it.with_note(note)));
            }
            drop(state);
            self.await_replacement(rank, restarts, wait).map(|()| true)
        };
        attempt().context(|| format!("waiting for a replacement of rank {rank}"))
    }

    /// Waits until a later process than the one after so many `restarts` has been accepted, by any thread.
    fn await_replacement(&self, rank: Rank, restarts: u32, wait: Wait<'_>) -> Result<()> {
        let accept = |state: &mut Locked<'_>| {
            let is_accepted = self.accept_now(state, rank)
                || state.machine.coordinator().turnover().restarts_of(rank) != restarts;
            is_accepted.then_some(())
        };
        let launcher = self.settings().job.as_ref().and_then(|it| it.launcher.as_deref());
        let mut warn_at = Some(Instant::now() + LONG_WAIT);
        loop {
            let Err(error) = self.await_news(wait.at_most(LOOK_EVERY), accept) else {
                return Ok(());
            };
            if error.kind() == ErrorKind::Unavailable {
                return Err(
                    error.with_note("rank 0 cannot be replaced, and no other rank can without it")
                );
            }
            if error.kind() != ErrorKind::DeadlineExceeded {
                return Err(error);
            }
            let obstacle = match self.lock()?.machine.has_succession(rank) {
                true => {
                    "one has come, but the last process can still read this rank's memory; if that is only stopped, end it"
                }
                false => "none has joined",
            };
            wait.check().map_err(|error| error.with_note(obstacle).caused_by(rank))?;
            if launcher.is_some_and(|it| launcher::is_finished(it, rank)) {
                let error =
                    error!(Unavailable, "it has ended, and the launcher will not start it again");
                return Err(error.caused_by(rank));
            }
            if warn_at.take_if(|it| Instant::now() >= *it).is_some() {
                complain(format_args!(
                    "warning: rank {} has waited {} s for a replacement of rank {rank}: {obstacle}",
                    self.rank(),
                    LONG_WAIT.as_secs()
                ));
            }
        }
    }

    /// How many restarts there have been of all ranks, as far as this one has accepted them.
    pub fn total_restarts(&self) -> Result<u64> {
        Ok(self.lock()?.machine.coordinator().turnover().total_restarts())
    }

    /// The ranks whose replacements this rank has heard of and not accepted. It asks nobody.
    pub fn known_replacements(&self) -> Result<Vec<Rank>> {
        Ok(self.lock()?.machine.coordinator().turnover().restarted().collect())
    }

    /// Accepts the replacement of `rank`, and says false unless that could be done at once.
    pub fn try_accept(&self, rank: Rank) -> Result<bool> {
        Ok(self.accept_now(&mut self.lock()?, rank))
    }

    fn accept_now(&self, state: &mut Locked<'_>, rank: Rank) -> bool {
        let is_accepted = state.machine.accept(rank);
        if is_accepted {
            self.0.resolver.lock().replace(rank, state.cluster.incarnation_of(rank));
        }
        is_accepted
    }
}

//! Receives from any of several ranks: posting them, and failing them when their senders have gone.

use tensorlane_base::{Error, Rank, Result, ensure};

use super::receiver::Receiver;
use crate::key::Key;
use crate::parcel::Item;
use crate::protocol::Transfers;
use crate::protocol::deliver::is_lost;
use crate::request::{Owner, Repost, RequestId, Stage, Want};
use crate::sources::{Ranks, Sources};

impl Receiver<'_> {
    /// Posts a receive of the user's, under [`Sources::key`]. Whatever goes wrong is in its outcome.
    #[inline]
    pub fn post_from(&mut self, sources: Sources<'_>, name: &str, want: Want) -> RequestId {
        self.post_with(sources, name, want, None)
    }

    /// The same for a caller who is not there to post it again, if the sender that it has matched is lost.
    pub fn start_from(&mut self, sources: Sources<'_>, name: &str, want: Want) -> RequestId {
        let survives_loss = !sources.fails_on_loss && !matches!(sources.ranks, Ranks::One(_));
        let repost = || Box::new(Repost { name: name.into(), sources: sources.into() });
        self.post_with(sources, name, want, survives_loss.then(repost))
    }

    #[inline]
    fn post_with(
        &mut self,
        sources: Sources<'_>,
        name: &str,
        want: Want,
        repost: Option<Box<Repost>>,
    ) -> RequestId {
        if let Ranks::One(rank) = sources.ranks {
            return self.post(Key::user(rank, name), want, Owner::Caller);
        }
        let id = self.transfers.requests.insert(Key::ANY_PEER, Owner::Caller, Stage::Posted(want));
        self.transfers.requests[id].repost = repost;
        if let Err(error) = self.enqueue_any(sources, name, id) {
            self.transfers.fail(id, error);
        }
        id
    }

    #[inline]
    pub(super) fn enqueue_any(
        &mut self,
        sources: Sources<'_>,
        name: &str,
        id: RequestId,
    ) -> Result<()> {
        let is_taking = !matches!(self.transfers.requests.want(id), Want::Probe);
        self.check_sources(sources, name)?;
        if let Some(source) = self.next_sender(sources, name, is_taking) {
            self.accept_waiting(Key::user(source, name), id);
            return Ok(());
        }
        watch(self.transfers, sources)?;
        self.transfers.requests[id].posted = self.queues.tick();
        self.queues.wildcards.push(name, sources, id);
        Ok(())
    }

    #[inline]
    pub fn check_sources(&self, sources: Sources<'_>, name: &str) -> Result<()> {
        if let Ranks::Among(ranks) = sources.ranks {
            ensure!(!ranks.is_empty(), InvalidArgument, "the list of sources is empty");
            ranks.iter().try_for_each(|&rank| self.transfers.check_rank(rank))?;
        }
        self.transfers.check_key(Key::user(self.transfers.rank(), name))
    }

    /// Which of the sources' waiting tensors is next.
    #[inline]
    fn next_sender(&mut self, sources: Sources<'_>, name: &str, is_taking: bool) -> Option<Rank> {
        let ranks = (sources.ranks, self.transfers.peers.limit());
        let is_lost = |from, item: &Item<'_>| is_lost(self.transfers, from, item);
        self.queues.rounds.next((&self.queues.table, is_lost), ranks, name, is_taking)
    }

    /// Fails if a receive from `sources` would at once.
    pub(super) fn check_senders(&mut self, sources: Sources<'_>, name: &str) -> Result<()> {
        self.check_sources(sources, name)?;
        self.next_sender(sources, name, false)
            .map_or_else(|| watch(self.transfers, sources), |_| Ok(()))
    }

    /// Fails the wildcard receives that a rank's end has left with too few senders.
    pub(super) fn end_wildcards(&mut self, rank: Rank) {
        let transfers = &mut *self.transfers;
        let failure = |sources: Sources<'_>| {
            let is_concerned = sources.ranks.contains(rank);
            is_concerned.then(|| watch_after(transfers, sources, Some(rank)).err())?
        };
        for (id, error) in self.queues.wildcards.take_where(failure) {
            self.transfers.fail(id, error);
        }
    }
}

/// Fails if a receive from `sources` should wait no longer. Otherwise makes sure that this rank will hear when
/// that is so.
fn watch(transfers: &mut Transfers, sources: Sources<'_>) -> Result<()> {
    watch_after(transfers, sources, None)
}

/// A rank hears of the end of only those that it is connected to. One of those that lives on is enough to keep
/// the receive waiting, so a job in which all receive from any rank does not connect every pair.
fn watch_after(transfers: &mut Transfers, sources: Sources<'_>, lost: Option<Rank>) -> Result<()> {
    let Transfers { peers, context, .. } = transfers;
    let ours = context.config.rank;
    let others = sources.ranks.iter(context.config.size).filter(|&rank| rank != ours);
    let is_live = |rank| peers.of_rank(rank).is_some() && !peers.has_ended(rank);
    // Rank 0 tells every rank of an attached process's end, and that fails no receive from all ranks.
    let has_attached =
        || matches!(sources.ranks, Ranks::All) && peers.attached().any(|it| it != ours);
    if !sources.fails_on_loss && (others.clone().any(is_live) || has_attached()) {
        return Ok(());
    }
    // Once one has gone, the rest may have too, and each may take the peer timeout to say so.
    let needs_all = sources.fails_on_loss || others.clone().any(|rank| peers.has_ended(rank));
    // Each rank starts with the next, so that they do not all watch the same one.
    let later = others.clone().filter(|&rank| rank > ours);
    let earlier = others.clone().filter(|&rank| rank < ours);
    for rank in later.chain(earlier) {
        if peers.connect(context, rank).is_ok() && !needs_all {
            break;
        }
    }
    let mut ended = others.clone().filter(|&rank| peers.has_ended(rank));
    let Some(first) = ended.next() else { return Ok(()) };
    if sources.fails_on_loss {
        return Err(peers.loss(context, first));
    }
    if 1 + ended.count() < others.count() {
        return Ok(());
    }
    Err(no_sender(peers.loss(context, lost.unwrap_or(first))))
}

#[cold]
fn no_sender(loss: Error) -> Error {
    loss.with_note("no sender is left")
}

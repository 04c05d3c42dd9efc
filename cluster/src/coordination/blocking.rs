//! The calls that wait for rank 0, or for every rank.

use std::collections::BTreeSet;
use std::time::Duration;

use tensorlane_base::{Context, ErrorKind, Rank, Result, Wait, error};

use super::coordinator::Coordinator;
use super::relays::{ReadDigest, RelayOffer};
use super::rpc::{CallId, Enrolment, Rpc};

/// How long past its deadline a call waits to hear from rank 0 who was late.
const REPLY_GRACE: Duration = Duration::from_millis(500);
/// How long an abort waits for every rank to learn its cause.
const WARNING_TIMEOUT: Duration = Duration::from_secs(5);

/// Whatever holds a [`Coordinator`] and can wait for it. The holder decides how a thread waits, so
/// that it can keep transfers moving meanwhile.
pub trait Blocking {
    /// Applies `action`, and then drains the coordinator.
    fn coordinate<T>(&mut self, action: impl FnOnce(&mut Coordinator) -> T) -> T;

    /// Waits until the call [is done](Coordinator::is_done).
    fn await_reply(&mut self, call: CallId, wait: Wait<'_>) -> Result<()>;

    /// Waits until every rank has called this as often as this one.
    fn barrier(&mut self, wait: Wait<'_>) -> Result<()> {
        let rpc = self.coordinate(|it| it.next_barrier());
        call_root(self, rpc, wait).map(drop).context(|| "at a barrier")
    }

    /// Has rank 0 keep `value` under this rank and `key`.
    fn set_value(&mut self, key: &str, value: &[u8], wait: Wait<'_>) -> Result<()> {
        let reply = call_root(self, Rpc::Set(key.into(), value.into()), wait);
        reply.map(drop).context(|| format!("setting {key:?}"))
    }

    /// Waits for the value that `setter` has set under `key`.
    fn get_value(&mut self, setter: Rank, key: &str, wait: Wait<'_>) -> Result<Vec<u8>> {
        let reply = call_root(self, Rpc::Get(setter, key.into()), wait);
        reply.context(|| format!("getting {key:?} of rank {setter}"))
    }

    /// Waits until the whole group has enrolled, and gives its ranks in the order of their places.
    fn meet_group(&mut self, member: Enrolment, wait: Wait<'_>) -> Result<Vec<Rank>> {
        parse_ranks(&call_root(self, Rpc::Enrol(member), wait)?)
    }

    /// See [`Rpc::Enlist`].
    fn enlist(
        &mut self,
        at: Rank,
        digest: ReadDigest,
        id: u64,
        wait: Wait<'_>,
    ) -> Result<Vec<RelayOffer>> {
        let call = self.coordinate(|it| it.start_call(at, Rpc::Enlist(digest, id)))?;
        let waited = self.await_reply(call, wait);
        let reply = waited.and(self.coordinate(|it| it.end_call(call)))?;
        postcard::from_bytes(&reply).map_err(|_| error!(Internal, "a list of readers is malformed"))
    }

    /// See [`Rpc::Unlist`]. It does not wait.
    fn unlist(&mut self, at: Rank, digest: ReadDigest, id: u64) {
        let _ = self.coordinate(|it| {
            it.start_call(at, Rpc::Unlist(digest, id)).map(|call| it.end_call(call))
        });
    }

    /// Whether `rank` answers. It does unless it has gone or has begun to close.
    fn answers(&mut self, rank: Rank, wait: Wait<'_>) -> Result<bool> {
        let call = self.coordinate(|it| it.start_call(rank, Rpc::Ping))?;
        let waited = self.await_reply(call, wait).map_err(|error| error.caused_by(rank));
        match waited.and(self.coordinate(|it| it.end_call(call))) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    /// The ranks that have not gone. Rank 0 watches all of them; without it, each must be asked.
    fn alive(&mut self, wait: Wait<'_>) -> Result<Vec<Rank>> {
        let size = self.coordinate(|it| it.size());
        let gone = match call_root(self, Rpc::WhoHasGone, wait) {
            Ok(gone) => BTreeSet::from_iter(parse_ranks(&gone)?),
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                let ask = |rank| self.coordinate(|it| it.start_call(rank, Rpc::WhoHasGone));
                let calls = (1..size).map(ask).collect::<Result<_>>()?;
                await_all(self, calls, wait).context(|| "asking who is alive")?;
                BTreeSet::new()
            }
            Err(error) => return Err(error),
        };
        let ranks = (0..size).filter(|rank| !gone.contains(rank));
        Ok(self.coordinate(|it| ranks.filter(|&rank| it.why_gone(rank).is_none()).collect()))
    }

    /// Has every rank's present and future calls to others fail with `why`, unless another rank's
    /// abort came first.
    fn abort(&mut self, why: &str) {
        let calls = self.coordinate(|it| it.warn_of_abort(why));
        // A rank that is stopped hears when it goes on.
        let _ = await_all(self, calls, Wait::within(WARNING_TIMEOUT));
        self.coordinate(Coordinator::abort);
    }
}

fn call_root(holder: &mut (impl Blocking + ?Sized), rpc: Rpc, wait: Wait<'_>) -> Result<Vec<u8>> {
    let call = holder.coordinate(|it| it.start_call(0, rpc))?;
    let waited = holder.await_reply(call, wait).or_else(|error| {
        holder.coordinate(|it| it.cancel_call(call));
        if error.kind() == ErrorKind::Cancelled {
            return Err(error);
        }
        let late = holder.await_reply(call, Wait::within(REPLY_GRACE));
        late.map_err(|_| error.context("rank 0 has not answered").caused_by(0))
    });
    let reply = holder.coordinate(|it| it.end_call(call));
    waited.and(reply)
}

/// Waits until each call has its reply or its rank has gone, and ends them all.
fn await_all(
    holder: &mut (impl Blocking + ?Sized),
    calls: Vec<CallId>,
    wait: Wait<'_>,
) -> Result<()> {
    let waited = calls.iter().try_for_each(|&call| holder.await_reply(call, wait));
    holder.coordinate(|it| calls.into_iter().for_each(|call| drop(it.end_call(call))));
    waited
}

fn parse_ranks(reply: &[u8]) -> Result<Vec<Rank>> {
    postcard::from_bytes(reply).map_err(|_| error!(Internal, "a list of ranks is malformed"))
}

//! Serving RPCs. On any rank but 0, a server only knows of some ranks that have gone, and may collect
//! reports of long waits.

use std::collections::HashMap;

use tensorlane_base::{Error, Rank, error};

use super::barrier::Barrier;
use super::deadlock::WaitGraph;
use super::groups::Groups;
use super::relays::{RelayOffer, Relays};
use super::rpc::{Caller, Replies, Rpc, left};
use super::store::Store;
use super::turnover::{Turnover, not_attached};

/// The runtime's own keys start with this. Some hold the secrets of other worlds.
const PRIVATE_KEYS: &str = "tensorlane/";

pub struct Server {
    size: usize,
    /// The reply to [`Rpc::Devices`].
    devices: Vec<u8>,
    barrier: Barrier,
    store: Store,
    groups: Groups,
    waits: WaitGraph,
    relays: Relays,
    /// Of the job's own ranks.
    gone: HashMap<Rank, Error>,
    /// No barrier can be passed while a rank has gone.
    first_gone: Option<Error>,
    /// How many ranks have been replaced, and why the last had gone.
    restarts: u64,
    last_replaced: Option<Error>,
}

impl Server {
    pub fn new(size: usize, devices: Vec<u8>) -> Self {
        Self {
            size,
            devices,
            barrier: Barrier::new(size),
            store: Store::new(size),
            groups: Groups::default(),
            waits: WaitGraph::default(),
            relays: Relays::default(),
            gone: HashMap::new(),
            first_gone: None,
            restarts: 0,
            last_replaced: None,
        }
    }

    pub fn why_gone(&self, rank: Rank) -> Option<&Error> {
        self.gone.get(&rank)
    }

    pub fn handle_call(
        &mut self,
        caller: Caller,
        rpc: Rpc,
        turnover: &Turnover,
        replies: &mut Replies,
    ) {
        let (rank, _) = caller;
        let is_attached = rank >= self.size;
        let reply = match rpc {
            Rpc::Barrier { .. } | Rpc::Enrol(_) if is_attached => Err(error!(
                FailedPrecondition,
                "that is for the job's own ranks, and rank {rank} has attached; use a group"
            )),
            Rpc::Get(_, key) if is_attached && key.starts_with(PRIVATE_KEYS) => Err(error!(
                PermissionDenied,
                "keys that start with '{PRIVATE_KEYS}' are the job's own"
            )),
            // The caller has yet to accept a replacement, which would be at another point of its program.
            Rpc::Barrier { restarts, .. } if restarts != self.restarts => {
                let why = self.first_gone.as_ref().or(self.last_replaced.as_ref());
                Err(why.cloned().unwrap_or_else(|| error!(Internal, "no rank has restarted")))
            }
            // The caller passed this barrier, but had stopped waiting before it heard so.
            Rpc::Barrier { number, .. } if self.barrier.has_passed(number) => Ok(Vec::new()),
            Rpc::Barrier { .. } => match &self.first_gone {
                Some(why) => Err(why.clone()),
                None => return self.barrier.enter(caller, replies),
            },
            Rpc::Set(key, value) => self.store.set(rank, key, value, replies).map(|()| Vec::new()),
            Rpc::Get(setter, key) => match (self.store.get(setter, &key), self.gone.get(&setter)) {
                (Some(value), _) => Ok(value),
                (None, Some(why)) => Err(why.clone()),
                (None, None) if setter >= self.size && !turnover.is_listed(setter) => {
                    Err(not_attached(setter))
                }
                (None, None) => return self.store.watch(caller, setter, key),
            },
            Rpc::Enrol(member) => match &self.first_gone {
                Some(why) if member.size > self.size - self.gone.len() => Err(why.clone()),
                _ => match self.groups.enrol(caller, member, replies) {
                    Ok(()) => return,
                    Err(error) => Err(error),
                },
            },
            Rpc::WhoHasGone => {
                let gone = Vec::from_iter(self.gone.keys());
                Ok(postcard::to_stdvec(&gone).expect("ranks serialise"))
            }
            Rpc::Enlist(digest, id) => {
                let earlier = self.relays.enlist(digest, RelayOffer { rank, id });
                Ok(postcard::to_stdvec(&earlier).expect("offers serialise"))
            }
            Rpc::Unlist(digest, id) => return self.relays.unlist(digest, RelayOffer { rank, id }),
            Rpc::Ping => Ok(Vec::new()),
            Rpc::Devices => Ok(self.devices.clone()),
            Rpc::Leaving => return self.handle_down(rank, &left(rank), replies),
            Rpc::Stalled(stall) => {
                let told = self.waits.add(caller, stall, |it| self.barrier.has_entered(it));
                return replies.extend(told.into_iter().map(|(to, text)| (to, Ok(text.into()))));
            }
        };
        replies.push((caller, reply));
    }

    pub fn handle_cancel(&mut self, caller: Caller, rpc: &Rpc, replies: &mut Replies) {
        match rpc {
            Rpc::Barrier { .. } => self.barrier.cancel(caller, replies),
            Rpc::Get(setter, key) => self.store.cancel(caller, *setter, key, replies),
            Rpc::Enrol(member) => {
                let error = self.groups.withdraw(caller, member.key);
                replies.extend(error.map(|error| (caller, Err(error))));
            }
            Rpc::Stalled(_) => self.waits.remove(caller),
            _ => {}
        }
    }

    /// Fails every call that needs `rank`. The values that it has set stay.
    pub fn handle_down(&mut self, rank: Rank, error: &Error, replies: &mut Replies) {
        if rank < self.size {
            self.gone.entry(rank).or_insert_with(|| error.clone());
            let first = self.first_gone.get_or_insert_with(|| error.clone());
            self.barrier.release(&Err(first.clone()), replies);
            self.groups.disband(error, replies);
        }
        self.waits.remove_rank(rank);
        self.relays.handle_down(rank);
        self.store.handle_down(rank, error, replies);
    }

    /// Another process has taken the place of `rank`, which has gone. Barriers are counted afresh.
    pub fn handle_replaced(&mut self, rank: Rank) {
        self.last_replaced = self.gone.remove(&rank).or(self.last_replaced.take());
        self.first_gone = self.gone.iter().min_by_key(|it| it.0).map(|it| it.1.clone());
        self.restarts += 1;
        self.barrier = Barrier::new(self.size);
        self.store.forget(rank);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_gave_up_too_late_passes_the_same_barrier_when_it_tries_again() {
        let mut server = Server::new(2, Vec::new());
        let mut replies = Vec::new();
        let turnover = Turnover::default();
        let barrier = |number| Rpc::Barrier { restarts: 0, number };
        server.handle_call((0, 0), barrier(0), &turnover, &mut replies);
        server.handle_call((1, 0), barrier(0), &turnover, &mut replies);
        server.handle_cancel((1, 0), &barrier(0), &mut replies);
        server.handle_call((0, 1), barrier(1), &turnover, &mut replies);
        server.handle_call((1, 1), barrier(0), &turnover, &mut replies);
        assert_eq!(replies, [(0, 0), (1, 0), (1, 1)].map(|caller| (caller, Ok(Vec::new()))));
    }
}

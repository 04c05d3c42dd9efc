//! The cluster's barrier, store and abort, waited for in a way that keeps transfers moving.

use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait};
use tensorlane_cluster::coordination::{Blocking, Enrolment};

use super::handle::Endpoint;
use crate::progress::Locked;

impl Endpoint {
    /// See [`Blocking::barrier`].
    pub fn barrier(&self, wait: Wait<'_>) -> Result<()> {
        self.coordinate(|state| state.barrier(wait))
    }

    /// See [`Blocking::set_value`].
    pub fn set_value(&self, key: &str, value: &[u8], wait: Wait<'_>) -> Result<()> {
        self.coordinate(|state| state.set_value(key, value, wait))
    }

    /// See [`Blocking::get_value`].
    pub fn get_value(&self, setter: Rank, key: &str, wait: Wait<'_>) -> Result<Vec<u8>> {
        self.coordinate(|state| {
            state.machine.transfers.check_rank(setter)?;
            state.get_value(setter, key, wait)
        })
    }

    /// See [`Blocking::meet_group`].
    pub fn meet_group(
        &self,
        key: i64,
        size: usize,
        place: usize,
        wait: Wait<'_>,
    ) -> Result<Vec<Rank>> {
        self.coordinate(|state| state.meet_group(Enrolment { key, size, place }, wait))
    }

    /// See [`Blocking::alive`]. A provider may hear of a death before the cluster does.
    pub fn alive(&self, wait: Wait<'_>) -> Result<Vec<Rank>> {
        self.coordinate(|state| {
            let mut ranks = state.alive(wait)?;
            let peers = &state.machine.transfers.peers;
            ranks.retain(|&rank| {
                peers.cause(rank).is_none_or(|it| it.kind() != ErrorKind::Unavailable)
            });
            Ok(ranks)
        })
    }

    /// See [`Blocking::abort`].
    pub fn abort(&self, why: &str) {
        let Ok(mut state) = self.lock() else { return };
        state.abort(why);
        // The abort of an attached process reaches nobody else, who must not go on waiting for it.
        if self.is_attached()
            && let Some(cause) = state.machine.coordinator().why_aborted()
        {
            state.cluster.say_goodbye(Error::new(ErrorKind::Unavailable, cause));
        }
    }

    fn coordinate<T>(&self, call: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let outcome = call(&mut self.lock()?);
        outcome.map_err(|error| self.blame(error))
    }
}

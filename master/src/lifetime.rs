//! Opening and closing sessions. Plans and eager calls hold a session's [`Lifetime`], so they can
//! tell when it has closed.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tensorlane_base::{Error, Rank, Result, error};
use tensorlane_worker::protocol::{ProgramId, Request, SessionId, SessionInfo};

use crate::env::MasterEnv;

type ById = BTreeMap<SessionId, Weak<Lifetime>>;

/// A master's open sessions, or `None` once the master has stopped.
pub struct OpenSessions(Mutex<Option<ById>>);

impl OpenSessions {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(ById::new()))))
    }

    pub fn open(
        self: &Arc<Self>,
        env: &Arc<MasterEnv>,
        is_isolated: bool,
    ) -> Result<Arc<Lifetime>> {
        let id = env.new_id();
        let workers = Mutex::new(Some(BTreeMap::new()));
        let lifetime = Arc::new(Lifetime {
            env: env.clone(),
            id,
            sessions: self.clone(),
            is_isolated,
            workers,
        });
        let mut sessions = self.0.lock();
        let all = sessions
            .as_mut()
            .ok_or_else(|| error!(FailedPrecondition, "the master has stopped"))?;
        all.insert(id, Arc::downgrade(&lifetime));
        Ok(lifetime)
    }

    /// Closes every session. New ones may be opened afterwards.
    pub fn close_all(&self) {
        let open = self.0.lock().as_mut().map(std::mem::take);
        close_each(open);
    }

    /// Closes every session, and refuses new ones.
    pub fn shut_down(&self) {
        let open = self.0.lock().take();
        close_each(open);
    }
}

fn close_each(open: Option<ById>) {
    open.into_iter().flatten().filter_map(|(_, it)| it.upgrade()).for_each(|it| _ = it.close());
}

/// Whether a session is open, and the workers that must be told when it closes.
pub struct Lifetime {
    pub env: Arc<MasterEnv>,
    pub id: SessionId,
    sessions: Arc<OpenSessions>,
    is_isolated: bool,
    workers: Mutex<Option<BTreeMap<Rank, ProgramId>>>,
}

fn closed() -> Error {
    error!(Aborted, "the session is closed")
}

impl Lifetime {
    /// Keeps the session from closing while the guard lives, or fails if it has closed. The guard
    /// holds the workers that have state for it, each with the last program that it was sent.
    pub fn hold(&self) -> Result<MappedMutexGuard<'_, BTreeMap<Rank, ProgramId>>> {
        MutexGuard::try_map(self.workers.lock(), Option::as_mut).map_err(|_| closed())
    }

    pub fn session_info(&self, rank: Rank) -> SessionInfo {
        let devices = &self.env.devices;
        let job = devices[rank].job.clone();
        let device_index = devices.iter().filter(|&it| *it < devices[rank]).count();
        SessionInfo {
            session: self.id,
            is_isolated: self.is_isolated,
            job: job.unwrap_or_default(),
            device_index,
        }
    }

    /// Aborts the session's steps and frees its state. If a worker cannot be reached, the others
    /// are still told, and then the error is returned.
    pub fn close(&self) -> Result<()> {
        let Some(workers) = self.workers.lock().take() else {
            return Ok(());
        };
        self.env.steps.abort(self.id, &error!(Cancelled, "the session was closed"));
        let tell = |worker| self.env.send_request(worker, &Request::Close(self.id));
        let told = Vec::from_iter(workers.into_keys().map(tell));
        self.env.worker.close(self.id);
        self.sessions.0.lock().iter_mut().for_each(|all| _ = all.remove(&self.id));
        told.into_iter().collect()
    }
}

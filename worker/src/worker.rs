//! What one rank keeps from step to step.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tensorlane_base::Result;
use tensorlane_graph::Graph;
use tensorlane_rendezvous_rdma::Endpoint;

use crate::action::BuildContext;
use crate::blocking::BlockingPool;
use crate::collectives::Groups;
use crate::constants::Constants;
use crate::files::Files;
use crate::pool::Pool;
use crate::program::Program;
use crate::protocol::{SessionId, SessionInfo};
use crate::state::{Containers, Scope};

/// Runs programs on one rank.
pub struct Worker {
    pub(crate) endpoint: Endpoint,
    pub(crate) files: Files,
    pub(crate) pool: Arc<Pool>,
    pub(crate) blocking: Arc<BlockingPool>,
    /// For file ops, and those that the program has added.
    pub(crate) kernels: Arc<BlockingPool>,
    pub(crate) groups: Groups,
    /// The state of all sessions that are not isolated.
    shared: Arc<Containers>,
    sessions: Mutex<HashMap<SessionId, Arc<Scope>>>,
    constants: Constants,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.pool.stop();
    }
}

impl Worker {
    /// A worker with no state and no threads yet.
    pub fn new(endpoint: Endpoint, files: Files) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            files,
            pool: Arc::default(),
            blocking: Arc::default(),
            kernels: BlockingPool::bounded().into(),
            groups: Groups::default(),
            shared: Arc::default(),
            sessions: Mutex::default(),
            constants: Constants::default(),
        })
    }

    /// Where its ops may read and write.
    pub fn files(&self) -> &Files {
        &self.files
    }

    /// Compiles a partition of a session, which lasts from now until it is closed. `slack` is by node.
    pub fn compile(
        &self,
        session_info: &SessionInfo,
        graph: &Graph,
        slack: &[u64],
    ) -> Result<Arc<Program>> {
        let containers =
            || if session_info.is_isolated { Arc::default() } else { self.shared.clone() };
        let new = || Arc::new(Scope::new(session_info.clone(), containers()));
        let scope = self.sessions.lock().entry(session_info.session).or_insert_with(new).clone();
        Program::compile(graph, slack, self.build_context(), scope).map(Arc::new)
    }

    /// Forgets a session's own state.
    pub fn close(&self, session: SessionId) {
        self.sessions.lock().remove(&session);
    }

    /// Forgets the shared state in some containers, and the groups that span steps.
    pub fn reset(&self, containers: &[String]) {
        self.groups.reset();
        self.shared.clear(containers);
    }

    pub(crate) fn build_context(&self) -> BuildContext<'_> {
        BuildContext { endpoint: &self.endpoint, files: &self.files, constants: &self.constants }
    }
}

//! The state and threads that one rank keeps between steps.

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
    /// The threads for file ops and custom ops.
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
    /// Creates a worker. Its threads start on demand.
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

    /// Compiles a partition, and creates its session's state if that is new. The state lasts until
    /// [`close`](Self::close). `slack` has one entry for each node.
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

    /// Frees a session's private state.
    pub fn close(&self, session: SessionId) {
        self.sessions.lock().remove(&session);
    }

    /// Clears the shared variables and queues in `containers`, and the collective groups that span
    /// steps.
    pub fn reset(&self, containers: &[String]) {
        self.groups.reset();
        self.shared.clear(containers);
    }

    /// How often its collective groups have been reset.
    pub fn resets(&self) -> u64 {
        self.groups.resets()
    }

    pub(crate) fn build_context(&self) -> BuildContext<'_> {
        BuildContext { endpoint: &self.endpoint, files: &self.files, constants: &self.constants }
    }
}

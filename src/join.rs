//! Joining a job.

use tensorlane_base::Settings;
use tensorlane_rendezvous_rdma::Endpoint;

use crate::wait::WaitOptions;
use crate::world::warn;
use crate::{Cancel, Result, World};

impl World {
    /// Joins the job that this process was started in, by `tensorlane launch`, mpirun, mpiexec,
    /// prterun, srun, torchrun or hand, and waits until every rank has. Outside any, this is rank 0
    /// of a world of one. Under a launcher that it cannot work with, it fails.
    ///
    /// The process is then bound to its [share of the host](Self::locality), as `TENSORLANE_BIND`
    /// says. By default a job of torchrun's keeps its CPU mask.
    pub fn join() -> Result<Self> {
        Self::join_as(WaitOptions::default())
    }

    /// As [`join`](Self::join), but `cancel` ends the wait for the other ranks, and every later
    /// wait too.
    pub fn join_with_cancel(cancel: &Cancel) -> Result<Self> {
        Self::join_as(WaitOptions { timeout: None, cancel: Some(cancel.clone()) })
    }

    /// Another world of the same ranks, as `MPI_Comm_dup` gives. Every rank must call this, and it
    /// waits as a [`barrier`](Self::barrier) does.
    ///
    /// The two share nothing: each has its own names, groups, store and registered memory, and is
    /// aborted and closed by itself. The new one waits as this handle does.
    pub fn duplicate(&self) -> Result<Self> {
        let endpoint = self.endpoint().duplicate(self.wait_options.start())?;
        Ok(Self::of_endpoint(endpoint).with_wait_options(self.wait_options.clone()))
    }

    fn join_as(wait_options: WaitOptions) -> Result<Self> {
        let (settings, warnings) = Settings::from_env()?;
        warnings.into_iter().for_each(warn);
        Self::join_with(settings, wait_options)
    }

    /// Not public API.
    #[doc(hidden)]
    pub fn join_with(settings: Settings, wait_options: WaitOptions) -> Result<Self> {
        Endpoint::check(&settings)?;
        let endpoint = Endpoint::join(settings, wait_options.start())?;
        Ok(Self::of_endpoint(endpoint).with_wait_options(wait_options))
    }
}

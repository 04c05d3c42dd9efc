//! Joining a job.

use std::fmt::Display;

use tensorlane_base::Settings;
use tensorlane_rendezvous_rdma::{Collective, Endpoint};

use crate::wait::WaitOptions;
use crate::world::warn;
use crate::{Cancel, Error, ErrorKind, Result, World};

pub(crate) fn settings() -> Result<Settings> {
    let (settings, warnings) = Settings::from_env()?;
    warnings.into_iter().for_each(warn);
    Ok(settings)
}

fn failed(why: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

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

    /// Joins as `rank` of `size` processes that the program can reach already, as through an MPI
    /// communicator. Each of them must call this, and it needs no launcher. A process may so join any
    /// number of worlds. Its CPU mask is left alone, unless `TENSORLANE_BIND` is set.
    ///
    /// `all_gather(ours, all)` must fill `all` with every rank's `ours`, in the order of the ranks. It is
    /// called a few times, on this thread and with the same lengths on every rank. If one rank's settings
    /// are wrong, all fail and say why.
    ///
    /// ```no_run
    /// # fn main() -> tensorlane::Result<()> {
    /// # let (rank, size) = (0, 2);
    /// # fn mpi_allgather(_: &[u8], _: &mut [u8]) -> std::io::Result<()> { Ok(()) }
    /// let world = tensorlane::World::join_with_all_gather(rank, size, mpi_allgather)?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn join_with_all_gather<E: Display>(
        rank: usize,
        size: usize,
        mut all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<(), E>,
    ) -> Result<Self> {
        let collective = &mut |ours: &_, all: &mut _| all_gather(ours, all).map_err(failed);
        Self::join_through(Collective::AllGather(collective), rank, size, WaitOptions::default())
    }

    /// As [`join_with_all_gather`](Self::join_with_all_gather). `broadcast(bytes)` is called once, and must
    /// overwrite `bytes` with rank 0's. If a rank other than 0 cannot join, the rest wait for the join
    /// timeout.
    pub fn join_with_broadcast<E: Display>(
        rank: usize,
        size: usize,
        mut broadcast: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<Self> {
        let collective = &mut |bytes: &mut _| broadcast(bytes).map_err(failed);
        Self::join_through(Collective::Broadcast(collective), rank, size, WaitOptions::default())
    }

    /// Not public API.
    #[doc(hidden)]
    pub fn join_through(
        collective: Collective<'_>,
        rank: usize,
        size: usize,
        wait_options: WaitOptions,
    ) -> Result<Self> {
        let wait = wait_options.start();
        Endpoint::join_through(collective, rank, size, settings(), wait).map(Self::of_endpoint)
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
        Self::join_with(settings()?, wait_options)
    }

    /// Not public API.
    #[doc(hidden)]
    pub fn join_with(settings: Settings, wait_options: WaitOptions) -> Result<Self> {
        Endpoint::check(&settings)?;
        let endpoint = Endpoint::join(settings, wait_options.start())?;
        Ok(Self::of_endpoint(endpoint).with_wait_options(wait_options))
    }
}

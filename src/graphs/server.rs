//! A rank's part in running graphs.

use std::sync::Arc;
use std::{fmt, thread};

use tensorlane_base::{Promise, error};
use tensorlane_master::{Jobs, Master};
#[cfg(feature = "grpc")]
use tensorlane_service::{GrpcServer, ListenOptions};

use crate::wait::WaitOptions;
use crate::{Files, Result, World};

/// How to start a [`Server`]. Give every rank the same.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServerOptions {
    /// Names for the ranks, in order: with `ps=1,worker=2`, rank 1 is `/job:worker/task:0`.
    /// Without any, rank *r* is `/job:worker/task:r`.
    pub jobs: Option<String>,
    /// Where ops may read and write files, such as checkpoints.
    pub files: Files,
}

/// Runs this rank's share of graphs, in the background. Every rank of a world starts one, and then
/// rank 0 opens sessions while the others [`join`](Self::join).
///
/// Clones share the server. On rank 0 it stops when the last clone and session have dropped.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// use tensorlane::{Graph, Node, Server, Tensor, World};
///
/// let world = World::join()?;
/// let server = Server::start(&world, &Default::default())?;
/// if world.rank() == 0 {
///     let mut graph = Graph::new();
///     graph.add(Node::constant("answer", &Tensor::scalar(42)));
///     let session = server.session(graph, &Default::default())?;
///     assert_eq!(session.run(&[], &["answer"], &[])?, [Tensor::scalar(42)]);
///     server.stop()?;
/// }
/// server.join()?;
/// world.close()
/// # }
/// ```
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    /// On rank 0.
    master: Option<Master>,
    ending: Arc<Promise<Result<()>>>,
    #[cfg(feature = "grpc")]
    files: Files,
    /// `None` once the server has stopped.
    #[cfg(feature = "grpc")]
    listeners: parking_lot::Mutex<Option<Vec<GrpcServer>>>,
    world: World,
}

impl Server {
    /// Starts this rank's server, without waiting for the others. A world has one at a time.
    ///
    /// The timeout and the cancellation of `world` apply to this server's calls and sessions.
    pub fn start(world: &World, options: &ServerOptions) -> Result<Self> {
        let jobs = options.jobs.as_deref().map_or_else(|| Ok(Jobs::default()), str::parse)?;
        let endpoint = world.endpoint().clone();
        let files = options.files.clone();
        endpoint.check_open()?;
        let ending = Arc::<Promise<_>>::default();
        let master = if world.rank() == 0 {
            Some(Master::new(endpoint, &jobs, files)?)
        } else {
            let ending = ending.clone();
            let work = move || {
                let outcome = tensorlane_worker::serve(&endpoint, files);
                ending.keep(|| outcome);
            };
            let thread = thread::Builder::new().name("tensorlane-worker".into());
            thread.spawn(work).map_err(tensorlane_base::no_thread)?;
            None
        };
        Ok(Self(Arc::new(Shared {
            master,
            ending,
            #[cfg(feature = "grpc")]
            files: options.files.clone(),
            #[cfg(feature = "grpc")]
            listeners: Some(Vec::new()).into(),
            world: world.clone(),
        })))
    }

    pub(crate) fn master(&self) -> Result<&Master> {
        let Shared { master, world, .. } = &*self.0;
        world.endpoint().check_origin()?;
        let rank = world.rank();
        let elsewhere =
            || error!(FailedPrecondition, "this is rank {rank}; only rank 0 can do that");
        master.as_ref().ok_or_else(elsewhere)
    }

    pub(crate) fn wait_options(&self) -> &WaitOptions {
        &self.0.world.wait_options
    }

    /// On rank 0, closes every session and drops the variables and queues in these containers. With
    /// none named, it clears the default container.
    pub fn reset(&self, containers: &[&str]) -> Result<()> {
        let containers: Vec<_> = containers.iter().map(|&name| name.into()).collect();
        self.master()?.reset(&containers, self.0.world.wait_options.start())
    }

    /// On rank 0, serves TensorFlow's clients too, until the server stops. Their target is `grpc://`
    /// and the address that this gives.
    ///
    /// Clients prove nothing, so remote ones are refused unless [`ServerOptions::files`] is confined.
    #[cfg(feature = "grpc")]
    pub fn listen(&self, options: &ListenOptions) -> Result<std::net::SocketAddr> {
        let master = self.master()?.clone();
        tensorlane_base::ensure!(
            !(options.allow_remote && matches!(self.0.files, Files::Anywhere)),
            InvalidArgument,
            "remote clients could write any file; start the server with Files::Under or Nowhere"
        );
        let mut listeners = self.0.listeners.lock();
        let listeners = listeners
            .as_mut()
            .ok_or_else(|| error!(FailedPrecondition, "the server has stopped"))?;
        let front = GrpcServer::start(master, options)?;
        let address = front.address();
        listeners.push(front);
        Ok(address)
    }

    /// On rank 0, closes every session and stops the servers of all ranks. The world goes on.
    pub fn stop(&self) -> Result<()> {
        self.0.stop(self.master()?)
    }

    /// Waits until rank 0 has stopped the server. Fails if rank 0 is lost first.
    pub fn join(&self) -> Result<()> {
        self.join_within(self.0.world.wait_options.start())
    }

    /// For the Python package, whose calls bring their own waits. Not public API.
    #[doc(hidden)]
    pub fn join_within(&self, wait: tensorlane_base::Wait<'_>) -> Result<()> {
        self.0.world.endpoint().check_origin()?;
        self.0.ending.wait(wait)?.clone()
    }
}

impl Shared {
    fn stop(&self, master: &Master) -> Result<()> {
        let stop = || {
            #[cfg(feature = "grpc")]
            drop(self.listeners.lock().take());
            master.stop()
        };
        self.ending.keep(stop).clone()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(master) = self.master.take() {
            if self.world.endpoint().is_inherited() {
                std::mem::forget(master);
            } else {
                // Workers that cannot be told will find out when this rank leaves.
                let _ = self.stop(&master);
            }
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("world", &self.0.world).finish_non_exhaustive()
    }
}

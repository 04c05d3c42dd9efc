//! Starting and stopping the gRPC server.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tensorlane_base::{Context, Result, ensure};
use tensorlane_master::{Master, Placement};
use tensorlane_os::Private;

use crate::access::AccessCheck;
use crate::service::Service;
use crate::threads::Threads;

/// Where and how to serve TensorFlow clients.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenOptions {
    /// With port 0 the system picks one. The default is `127.0.0.1:2222`.
    pub address: SocketAddr,
    /// Whether anyone who can reach the address may run graphs. Otherwise it must be a loopback
    /// address, and only this user's processes are served.
    pub allow_remote: bool,
    /// How long a session may go without a call before it is closed. The default is a day.
    pub idle_timeout: Duration,
    /// Where nodes that name no device go.
    pub place: Placement,
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 2222).into(),
            allow_remote: false,
            idle_timeout: Duration::from_secs(24 * 3600),
            place: Placement::Follow,
        }
    }
}

/// A running gRPC server. Dropping it closes its sessions and answers the calls in progress.
pub struct GrpcServer {
    address: SocketAddr,
    threads: Arc<Threads>,
    supervisor: Option<JoinHandle<()>>,
}

impl GrpcServer {
    /// Starts to serve, on threads of its own.
    pub fn start(master: Master, options: &ListenOptions) -> Result<Self> {
        let ListenOptions { address, allow_remote, idle_timeout, place } = *options;
        ensure!(
            allow_remote || address.ip().to_canonical().is_loopback(),
            InvalidArgument,
            "{address} is not a loopback address, and remote clients are not allowed"
        );
        ensure!(!idle_timeout.is_zero(), InvalidArgument, "the idle timeout is zero");
        let listener = Private::open(|| TcpListener::bind(address))
            .context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let service = Service::new(master, place, idle_timeout);
        let threads = Arc::new(Threads::new(listener, AccessCheck::new(allow_remote), service)?);
        Ok(Self { address, supervisor: Some(threads.start()?), threads })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for GrpcServer {
    fn drop(&mut self) {
        let Some(supervisor) = self.supervisor.take() else { return };
        if self.threads.is_inherited() {
            return std::mem::forget((supervisor, self.threads.clone()));
        }
        self.threads.stop();
        supervisor.thread().unpark();
        let _ = supervisor.join();
    }
}

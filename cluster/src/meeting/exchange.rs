//! Distributes rank 0's invitation by whatever the launcher offers: PMIx, PMI, a store, a socket or
//! a file.

use std::sync::atomic::{AtomicBool, Ordering};

use tensorlane_base::settings::{Exchange, PmiServer};
use tensorlane_base::{Context, Result, bail, ensure};

use super::deadline::Deadline;
use super::job_size::JobSize;
use super::store::Publisher;
use super::tcp_store::{Client, MinimalServer};
use super::{file, local, pmi, pmix, store};

/// Keeps rank 0's invitation available until the job has formed.
pub enum Publication<'a> {
    None,
    File { _file: file::Publication },
    Local(local::Server),
    Store(Publisher<'a>),
    MinimalServer(MinimalServer),
}

impl Publication<'_> {
    /// Whether ranks get the invitation only through [`answer`](Self::answer).
    pub fn needs_polling(&self) -> bool {
        !matches!(self, Self::None | Self::File { .. })
    }

    /// Notes which ranks have asked for the invitation.
    pub fn poll_requests(&mut self) -> Result<()> {
        if let Self::Store(publisher) = self { publisher.poll_requests() } else { Ok(()) }
    }

    /// Answers those ranks. Between `poll_requests` and this, check that the job has not formed.
    pub fn answer(&mut self) -> Result<()> {
        match self {
            Self::None | Self::File { .. } => Ok(()),
            Self::Local(server) => server.answer(),
            Self::Store(publisher) => publisher.answer(),
            Self::MinimalServer(server) => server.answer(),
        }
    }
}

/// The store's `host:port`, if the exchange is a store.
pub fn store_address(exchange: &Exchange) -> Option<&str> {
    match exchange {
        Exchange::TcpStore { address, .. } => Some(address),
        Exchange::Relay(relay) => relay.address.as_deref(),
        _ => None,
    }
}

pub fn store_port(exchange: &Exchange) -> Option<u16> {
    store_address(exchange)?.rsplit_once(':')?.1.parse().ok()
}

/// A name for the job that is unique on this host, if the exchange gives one.
pub fn job_name(exchange: &Exchange) -> Option<String> {
    match exchange {
        Exchange::Local(job) | Exchange::Pmix { job, .. } => Some(job.clone()),
        Exchange::File(path) => Some(path.display().to_string()),
        Exchange::Pmi(PmiServer::Port { address, .. }) => Some(address.clone()),
        &Exchange::Pmi(PmiServer::Descriptor(descriptor)) => pmi::socket_name(descriptor),
        Exchange::TcpStore { address, .. } => Some(address.clone()),
        // Any number of other groups may share a store, each under its prefix.
        Exchange::Relay(relay) => relay.address.clone().filter(|_| relay.is_launchers),
    }
}

pub fn works_once(exchange: &Exchange) -> bool {
    !matches!(exchange, Exchange::TcpStore { .. } | Exchange::Relay(_))
}

fn check_first_join(exchange: &Exchange) -> Result<()> {
    static IS_USED: AtomicBool = AtomicBool::new(false);
    let is_used = works_once(exchange) && IS_USED.swap(true, Ordering::Relaxed);
    ensure!(
        !is_used,
        FailedPrecondition,
        "under a launcher, a process can join only once; for another world, duplicate the first"
    );
    Ok(())
}

/// Queries the job's size from a launcher that does not put it in the environment.
pub fn job_size(exchange: &Exchange, deadline: Deadline<'_>) -> Result<JobSize> {
    match exchange.clone() {
        Exchange::Pmix { reconnects, .. } => {
            deadline.run_on_thread(move || pmix::job_size(reconnects)).context(|| "PMIx")
        }
        Exchange::Pmi(server) => {
            deadline.run_on_thread(move || pmi::job_size(&server)).context(|| "PMI")
        }
        _ => bail!(Internal, "the job's size is unknown"),
    }
}

/// Broadcasts rank 0's `text` through PMIx or PMI. Every rank must call this.
fn broadcast(exchange: &Exchange, text: Option<String>, deadline: Deadline<'_>) -> Result<String> {
    match exchange.clone() {
        Exchange::Pmix { reconnects, .. } => {
            deadline.run_on_thread(move || pmix::share(reconnects, text)).context(|| "PMIx")
        }
        Exchange::Pmi(server) => {
            deadline.run_on_thread(move || pmi::share(&server, text)).context(|| "PMI")
        }
        _ => bail!(Internal, "the launcher has no broadcast"),
    }
}

fn master(address: &str) -> String {
    format!("MASTER_ADDR and MASTER_PORT give {address}")
}

/// On rank 0, publishes the invitation.
pub fn post<'a>(
    exchange: &'a Exchange,
    text: String,
    job_size: JobSize,
    deadline: Deadline<'a>,
) -> Result<Publication<'a>> {
    check_first_join(exchange)?;
    match exchange {
        Exchange::Local(job) => local::Server::open(job, text).map(Publication::Local),
        Exchange::File(path) => file::post(path, &text).map(|_file| Publication::File { _file }),
        Exchange::Relay(relay) => {
            Publisher::new(Box::new(relay.clone()), &text).map(Publication::Store)
        }
        Exchange::TcpStore { address, is_agents } => {
            let post = |client| Publisher::new(Box::new(client), &text).map(Publication::Store);
            let serve_or_post = || {
                let port = store_port(exchange).unwrap_or_default();
                match MinimalServer::open(address, port, job_size, &text)? {
                    Some(server) => Ok(Publication::MinimalServer(server)),
                    None => Client::connect(address, deadline).and_then(post).context(|| {
                        "the port is in use, but not by PyTorch's store; do two processes claim to be rank 0?"
                    }),
                }
            };
            let publication =
                if *is_agents { Client::retry(address, deadline, post) } else { serve_or_post() };
            publication.context(|| master(address))
        }
        Exchange::Pmix { .. } | Exchange::Pmi(_) => {
            broadcast(exchange, Some(text), deadline).map(|_| Publication::None)
        }
    }
}

/// On any other rank, waits for the invitation.
pub fn fetch(exchange: &Exchange, deadline: Deadline<'_>) -> Result<String> {
    check_first_join(exchange)?;
    match exchange {
        Exchange::Local(job) => local::fetch(job, deadline),
        Exchange::File(path) => file::read(path, deadline),
        Exchange::Relay(relay) => store::fetch(relay, deadline),
        Exchange::TcpStore { address, .. } => {
            Client::retry(address, deadline, |client| store::fetch(&client, deadline))
                .context(|| master(address))
        }
        Exchange::Pmix { .. } | Exchange::Pmi(_) => broadcast(exchange, None, deadline),
    }
}

//! Bootstrap: finding rank 0's address and the job's secret, from the settings or through a
//! launcher.

mod claim;
mod deadline;
mod doors;
mod exchange;
mod file;
mod finalizer;
pub mod invitation;
mod job_size;
pub mod listeners;
mod local;
pub mod pmi;
mod pmix;
mod routes;
mod store;
mod supplied;
mod tcp_store;
mod ticket;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use tensorlane_base::settings::{ADDR, Addresses, Duplicate, Job, Meeting, Ports, Secret};
use tensorlane_base::{Context, Rank, Result, Settings, bail, ensure, error};

pub use self::claim::Claim;
pub use self::deadline::{Deadline, backoff};
pub use self::doors::Doors;
pub use self::exchange::Publication;
use self::invitation::{Host, Invitation, new_secret};
use self::job_size::JobSize;
pub use self::listeners::Listeners;
use self::routes::Routes;
pub use self::routes::first_of_each_family;
pub use self::supplied::Collective;
use self::supplied::Statement;
pub use self::ticket::Ticket;
use crate::frame::UNNUMBERED;

/// What a rank has learnt through the program's own collective. A world of one needs nothing.
#[derive(Default)]
pub struct Introduction(pub(crate) Option<Bootstrap<'static>>);

impl Introduction {
    /// Passes rank 0's invitation on. Every rank makes the same calls of `collective`, even one whose
    /// `settings` are wrong, so that none is left waiting in one.
    pub fn through(
        mut collective: Collective<'_>,
        rank: Rank,
        size: usize,
        settings: Result<&Settings>,
    ) -> Result<Self> {
        JobSize { size, on_one_host: false }.check(rank)?;
        let ours = settings.and_then(|settings| Ok((settings, Host::examine()?)));
        if size == 1 {
            return ours.map(|_| Self::default());
        }
        let roll = collective.call_roll(rank, size, ours.is_ok())?;
        let job_size = JobSize { size, on_one_host: roll.on_one_host };
        let speaker = roll.first_failure.unwrap_or(0);
        let mut root = None;
        let statement = match &ours {
            _ if rank != speaker => Statement::default(),
            Err(error) => Statement::of(Err(error.clone())),
            Ok((settings, host)) => {
                let listening = Bootstrap::root(host, job_size, settings, settings.ports);
                Statement::of(listening.map(|(bootstrap, invitation)| {
                    root = Some(bootstrap);
                    invitation
                }))
            }
        };
        let heard = collective.broadcast(speaker, size, statement);
        let (settings, host) = ours?;
        let invitation = heard?.read(speaker)?;
        let invited = || Bootstrap::invited(rank, &invitation, None, &host, settings.ports);
        root.map_or_else(invited, Ok).map(|bootstrap| Self(Some(bootstrap)))
    }
}

/// Finds the job's size, querying the launcher if necessary. Fails if this process cannot be the
/// rank that `job` names.
pub fn find_job_size(job: &Job, deadline: Deadline<'_>) -> Result<JobSize> {
    Claim::check(job)?;
    let job_size = match (&job.meeting, job.size) {
        (Meeting::Impossible(error), _) => return Err(error.clone()),
        (&Meeting::Launched { on_one_host, .. }, Some(size)) => JobSize { size, on_one_host },
        (Meeting::Launched { exchange, .. }, None) => exchange::job_size(exchange, deadline)?,
        (Meeting::Given { .. } | Meeting::Duplicate(_) | Meeting::Supplied, size) => {
            JobSize { size: size.unwrap_or(1), on_one_host: false }
        }
    };
    match &job.not_alone {
        Some(error) if job_size.size == 1 => Err(error.clone()),
        _ => job_size.check(job.rank).map(|()| job_size),
    }
}

/// What a rank needs in order to join.
pub struct Bootstrap<'a> {
    /// Rank 0's addresses, in the order in which to try them.
    pub roots: Vec<SocketAddr>,
    /// Where other ranks reach this one.
    pub listeners: Listeners,
    pub secret: Secret,
    /// On rank 0, serves the invitation. It must be polled until the job has formed.
    pub publication: Publication<'a>,
}

impl<'a> Bootstrap<'a> {
    pub fn find(
        job: &'a Job,
        job_size: JobSize,
        settings: &Settings,
        deadline: Deadline<'a>,
    ) -> Result<Self> {
        match &job.meeting {
            Meeting::Impossible(error) => Err(error.clone()),
            Meeting::Given { address, secret } => {
                Self::given(job.rank, address, secret.clone(), settings.ports)
                    .context(|| format!("{ADDR}={address}"))
            }
            Meeting::Duplicate(duplicate) => Self::duplicate(job.rank, duplicate, settings.ports),
            Meeting::Launched { exchange, .. } => {
                // Keep the store's port free, since the program may start PyTorch's store later.
                let store_port = exchange::store_port(exchange);
                let ports = store_port.map_or(settings.ports, |it| settings.ports.without(it));
                let host = Host::examine()?;
                if job.rank != 0 {
                    let invitation = exchange::fetch(exchange, deadline)?;
                    let store = exchange::store_address(exchange);
                    return Self::invited(job.rank, &invitation, store, &host, ports);
                }
                let (root, invitation) = Self::root(&host, job_size, settings, ports)?;
                let publication = exchange::post(exchange, invitation, job_size, deadline)?;
                Ok(Self { publication, ..root })
            }
            Meeting::Supplied => bail!(Internal, "the program's collective has not been run"),
        }
    }

    /// For the holder of a ticket.
    pub fn attaching(ticket: &Ticket, ports: Ports) -> Result<Self> {
        let (routes, port) = ticket.routes()?;
        Self::by(routes, UNNUMBERED, port, ticket.secret(), ports)
    }

    /// For a world of one, which listens only once it invites others.
    pub fn alone(secret: Secret, ports: Ports) -> Result<Self> {
        let listeners = listen(0, IpAddr::from(Ipv4Addr::LOCALHOST).into(), ports)?;
        let roots = vec![listeners.address()];
        Ok(Self { roots, listeners, secret, publication: Publication::None })
    }

    /// Has rank 0 listen, and gives its invitation too.
    fn root(
        host: &Host,
        job_size: JobSize,
        settings: &Settings,
        ports: Ports,
    ) -> Result<(Self, String)> {
        let interface = settings.interface.as_deref();
        let addresses = host.addresses(interface, job_size.on_one_host)?;
        let is_chosen = job_size.on_one_host || interface.is_some();
        let chosen = first_of_each_family(&addresses).filter(|_| is_chosen);
        let listeners = listen(0, chosen.unwrap_or(Listeners::ANYWHERE), ports)?;
        let root = listeners.address();
        let offered = if is_chosen { listeners.addresses.iter().collect() } else { addresses };
        let invitation = Invitation::new(host, offered, root)?;
        let secret = invitation.secret();
        let root = Self { roots: vec![root], listeners, secret, publication: Publication::None };
        Ok((root, invitation.emit()))
    }

    fn duplicate(rank: Rank, duplicate: &Duplicate, ports: Ports) -> Result<Self> {
        let listeners = listen(rank, duplicate.addresses, ports)?;
        let ours = format!("{} {}", listeners.address().port(), new_secret()?);
        let text = (duplicate.broadcast)((rank == 0).then_some(ours))?;
        let parsed =
            text.split_once(' ').and_then(|(port, secret)| Some((port.parse().ok()?, secret)));
        let (port, secret) =
            parsed.ok_or_else(|| error!(Internal, "rank 0's invitation is malformed"))?;
        let roots = duplicate.roots.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        Ok(Self { roots, listeners, secret: secret.into(), publication: Publication::None })
    }

    /// `store` is the address of the one that brought the invitation, if one did.
    fn invited(
        rank: Rank,
        invitation: &str,
        store: Option<&str>,
        host: &Host,
        ports: Ports,
    ) -> Result<Self> {
        let invitation = Invitation::parse(invitation)?;
        let secret = invitation.secret();
        let root = invitation.listener();
        if root.ip().is_unspecified() && invitation.is_from(host) {
            return Self::on_root_host(rank, root, secret, ports);
        }
        let candidates = invitation.candidates(host, store);
        let Some(routes) = Routes::find(&candidates, root.port())? else {
            bail!(
                Unavailable,
                "{}",
                host.cannot_reach(format_args!("rank {rank}"), invitation.addresses())
            );
        };
        Self::by(routes, rank, root.port(), secret, ports)
    }

    fn given(rank: Rank, name: &str, secret: Secret, ports: Ports) -> Result<Self> {
        let mut found: Vec<_> = name.to_socket_addrs()?.collect();
        ensure!(!found.is_empty(), InvalidArgument, "that host has no address");
        found.retain(|it| !routes::is_link_local(it.ip()));
        let Some(root) = found.iter().copied().min_by_key(SocketAddr::is_ipv6) else {
            bail!(InvalidArgument, "it is link-local; give an address that is routable")
        };
        let ips: Vec<_> = found.iter().map(SocketAddr::ip).collect();
        let ports = ports.without(root.port());
        let is_this_host = means_this_host(name, root);
        if rank == 0 {
            let own = first_of_each_family(&routes::own(&ips)?).unwrap_or(root.ip().into());
            let listeners =
                listen_as_root(if is_this_host { Listeners::ANYWHERE } else { own }, root)?;
            return Ok(Self {
                roots: vec![root],
                listeners,
                secret,
                publication: Publication::None,
            });
        }
        if is_this_host {
            return Self::on_root_host(rank, root, secret, ports);
        }
        match Routes::find(&ips, root.port())? {
            Some(routes) => Self::by(routes, rank, root.port(), secret, ports),
            None => bail!(
                Unavailable,
                "{}",
                Host::examine()?.cannot_reach(format_args!("rank {rank}"), &ips)
            ),
        }
    }

    /// For a rank on rank 0's host. It listens on every interface, and rank 0 fills in the address
    /// that other hosts use.
    fn on_root_host(rank: Rank, root: SocketAddr, secret: Secret, ports: Ports) -> Result<Self> {
        let listeners = listen(rank, Listeners::ANYWHERE, ports)?;
        Ok(Self { roots: vec![root], listeners, secret, publication: Publication::None })
    }

    fn by(routes: Routes, rank: Rank, port: u16, secret: Secret, ports: Ports) -> Result<Self> {
        let listeners = listen(rank, routes.local, ports)?;
        let roots = routes.remote.iter().take(listeners.addresses.iter().count());
        let roots = roots.map(|ip| SocketAddr::new(ip, port)).collect();
        Ok(Self { roots, listeners, secret, publication: Publication::None })
    }
}

fn listen(rank: Rank, addresses: Addresses, ports: Ports) -> Result<Listeners> {
    ports.bind(|port| Listeners::bind(addresses, port)).context(|| match rank {
        UNNUMBERED => format!("cannot listen on {addresses}"),
        _ => format!("rank {rank} cannot listen on {addresses}"),
    })
}

fn listen_as_root(addresses: Addresses, root: SocketAddr) -> Result<Listeners> {
    let listeners = Listeners::bind(addresses, root.port()).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            error!(InvalidArgument, "it is in use; do two processes claim to be rank 0?")
        }
        _ => cause.into(),
    });
    listeners.context(|| format!("rank 0 cannot listen on {root}"))
}

/// Whether `name` means this host in general, which other hosts may know by a different address.
/// Debian resolves a host's own name to loopback.
fn means_this_host(name: &str, resolved: SocketAddr) -> bool {
    let is_literal =
        name.parse::<SocketAddr>().is_ok() || name.to_lowercase().starts_with("localhost:");
    resolved.ip().is_unspecified() || (resolved.ip().is_loopback() && !is_literal)
}

//! Finding rank 0 and the job's secret, from the settings or by way of a launcher.

mod file;
pub mod invitation;
pub mod pmi;
mod pmix;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use mio::net::TcpListener;
use tensorlane_base::settings::{ADDR, Exchange, JOIN_TIMEOUT, Job, Meeting, Secret};
use tensorlane_base::{Context, Result, Wait, bail, ensure, error, unparker};
use tensorlane_os::Private;

use self::invitation::{Host, Invitation};

/// What a rank needs in order to join.
pub struct Venue {
    pub root: SocketAddr,
    /// Where other ranks reach this one.
    pub listener: Private<TcpListener>,
    pub secret: Secret,
    /// To be kept until the job has formed.
    pub notice: Option<file::Notice>,
}

impl Venue {
    pub fn find(job: &Job, timeout: Duration, wait: Wait<'_>) -> Result<Self> {
        match &job.meeting {
            Meeting::Given { address, secret } => {
                Self::given(job, address, secret.clone()).context(|| format!("{ADDR}={address}"))
            }
            Meeting::Launched { exchange, on_one_host, interface } => {
                let host = Host::examine()?;
                let wait = wait.or_within(timeout);
                if job.rank == 0 {
                    let addresses = host.addresses(interface.as_deref(), *on_one_host)?;
                    let is_chosen = *on_one_host || interface.is_some();
                    let ip = if is_chosen { addresses[0] } else { anywhere(addresses[0]) };
                    let listener = listen(0, SocketAddr::new(ip, 0))?;
                    let root = listener.local_addr()?;
                    let invitation = Invitation::new(&host, addresses, root)?;
                    let notice = share(exchange, Some(invitation.emit()), wait)?.1;
                    return Ok(Self { root, listener, secret: invitation.secret(), notice });
                }
                let invitation = Invitation::parse(&share(exchange, None, wait)?.0)?;
                let root = invitation.root_for(&host);
                let listener = listen(job.rank, own_end(root, root.ip().is_unspecified())?)?;
                Ok(Self { root, listener, secret: invitation.secret(), notice: None })
            }
        }
    }

    fn given(job: &Job, name: &str, secret: Secret) -> Result<Self> {
        let found = name.to_socket_addrs().map(|all| all.min_by_key(SocketAddr::is_ipv6));
        let root = found?.ok_or_else(|| error!(InvalidArgument, "that host has no address"))?;
        let is_link_local = matches!(root.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
        ensure!(
            !is_link_local,
            InvalidArgument,
            "it is link-local; give an address that is routable"
        );
        let address = match (job.rank, means_this_host(name, root)) {
            (0, true) => SocketAddr::new(anywhere(root.ip()), root.port()),
            (0, false) => root,
            (_, is_vague) => own_end(root, is_vague)?,
        };
        Ok(Self { root, listener: listen(job.rank, address)?, secret, notice: None })
    }
}

/// Has rank 0's `text` reach every rank.
fn share(
    exchange: &Exchange,
    text: Option<String>,
    wait: Wait<'_>,
) -> Result<(String, Option<file::Notice>)> {
    static HAS_SHARED: AtomicBool = AtomicBool::new(false);
    let may_share =
        matches!(exchange, Exchange::Relay(_)) || !HAS_SHARED.swap(true, Ordering::Relaxed);
    ensure!(may_share, FailedPrecondition, "under a launcher, a process can join only once");
    let shared = match (exchange, text) {
        (Exchange::Relay(relay), text) => relay.0(text),
        (Exchange::File(path), None) => file::read(path, wait),
        (Exchange::File(path), Some(text)) => {
            return file::post(path, &text).map(|notice| (text, Some(notice)));
        }
        (Exchange::Pmix, text) => bounded(wait, || pmix::share(text)).context(|| "PMIx"),
        (&Exchange::Pmi(fd), text) => bounded(wait, move || pmi::share(fd, text)).context(|| "PMI"),
    };
    shared.map(|text| (text, None))
}

/// A launcher's calls take no deadline, so they are made by a thread that can be left behind.
fn bounded(
    wait: Wait<'_>,
    call: impl FnOnce() -> Result<String> + Send + 'static,
) -> Result<String> {
    let ((finished, outcome), waker) = (mpsc::channel(), unparker());
    let _watch = wait.watch(|| waker.clone());
    thread::Builder::new().name("tl-launcher".into()).spawn(move || {
        let _ = finished.send(call());
        waker.wake();
    })?;
    loop {
        match outcome.try_recv() {
            Ok(result) => return result,
            Err(TryRecvError::Disconnected) => bail!(Internal, "the launcher's thread has ended"),
            Err(TryRecvError::Empty) => wait.check_cancel()?,
        }
        let late = |_| error!(DeadlineExceeded, "some rank did not join in time ({JOIN_TIMEOUT})");
        wait.park().map_err(late)?;
    }
}

fn listen(rank: usize, address: SocketAddr) -> Result<Private<TcpListener>> {
    let listener = Private::open(|| TcpListener::bind(address));
    let listener = listener.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            error!(InvalidArgument, "it is in use; do two processes claim to be rank {rank}?")
        }
        _ => cause.into(),
    });
    listener.context(|| format!("rank {rank} cannot listen on {address}"))
}

/// Where to listen, given rank 0's address. If that `is_vague`, so that it only says "this host",
/// it is left to rank 0 to find out how others reach us.
fn own_end(root: SocketAddr, is_vague: bool) -> Result<SocketAddr> {
    match is_vague {
        true => Ok(SocketAddr::new(anywhere(root.ip()), 0)),
        false => route_to(root).context(|| format!("no route to {root}")),
    }
}

/// Whether `name` stands for this host as a whole, which others may know by an address that we do
/// not. Debian resolves a host's own name to loopback.
fn means_this_host(name: &str, resolved: SocketAddr) -> bool {
    let is_literal =
        name.parse::<SocketAddr>().is_ok() || name.to_lowercase().starts_with("localhost:");
    resolved.ip().is_unspecified() || (resolved.ip().is_loopback() && !is_literal)
}

fn anywhere(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Any port on the local address that leads to `root`. Connecting a UDP socket sends nothing.
fn route_to(root: SocketAddr) -> io::Result<SocketAddr> {
    let probe = UdpSocket::bind((anywhere(root.ip()), 0))?;
    probe.connect(root)?;
    let mut address = probe.local_addr()?;
    address.set_port(0);
    Ok(address)
}

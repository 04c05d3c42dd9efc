//! The host's ports of connection management. Each that is bound is an abstract Unix socket, so it
//! belongs to one network namespace, is freed when its process dies, and can be sent requests.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use tensorlane_os::Private;

/// A bound port, at which requests for connections arrive.
pub type Service = Private<UnixDatagram>;

/// `None` stands for every address.
fn name(ip: Option<IpAddr>, port: u16) -> io::Result<net::SocketAddr> {
    let ip = ip.map_or("any".into(), |ip| ip.to_canonical().to_string());
    net::SocketAddr::from_abstract_name(format!("tensorlane-soft-roce/{port}/{ip}"))
}

/// Binds `address`, on a host whose addresses are `host`.
pub fn bind(address: SocketAddr, host: &[IpAddr]) -> io::Result<Service> {
    let port = address.port();
    let ip = Some(address.ip()).filter(|ip| !ip.is_unspecified());
    let own = name(ip, port)?;
    let service = Private::open(|| UnixDatagram::bind_addr(&own))?;
    service.set_nonblocking(true)?;
    let rivals = if ip.is_some() { vec![None] } else { host.iter().copied().map(Some).collect() };
    let probe = UnixDatagram::unbound()?;
    for rival in rivals {
        if probe.connect_addr(&name(rival, port)?).is_ok() {
            return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
        }
    }
    Ok(service)
}

/// Sends `bytes` to whoever has bound `address`. Says false if nobody has.
pub fn send(address: SocketAddr, bytes: &[u8]) -> io::Result<bool> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    for ip in [Some(address.ip()), None] {
        match socket.send_to_addr(bytes, &name(ip, address.port())?) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {}
            // If its queue is full, the request is lost, and will be sent again.
            _ => return Ok(true),
        }
    }
    Ok(false)
}

//! The host's ports of connection management. Each that is bound is an abstract Unix socket, so it
//! belongs to one network namespace, is freed when its process dies, and can be sent requests.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use tensorlane_os::Private;

const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// A bound port, at which requests for connections arrive.
pub type Service = Private<UnixDatagram>;

/// `None` stands for every address of both families.
fn name(ip: Option<IpAddr>, port: u16) -> io::Result<net::SocketAddr> {
    let ip = ip.map_or("any".into(), |ip| ip.to_canonical().to_string());
    net::SocketAddr::from_abstract_name(format!("tensorlane-soft-roce/{port}/{ip}"))
}

/// The names that cover `ip`, narrowest first.
fn covering(ip: IpAddr) -> [Option<IpAddr>; 3] {
    let ip = ip.to_canonical();
    [Some(ip), Some(if ip.is_ipv4() { ANY_IPV4 } else { Ipv6Addr::UNSPECIFIED.into() }), None]
}

/// Binds `address`, on a host whose addresses are `host`.
pub fn bind(address: SocketAddr, is_dual: bool, host: &[IpAddr]) -> io::Result<Service> {
    let port = address.port();
    let ip = address.ip().to_canonical();
    let own = Some(ip).filter(|&ip| !(is_dual && ip == Ipv6Addr::UNSPECIFIED));
    let own_name = name(own, port)?;
    let service = Private::open(|| UnixDatagram::bind_addr(&own_name))?;
    service.set_nonblocking(true)?;
    let overlapping =
        host.iter().chain([&ip]).map(|&ip| covering(ip)).filter(|it| it.contains(&own));
    let narrower = overlapping.flat_map(|names| names.into_iter().take_while(|&it| it != own));
    let probe = UnixDatagram::unbound()?;
    for rival in narrower.chain(covering(ip)).filter(|&rival| rival != own) {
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
    // `localhost` may resolve to either family, so IPv4's wildcard is the last resort of both.
    for ip in covering(address.ip()).into_iter().chain([Some(ANY_IPV4)]) {
        match socket.send_to_addr(bytes, &name(ip, address.port())?) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {}
            // If its queue is full, the request is lost, and will be sent again.
            _ => return Ok(true),
        }
    }
    Ok(false)
}

//! Decides who may connect. The protocol has no authentication, so we ask the kernel which user
//! owns the client's socket.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensorlane_base::{Error, complain, error};

/// `/proc/net/tcp` is read a page at a time, and can skip a row if other sockets close meanwhile,
/// so it is scanned several times.
const TABLE_SCANS: usize = 3;
/// Rate-limits the warnings, so that a refused client cannot fill the log.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(1);

pub struct AccessCheck {
    /// The only user who may connect. `None` admits everyone.
    user: Option<u32>,
    warned: Mutex<Option<Instant>>,
}

impl AccessCheck {
    pub fn new(allow_remote: bool) -> Self {
        let user = (!allow_remote).then(|| rustix::process::geteuid().as_raw());
        Self { user, warned: Mutex::default() }
    }

    /// If the client is refused, returns the error for all its calls.
    pub fn refusal(&self, stream: &TcpStream, peer: SocketAddr) -> Option<Error> {
        let user = self.user?;
        let why = match stream.local_addr().and_then(|ours| owner(peer, ours)) {
            Ok(Some(owner)) if owner != user => format!("it belongs to user {owner}"),
            Ok(Some(owner)) if !is_overflow_uid(owner) => return None,
            Ok(_) => "its owner is not known".into(),
            Err(error) => format!("its owner cannot be read from /proc/net/tcp ({error})"),
        };
        let refusal = error!(
            PermissionDenied,
            "refused the connection from {peer}: {why}, and without --allow-remote only user \
             {user} on this host is served"
        );
        let mut warned = self.warned.lock();
        if warned.is_none_or(|then| then.elapsed() >= BETWEEN_WARNINGS) {
            *warned = Some(Instant::now());
            complain(&refusal);
        }
        Some(refusal)
    }
}

/// Whether `uid` is the overflow uid, which a user namespace shows for every user that it does not
/// map.
fn is_overflow_uid(uid: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    uid == read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

/// The user whose socket is connected from `from` to `to`.
fn owner(from: SocketAddr, to: SocketAddr) -> io::Result<Option<u32>> {
    let ends = [from, to].map(|end| (end.ip().to_canonical(), end.port()));
    // gRPC reaches an IPv4 address through an IPv6 socket, where the host has them.
    for table in ["/proc/net/tcp6", "/proc/net/tcp"].repeat(TABLE_SCANS) {
        let file = match File::open(table) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => {
                continue;
            }
            file => file?,
        };
        for row in BufReader::new(file).lines() {
            if let Some(owner) = owner_in(&row?, ends) {
                return Ok(Some(owner));
            }
        }
    }
    Ok(None)
}

fn owner_in(row: &str, ends: [(IpAddr, u16); 2]) -> Option<u32> {
    const ESTABLISHED: &str = "01";
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, from, to, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    // A socket that its process has closed can be listed as root's.
    let is_held = state == ESTABLISHED && inode != "0";
    (is_held && [parse_end(from)?, parse_end(to)?] == ends).then(|| uid.parse().ok())?
}

/// An address is printed as 32-bit words in the machine's order.
fn parse_end(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?.into(),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_a_row_of_an_open_socket_with_both_ends_names_an_owner() {
        let ends = [40000, 2222].map(|port| (IpAddr::from([127, 0, 0, 1]), port));
        let row = |ip: &str, from: &str, state: &str, inode: u32| {
            let row = format!("7: {ip}:{from} {ip}:08AE {state} 0:0 00:0 0 1000 0 {inode} 1 0");
            owner_in(&row, ends)
        };
        assert_eq!(row("0100007F", "9C40", "01", 5), Some(1000));
        assert_eq!(row("0000000000000000FFFF00000100007F", "9C40", "01", 5), Some(1000));
        assert_eq!(row("0200007F", "9C40", "01", 5), None);
        assert_eq!(row("0100007F", "9C41", "01", 5), None);
        assert_eq!(row("0100007F", "9C40", "06", 5), None);
        assert_eq!(row("0100007F", "9C40", "01", 0), None);
    }

    #[test]
    fn our_own_socket_gets_in_unless_it_is_closed_or_we_are_another_user() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (stream, peer) = listener.accept().unwrap();
        let ours = AccessCheck::new(false);
        assert_eq!(ours.refusal(&stream, peer), None);
        let theirs =
            AccessCheck { user: ours.user.map(|user| user + 1), ..AccessCheck::new(false) };
        assert!(theirs.refusal(&stream, peer).unwrap().to_string().contains("belongs to user"));
        drop(client);
        assert!(ours.refusal(&stream, peer).unwrap().to_string().contains("not known"));
        assert_eq!(AccessCheck::new(true).refusal(&stream, peer), None);
    }
}

//! One TCP connection: length-prefixed records, first the handshake's and then frames.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorlane_base::{Error, ErrorKind, Result, ensure, error};
use tensorlane_os::Private;

use crate::frame::Frame;
use crate::handshake::{Handshake, MAX_STEP, Nonce, Step};
use crate::keyring::{Credential, Keyring};
use crate::membership::End;
use crate::socket;

/// Enough for the roster of the largest job.
const MAX_FRAME: usize = 4 << 20;

pub struct Link {
    pub stream: Private<TcpStream>,
    handshake: Handshake,
    /// Whether we dialled it, and TCP's own handshake has yet to finish.
    is_connecting: bool,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// A socket reports its error once. After a write has taken it, a read would pass for a FIN.
    write_error: Option<io::Error>,
}

/// What one call of [`Link::receive`] found.
#[derive(Default)]
pub struct Arrivals {
    /// The other host has accepted the connection that we dialled.
    pub has_connected: bool,
    /// The handshake has just finished.
    pub has_authenticated: bool,
    pub frames: Vec<Frame>,
    /// Whether any part of a frame came.
    pub has_bytes: bool,
    /// The link ended, after those frames.
    pub end: Option<End>,
}

/// Converts a socket error. A resource limit of this process keeps its kind, so the peer is not
/// blamed.
pub fn failed_call(cause: io::Error) -> Error {
    match Error::from(cause) {
        error if error.kind() == ErrorKind::ResourceExhausted => error,
        error => error!(Unavailable, "{error}"),
    }
}

/// The end of a connection whose socket gave `cause`.
pub fn end_by(cause: io::Error) -> End {
    let is_refusal = cause.kind() == io::ErrorKind::ConnectionRefused;
    match failed_call(cause) {
        error if error.kind() == ErrorKind::ResourceExhausted => End::Shortage(error),
        error if is_refusal => End::Refused(error),
        error => End::Broken(error),
    }
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

fn append(bytes: &mut Vec<u8>, record: &impl Serialize) {
    let body = postcard::to_stdvec(record).expect("our records always serialise");
    bytes.extend((body.len() as u32).to_le_bytes().into_iter().chain(body));
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body)
        .map_err(|_| error!(Internal, "it does not speak tensorlane's protocol"))
}

impl Link {
    pub fn dialled(stream: Private<TcpStream>, credential: Credential) -> io::Result<Self> {
        Ok(Self {
            is_connecting: true,
            ..Self::new(stream, Handshake::calling(nonce()?, credential))?
        })
    }

    pub fn accepted(stream: Private<TcpStream>) -> io::Result<Self> {
        let ours = nonce()?;
        let mut link = Self::new(stream, Handshake::listening(ours))?;
        append(&mut link.outgoing, &Step::Challenge(ours));
        Ok(link)
    }

    fn new(stream: Private<TcpStream>, handshake: Handshake) -> io::Result<Self> {
        socket::configure(&stream)?;
        Ok(Self {
            stream,
            handshake,
            is_connecting: false,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            write_error: None,
        })
    }

    pub fn is_authenticated(&self) -> bool {
        self.handshake.is_done()
    }

    /// The key that its ends have proved, once it is authenticated.
    pub fn credential(&self) -> Credential {
        self.handshake.credential
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Whether the other host's kernel has acknowledged all that was sent.
    pub fn is_delivered(&self) -> bool {
        self.is_flushed() && self.write_error.is_none() && socket::is_acknowledged(&self.stream)
    }

    /// Only a link that has authenticated takes frames.
    pub fn send(&mut self, frame: &Frame) {
        if self.is_authenticated() {
            append(&mut self.outgoing, frame);
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The next read reports the broken connection, after delivering the peer's last
                // frames.
                Err(error) => {
                    self.write_error.get_or_insert(error);
                    self.outgoing.clear();
                }
            }
        }
        // Keeping a roster-sized buffer on each of rank 0's links would take memory quadratic in
        // the job size.
        self.outgoing.shrink_to(256);
    }

    /// Reads all that has arrived.
    pub fn receive(&mut self, keys: &Keyring) -> Arrivals {
        let mut arrivals = Arrivals::default();
        if let Some(far) = self.is_connecting.then(|| self.stream.peer_addr().ok()).flatten() {
            // With nobody listening, TCP can connect a socket to itself.
            if self.stream.local_addr().is_ok_and(|near| near == far) {
                arrivals.end = Some(End::Refused(error!(Unavailable, "no answer")));
                return arrivals;
            }
            self.is_connecting = false;
            arrivals.has_connected = true;
        }
        let was_authenticated = self.is_authenticated();
        arrivals.end = self.read_records(keys, &mut arrivals).err();
        arrivals.has_authenticated = self.is_authenticated() && !was_authenticated;
        arrivals
    }

    fn read_records(&mut self, keys: &Keyring, arrivals: &mut Arrivals) -> Result<(), End> {
        let mut chunk = [0; 4096];
        loop {
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(self.end_of_stream()),
                Ok(len) => self.incoming.extend(&chunk[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(end_by(error)),
            }
            // The connection may have been made since `receive` looked.
            arrivals.has_connected |= std::mem::take(&mut self.is_connecting);
            arrivals.has_bytes |= self.is_authenticated();
            self.parse_records(keys, &mut arrivals.frames).map_err(End::Fault)?;
        }
    }

    fn end_of_stream(&mut self) -> End {
        // Linux gives EPIPE in place of ECONNRESET if a FIN came before the reset.
        match self.write_error.take().filter(|it| it.kind() != io::ErrorKind::BrokenPipe) {
            Some(error) => end_by(error),
            None if self.is_authenticated() => End::Closed,
            None => End::Broken(error!(Unavailable, "its connection closed")),
        }
    }

    fn parse_records(&mut self, keys: &Keyring, frames: &mut Vec<Frame>) -> Result<()> {
        while let Some((len, rest)) = self.incoming.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            let max = if self.is_authenticated() { MAX_FRAME } else { MAX_STEP };
            ensure!(len <= max, Internal, "it does not speak tensorlane's protocol");
            let Some(body) = rest.get(..len) else { break };
            if self.is_authenticated() {
                frames.push(parse(body)?);
            } else {
                let reply = |step| append(&mut self.outgoing, &step);
                self.handshake.advance(keys, parse(body)?, reply)?;
            }
            self.incoming.drain(..4 + len);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net;

    use super::*;

    /// The dialled and the accepted end of a connection.
    fn pair() -> [Link; 2] {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let near = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [near, far] = [near, listener.accept().unwrap().0].map(|stream| {
            stream.set_nonblocking(true).unwrap();
            Private::open(|| Ok(TcpStream::from_std(stream))).unwrap()
        });
        [Link::dialled(near, Credential::Job).unwrap(), Link::accepted(far).unwrap()]
    }

    fn serve(link: &mut Link) -> Option<End> {
        let end = link.receive(&Keyring::new("ours".into(), None)).end;
        link.flush();
        end
    }

    fn end_of(mut link: Link) -> End {
        std::iter::repeat_with(|| serve(&mut link)).flatten().next().unwrap()
    }

    fn authenticated_pair() -> [Link; 2] {
        let mut ends = pair();
        while !ends.iter().all(Link::is_authenticated) {
            assert!(ends.iter_mut().all(|it| serve(it).is_none()));
        }
        ends
    }

    /// How a connection ends whose listener runs `listen` once the caller's claim has arrived.
    fn failure(listen: impl FnOnce(Link)) -> End {
        let [mut caller, mut far] = pair();
        far.flush();
        while far.stream.peek(&mut [0]).is_err() {
            assert!(serve(&mut caller).is_none());
        }
        listen(far);
        end_of(caller)
    }

    #[test]
    fn a_death_in_the_handshake_is_not_a_wrong_secret() {
        // It reads the claim first, or the caller would get a reset.
        let die = |mut link: Link| assert!(link.stream.read(&mut [0; 4096]).unwrap() > 0);
        assert!(matches!(failure(die), End::Broken(_)));
        let refuse = |mut link: Link| {
            assert!(link.receive(&Keyring::new("theirs".into(), None)).end.is_some());
            link.flush();
        };
        assert!(
            matches!(failure(refuse), End::Fault(it) if it.kind() == ErrorKind::PermissionDenied)
        );
    }

    #[test]
    fn a_reset_is_told_from_a_close_even_if_a_write_meets_it_first() {
        for is_reset in [false, true] {
            let [mut near, far] = authenticated_pair();
            if is_reset {
                socket::reset_on_close(&far.stream);
            }
            drop(far);
            while near.write_error.is_none() {
                near.send(&Frame::Gone(0));
            }
            assert!(!near.is_delivered());
            assert_eq!(matches!(end_of(near), End::Closed), !is_reset);
        }
    }

    #[test]
    fn frames_are_delivered_without_being_read_until_the_buffers_are_full() {
        let [mut near, _far] = authenticated_pair();
        near.send(&Frame::Gone(0));
        while !near.is_delivered() {}
        while near.is_flushed() {
            near.outgoing.resize(1 << 20, 0);
            near.flush();
        }
        near.outgoing.clear();
        assert!(!near.is_delivered());
    }
}

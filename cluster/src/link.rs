//! One TCP connection: length-prefixed records, first the handshake's and then frames.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorlane_base::settings::Secret;
use tensorlane_base::{Error, ErrorKind, Result, bail, ensure, error};
use tensorlane_os::Private;

use crate::frame::Frame;
use crate::handshake::{Handshake, MAX_STEP, Nonce, Step};

/// Enough for the roster of the largest job.
const MAX_FRAME: usize = 4 << 20;

pub struct Link {
    pub stream: Private<TcpStream>,
    handshake: Handshake,
    /// Whether we dialled a rank on the roster. That rank knows the secret, so a failed handshake
    /// means that another process has its address.
    is_to_member: bool,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// Frames that are queued until the handshake completes.
    held: Vec<u8>,
}

/// Converts a socket error. A resource limit of this process keeps its kind, so the peer is not
/// blamed.
pub fn failed_call(cause: io::Error) -> Error {
    match Error::from(cause) {
        error if error.kind() == ErrorKind::ResourceExhausted => error,
        error => error!(Unavailable, "{error}"),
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
    pub fn dialled(stream: Private<TcpStream>, is_to_member: bool) -> io::Result<Self> {
        Ok(Self { is_to_member, ..Self::new(stream, Handshake::Calling { ours: nonce()? })? })
    }

    pub fn accepted(stream: Private<TcpStream>) -> io::Result<Self> {
        let ours = nonce()?;
        let mut link = Self::new(stream, Handshake::Listening { ours })?;
        append(&mut link.outgoing, &Step::Challenge(ours));
        Ok(link)
    }

    fn new(stream: Private<TcpStream>, handshake: Handshake) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            handshake,
            is_to_member: false,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            held: Vec::new(),
        })
    }

    pub fn is_authenticated(&self) -> bool {
        matches!(self.handshake, Handshake::Done)
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub fn send(&mut self, frame: &Frame) {
        append(if self.is_authenticated() { &mut self.outgoing } else { &mut self.held }, frame);
        self.flush();
    }

    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The next read reports the broken connection, after delivering the peer's last
                // frames.
                Err(_) => self.outgoing.clear(),
            }
        }
        // Keeping a roster-sized buffer on each of rank 0's links would take memory quadratic in
        // the job size.
        self.outgoing.shrink_to(256);
    }

    /// Reads all that has arrived into `frames`. An error ends the link, after those frames.
    pub fn receive(&mut self, secret: &Secret, frames: &mut Vec<Frame>) -> Result<()> {
        let mut chunk = [0; 4096];
        loop {
            match self.stream.read(&mut chunk) {
                Ok(0) => bail!(Unavailable, "its connection closed"),
                Ok(len) => self.incoming.extend(&chunk[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => bail!(Unavailable, "{error}"),
            }
            match self.parse_records(secret, frames) {
                Err(_) if self.is_to_member && !self.is_authenticated() => {
                    bail!(Unavailable, "another process has its address")
                }
                parsed => parsed?,
            }
        }
    }

    fn parse_records(&mut self, secret: &Secret, frames: &mut Vec<Frame>) -> Result<()> {
        while let Some((len, rest)) = self.incoming.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            let max = if self.is_authenticated() { MAX_FRAME } else { MAX_STEP };
            ensure!(len <= max, Internal, "it does not speak tensorlane's protocol");
            let Some(body) = rest.get(..len) else { break };
            if self.is_authenticated() {
                frames.push(parse(body)?);
            } else {
                let reply = |step| append(&mut self.outgoing, &step);
                self.handshake.advance(secret, parse(body)?, reply)?;
                if self.is_authenticated() {
                    self.outgoing.append(&mut self.held);
                }
            }
            self.incoming.drain(..4 + len);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net;

    use tensorlane_base::{Error, ErrorKind};

    use super::*;

    /// Returns the error of a connection with the secret "ours", whose listener runs `listen` once
    /// the caller's claim has arrived.
    fn failure(is_to_member: bool, listen: impl FnOnce(Link)) -> Error {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let near = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [near, far] = [near, listener.accept().unwrap().0].map(|stream| {
            stream.set_nonblocking(true).unwrap();
            Private::open(|| Ok(TcpStream::from_std(stream))).unwrap()
        });
        let mut caller = Link::dialled(near, is_to_member).unwrap();
        let mut far = Link::accepted(far).unwrap();
        let mut hear = || caller.receive(&"ours".into(), &mut Vec::new()).map(|()| caller.flush());
        far.flush();
        while far.stream.peek(&mut [0]).is_err() {
            hear().unwrap();
        }
        listen(far);
        std::iter::repeat_with(hear).find_map(Result::err).unwrap()
    }

    fn refuse(mut link: Link) {
        link.receive(&"theirs".into(), &mut Vec::new()).unwrap_err();
        link.flush();
    }

    #[test]
    fn a_death_in_the_handshake_is_not_a_wrong_secret() {
        // It reads the claim first, or the caller would get a reset.
        let die = |mut link: Link| assert!(link.stream.read(&mut [0; 4096]).unwrap() > 0);
        for is_to_member in [false, true] {
            assert_eq!(failure(is_to_member, die).kind(), ErrorKind::Unavailable);
        }
        assert_eq!(failure(false, refuse).kind(), ErrorKind::PermissionDenied);
    }

    #[test]
    fn a_member_whose_port_another_job_has_taken_is_gone() {
        assert_eq!(failure(true, refuse).kind(), ErrorKind::Unavailable);
    }
}

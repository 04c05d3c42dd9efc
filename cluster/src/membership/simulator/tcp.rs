//! As much of TCP as membership depends on: back-off, accept queues, FINs and resets.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tensorlane_base::error;

use crate::frame::Frame;
use crate::keyring::Credential;
use crate::membership::context::{End, LinkId};

const FIRST_RTO: Duration = Duration::from_millis(200);
const SYN_RTO: Duration = Duration::from_secs(1);

/// What becomes of the packets from one host to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Clear,
    Drop,
    /// An attempt to connect fails at once, and other packets are dropped.
    Unreachable,
    /// Each is answered with a reset.
    Reset,
    /// Only those with data are dropped, so the other direction goes on working.
    DropData,
}

#[derive(Clone, Debug)]
pub enum Segment {
    /// One of the three steps of the authentication.
    Step(u8),
    Frame(Box<Frame>),
    Fin,
}

pub struct Socket {
    pub host: usize,
    /// `None` while nothing listens, and after the process has closed it.
    pub process: Option<usize>,
    /// `None` in an accept queue.
    pub link: Option<LinkId>,
    pub is_authenticated: bool,
    /// The key that the dialler proves.
    pub credential: Credential,
    pub unread: VecDeque<Segment>,
    /// The error that follows what is unread. Nothing more is sent or received.
    pub error: Option<End>,
    unacknowledged: VecDeque<Segment>,
    /// How many of those have arrived.
    arrived: usize,
    retry_at: Duration,
    rto: Duration,
}

impl Socket {
    pub fn new(
        host: usize,
        process: Option<usize>,
        link: Option<LinkId>,
        credential: Credential,
    ) -> Self {
        Self {
            host,
            process,
            link,
            is_authenticated: false,
            credential,
            unread: VecDeque::new(),
            error: None,
            unacknowledged: VecDeque::new(),
            arrived: 0,
            retry_at: Duration::ZERO,
            rto: FIRST_RTO,
        }
    }

    pub fn write(&mut self, segment: Segment) {
        self.unacknowledged.push_back(segment);
    }

    pub fn is_delivered(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    fn back_off(&mut self, now: Duration) {
        self.retry_at = now + self.rto;
        self.rto *= 2;
    }

    fn fail(&mut self, end: End) {
        self.error.get_or_insert(end);
    }

    fn reset(&mut self) {
        self.fail(End::Broken(error!(Unavailable, "Connection reset by peer")));
    }
}

/// The paths that are not clear.
#[derive(Default)]
pub struct Paths(pub BTreeMap<(usize, usize), Path>);

impl Paths {
    fn between(&self, from: &Socket, to: &Socket) -> Path {
        self.0.get(&(from.host, to.host)).copied().unwrap_or(Path::Clear)
    }

    /// Whether a packet with no data gets through.
    fn is_open(&self, from: &Socket, to: &Socket) -> bool {
        matches!(self.between(from, to), Path::Clear | Path::DropData)
    }
}

pub struct Connection {
    /// The dialler's end, and the listener's.
    pub ends: [Socket; 2],
    pub is_connected: bool,
    /// Whether the dialler has been told that.
    pub is_announced: bool,
}

impl Connection {
    pub fn new(mut dialler: Socket, listener: Socket) -> Self {
        dialler.rto = SYN_RTO;
        Self { ends: [dialler, listener], is_connected: false, is_announced: false }
    }

    fn sides(&mut self, side: usize) -> (&mut Socket, &mut Socket) {
        let [dialler, listener] = &mut self.ends;
        if side == 0 { (dialler, listener) } else { (listener, dialler) }
    }

    pub fn is_over(&self) -> bool {
        let is_done =
            |it: &Socket| it.process.is_none() && (it.error.is_some() || it.is_delivered());
        (!self.is_connected && self.ends[0].process.is_none()) || self.ends.iter().all(is_done)
    }

    /// Destroys one end, and sends a single reset.
    pub fn abort(&mut self, side: usize, paths: &Paths) {
        let (near, far) = self.sides(side);
        if near.error.is_none() && paths.is_open(near, far) {
            far.reset();
        }
        near.reset();
    }

    /// As `close(2)`, which resets a connection that has unread data.
    pub fn close(&mut self, side: usize, paths: &Paths) {
        let near = &mut self.ends[side];
        near.process = None;
        match near.link.is_none() || near.unread.iter().any(|it| !matches!(it, Segment::Fin)) {
            true => self.abort(side, paths),
            false => near.write(Segment::Fin),
        }
    }

    /// Moves packets for half a round trip. `is_listening` says whether a SYN would be accepted.
    pub fn transmit(&mut self, now: Duration, paths: &Paths, is_listening: bool) {
        if self.is_connected {
            (0..2).for_each(|side| self.transmit_from(side, now, paths));
            return;
        }
        let (near, far) = self.sides(0);
        if near.error.is_some() || now < near.retry_at {
            return;
        }
        let refusal = || End::Refused(error!(Unavailable, "Connection refused"));
        match paths.between(near, far) {
            Path::Reset => near.fail(refusal()),
            Path::Unreachable => near.fail(End::Broken(error!(Unavailable, "No route to host"))),
            _ if !paths.is_open(near, far) || !paths.is_open(far, near) => near.back_off(now),
            _ if !is_listening => near.fail(refusal()),
            _ => {
                near.rto = FIRST_RTO;
                self.is_connected = true;
            }
        }
    }

    fn transmit_from(&mut self, side: usize, now: Duration, paths: &Paths) {
        let (near, far) = self.sides(side);
        if near.error.is_some() || near.is_delivered() || now < near.retry_at {
            return;
        }
        match paths.between(near, far) {
            Path::Clear => {}
            Path::Reset => return near.reset(),
            _ => return near.back_off(now),
        }
        let fresh = near.unacknowledged.iter().skip(near.arrived);
        if far.process.is_none() && fresh.clone().any(|it| !matches!(it, Segment::Fin)) {
            far.reset();
        }
        if far.error.is_none() {
            far.unread.extend(fresh.cloned());
            near.arrived = near.unacknowledged.len();
        }
        if paths.between(far, near) == Path::Reset {
            far.reset();
        }
        if !paths.is_open(far, near) {
            near.back_off(now);
        } else if far.error.is_some() {
            near.reset();
        } else {
            near.unacknowledged.clear();
            near.arrived = 0;
            near.rto = FIRST_RTO;
        }
    }
}

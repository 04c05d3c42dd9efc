//! The response to a READ or an atomic, which is kept in case the request is retransmitted.

use super::checks::grant;
use super::memory::Access;
use super::shared::{Config, Shared, Stop};
use super::work::Violation;
use crate::batch::Batch;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange};

pub struct Response {
    pub psn: Psn,
    pub content: Content,
    pub msn: u32,
    /// In packets: where the latest request for it began, the next to send, and the end.
    pub start: usize,
    pub next: usize,
    pub end: usize,
    /// It counts against `max_dest_rd_atomic`, as it does until it has been sent once.
    pub is_outstanding: bool,
}

#[derive(Clone, Copy)]
pub enum Content {
    /// It holds no copy of the bytes.
    Read(RemoteRange),
    /// The value before the atomic, which must not be applied twice (9.4.5).
    Original(u64),
}

impl Response {
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &Config,
        shared: &Shared,
        batch: &mut Batch,
    ) -> Result<Stop, Violation> {
        let Self { psn, msn, start, end, .. } = *self;
        let mtu = qp.attributes.mtu;
        let bytes = match self.content {
            Content::Read(range) => grant(qp, shared, range, Access::REMOTE_READ)?.bytes(),
            Content::Original(_) => (&[][..]).into(),
        };
        for next in self.next..end {
            let payload = bytes.part(next * mtu..bytes.len().min((next + 1) * mtu));
            let part = Part { first: next == start, last: next + 1 == end };
            let body = match self.content {
                Content::Read(_) => Body::Response { part, msn, payload: &[] },
                Content::Original(original) => Body::AtomicAcknowledge { msn, original },
            };
            if !batch.push_with(&Packet::new(qp.attributes.dest_qpn, psn + next, body), &[payload])
            {
                return Ok(Stop::BatchFull);
            }
            self.next = next + 1;
        }
        Ok(Stop::Done)
    }
}

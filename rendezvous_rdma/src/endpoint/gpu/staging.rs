//! Reading a GPU's memory through its owner's host.
//!
//! Several pieces are asked for at once, so that the owner's copy of one, the transport's of another
//! and the reader's of a third all overlap.

use std::collections::VecDeque;
use std::ops::Range;

use tensorlane_base::{Rank, Result, Transport, Wait, ensure};
use tensorlane_gpu::GpuBuffer;
use tensorlane_tensor::{Allocator, Buffer, DType, Shape, copy_bytes, raw};

use super::LocalGpu;
use crate::endpoint::Endpoint;
use crate::key::Key;
use crate::machine::Goal;
use crate::machine::gpu::PIECE;
use crate::machine::request::{Outcome, RequestId, Want};
use crate::parcel::{Destination, Header, OfferId};

/// The pieces that are under way at once.
const WINDOW: usize = 4;

/// A request to an owner. Dropping it gives it up.
pub struct Request<'a> {
    endpoint: &'a Endpoint,
    key: Key<'static>,
    id: Option<RequestId>,
}

pub struct Answer {
    pub bytes: Buffer,
    /// If they are the owner's own, the same bytes, which keep their mapping but not their offer.
    view: Option<Buffer>,
}

impl<'a> Request<'a> {
    pub fn start(
        endpoint: &'a Endpoint,
        offer: (Rank, OfferId),
        range: Range<usize>,
        want: Want,
    ) -> Result<Self> {
        let (key, id) = endpoint.lock()?.machine.request(offer, range, want);
        Ok(Self { endpoint, key, id: Some(id) })
    }

    pub fn finish(mut self, wait: Wait<'_>) -> Result<Answer> {
        let id = self.id.expect("a request ends once");
        let outcome = self.endpoint.lock().and_then(|mut state| {
            state.wait(Goal::Request(id), wait).map(|()| state.machine.requests.take(id))
        })?;
        self.id = None;
        let view = match &outcome {
            Outcome::Viewed(view, _) => Some(view.buffer.clone()),
            _ => None,
        };
        let bytes = match outcome {
            Outcome::Filled(into) => into.buffer.freeze(),
            outcome => raw::into_parts(self.endpoint.tensor_from(self.key.peer, outcome)?).2,
        };
        Ok(Answer { bytes, view })
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id
            && let Ok(mut state) = self.endpoint.lock()
        {
            state.machine.abandon(self.key, id);
        }
    }
}

/// Shows `take` each piece of an offer of `len` bytes, in order.
fn each_piece(
    endpoint: &Endpoint,
    (offer, len): ((Rank, OfferId), usize),
    wait: Wait<'_>,
    want: impl Fn(usize) -> Result<Want>,
    mut take: impl FnMut(Range<usize>, &Answer) -> Result<()>,
) -> Result<()> {
    let mut ranges = (0..len).step_by(PIECE).map(|start| start..len.min(start + PIECE));
    let mut requests = VecDeque::new();
    loop {
        for range in ranges.by_ref().take(WINDOW - requests.len()) {
            let request = Request::start(endpoint, offer, range.clone(), want(range.len())?)?;
            requests.push_back((range, request));
        }
        let Some((range, request)) = requests.pop_front() else { return Ok(()) };
        let answer = request.finish(wait)?;
        let is_whole = answer.bytes.len() == range.len();
        ensure!(is_whole, Internal, "rank {} sent a piece of the wrong length", offer.0);
        take(range, &answer)?;
    }
}

pub fn to_host(
    endpoint: &Endpoint,
    offer: (Rank, OfferId),
    into: &mut [u8],
    wait: Wait<'_>,
) -> Result<()> {
    each_piece(
        endpoint,
        (offer, into.len()),
        wait,
        |_| Ok(Want::View),
        |range, piece| {
            copy_bytes(&mut into[range], &piece.bytes);
            Ok(())
        },
    )
}

pub fn to_gpu(
    endpoint: &Endpoint,
    offer: (Rank, OfferId),
    into: &GpuBuffer,
    gpu: &LocalGpu,
    wait: Wait<'_>,
) -> Result<()> {
    let is_near = endpoint.lock()?.machine.transport(offer.0) == Some(Transport::Shm);
    let want = |len| {
        if is_near {
            return Ok(Want::View);
        }
        let header = Header { dtype: DType::U8, shape: Shape::new(&[len])? };
        Ok(Want::Into(Destination { header, buffer: gpu.pinned.allocate(len)? }))
    };
    each_piece(endpoint, (offer, into.len()), wait, want, |range, piece| {
        let _pin = piece.view.as_ref().and_then(|it| gpu.paths.pin(&gpu.device, offer.0, it));
        into.slice(range)?.write(&piece.bytes)
    })
}

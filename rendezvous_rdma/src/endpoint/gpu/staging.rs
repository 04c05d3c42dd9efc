//! The reader's half of the staged protocol.
//!
//! Several chunks are asked for at once, so that the owner's copy of one, the transport's of another
//! and the reader's of a third all overlap.

use std::collections::VecDeque;
use std::ops::Range;

use tensorlane_base::{Result, Wait, ensure};
use tensorlane_gpu::GpuBuffer;
use tensorlane_tensor::{Allocator, Buffer, copy_bytes, raw};

use super::local::LocalGpu;
use crate::endpoint::conclude::into_tensor;
use crate::endpoint::handle::Endpoint;
use crate::key::Key;
use crate::machine::Goal;
use crate::parcel::{Destination, Header, PeerId, RemoteOffer};
use crate::protocol::select::{Memory, Protocol, Target, select};
use crate::protocol::staged::CHUNK;
use crate::request::{Outcome, RequestId, Want};

/// The chunks that are under way at once.
const WINDOW: usize = 4;

/// A staging request. Dropping it gives it up.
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
        remote: &RemoteOffer,
        range: Range<usize>,
        want: Want,
    ) -> Result<Self> {
        let (key, id) = endpoint.lock()?.machine.receiver().request_chunk(remote, range, want);
        Ok(Self { endpoint, key, id: Some(id) })
    }

    /// Asks `reader` to unmap one of this rank's regions. The answer has no bytes.
    pub fn unmap(endpoint: &'a Endpoint, reader: PeerId, region: u64) -> Result<Self> {
        let (key, id) = endpoint.lock()?.machine.receiver().request_unmap(reader, region);
        Ok(Self { endpoint, key, id: Some(id) })
    }

    pub fn finish(mut self, wait: Wait<'_>) -> Result<Answer> {
        let id = self.id.expect("a request ends once");
        let outcome = self.endpoint.lock().and_then(|mut state| {
            state.wait(Goal::Request(id), wait).map(|()| state.machine.transfers.requests.take(id))
        })?;
        self.id = None;
        let view = match &outcome {
            Outcome::Viewed(view, _) => Some(view.buffer.clone()),
            _ => None,
        };
        let bytes = match outcome {
            Outcome::Filled(into) => into.buffer.freeze(),
            outcome => raw::into_parts(into_tensor(self.endpoint, outcome)?).2,
        };
        Ok(Answer { bytes, view })
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id
            && let Ok(mut state) = self.endpoint.lock()
        {
            state.machine.receiver().abandon(self.key, id);
        }
    }
}

/// Shows `take` each chunk of an offer, in order.
fn each_chunk(
    endpoint: &Endpoint,
    remote: &RemoteOffer,
    wait: Wait<'_>,
    want: impl Fn(usize) -> Result<Want>,
    mut take: impl FnMut(Range<usize>, &Answer) -> Result<()>,
) -> Result<()> {
    let len = remote.offer.span.len;
    let mut ranges = (0..len).step_by(CHUNK).map(|start| start..len.min(start + CHUNK));
    let mut requests = VecDeque::new();
    loop {
        for range in ranges.by_ref().take(WINDOW - requests.len()) {
            let request = Request::start(endpoint, remote, range.clone(), want(range.len())?)?;
            requests.push_back((range, request));
        }
        let Some((range, request)) = requests.pop_front() else { return Ok(()) };
        let answer = request.finish(wait)?;
        let is_whole = answer.bytes.len() == range.len();
        ensure!(is_whole, Internal, "rank {} sent a chunk of the wrong length", remote.owner.rank);
        take(range, &answer)?;
    }
}

pub fn read_to_host(
    endpoint: &Endpoint,
    remote: &RemoteOffer,
    into: &mut [u8],
    wait: Wait<'_>,
) -> Result<()> {
    each_chunk(
        endpoint,
        remote,
        wait,
        |_| Ok(Want::View),
        |range, chunk| {
            copy_bytes(&mut into[range], &chunk.bytes);
            Ok(())
        },
    )
}

pub fn read_to_gpu(
    endpoint: &Endpoint,
    remote: &RemoteOffer,
    into: &GpuBuffer,
    gpu: &LocalGpu,
    wait: Wait<'_>,
) -> Result<()> {
    let capabilities =
        endpoint.lock()?.machine.transfers.connection(remote.owner)?.0.capabilities().copied();
    let want = |len| match select(
        Memory::Arena,
        Target::Memory(Memory::Gpu),
        len,
        capabilities.as_ref(),
    ) {
        Protocol::View => Ok(Want::View),
        _ => Ok(Want::Into(Destination::owned(Header::of_bytes(len)?, gpu.pinned.allocate(len)?))),
    };
    each_chunk(endpoint, remote, wait, want, |range, chunk| {
        let _pin = chunk.view.as_ref().and_then(|it| gpu.paths.pin(&gpu.device, remote.owner, it));
        into.slice(range)?.write(&chunk.bytes)
    })
}

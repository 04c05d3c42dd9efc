//! The tensors of a published set that are in GPU memory, and reads of any set to the GPU.
//!
//! A set's GPU tensors are copied into one block. A reader holds that by the offer of the manifest, and reads
//! parts of it by the same paths as a tensor that was sent.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Result, Wait, bail, error};
use tensorlane_gpu::{GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_memory_registry::{GpuArray, HostArrayMut};
use tensorlane_tensor::{Allocator, Tensor, raw};
use tensorlane_transport::Span;

use super::delivery::Delivery;
use super::offer::{CudaMemory, keep_until, snapshot};
use crate::endpoint::fetch::{Selection, Target};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::lease::{GpuBytes, Hold, Lease, LeasedBytes};
use crate::held::GpuMemory;
use crate::parcel::{Header, Location};
use crate::publish::part::Run;
use crate::request::Outcome;

/// Each tensor starts as one of CUDA's own allocations would.
const ALIGN: usize = 256;

/// Queues copies of the arrays into one block, and gives that with each one's place.
pub fn gather(
    endpoint: &Endpoint,
    arrays: &[&GpuArray],
) -> Result<(Arc<dyn GpuMemory>, Vec<Span>)> {
    let sizes = arrays.iter().map(|it| it.byte_len().next_multiple_of(ALIGN));
    let buffer = endpoint.gpu()?.arena.allocate_idle(sizes.fold(0, usize::saturating_add))?;
    let mut written = Vec::new();
    let mut spans = Vec::new();
    let mut start = 0;
    for array in arrays {
        let len = array.byte_len();
        let part = buffer.slice(start..start + len)?;
        written.extend(snapshot(endpoint, array, &part)?);
        spans.push(Span { region: part.place().region, offset: part.place().offset, len });
        start += len.next_multiple_of(ALIGN);
    }
    Ok((Arc::new(CudaMemory { buffer, written }), spans))
}

/// The runs of a part, with the range of the tensor that they come from. They count from its start.
fn runs_of(part: &mut Selection<'_>) -> (Range<usize>, Vec<Run>) {
    let mut runs = Vec::from_iter(std::iter::from_fn(|| part.runs.next_within(usize::MAX)));
    let start = runs.iter().map(|it| it.from).min().unwrap_or(0);
    let end = runs.iter().map(|it| it.from + it.len).max().unwrap_or(0);
    runs.iter_mut().for_each(|it| it.from -= start);
    (start..end, runs)
}

enum Source {
    Own(GpuBuffer),
    Peers(Delivery),
}

/// Some bytes of a tensor that is in its publisher's GPU memory.
fn source_of(lease: &Lease, range: Range<usize>, wait: Wait<'_>) -> Result<Source> {
    let LeasedBytes::OnGpu(bytes) = &lease.bytes else { bail!(Internal, "it is on the host") };
    match bytes {
        GpuBytes::Local(memory, span) => {
            memory.wait_until_written(wait)?;
            let block =
                memory.buffer().ok_or_else(|| error!(Internal, "it is not CUDA's memory"))?;
            let start = span.offset - block.place().offset;
            block.slice(start + range.start..start + range.end).map(Source::Own)
        }
        GpuBytes::Remote(hold, span) => {
            let mut remote =
                hold.of(Span { offset: span.offset + range.start, len: range.len(), ..*span });
            remote.offer.location = Location::GpuUnfinished;
            lease.check_owner(&mut lease.endpoint.lock()?.machine.transfers, remote.owner)?;
            let outcome = Outcome::Leased(Header::of_bytes(range.len())?, remote);
            Hold::add(&lease.endpoint, &remote)?;
            Delivery::new(&lease.endpoint, outcome, None).map(Source::Peers)
        }
    }
}

/// Reads a part of a tensor that is in its publisher's GPU memory into an array, or else a new tensor.
pub fn read_to_host(
    mut part: Selection<'_>,
    into: Option<HostArrayMut<'_>>,
    wait: Wait<'_>,
) -> Result<Option<Tensor>> {
    let lease = part.lease;
    let endpoint = &lease.endpoint;
    let (range, runs) = runs_of(&mut part);
    let read = match source_of(lease, range.clone(), wait)? {
        Source::Peers(delivery) => raw::into_parts(delivery.on_host(wait)?).2,
        Source::Own(block) => {
            let mut read = endpoint.allocate(range.len())?;
            block.read(&mut read).map(|()| read.freeze())?
        }
    };
    let pieces = runs.iter().map(|it| (it.to, &read[it.from..][..it.len]));
    if let Some(mut array) = into {
        pieces.for_each(|(to, piece)| array.unpack_part(to, piece));
        return array.check_elements().map(|()| None);
    }
    if runs.len() == 1 {
        return raw::from_parts(lease.dtype(), part.shape, read).map(Some);
    }
    let mut result = endpoint.allocate(part.bytes)?;
    pieces.for_each(|(to, piece)| result[to..][..piece.len()].copy_from_slice(piece));
    raw::from_parts(lease.dtype(), part.shape, result.freeze()).map(Some)
}

/// Reads a part of any tensor into a new block of the GPU's arena.
pub fn read_to_new(part: Selection<'_>, wait: Wait<'_>) -> Result<GpuTensor> {
    let arena = &part.lease.endpoint.gpu()?.arena;
    let tensor = GpuTensor::new(part.lease.dtype(), &part.shape, |len| arena.allocate_idle(len))?;
    fill(part, tensor.buffer(), wait).map(|()| tensor)
}

/// The same into a caller's array, after the work that the caller has queued.
pub fn read_to_array(part: Selection<'_>, array: &GpuArray, wait: Wait<'_>) -> Result<()> {
    let endpoint = &part.lease.endpoint;
    let gpu = endpoint.gpu()?;
    array.extent().check_device(&gpu.device)?;
    // Placed blocks leave the rest of the destination as it is.
    if part.is_placed || (array.contiguous().is_some() && array.is_ready()?) {
        let tensor = array.load(&gpu.arena, wait)?;
        fill(part, tensor.buffer(), wait)?;
        return array.store(tensor.buffer());
    }
    let block = read_to_new(part, wait)?.buffer().clone();
    let copied = array.enqueue_unpack(&block)?;
    keep_until(endpoint, copied, (array.clone(), block));
    Ok(())
}

/// No kernel may be using `into`.
fn fill(mut part: Selection<'_>, into: &GpuBuffer, wait: Wait<'_>) -> Result<()> {
    let lease = part.lease;
    let gpu = lease.endpoint.gpu()?;
    if !matches!(lease.bytes, LeasedBytes::OnGpu(_)) {
        let mut bounce = gpu.pinned.allocate(part.bytes)?;
        if part.is_placed {
            into.read(&mut bounce)?;
        }
        let mut read = [(part, Target::Owned(bounce))];
        lease.endpoint.fetch(&mut read, wait)?;
        return read.into_iter().try_for_each(|(_, bounce)| into.write(&bounce.into_buffer()));
    }
    let (range, runs) = runs_of(&mut part);
    let copy_runs = |from: &GpuBuffer| {
        gpu.device.run_apart(|stream| {
            runs.iter().try_for_each(|&Run { from: start, to, len }| {
                stream.copy(&into.slice(to..to + len)?, &from.slice(start..start + len)?)
            })
        })
    };
    let copied = match (source_of(lease, range, wait), &runs[..]) {
        (_, []) => Ok(()),
        (Ok(Source::Own(block)), _) => copy_runs(&block),
        (Ok(Source::Peers(delivery)), [only]) => {
            delivery.fill(&into.slice(only.to..only.to + only.len)?, gpu, wait)
        }
        (Ok(Source::Peers(delivery)), _) => delivery.view(gpu, wait).and_then(|view| {
            copy_runs(view.bytes())?;
            view.finish()
        }),
        (Err(error), _) => Err(error),
    };
    copied.map_err(|error| lease.explain(error))
}

//! The tensors of a published set that are in GPU memory, and reads of any set to the GPU.
//!
//! A set's GPU tensors are copied into one block. A reader holds that by the offer of the manifest, and reads
//! parts of it by the same paths as a tensor that was sent.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Result, Wait, bail, error};
use tensorlane_gpu::{GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_memory_registry::{GpuArray, HostArrayMut};
use tensorlane_tensor::{Allocator, raw};
use tensorlane_transport::Span;

use super::delivery::Delivery;
use super::offer::{CudaMemory, snapshot, unpack_later};
use crate::endpoint::fetch::{Selection, ShardRead, Target};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::lease::{GpuBytes, Hold, LeasedBytes};
use crate::held::GpuMemory;
use crate::parcel::{Header, Location};
use crate::protocol::staged::CHUNK;
use crate::publish::runs::{Run, Runs};
use crate::request::Outcome;

/// Each tensor starts as one of CUDA's own allocations would.
const ALIGN: usize = 256;
/// Reading a gap of up to so many bytes costs less than another request.
const MAX_GAP: usize = 32 << 10;

/// Queues copies of the arrays into one block, and gives that with each one's place.
pub fn gather(
    endpoint: &Endpoint,
    arrays: &[&GpuArray],
    wait: Wait<'_>,
) -> Result<(Arc<dyn GpuMemory>, Vec<Span>)> {
    let sizes = arrays.iter().map(|it| it.byte_len().next_multiple_of(ALIGN));
    let buffer =
        endpoint.gpu()?.memory(wait).allocate_idle(sizes.fold(0, usize::saturating_add))?;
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
    Ok((Arc::new(CudaMemory { buffer, written, _in_flight: None }), spans))
}

/// Runs that are read together with the gaps between them. They count from the start of `range`.
struct Window {
    range: Range<usize>,
    runs: Vec<Run>,
}

/// The runs of a part, with those that lie close together in one window.
fn windows_of(runs: &mut Runs) -> impl Iterator<Item = Window> {
    let mut runs = std::iter::from_fn(|| runs.next_within(usize::MAX)).peekable();
    std::iter::from_fn(move || {
        let first = runs.next()?;
        let start = first.from;
        let mut end = start + first.len;
        let mut together = vec![Run { from: 0, ..first }];
        let is_near = |next: &Run, end: usize| {
            (end..=end + MAX_GAP).contains(&next.from) && next.from + next.len - start <= CHUNK
        };
        while let Some(run) = runs.next_if(|next| is_near(next, end)) {
            end = run.from + run.len;
            together.push(Run { from: run.from - start, ..run });
        }
        Some(Window { range: start..end, runs: together })
    })
}

enum Source {
    Own(GpuBuffer),
    Peers(Delivery),
}

/// Gives `read` each window of a part of a tensor that is in its publisher's GPU memory.
fn each_window(
    part: &mut Selection<'_>,
    wait: Wait<'_>,
    mut read: impl FnMut(Source, &[Run]) -> Result<()>,
) -> Result<()> {
    part.shards.iter_mut().try_for_each(|shard| each_window_of(shard, wait, &mut read))
}

fn each_window_of(
    part: &mut ShardRead<'_>,
    wait: Wait<'_>,
    read: &mut impl FnMut(Source, &[Run]) -> Result<()>,
) -> Result<()> {
    let lease = part.lease;
    let LeasedBytes::OnGpu(bytes) = &lease.bytes else { bail!(Internal, "it is on the host") };
    let mut location = Location::GpuUnfinished;
    for Window { range, runs } in windows_of(&mut part.runs) {
        wait.check()?;
        let source = match bytes {
            GpuBytes::Local(memory, span) => {
                memory.wait_until_written(wait)?;
                let block = memory.buffer().ok_or_else(|| error!(Internal, "it is simulated"))?;
                let start = span.offset - block.place().offset;
                Source::Own(block.slice(start + range.start..start + range.end)?)
            }
            GpuBytes::Remote(hold, span) => {
                let offset = span.offset + range.start;
                let mut remote = hold.of(Span { offset, len: range.len(), ..*span });
                remote.offer.location = std::mem::replace(&mut location, Location::Gpu);
                lease.check_owner(&mut lease.endpoint.lock()?.machine.transfers, remote.owner)?;
                let outcome = Outcome::Leased(Header::of_bytes(range.len())?, remote);
                Hold::add(&lease.endpoint, &remote)?;
                Source::Peers(Delivery::new(&lease.endpoint, outcome, None)?)
            }
        };
        read(source, &runs)?;
    }
    Ok(())
}

/// Reads a part of a tensor that is in its publisher's GPU memory to the host. `into` has the part's size.
pub fn read_to_host(
    part: &mut Selection<'_>,
    mut into: HostArrayMut<'_>,
    wait: Wait<'_>,
) -> Result<()> {
    let endpoint = &part.lease.endpoint;
    each_window(part, wait, |source, runs| {
        let bytes = match source {
            Source::Peers(delivery) => raw::into_parts(delivery.on_host(wait)?).2,
            Source::Own(block) => {
                let mut bytes = endpoint.allocate(block.len())?;
                block.read(&mut bytes).map(|()| bytes.freeze())?
            }
        };
        runs.iter().for_each(|run| into.unpack_part(run.to, &bytes[run.from..][..run.len]));
        Ok(())
    })?;
    into.check_elements()
}

/// Reads a part of any tensor into a new block of the GPU's arena.
pub fn read_to_new(part: Selection<'_>, wait: Wait<'_>) -> Result<GpuTensor> {
    let memory = part.lease.endpoint.gpu()?.memory(wait);
    let tensor = GpuTensor::new(part.lease.dtype(), &part.shape, |len| memory.allocate_idle(len))?;
    fill(part, tensor.buffer(), wait).map(|()| tensor)
}

/// The same into a caller's array, after the work that the caller has queued.
pub fn read_to_array(part: Selection<'_>, array: &GpuArray, wait: Wait<'_>) -> Result<()> {
    let endpoint = &part.lease.endpoint;
    let gpu = endpoint.gpu()?;
    array.extent().check_device(&gpu.device)?;
    // Placed blocks leave the rest of the destination as it is.
    if part.part.is_placed() || (array.contiguous().is_some() && array.is_ready()?) {
        let tensor = array.load(&gpu.memory(wait), wait)?;
        fill(part, tensor.buffer(), wait)?;
        return array.store(tensor.buffer());
    }
    let block = read_to_new(part, wait)?.buffer().clone();
    unpack_later(endpoint, array, block)
}

/// No kernel may be using `into`.
fn fill(mut part: Selection<'_>, into: &GpuBuffer, wait: Wait<'_>) -> Result<()> {
    let lease = part.lease;
    let gpu = lease.endpoint.gpu()?;
    if !matches!(lease.bytes, LeasedBytes::OnGpu(_)) {
        let mut bounce = lease.endpoint.with_backpressure(wait).allocate(part.bytes)?;
        if part.part.is_placed() {
            into.read(&mut bounce)?;
        }
        let mut read = [(part, Target::Owned(bounce))];
        lease.endpoint.fetch(&mut read, wait)?;
        let [(_, bounce)] = read;
        return gpu.pinned.upload(into, &bounce.into_buffer().freeze());
    }
    let copy_runs = |from: &GpuBuffer, runs: &[Run]| {
        gpu.device.run_apart(|stream| {
            runs.iter().try_for_each(|&Run { from: start, to, len }| {
                stream.copy(&into.slice(to..to + len)?, &from.slice(start..start + len)?)
            })
        })
    };
    let copied = each_window(&mut part, wait, |source, runs| match (source, runs) {
        (Source::Own(block), _) => copy_runs(&block, runs),
        (Source::Peers(delivery), [only]) => {
            delivery.fill(&into.slice(only.to..only.to + only.len)?, gpu, wait)
        }
        (Source::Peers(delivery), _) => {
            let view = delivery.view(gpu, wait)?;
            copy_runs(view.bytes(), runs)?;
            view.finish()
        }
    });
    copied.map_err(|error| lease.explain(error))
}

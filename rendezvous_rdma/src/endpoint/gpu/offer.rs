//! Sending GPU memory.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tensorlane_base::{Result, Wait, ensure};
use tensorlane_gpu::{CudaEvent, GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_memory_registry::GpuArray;
use tensorlane_tensor::Place;

use crate::endpoint::handle::Endpoint;
use crate::held::GpuMemory;
use crate::key::Key;
use crate::parcel::{Header, Location};
use crate::protocol::staged;
use crate::request::RequestId;

/// How often the thread that keeps a caller's array looks whether our copy has finished.
const RELEASE_POLL: Duration = Duration::from_micros(100);

/// A block of the GPU's arena, as the machine holds it.
pub struct CudaMemory {
    pub buffer: GpuBuffer,
    /// Recorded after the work that writes it, unless that had finished.
    pub written: Vec<Arc<CudaEvent>>,
    /// In a send, its count among the blocks in flight. It drops after the buffer.
    pub _in_flight: Option<Arc<()>>,
}

impl GpuMemory for CudaMemory {
    fn place(&self) -> Place {
        self.buffer.place()
    }

    fn byte_len(&self) -> usize {
        self.buffer.len()
    }

    fn is_written(&self) -> bool {
        // An error is met again, and reported, by the wait.
        self.written.iter().rev().all(|event| event.is_complete().unwrap_or(true))
    }

    fn wait_until_written(&self, wait: Wait<'_>) -> Result<()> {
        self.written.iter().try_for_each(|event| event.wait(wait))
    }

    fn read(&self, range: Range<usize>, into: &mut [u8]) -> Result<()> {
        self.buffer.slice(range)?.read(into)
    }

    fn export(&self) -> Result<Vec<u8>> {
        self.buffer.allocation().export().map(Vec::from)
    }

    fn buffer(&self) -> Option<&GpuBuffer> {
        Some(&self.buffer)
    }
}

/// Keeps an array and a block until the copy between them has finished, and gives the event for that.
fn keep_until(
    endpoint: &Endpoint,
    copied: Option<CudaEvent>,
    kept: (GpuArray, GpuBuffer),
) -> Option<Arc<CudaEvent>> {
    let copied = Arc::new(copied?);
    let event = copied.clone();
    let in_flight = endpoint.0.gpu.if_open().map(|gpu| gpu.in_flight.clone());
    endpoint.0.threads.gpu_releases.push_or_run(move || {
        while event.is_complete() == Ok(false) {
            thread::sleep(RELEASE_POLL);
        }
        drop((kept, in_flight));
    });
    Some(copied)
}

/// Queues a copy of a caller's array into `block`, and gives the event at which that has finished.
pub fn snapshot(
    endpoint: &Endpoint,
    array: &GpuArray,
    block: &GpuBuffer,
) -> Result<Option<Arc<CudaEvent>>> {
    array.extent().check_device(block.gpu())?;
    let copied = array.enqueue_pack(block)?;
    Ok(keep_until(endpoint, copied, (array.clone(), block.clone())))
}

/// Queues a copy of `block` into a caller's array, and keeps both until that has finished.
pub fn unpack_later(endpoint: &Endpoint, array: &GpuArray, block: GpuBuffer) -> Result<()> {
    let copied = array.enqueue_unpack(&block)?;
    keep_until(endpoint, copied, (array.clone(), block));
    Ok(())
}

/// Offers another rank a tensor that has some bytes, as it will be when the kernels launched so far
/// have finished.
pub fn offer(
    endpoint: &Endpoint,
    key: Key<'_>,
    tensor: &GpuTensor,
    wait: Wait<'_>,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let device = &endpoint.gpu()?.device;
    let is_ours = Arc::ptr_eq(device, tensor.buffer().gpu());
    ensure!(is_ours, InvalidArgument, "the tensor is of another world");
    let written = device.compute().record()?.map(Arc::new);
    offer_after(endpoint, key, tensor, written, wait, is_tracked)
}

/// Sends any rank a caller's array, as the caller's queued work will leave it. If it `may_share` and the
/// array is in the arena, no copy is made.
pub fn offer_array(
    endpoint: &Endpoint,
    key: Key<'_>,
    (array, may_share): (&GpuArray, bool),
    wait: Wait<'_>,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let explain = |error| endpoint.send_error(key, error);
    endpoint.check_open().map_err(explain)?;
    let gpu = endpoint.gpu()?;
    let memory = gpu.memory(wait);
    if key.peer == endpoint.rank() || array.byte_len() == 0 {
        let tensor = array.load(&memory, wait).map_err(explain)?;
        let on_host = tensor.download(endpoint, wait).map_err(explain)?;
        return endpoint.offer(key, (&on_host).into(), wait, is_tracked);
    }
    let send = || {
        let (block, written) = match may_share.then(|| array.share(&gpu.arena)).flatten() {
            Some(shared) => (shared, array.ready().cloned()),
            None => {
                let block = memory.allocate_idle(array.byte_len())?;
                let written = snapshot(endpoint, array, &block)?;
                (block, written)
            }
        };
        offer_after(endpoint, key, &array.tensor_in(block)?, written, wait, is_tracked)
    };
    send().map_err(explain)
}

fn offer_after(
    endpoint: &Endpoint,
    key: Key<'_>,
    tensor: &GpuTensor,
    written: Option<Arc<CudaEvent>>,
    wait: Wait<'_>,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let buffer = tensor.buffer().clone();
    ensure!(!buffer.is_borrowed(), Internal, "a caller's memory cannot be offered");
    let location = if written.is_some() { Location::GpuUnfinished } else { Location::Gpu };
    let _in_flight = Some(endpoint.gpu()?.in_flight.clone());
    let memory = Arc::new(CudaMemory { buffer, written: Vec::from_iter(written), _in_flight });
    let header = Header { dtype: tensor.dtype(), shape: tensor.shape().clone() };
    let mut state = endpoint.lock()?;
    endpoint.await_room(&mut state, key, wait)?;
    state.machine.check_send(key)?;
    staged::offer(&mut state.machine.transfers, &key, &header, memory, location, is_tracked)
}
